#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "jagrec/ops/broadcast.hpp"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/strided.hpp"

namespace jagrec {

/// How attention turns a query's scores into the weights of the values.
enum class AttentionWeights : std::uint8_t {
  softmax,
  silu  ///< HSTU's: each score by itself, so a query's weights need not add up to 1.
};

/// The name of each AttentionWeights, in order.
constexpr auto enum_names(AttentionWeights /*tag*/) { return std::to_array<std::string_view>({"softmax", "silu"}); }

namespace detail {

/// The bias of a key that a query does not see.
inline constexpr float hidden_score = -std::numeric_limits<float>::infinity();
/// Models often hide a key with a large finite number instead, from −10,000 down. Beside a key that is not so hidden,
/// its weight is exactly 0, unless the scores themselves differ by thousands.
inline constexpr float faint_score = -9000;

/// The operands of an attention. All but the first two may be absent.
struct AttentionSlot {
  static constexpr Index query = 0;
  static constexpr Index key = 1;
  static constexpr Index value = 2;
  static constexpr Index position_bias = 3;
  static constexpr Index time_bias = 4;
  static constexpr Index first_mask = 5;
  static constexpr Index mask_count = 2;
  static constexpr Index query_offsets = 7;
  static constexpr Index key_offsets = 8;
  static constexpr Index candidates = 9;
  static constexpr Index query_times = 10;
  static constexpr Index key_times = 11;
  static constexpr Index count = 12;
};

/// Attention that never stores its scores. It has two forms:
///
///     jagged   queries of [N, heads, D] and their offsets, and likewise keys and values. A bag's queries stand at the
///              positions of its last keys. A mask is of [bags, heads, L, S], and hides whatever lies beyond it.
///     dense    queries of [..., L, D], and keys and values of [..., S, D], whose leading axes broadcast. Query i
///              stands at position i, as in PyTorch. A mask broadcasts to [..., L, S].
///
/// A mask is true where a query may see a key, or is a float that is added to the score. There is room for two, so
/// that one of [L, S] and one of [B, 1, 1, S] need not be multiplied out. Without values, the output is the logarithm
/// of each query's softmax denominator, as a row of one.
struct Attention {
  static constexpr std::string_view name = "jagrec.attention";
  static constexpr std::string_view summary =
      "Attention, from queries, keys and these optional operands: values, a bias by position, a bias by time, two "
      "masks, the offsets of the queries and of the keys, each bag's number of candidates, and the times of the "
      "queries and of the keys. Without offsets the tensors are dense, and without values it gives each query's "
      "log-sum-exp.";
  static constexpr OpTraits traits{.is_pure = true};
  AttentionWeights weights = AttentionWeights::softmax;
  bool is_causal = false;
  std::optional<Index> window{};
  std::optional<float> scale{};
  float divisor = 1;
  std::vector<Index> time_boundaries{};
  JAGREC_FIELDS(weights, is_causal, window, scale, divisor, time_boundaries)

  void infer(const Signature& types) const {
    types.expect_operands(Slot::count);
    types.add_output(DType::float32, output_sizes(types));
  }

  /// Checks the first `AttentionSlot::count` operands.
  [[gnu::noinline]] Dims output_sizes(const Signature& types) const {
    if (window && *window < 1) types.fail("expected a window of 1 or more, got ", *window);
    if (!(divisor > 0) || !std::isfinite(divisor)) types.fail("expected a divisor above 0, got ", divisor);
    const bool has_values = types[Slot::value].present();
    if (!has_values && (weights != AttentionWeights::softmax || divisor != 1)) types.fail("expected values, got none");
    const Shape& query = types.expect(Slot::query, "queries", DType::float32);
    const Shape& key = types.expect(Slot::key, "keys", DType::float32);
    const Shape& value = has_values ? types.expect(Slot::value, "values", DType::float32) : key;
    if (std::min({query.rank(), key.rank(), value.rank()}) < 2 || !may_equal(query.end()[-1], key.end()[-1])) {
      types.fail("expected queries and keys of one width, and values, got ", query, ", ", key, " and ", value);
    }
    Dims sizes = types[Slot::query_offsets].present() ? jagged_sizes(types) : dense_sizes(types);
    sizes.push_back(has_values ? types.size(Slot::value, value.rank() - 1) : Dim(1));
    return sizes;
  }

  template <class B>
  void gradient(Backward<B>& step) const;

 private:
  using Slot = AttentionSlot;

  static void expect_mask(const Signature& types, Index operand, const Shape& scores) {
    const TensorType& mask = types[operand];
    if (mask.dtype != DType::boolean) types.expect(operand, "a mask", DType::float32);
    for (int back = 1; back <= mask.shape.rank(); ++back) {
      const Index size = mask.shape.end()[-back];
      if (back <= scores.rank() && (size == 1 || may_equal(size, scores.end()[-back]))) continue;
      types.fail("expected a mask that broadcasts to ", scores, ", got ", mask);
    }
  }

  static Dims dense_sizes(const Signature& types) {
    for (Index i = Slot::position_bias; i < Slot::count; ++i) {
      const bool is_mask = i >= Slot::first_mask && i < Slot::first_mask + Slot::mask_count;
      if (!is_mask && types[i].present()) types.fail("expected the queries' offsets beside operand ", i, ", got none");
    }
    Dims sizes;
    for (const Index i : {Slot::query, Slot::key, Slot::value, Slot::first_mask, Slot::first_mask + 1}) {
      const int leading = types[i].shape.rank() - 2;
      if (leading > 0) sizes = broadcast_sizes(types, sizes, spliced(types.sizes(i), leading, 2, {}));
    }
    sizes.push_back(types.size(Slot::query, types[Slot::query].shape.rank() - 2));
    const Index keys = types[Slot::key].shape.end()[-2];
    if (types[Slot::value].present() && !may_equal(keys, types[Slot::value].shape.end()[-2])) {
      types.fail("expected a value for each key, got ", types[Slot::value], " and ", types[Slot::key]);
    }
    for (Index i = Slot::first_mask; i < Slot::first_mask + Slot::mask_count; ++i) {
      if (types[i].present()) expect_mask(types, i, spliced(sizes, sizes.rank(), 0, Dims{Shape{keys}}).to_shape());
    }
    return sizes;
  }

  Dims jagged_sizes(const Signature& types) const {
    const Shape& query = types.expect(Slot::query, "queries", DType::float32, {dynamic, dynamic, dynamic});
    const Shape& key = types.expect(Slot::key, "keys", DType::float32, {dynamic, dynamic, dynamic});
    if (types[Slot::value].present()) types.expect(Slot::value, "values", DType::float32, {key[0], key[1], dynamic});
    if (key[1] == 0 || (query[1] != dynamic && key[1] != dynamic && query[1] % key[1] != 0)) {
      types.fail("expected the keys' heads to divide the queries', got ", key[1], " and ", query[1]);
    }
    const Index bags = common_size(types, "bags", expect_offsets(types, Slot::query_offsets),
                                   expect_offsets(types, Slot::key_offsets));
    if (types[Slot::candidates].present()) {
      types.expect(Slot::candidates, "a count for each bag, so candidates", DType::int64, {bags});
    }
    for (Index i = Slot::first_mask; i < Slot::first_mask + Slot::mask_count; ++i) {
      if (!types[i].present()) continue;
      if (types[i].shape.rank() != 4) types.fail("expected a mask of [bags, heads, L, S], got ", types[i]);
      expect_mask(types, i, {bags, query[1], dynamic, dynamic});
    }
    if (types[Slot::position_bias].present()) {
      const Index count = expect_bias(types, Slot::position_bias, "a position bias", query[1], dynamic);
      if (count % 2 == 0) types.fail("expected a position bias for 2R + 1 distances, got ", count);
    }
    if (types[Slot::time_bias].present()) {
      expect_bias(types, Slot::time_bias, "a time bias", query[1], std::ssize(time_boundaries) + 1);
      types.expect(Slot::query_times, "a time for each query, so times", DType::int64, {query[0]});
      types.expect(Slot::key_times, "a time for each key, so times", DType::int64, {key[0]});
      if (!std::ranges::is_sorted(time_boundaries) || (!time_boundaries.empty() && time_boundaries.front() < 1)) {
        types.fail("expected time boundaries of 1 or more that never fall, got ", to_attribute(time_boundaries));
      }
    }
    return {types.size(Slot::query, 0), types.size(Slot::query, 1)};
  }

  /// It is a vector, or has one for each head. Returns that vector's size.
  static Index expect_bias(const Signature& types, Index operand, std::string_view what, Index heads, Index size) {
    const Shape wanted = types[operand].shape.rank() == 2 ? Shape{heads, size} : Shape{size};
    return types.expect(operand, what, DType::float32, wanted).end()[-1];
  }
};

/// From the operands of an attention, its output and that output's gradient: the gradients of its first five operands,
/// and on request that of every score. Dense queries, keys and values must not broadcast.
struct AttentionGradient {
  static constexpr std::string_view name = "jagrec.attention_gradient";
  static constexpr Index output_slot = AttentionSlot::count;
  static constexpr Index incoming_slot = AttentionSlot::count + 1;
  static constexpr Index scores_output = AttentionSlot::first_mask;
  Attention forward{};
  bool gives_scores = false;
  JAGREC_FIELDS(forward, gives_scores)

  void infer(const Signature& types) const {
    Dims sizes = forward.output_sizes(types);
    types.expect(incoming_slot, "a gradient", DType::float32, sizes.to_shape());
    for (Index i = 0; i < scores_output; ++i) {
      types[i].present() ? types.add_output(DType::float32, types.sizes(i)) : types.add_output({});
    }
    if (!gives_scores) return types.add_output({});
    sizes[sizes.rank() - 1] = types.size(AttentionSlot::key, sizes.rank() - 2);
    types.add_output(DType::float32, sizes);
  }
};

template <class B>
void Attention::gradient(Backward<B>& step) const {
  const std::vector<AnyTensor<Traced<B>>> given = step.operands();
  const bool is_dense = !given[Slot::query_offsets].type().present();
  const bool gives_scores = step.wanted(Slot::first_mask) || step.wanted(Slot::first_mask + 1);
  if (gives_scores && !is_dense) fail(name, "no gradient reaches the mask of jagged queries: use the relative bias");
  const auto output = step.output();
  std::vector<AnyTensor<Traced<B>>> operands = given;
  for (Index i = Slot::query; is_dense && i <= Slot::value && given[i].type().present(); ++i) {
    operands[i] = expand(step.operand(i), spliced(output.shape(), output.rank() - 2, 2, Dims{dynamic, dynamic}));
  }
  const auto gradients = call(AttentionGradient{*this, gives_scores}, operands, output, step.output_gradient());
  for (Index i = 0; i < Slot::query_offsets; ++i) {
    if (step.wanted(i)) step.add(i, sum_to<B>(gradients[std::min(i, AttentionGradient::scores_output)], given[i]));
  }
}

JAGREC_INLINE void kernel(const Attention& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const AttentionGradient& op, const Cpu& cpu, const KernelCall& call);

}  // namespace detail
}  // namespace jagrec
