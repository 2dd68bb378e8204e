#pragma once

// Random calls of the attention op on jagged rows, with every option.

#include <jagrec/ops/attention_op.hpp>
#include <random>

#include "tests/support/checks.hpp"

namespace test {

struct AttentionCall {
  using Slot = jagrec::detail::AttentionSlot;

  jagrec::detail::Attention op;
  std::vector<jagrec::AnyTensor<>> operands{static_cast<std::size_t>(Slot::count)};
  /// Of the output.
  jagrec::Tensor<float> gradient;

  /// Some bags are empty, and the first has `longest` keys.
  AttentionCall(unsigned seed, jagrec::Index longest) {
    std::mt19937 random(seed);
    const auto below = [&](jagrec::Index limit) { return static_cast<jagrec::Index>(random() % limit); };
    Ints keys{0};
    Ints queries{0};
    Ints candidates;
    for (jagrec::Index bag = 0, bags = 1 + below(4); bag < bags; ++bag) {
      const jagrec::Index length = bag == 0 ? longest : below(3) * below(20);
      keys.push_back(keys.back() + length);
      queries.push_back(queries.back() + (seed % 3 > 0 ? length : below(length + 5)));
      candidates.push_back(below(length + 1));
    }
    const jagrec::Index key_heads = 1 + below(2);
    const jagrec::Index heads = key_heads * (1 + below(2));
    const jagrec::Index depth = 1 + below(35);
    const jagrec::Index width = 1 + below(35);
    op.weights = static_cast<jagrec::AttentionWeights>(seed % 2);
    op.is_causal = below(2) == 0;
    if (below(3) == 0) op.window = 1 + below(longest);
    op.divisor = seed % 2 == 1 ? static_cast<float>(longest) : 1;
    operands[Slot::query] = random_tensor({queries.back(), heads, depth}, seed);
    operands[Slot::key] = random_tensor({keys.back(), key_heads, depth}, seed + 1);
    operands[Slot::value] = random_tensor({keys.back(), key_heads, width}, seed + 2);
    gradient = random_tensor({queries.back(), heads, width}, seed + 3);

    const auto bias = [&](jagrec::Index size) {
      return random_tensor(below(2) == 0 ? jagrec::Shape{size} : jagrec::Shape{heads, size}, seed + 4);
    };
    const auto times = [&](jagrec::Index count) {
      Ints all(count);
      for (jagrec::Index i = 1; i < count; ++i) all[i] = all[i - 1] + (below(9) > 0 ? below(3) : below(1 << 20) - 999);
      return jagrec::Tensor(all);
    };
    if (below(2) == 0) operands[Slot::position_bias] = bias(1 + 2 * below(longest));
    if (below(2) == 0) {
      op.time_boundaries = {1, 2, 2, 3, 9, 10, 11, 12, 1000, 1 << 19, 1 << 21};
      operands[Slot::time_bias] = bias(std::ssize(op.time_boundaries) + 1);
      operands[Slot::query_times] = times(queries.back());
      operands[Slot::key_times] = times(keys.back());
    }
    if (below(2) == 0) operands[Slot::candidates] = jagrec::Tensor(candidates);
    operands[Slot::query_offsets] = jagrec::Tensor(queries);
    operands[Slot::key_offsets] = jagrec::Tensor(keys);
  }

  /// The output, and then the gradients of the first five operands. `on_backend` are the operands and the gradient.
  template <class B>
  std::vector<jagrec::AnyTensor<B>> run(const std::vector<jagrec::AnyTensor<B>>& on_backend,
                                        const jagrec::AnyTensor<B>& incoming) const {
    const jagrec::AnyTensor<B> output = jagrec::call(op, on_backend).front();
    auto results = jagrec::call(jagrec::detail::AttentionGradient{op}, on_backend, output, incoming);
    results.pop_back();
    results.insert(results.begin(), output);
    return results;
  }
};

}  // namespace test
