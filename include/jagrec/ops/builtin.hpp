#pragma once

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

/// Every op that the library's functions and modules record. Add your own to it to load a graph that uses them.
template <Eager B = Cpu>
OpTable<B> builtin_ops() {
  using namespace detail;
  OpTable<B> ops;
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

}  // namespace jagrec
