// Learning rates that change, and the rounding of 16-bit weights.

#include <jagrec/jagrec.hpp>

#include "tests/dist/on_ranks.hpp"
#include "tests/dist/zoo.hpp"
#include "tests/support/files.hpp"
#include "tests/support/instruction_sets.hpp"
#include "tests/support/thread_ranks.hpp"

namespace test::optimizers {
namespace {

using namespace jagrec;

/// Each weight's gradient is how often it is read.
template <class B>
struct SumOfWeights {
  EmbeddingBagCollection<B> bags;
  Tensor<Float16, B> halves;
  FloatsOn<B> floats;
  JAGREC_FIELDS(bags, halves, floats)

  auto operator()(const IdsOn<B>& ids) const {
    return sum(bags(ids).values()) + sum(cast<float>(halves)) + sum(floats);
  }
};

/// Two deferred tables of the key "a", and dense weights, all of ones.
SumOfWeights<Cpu> ones(DataType format, Index rows = 1, Index width = 64) {
  const auto table = [&](const char* name) {
    return EmbeddingBagConfig{name, rows, width, {"a"}, Pooling::sum, format, {}, 1.0F, 1.0F};
  };
  return {EmbeddingBagCollection<>::deferred({table("t"), table("u")}), cast<Float16>(Tensor(Floats(64, 1))), {1}};
}

Floats widened(const AnyTensor<>& weight) { return call(detail::Cast{}, weight).front().as<float>().to_vector(); }
double mean_of(const AnyTensor<>& weight) { return mean(Tensor(widened(weight))).item(); }

/// A sample for each row from `first` on, `step` apart.
Ids each_row(Index rows, Index first = 0, Index step = 1) {
  Ints ids;
  for (Index id = first; id < rows; id += step) ids.push_back(id);
  return Ids::from_lengths({"a"}, ids, Ints(ids.size(), 1));
}

TEST_CASE("an optimizer keeps its state when its learning rates change") {
  const auto model = materialize(ones(DataType::fp32));
  const auto gradients = differentiate(trace(model, each_row(1))).run<Tensor<float>>(each_row(1)).gradients;
  Optimizer<> optimizer(Adagrad{0.1F});
  optimizer.step(gradients);
  optimizer.set_learning_rate(0.01F);
  optimizer.step(gradients);
  CHECK(distance(model.floats.to_vector(), Floats{0.892929F}) < 1e-6);
  CHECK(distance(widened(model.bags.weight("t")), Floats(64, 0.892929F)) < 1e-6);

  optimizer.set_learning_rate(0, 0.5F);
  CHECK_ERROR("learning rate of 0 or more, got -1", optimizer.set_learning_rate(1, -1));
  CHECK_ERROR("learning rate of 0 or more, got inf", optimizer.set_learning_rate(infinity));
  CHECK(optimizer.learning_rates() == LearningRates{0, 0.5F});
  optimizer.step(gradients);
  CHECK(distance(model.floats.to_vector(), Floats{0.892929F}) < 1e-6);
  CHECK(distance(widened(model.bags.weight("t")), Floats(64, 0.892929F - 0.5F / std::sqrt(3.0F))) < 1e-6);
}

TEST_CASE("in every pipeline a new rate holds from the next result on, though batches are fetched ahead") {
  const auto check = [](auto pipeline) {
    ListSource<Ids> source{std::vector(2, each_row(1))};
    pipeline.progress(source);
    pipeline.set_learning_rate(0.01F);
    pipeline.progress(source);
    CHECK(distance(widened(pipeline.model().bags.weight("t")), Floats(64, 0.892929F)) < 1e-6);
  };
  check(TrainPipeline(materialize(ones(DataType::fp32)), Adagrad{0.1F}));
  check(SparseDistPipeline(materialize(ones(DataType::fp32)), Adagrad{0.1F}));
  check(CompiledPipeline(materialize(ones(DataType::fp32)), Adagrad{0.1F}));
}

TEST_CASE("a checkpoint restores the rates that had been set, and otherwise those of the pipeline's own rules") {
  const auto before = fresh_folder();
  const auto after = fresh_folder();
  TrainPipeline first(materialize(ones(DataType::fp32)), Sgd{0.1F});
  first.save_checkpoint(before);
  first.set_learning_rate(0.01F, 0.02F);
  first.save_checkpoint(after);

  TrainPipeline second(materialize(ones(DataType::fp32)), Sgd{0.5F});
  second.load_checkpoint(after);
  CHECK(second.optimizer().learning_rates() == LearningRates{0.01F, 0.02F});
  second.load_checkpoint(before);
  CHECK(second.optimizer().learning_rates() == LearningRates{0.5F, 0.5F});
}

TEST_CASE("ranks must agree on the learning rates") {
  const Strings errors = on_threads(3, [](const Communicator& world) {
    const auto model = ones(DataType::fp32);
    TrainPipeline pipeline(model, Sgd{}, {.sharding = Sharding(model, world)});
    pipeline.set_learning_rate(0.1F, world.rank() == 1 ? 0.2F : 0.1F);
  });
  for (const std::string& error : errors) CHECK(error.c_str() == doctest::Contains("the same learning rates"));
}

TEST_CASE("steps too small for 16 bits add up, unless stochastic rounding is off") {
  for (const DataType format : {DataType::fp16, DataType::bf16}) {
    for (const bool is_stochastic : {true, false}) {
      INFO(format, ' ', is_stochastic);
      const auto model = materialize(ones(format));
      const auto gradients = differentiate(trace(model, each_row(1))).run<Tensor<float>>(each_row(1)).gradients;
      Optimizer<> optimizer = is_stochastic ? Sgd{1e-4F} : Optimizer<>(Sgd{1e-4F}, Sgd{1e-4F}, {false});
      for (int step = 0; step < 1000; ++step) optimizer.step(gradients);
      // Four standard deviations of a mean of 64.
      const double tolerance = format == DataType::fp16 ? 0.003 : 0.01;
      const double expected = is_stochastic ? 0.9 : 1;
      CHECK(std::abs(mean_of(model.bags.weight("t")) - expected) < tolerance);
      CHECK(std::abs(mean_of(model.halves) - expected) < 0.003);
      // Each weight is near too, which it would not be if every step drew the same numbers.
      CHECK(distance(widened(model.bags.weight("t")), std::vector(64, expected)) < 8 * tolerance);
      CHECK((model.bags.weight("t") != model.bags.weight("u")) == is_stochastic);
    }
  }
}

TEST_CASE_TEMPLATE("rounding keeps every 16-bit number, and between two picks each as often as it is near", T, Float16,
                   BFloat16) {
  const detail::WeightRounding rounding("t", 1, {0, 1});
  const auto number = [](unsigned bits) {
    return static_cast<float>(std::bit_cast<T>(static_cast<std::uint16_t>(bits)));
  };
  const auto bits_of = [](T rounded) { return unsigned{std::bit_cast<std::uint16_t>(rounded)}; };
  Index changed = 0;
  for (unsigned bits = 0; bits <= 0xFFFF; ++bits)
    changed += std::isfinite(number(bits)) && bits_of(rounding.round<T>(number(bits), bits, 0)) != bits ? 1 : 0;
  CHECK(changed == 0);

  const unsigned greatest = bits_of(T(infinity)) - 1;
  for (const unsigned bits : {0U, 5U, 0x3FFU, 0x400U, 0x3BFFU, 0x8001U, 0xC123U, greatest - 1}) {
    CAPTURE(bits);
    std::map<unsigned, int> picks;
    for (int row = 0; row < 4000; ++row)
      ++picks[bits_of(rounding.round<T>(number(bits) + (number(bits + 1) - number(bits)) / 4, row, 0))];
    CHECK(picks[bits] + picks[bits + 1] == 4000);
    CHECK(std::abs(picks[bits + 1] - 1000) < 110);  // Four standard deviations.
  }
  for (const detail::WeightRounding& each : {rounding, detail::WeightRounding()}) {
    CHECK(bits_of(each.round<T>(std::numeric_limits<float>::max(), 0, 0)) == greatest);
    CHECK(bits_of(each.round<T>(-infinity, 0, 0)) == (greatest | 0x8000U));
    CHECK(std::isnan(each.round<T>(std::bit_cast<float>(0x7FFF'FFFFU), 0, 0)));
  }
}

TEST_CASE("a step of zero leaves a 16-bit weight, and a huge one stops at the end of its range") {
  const auto model = materialize(ones(DataType::fp16));
  TrainPipeline pipeline(model, Sgd{0});
  pipeline.step(each_row(1));
  CHECK(widened(model.bags.weight("t")) == Floats(64, 1));
  pipeline.set_learning_rate(1e6F);
  pipeline.step(each_row(1));
  CHECK(widened(model.bags.weight("t")) == Floats(64, -65504));
  CHECK(widened(model.halves) == Floats(64, -65504));
}

// The rates are powers of two and the gradients whole, so the floats that are rounded are exact.
TEST_CASE("threads, instruction sets, sharding and resuming change neither the rounding nor a schedule") {
  constexpr Index rows = 40;
  const auto train = [](auto& pipeline, const Ids& ids, Index steps) {
    while (pipeline.optimizer().steps() < steps) {
      if (pipeline.optimizer().steps() == 1) pipeline.set_learning_rate(0x1p-13F, 0x1p-12F);
      pipeline.step(ids);
    }
  };
  const auto alone = [&](DataType format, Index count, const Cpu& cpu) {
    TrainPipeline pipeline(materialize(ones(format, count, 24)), Sgd{0x1p-14F});
    train(pipeline, to(each_row(count), cpu), 4);
    return pipeline.model();
  };
  const auto large = alone(DataType::fp16, 12'000, Cpu{});
  for (const InstructionSet set : supported_sets())
    CHECK(allclose(alone(DataType::fp16, 12'000, Cpu({.threads = 3, .instruction_set = set})), large, {0, 0}));

  for (const DataType format : {DataType::fp16, DataType::bf16}) {
    const auto expected = alone(format, rows, Cpu{});
    CHECK(mean_of(expected.bags.weight("t")) < 1);
    for (const ShardingType type :
         {ShardingType::table_wise, ShardingType::row_wise, ShardingType::column_wise, ShardingType::replicated}) {
      INFO(format, ' ', type);
      const auto folder = fresh_folder();
      on_ranks([&](const Communicator& world) {
        const auto model = ones(format, rows, 24);
        TrainPipeline pipeline(model, Sgd{0x1p-14F}, {.sharding = Sharding(model, world, {.type = type})});
        train(pipeline, each_row(rows, world.rank(), world.size()), 3);
        pipeline.save_checkpoint(folder);
      });
      TrainPipeline resumed(materialize(ones(format, rows, 24)), Sgd{0x1p-14F});
      resumed.load_checkpoint(folder);
      train(resumed, each_row(rows), 4);
      CHECK(allclose(resumed.model(), expected, {0, 0}));
    }
  }
}

}  // namespace
}  // namespace test::optimizers
