#pragma once

#include <cmath>
#include <optional>
#include <string_view>
#include <vector>

#include "jagrec/ops/attention.hpp"
#include "jagrec/sparse/bag_functions.hpp"

namespace jagrec {

/// What is added to a score for how far its key is from its query. Either part may be left out. Each is a vector for
/// all heads, or has a row for each.
template <Backend B = Cpu>
struct RelativeBias {
  /// 2R + 1 weights, for a key's position less a query's, from −R to R. A greater distance gets the nearer end's.
  std::optional<Tensor<float, B>> by_position{};
  /// Weight i is for a key and a query whose times differ by at least i of `time_boundaries`, so it has one more.
  std::optional<Tensor<float, B>> by_time{};
  /// They start at 1 or more, and never fall.
  std::vector<Index> time_boundaries{};
  /// For `by_time`, a time for each row of the queries, and of the keys. By default the keys' are the queries'.
  std::optional<Tensor<Index, B>> query_times{};
  std::optional<Tensor<Index, B>> key_times{};
};

template <Backend B = Cpu>
struct JaggedAttentionOptions {
  /// Whether a query sees no key after its own position.
  bool is_causal = false;
  /// A query then sees only the keys that are fewer than so many positions from it.
  std::optional<Index> window{};
  /// For each bag, how many of its last keys are candidates. Each stands just after the history, which it sees, and is
  /// seen only by itself.
  std::optional<Tensor<Index, B>> candidates{};
  AttentionWeights weights = AttentionWeights::softmax;
  /// What the dot products are multiplied by. By default 1 / √D.
  std::optional<float> scale{};
  /// What the weights are divided by: HSTU's N.
  float divisor = 1;
  RelativeBias<B> bias{};
};

namespace no_adl {

/// The `count` boundaries that put a time t in bucket ⌊ln t / 0.301⌋, as HSTU's published models do. Throws for more
/// than 142, which would overflow.
inline std::vector<Index> log_time_boundaries(Index count) {
  constexpr Index most = 142;
  if (count < 0 || count > most)
    detail::fail("log_time_boundaries", "expected 0 to ", most, " boundaries, got ", count);
  std::vector<Index> boundaries(count);
  for (Index i = 0; i < count; ++i)
    boundaries[i] = static_cast<Index>(std::ceil(std::exp(0.301 * static_cast<double>(i + 1))));
  return boundaries;
}

/// Attention within each bag: weights(query·keyᵀ · scale + bias)·value / divisor. Its time follows the pairs that see
/// each other, and its memory the rows, forward and backward.
///
/// The values of `query` are [N, heads, D], or [N, D] for one head. Those of `key` are [M, key heads, D] and those of
/// `value` [M, key heads, V], where the key heads divide the heads. The result has the bags of `query`, with V for D.
/// A bag's queries stand at the positions of its last keys. A query that sees no key gives zeros.
template <Backend B>
JaggedTensor<float, B> jagged_attention(const JaggedTensor<float, B>& query, const JaggedTensor<float, B>& key,
                                        const JaggedTensor<float, B>& value,
                                        const std::type_identity_t<JaggedAttentionOptions<B>>& options = {}) {
  constexpr std::string_view name = "jagged_attention";
  const bool has_one_head = query.values().rank() == 2;
  const auto by_head = [&](const JaggedTensor<float, B>& x) {
    return has_one_head && x.values().rank() == 2 ? unsqueeze(x.values(), 1) : x.values();
  };
  const RelativeBias<B>& bias = options.bias;
  const detail::Attention op{options.weights, options.is_causal, options.window,
                             options.scale,   options.divisor,   bias.time_boundaries};
  using detail::or_absent;
  using Slot = detail::AttentionSlot;
  std::vector<AnyTensor<B>> operands(Slot::count);
  operands[Slot::query] = by_head(query);
  operands[Slot::key] = by_head(key);
  operands[Slot::value] = by_head(value);
  operands[Slot::position_bias] = or_absent(bias.by_position);
  operands[Slot::time_bias] = or_absent(bias.by_time);
  operands[Slot::query_offsets] = query.offsets();
  operands[Slot::key_offsets] = detail::common_offsets(name, key.offsets(), value.offsets());
  operands[Slot::candidates] = or_absent(options.candidates);
  operands[Slot::query_times] = or_absent(bias.query_times);
  operands[Slot::key_times] = or_absent(bias.key_times ? bias.key_times : bias.query_times);
  const auto result = detail::on_behalf_of(name, [&] { return detail::call_float(op, operands); });
  return query.with_values(has_one_head ? squeeze(result, 1) : result);
}

}  // namespace no_adl
}  // namespace jagrec
