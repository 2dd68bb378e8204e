#include <jagrec/models/dlrm.hpp>
#include <jagrec/ops/loss.hpp>
#include <jagrec/train/metrics.hpp>
#include <jagrec/train/pipeline.hpp>
#include <memory_resource>

#include "tests/support/allocations.hpp"
#include "tests/support/batches.hpp"
#include "tests/support/probe.hpp"
#include "tests/support/reference_rules.hpp"

using namespace jagrec;
using namespace test;

namespace {

template <class B>
struct Batch {
  FloatsOn<B> dense;
  IdsOn<B> ids;
  FloatsOn<B> labels;
  JAGREC_FIELDS(dense, ids, labels)
};

template <class B>
struct Clicks {
  DLRM<B> dlrm;
  JAGREC_FIELDS(dlrm)

  auto operator()(const Batch<B>& batch) const {
    const FloatsOn<B> logits = dlrm(batch.dense, batch.ids);
    return std::pair(binary_cross_entropy_with_logits(logits, batch.labels), logits);
  }
};

using Result = std::pair<Tensor<float>, Tensor<float>>;

/// Two of its three features share a table, and the third table is the first again.
Clicks<Cpu> make_model(Index rows = 12, Index width = 3) {
  EmbeddingBagCollection<> bags{
      {"t", rows, width, {"a", "b"}}, {"u", rows, width, {"c"}, Pooling::mean}, {"v", rows, width, {"c"}}};
  bags.set_weight("v", bags.weight("t"));
  return {{bags, {2, {width}, {8, 1}}}};
}

/// A sample is a click if its bag under "a" holds an even id.
Batch<Cpu> make_batch(unsigned seed, Index samples = 4, Index rows = 12) {
  const Ids ids = random_batch({"a", "b", "c"}, {.samples = samples, .rows = rows, .longest = 2, .seed = seed});
  const Index* const offsets = ids.offsets().data();
  Floats labels(samples);
  for (Index i = 0; i < samples; ++i) {
    labels[i] = std::any_of(ids.values().data() + offsets[i], ids.values().data() + offsets[i + 1],
                            [](Index id) { return id % 2 == 0; })
                    ? 1
                    : 0;
  }
  return {random_tensor({samples, 2}, seed), ids, labels};
}

Floats all_weights(const Clicks<Cpu>& model) {
  Floats weights;
  for (const AnyTensor<>& leaf : pytree::flatten(model).leaves)
    std::ranges::copy(leaf.as<float>().to_vector(), std::back_inserter(weights));
  return weights;
}

void check_against_reference(const UpdateRule& dense_rule, const UpdateRule& table_rule) {
  const Differentiated<> program = differentiate(trace(make_model(), make_batch(0)));
  Optimizer<> optimizer(dense_rule, table_rule);
  std::map<std::string, ReferenceState> references;
  for (int step = 1; step <= 10; ++step) {
    const Batch<Cpu> batch = make_batch(step, 2);
    const Gradients<> gradients = program.run<Result>(batch).gradients;
    for (const std::string& path : gradients.keys()) {
      const auto parameter = gradients[path].parameter().as<float>();
      const Floats weights = parameter.to_vector();
      const std::vector<double> zeros(weights.size());
      ReferenceState& reference =
          references.try_emplace(path, ReferenceState{{weights.begin(), weights.end()}, zeros, zeros}).first->second;
      const bool is_table = gradients[path].is_sparse();
      const Ints used = (path.ends_with("u.weight") ? batch.ids["c"].values() : batch.ids.values()).to_vector();
      const Index width = parameter.shape().numel(1);
      for (Index row = 0; row < parameter.size(0); ++row) {
        if (is_table && std::ranges::count(used, row) == 0) continue;
        reference.update(is_table ? table_rule : dense_rule, row * width, width, gradients[path].to_dense().to_vector(),
                         step);
      }
    }
    optimizer.step(gradients);
    for (const auto& [path, reference] : references)
      CHECK(distance(gradients[path].parameter().as<float>().to_vector(), reference.w) < 1e-6);
  }
}

struct Source {
  std::vector<Batch<Cpu>> batches;
  std::size_t position = 0;

  std::optional<Batch<Cpu>> next() {
    return position < batches.size() ? std::optional(batches[position++]) : std::nullopt;
  }
};

template <class B>
struct WeightedSum {
  EmbeddingBagCollection<B> bags;
  JAGREC_FIELDS(bags)

  auto operator()(const KeyedJaggedTensor<std::int32_t, B>& ids, const FloatsOn<B>& scale) const {
    return sum(sqrt(bags(ids).values()) * 0 + bags(ids).values() * scale);
  }
};

}  // namespace

TEST_CASE("each rule updates a used row once, from its summed gradient, and leaves the others alone") {
  for (const UpdateRule& rule : std::vector<UpdateRule>{
           Sgd{0.1F}, Adagrad{0.1F}, RowWiseAdagrad{0.1F}, RowWiseAdagrad{0.1F, 1e-3F, 0.05F, WeightDecay::l2},
           RowWiseAdagrad{0.1F, 1e-3F, 0.05F, WeightDecay::decoupled}, Adam{}, Adam{0.05F, 0.5F, 0.9F, 1e-3F, 0.1F}}) {
    CAPTURE(rule.index());
    check_against_reference(rule, rule);
  }
  check_against_reference(Adam{}, RowWiseAdagrad{});
}

TEST_CASE("row-wise Adagrad gives the worked example") {
  EmbeddingBagCollection<> bags{{"t", 2, 4}};
  bags.set_weight("t", matrix(2, Floats(8, 1)));
  TrainPipeline pipeline(WeightedSum<Cpu>{bags}, RowWiseAdagrad{0.1F});
  pipeline.step(KeyedJaggedTensor<std::int32_t>::from_lengths({"t"}, {1}, {1}), matrix(1, {1, 1, 1, 5}));
  const double k = 0.1 / std::sqrt(7);
  CHECK(distance(bags.weight("t").as<float>().to_vector(),
                 std::vector<double>{1, 1, 1, 1, 1 - k, 1 - k, 1 - k, 1 - 5 * k}) < 1e-7);
}

TEST_CASE("a gradient that is not finite changes nothing, even though the loss is") {
  EmbeddingBagCollection<> bags{{"t", 1, 2}};
  bags.set_weight("t", matrix(1, {0, 1}));  // The square root has no slope at 0.
  TrainPipeline pipeline(WeightedSum<Cpu>{bags}, Sgd{});
  CHECK_ERROR("finite gradient for bags.embedding_bags.t.weight",
              pipeline.step(KeyedJaggedTensor<std::int32_t>::from_lengths({"t"}, {0}, {1}), matrix(1, {1, 1})));
  CHECK(bags.weight("t").as<float>().to_vector() == Floats{0, 1});
}

TEST_CASE("a gradient that ids' weights would make overflow changes nothing") {
  EmbeddingBagCollection<> bags({{"t", 1, 1}}, {.is_weighted = true});
  bags.set_weight("t", matrix(1, {1e-10F}));
  TrainPipeline pipeline(WeightedSum<Cpu>{bags}, Adagrad{});
  for (const float weight : {1e20F, 3e38F}) {
    const auto ids = KeyedJaggedTensor<std::int32_t>::from_lengths({"t"}, {0}, {1}).with_weights({weight});
    CHECK_ERROR("finite gradient", pipeline.step(ids, matrix(1, {4})));
  }
  CHECK(bags.weight("t").as<float>().item() == 1e-10F);
}

TEST_CASE("parameters that partly overlap are refused") {
  EmbeddingBagCollection<> bags{{"a", 5, 2}, {"b", 2, 2}};
  bags.set_weight("b", bags.weight("a").as<float>().rows(1, 2));
  TrainPipeline pipeline(WeightedSum<Cpu>{bags}, Sgd{});
  CHECK_ERROR("overlap",
              pipeline.step(KeyedJaggedTensor<std::int32_t>::from_lengths({"a", "b"}, {}, {}), matrix(1, {1})));
}

TEST_CASE("training learns, in the caller's model") {
  const Clicks<Cpu> model = make_model(12, 8);
  const Batch<Cpu> held_out = make_batch(0, 300);
  const auto held_out_auc = [&] { return auc(model(held_out).second.to_vector(), held_out.labels.to_vector()); };
  CHECK(held_out_auc() < 0.8);
  TrainPipeline pipeline(model, Adagrad{0.1F});
  for (unsigned seed = 1; seed <= 150; ++seed) pipeline.step(make_batch(seed, 32));
  CHECK(held_out_auc() > 0.99);
}

TEST_CASE("progress runs each batch once, in order, and again after a rewind") {
  const Clicks<Cpu> model = make_model();
  TrainPipeline pipeline(model, Sgd{});
  Source source{{make_batch(1, 3), make_batch(2, 0), make_batch(3, 1)}};
  const Floats first_logits = model(source.batches[0]).second.to_vector();
  std::vector<Result> results;
  for (int epoch = 0; epoch < 2; ++epoch, source.position = 0) {
    while (const auto result = pipeline.progress(source)) results.push_back(*result);
  }
  Ints sizes;
  for (const Result& result : results) sizes.push_back(result.second.numel());
  CHECK(sizes == Ints{3, 0, 1, 3, 0, 1});
  CHECK(results[0].second.to_vector() == first_logits);
  CHECK(pipeline.optimizer().steps() == 6);
}

TEST_CASE("failed steps leave no trace in the weights or the optimizer's state") {
  const Clicks<Cpu> clean = make_model();
  const Clicks<Cpu> disturbed = make_model();
  TrainPipeline undisturbed(clean, Adam{});
  TrainPipeline pipeline(disturbed, Adam{});
  const Cpu exhausted({.memory = std::pmr::null_memory_resource()});
  for (unsigned seed = 0; seed < 3; ++seed) {
    const Batch<Cpu> good = make_batch(seed);
    CHECK_ERROR("got 12", pipeline.step(Batch<Cpu>{
                              good.dense.rows(0, 1), Ids::from_lengths({"a", "b", "c"}, {0, 12}, {1, 0, 1}), {1}}));
    CHECK_ERROR("finite loss", pipeline.step(Batch<Cpu>{good.dense * test::nan, good.ids, good.labels}));
    CHECK_ERROR("targets of float32[4]", pipeline.step(Batch<Cpu>{good.dense, good.ids, {1}}));
    CHECK_ERROR("\"c\" not found", pipeline.step(Batch<Cpu>{good.dense, good.ids.permute({0, 1}), good.labels}));
    const Batch<Cpu> large = make_batch(seed, 50);
    without_tensor_memory([&] { CHECK_ERROR("cannot allocate", pipeline.step(large)); });
    pipeline.step(good);
    undisturbed.step(good);
    // Expanding a variable batch into the traced form takes the batch's own memory.
    const Batch<Cpu> variable{large.dense, large.ids.deduplicate(), large.labels};
    CHECK_ERROR("cannot allocate", pipeline.step(to(variable, exhausted)));
  }
  CHECK(all_weights(disturbed) == all_weights(clean));
  CHECK(all_weights(disturbed) != all_weights(make_model()));
}

TEST_CASE("training gives the same bits on any number of threads and in any key order") {
  const auto train = [](int threads, const Ints& order) {
    const Clicks<Cpu> model = make_model(700, 48);
    TrainPipeline pipeline(model, Adagrad{});
    const Cpu cpu({.threads = threads});
    for (unsigned seed = 0; seed < 2; ++seed) {
      Batch<Cpu> batch = to(make_batch(seed, 1200, 700), cpu);
      if (seed > 0) batch.ids = batch.ids.permute(order);
      pipeline.step(batch);
    }
    return all_weights(model);
  };
  CHECK(train(3, {2, 0, 1}) == train(1, {0, 1, 2}));
}

TEST_CASE("frozen tables stay as they are") {
  const EmbeddingBagCollection<> bags = make_model().dlrm.embedding_bag_collection();
  const Floats before = bags.weight("u").as<float>().to_vector();
  const Clicks<Cpu> model{{freeze(bags), {2, {3}, {8, 1}}}};
  const Floats all_before = all_weights(model);
  TrainPipeline(model, Sgd{}).step(make_batch(1));
  CHECK(bags.weight("u").as<float>().to_vector() == before);
  CHECK(all_weights(model) != all_before);
  CHECK_ERROR("no trainable parameter", TrainPipeline(freeze(model), Sgd{}).step(make_batch(1)));
}

TEST_CASE("settings out of range are refused") {
  CHECK_ERROR("learning rate of 0 or more, got -1", Optimizer<>(Sgd{-1}));
  CHECK_ERROR("learning rate", Optimizer<>(Sgd{test::nan}));
  CHECK_ERROR("epsilon above 0", Optimizer<>(Adagrad{.epsilon = 0}));
  CHECK_ERROR("betas in [0, 1), got 1", Optimizer<>(Adam{.beta2 = 1}));
}

TEST_CASE("AUC counts ties as half, and log loss stays finite") {
  CHECK(auc(Floats{0.1F, 0.4F, 0.35F, 0.8F}, Floats{0, 0, 1, 1}) == 0.75);
  CHECK(auc(Floats{1, 1, 1, 2}, Floats{0, 1, 0, 1}) == 0.75);
  CHECK(auc(Floats{2, 1}, Floats{0, 1}) == 0);
  CHECK(log_loss(Floats{0.5F, 0.25F}, Floats{1, 0}) == doctest::Approx(-std::log(0.5 * 0.75) / 2));
  CHECK(log_loss(Floats{0}, Floats{1}) == doctest::Approx(23 * std::log(2)));
  CHECK_ERROR("both labels", auc(Floats{1, 2}, Floats{1, 1}));
  CHECK_ERROR("NaN for sample 1", auc(Floats{1, test::nan}, Floats{0, 1}));
  CHECK_ERROR("got 2 for sample 0", auc(Floats{1}, Floats{2}));
  CHECK_ERROR("each of 1 scores, got 0", log_loss(Floats{1}, Floats{}));
  CHECK_ERROR("in [0, 1], got 3", log_loss(Floats{3}, Floats{1}));
}

TEST_CASE("without stochastic rounding, a 16-bit table takes the step of a float one, rounded to nearest") {
  const auto loss = [](const auto& bags, const auto& ids) { return sum(tanh(bags(ids).values())); };
  const auto after_a_step = [&](const EmbeddingBagCollection<>& bags) {
    TrainPipeline(Probe<EmbeddingBagCollection<>, decltype(loss)>{bags, loss},
                  Optimizer<>(Sgd{}, RowWiseAdagrad{0.1F}, {.stochastic_rounding = false}))
        .step(random_batch({"t"}, {.seed = 1}));
    return bags;
  };
  for (const DataType format : {DataType::fp16, DataType::bf16}) {
    const EmbeddingBagCollection<> start{{.name = "t", .num_embeddings = 5, .embedding_dim = 19, .data_type = format}};
    const EmbeddingBagCollection<> trained = after_a_step(clone(start));
    CHECK(allclose(trained, quantize(after_a_step(quantize(start, DataType::fp32)), format), {0, 0}));
    CHECK(!allclose(trained, start));
  }
}

TEST_CASE("a variable batch trains as its expansion does, and leaves the rows of an unused bag alone") {
  const auto loss = [](const auto& bags, const auto& ids) { return sum(tanh(bags(ids).values())); };
  const auto after_a_step = [&](const Ids& ids) {
    const EmbeddingBagCollection<> bags{{"t", 5, 3, {}, Pooling::mean}};
    TrainPipeline(Probe<EmbeddingBagCollection<>, decltype(loss)>{bags, loss},
                  RowWiseAdagrad{.learning_rate = 0.1F, .weight_decay = 1})
        .step(ids);
    return bags;
  };
  const Ids ids = Ids::from_variable_batch({"t"}, {0, 1, 4, 1, 2}, {2, 1, 2}, {3})
                      .with_inverse_indices(Tensor<Index>{2, 0, 2, 2}.reshape({1, 4}));
  CHECK(allclose(after_a_step(ids), after_a_step(ids.expand())));
}
