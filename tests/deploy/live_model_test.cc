#include <atomic>
#include <future>
#include <jagrec/jagrec.hpp>

#include "tests/support/thread_ranks.hpp"
#include "tests/support/versions.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Every kind of lookup, on tables whose widths are not whole vectors. The last table is also read by a product.
template <class B>
struct Lookups {
  EmbeddingBagCollection<B> bags;
  FeatureProcessedEmbeddingBagCollection<B> positional;
  EmbeddingCollection<B> sequences;
  FloatsOn<B> plain;
  FloatsOn<B> tied;
  JAGREC_FIELDS(bags, positional, sequences, plain, tied)

  std::vector<FloatsOn<B>> operator()(const IdsOn<B>& ids) const {
    const auto own = ids["a"].values();
    return {bags(ids).values(), positional(ids).values(), sequences(ids)["a"].values(), jagrec::embedding(own, plain),
            linear(jagrec::embedding(own, tied), tied)};
  }
};

constexpr Index rows_in_tables = 60;

Lookups<Cpu> every_lookup() {
  std::vector<EmbeddingBagConfig> tables;
  for (const Index width : {1, 5, 16, 21, 160}) {
    for (const DataType format : {DataType::fp32, DataType::bf16, DataType::int8, DataType::int4}) {
      const BadIds bad_ids = width == 5 ? BadIds::skip : BadIds::row_zero;
      tables.push_back({text(format, width), rows_in_tables, width, {"b"}, Pooling::mean, format, bad_ids});
    }
  }
  return {EmbeddingBagCollection<>(tables, {.is_weighted = true}),
          {EmbeddingBagCollection<>({{"a", rows_in_tables, 7}}, {.is_weighted = true}), {{"a", 400}}},
          EmbeddingCollection<>{{"a", rows_in_tables, 16}},
          random_tensor({rows_in_tables, 32}, 1),
          random_tensor({rows_in_tables, 4}, 2)};
}

/// Copies a few rows of each table to others.
void shuffle_some_rows(const Exported<>& model, std::mt19937& random) {
  for (const AnyTensor<Cpu>& weight : model.parameters().values()) {
    if (weight.rank() != 2) continue;
    const Index pitch = detail::bytes_per_row(weight.type());
    auto* const bytes = detail::ref_of(weight).data<std::byte>();
    for (int i = 0; i < 2; ++i) {
      std::byte* const row = bytes + random() % (rows_in_tables - 1) * pitch;
      std::swap_ranges(row, row + pitch, row + pitch);
    }
  }
}

/// Key "b" has ids beyond the tables.
std::vector<Ids> lookup_requests() {
  std::vector<Ids> all;
  for (const BatchOptions& options : {BatchOptions{.samples = 40, .longest = 1, .shortest = 1},
                                      {.samples = 9, .deduplicated = true},
                                      {.samples = 2, .longest = 300, .shortest = 140}}) {
    BatchOptions own = options;
    own.rows = rows_in_tables;
    own.weighted = true;
    const Ids batch = random_batch({"a", "b"}, own);
    batch.values().mutable_data()[batch.values().numel() - 1] = rows_in_tables + 1;
    all.push_back(batch);
  }
  return all;
}

using Answers = std::vector<std::vector<Tensor<float>>>;

Answers answers_to(const std::vector<Ids>& batches, const Program<>& program) {
  Answers answers;
  for (const Ids& batch : batches) answers.push_back(program.run<Answers::value_type>(batch));
  return answers;
}

}  // namespace

TEST_CASE("versions that are kept stay as they were, while later deltas pile up beside the tables") {
  const std::vector<Ids> batches = lookup_requests();
  const Exported<> model = trace(every_lookup(), batches[0]);
  const auto folder = fresh_folder();
  DeltaWriter writer(folder);
  writer.write(model);
  LiveModel<> live(folder, {}, {});
  std::mt19937 random(0);
  const auto table = [&] { return live.current().program->parameters()["plain"]; };
  const AnyTensor<Cpu> first_table = table().clone();
  const void* const address = detail::ref_of(table()).address;

  std::vector<std::pair<Program<>, Answers>> kept;
  for (int version = 0; version < 4; ++version) {
    kept.emplace_back(*live.current().program, answers_to(batches, compile(model)));
    shuffle_some_rows(model, random);
    writer.write(model);
    live.update();
    for (const auto& [program, answers] : kept) CHECK(answers_to(batches, program) == answers);
    CHECK(answers_to(batches, compile(model)) != kept.back().second);
  }
  const Ids bad = Ids::from_lengths({"a", "b"}, Ints{rows_in_tables, 0}, Ints{1, 1}).with_weights(Floats{1, 1});
  CHECK_ERROR("expected an id in [0, 60)", answers_to({bad}, *live.current().program));
  CHECK(table() == first_table);

  kept.clear();
  CHECK_FALSE(live.update());
  CHECK(table() == model.parameters()["plain"]);
  CHECK(detail::ref_of(table()).address == address);
  CHECK(answers_to(batches, *live.current().program) == answers_to(batches, compile(model)));
}

TEST_CASE("under load, every request sees one whole version, and never an older one than the last") {
  constexpr int versions = 10;
  const auto check_under_load = [](const std::filesystem::path& folder, const auto& expected, const auto& run) {
    const auto served = fresh_folder();
    std::filesystem::copy(folder / "base-000000.safetensors", served);
    LiveModel<> live(served);
    std::atomic<int> requests{0};
    const auto serve = [&] {
      Workspace<> workspace;
      auto seen = expected.begin();
      for (; seen != expected.end() && seen != expected.end() - 1; ++requests) {
        seen = std::find(seen, expected.end(), run(live.program(), workspace));
      }
      requests += 1'000'000;
      return seen != expected.end();
    };
    auto first = std::async(std::launch::async, serve);
    auto second = std::async(std::launch::async, serve);
    for (int version = 1; version < versions; ++version) {
      for (const int before = requests; requests < std::min(before + 3, 1'000'000);) std::this_thread::yield();
      live.apply(delta_in(folder, version));
    }
    CHECK(first.get());
    CHECK(second.get());
  };

  Trainer trainer;
  const Ids batch = raw_batch(2, 20);
  std::vector<RawResult> of_raw_ids;
  const Exported<> model = trace(every_lookup(), lookup_requests()[0]);
  const auto folder = fresh_folder();
  DeltaWriter writer(folder);
  std::mt19937 random(1);
  const Ids request = lookup_requests()[0];
  Answers of_lookups;
  for (int version = 0; version < versions; ++version) {
    trainer.publish(1);
    of_raw_ids.push_back(compile(trainer.traced, {.for_serving = true}).run<RawResult>(batch));
    shuffle_some_rows(model, random);
    writer.write(model);
    of_lookups.push_back(answers_to({request}, compile(model, {.for_serving = true}))[0]);
  }
  check_under_load(trainer.folder, of_raw_ids, [&](const LiveProgram<>& program, Workspace<>& workspace) {
    return program.run<RawResult>(workspace, batch);
  });
  check_under_load(folder, of_lookups, [&](const LiveProgram<>& program, Workspace<>& workspace) {
    return program.run<Answers::value_type>(workspace, request);
  });
}

TEST_CASE("a map's ids are versioned too, its counts go on, and colliding ids in a delta are taken") {
  const MapIds<> map{{"a", 300}};
  const Ints ids = colliding_ids(300, 40);
  const Ids batch = Ids::from_lengths({"a"}, ids, Ints{40});
  const Exported<> model = trace(map, batch);
  const auto folder = fresh_folder();
  DeltaWriter writer(folder);
  writer.write(model);
  LiveModel<> live(folder);

  std::vector<std::pair<ModelSnapshot<>, Ids>> kept{{live.current(), map(batch)}};
  for (const auto& [first, count] : {std::pair(0, 4), {2, 9}, {1, 39}, {20, 10}}) {
    map.assign("a", std::span(ids).subspan(first, count));
    writer.write(model);
    live.update();
    kept.emplace_back(live.current(), map(batch));
  }
  for (const auto& [snapshot, expected] : kept) CHECK(snapshot.program->run<Ids>(batch) == expected);
  CHECK(unknown_id_counts(live.current().program->parameters())["a"] == map.unknown_id_count("a"));
}

TEST_CASE("a sharded model's deltas give the scores of its full save, and only changed rows travel") {
  const auto folder = fresh_folder();
  const auto path = fresh_folder() / "model.safetensors";
  for (const ShardingType type : {ShardingType::row_wise, ShardingType::column_wise, ShardingType::table_wise}) {
    const auto errors = on_threads(3, [&](const Communicator& world) {
      RawModel<Cpu> model = raw_model();
      model.sequences = EmbeddingCollection<>::deferred({{"history", 5000, 6}});
      const Sharding sharding(model, world, {.type = type});
      TrainPipeline pipeline(model, Adagrad{0.1F}, {.sharding = sharding});
      const Exported<> traced = trace(model, raw_batch(0));
      DeltaWriter writer(folder, world, {DataType::int8});
      const Index first = writer.write(traced, sharding);
      RawSource source{0, 3, world.rank(), world.size()};
      for (Index version = first + 1; pipeline.progress(source); ++version) {
        const Index sent = world.traffic().sent;
        CHECK(writer.write(traced, sharding) == version);
        CHECK(world.traffic().sent - sent < 5000);
      }
      CHECK_ERROR("Sharding too", writer.write(traced));
      save(traced, sharding, path);
    });
    CHECK(errors == Strings(3));
    CHECK(answers_in(folder) == answers_of(compile(quantize(load(path), DataType::int8), {.for_serving = true})));
    CHECK(detail::VersionFolder(folder).newest_base() == 0);
  }
}
