#pragma once

#include <cmath>
#include <optional>
#include <string_view>

#include "jagrec/ops/attention.hpp"
#include "jagrec/ops/gather.hpp"
#include "jagrec/ops/interaction.hpp"
#include "jagrec/ops/normalize.hpp"

// Losses for choosing one of many items. Each is the mean over its N rows, which is 0 if there are none.
namespace jagrec {

struct FullSoftmaxOptions {
  /// What the dot products are divided by.
  float temperature = 1;
};

template <Backend B = Cpu>
struct SampledSoftmaxOptions {
  /// What the dot products are divided by.
  float temperature = 1;
  /// Of [N] and [S]. With both, a negative does not count for the rows whose positive it is.
  std::optional<Tensor<Index, B>> positive_ids{};
  std::optional<Tensor<Index, B>> negative_ids{};
  /// Of [N] and [S]: the logarithm of each item's chance to be drawn, which is taken off its score. Give both if the
  /// negatives are not drawn uniformly.
  std::optional<Tensor<float, B>> positive_log_q{};
  std::optional<Tensor<float, B>> negative_log_q{};
};

namespace detail {

/// Each query's log-sum-exp of its scaled dot products with `items`, as a vector.
template <Backend B>
Tensor<float, B> log_partition(std::string_view loss, const Tensor<float, B>& queries, const Tensor<float, B>& items,
                               float temperature, const AnyTensor<B>& counts = {}, const AnyTensor<B>& bias = {}) {
  if (!(temperature > 0) || !std::isfinite(temperature))
    fail(loss, "expected a temperature above 0, got ", temperature);
  if (queries.rank() != 2 || items.rank() != 2 || !may_equal(queries.type().shape[1], items.type().shape[1])) {
    fail(loss, "expected queries of [N, D] and items of [S, D], got ", queries.type(), " and ", items.type());
  }
  return squeeze(dense_attention<B>({.scale = 1 / temperature}, queries, items, {}, counts, bias), 1);
}

}  // namespace detail

namespace no_adl {

/// torch.nn.functional's, for logits of [N, C] and a class for each row. Throws for a class that is out of range.
template <Backend B, IdType Id>
Tensor<float, B> cross_entropy(const Tensor<float, B>& logits, const Tensor<Id, B>& targets) {
  if (logits.rank() != 2 || targets.rank() != 1) {
    detail::fail("cross_entropy", "expected logits of [N, C] and targets of [N], got ", logits.type(), " and ",
                 targets.type());
  }
  return -mean(gather(log_softmax(logits, 1), 1, unsqueeze(targets, 1)));
}

/// `cross_entropy(queries·tableᵀ / temperature, targets)`, without ever storing those logits. To tie the output to the
/// input, pass the table that the model looks its items up in.
template <Backend B, IdType Id>
Tensor<float, B> full_softmax_loss(const Tensor<float, B>& queries, const Tensor<float, B>& table,
                                   const Tensor<Id, B>& targets, const FullSoftmaxOptions& options = {}) {
  const auto of_all = detail::log_partition("full_softmax_loss", queries, table, options.temperature);
  return mean(of_all - dot(queries, index_select(table, 0, targets)) / options.temperature);
}

/// The cross-entropy of each query's own row of `positives` against all of `negatives`, which are [S, D] and shared by
/// the queries. If both are looked up, the table's gradient stays sparse.
template <Backend B>
Tensor<float, B> sampled_softmax_loss(const Tensor<float, B>& queries, const Tensor<float, B>& positives,
                                      const Tensor<float, B>& negatives, const SampledSoftmaxOptions<B>& options = {}) {
  constexpr std::string_view name = "sampled_softmax_loss";
  if (options.positive_ids.has_value() != options.negative_ids.has_value() ||
      options.positive_log_q.has_value() != options.negative_log_q.has_value()) {
    detail::fail(name, "expected ids or log_q for both the positives and the negatives, got one without the other");
  }
  AnyTensor<B> counts;
  AnyTensor<B> bias;
  if (options.positive_ids) counts = ne(unsqueeze(*options.positive_ids, 1), *options.negative_ids);
  if (options.negative_log_q) bias = -*options.negative_log_q;
  const auto of_negatives = detail::log_partition(name, queries, negatives, options.temperature, counts, bias);
  const auto own = dot(queries, positives) / options.temperature;
  return mean(softplus(of_negatives - (options.positive_log_q ? own - *options.positive_log_q : own)));
}

}  // namespace no_adl
}  // namespace jagrec
