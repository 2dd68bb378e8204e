#include "tests/dist/sharding_cases.hpp"
#include "tests/support/probe.hpp"
#include "tests/support/safetensors.hpp"
#include "tests/support/thread_ranks.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Checks that every rank of two throws an error with these words.
void check_job_fails(const char* words, const std::function<void(const Communicator&)>& body) {
  for (const std::string& error : on_threads(2, body)) CHECK(error.c_str() == doctest::Contains(words));
}

struct FailingSource {
  int rank;
  int step = 0;

  std::optional<ZooBatch<Cpu>> next() {
    if (rank == 1 && step == 3) throw std::runtime_error("the disk is gone");
    return zoo_batch(step++, rank);
  }
};

/// Sums and means, with weights that are given, trained or absent, and widths on both sides of a cache line.
template <class B>
struct Pools {
  EmbeddingBagCollection<B> plain;
  EmbeddingBagCollection<B> weighted;
  FeatureProcessedEmbeddingBagCollection<B> positional;
  JAGREC_FIELDS(plain, weighted, positional)

  auto operator()(const IdsOn<B>& ids) const {
    const FloatsOn<B> pooled = concat({plain(ids).values(), weighted(ids).values(), positional(ids).values()});
    return std::tuple(sum(tanh(pooled)) * 0.1F, pooled);
  }
};

/// Ids go up to 39, which is too many for the lenient tables.
Pools<Cpu> deferred_pools() {
  using Bags = EmbeddingBagCollection<>;
  using enum Pooling;
  return {
      Bags::deferred({{"wide", 40, 37, {"b", "a"}, mean}, {"skips", 30, 3, {"c"}, mean, DataType::fp32, BadIds::skip}}),
      Bags::deferred({{"zero", 3, 16, {"a"}, sum, DataType::fp32, BadIds::row_zero}, {"scored", 40, 2, {"c"}, mean}},
                     {.is_weighted = true}),
      {Bags::deferred({{"placed", 40, 5, {"b", "c"}}}, {.is_weighted = true}), {{"b", 6}, {"c", 6}}}};
}

/// The most bytes that any rank sends in a training step of one table of width 32, whose one feature is "a".
Index busiest_traffic(int ranks, ShardingType type, const std::function<Ids(unsigned rank)>& batch_of) {
  Ints sent(ranks);
  const auto train = [&](const Communicator& world) {
    const PooledSum<Cpu> model{EmbeddingBagCollection<>::deferred({{"t", 800, 32, {"a"}}})};
    TrainPipeline pipeline(model, Sgd{}, {.sharding = Sharding(model, world, {.type = type})});
    const Ids batch = batch_of(world.rank());
    pipeline.step(batch);  // The first one also traces.
    const Index before = world.traffic().sent;
    pipeline.step(batch);
    sent[world.rank()] = world.traffic().sent - before;
  };
  CHECK(on_threads(ranks, train) == Strings(ranks));
  return std::ranges::max(sent);
}

}  // namespace

TEST_CASE("a deduplicated batch sends what its stored bags need, however many samples share them") {
  constexpr Index bags = 20;
  constexpr Index samples = 16 * bags;
  const auto stored = [](unsigned rank) {
    return random_batch({"a"}, {.samples = bags, .rows = 800, .weighted = true, .seed = rank, .shortest = 1});
  };
  const auto expanded = [&](unsigned rank) { return Ids::join(std::vector(samples / bags, stored(rank))); };
  const auto deduplicated = [&](unsigned rank) { return expanded(rank).deduplicate(); };
  for (const ShardingType type : {ShardingType::table_wise, ShardingType::row_wise, ShardingType::column_wise}) {
    INFO(type);
    const Index needed = busiest_traffic(3, type, stored);
    const Index counts_of_bags = 2 * sizeof(Index);
    CHECK(busiest_traffic(3, type, deduplicated) <= needed + counts_of_bags);
    CHECK(busiest_traffic(3, type, expanded) > 12 * needed);
  }
}

TEST_CASE("at one global batch of short bags, what a rank sends for a row-wise table falls as ranks are added") {
  constexpr Index samples = 2048;
  const auto traffic_on = [](int ranks) {
    return busiest_traffic(ranks, ShardingType::row_wise, [&](unsigned rank) {
      return random_batch({"a"}, {.samples = samples / ranks, .rows = 800, .longest = 2, .seed = rank, .shortest = 1});
    });
  };
  const Index on_two = traffic_on(2);
  const Index on_four = traffic_on(4);
  const Index on_eight = traffic_on(8);
  CHECK(on_four < on_two * 9 / 10);
  CHECK(on_eight < on_four * 7 / 10);
  // A length, an id, a row and a gradient for each of a rank's ids, of which a bag has 1.5.
  CHECK(on_eight < samples / 8 * 3 / 2 * (8 + 8 + 2 * 32 * 4));
}

TEST_CASE("random variable batches give one process's outputs, gradients and counts of bad ids under each layout") {
  using enum ShardingType;
  constexpr unsigned steps = 6;
  // Some stored bags are empty, some are shared and some are unused. A rank may have no samples.
  const auto batch_of = [](unsigned step, int rank) {
    const unsigned seed = 10 * step + rank;
    const auto samples = static_cast<Index>((step + 2 * rank) % 4 * 3);
    return random_batch({"c", "a", "b"}, {samples, 40, 6, /*weighted=*/true, /*deduplicated=*/true, seed});
  };
  // With this epsilon a step is about the gradient. The decay shows which rows were taken to have one.
  const Adam rule{.learning_rate = 1, .epsilon = 1, .weight_decay = 0.1F};
  const std::vector<PlannerOptions> layouts{
      {.type = table_wise},
      {.type = row_wise},
      {.type = column_wise},
      {.type = replicated},
      {.type = row_wise, .types{{"skips", table_wise}, {"zero", column_wise}, {"scored", replicated}}}};
  const auto compare = [&](const Communicator& world, const PlannerOptions& options) {
    const Pools<Cpu> whole = materialize(deferred_pools());
    const Pools<Cpu> counting = materialize(deferred_pools());
    const Pools<Cpu> model = deferred_pools();
    const Sharding sharding(model, world, options);
    INFO(sharding.plan());
    TrainPipeline alone(whole, rule);
    TrainPipeline pipeline(model, rule, {.sharding = sharding});
    const std::filesystem::path path = sharding::common_folder(world) / "pools.safetensors";
    for (unsigned step = 0; step < steps; ++step) {
      std::vector<Ids> shares(world.size());
      for (int rank = 0; rank < world.size(); ++rank) shares[rank] = batch_of(step, rank);
      const Ids& own = shares[world.rank()];
      const Tensor<float> expected = std::get<1>(whole(own));
      CHECK(allclose(std::get<1>(pipeline.step(own)), expected, {.relative = 1e-6, .absolute = 1e-6}));
      alone.step(Ids::join(shares));
      counting(own);
    }
    CHECK(model.plain.bad_id_count("skips") == counting.plain.bad_id_count("skips"));
    CHECK(model.weighted.bad_id_count("zero") == counting.weighted.bad_id_count("zero"));
    save(trace(model, batch_of(1, 0)), sharding, path);
    const Dict<AnyTensor<>> trained = load(path).parameters();
    const Exported<> reference = trace(whole, batch_of(1, 0));
    const Exported<> untrained = trace(counting, batch_of(1, 0));
    for (const std::string& name : reference.parameters().keys()) {
      if (name.ends_with("bad_id_count")) continue;
      INFO(name);
      CHECK(allclose(trained[name], reference.parameters()[name], sharding::same_but_for_order));
      CHECK(!allclose(trained[name], untrained.parameters()[name], {1e-3, 1e-3}));
    }
  };
  for (const int ranks : {2, 4}) {
    for (const PlannerOptions& options : layouts)
      CHECK(on_threads(ranks, [&](const Communicator& world) { compare(world, options); }) == Strings(ranks));
  }
}

TEST_CASE("a bad id in a stored bag is reported as one process reports it, though no sample uses the bag") {
  const Ids ids = Ids::from_variable_batch({"a"}, {1, 5}, {1, 1}, {2})
                      .with_inverse_indices(Tensor<Index>(Ints{0, 0}).reshape({1, 2}));
  const char* const words = "key \"a\", stored bag 1: expected an id in [0, 5) for table \"t\", got 5";
  CHECK_ERROR(words, collection_t({"a"})(ids));
  check_job_fails(words, [&](const Communicator& world) {
    const PooledSum<Cpu> model{collection_t({"a"})};
    TrainPipeline(model, Sgd{}, {.sharding = Sharding(model, world, {.type = ShardingType::row_wise})}).step(ids);
  });
}

TEST_CASE("a feature that a table repeats is sharded like any other") {
  const auto repeating = [] {
    Zoo<Cpu> model = deferred_zoo();
    model.positional = {EmbeddingBagCollection<>::deferred({{"placed", 12, 2, {"a", "a"}}}, {.is_weighted = true}),
                        {{"a", 4}}};
    model.sequences = EmbeddingCollection<>::deferred({{"holes", 12, 2, {"c", "d", "d", "a"}}});
    return model;
  };
  on_ranks([&](const Communicator& world) {
    const ZooBatch<Cpu> batch = zoo_batch(0, world.rank());
    auto expected = materialize(repeating())(batch);
    for (const ShardingType type : {ShardingType::row_wise, ShardingType::replicated}) {
      const Zoo<Cpu> model = repeating();
      const Program<> program = compile(Sharding(model, world, {.type = type}).apply(trace(model, zoo_batch(0, 0))));
      Workspace<> workspace(world);
      const auto actual = program.run<decltype(expected)>(workspace, batch);
      std::get<0>(expected) = std::get<0>(actual);  // The loss is over all ranks.
      CHECK(allclose(actual, expected, {.relative = 1e-6, .absolute = 1e-6}));
    }
  });
}

TEST_CASE("an error in any stage on one rank reaches the caller on every rank") {
  const auto train = [](const Communicator& world, auto source) {
    const Zoo<Cpu> model = deferred_zoo();
    SparseDistPipeline pipeline(model, Sgd{}, {.sharding = Sharding(model, world, {.type = ShardingType::row_wise})});
    while (pipeline.progress(source)) continue;
  };
  check_job_fails("the disk is gone", [&](const Communicator& world) { train(world, FailingSource{world.rank()}); });

  const auto spoiled = [&](const char* words, const std::function<void(ZooBatch<Cpu>&)>& spoil) {
    check_job_fails(words, [&](const Communicator& world) {
      auto source = sharding::source_of(world.rank(), 9);
      if (world.rank() == 1) spoil(source.batches[3]);
      train(world, source);
    });
  };
  spoiled("key \"b\", sample 0: expected an id in [0, 12) for table \"shared\", got 12", [](ZooBatch<Cpu>& batch) {
    batch = {Ids::from_lengths({"a", "b", "c", "d"}, {12}, {0, 1, 0, 0}).with_weights({1}), matrix(1, {0})};
  });
  spoiled("expected a finite loss", [](ZooBatch<Cpu>& batch) { batch.targets = batch.targets + infinity; });
}

TEST_CASE("ranks that differ in their plan, weights or model are told so") {
  check_job_fails("the same tables and planner options", [](const Communicator& world) {
    const Sharding sharding(deferred_zoo(), world, {.type = static_cast<ShardingType>(world.rank())});
  });
  check_job_fails("the same seed or weights", [](const Communicator& world) {
    const Sharding sharding(Linear<>(2, 2, {.seed = static_cast<std::uint64_t>(world.rank())}), world);
  });
  check_job_fails("batches of one structure", [](const Communicator& world) {
    const Zoo<Cpu> model = deferred_zoo();
    Sharding(model, world).apply(trace(model, zoo_batch(0, 0, /*deduplicated=*/world.rank() == 1)));
  });
}

TEST_CASE("what cannot be sharded is refused") {
  check_job_fails("RowWiseAdagrad needs whole rows", [](const Communicator& world) {
    const Zoo<Cpu> model = deferred_zoo();
    const TrainPipeline pipeline(model, RowWiseAdagrad{},
                                 {.sharding = Sharding(model, world, sharding::every_sharding()[2])});
  });
  const Ids ids = Ids::from_lengths({"a"}, {}, {});
  check_job_fails("only lookups to read parameters.embedding_bags.t.weight, got sum; make that table replicated",
                  [&](const Communicator& world) {
                    const auto bags = collection_t({"a"});
                    const auto tied = [](const auto& model, const auto&) {
                      return sum(model.weight("t").template as<float>());
                    };
                    Sharding(bags, world, {.type = ShardingType::row_wise}).apply(trace_function(bags, tied, ids));
                  });
  check_job_fails("give the Workspace the sharding's communicator", [&](const Communicator& world) {
    const auto bags = collection_t({"a"});
    const Sharding sharding(bags, world, {.type = ShardingType::row_wise});
    const Program<> program = compile(sharding.apply(trace(bags, ids)));
    world.barrier();
    program.run<KeyedTensor<float>>(ids);
  });
}

TEST_CASE("a damaged checkpoint, or another model's, is refused with nothing changed") {
  const std::filesystem::path folder = fresh_folder();
  CHECK(on_threads(2, [&](const Communicator& world) {
          const Zoo<Cpu> model = deferred_zoo();
          TrainPipeline pipeline(model, Adagrad{},
                                 {.sharding = Sharding(model, world, {.type = ShardingType::row_wise})});
          pipeline.step(zoo_batch(0, world.rank()));
          pipeline.save_checkpoint(folder);
        }) == Strings(2));
  Zoo<Cpu> model = materialize(deferred_zoo());
  const auto load_into = [&](const UpdateRule& rule) {
    return TrainPipeline(model, Optimizer<>(rule)).load_checkpoint(folder);
  };
  CHECK_ERROR("expected the rules [Adam, Adam], got [Adagrad, Adagrad]", load_into(Adam{}));

  // The checksums would catch the edits below first. Checkpoints of the first release have none.
  for (const char* name : {"blocks-1-0.safetensors", "blocks-1-1.safetensors"}) {
    write_file(folder / name, SafetensorsParts(read_file(folder / name)).drop_checksums().bytes());
  }
  const std::string second = read_file(folder / "blocks-1-1.safetensors");
  write_file(folder / "blocks-1-1.safetensors", read_file(folder / "blocks-1-0.safetensors"));
  CHECK_ERROR("shared.weight: expected each element once, got blocks that overlap", load_into(Adagrad{}));
  write_file(folder / "blocks-1-1.safetensors", second.substr(0, second.size() - 70));
  CHECK_ERROR("blocks-1-1.safetensors: ", load_into(Adagrad{}));
  write_file(folder / "blocks-1-1.safetensors", second);

  const std::string manifest = read_file(folder / "checkpoint.json");
  const auto load_with = [&](const std::string& from, const std::string& to) {
    write_file(folder / "checkpoint.json", std::string(manifest).replace(manifest.find(from), from.size(), to));
    return load_into(Adagrad{});
  };
  CHECK_ERROR("got blocks with a gap", load_with("\"ranks\":2", "\"ranks\":1"));
  CHECK_ERROR("expected format version 1, got 2", load_with("\"format_version\":1", "\"format_version\":2"));
  CHECK_ERROR("checkpoint.json: JSON: ", load_with("}", ""));
  CHECK_ERROR("checkpoint.json: fields: expected counts", load_with("\"ranks\":2", "\"ranks\":0"));
  std::filesystem::resize_file(folder / "checkpoint.json", (32 << 20) + 1);
  CHECK_ERROR("checkpoint.json: JSON: expected at most 33554432 bytes", load_into(Adagrad{}));
  SafetensorsParts twice(second);
  nlohmann::json& places = twice.header["__metadata__"]["jagrec.blocks"];
  places = nlohmann::json(2, nlohmann::json::parse(places.get<std::string>())[0]).dump();
  write_file(folder / "blocks-1-1.safetensors", twice.bytes());
  CHECK_ERROR("expected one block in a file, got more", load_with("", ""));
  write_file(folder / "blocks-1-1.safetensors", second);
  model.head = Linear<>(30, 2);
  CHECK_ERROR("head.weight: expected float32[2, 30], got float32[1, 30]", load_with("", ""));
  model.head = deferred_zoo().head;
  CHECK(allclose(model, materialize(deferred_zoo()), {0, 0}));

  // What a save that was killed before its manifest leaves behind.
  write_file(folder / "blocks-2-0.safetensors", "half");
  write_file(folder / "blocks-2-7.safetensors", "half");
  CHECK(load_into(Adagrad{}).has_value());
  CHECK(!allclose(model, materialize(deferred_zoo())));
  TrainPipeline(model, Adagrad{}).save_checkpoint(folder);
  CHECK(load_into(Adagrad{}).has_value());
  CHECK(count_files(folder) == 2);

  CHECK_ERROR("cannot write it", (FullDisk(1000), TrainPipeline(model, Adagrad{}).save_checkpoint(folder, {{"a", 1}})));
  CHECK(load_into(Adagrad{}) == Dict<Index>());
  CHECK(count_files(folder) == 2);
}

TEST_CASE("the checkpoint of format version 1 opens, and trains on as the run that wrote it did") {
  const std::filesystem::path folder = "tests/compatibility/release1/files";
  const Adam rule{.learning_rate = 0.02F, .epsilon = 1e-2F};
  const auto matches = [&](const Zoo<Cpu>& model, const char* name, const Tolerance& tolerance) {
    const Dict<AnyTensor<>> weights = read_state_dict(folder / name);
    const Dict<AnyTensor<>> own = state_dict(model);
    return std::ranges::all_of(weights.keys(),
                               [&](const std::string& path) { return allclose(own[path], weights[path], tolerance); });
  };
  const ZooBatch<Cpu> batch = joined({zoo_batch(3, 0), zoo_batch(3, 1)});

  const Zoo<Cpu> model = materialize(deferred_zoo());
  TrainPipeline pipeline(model, rule);
  CHECK(!matches(model, "weights_3.safetensors", {1e-3, 1e-3}));
  CHECK(pipeline.load_checkpoint(folder / "checkpoint") == Dict<Index>{{"step", 3}});
  CHECK(matches(model, "weights_3.safetensors", {0, 0}));
  pipeline.step(batch);
  CHECK(matches(model, "weights_4.safetensors", sharding::same_but_for_order));

  Zoo<Cpu> without_state = materialize(deferred_zoo());
  load_state_dict(without_state, read_state_dict(folder / "weights_3.safetensors"));
  TrainPipeline(without_state, rule).step(batch);
  CHECK(!matches(without_state, "weights_4.safetensors", {1e-3, 1e-3}));
}
