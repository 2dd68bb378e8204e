#pragma once

#include "jagrec/graph/backward.hpp"
#include "jagrec/ops/attention_op.hpp"
#include "jagrec/ops/bags.hpp"
#include "jagrec/ops/builtin_ops.hpp"
#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/columns.hpp"
#include "jagrec/ops/concat.hpp"
#include "jagrec/ops/dropout.hpp"
#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/gather.hpp"
#include "jagrec/ops/input_rules.hpp"
#include "jagrec/ops/interaction.hpp"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/lookup.hpp"
#include "jagrec/ops/map_ids.hpp"
#include "jagrec/ops/normalize.hpp"
#include "jagrec/ops/padding.hpp"
#include "jagrec/ops/permute.hpp"
#include "jagrec/ops/position_weights.hpp"
#include "jagrec/ops/quantized_linear.hpp"
#include "jagrec/ops/reduce.hpp"
#include "jagrec/ops/regroup.hpp"
#include "jagrec/ops/reshape.hpp"
#include "jagrec/ops/samples.hpp"
#include "jagrec/ops/scatter.hpp"
#include "jagrec/ops/search.hpp"
#include "jagrec/ops/strided.hpp"
#include "jagrec/ops/top_items.hpp"

namespace jagrec {
namespace detail {

template <Eager B>
void add_elementwise_ops(OpTable<B>& ops) {
  for (const OpDefinition& definition : elementwise_definitions<B>) OpTableAccess::ops(ops).add(definition);
}

template <Eager B>
void add_elementwise_ops(GradientRules<B>& rules) {
  for (const OpDefinition& definition : elementwise_definitions<B>) {
    if (definition.has_gradient) GradientRulesAccess::rules(rules)[definition.name] = &elementwise::add_gradients<B>;
  }
}

/// The one list of the ops that the library's functions and modules record, as an OpTable or as GradientRules. Those
/// that only gradients and sharding record are not stored, and so are not here.
template <class Table, bool WithProducts>
Table library_ops() {
  Table ops;
  ops.template add<EmbeddingBagLookup, GroupedLookup, UnpooledLookup, PositionWeights, PositionWeightedLookup>();
  ops.template add<ModuloIdsOp, TruncateBagsOp, FilterIdsOp, SelectKeysOp, CrossFeaturesOp, MapIdsOp>();
  ops.template add<PermuteKeys, SliceSamples, JoinSamples, ExpandSamples, DeduplicateSamples>();
  ops.template add<LengthsToOffsets, OffsetsToLengths, OneBagOffsets, PadBags, UnpadBags>();
  ops.template add<Regroup, Concat, SliceColumns, Dot, Interaction>();
  ops.template add<Constant, TensorConstant, SizeScalar, SizeFromData, Arange, Cast>();
  ops.template add<Reshape, Detach, PermuteAxes, Expand, SliceAxis, SelectPosition>();
  ops.template add<ConcatAxis, Gather<false>, Gather<true>, Scatter>();
  ops.template add<Reduce<Reducer::sum>, Reduce<Reducer::mean>, Reduce<Reducer::max>, Reduce<Reducer::min>>();
  ops.template add<CumulativeSum, TopIndices, SearchSorted, SoftmaxOp<false>, SoftmaxOp<true>, Norm<false>,
                   Norm<true>>();
  ops.template add<ReduceBags, BroadcastBags, SplitBags, ConcatBags, SameBags, Attention, TopItems, DropoutOp>();
  add_elementwise_ops(ops);
  if constexpr (WithProducts) ops.template add<LinearOp, QuantizedLinear, MatMul>();
  return ops;
}

}  // namespace detail

template <Eager B>
OpTable<B> builtin_ops() {
  return detail::library_ops<OpTable<B>, true>();
}

/// The gradient rules of the library's ops. Add your own to train through them.
template <Eager B = Cpu>
GradientRules<B> builtin_gradient_rules() {
  return detail::library_ops<GradientRules<B>, true>();
}

/// As `builtin_ops` and `builtin_gradient_rules`, without `linear` and `matmul`: for a Cuda program that does not link
/// cuBLAS.
template <Eager B>
OpTable<B> ops_without_blas() {
  return detail::library_ops<OpTable<B>, false>();
}

template <Eager B>
GradientRules<B> gradient_rules_without_blas() {
  return detail::library_ops<GradientRules<B>, false>();
}

/// Older names of those two.
template <Eager B>
OpTable<B> sparse_ops() {
  return ops_without_blas<B>();
}

template <Eager B>
GradientRules<B> sparse_gradient_rules() {
  return gradient_rules_without_blas<B>();
}

JAGREC_PRECOMPILED(GradientRules<Cpu> builtin_gradient_rules<Cpu>());

}  // namespace jagrec
