// The compiled library's CPU kernels.

#include "jagrec/cpu/attention.ipp"
#include "jagrec/cpu/bags.ipp"
#include "jagrec/cpu/cast.ipp"
#include "jagrec/cpu/columns.ipp"
#include "jagrec/cpu/elementwise.ipp"
#include "jagrec/cpu/input_rules.ipp"
#include "jagrec/cpu/interaction.ipp"
#include "jagrec/cpu/jagged.ipp"
#include "jagrec/cpu/linear.ipp"
#include "jagrec/cpu/lookup.ipp"
#include "jagrec/cpu/lookup_gradient.ipp"
#include "jagrec/cpu/map_ids.ipp"
#include "jagrec/cpu/needed_rows.ipp"
#include "jagrec/cpu/normalize.ipp"
#include "jagrec/cpu/packed_linear.ipp"
#include "jagrec/cpu/padding.ipp"
#include "jagrec/cpu/permute.ipp"
#include "jagrec/cpu/position_weights.ipp"
#include "jagrec/cpu/primitives.ipp"
#include "jagrec/cpu/samples.ipp"
#include "jagrec/cpu/top_items.ipp"
#include "jagrec/cpu/update.ipp"
#include "jagrec/formats/convert.ipp"

#ifndef JAGREC_SEPARATE_COMPILATION
#error "compile jagrec's sources, and every file that uses them, with -DJAGREC_SEPARATE_COMPILATION"
#endif

namespace jagrec::detail {

template void apply_updates<Cpu>(const Cpu&, std::span<const ParameterUpdate>, Scratch&);
template double sparse_squared_norm<Cpu>(const Cpu&, const ParameterUpdate&, Scratch&);

}  // namespace jagrec::detail
