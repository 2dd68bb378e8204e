#pragma once

#include <cstdint>
#include <jagrec/jagrec.hpp>
#include <string>

template <class B = jagrec::Cpu>
using Ids = jagrec::KeyedJaggedTensor<std::int64_t, B>;

/// Saves a model at `path`, and returns its scores for `ids`.
jagrec::KeyedTensor<float> export_scorer(const std::string& path, const Ids<>& ids);
