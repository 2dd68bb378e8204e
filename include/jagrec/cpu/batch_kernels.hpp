#pragma once

// The CPU kernels that the jagged and keyed types call. They need only the standard library.

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/cpu/columns.ipp"
#include "jagrec/cpu/jagged.ipp"
#include "jagrec/cpu/padding.ipp"
#include "jagrec/cpu/permute.ipp"
#include "jagrec/cpu/samples.ipp"
#endif
