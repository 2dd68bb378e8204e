#include <jagrec/jagrec.hpp>

#include "tests/dist/on_ranks.hpp"
#include "tests/support/batches.hpp"
#include "tests/support/files.hpp"

namespace test::dropping {
namespace {

using namespace jagrec;

/// Its loss, and then what two dropouts with one seed leave of its rows, which start as ones.
template <class B>
struct DroppedRows {
  EmbeddingCollection<B> items;
  JAGREC_FIELDS(items)

  std::vector<FloatsOn<B>> operator()(const IdsOn<B>& ids) const {
    const FloatsOn<B> rows = items(ids)["a"].values();
    const FloatsOn<B> first = dropout(rows, 0.25F, 7);
    const FloatsOn<B> second = dropout(rows, 0.25F, 7);
    return {sum(first * second), first, second};
  }
};

DroppedRows<Cpu> dropped_rows(Index width) {
  return {EmbeddingCollection<>::deferred(
      {{.name = "a", .num_embeddings = 9, .embedding_dim = width, .weight_init_min = 1.0F, .weight_init_max = 1.0F}})};
}

/// A sample of two ids for each number in [first, end).
Ids pairs_of_ids(Index first, Index end) {
  Ints ids;
  for (Index i = first; i < end; ++i) ids.insert(ids.end(), {i % 9, i * i % 9});
  return Ids::from_lengths({"a"}, ids, Ints(end - first, 2));
}

TEST_CASE("dropout is on only in a training step, and differs by step and by call") {
  using Results = std::vector<Tensor<float>>;
  const auto model = materialize(dropped_rows(101));
  const Ids ids = pairs_of_ids(0, 100);
  const Exported<> traced = trace(model, ids);
  for (const bool for_serving : {false, true})
    CHECK(compile(traced, {.for_serving = for_serving}).run<Results>(ids) == model(ids));
  CHECK(model(ids)[0].item() == 200 * 101);

  TrainPipeline pipeline(model, Sgd{0});
  const Results step = pipeline.step(ids);
  const auto share = [](const Tensor<bool>& mask) { return doctest::Approx(mean(mask).item()).epsilon(0.01); };
  CHECK(share(eq(step[1], 0)) == 0.25);
  CHECK(share(eq(step[1], 4.0F / 3)) == 0.75);
  CHECK(share(eq(step[1], 0) & eq(step[2], 0)) == 0.0625);
  CHECK(share(eq(step[1], 0) & eq(pipeline.step(ids)[1], 0)) == 0.0625);
  pipeline.eval();
  CHECK(pipeline.step(ids) == model(ids));

  const Differentiated<> by_hand = differentiate(traced);
  CHECK_ERROR("call Workspace::set_step", by_hand.run<Results>(ids));
  Workspace<> workspace;
  workspace.set_step(0);
  const auto outcome = by_hand.run<Results>(workspace, to(ids, Cpu({.threads = 3})));
  CHECK(outcome.result == step);
  CHECK(sum(outcome.gradients.values()[0].to_dense()).item() == doctest::Approx(2 * step[0].item()));
  CHECK_ERROR("expected a probability from 0 to 1, got 1.5", dropout(step[0], 1.5F));
}

TEST_CASE("sharding and resuming change neither dropout, nor clipping, nor a schedule") {
  const auto optimizer = [] {
    return Optimizer<>(Sgd{0.5F}, Sgd{0.5F}, {.max_gradient_norm = 2, .schedule{2, RateDecay::linear, 6}});
  };
  constexpr Index samples = 11;
  TrainPipeline alone(materialize(dropped_rows(7)), optimizer());
  for (int step = 0; step < 4; ++step) alone.step(pairs_of_ids(0, samples));
  CHECK_FALSE(allclose(alone.model(), materialize(dropped_rows(7)), {1e-2, 1e-2}));
  for (const ShardingType type : {ShardingType::table_wise, ShardingType::row_wise, ShardingType::replicated}) {
    CAPTURE(type);
    const auto folder = fresh_folder();
    on_ranks([&](const Communicator& world) {
      const auto model = dropped_rows(7);
      TrainPipeline pipeline(model, optimizer(), {.sharding = Sharding(model, world, {.type = type})});
      const auto start = [&](Index rank) { return samples * rank * rank / world.size() / world.size(); };
      for (int step = 0; step < 3; ++step) pipeline.step(pairs_of_ids(start(world.rank()), start(world.rank() + 1)));
      pipeline.save_checkpoint(folder);
    });
    TrainPipeline resumed(materialize(dropped_rows(7)), optimizer());
    resumed.load_checkpoint(folder);
    resumed.step(pairs_of_ids(0, samples));
    CHECK(allclose(resumed.model(), alone.model(), {1e-6, 1e-6}));
  }
}

}  // namespace
}  // namespace test::dropping
