// The tiles of attention against its definition. tests/ops/every_op_test.cc compares small calls with PyTorch's.

#include <jagrec/cpu/attention/bias_tiles.hpp>
#include <jagrec/cpu/kernels.hpp>

#include "tests/support/attention_calls.hpp"
#include "tests/support/instruction_sets.hpp"

namespace test::attention {
namespace {

using namespace jagrec;
using Slot = detail::AttentionSlot;
using Doubles = std::vector<double>;

/// What `AttentionCall::run` gives, a pair at a time.
class NaiveAttention {
 public:
  explicit NaiveAttention(const AttentionCall& call) : call_(call), results_(6) {
    results_[0].resize(call.gradient.numel());
    for (Index slot = 0; slot < 5; ++slot) results_[slot + 1].resize(has(slot) ? call.operands[slot].numel() : 0);
    for (Index bag = 0; bag + 1 < call.operands[Slot::query_offsets].numel(); ++bag) {
      for (Index row = integer(Slot::query_offsets, bag); row < integer(Slot::query_offsets, bag + 1); ++row) {
        for (Index head = 0; head < size(Slot::query, 1); ++head) attend(bag, row, head);
      }
    }
  }

  const std::vector<Doubles>& results() const { return results_; }

 private:
  struct Pair {
    Index key;  // Among all rows and heads.
    std::array<Index, 2> biases{-1, -1};
    double weight = 0;
    double slope = 0;
    double of_weight = 0;
  };

  bool has(Index slot) const { return call_.operands[slot].type().present(); }
  Index size(Index slot, int axis) const { return call_.operands[slot].size(axis); }
  template <class T>
  const T* elements(Index slot) const {
    return detail::ref_of(call_.operands[slot]).data<const T>();
  }
  Index integer(Index slot, Index i) const { return elements<Index>(slot)[i]; }

  std::vector<Pair> seen_by(Index bag, Index row, Index head) const {
    const Index first = integer(Slot::key_offsets, bag);
    const Index end = integer(Slot::key_offsets, bag + 1);
    const Index history = end - (has(Slot::candidates) ? integer(Slot::candidates, bag) : 0);
    const Index own = end - (integer(Slot::query_offsets, bag + 1) - row);
    std::vector<Pair> pairs;
    for (Index key = first; key < end; ++key) {
      const Index distance = std::min(key, history) - std::min(own, history);
      const bool is_near =
          std::abs(distance) < call_.op.window.value_or(1 << 30) && (distance <= 0 || !call_.op.is_causal);
      if (key < history ? !is_near : key != own) continue;
      Pair& pair =
          pairs.emplace_back(Pair{key * size(Slot::key, 1) + head / (size(Slot::query, 1) / size(Slot::key, 1))});
      const auto of_head = [&](Index slot) { return call_.operands[slot].rank() == 2 ? head * size(slot, 1) : 0; };
      if (has(Slot::position_bias)) {
        const Index reach = size(Slot::position_bias, -1) / 2;
        pair.biases[0] = of_head(Slot::position_bias) + std::clamp(distance, -reach, reach) + reach;
      }
      if (has(Slot::time_bias)) {
        const Index gap = std::abs(integer(Slot::query_times, row) - integer(Slot::key_times, key));
        pair.biases[1] = of_head(Slot::time_bias) +
                         std::ranges::count_if(call_.op.time_boundaries, [&](Index each) { return each <= gap; });
      }
    }
    return pairs;
  }

  void attend(Index bag, Index row, Index head) {
    const Index depth = size(Slot::query, 2);
    const Index width = size(Slot::value, 2);
    const Index query = row * size(Slot::query, 1) + head;
    const float* const q = elements<float>(Slot::query) + query * depth;
    const float* const k = elements<float>(Slot::key);
    const float* const v = elements<float>(Slot::value);
    const float* const g = call_.gradient.data() + query * width;
    const double scale = 1 / std::sqrt(depth);
    const double divisor = call_.op.divisor;
    const bool is_softmax = call_.op.weights == AttentionWeights::softmax;
    std::vector<Pair> pairs = seen_by(bag, row, head);
    double total = 0;
    double mean = 0;
    for (Pair& pair : pairs) {
      double score = scale * std::inner_product(q, q + depth, k + pair.key * depth, 0.0);
      for (const int i : {0, 1})
        score += pair.biases[i] < 0 ? 0 : elements<float>(Slot::position_bias + i)[pair.biases[i]];
      const double gate = 1 / (1 + std::exp(-score));
      pair.weight = is_softmax ? std::exp(score) : score * gate;
      pair.slope = gate * (1 + score * (1 - gate));
      pair.of_weight = std::inner_product(g, g + width, v + pair.key * width, 0.0) / divisor;
      total += pair.weight;
      mean += pair.weight * pair.of_weight;
    }
    for (const Pair& pair : pairs) {
      const double weight = is_softmax ? pair.weight / total : pair.weight;
      const double of_score = is_softmax ? weight * (pair.of_weight - mean / total) : pair.slope * pair.of_weight;
      for (Index i = 0; i < width; ++i) {
        results_[0][query * width + i] += weight * v[pair.key * width + i] / divisor;
        results_[3][pair.key * width + i] += weight * g[i] / divisor;
      }
      for (Index i = 0; i < depth; ++i) {
        results_[1][query * depth + i] += of_score * scale * k[pair.key * depth + i];
        results_[2][pair.key * depth + i] += of_score * scale * q[i];
      }
      for (const int i : {0, 1}) {
        if (pair.biases[i] >= 0) results_[4 + i][pair.biases[i]] += of_score;
      }
    }
  }

  const AttentionCall& call_;
  std::vector<Doubles> results_;
};

std::vector<AnyTensor<>> run_on(const Cpu& cpu, const AttentionCall& call) {
  std::vector<AnyTensor<>> operands = call.operands;
  operands[0] = detail::transfer(operands[0], cpu);
  return call.run<Cpu>(operands, call.gradient);
}

TEST_CASE("attention and its gradients follow their definition across tiles, with any number of threads") {
  for (unsigned seed = 0; seed < 26; ++seed) {
    CAPTURE(seed);
    // From 512 rows on, the backward pass takes several rounds.
    AttentionCall call(seed, seed < 2 ? 530 : seed < 10 ? 99 + seed : 1 + seed);
    if (seed < 2) call.op.window = 290;
    const NaiveAttention expected(call);
    for (const InstructionSet set : supported_sets()) {
      CAPTURE(set);
      const auto results = run_on(Cpu({.threads = 3, .instruction_set = set}), call);
      for (std::size_t i = 0; i < results.size(); ++i) {
        CAPTURE(i);
        const Floats found = results[i].type().present() ? results[i].as<float>().to_vector() : Floats();
        CHECK(distance(found, expected.results()[i]) < 1e-5);
      }
      if (set == supported_sets().back()) CHECK(results == run_on(Cpu({.instruction_set = set}), call));
    }
  }
}

TEST_CASE("a time falls in the bucket of its boundaries, whatever its size") {
  Ints boundaries;
  for (Index power = 1; power < Index{1} << 61; power *= 2)
    boundaries.insert(boundaries.end(), {power, power + power / 4, 2 * power - 1});
  Scratch scratch;
  const detail::TimeBuckets buckets(boundaries, scratch);
  for (const Index boundary : boundaries) {
    for (const Index time : {boundary - 1, boundary, boundary + 1})
      CHECK(buckets(time) == std::ranges::upper_bound(boundaries, time) - boundaries.begin());
  }
  using Limits = std::numeric_limits<Index>;
  CHECK(buckets(detail::AttentionLayout::time_between(Limits::min(), Limits::max())) == std::ssize(boundaries));
}

TEST_CASE("a history of 100,000 items needs no memory for its pairs") {
  constexpr Index length = 100'000;
  std::vector<AnyTensor<>> operands(Slot::count);
  operands[Slot::query] = operands[Slot::key] = Tensor<float>::zeros({length, 1, 1});
  Floats counts(length);
  std::iota(counts.begin(), counts.end(), 0.0F);
  operands[Slot::value] = Tensor(counts).reshape({length, 1, 1});
  operands[Slot::query_offsets] = operands[Slot::key_offsets] = Tensor<Index>{0, length};
  const detail::Attention op{.is_causal = true, .window = 4};
  const AnyTensor<> means = jagrec::call(op, operands).front();
  CHECK(means.as<float>().to_vector().back() == length - 2.5F);
  const auto ones = Tensor(Floats(length, 1)).reshape({length, 1, 1});
  const auto gradients = jagrec::call(detail::AttentionGradient{op}, operands, means, ones);
  CHECK(gradients[Slot::value].as<float>().to_vector()[length / 2] == 1);
  CHECK(gradients[Slot::value].as<float>().to_vector().back() == 0.25F);
}

}  // namespace
}  // namespace test::attention
