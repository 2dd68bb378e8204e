#include <atomic>
#include <numeric>
#include <thread>

#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

namespace {

using Collection = EmbeddingBagCollection<>;

Floats weights_of(const Collection& bags, const std::string& table) {
  return bags.weight(table).as<float>().to_vector();
}

}  // namespace

TEST_CASE("bags are summed or averaged, and an empty one gives zeros") {
  const Ids ids = Ids::from_lengths({"a"}, {0, 2, 4}, {3, 0});
  CHECK(collection_t({"a"})(ids)["a"].to_vector() == Floats{9, 90, 0, 0});
  CHECK(collection_t({"a"}, Pooling::mean)(ids)["a"].to_vector() == Floats{3, 30, 0, 0});
}

TEST_CASE("weights scale rows only in a weighted collection, and a weighted mean divides by the length") {
  const Ids plain = Ids::from_lengths({"a"}, {0, 1}, {2});
  const Ids weighted = plain.with_weights({2, 3});
  CHECK(collection_t({"a"})(weighted)["a"].to_vector() == Floats{3, 30});
  CHECK(collection_t({"a"}, Pooling::sum, true)(weighted)["a"].to_vector() == Floats{8, 80});
  CHECK(collection_t({"a"}, Pooling::mean, true)(weighted)["a"].to_vector() == Floats{4, 40});
  CHECK_ERROR("expected a weight for each value", collection_t({"a"}, Pooling::sum, true)(plain));
}

TEST_CASE("features are found by name in every batch") {
  const Collection bags = collection_t({"a", "b"});
  CHECK(bags(Ids::from_lengths({"a", "b"}, {0, 4}, {1, 1})).values().to_vector() == Floats{1, 10, 5, 50});
  CHECK(bags(Ids::from_lengths({"b", "x", "a"}, {4, 99, 0}, {1, 1, 1})).values().to_vector() == Floats{1, 10, 5, 50});
  CHECK_ERROR("key \"b\" not found; have [a]", bags(Ids::from_lengths({"a"}, {0}, {1})));
  CHECK_ERROR("key \"a\" is repeated", bags(Ids::from_lengths({"a", "a", "b"}, {}, {})));
}

TEST_CASE("a feature that several tables share is named after each") {
  const Collection bags{{"t1", 3, 2, {"a", "b"}}, {"t2", 3, 1, {"b"}}, {"c", 3, 1}};
  CHECK(bags.output_keys() == Keys{"a", "b@t1", "b@t2", "c"});
  CHECK(bags(Ids::from_lengths({"a", "b", "c"}, {2}, {0, 1, 0}))["b@t2"].item() == weights_of(bags, "t2")[2]);
  CHECK(state_dict(bags).keys()[1] == "embedding_bags.t2.weight");
}

TEST_CASE("a feature that a table repeats is looked up each time, and its bad ids are counted once") {
  const Ids ids = Ids::from_lengths({"a"}, {0, 9, 2}, {3});
  Collection bags{{"t", 5, 2, {"a", "a", "a"}, Pooling::sum, DataType::fp32, BadIds::skip}};
  bags.set_weight("t", table_t());
  CHECK(bags(ids) == KeyedTensor<float>({"a@t", "a@t@2", "a@t@3"}, {2, 2, 2}, matrix(1, {4, 40, 4, 40, 4, 40})));
  CHECK(bags.bad_id_count("t") == 1);
}

TEST_CASE("a bad id is named with its key, sample and table") {
  CHECK_ERROR("key \"b\", sample 1: expected an id in [0, 5) for table \"t\", got 5",
              collection_t({"a", "b"})(Ids::from_lengths({"a", "b"}, {0, 1, 5}, {1, 0, 0, 2})));
}

TEST_CASE("a variable batch is expanded through its inverse indices") {
  const Collection bags = collection_t({"u", "i"});
  const Ids stored = Ids::from_variable_batch({"u", "i"}, {0, 1, 3, 4}, {2, 1, 1}, {1, 2});
  CHECK(bags(stored.with_inverse_indices(Tensor<Index>{0, 0, 0, 1}.reshape({2, 2}))).values().to_vector() ==
        Floats{3, 30, 4, 40, 3, 30, 5, 50});
  CHECK_ERROR("expected inverse indices", bags(stored));
  CHECK(bags(Ids::from_variable_batch({"u", "i"}, {0, 1}, {1, 1}, {1, 1})).values().to_vector() ==
        Floats{1, 10, 2, 20});
}

TEST_CASE("bad tables and weights are refused") {
  CHECK_ERROR("unique table names", Collection{{"t", 1, 1, {"a"}}, {"t", 1, 1, {"b"}}});
  CHECK_ERROR("got 0 by 4", Collection{{"t", 0, 4}});
  CHECK_ERROR("got 4 by -1", Collection{{"t", 4, -1}});
  CHECK_ERROR("2^56", Collection{{"t", Index{1} << 50, Index{1} << 50}});
  CHECK_ERROR("initial range",
              Collection{{.name = "t", .num_embeddings = 1, .embedding_dim = 1, .weight_init_min = 2.0F}});
  Collection bags = collection_t({"a"});
  CHECK_ERROR("float32[5, 2], got float32[2, 5]", bags.set_weight("t", table_t().reshape({2, 5})));
  CHECK_ERROR("\"u\" not found", bags.set_weight("u", table_t()));
}

TEST_CASE("initial rows follow from the seed, the table's name and the row alone") {
  const Collection bags{{"t", 400, 8}, {"u", 400, 8}};
  const Floats rows = weights_of(bags, "t");
  CHECK(std::ranges::min(rows) == doctest::Approx(-0.05).epsilon(1e-3));
  CHECK(std::ranges::max(rows) == doctest::Approx(0.05).epsilon(1e-3));
  CHECK(std::abs(std::accumulate(rows.begin(), rows.end(), 0.0) / 3200) < 0.002);
  CHECK(weights_of(bags, "u") != rows);
  CHECK(weights_of(Collection({{"t", 400, 8}}, {.seed = 1}), "t") != rows);
  const Floats longer = weights_of(
      Collection({{"t", 200'000, 8, {}, Pooling::sum, {}, {}, -0.05F, 0.05F}}, {}, Cpu({.threads = 2})), "t");
  CHECK(std::equal(rows.begin(), rows.end(), longer.begin()));
}

TEST_CASE("a deferred collection allocates nothing, and materializes to the same weights") {
  const Collection huge = Collection::deferred({{"t", Index{1} << 40, 128}});
  CHECK(huge.weight("t").shape() == Shape{Index{1} << 40, 128});
  CHECK(clone(huge).weight("t").is_deferred());
  CHECK_ERROR("deferred", huge(Ids::from_lengths({"t"}, {0}, {1})));
  CHECK_ERROR("deferred", weights_of(huge, "t"));

  Collection partial = Collection::deferred({{"t", 5, 2}, {"u", 9, 3}}, {.seed = 7});
  partial.set_weight("t", table_t());
  CHECK(weights_of(materialize(partial), "t") == table_t().to_vector());
  CHECK(weights_of(materialize(partial), "u") == weights_of(Collection({{"u", 9, 3}}, {.seed = 7}), "u"));
}

TEST_CASE("deferred tables that are shared stay shared, across a model") {
  const Collection first = Collection::deferred({{"t", 5, 2}});
  Collection second = Collection::deferred({{"u", 5, 2}, {"v", 5, 2}});
  second.set_weight("u", first.weight("t"));
  const auto [one, two] = materialize(clone(std::pair(first, second)));
  CHECK(one.weight("t").as<float>().data() == two.weight("u").as<float>().data());
  CHECK(weights_of(two, "v") == weights_of(Collection{{"v", 5, 2}}, "v"));
}

TEST_CASE("a regroup joins, repeats and skips keys across inputs") {
  const KeyedTensor<Index> first({"a", "b"}, {2, 3}, Tensor<Index>{1, 2, 3, 4, 5, 6, 7, 8, 9, 10}.reshape({2, 5}));
  const KeyedTensor<Index> second({"c"}, {1}, Tensor<Index>{0, 11, 0, 12}.reshape({2, 2}).columns(1, 1));
  const KTRegroupAsDict<> regroup{{"x", {"c", "a"}}, {"y", {"a"}}, {"nothing", {}}};
  const auto groups = regroup(first, second);
  CHECK(groups.keys() == Keys{"x", "y", "nothing"});
  CHECK(groups["x"].to_vector() == Ints{11, 1, 2, 12, 6, 7});
  CHECK(groups["y"].to_vector() == Ints{1, 2, 6, 7});
  CHECK(groups["nothing"].shape() == Shape{2, 0});
  CHECK(regroup(std::vector{second, first})["x"].to_vector() == groups["x"].to_vector());

  CHECK_ERROR("regroup: key \"c\" not found; have [a, b]", regroup(first));
  CHECK_ERROR("\"c\" more than once", regroup(first, second, second));
  CHECK_ERROR("int64[2, 1], got int64[1, 1]",
              regroup(first, KeyedTensor<Index>({"c"}, {1}, second.values().rows(0, 1))));
  CHECK_ERROR("unique group names", KTRegroupAsDict<>{{"x", {}}, {"x", {}}});
}

TEST_CASE("threads with different key orders share modules, and no plan is used for the wrong one") {
  const Collection bags = collection_t({"a", "b"});
  const KTRegroupAsDict<> regroup{{"g", {"a", "b"}}};
  const std::array batches{Ids::from_lengths({"a", "b"}, {0, 4}, {1, 1}),
                           Ids::from_lengths({"b", "a"}, {4, 0}, {1, 1})};
  const std::array keyed{KeyedTensor<float>({"a", "b"}, {1, 2}, matrix(1, {1, 2, 3})),
                         KeyedTensor<float>({"b", "a"}, {2, 1}, matrix(1, {2, 3, 1})),
                         KeyedTensor<float>({"b", "a"}, {1, 2}, matrix(1, {3, 1, 2}))};
  std::atomic<int> correct = 0;
  {
    std::vector<std::jthread> threads(3);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (std::size_t i = 0; i < 200; ++i) {
          correct += bags(batches[i % 2]).values().to_vector() == Floats{1, 10, 5, 50} ? 1 : 0;
          correct += regroup(keyed[i % 3])["g"].to_vector() == Floats{1, 2, 3} ? 1 : 0;
        }
      });
    }
  }
  CHECK(correct == 3 * 200 * 2);
}

TEST_CASE("input modules refuse bad rules when they are made, and missing keys when they run") {
  CHECK_ERROR("HashIds: key \"a\": expected at least 1 bucket", HashIds<>{{"a", 0}});
  CHECK_ERROR("TruncateBags: key \"a\": expected a length of 0 or more", TruncateBags<>{{"a", -1}});
  CHECK_ERROR("FilterIds: key \"a\": expected min ≤ max", FilterIds<>{{"a", 2, 1}});
  CHECK_ERROR("SelectKeys: expected unique keys, got \"b\"", SelectKeys<>{renamed("a", "b"), "b"});
  CHECK_ERROR("CrossFeatures: key \"x\": expected at least 1 bucket", CrossFeatures<>{{"x", "a", "a", 0}});

  const auto narrow = KeyedJaggedTensor<std::int32_t>::from_lengths({"a"}, {-1}, {1});
  CHECK_ERROR("HashIds: key \"b\" not found", HashIds<>{{"b", 1}}(narrow));
  CHECK_ERROR("SelectKeys: key \"b\" not found", SelectKeys<>{"b"}(narrow));
  CHECK_ERROR("expected a new key, got \"a\"", CrossFeatures<>{{"a", "a", "a", 1}}(narrow));
  CHECK_ERROR("2^31 buckets", HashIds<>{{"a", Index{1} << 32}}(narrow));
  CHECK_ERROR("2^31 buckets", CrossFeatures<>{{"x", "a", "a", Index{1} << 32}}(narrow));
  CHECK_ERROR("expected ids", FilterIds<>{{"a"}}(narrow.with_values(Tensor<float>{1})));
}

// Saved models depend on these numbers, which come from an implementation of SplitMix64 in Python.
TEST_CASE("a crossed id depends on the order of its pair, and not on their width") {
  const CrossFeatures<> cross{{"ab", "a", "b", 1'000'003}, {"ba", "b", "a", 1'000'003}};
  const std::string expected = "{a: [[1, -2]], b: [[3]], ab: [[451319, 532898]], ba: [[447251, 719345]]}";
  CHECK(text(cross(Ids::from_lengths({"a", "b"}, {1, -2, 3}, {2, 1}))) == expected);
  CHECK(text(cross(KeyedJaggedTensor<std::int32_t>::from_lengths({"a", "b"}, {1, -2, 3}, {2, 1}))) == expected);
}

TEST_CASE("position weighting keeps a variable batch, and names a bag that is too long") {
  const PositionWeightedModuleCollection<> positions(Dict<Tensor<float>>({"a", "absent"}, {{2, 3}, {4}}));
  const Ids batch = Ids::from_lengths({"a", "b"}, {0, 1, 0, 1, 4, 4}, {2, 2, 1, 1}).deduplicate();
  CHECK(positions(batch) == batch.with_weights({2, 3, 1}));
  const FeatureProcessedEmbeddingBagCollection<> bags(collection_t({"a", "b"}, Pooling::sum, true), positions);
  CHECK(bags(batch).values() == matrix(2, {8, 80, 5, 50, 8, 80, 5, 50}));
  CHECK_ERROR("key \"a\", bag 1: expected at most 2 values, got 3",
              bags(Ids::from_lengths({"a", "b"}, {0, 0, 0}, {0, 3, 0, 0})));
  CHECK_ERROR("position_weights: bag 0: expected at most 1", PositionWeightedModule<>(1)(batch["a"]));
  CHECK_ERROR("at least 1, got 0", PositionWeightedModule<>(0));
}

TEST_CASE("feature processors must suit their collection") {
  using Module = FeatureProcessedEmbeddingBagCollection<>;
  using Processors = Dict<PositionWeightedModule<>>;
  const PositionWeightedModule<> one(3);
  const auto bags = collection_t({"a", "b"}, Pooling::sum, true);
  CHECK_ERROR("is_weighted", Module(collection_t({"a"}), {{"a", one}}));
  CHECK_ERROR("a processor for \"b\"", Module(bags, Processors({"a"}, {one})));
  CHECK_ERROR("got \"c\"", Module(bags, Processors({"a", "b", "c"}, {one, one, one})));
}

TEST_CASE("a PooledEmbeddingArch checks its groups and its two batches") {
  CHECK_ERROR("PooledEmbeddingArch: key \"x\" not found",
              PooledEmbeddingArch<>({.tables = {{"a", 5, 2}}, .groups = {{"g", {"x"}}}}));
  const PooledEmbeddingArch<> arch({{{"a", 5, 2}}, {{"w", 5, 1}}, {{"g", {"w", "a"}}}});
  const Ids ids = Ids::from_lengths({"a"}, {1}, {1});
  const Ids weighted = Ids::from_lengths({"w"}, {1}, {1}).with_weights({2});
  CHECK(arch(ids, weighted)["g"].shape() == Shape{1, 3});
  CHECK_ERROR("an unweighted and a weighted batch, got one", arch(ids));
  CHECK_ERROR("a weight for each value", arch(ids, Ids::from_lengths({"w"}, {1}, {1})));
  CHECK_ERROR("same number of samples, got 1 and 2", arch(ids, Ids::join({weighted, weighted})));
  CHECK_ERROR("PooledEmbeddingArch: key \"w\", sample 0", arch(ids, weighted.with_values(Tensor<Index>{5})));
  CHECK_ERROR("EmbeddingCollection: key \"a\", sample 0", EmbeddingCollection<>{{"a", 1, 2}}(ids));
}

TEST_CASE("one regroup gives each type that it is asked for") {
  const KTRegroupAsDict<> regroup{{"g", {"a"}}};
  const KeyedTensor<float> input({"a"}, {1}, matrix(1, {0.1F}));
  CHECK(regroup.as<Float16>(input)["g"].item() == Float16(0.1F));
  CHECK(regroup({input})["g"].item() == 0.1F);
  CHECK(regroup.as<double>(input)["g"].item() == double{0.1F});
}
