#include <jagrec/jagrec.hpp>
#include <limits>
#include <map>

#include "tests/support/allocations.hpp"
#include "tests/support/files.hpp"
#include "tests/support/raw_ids.hpp"

using namespace jagrec;
using namespace test;

namespace {

constexpr Index least_id = std::numeric_limits<Index>::min();
constexpr Index greatest_id = std::numeric_limits<Index>::max();

Ids one_bag(const std::string& key, const Ints& ids) { return Ids::from_lengths({key}, ids, Ints{std::ssize(ids)}); }

RawModel<Cpu> filled_model() {
  const RawModel<Cpu> model = materialize(raw_model());
  model.map.assign("user", Ints{raw_id(3), raw_id(1), raw_id(7), raw_id(8)});
  model.map.assign("items", Ints{raw_id(5), 0, raw_id(2), raw_id(9), raw_id(4), raw_id(11)});
  return model;
}

}  // namespace

TEST_CASE("any 64-bit id gets its own row, and an unknown one the shared row") {
  const MapIds<> map{{"item", 6, {"a", "b"}}};
  CHECK(map(Ids::from_lengths({"a", "b"}, Ints{0, -1}, Ints{1, 1})).values().to_vector() == Ints{5, 5});

  map.assign("item", Ints{greatest_id, 0, least_id, -1});
  const Ids batch =
      Ids::from_lengths({"b", "other", "a"}, Ints{-1, 7, least_id, 7, 0, greatest_id, 1}, Ints{2, 1, 1, 0, 0, 3})
          .with_weights(random_tensor({7}, 1));
  const Ids mapped = map(batch);
  CHECK(mapped.values().to_vector() == Ints{3, 5, 2, 7, 1, 0, 5});
  CHECK(mapped.offsets() == batch.offsets());
  CHECK(mapped.weights() == batch.weights());
  CHECK(map.unknown_id_count("item") == 4);
  CHECK(unknown_id_counts(state_dict(map))["item"] == 4);
  CHECK(map.size("item") == 4);
  CHECK(map.ids("item") == std::vector<std::optional<Index>>{greatest_id, 0, least_id, -1, {}, {}});

  using Narrow = KeyedJaggedTensor<std::int32_t>;
  const Narrow narrow = Narrow::from_lengths({"a", "b"}, std::vector<std::int32_t>{-1, 0, 9}, Ints{1, 2});
  CHECK(map(narrow).values().to_vector() == std::vector<std::int32_t>{3, 1, 5});
}

TEST_CASE("an unknown id gets zeros, if that is asked for") {
  const IdPolicy zeros{.unknown_ids = UnknownIds::zeros};
  EmbeddingBagCollection<> bags{{.name = "t", .num_embeddings = 5, .embedding_dim = 2, .bad_ids = BadIds::skip}};
  EmbeddingCollection<> rows{{.name = "t", .num_embeddings = 5, .embedding_dim = 2, .bad_ids = BadIds::skip}};
  bags.set_weight("t", table_t());
  rows.set_weight("t", table_t());
  const MapIds<> map(rows.embedding_configs(), zeros);
  map.assign("t", Ints{50, 40, 30, 20, 10});

  CHECK(bags(map(one_bag("t", {10, 11, 50}))).values().to_vector() == Floats{6, 60});
  CHECK(rows(map(one_bag("t", {10, 11, 50})))["t"].values().to_vector() == Floats{5, 50, 0, 0, 1, 10});
  CHECK_ERROR("expected BadIds::skip", MapIds<>(collection_t({"t"}).embedding_bag_configs(), zeros));
}

TEST_CASE("tables with the same rows and features share a map") {
  const EmbeddingBagCollection<> bags{{"wide", 9, 1, {"a"}}, {"deep", 9, 4, {"a"}}, {"b", 7, 4}};
  CHECK(MapIds<>(bags.embedding_bag_configs()).configs().size() == 2);
  const EmbeddingBagCollection<> unequal{{"wide", 9, 1, {"a"}}, {"deep", 8, 4, {"a"}}};
  CHECK_ERROR("feature names", MapIds<>(unequal.embedding_bag_configs()));
}

TEST_CASE("bad maps and vocabularies are refused") {
  CHECK_ERROR("1 to 2^31 rows", MapIds<>{{"a", 0}});
  CHECK_ERROR("1 to 2^31 rows", MapIds<>{{"a", Index{1} << 40}});
  CHECK_ERROR("admit_after", MapIds<>{{"a", 4, {}, {.admit_after = 0}}});
  CHECK_ERROR("time_to_live", MapIds<>{{"a", 4, {}, {.time_to_live = -1}}});
  CHECK_ERROR("map names", MapIds<>{{"a", 4}, {"a", 4, {"b"}}});
  const MapIds<> map{{"a", 4}};
  map.assign("a", Ints{8, 9});
  CHECK_ERROR("at most 3 ids", map.assign("a", Ints{1, 2, 3, 4}));
  CHECK_ERROR("got 2 twice", map.assign("a", Ints{2, 1, 2}));
  CHECK_ERROR("\"b\" not found", map.size("b"));
  CHECK_ERROR("\"a\" not found", map(one_bag("b", {1})));
  CHECK(map(one_bag("a", {9, 8, 2})).values().to_vector() == Ints{1, 0, 3});
}

TEST_CASE("an id table agrees with std::map over random changes, and a step can be taken back") {
  for (const Index rows : {1, 2, 3, 7, 100, 3000}) {
    std::mt19937_64 random(rows);
    const Tensor<Index> table = detail::make_id_table(rows, {});
    std::map<Index, Index> expected;
    for (int round = 0; round < 30; ++round) {
      const Tensor<Index> before = table.clone();
      std::map<Index, Index> changed = expected;
      detail::IdTableEditor editor(table);
      for (Index i = 0; i < rows; ++i) {
        const Index id = raw_id(static_cast<Index>(random() % (3 * rows)));
        if (random() % 4 == 0) {
          REQUIRE(editor.remove(id) == (changed.erase(id) == 1));
        } else if (const auto row = static_cast<Index>(random() % rows);
                   std::ssize(changed) < rows && changed.emplace(id, row).second) {
          editor.add({id, row});
        }
      }
      if (round % 5 == 4) {
        editor.undo();
        REQUIRE(table == before);
      } else {
        expected = changed;
      }

      Ints ids(3 * rows);
      Ints wanted;
      for (Index i = 0; Index& id : ids) wanted.push_back(expected.contains(id = raw_id(i++)) ? expected[id] : -1);
      Ints found(ids.size());
      detail::find_ids<Index>(detail::IdTableView(detail::ref_of(table)), ids, found.data());
      REQUIRE(found == wanted);
    }
  }
}

TEST_CASE("an editor that copies buckets gives the table that one in place does, however few changes it expects") {
  constexpr Index rows = 3000;
  for (const Index expected_changes : {0, 1, 100, 6000}) {
    std::mt19937_64 random(expected_changes);
    const Tensor<Index> shared = detail::make_id_table(rows, {});
    const Tensor<Index> own = shared.clone();
    detail::IdTableEditor in_place(own);
    auto copying = detail::IdTableEditor::copying(shared, nullptr);
    copying.expect_changes(expected_changes);
    for (Index i = 0; i < 2 * rows; ++i) {
      const auto row = static_cast<Index>(random() % rows);
      const bool was_there = in_place.remove(raw_id(row));
      REQUIRE(copying.remove(raw_id(row)) == was_there);
      if (was_there) continue;
      in_place.add({raw_id(row), row});
      copying.add({raw_id(row), row});
    }
    REQUIRE(shared == detail::make_id_table(rows, {}));
    for (const Index row : copying.changed_rows())
      detail::buckets_of(detail::ref_of(shared))[row] = copying.bucket(row);
    CHECK(shared == own);
  }
}

TEST_CASE("ids that differ only in their high or their low half are told apart") {
  Ints ids;
  Ints rows;
  for (Index i = 0; i < 1500; ++i) {
    ids.push_back(i % 2 == 0 ? i << 32 : i);
    rows.push_back(i < 1000 ? i : 1000);
  }
  const MapIds<> map{{"a", 1001}};
  map.assign("a", std::span(ids).first(1000));
  CHECK(map(one_bag("a", ids)).values().to_vector() == rows);
}

TEST_CASE("ids that are chosen to collide make the table take a secret seed, and others do not") {
  const MapIds<> map{{"a", 300}};
  const auto seed = [&] { return map.id_table("a").as<Index>().data()[0]; };
  Ints rows(299);
  std::iota(rows.begin(), rows.end(), 0);
  map.assign("a", rows);
  CHECK(seed() == 0);

  const Ints ids = colliding_ids(300, 299);
  map.assign("a", ids);
  const Index first_seed = seed();
  CHECK(map(one_bag("a", ids)).values().to_vector() == rows);
  map.assign("a", ids);
  CHECK(seed() != first_seed);
}

TEST_CASE("mapping does not depend on threads") {
  const MapIds<> map{{"a", 5000}, {"c", 100}};
  Ints ids(4999);
  for (Index i = 0; Index& id : ids) id = 2 * i++;
  map.assign("a", ids);
  const Ids batch = random_batch({"a", "b", "c"}, {.samples = 3000, .rows = 12'000});
  const Ints alone = map(batch).values().to_vector();
  const Index unknown = map.unknown_id_count("a");
  CHECK(map(to(batch, Cpu({.threads = 3}))).values().to_vector() == alone);
  CHECK(map.unknown_id_count("a") == 2 * unknown);
  for (Index i = 0; i < batch.offsets().data()[3000]; ++i) {
    const Index id = batch.values().data()[i];
    REQUIRE(alone[i] == (id % 2 == 0 && id / 2 < 4999 ? id / 2 : 4999));
  }
}

TEST_CASE("a map is a leaf, and is saved, loaded and compiled with its model") {
  const RawModel<Cpu> model = filled_model();
  const Ids batch = raw_batch(0);
  const RawResult expected = model(batch);
  const Exported<> traced = trace(model, raw_batch(1, 2));
  CHECK(traced.graph().leaves().front().name() == "jagrec.MapIds");
  CHECK(serialize(deserialize<MapIds<>>(serialize(model.map))) == serialize(model.map));

  const auto path = fresh_folder() / "model.safetensors";
  save(traced, path);
  for (const bool for_serving : {false, true}) {
    const Program<> program = compile(load(path), {.for_serving = for_serving});
    CHECK(unknown_id_counts(program.parameters())["map.user"] == 0);
    Workspace<> workspace;
    CHECK(allclose(program.run<RawResult>(workspace, batch), expected, {.relative = 1e-5, .absolute = 1e-6}));
    CHECK(unknown_id_counts(program.parameters())["map.user"] == model.map.unknown_id_count("user"));
    CHECK(count_allocations([&] { program.run<RawResult>(workspace, batch); }) == 0);

    const Ids shared = Ids::from_variable_batch(batch.keys(), Ints{0, raw_id(2), 77, 1, raw_id(7), 0, 0, 0},
                                                Ints{1, 1, 1, 1, 1, 1, 1, 1}, Ints{3, 1, 1, 3})
                           .with_inverse_indices(Tensor<Index>{0, 1, 2, 0, 0, 0, 0, 0, 0, 0, 1, 2}.reshape({4, 3}));
    CHECK(allclose(program.run<RawResult>(workspace, shared), filled_model()(shared.expand()),
                   {.relative = 1e-5, .absolute = 1e-6}));
  }
}

TEST_CASE("a state dict has a map's ids, and not its counts") {
  const auto path = fresh_folder() / "weights.safetensors";
  write_state_dict(state_dict(filled_model()), path);
  CHECK_FALSE(read_state_dict(path).contains("map.user.unknown_id_count"));
  RawModel<Cpu> model = raw_model();
  load_state_dict(model, read_state_dict(path));
  CHECK(model(raw_batch(0)) == filled_model()(raw_batch(0)));
}
