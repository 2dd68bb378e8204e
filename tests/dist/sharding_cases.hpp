#pragma once

// Sharded models against one process. These cases run on threads, and again under mpirun.

#include <filesystem>

#include "tests/dist/on_ranks.hpp"
#include "tests/dist/zoo.hpp"
#include "tests/support/files.hpp"

namespace test::sharding {

using namespace jagrec;
using enum ShardingType;

/// Sums are taken in another order, which after ten steps moves no weight by more than this.
inline constexpr Tolerance same_but_for_order{.relative = 1e-5, .absolute = 2e-6};

inline std::vector<PlannerOptions> every_sharding() {
  return {{.type = table_wise},
          {.type = row_wise},
          {.type = column_wise, .types{{"coded", row_wise}}},
          {.type = replicated},
          {.types{{"shared", row_wise}, {"skips", replicated}, {"placed", column_wise}, {"holes", table_wise}},
           .batch_size = 2}};
}

/// One that all of the ranks see.
inline std::filesystem::path common_folder(const Communicator& world) {
  return world.broadcast(world.rank() == 0 ? fresh_folder().string() : "", 0);
}

/// The whole weights, through a model file.
inline Dict<AnyTensor<>> weights_of(const Zoo<Cpu>& model, const Sharding<>& sharding) {
  const std::filesystem::path path = common_folder(sharding.communicator()) / "zoo.safetensors";
  save(trace(model, zoo_batch(0, 0)), sharding, path);
  return load(path).parameters();
}

/// Each rank counts the bad ids of its own samples, so those differ.
inline bool same_weights(const Dict<AnyTensor<>>& actual, const Zoo<Cpu>& model, const Tolerance& tolerance) {
  const Exported<> expected = trace(model, zoo_batch(0, 0));
  return std::ranges::all_of(expected.parameters().keys(), [&](const std::string& path) {
    return path.ends_with("bad_id_count") || allclose(actual[path], expected.parameters()[path], tolerance);
  });
}

/// Rank r has `steps` - r batches, or none.
inline ListSource<ZooBatch<Cpu>> source_of(int rank, int steps, bool deduplicated = false) {
  ListSource<ZooBatch<Cpu>> source;
  for (int step = 0; step < steps - rank; ++step) source.batches.push_back(zoo_batch(step, rank, deduplicated));
  return source;
}

/// One process, on what all the ranks' sources give together. Returns the losses.
inline Floats train_alone(const Zoo<Cpu>& model, const UpdateRule& rule, int ranks, int steps) {
  TrainPipeline pipeline(model, Optimizer<>(rule));
  Floats losses;
  for (int step = 0; step < steps; ++step) {
    std::vector<ZooBatch<Cpu>> shares;
    for (int rank = 0; rank < std::min(ranks, steps - step); ++rank) shares.push_back(zoo_batch(step, rank));
    losses.push_back(std::get<0>(pipeline.step(joined(shares))).item());
  }
  return losses;
}

template <class Pipeline>
Floats drain(Pipeline& pipeline, ListSource<ZooBatch<Cpu>> source) {
  Floats losses;
  while (const auto result = pipeline.progress(source)) losses.push_back(std::get<0>(*result).item());
  return losses;
}

TEST_CASE("every sharding gives each rank what one process gives for its samples, under the same keys") {
  on_ranks([](const Communicator& world) {
    for (const PlannerOptions& options : every_sharding()) {
      for (const bool deduplicated : {false, true}) {
        const Zoo<Cpu> model = deferred_zoo();
        const Zoo<Cpu> whole = materialize(deferred_zoo());
        const Sharding sharding(model, world, options);
        INFO(sharding.plan());
        const Program<> program = compile(sharding.apply(trace(model, zoo_batch(0, 0, deduplicated))));
        Workspace<> workspace(world);
        for (int step = 0; step < 3; ++step) {
          const ZooBatch<Cpu> batch = zoo_batch(step, world.rank(), deduplicated);
          auto expected = whole(batch);
          const auto actual = program.run<decltype(expected)>(workspace, batch);
          std::get<0>(expected) = std::get<0>(actual);  // The loss is over all ranks.
          CHECK(allclose(actual, expected, {.relative = 1e-6, .absolute = 1e-6}));
        }
        CHECK(model.bags.bad_id_count("tiny") == whole.bags.bad_id_count("tiny"));
      }
    }
  });
}

TEST_CASE(
    "ten steps under every sharding give one process's losses and weights, though batches are uneven and end early") {
  on_ranks([](const Communicator& world) {
    // A large epsilon, since these rules otherwise turn the rounding of a gradient near 0 into a whole step.
    const std::vector<UpdateRule> rules{Sgd{0.1F}, Adam{.learning_rate = 0.02F, .epsilon = 1e-2F, .weight_decay = 0.1F},
                                        RowWiseAdagrad{0.05F, 1e-2F, 0.1F}};
    for (const UpdateRule& rule : rules) {
      const Zoo<Cpu> alone = materialize(deferred_zoo());
      const Floats losses = train_alone(alone, rule, world.size(), 10);
      for (const PlannerOptions& options : every_sharding()) {
        const bool splits_rows = options.type == column_wise || !options.type;
        if (splits_rows && std::holds_alternative<RowWiseAdagrad>(rule)) continue;
        const Zoo<Cpu> model = deferred_zoo();
        const Sharding sharding(model, world, options);
        INFO(rule.index(), "\n", sharding.plan());
        CHECK(!same_weights(weights_of(model, sharding), alone, {1e-3, 1e-3}));
        SparseDistPipeline pipeline(model, Optimizer<>(rule), {.sharding = sharding});
        CHECK(distance(drain(pipeline, source_of(world.rank(), 10)), losses) <= 2e-6);
        CHECK(same_weights(weights_of(model, sharding), alone, same_but_for_order));
      }
    }
  });
}

TEST_CASE(
    "the three pipelines train a sharded model alike, bit for bit, on variable batches and with a rank without data") {
  on_ranks([](const Communicator& world) {
    const int steps = world.size() - 1;
    const auto train = [&](const auto& make_pipeline) {
      const Zoo<Cpu> model = deferred_zoo();
      const Sharding sharding(model, world, every_sharding().back());
      auto pipeline = make_pipeline(model, PipelineOptions<>{sharding});
      for (int epoch = 0; epoch < 2; ++epoch)
        CHECK(std::ssize(drain(pipeline, source_of(world.rank(), steps, true))) == steps);
      return weights_of(model, sharding);
    };
    const auto base =
        train([](const auto& model, const auto& options) { return TrainPipeline(model, Adagrad{}, options); });
    CHECK(base ==
          train([](const auto& model, const auto& options) { return SparseDistPipeline(model, Adagrad{}, options); }));
    CHECK(base == train([](const auto& model, const auto& options) {
            return CompiledPipeline(model, Adagrad{}, options, std::identity(), {.compile_on_iter = 1});
          }));
    CHECK(!same_weights(base, materialize(deferred_zoo()), {1e-4, 1e-4}));
  });
}

TEST_CASE("a checkpoint resumes bit for bit, and loads under any other sharding or none") {
  on_ranks([](const Communicator& world) {
    const Adam rule{.epsilon = 1e-2F};
    const std::filesystem::path folder = common_folder(world) / "checkpoint";
    const auto resume = [&](const PlannerOptions& options, bool saves) {
      const Zoo<Cpu> model = deferred_zoo();
      const Sharding sharding(model, world, options);
      TrainPipeline pipeline(model, rule, {.sharding = sharding});
      const std::optional<Dict<Index>> position = pipeline.load_checkpoint(folder);
      CHECK(position.has_value() != saves);
      for (int step = position ? static_cast<int>((*position)["step"]) : 0; step < 6; ++step) {
        if (saves && step <= 3) pipeline.save_checkpoint(folder, {{"step", step}});
        pipeline.step(zoo_batch(step, world.rank()));
      }
      return weights_of(model, sharding);
    };
    const auto unbroken = resume(every_sharding().back(), true);
    CHECK(count_files(folder) == 1 + world.size());
    const auto without_counts = [](const Dict<AnyTensor<>>& weights) {
      std::vector<AnyTensor<>> tensors = weights.values();
      std::erase_if(tensors, [](const AnyTensor<>& tensor) { return tensor.dtype() == DType::int64; });
      return tensors;
    };
    CHECK(without_counts(resume(every_sharding().back(), false)) == without_counts(unbroken));
    for (const PlannerOptions& options : every_sharding()) {
      CHECK(allclose(without_counts(resume(options, false)), without_counts(unbroken), same_but_for_order));
    }

    const Zoo<Cpu> alone = materialize(deferred_zoo());
    TrainPipeline pipeline(alone, rule);
    CHECK(pipeline.load_checkpoint(folder) == Dict<Index>{{"step", 3}});
    for (int step = 3; step < 6; ++step) {
      std::vector<ZooBatch<Cpu>> shares(world.size());
      for (int rank = 0; rank < world.size(); ++rank) shares[rank] = zoo_batch(step, rank);
      pipeline.step(joined(shares));
    }
    CHECK(same_weights(unbroken, alone, same_but_for_order));
  });
}

TEST_CASE("a state dict that is loaded into a sharded model reaches every shard, and no rank holds a table whole") {
  on_ranks([](const Communicator& world) {
    const Zoo<Cpu> trained = materialize(deferred_zoo());
    train_alone(trained, Sgd{0.1F}, 2, 2);
    for (const PlannerOptions& options : every_sharding()) {
      for (Zoo<Cpu> model : {deferred_zoo(), materialize(deferred_zoo())}) {
        const bool is_deferred = model.bags.weight("shared").is_deferred();
        const Sharding sharding(model, world, options);
        load_state_dict(model, state_dict(trained));
        CHECK(same_weights(weights_of(model, sharding), trained, {0, 0}));
        CHECK(model.bags.weight("shared").is_deferred() == is_deferred);
      }
    }
  });
}

TEST_CASE("assigning a state dict gives a model whole tables, and leaves its Sharding the old ones") {
  on_ranks([](const Communicator& world) {
    const Zoo<Cpu> trained = materialize(deferred_zoo());
    train_alone(trained, Sgd{0.1F}, 2, 2);
    const Zoo<Cpu> model = deferred_zoo();
    const Sharding sharding(model, world);
    Zoo<Cpu> whole = model;
    load_state_dict(whole, state_dict(trained), {.assign = true});
    CHECK(same_weights(state_dict(whole), trained, {0, 0}));
    CHECK(same_weights(weights_of(model, sharding), materialize(deferred_zoo()), {0, 0}));
  });
}

TEST_CASE("a table that has grown loads from a checkpoint under any sharding, with its state") {
  on_ranks([](const Communicator& world) {
    const auto with_rows = [](Index rows) {
      return PooledSum<Cpu>{EmbeddingBagCollection<>::deferred({{"t", rows, 4}})};
    };
    const Ids ids = Ids::from_lengths({"t"}, {world.rank() + 1}, {1});
    const std::filesystem::path folder = common_folder(world);
    const auto train = [&](Index rows, ShardingType type, bool resumes) {
      const PooledSum<Cpu> model = with_rows(rows);
      const Sharding sharding(model, world, {.type = type});
      TrainPipeline pipeline(model, Adagrad{0.1F}, {.sharding = sharding});
      if (resumes) {
        pipeline.load_checkpoint(folder / "checkpoint", {.grow_tables = true});
      } else {
        pipeline.step(ids);
        pipeline.save_checkpoint(folder / "checkpoint");
      }
      pipeline.step(ids);
      save(trace(model, ids), sharding, folder / "model");
      return load(folder / "model").parameters().values().front().as<float>();
    };
    const Tensor<float> old = train(5, row_wise, false);
    const Tensor<float> fresh = materialize(with_rows(17)).bags.weight("t").as<float>();
    for (const ShardingType type : {table_wise, row_wise, column_wise, replicated}) {
      const Tensor<float> grown = train(17, type, true);
      CHECK(grown.rows(0, 5) == old);
      CHECK(grown.rows(5, 12) == fresh.rows(5, 12));
    }
  });
}

TEST_CASE("a mean over rows that are split is that of the whole bag, and a rank may have no samples") {
  on_ranks([](const Communicator& world) {
    EmbeddingCollection<> rows{{"t", 5, 2, {"a"}}};
    rows.set_weight("t", table_t());
    const auto model = std::pair(collection_t({"a"}, Pooling::mean), rows);
    const Sharding sharding(model, world, {.type = row_wise});
    const Ids ids = world.rank() == 0 ? Ids::from_lengths({"a"}, {0, 2, 4}, {3}) : Ids::from_lengths({"a"}, {}, {});
    Workspace<> workspace(world);
    const auto mean = compile(sharding.apply(trace(model.first, ids))).run<KeyedTensor<float>>(workspace, ids);
    CHECK(distance(mean.values().to_vector(), world.rank() == 0 ? Floats{3, 30} : Floats{}) <= 1e-7);
    const auto each = compile(sharding.apply(trace(rows, ids))).run<Dict<JaggedTensor<float>>>(workspace, ids);
    CHECK(each == rows(ids));
    CHECK(sharding.apply(trace(rows, ids)).parameters().values().front().size(0) <= 3);
  });
}

template <class B>
struct Centred {
  EmbeddingBagCollection<B> bags;
  JAGREC_FIELDS(bags)

  auto operator()(const IdsOn<B>& ids) const {
    const FloatsOn<B> pooled = bags(ids).values();
    const FloatsOn<B> centre = mean(pooled, 0);
    return std::tuple(mean(square(sum(pooled - centre, 1))), centre, sum(pooled, 1));
  }
};

TEST_CASE("a reduction along the batch is over all ranks, and one along another axis stays on its own") {
  on_ranks([](const Communicator& world) {
    const auto fresh = [] { return Centred<Cpu>{collection_t({"a"}, Pooling::sum)}; };
    const auto share = [](int rank) { return Ids::from_lengths({"a"}, {rank, 4, 4 - rank}, {1, 2}); };
    std::vector<Ids> shares;
    shares.reserve(world.size());
    for (int rank = 0; rank < world.size(); ++rank) shares.push_back(share(rank));

    const Centred<Cpu> whole = fresh();
    const auto [loss, centre, sums] = TrainPipeline(whole, Sgd{1e-3F}).step(Ids::join(shares));
    const Centred<Cpu> model = fresh();
    const Sharding sharding(model, world, {.type = replicated});
    const auto own = TrainPipeline(model, Sgd{1e-3F}, {.sharding = sharding}).step(share(world.rank()));
    CHECK(allclose(own, std::tuple(loss, centre, sums.rows(Index{2} * world.rank(), 2)), same_but_for_order));
    CHECK(allclose(model.bags.weight("t"), whole.bags.weight("t"), same_but_for_order));
  });
}

}  // namespace test::sharding
