#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "jagrec/ops/concat.hpp"
#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/lookup.hpp"
#include "jagrec/ops/rejections.hpp"

// torch.nn.functional's lookups, on plain tensors. Each is the pooled lookup of one table with one key, so it has that
// one's kernels, its errors and its sparse gradient.
namespace jagrec {

struct EmbeddingBagFunctionOptions {
  Pooling mode = Pooling::mean;
  /// Whether `offsets` ends with the number of ids, as a JaggedTensor's does, or only has each bag's start.
  bool include_last_offset = false;
};

namespace detail {

/// The lookup in one table, which errors call `name`, by ids that have no key.
inline EmbeddingBagLookup plain_lookup(const std::string& name, const TensorType& weight, Pooling pooling) {
  const Shape& shape = weight.shape;
  if (shape.rank() != 2 || shape.numel() == dynamic || !is_floating(weight.dtype) || weight.dtype == DType::float64) {
    fail("embedding", "expected a matrix of float32, float16 or bfloat16 with static sizes, got ", weight);
  }
  const DataType format = weight.dtype == DType::float32   ? DataType::fp32
                          : weight.dtype == DType::float16 ? DataType::fp16
                                                           : DataType::bf16;
  const std::string key(plain_ids_key);
  const TableSet tables({{.name = name,
                          .num_embeddings = shape[0],
                          .embedding_dim = shape[1],
                          .feature_names = {key},
                          .pooling = pooling,
                          .data_type = format}},
                        "embedding");
  return EmbeddingBagLookup({tables, {{Keys{key}, 1}}});
}

/// `offsets` is complete.
template <Backend B>
Tensor<float, B> pool_rows(const AnyTensor<B>& weight, const AnyTensor<B>& ids, const AnyTensor<B>& offsets,
                           const AnyTensor<B>& id_weights, Pooling pooling) {
  const EmbeddingBagLookup op = plain_lookup("weight", weight.type(), pooling);
  const AnyTensor<B> none;
  return on_behalf_of("embedding", [&] { return call_float(op, ids, id_weights, offsets, none, none, weight); });
}

}  // namespace detail

namespace no_adl {

/// The row of `weight` for each id: [...] gives [..., D]. Throws for an id out of range. Its gradient is sparse, so
/// `weight` must be a parameter to be trained; `index_select` takes any tensor.
template <Backend B, IdType Id>
Tensor<float, B> embedding(const Tensor<Id, B>& ids, const std::type_identity_t<AnyTensor<B>>& weight) {
  const auto flat = ids.rank() == 1 ? ids : detail::reshaped(ids, {ids.numel()});
  const auto rows = detail::pool_rows<B>(weight, flat, arange(Dim(ids.numel()) + 1, ids.backend()), {}, Pooling::sum);
  return detail::reshaped(rows, detail::spliced(ids.shape(), ids.rank(), 0, Dims{rows.size(1)}));
}

/// The pooled rows of each bag, as [bags, D]. The bags are the rows of a matrix of ids, or those that `offsets` cuts
/// from a vector. Otherwise as `embedding`.
template <Backend B, IdType Id>
Tensor<float, B> embedding_bag(
    const Tensor<Id, B>& ids, const std::type_identity_t<AnyTensor<B>>& weight,
    const std::type_identity_t<std::optional<Tensor<Id, B>>>& offsets = std::nullopt,
    const EmbeddingBagFunctionOptions& options = {},
    const std::type_identity_t<std::optional<Tensor<float, B>>>& per_sample_weights = std::nullopt) {
  if (ids.rank() != (offsets ? 1 : 2)) {
    detail::fail("embedding_bag", "expected a vector of ids with offsets, or a matrix without, got ", ids.type());
  }
  Tensor<Index, B> ends = offsets ? Tensor<Index, B>(detail::converted<B>(*offsets, DType::int64))
                                  : arange(Dim(ids.size(0)) + 1, ids.backend()) * ids.size(1);
  if (offsets && !options.include_last_offset) {
    const Tensor<Index, B> last(detail::scalar("embedding_bag", Dim(ids.numel()), DType::int64, ids.backend()));
    ends = concat({ends, unsqueeze(last, 0)}, 0);
  }
  AnyTensor<B> id_weights;
  if (per_sample_weights) id_weights = flatten(*per_sample_weights, 0);
  return detail::pool_rows<B>(weight, flatten(ids, 0), ends, id_weights, options.mode);
}

}  // namespace no_adl
}  // namespace jagrec
