#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

namespace {

Ids example() { return Ids::from_lengths({"a", "b"}, {7, 4, 9, 1, 1, 5}, {2, 0, 1, 3}); }

Ids variable_example() {
  return Ids::from_variable_batch({"u", "i"}, {0, 1, 3, 4}, {2, 1, 1}, {1, 2})
      .with_inverse_indices(Tensor<Index>{0, 0, 0, 0, 1, 0}.reshape({2, 3}));
}

}  // namespace

TEST_CASE("a jagged tensor holds scalars or rows") {
  const auto scalars = JaggedTensor<std::int32_t>::from_lengths({7, 4, 9}, {2, 0, 1}).with_weights({1, 2, 3});
  CHECK(scalars.bag_count() == 3);
  CHECK(scalars.offsets().to_vector() == Ints{0, 2, 2, 3});
  CHECK(text(scalars) == "[[7, 4], [], [9]] weights [[1, 2], [], [3]]");
  const auto rows = JaggedTensor<float>::from_offsets(matrix(2, {1, 2, 3, 4, 5, 6}).columns(1, 2), {0, 0, 2});
  CHECK(rows.lengths().to_vector() == Ints{0, 2});
  CHECK(text(rows) == "[[], [[2, 3], [5, 6]]]");
  CHECK_ERROR("got none", rows.weights());
  CHECK(JaggedTensor<float>().bag_count() == 0);
}

TEST_CASE("a keyed batch is key-major") {
  const Ids batch = example();
  CHECK(batch.stride() == 2);
  CHECK(batch.stride_per_key() == Ints{2, 2});
  CHECK(batch.offsets().to_vector() == Ints{0, 2, 2, 3, 6});
  CHECK(text(batch) == "{a: [[7, 4], []], b: [[9], [1, 1, 5]]}");
  CHECK(batch["b"].offsets().to_vector() == Ints{0, 1, 4});
  CHECK(batch["b"].values().data() == batch.values().data() + 2);
  CHECK_ERROR("\"c\" not found; have [a, b]", batch["c"]);
}

TEST_CASE("a batch may have no samples or no keys") {
  CHECK(text(Ids::from_lengths({"a", "b"}, {}, {}).permute({1})) == "{b: []}");
  CHECK(Ids::from_lengths({}, {}, {}).stride() == 0);
  CHECK(text(Ids()) == "{}");
  CHECK(example().permute({}).offsets().to_vector() == Ints{0});
}

TEST_CASE("parts that do not fit together are refused") {
  constexpr Index most = std::numeric_limits<Index>::max();
  CHECK_ERROR("each of 2 keys, got 3 lengths", Ids::from_lengths({"a", "b"}, {0, 1, 2}, {1, 1, 1}));
  CHECK_ERROR("each of 0 keys, got 1 lengths", Ids::from_lengths({}, {}, {0}));
  CHECK_ERROR("all 2 values, got a total length of 3", Ids::from_lengths({"a"}, {0, 1}, {3}));
  CHECK_ERROR("all 2 values, got a total length of 1", Ids::from_lengths({"a"}, {0, 1}, {1}));
  CHECK_ERROR("got -1 for bag 1", Ids::from_lengths({"a"}, {0}, {2, -1}));
  CHECK_ERROR("below 2^63", Ids::from_lengths({"a"}, {}, {most, most, 2}));
  CHECK_ERROR("start with 0, got 1", Ids::from_offsets({"a"}, {0}, {1, 1}));
  CHECK_ERROR("start with 0, got none", Ids::from_offsets({"a"}, {}, {}));
  CHECK_ERROR("got 1 after 5 at position 2", Ids::from_offsets({"a"}, {0}, {0, 5, 1}));
  CHECK_ERROR("weights of float32[6], got float32[1]", example().with_weights({1}));
  CHECK_ERROR("values of [N] or [N, D]", JaggedTensor<float>::from_lengths(Tensor<float>{1}.reshape({}), {1}));

  CHECK_ERROR("add up to 2, got 1", Ids::from_variable_batch({"a", "b"}, {}, {0, 0}, {1, 0}));
  CHECK_ERROR("got -1", Ids::from_variable_batch({"a", "b"}, {}, {0, 0}, {-1, 3}));
  CHECK_ERROR("int64[2, ?], got int64[1, 1]", Ids::from_variable_batch({"a", "b"}, {}, {0, 0}, {2}));
  CHECK_ERROR("a variable batch", example().with_inverse_indices(Tensor<Index>::zeros({2, 2})));
  CHECK_ERROR("int64[2, ?], got int64[2]", variable_example().with_inverse_indices({0, 0}));
  CHECK_ERROR("1 bags of key 0, got 1 for sample 0",
              variable_example().with_inverse_indices(Tensor<Index>{1, 0}.reshape({2, 1})));
}

TEST_CASE("permute repeats and omits keys, and weights follow") {
  const Ids permuted = example().with_weights({1, 2, 3, 4, 5, 6}).permute({1, 1, 0});
  CHECK(permuted.keys() == Keys{"b", "b", "a"});
  CHECK(permuted.values().to_vector() == Ints{9, 1, 1, 5, 9, 1, 1, 5, 7, 4});
  CHECK(permuted.weights().to_vector() == Floats{3, 4, 5, 6, 3, 4, 5, 6, 1, 2});
  CHECK(permuted.lengths().to_vector() == Ints{1, 3, 1, 3, 2, 0});
  CHECK_ERROR("repeated", permuted["b"]);
  CHECK(example().permute({0}).values().to_vector() == Ints{7, 4});
  CHECK_ERROR("among 2 keys, got 2", example().permute({2}));
}

TEST_CASE("split gives views of runs of keys") {
  const Ids batch = example();
  const std::vector<Ids> pieces = batch.split({1, 0, 1});
  CHECK(text(pieces.at(0), pieces.at(1), pieces.at(2)) == "{a: [[7, 4], []]}{}{b: [[9], [1, 1, 5]]}");
  CHECK(pieces[2].values().data() == batch.values().data() + 2);
  CHECK_ERROR("add up to 2 keys, got [1]", batch.split({1}));
  CHECK_ERROR("got [3, -1]", batch.split({3, -1}));
}

TEST_CASE("a variable batch takes its stride from the inverse indices") {
  CHECK(variable_example().stride() == 3);
  CHECK(variable_example().stride_per_key() == Ints{1, 2});
  const Ids two_ranks = Ids::from_variable_batch({"u", "i"}, {}, {0, 0, 0}, Tensor<Index>{1, 0, 1, 1}.reshape({2, 2}));
  CHECK(two_ranks.stride_per_key() == Ints{1, 2});
  CHECK(two_ranks.stride() == 2);
}

TEST_CASE("each key keeps its bags and inverse indices through permute and split") {
  const Ids permuted = variable_example().permute({1, 0});
  CHECK(permuted.stride_per_key() == Ints{2, 1});
  CHECK(text(permuted) == "{i: [[3], [4]] inverse [0, 1, 0], u: [[0, 1]] inverse [0, 0, 0]}");
  CHECK(text(permuted.split({1, 1})[1]) == "{u: [[0, 1]] inverse [0, 0, 0]}");
}

TEST_CASE("a keyed tensor gives views of its columns") {
  const KeyedTensor<double> keyed({"a", "b"}, {2, 1}, Tensor<double>{1, 2, 3, 4, 5, 6}.reshape({2, 3}));
  CHECK(keyed.offset_per_key() == Ints{0, 2, 3});
  CHECK(keyed["b"].data() == keyed.values().data() + 2);
  CHECK(text(keyed) == "{a: float64[2, 2] [[1, 2], [4, 5]], b: float64[2, 1] [[3], [6]]}");
  CHECK_ERROR("not found", keyed["c"]);
  CHECK_ERROR("2 columns, got float64[2, 3]", KeyedTensor<double>({"a"}, {2}, keyed.values()));
  CHECK_ERROR("more than once", KeyedTensor<double>({"a", "a"}, {2, 1}, keyed.values()));
  CHECK_ERROR("got -1", KeyedTensor<double>({"a", "b"}, {4, -1}, keyed.values()));
  CHECK_ERROR("each of 2 keys, got 1", KeyedTensor<double>({"a", "b"}, {3}, keyed.values()));
}
