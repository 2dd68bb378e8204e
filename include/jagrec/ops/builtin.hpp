#pragma once

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/op.hpp"
#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/columns.hpp"
#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/input_rules.hpp"
#include "jagrec/ops/interaction.hpp"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/lookup.hpp"
#include "jagrec/ops/padding.hpp"
#include "jagrec/ops/permute.hpp"
#include "jagrec/ops/position_weights.hpp"
#include "jagrec/ops/reduce.hpp"
#include "jagrec/ops/regroup.hpp"
#include "jagrec/ops/reshape.hpp"
#include "jagrec/ops/samples.hpp"

namespace jagrec {
namespace detail {

/// A table with every op that the library's functions and modules record, but the one that needs a matrix library.
template <class Table>
Table table_of_sparse_ops() {
  Table ops;
  ops.template add<EmbeddingBagLookup, GroupedLookup, UnpooledLookup, PositionWeights, PositionWeightedLookup,
                   Regroup>();
  ops.template add<HashIdsOp, TruncateBagsOp, FilterIdsOp, SelectKeysOp, CrossFeaturesOp>();
  ops.template add<PermuteKeys, SliceSamples, JoinSamples, ExpandSamples, DeduplicateSamples>();
  ops.template add<LengthsToOffsets, OffsetsToLengths, OneBagOffsets, PadBags, UnpadBags, Cast>();
  ops.template add<Concat, SliceColumns, Reshape, Constant, Reduce<false>, Reduce<true>, Dot, Interaction>();
  using U = UnaryFunction;
  ops.template add<Unary<U::negate>, Unary<U::abs>, Unary<U::relu>, Unary<U::sigmoid>, Unary<U::tanh>, Unary<U::exp>,
                   Unary<U::log>, Unary<U::sqrt>>();
  using F = BinaryFunction;
  ops.template add<Binary<F::add>, Binary<F::subtract>, Binary<F::multiply>, Binary<F::divide>, Binary<F::maximum>,
                   Binary<F::minimum>, Binary<F::squared_error>, Binary<F::logistic_loss>>();
  return ops;
}

}  // namespace detail

/// The library's ops. Add your own to load a graph that uses them.
template <Eager B = Cpu>
OpTable<B> builtin_ops() {
  return detail::table_of_sparse_ops<OpTable<B>>().template add<detail::LinearOp>();
}

/// The gradient rules of the library's ops. Add your own to train through them.
template <Eager B = Cpu>
GradientRules<B> builtin_gradient_rules() {
  return detail::table_of_sparse_ops<GradientRules<B>>().template add<detail::LinearOp>();
}

/// As `builtin_ops` and `builtin_gradient_rules`, without `linear`: for a Cuda program that does not link cuBLAS.
template <Eager B>
OpTable<B> sparse_ops() {
  return detail::table_of_sparse_ops<OpTable<B>>();
}

template <Eager B>
GradientRules<B> sparse_gradient_rules() {
  return detail::table_of_sparse_ops<GradientRules<B>>();
}

}  // namespace jagrec
