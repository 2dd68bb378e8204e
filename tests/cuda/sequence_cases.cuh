#pragma once

#include "tests/cuda/comparisons.cuh"
#include "tests/support/attention_calls.hpp"

namespace test::sequence_kernels {

using namespace jagrec;

TEST_CASE("attention and its gradients are the CPU's, for bags that are longer than a warp") {
  for (unsigned seed = 0; seed < 12; ++seed) {
    CAPTURE(seed);
    const AttentionCall call(seed, seed < 4 ? 33 + 11 * seed : 1 + seed);
    check_same(call.run<Cuda>(to(call.operands, Cuda{}), to(call.gradient, Cuda{})),
               call.run<Cpu>(call.operands, call.gradient), reordering);
  }
}

TEST_CASE("the norms and their gradients are the CPU's, for rows that threads share") {
  const auto outputs = []<class B>(const std::vector<FloatsOn<B>>& p) {
    return with_loss<B>({layer_norm(p[0], p[1], p[1]), rms_norm(p[0]) * p[1]});
  };
  for (const Index width : {5, 40, 300}) {
    CAPTURE(width);
    check_gradients_agree(
        trace_function(std::vector{random_tensor({3, width}, 1), random_tensor({width}, 2, -0.5F, 0.5F)}, outputs));
  }
}

TEST_CASE("the top items are the CPU's, in each format") {
  constexpr Index rows = 700;
  constexpr Index width = 5;
  // Whole numbers, which every order sums exactly. Many scores tie.
  Floats numbers = round(random_tensor({rows, width}, 0, 0, 15)).to_vector();
  for (Index row = 0; row < rows; ++row) std::ranges::copy(Floats{0, 15}, &numbers[row * width]);
  const Tensor<float> queries = round(random_tensor({3, width}, 1, -2, 2));
  const auto exclude = JaggedTensor<Index>::from_lengths(arange(400) * 2 - 7, {300, 0, 100});
  for (const DataType format : {DataType::fp32, DataType::fp16, DataType::int4}) {
    const AnyTensor<> table =
        detail::make_rows({}, detail::storage_type(format, rows, width), format, width,
                          [&](Index row, float* to) { std::copy_n(&numbers[row * width], width, to); });
    for (const Index k : {0, 9, 400}) {
      const auto search = [&](const auto& own, const auto& items, const auto& seen) {
        return top_items(own, items, k, {seen, format});
      };
      check_agrees(0, search, queries, table, exclude);
    }
  }
}

TEST_CASE("the sequence models train as on the CPU, with dropout, clipping and a schedule") {
  const auto items = JaggedTensor<Index>::from_lengths(arange(9) * 5 % 7, {5, 0, 4});
  const ItemSequences<> history{items, items * items * 100};
  const SequenceModelConfig config{.num_items = 7, .embedding_dim = 4, .num_layers = 1, .max_length = 4};
  const auto loss = [](const auto& models, const auto& own) {
    const auto states = models.first(own) + models.second.encode_candidates(own, own);
    return full_softmax_loss(states.values(), models.first.table(), own.items.values());
  };
  const Exported<> model = trace_function(std::pair(HSTU<>(config), SASRec<>(config)), loss, history);
  const auto trained = [&]<class B>(const Exported<B>& own) {
    const Differentiated<B> program = differentiate(own);
    Optimizer<B> optimizer(Sgd{1}, Sgd{1}, {.max_gradient_norm = 0.1F, .schedule{2}});
    Workspace<B> workspace;
    for (Index step = 0; step < 2; ++step) {
      workspace.set_step(step);
      optimizer.step(program.template run<FloatsOn<B>>(workspace, to(history, B{})).gradients);
    }
    return own.parameters().values();
  };
  const auto on_gpu = trained(on_cuda(model));
  check_same(on_gpu, trained(model), reordering);
}

TEST_CASE("bags that do not fit each other raise an error at the next wait") {
  using Rows = JaggedTensor<float, Cuda>;
  const Rows x = Rows::from_lengths(to(random_tensor({4, 2}, 0), Cuda{}), {3, 1});
  const Tensor<Index, Cuda> too_many{0, 2};
  CHECK_ERROR("the same lengths, got the offsets 3 and 2 at position 1",
              (x + Rows::from_lengths(x.values(), {2, 2})).values().to_vector());
  CHECK_ERROR("got 2 for bag 1, which has 1", split_bags(x, too_many));
  CHECK_ERROR("got 2 for bag 1, which has 1", jagged_attention(x, x, x, {.candidates = too_many}).values().to_vector());
}

}  // namespace test::sequence_kernels
