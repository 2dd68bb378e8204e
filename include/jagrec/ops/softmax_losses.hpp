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

/// Throws unless `x` has one element for each row of `rows`.
template <Element T, Backend B>
void expect_one_for_each(std::string_view loss, std::string_view what, const Tensor<T, B>& x,
                         const Tensor<float, B>& rows) {
  if (x.rank() == 1 && rows.rank() == 2 && may_equal(x.type().shape[0], rows.type().shape[0])) return;
  fail(loss, "expected a vector of ", what, ", one for each row of ", rows.type(), ", got ", x.type());
}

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

/// torch.nn.functional's, for logits of [N, C] and a class for each row. Throws for a class that is out of range: none
/// is ignored.
template <Backend B, IdType Id>
Tensor<float, B> cross_entropy(const Tensor<float, B>& logits, const Tensor<Id, B>& targets) {
  constexpr std::string_view name = "cross_entropy";
  detail::expect_one_for_each(name, "targets", targets, logits);
  return detail::on_behalf_of(name, [&] { return -mean(gather(log_softmax(logits, 1), 1, unsqueeze(targets, 1))); });
}

/// `cross_entropy(queries·tableᵀ / temperature, targets)`, without ever storing those logits. To tie the output to the
/// input, pass the table that the model looks its items up in.
template <Backend B, IdType Id>
Tensor<float, B> full_softmax_loss(const Tensor<float, B>& queries, const Tensor<float, B>& table,
                                   const Tensor<Id, B>& targets, const FullSoftmaxOptions& options = {}) {
  constexpr std::string_view name = "full_softmax_loss";
  detail::expect_one_for_each(name, "targets", targets, queries);
  const auto of_all = detail::log_partition(name, queries, table, options.temperature);
  const auto own = detail::on_behalf_of(name, [&] { return dot(queries, index_select(table, 0, targets)); });
  return mean(of_all - own / options.temperature);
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
  if (options.positive_ids) {
    detail::expect_one_for_each(name, "positive_ids", *options.positive_ids, queries);
    detail::expect_one_for_each(name, "negative_ids", *options.negative_ids, negatives);
    counts = ne(unsqueeze(*options.positive_ids, 1), *options.negative_ids);
  }
  if (options.positive_log_q) {
    detail::expect_one_for_each(name, "positive_log_q", *options.positive_log_q, queries);
    detail::expect_one_for_each(name, "negative_log_q", *options.negative_log_q, negatives);
    bias = -*options.negative_log_q;
  }
  const auto of_negatives = detail::log_partition(name, queries, negatives, options.temperature, counts, bias);
  const auto own = detail::on_behalf_of(name, [&] { return dot(queries, positives); }) / options.temperature;
  return mean(softplus(of_negatives - (options.positive_log_q ? own - *options.positive_log_q : own)));
}

}  // namespace no_adl
}  // namespace jagrec
