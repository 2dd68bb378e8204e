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

}  // namespace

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
