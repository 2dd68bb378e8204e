#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

#include "jagrec/core/random.hpp"
#include "jagrec/core/table_format.hpp"
#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"
#include "jagrec/ops/primitives.hpp"

namespace jagrec {
namespace detail {

/// The second operand is absent, or under sharding the number of rows that the lower ranks have.
struct DropoutOp {
  static constexpr std::string_view name = "jagrec.dropout";
  static constexpr std::string_view summary =
      "x, as a model stores it. `differentiate` gives each a `site` above 0, which makes it zero a share `p` of the "
      "elements, and scale the rest.";
  static constexpr OpTraits traits{.gradient_operands = 1};
  float p = 0;
  std::uint64_t seed = 0;
  Index site = 0;
  JAGREC_FIELDS(p, seed, site)

  static void check_probability(float p) {
    if (std::isnan(p) || p < 0 || p > 1) fail("dropout", "expected a probability from 0 to 1, got ", p);
  }

  void infer(const Signature& types) const {
    types.expect_operands(2);
    check_probability(p);
    types.expect(0, "an operand", DType::float32);
    if (types[1].present()) types.expect(1, "a first row", DType::int64, {});
    types.add_output(DType::float32, types.sizes(0));
  }

  std::optional<Index> view_start(std::span<const TensorRef> /*operands*/, const Shape& /*output*/) const {
    return site == 0 ? std::optional<Index>(0) : std::nullopt;
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    step.add(0, call_float(*this, step.output_gradient(), step.any_operand(1)));
  }
};

/// Each four of all ranks' elements take 16 bits apiece of one random number. An item is `Fours` of those.
template <Index Fours>
struct DropElements {
  RandomStream stream;
  const Index* step;  // Null if the stream is one step's already.
  int dropped_levels;
  float factor;
  const Index* first_row;
  Index width;
  Index count;
  const float* x;
  float* y;

  JAGREC_HOST_DEVICE void operator()(Index item) const {
    constexpr Index size = 4 * Fours;
    const auto before = static_cast<std::uint64_t>(first_row != nullptr ? *first_row : 0) * width;
    std::uint64_t bits[Fours];
    const RandomStream own = step != nullptr ? stream.fork(*step) : stream;
    for (Index i = 0; i < Fours; ++i) bits[i] = own.bits(before / 4 + item * Fours + i);
    std::uint16_t levels[size];
    ::memcpy(levels, bits, sizeof levels);
    // Arrays of a fixed size, which alias nothing, let the compiler use vectors.
    float elements[size]{};
    const Index first = item * size - static_cast<Index>(before % 4);
    const Index begin = within(first, 0, count);
    const Index bytes = (within(first + size, 0, count) - begin) * Index{sizeof(float)};
    if (bytes == 0) return;
    ::memcpy(elements + (begin - first), x + begin, bytes);
    for (Index i = 0; i < size; ++i) {
      const int is_kept = (dropped_levels - 1 - levels[i]) >> 31;  // All ones or none: a branch would be mispredicted.
      elements[i] *= std::bit_cast<float>(std::bit_cast<int>(factor) & is_kept);
    }
    ::memcpy(y + begin, elements + (begin - first), bytes);
  }
};

template <Eager B>
void kernel(const DropoutOp& op, const B& backend, const KernelCall& call) {
  const TensorRef& x = call.operands[0];
  const TensorRef& y = call.outputs[0];
  if (op.site == 0) return backend.copy_rows(y.address, x.address, 1, y.bytes(), 0);
  if (!call.step && call.step_on_device == nullptr)
    fail("dropout", "expected the number of the training step, got none: call Workspace::set_step");
  constexpr float levels = 65536;
  constexpr Index fours = Queued<B> ? 1 : 64;
  const float dropped = std::round(op.p * levels);
  const float factor = dropped < levels ? levels / (levels - dropped) : 0;
  const Index count = x.shape.numel();
  const RandomStream stream = RandomStream(op.seed).fork(op.site);
  for_each_item(backend, count / 4 / fours + 2, 4 * fours,
                DropElements<fours>{call.step ? stream.fork(*call.step) : stream, call.step_on_device,
                                    static_cast<int>(dropped), factor, call.operands[1].data<const Index>(),
                                    x.shape.numel(1), count, x.data<const float>(), y.data<float>()});
}

}  // namespace detail

namespace no_adl {

/// In a training step, `x` with a share `p` of its elements zeroed and the rest scaled by 1 / (1 − p). Anywhere else,
/// `x`. Which elements follows from the seed, the step's number, the call's place in the model, and the element's
/// place in all ranks' rows together. `p` is rounded to a multiple of 2^−16. Throws unless it is from 0 to 1.
template <Backend B, std::same_as<float> T = float>
Tensor<T, B> dropout(const Tensor<T, B>& x, float p, std::uint64_t seed = 0) {
  detail::DropoutOp::check_probability(p);
  return Eager<B> || p == 0 ? x : detail::call_float(detail::DropoutOp{p, seed}, x, AnyTensor<B>());
}

}  // namespace no_adl
}  // namespace jagrec
