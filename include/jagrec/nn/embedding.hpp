#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include "jagrec/formats/initialize.hpp"
#include "jagrec/nn/module.hpp"
#include "jagrec/ops/embedding.hpp"
#include "jagrec/sparse/jagged_tensor.hpp"

// torch.nn's tables, on plain tensors of ids. Their gradients are sparse, as with PyTorch's `sparse=True`: a step
// touches only the rows that its batch read.
namespace jagrec {

struct EmbeddingModuleOptions {
  /// The row that padding uses. It starts as zeros, and is not trained.
  std::optional<Index> padding_idx{};
  /// Initial values follow from this and the table's sizes.
  std::uint64_t seed = 0;
};

struct EmbeddingBagModuleOptions {
  Pooling mode = Pooling::mean;
  bool include_last_offset = false;
  std::uint64_t seed = 0;
};

namespace detail {

template <Backend B>
struct EmbeddingFields {
  Tensor<float, B> weight;
  std::optional<Index> padding_idx;
  JAGREC_FIELDS(weight, padding_idx)
};

template <Backend B>
struct EmbeddingBagFields {
  Tensor<float, B> weight;
  Pooling mode;
  bool include_last_offset;
  JAGREC_FIELDS(weight, mode, include_last_offset)
};

/// Uniform, with the variance of 1 that PyTorch's normal numbers have.
template <Backend B>
Tensor<float, B> initial_table(std::string_view module, Index rows, Index width, std::uint64_t seed, const B& backend) {
  if (rows < 1 || width < 1) fail(module, "expected at least 1 row and 1 column, got ", rows, " by ", width);
  const float bound = std::sqrt(3.0F);
  const Initializer initializer{RandomStream(seed).fork(rows).fork(width), -bound, bound, width};
  return Tensor<float, B>(initialized_tensor(backend, {DType::float32, {rows, width}}, initializer));
}

}  // namespace detail

/// torch.nn.Embedding: ids of [...] give rows of [..., D]. Copies share their weight.
template <Backend B = Cpu>
class Embedding : public detail::ModuleOf<detail::EmbeddingFields<B>> {
 public:
  static constexpr std::string_view pytree_name = "Embedding";
  using detail::ModuleOf<detail::EmbeddingFields<B>>::ModuleOf;

  Embedding(Index num_embeddings, Index embedding_dim, const EmbeddingModuleOptions& options = {},
            const B& backend = {})
      : Embedding(detail::EmbeddingFields<B>{
            detail::initial_table(pytree_name, num_embeddings, embedding_dim, options.seed, backend),
            options.padding_idx}) {
    std::optional<Index>& padding = this->fields_.padding_idx;
    if (!padding) return;
    if (*padding < -num_embeddings || *padding >= num_embeddings) {
      detail::fail(pytree_name, "expected a padding_idx among ", num_embeddings, " rows, got ", *padding);
    }
    if (*padding < 0) *padding += num_embeddings;
    if constexpr (Eager<B>)
      backend.fill_zero(weight().rows(*padding, 1).mutable_data(), embedding_dim * Index{sizeof(float)});
  }

  template <IdType Id>
  Tensor<float, B> operator()(const Tensor<Id, B>& ids) const {
    const Tensor<float, B> rows = embedding(ids, weight());
    const std::optional<Index>& padding = this->fields().padding_idx;
    return padding && !Eager<B> ? where(unsqueeze(eq(ids, *padding), -1), detach(rows), rows) : rows;
  }

  template <IdType Id>
  JaggedTensor<float, B> operator()(const JaggedTensor<Id, B>& ids) const {
    return ids.with_values((*this)(ids.values()));
  }

  const Tensor<float, B>& weight() const { return this->fields().weight; }
};

/// torch.nn.EmbeddingBag, with sums or means. See `embedding_bag`.
template <Backend B = Cpu>
class EmbeddingBag : public detail::ModuleOf<detail::EmbeddingBagFields<B>> {
 public:
  static constexpr std::string_view pytree_name = "EmbeddingBag";
  using detail::ModuleOf<detail::EmbeddingBagFields<B>>::ModuleOf;

  EmbeddingBag(Index num_embeddings, Index embedding_dim, const EmbeddingBagModuleOptions& options = {},
               const B& backend = {})
      : EmbeddingBag(detail::EmbeddingBagFields<B>{
            detail::initial_table(pytree_name, num_embeddings, embedding_dim, options.seed, backend), options.mode,
            options.include_last_offset}) {}

  template <IdType Id>
  Tensor<float, B> operator()(const Tensor<Id, B>& ids,
                              const std::type_identity_t<std::optional<Tensor<Id, B>>>& offsets = std::nullopt,
                              const std::optional<Tensor<float, B>>& per_sample_weights = std::nullopt) const {
    const auto& own = this->fields();
    return embedding_bag(ids, own.weight, offsets, {own.mode, own.include_last_offset}, per_sample_weights);
  }

  const Tensor<float, B>& weight() const { return this->fields().weight; }
};

}  // namespace jagrec
