#pragma once

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/op.hpp"
#include "jagrec/ops/columns.hpp"
#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/embedding_bag.hpp"
#include "jagrec/ops/hash_ids.hpp"
#include "jagrec/ops/interaction.hpp"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/reduce.hpp"
#include "jagrec/ops/regroup.hpp"
#include "jagrec/ops/reshape.hpp"

namespace jagrec {
namespace detail {

/// A table with every op that the library's functions and modules record.
template <class Table>
Table table_of_builtin_ops() {
  Table ops;
  ops.template add<PooledLookup, Regroup, HashIdsOp, PermuteKeys, LengthsToOffsets, OffsetsToLengths>();
  ops.template add<Concat, SliceColumns, Reshape, Constant, Reduce<false>, Reduce<true>, LinearOp, Dot, Interaction>();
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
  return detail::table_of_builtin_ops<OpTable<B>>();
}

/// The gradient rules of the library's ops. Add your own to train through them.
template <Eager B = Cpu>
GradientRules<B> builtin_gradient_rules() {
  return detail::table_of_builtin_ops<GradientRules<B>>();
}

}  // namespace jagrec
