// Faults that users of TorchRec and its neighbours reported. Each test is named after its report.

#include <jagrec/jagrec.hpp>

#include "tests/support/batches.hpp"
#include "tests/support/files.hpp"
#include "tests/support/probe.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// One user and two items.
Ids variable_batch() {
  return Ids::from_variable_batch({"u", "i"}, {0, 1, 3, 4}, {2, 1, 1}, {1, 2})
      .with_inverse_indices(Tensor<Index>{0, 0, 0, 1}.reshape({2, 2}));
}

}  // namespace

TEST_CASE("torchrec 3643, FBGEMM 2715: a model serves from the headers alone, in a process without its source") {
  const auto path = fresh_folder() / "t.safetensors";
  save(trace(collection_t({"a", "b"}), Ids::from_lengths({"a", "b"}, {4}, {1, 0})), path);
  const Outcome outcome = run_command("tests/serve_file " + path.string());
  CHECK(outcome.status == 0);
  CHECK(outcome.out == "{a: float32[2, 2] [[3, 30], [0, 0]], b: float32[2, 2] [[5, 50], [0, 0]]}");
}

TEST_CASE("torchrec 1550: a keyed jagged input exports at one batch size and runs at another") {
  const auto program = compile(trace(collection_t({"a", "b"}), Ids::from_lengths({"a", "b"}, {0, 0}, {1, 0, 0, 1})));
  CHECK(program.run<KeyedTensor<float>>(Ids::from_lengths({"a", "b"}, {4, 0, 1}, {1, 2})).values() ==
        matrix(1, {5, 50, 3, 30}));
}

TEST_CASE("pytorch 113002: an exported shape may depend on the longest length") {
  using Bags = JaggedTensor<float>;
  const auto mask = [](std::tuple<>, const auto& bags) {
    return bags.with_values(bags.values() * 0.0F + 1.0F).to_padded_dense();
  };
  const auto program = compile(trace_function(std::tuple(), mask, Bags::from_lengths({5}, {1})));
  CHECK(program.run<Tensor<float>>(Bags::from_lengths({5, 6, 7}, {2, 1})) == matrix(2, {1, 1, 1, 0}));
  CHECK(program.run<Tensor<float>>(Bags::from_lengths({5, 6, 7}, {3})) == matrix(1, {1, 1, 1}));
}

TEST_CASE("torchrec 1756: lengths that do not divide among the keys are refused at once") {
  CHECK_ERROR("each of 2 keys, got 3 lengths", Ids::from_lengths({"a", "b"}, {0, 1, 2}, {1, 1, 1}));
}

TEST_CASE("torchrec 1075: a batch prints what it holds, and its totals are derived") {
  const Ids batch = Ids::from_lengths({"u", "i"}, {0, 3, 4}, {1, 0, 1, 1});
  CHECK(text(batch) == "{u: [[0], []], i: [[3], [4]]}");
  CHECK(text(batch["u"]) == "[[0], []]");
  CHECK(batch.length_per_key() == Ints{1, 2});
}

TEST_CASE("torchrec 668: DLRM keeps its batch axis for one sample") {
  const DLRM<> model(collection_t({"a", "b"}), {1, {2}, {3, 1}});
  const Ids two = Ids::from_lengths({"a", "b"}, {0, 1, 2, 3}, {1, 1, 1, 1});
  const Tensor<float> alone = model(matrix(1, {2}), two.slice(1, 1));
  CHECK(alone.shape() == Shape{1});
  CHECK(allclose(alone, model(matrix(2, {1, 2}), two).rows(1, 1)));
}

TEST_CASE("torchrec 56: features come out in the model's order") {
  CHECK(collection_t({"a", "b"})(Ids::from_lengths({"b", "a"}, {4, 0}, {1, 1})).values() == matrix(1, {1, 10, 5, 50}));
}

TEST_CASE("torchrec 2337: a regroup's plan does not outlive the order of the keys") {
  const KTRegroupAsDict<> regroup{{"g", {"a", "b"}}};
  CHECK(regroup(KeyedTensor<float>({"a", "b"}, {1, 1}, matrix(1, {1, 2})))["g"] == matrix(1, {1, 2}));
  CHECK(regroup(KeyedTensor<float>({"b", "a"}, {1, 1}, matrix(1, {2, 1})))["g"] == matrix(1, {1, 2}));
}

TEST_CASE("torchrec 2390: the exported order of keys is not put on data in another") {
  const auto by_key = [](std::tuple<>, const auto& keyed) { return keyed.to_dict(); };
  const auto program =
      compile(trace_function(std::tuple(), by_key, KeyedTensor<float>({"a", "b"}, {1, 2}, matrix(1, {0, 0, 0}))));
  const auto result = program.run<Dict<Tensor<float>>>(KeyedTensor<float>({"b", "a"}, {2, 1}, matrix(1, {7, 8, 9})));
  CHECK(result["a"] == matrix(1, {9}));
  CHECK(result["b"] == matrix(1, {7, 8}));
}

TEST_CASE("torchrec 2120: a regroup repeats a key, and its backward pass sums the repeats") {
  const std::pair parameters(KTRegroupAsDict<>{{"x", {"a", "b"}}, {"y", {"a"}}},
                             KeyedTensor<float>({"a", "b"}, {1, 1}, matrix(1, {1, 2})));
  CHECK(parameters.first(parameters.second).values() == std::vector{matrix(1, {1, 2}), matrix(1, {1})});
  const auto loss = [](const auto& p, const auto& factors) {
    const auto groups = p.first(p.second);
    return sum(groups["x"] * factors) + sum(groups["y"] * 30.0F);
  };
  const Tensor<float> factors = matrix(1, {10, 20});
  const auto outcome = differentiate(trace_function(parameters, loss, factors)).run<Tensor<float>>(factors);
  CHECK(outcome.gradients.values().front().to_dense() == matrix(1, {40, 20}));
}

TEST_CASE("torchrec 2546: reordering keys keeps a variable batch") {
  const Ids reordered = variable_batch().permute({1, 0});
  CHECK(reordered.stride_per_key() == Ints{2, 1});
  CHECK(reordered.lengths().to_vector() == Ints{1, 1, 2});
  CHECK(reordered.values().to_vector() == Ints{3, 4, 0, 1});
  CHECK(reordered.inverse_indices()->to_vector() == Ints{0, 1, 0, 0});
}

TEST_CASE("torchrec 1894: quantized tables take a variable batch") {
  const auto bags = quantize(collection_t({"u", "i"}), DataType::int8);
  // Each row's numbers are its extremes, so only the 16-bit scale is rounded.
  CHECK(allclose(bags(variable_batch()).values(), matrix(2, {3, 30, 4, 40, 3, 30, 5, 50}), {.relative = 0x1p-11}));
}

TEST_CASE("torchrec 575: an id equal to the row count follows the table's policy") {
  const Ids batch = Ids::from_lengths({"a"}, {1, 5}, {2});
  CHECK_ERROR("key \"a\", sample 0: expected an id in [0, 5) for table \"t\", got 5", collection_t({"a"})(batch));
  for (const auto& [policy, expected] :
       {std::pair(BadIds::skip, Floats{2, 20}), std::pair(BadIds::row_zero, Floats{3, 30})}) {
    auto bags = EmbeddingBagCollection<>::deferred({{"t", 5, 2, {"a"}, Pooling::sum, DataType::fp32, policy}});
    bags.set_weight("t", table_t());
    CHECK(bags(batch).values() == matrix(1, expected));
    CHECK(bags.bad_id_count("t") == 1);
  }
}

// The table of this report is in nn/tables_test.cc.
TEST_CASE("TorchEasyRec 472: offsets do not overflow 32 bits") {
  const Tensor<std::int32_t> lengths{1 << 30, 1 << 30};
  const auto bags = JaggedTensor<float>::from_lengths(Tensor<float>::empty({Index{1} << 31, 0}), cast<Index>(lengths));
  CHECK(bags.offsets().to_vector() == Ints{0, Index{1} << 30, Index{1} << 31});
}

TEST_CASE("torchrec 2773: an unpooled lookup takes a batch with no samples") {
  auto rows = EmbeddingCollection<>::deferred({{"a", 5, 2}});
  rows.set_weight("a", table_t());
  CHECK(rows(Ids::from_lengths({"a"}, {4}, {1}))["a"].values() == matrix(1, {5, 50}));
  CHECK(rows(Ids::from_lengths({"a"}, {}, {}))["a"].values().shape() == Shape{0, 2});
}
