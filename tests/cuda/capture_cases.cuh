#pragma once

// Requests and training steps as CUDA graphs, and steps that do not wait.

#include <cmath>
#include <limits>

#include "tests/cuda/pipeline_cases.cuh"

namespace test::captures {

using namespace jagrec;
using runtime::Batch;
using runtime::batch_of;
using runtime::ClickLoss;

/// Bags of 0 to `longest` ids.
inline Batch<Cpu> ragged_batch(unsigned seed, Index samples, unsigned longest = 2) {
  std::mt19937 random(seed);
  Ints lengths(2 * samples);
  Ints ids;
  for (Index& length : lengths) {
    length = static_cast<Index>(random() % (longest + 1));
    for (Index i = 0; i < length; ++i) ids.push_back(static_cast<Index>(random() % 20));
  }
  return {random_tensor({samples, 3}, seed), Ids::from_lengths({"a", "b"}, ids, lengths),
          random_tensor({samples}, seed + 1, 0, 1)};
}

template <class B>
struct Scores {
  ClickLoss<B> model;
  JAGREC_FIELDS(model)

  FloatsOn<B> operator()(const FloatsOn<B>& dense, const IdsOn<B>& ids) const {
    return sigmoid(model.dlrm(dense, model.hash(ids)));
  }
};

template <class B>
struct DroppingLoss {
  ClickLoss<B> model;
  EmbeddingBagCollection<B> halves;
  JAGREC_FIELDS(model, halves)

  static DroppingLoss make(const B& backend) {
    return {ClickLoss<B>::make(backend),
            EmbeddingBagCollection<B>({{"h", 20, 4, {"b"}, Pooling::sum, DataType::bf16}}, {}, backend)};
  }

  FloatsOn<B> operator()(const Batch<B>& batch) const {
    return model({jagrec::dropout(batch.dense, 0.3F), batch.ids, batch.labels}) + mean(halves(batch.ids).values());
  }
};

TEST_CASE("requests of any size are served by a few graphs, with the CPU's answers and errors") {
  const Scores<Cpu> reference{ClickLoss<Cpu>::make({})};
  const Batch<Cuda> example = to(batch_of(0), Cuda{});
  const auto dense = mark_dynamic(example.dense, 0, {"batch", 0, 7});
  CapturedProgram served(trace(to(reference, Cuda{}), dense, example.ids), Cuda{});
  const auto check_answer = [&](const Tensor<float>& features, const Ids& ids) {
    CHECK(allclose(served.run<Tensor<float>>(features, ids), reference(features, ids), {reordering, reordering}));
  };
  for (unsigned seed = 0; seed < 16; ++seed) {
    const Batch<Cpu> request = ragged_batch(seed, 7 - seed % 8, /*longest=*/1);
    check_answer(request.dense, request.ids);
  }
  CHECK(served.captures() == 5);  // For 0, 1, 2, 4 and 8 samples.

  const Batch<Cpu> longer = ragged_batch(1, 5, /*longest=*/9);
  check_answer(longer.dense, longer.ids);
  check_answer(longer.dense, longer.ids.permute({1, 0}).deduplicate());
  const Batch<Cpu> bad = batch_of(1, 6, /*rows=*/999);
  CHECK_ERROR("EmbeddingBagCollection: key \"b\", sample 0", served.run<Tensor<float>>(bad.dense, bad.ids));
  CHECK_ERROR("dimension 0", served.run<Tensor<float>>(batch_of(0, 8).dense, batch_of(0, 8).ids));
  CHECK_ERROR("got float32[5, 2]", served.run<Tensor<float>>(longer.dense.columns(0, 2), longer.ids));
  CHECK_THROWS_AS(served.run<Tensor<float>>(longer.dense, batch_of(0, 6).ids), Error);
  const Batch<Cpu> last = ragged_batch(2, 6);
  const auto named = served.run({{"args.0", last.dense}, {"args.1", last.ids}});
  CHECK(allclose(named["result"].as<Tensor<float>>(), reference(last.dense, last.ids), {reordering, reordering}));
  CHECK(served.captures() == 6);
}

TEST_CASE("a model that mixes samples gets a graph for each size, and one that reads ids as numbers is refused") {
  const auto model = ClickLoss<Cuda>::make({});
  CapturedProgram served(trace(model, to(batch_of(0), Cuda{})), Cuda{});
  for (const unsigned seed : {0, 1, 2, 3}) {
    const Batch<Cpu> request = ragged_batch(seed, 5 + seed % 2, /*longest=*/1);
    CHECK(allclose(served.run<Tensor<float>>(request), to(model, Cpu{})(request), {reordering, reordering}));
  }
  CHECK(served.captures() == 2);

  const IdsOn<Cuda> ids = to(batch_of(0).ids, Cuda{});
  const auto first_ids = [](const auto& batch) { return batch["a"].to_padded_dense(1); };
  CHECK_ERROR("to read a jagged input, got", CapturedProgram(trace(first_ids, ids), Cuda{}));
  CHECK_ERROR("expected dense results", CapturedProgram(trace(HashIds<Cuda>{{"a", 3}}, ids), Cuda{}));
}

template <class B>
struct PooledLogs {
  EmbeddingBagCollection<B> bags;
  JAGREC_FIELDS(bags)

  auto operator()(const IdsOn<B>& ids) const { return cast<Index>(jagrec::log(jagrec::abs(bags(ids).values()))); }
  auto operator()(const IdsOn<B>& ids, const FloatsOn<B>& weights) const {
    return bags(ids.with_weights(weights)).values();
  }
};

TEST_CASE("a model that empty bags would break gets no more samples, and one that weighs ids by a tensor is refused") {
  const PooledLogs<Cuda> model{EmbeddingBagCollection<Cuda>({{"t", 20, 4, {"a", "b"}}})};
  const Ids ids = batch_of(0, 3).ids;
  CapturedProgram served(trace(model, to(ids, Cuda{})), Cuda{});
  CHECK(served.run<Tensor<Index>>(ids) == to(model(to(ids, Cuda{})), Cpu{}));

  const PooledLogs<Cuda> weighted{EmbeddingBagCollection<Cuda>({{"t", 20, 4, {"a", "b"}}}, {.is_weighted = true})};
  CHECK_ERROR("CapturedProgram: expected",
              CapturedProgram(trace(weighted, to(ids, Cuda{}), FloatsOn<Cuda>::zeros({12})), Cuda{}));
}

TEST_CASE("spare room is not weighed, or counted as bad ids") {
  const EmbeddingBagCollection<> bags({{"t", 10, 4, {"a", "b"}, Pooling::sum, DataType::fp32, BadIds::skip}},
                                      {.is_weighted = true});
  const FeatureProcessedEmbeddingBagCollection<> reference(bags,
                                                           PositionWeightedModuleCollection<>{{"a", 2}, {"b", 2}});
  const auto model = to(reference, Cuda{});
  const Exported<Cuda> traced = trace(model, to(batch_of(0).ids, Cuda{}));
  CapturedProgram served(traced, Cuda{});
  for (const unsigned longest : {2, 1, 0, 2}) {
    const Ids ids = ragged_batch(longest, 7, longest).ids;
    CHECK(allclose(served.run<KeyedTensor<float>>(ids), reference(ids), {reordering, reordering}));
  }
  check_same(model, reference);
}

TEST_CASE("a capturable optimizer's step is captured, and its replays train as ordinary steps do") {
  const Cuda cuda = with_own_stream(Cuda{});
  const auto optimizer = [](bool capturable) {
    const LearningRateSchedule schedule{.warmup_steps = 2, .decay = RateDecay::cosine, .total_steps = 9};
    return Optimizer<Cuda>(Adam{.epsilon = 0.1F}, Adam{.learning_rate = 0.1F, .epsilon = 0.1F},
                           {.schedule = schedule, .capturable = capturable});
  };
  TrainPipeline captured(DroppingLoss<Cuda>::make(cuda), optimizer(true));
  TrainPipeline plain(DroppingLoss<Cuda>::make(cuda), optimizer(false));
  const auto untrained = fresh_folder();
  captured.save_checkpoint(untrained);
  const Batch<Cuda> inputs = to(batch_of(0), cuda);
  CHECK(captured.step(inputs) == plain.step(inputs));
  FloatsOn<Cuda> loss;
  const CudaGraph step(cuda, [&] { loss = captured.step(inputs); });
  CHECK_ERROR("cannot wait for the device while", CudaGraph(cuda, [&] { plain.step(inputs); }));

  for (unsigned seed = 1; seed < 6; ++seed) {
    if (seed == 2) {
      // Ordinary steps that need more memory than the graph has.
      for (const bool trains : {false, true}) {
        captured.train(trains);
        plain.train(trains);
        CHECK(allclose(captured.step(batch_of(9, 40)), plain.step(batch_of(9, 40)), {reordering, reordering}));
      }
    }
    if (seed == 3) {
      captured.set_learning_rate(0.05F, 0.2F);
      plain.set_learning_rate(0.05F, 0.2F);
    }
    const Batch<Cpu> batch = ragged_batch(seed, 6);
    seed % 2 == 0 ? copy_into(inputs, batch) : copy_into(inputs, to(batch, Cuda{}));
    step.replay();
    CHECK(allclose(loss, plain.step(batch), {reordering, reordering}));
  }
  check_same(captured.model(), to(plain.model(), Cpu{}), reordering);
  CHECK(captured.optimizer().steps() == 7);

  for (const Index bad_position : {17, 12}) {
    const Batch<Cpu> bad = batch_of(0);
    bad.ids.values().mutable_data()[bad_position] = 100 + bad_position;
    copy_into(inputs, bad);
    step.replay();
  }
  CHECK_ERROR("got 117", cuda.synchronize());

  captured.load_checkpoint(untrained);
  plain.load_checkpoint(untrained);
  copy_into(inputs, batch_of(1));
  step.replay();
  plain.step(batch_of(1));
  check_same(captured.model(), to(plain.model(), Cpu{}), reordering);

  CHECK_ERROR("at batch.ids.values, expected at most int64[24]", copy_into(inputs, ragged_batch(0, 6, 30)));
  CHECK_ERROR("at batch.dense, expected float32[6, 3]", copy_into(inputs, ragged_batch(0, 5)));
  CHECK_ERROR("at batch.values, expected int64[",
              copy_into(to(batch_of(0).ids.deduplicate(), cuda), batch_of(0, 6, 1).ids.deduplicate()));
  CHECK_ERROR("expected work on this backend", CudaGraph(with_own_stream(cuda), [&] { step.replay(); }));
  CHECK_ERROR("cannot capture the default stream", CudaGraph(Cuda{}, [] {}));
}

TEST_CASE("a capturable optimizer skips the bad steps alone, and the next wait throws the first error") {
  const auto make = [](unsigned i) {
    const Batch<Cpu> batch = batch_of(i, 4, /*rows=*/i == 1 ? 999 : 20);
    if (i == 3) batch.labels.mutable_data()[0] = std::numeric_limits<float>::quiet_NaN();
    return batch;
  };
  const Stream stream;
  TrainPipeline plain(ClickLoss<Cuda>::make(stream.cuda()), Optimizer<Cuda>(Adam{}));
  const Strings outcomes = pipelines::outcomes(5, [&](unsigned i) { return plain.step(make(i)); });
  CHECK(doctest::String(outcomes[3].c_str()) == doctest::Contains("expected a finite loss, got nan"));

  SparseDistPipeline late(ClickLoss<Cuda>::make(stream.cuda()), Optimizer<Cuda>(Adam{}, Adam{}, {.capturable = true}));
  pipelines::Source<Cpu> source{make, 5};
  while (late.progress(source)) continue;
  CHECK_ERROR(outcomes[1].c_str(), stream.cuda().synchronize());
  check_same(late.model(), to(plain.model(), Cpu{}), reordering);

  const auto folder = fresh_folder();
  late.save_checkpoint(folder);
  source = {make, 1};
  while (late.progress(source)) continue;
  CHECK(late.optimizer().steps() == 4);
  late.load_checkpoint(folder);
  CHECK(late.optimizer().steps() == 3);
}

TEST_CASE("no good step is lost to a bad batch in evaluation, or in a step that waits anyway") {
  const Stream stream;
  const Batch<Cpu> bad = batch_of(1, 4, /*rows=*/999);
  TrainPipeline late(ClickLoss<Cuda>::make(stream.cuda()), Optimizer<Cuda>(Sgd{}, Sgd{}, {.capturable = true}));
  late.eval();
  late.step(bad);
  late.train();
  late.step(batch_of(0));
  CHECK_ERROR("key \"b\"", stream.cuda().synchronize());
  CHECK(late.optimizer().steps() == 1);

  const OptimizerOptions clipping{.max_gradient_norm = 1, .capturable = true};
  TrainPipeline waiting(late.model(), Optimizer<Cuda>(Sgd{}, Sgd{}, clipping));
  CHECK_ERROR("key \"b\"", waiting.step(bad));
  waiting.step(batch_of(0));
  CHECK(waiting.optimizer().steps() == 1);
}

TEST_CASE("a layer with its ReLU fused equals the eager one, keeps a NaN, and rounds its factors only if allowed") {
  CHECK_MESSAGE(detail::device::lt::is_loaded(), "without cuBLASLt, layers have no epilogues");
  const MLP<Cpu> reference(64, {32});
  const Tensor<float> x = random_tensor({16, 64}, 1);
  const auto error_on = [&](const Cuda& cuda) {
    const MLP<Cuda> layer = to(reference, cuda);
    const FloatsOn<Cuda> input = to(x, cuda);
    const Program<Cuda> program = compile(trace(layer, input));
    CHECK(program.run<FloatsOn<Cuda>>(input) == layer(input));
    CHECK(std::isnan(program.run<FloatsOn<Cuda>>(input * std::numeric_limits<float>::quiet_NaN()).to_vector()[0]));
    return distance(layer(input).to_vector(), reference(x).to_vector());
  };
  CHECK(error_on(Cuda{}) <= reordering);
  // 64 terms below 1/8, each of whose two factors is off by at most half its last place.
  CHECK(error_on(with_own_stream(Cuda({.allow_tf32_products = true}))) <= 8 * 0x1p-10);
  CHECK(error_on(Cuda({.allow_bfloat16_products = true})) <= 8 * 0x1p-7);
}

}  // namespace test::captures
