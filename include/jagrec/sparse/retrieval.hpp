#pragma once

#include <optional>
#include <type_traits>

#include "jagrec/ops/search.hpp"
#include "jagrec/ops/top_items.hpp"
#include "jagrec/sparse/jagged_tensor.hpp"

namespace jagrec {

template <Backend B = Cpu>
struct TopItemsOptions {
  /// A bag of ids for each query, in any order. Those that are not rows of the table are ignored.
  std::optional<JaggedTensor<Index, B>> exclude{};
  /// How the table is stored. By default that of its element type, and for bytes int8.
  std::optional<DataType> data_type{};
};

namespace no_adl {

/// For each of `queries`, which are [B, D], the `k` rows of `table` with the greatest dot products, best first. It is
/// exact, for the numbers that the table holds, and never stores more than a block of scores. Of equal scores the
/// earlier row comes first. If fewer than `k` rows are left, the rest get the index −1 and the value −∞.
///
/// `table` is a matrix of floats, or a collection's `weight(name)` in any format. No gradient passes through it.
template <Backend B>
TopK<float, B> top_items(const Tensor<float, B>& queries, const std::type_identity_t<AnyTensor<B>>& table, Index k,
                         const std::type_identity_t<TopItemsOptions<B>>& options = {}) {
  const DataType usual = table.dtype() == DType::uint8      ? DataType::int8
                         : table.dtype() == DType::float16  ? DataType::fp16
                         : table.dtype() == DType::bfloat16 ? DataType::bf16
                                                            : DataType::fp32;
  std::vector<AnyTensor<B>> excluded(2);
  if (options.exclude) excluded = {options.exclude->values(), options.exclude->offsets()};
  const auto best = call(detail::TopItems{k, options.data_type.value_or(usual)}, queries, table, excluded);
  return {best[0].template as<float>(), best[1].template as<Index>()};
}

}  // namespace no_adl
}  // namespace jagrec
