// The optimizers' kernels that this processor runs, against naive references.

#include <jagrec/cpu/occurrences.hpp>
#include <jagrec/cpu/update_task.hpp>
#include <memory>
#include <numeric>

#include "tests/support/batches.hpp"
#include "tests/support/instruction_sets.hpp"
#include "tests/support/reference_rules.hpp"

using namespace jagrec;
using namespace test;

namespace {

template <class Rule>
void run_task(const Rule& rule, InstructionSet set, const detail::UpdateTask& task) {
  using namespace jagrec::detail;
  Floats sum(whole_lines(task.update->weight.shape[1]));
  std::vector<double> totals(sum.size());
  const auto list = std::make_unique<UseList>();
  JAGREC_KERNEL_FOR(set, run_update_task<Rule>)(rule, task, {sum.data(), nullptr, totals.data(), list.get()});
}

/// Steps the middle row of three, so that a write beyond it shows. Its gradient is dense, then twice a sum of uses.
template <class Rule>
void check_rule(const Rule& rule, InstructionSet set, Index width) {
  const Floats start = random_tensor({3, width}, 1).to_vector();
  const std::vector<double> zeros(start.size());
  ReferenceState reference{{start.begin(), start.end()}, zeros, zeros};
  Floats weights = start;
  std::array<Floats, 2> state{Floats(start.size()), Floats(start.size())};
  detail::ParameterUpdate update;
  update.weight.address = weights.data();
  update.weight.dtype = DType::float32;
  update.weight.shape = {3, width};
  update.state = {state[0].data(), state[1].data()};
  for (int step = 1; step <= 3; ++step) {
    Floats gradient = random_tensor({3, width}, 1 + step).to_vector();
    update.step = step;
    update.dense.address = gradient.data();
    const std::array<detail::Contribution, 2> terms{{{gradient.data(), 0.5F}, {gradient.data() + 2 * width, -2}}};
    std::array<std::uint64_t, 2> words{0b10, 0b11};
    const detail::Uses uses{words, terms.data(), 1};
    for (Index i = 0; i < width; ++i) gradient[width + i] = 0.5F * gradient[i] - 2 * gradient[2 * width + i];
    run_task(rule, set, step == 1 ? detail::UpdateTask{&update, 1, 2} : detail::UpdateTask{&update, 0, 0, uses});
    reference.update(rule, width, width, gradient, step);
  }
  CHECK(distance(weights, reference.w) < 1e-6);
}

/// One use for each of the first rows, and then many of the next. The numbers are whole, so the sums are exact.
void check_task(InstructionSet set, Index width, Index others, Index last_uses) {
  Floats gradient(2 * width);
  std::iota(gradient.begin(), gradient.end(), 1.0F);
  const std::array<detail::Contribution, 2> terms{{{gradient.data(), 1}, {gradient.data() + width, -3}}};
  Floats weights((others + 2) * width);
  Floats expected = weights;
  std::vector<std::uint64_t> words;
  for (Index use = 0; use < others + last_uses; ++use) {
    const Index row = std::min(use, others);
    const Index term = use % 3 % 2;
    words.push_back(2 * row + term);
    for (Index i = 0; i < width; ++i) expected[row * width + i] -= terms[term].scale * terms[term].gradient[i];
  }
  detail::ParameterUpdate update;
  update.weight.address = weights.data();
  update.weight.dtype = DType::float32;
  update.weight.shape = {others + 2, width};
  run_task(Sgd{1}, set, {.update = &update, .uses = {words, terms.data(), 1}});
  CHECK(weights == expected);
}

}  // namespace

TEST_CASE("each rule steps one row of any width") {
  for (const InstructionSet set : supported_sets()) {
    for (const Index width : {1, 3, 4, 7, 8, 15, 16, 17, 32, 35, 64, 128, 181}) {
      INFO(set, ' ', width);
      check_rule(Sgd{}, set, width);
      check_rule(Adagrad{}, set, width);
      check_rule(RowWiseAdagrad{.weight_decay = 0.1F}, set, width);
      check_rule(RowWiseAdagrad{.weight_decay = 0.1F, .weight_decay_mode = WeightDecay::decoupled}, set, width);
      check_rule(Adam{.weight_decay = 0.1F}, set, width);
    }
  }
}

TEST_CASE("a task steps each of its rows once, however many uses the last one has") {
  constexpr Index most = detail::most_float_terms;
  for (const InstructionSet set : supported_sets()) {
    for (const Index width : {5, 16, 128}) {
      for (const Index others : {Index{0}, Index{1}, Index{20}, most - 1}) {
        for (const Index last_uses : {Index{1}, most, most + 1, 3 * most + 2}) {
          INFO(set, ' ', width, ' ', others, ' ', last_uses);
          check_task(set, width, others, last_uses);
        }
      }
    }
  }
}

TEST_CASE("uses are sorted by row and otherwise keep their order, in short lists and long") {
  std::mt19937_64 random(1);
  for (const Index count : {0, 1, 50, 20'000}) {
    for (const Index rows : {Index{1}, Index{200}, Index{300}, Index{5'000}, Index{800'000}, Index{1} << 40}) {
      constexpr int shift = 15;
      std::vector<std::uint64_t> words(count);
      for (Index i = 0; i < count; ++i) words[i] = random() % rows << shift | (count - i);
      std::vector<std::uint64_t> expected = words;
      std::vector<std::uint64_t> spare(count);
      std::ranges::stable_sort(expected, {}, [](std::uint64_t word) { return word >> shift; });
      CHECK(std::ranges::equal(detail::sort_by_row({words, nullptr, shift}, spare, rows).words, expected));
    }
  }
}
