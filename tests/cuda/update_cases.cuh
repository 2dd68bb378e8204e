#pragma once

#include "tests/cuda/comparisons.cuh"

namespace test::updates {

using namespace jagrec;

inline const std::vector<UpdateRule> rules{Sgd{0.1F},
                                           Adagrad{0.1F, 0.1F},
                                           RowWiseAdagrad{0.1F, 0.1F},
                                           RowWiseAdagrad{0.1F, 0.1F, 0.2F, WeightDecay::l2},
                                           RowWiseAdagrad{0.1F, 0.1F, 0.2F, WeightDecay::decoupled},
                                           Adam{.learning_rate = 0.1F, .epsilon = 0.1F, .weight_decay = 0.2F}};

/// A loss on pooled rows, through dense parameters of each rank.
inline Exported<> model_of(const std::vector<EmbeddingBagConfig>& tables, const Ids& example) {
  const EmbeddingBagCollection<> bags(tables, {example.weights_or_none().has_value()});
  Index width = 0;
  for (const EmbeddingBagConfig& table : bags.embedding_bag_configs()) {
    width += table.embedding_dim * std::ssize(table.feature_names);
  }
  const auto loss = [](const auto& p, const auto& ids) {
    const auto& [module, head, scale] = p;
    return mean(tanh(head(module(ids).values())) * scale);
  };
  return trace_function(std::tuple(bags, Linear<>(width, 3), random_tensor({}, 1, 2, 3)), loss, example);
}

/// The weights after a step on each batch.
template <class B>
std::vector<AnyTensor<B>> trained(const Exported<B>& model, const UpdateRule& rule, const std::vector<Ids>& batches) {
  const Differentiated<B> program = differentiate(model);
  Optimizer<B> optimizer(rule);
  Workspace<B> workspace;
  for (const Ids& batch : batches)
    optimizer.step(program.template run<FloatsOn<B>>(workspace, to(batch, B{})).gradients);
  return model.parameters().values();
}

inline void check_training_agrees(const Exported<>& model, const UpdateRule& rule, const std::vector<Ids>& batches,
                                  double tolerance = reordering) {
  const std::vector<AnyTensor<>> before = clone(model.parameters().values());
  const auto found = trained(on_cuda(model), rule, batches);
  check_same(found, trained(model, rule, batches), tolerance);
  CHECK_FALSE(allclose(to(found, Cpu{}).front(), before.front(), {tolerance, tolerance}));
}

TEST_CASE("each rule updates tables of any width, and dense parameters") {
  for (unsigned seed = 0; seed < 2 * rules.size(); ++seed) {
    CAPTURE(seed);
    BatchOptions form = batch_form(seed, /*rows=*/7);
    std::vector<Ids> batches;
    for (const Index samples : {20, 0, 3}) {
      form.samples = samples;
      batches.push_back(random_batch({"a", "unused", "b"}, form));
    }
    std::vector<EmbeddingBagConfig> tables{{"t", 7, 8, {"a", "b"}, Pooling::mean}, {"u", 9, 136, {"b"}}};
    if (seed >= rules.size()) tables.insert(tables.end(), {{"v", 7, 1, {"a"}}, {"w", 8, 131, {"b"}}});
    check_training_agrees(model_of(tables, batches[0]), rules[seed % rules.size()], batches);
  }
}

TEST_CASE("16-bit tables are updated in float and rounded") {
  const Ids batch = random_batch({"a"}, {.samples = 9});
  // One unit in the last place of a number below 1, since a sum in another order may round the other way.
  for (const auto& [format, unit] : {std::pair(DataType::fp16, 0x1p-11), std::pair(DataType::bf16, 0x1p-8)}) {
    for (const Index width : {8, 5}) {
      check_training_agrees(model_of({{"a", 5, width, {}, Pooling::sum, format}}, batch), rules[2], {batch}, unit);
    }
  }
}

TEST_CASE("stochastic rounding picks what the CPU's does") {
  const auto loss = [](const auto& model, const auto& ids) {
    return sum(model.first(ids).values()) + sum(cast<float>(model.second));
  };
  const Ids batch = random_batch({"a"}, {.samples = 9});
  for (const DataType format : {DataType::fp16, DataType::bf16}) {
    const std::pair weights(EmbeddingBagCollection<>{{"a", 5, 37, {}, Pooling::sum, format}},
                            cast<Float16>(random_tensor({3, 8}, 1)));
    // The rate is a power of two and the gradients are whole, so the floats that are rounded are the same.
    check_training_agrees(trace_function(weights, loss, batch), Sgd{0x1p-14F}, {batch, batch, batch}, 0);
  }
}

TEST_CASE("rows are summed exactly wherever their uses fall among the chunks") {
  const auto loss = [](const auto& bags, const auto& ids) { return sum(bags(ids).values()); };
  const auto zeros = EmbeddingBagConfig{
      .name = "t", .num_embeddings = 6, .embedding_dim = 4, .weight_init_min = 0, .weight_init_max = 0};
  for (const Ints& uses : {Ints{32, 32, 1}, Ints{31, 2, 31, 64, 0, 33}, Ints{1, 96, 31},
                           Ints{512, 513, 511, 1, 1, 1024}, Ints{3, 20'000, 2, 0, 600, 1}}) {
    CAPTURE(uses);
    Ints ids;
    Floats expected(24);
    for (Index row = 0; row < std::ssize(uses); ++row) {
      ids.insert(ids.end(), uses[row], row);
      std::fill_n(expected.begin() + 4 * row, 4, static_cast<float>(-uses[row]));
    }
    std::shuffle(ids.begin(), ids.end(), std::mt19937(1));
    const Ids batch = Ids::from_lengths({"t"}, ids, Ints(ids.size(), 1));
    const Exported<> model = trace_function(EmbeddingBagCollection<>{zeros}, loss, batch);
    CHECK(trained(on_cuda(model), Sgd{1}, {batch}).front().as<float>().to_vector() == expected);
  }
}

TEST_CASE("a list whose chunks are neither the shortest nor the longest is summed exactly") {
  const auto loss = [](const auto& bags, const auto& ids) { return sum(bags(ids).values()); };
  const EmbeddingBagCollection<> bags{
      {.name = "t", .num_embeddings = 40, .embedding_dim = 68, .weight_init_min = 0, .weight_init_max = 0}};
  const Ids batch = random_batch({"t"}, {.samples = 130, .rows = 40, .longest = 127, .shortest = 127});
  check_training_agrees(trace_function(bags, loss, batch), Sgd{1}, {batch}, 0);
}

TEST_CASE("training gives the same bits every time, when one row takes most of the hits") {
  const Ids uniform = random_batch({"a", "b"}, {.samples = 1500, .rows = 100, .weighted = true});
  Ints ids = uniform.values().to_vector();
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = i % 10 == 0 ? ids[i] : 42;
  const Ids skewed = uniform.with_values(Tensor(ids));
  const Exported<> model = model_of({{"t", 100, 12, {"a", "b"}}}, skewed);
  const auto first = trained(on_cuda(model), rules[2], {skewed, skewed});
  for (int again = 0; again < 2; ++again) CHECK((trained(on_cuda(model), rules[2], {skewed, skewed}) == first));
  check_training_agrees(model, rules[2], {skewed, skewed});
}

}  // namespace test::updates
