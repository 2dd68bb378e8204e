#include <jagrec/graph/trace.hpp>
#include <jagrec/runtime/compile.hpp>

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
  CHECK_ERROR("got 1 after 5 at position 2", Ids::from_offsets({"a"}, {0}, {0, 5, 1}));
  CHECK_ERROR("weights of float32[6], got float32[1]", example().with_weights({1}));
  CHECK_ERROR("values of [N] or [N, ...]", JaggedTensor<float>::from_lengths(Tensor<float>{1}.reshape({}), {1}));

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

TEST_CASE("a batch over the caller's buffers copies nothing, and neither do its keys' bags") {
  const Ints values{7, 4, 9, 1, 1, 5};
  const Ints offsets{0, 2, 2, 3, 6};
  const Ids batch = Ids::from_offsets({"a", "b"}, Tensor<Index>::borrow(values), Tensor<Index>::borrow(offsets));
  CHECK(batch.offsets().data() == offsets.data());
  CHECK(batch.bag("b", 1).data() == &values[3]);
  CHECK(batch.to_dict()["b"].to_dense()[1].data() == &values[3]);
  static_assert(std::ranges::forward_range<JaggedTensor<Index>>);
  Ints sums;
  for (const Bag<Index> bag : batch["b"]) sums.push_back(std::accumulate(bag.begin(), bag.end(), Index{0}));
  CHECK(sums == Ints{9, 7});
  CHECK(batch["b"][1][2] == 5);
  CHECK(batch["b"][1] == batch.bag("b", 1));
  CHECK(text(batch.bag("b", 1)) == "[1, 1, 5]");
  CHECK_ERROR("bag 2 is out of range for 2 bags", batch["b"][2]);
  CHECK_ERROR("position 3 is out of range", batch["b"][1].row(3));
}

TEST_CASE("equality sees every part, and allclose allows only floats to differ") {
  const Ids batch = Ids::from_variable_batch({"a"}, {1, 2}, {1, 1}, {2}).with_weights({1, 1});
  const auto with_inverse = [&](Ints inverse) {
    return batch.with_inverse_indices(Tensor(std::move(inverse)).reshape({1, 2}));
  };
  CHECK(batch == clone(batch));
  for (const Ids& other : {batch.with_values(Tensor<Index>{1, 3}), batch.expand(), with_inverse({0, 1}),
                           batch.with_weights({1, 1.1F}), SelectKeys<>{renamed("a", "b")}(batch)}) {
    CHECK(batch != other);
    CHECK(!allclose(batch, other));
  }
  CHECK(with_inverse({0, 1}) != with_inverse({1, 0}));
  CHECK(batch != batch.with_weights({1, 1.000001F}));
  CHECK(allclose(batch, batch.with_weights({1, 1.000001F})));
  CHECK(allclose(Tensor<float>{infinity}, Tensor<float>{infinity}));
  CHECK(!allclose(Tensor<float>{1}, Tensor<float>{infinity}));
  CHECK(!allclose(Tensor<float>{test::nan}, Tensor<float>{test::nan}));
}

TEST_CASE("batches that cannot be combined are refused") {
  const Ids one = Ids::from_lengths({"a"}, {1}, {1});
  const Ids two = Ids::from_lengths({"b"}, {1}, {1, 0});
  CHECK_ERROR("concat: expected inputs with the same number of samples, got 1 and 2", Ids::concat({one, two}));
  CHECK_ERROR("same number of samples, got 1 and 2", Ids::concat({one.deduplicate(), two.deduplicate()}));
  CHECK_ERROR("weights in all of the inputs or in none", Ids::concat({one, one.with_weights({1})}));
  CHECK_ERROR("a variable batch in all of the inputs or in none", Ids::join({one, one.deduplicate()}));
  CHECK_ERROR("values of int64[?], got int64[1, 1]", Ids::join({one, one.with_values(one.values().reshape({1, 1}))}));
  CHECK_ERROR("join: key \"a\" not found", Ids::join({one, two}));
  CHECK_ERROR("at least one batch", Ids::concat({}));
  CHECK_ERROR("at least one batch", Ids::join({}));
  CHECK_ERROR("weights in all of the inputs or in none",
              Ids::from_jt_dict({{"a", one["a"]}, {"b", one["a"].with_weights({1})}}));
  CHECK_ERROR("\"a\" more than once", one.permute({0, 0}).to_dict());
  for (const auto& [first, count] :
       {std::pair<Index, Index>(-1, 1), {0, -1}, {1, 2}, {std::numeric_limits<Index>::max(), 2}}) {
    CHECK_ERROR("slice: cannot take", two.slice(first, count));
  }

  const Ids ragged = Ids::from_variable_batch({"a", "b"}, {}, {0, 0, 0, 0}, {1, 3});
  CHECK_ERROR("expected inverse indices", ragged.slice(0, 3));
  CHECK(Ids::empty_like(ragged).stride_per_key() == Ints{0, 0});
  CHECK_ERROR("expected inverse indices", ragged.expand());
  CHECK_ERROR("expected inverse indices", ragged.deduplicate());
  CHECK(Ids::join({ragged, ragged}).stride_per_key() == Ints{2, 6});
}

TEST_CASE("dense forms that do not fit their lengths are refused") {
  using Bags = JaggedTensor<float>;
  CHECK_ERROR("lengths of at most 2, got 3 for bag 1", Bags::from_dense_lengths(matrix(2, {1, 2, 3, 4}), {0, 3}));
  CHECK_ERROR("a row for each of 1 lengths", Bags::from_dense_lengths(matrix(2, {1, 2, 3, 4}), {1}));
  CHECK_ERROR("weights for each of 2 bags", Bags::from_dense({{1}, {2}}, {Tensor<float>{1}}));
  CHECK_ERROR("a weight for each value", Bags::from_dense({{1}, {2, 3}}, {{1, 1}, {1}}));
  CHECK_ERROR("a length of 0 or more", Bags().to_padded_dense(-1));
  CHECK(Bags::from_dense({}) == Bags::empty());
}

TEST_CASE("the builder refuses a bad call, and keeps what it had") {
  KeyedJaggedTensorBuilder<Index> builder({"a", "b"}, {.is_weighted = true});
  builder.add("b", {1, 2}, {0.5F, 2});
  CHECK_ERROR("key \"c\" not found", builder.add("c", {1}, {1}));
  CHECK_ERROR("expected 1 weights", builder.add("a", {1}));
  CHECK_ERROR("got an open sample", builder.build());
  builder.end_sample();
  CHECK(text(builder.build()) == "{a: [[]] weights [[]], b: [[1, 2]] weights [[0.5, 2]]}");
  CHECK_ERROR("expected 0 weights", KeyedJaggedTensorBuilder<Index>({"a"}).add("a", {1}, {1}));
  CHECK_ERROR("more than once", KeyedJaggedTensorBuilder<Index>({"a", "a"}));
}

TEST_CASE("a keyed tensor's key_dim survives the pytree, and must be the same across a regroup") {
  const KeyedTensor<float> rows({"a", "b"}, {1, 2}, matrix(3, {1, 2, 3, 4, 5, 6}), /*key_dim=*/0);
  const auto flat = pytree::flatten(rows);
  CHECK(pytree::unflatten<KeyedTensor<float>>(flat.spec, flat.leaves)["b"] == matrix(2, {3, 4, 5, 6}));
  CHECK_ERROR("one key_dim", KeyedTensor<float>::regroup({rows, {{"c"}, {1}, matrix(2, {1, 2})}}, {{"a"}}));
  CHECK_ERROR("key_dim of 0 or 1", KeyedTensor<float>({"a"}, {1}, matrix(1, {1}), 2));
  CHECK_ERROR("keys' 1 rows", KeyedTensor<float>({"a"}, {1}, matrix(2, {1, 2}), 0));
}

template <class Keyed>
concept TakesZero = requires(const Keyed& keyed) { keyed[0]; };
static_assert(!TakesZero<Ids> && !TakesZero<KeyedTensor<float>> && !TakesZero<Dict<int>>);
static_assert(std::ranges::forward_range<Dict<int>>);

TEST_CASE("what is taken from a temporary outlives it") {
  const auto make = [] { return Ids::from_lengths({"a"}, {7}, {1}); };
  const auto& values = make()["a"].values();
  const auto& keys = make().keys();
  const auto& features = make().to_dict().values();
  CHECK(text(keys, values, features.front()) == "[a]int64[1] [7][[7]]");
  CHECK(text(make().to_dict()) == "{a: [[7]]}");
}

TEST_CASE("two strings in braces are two keys, however many braces there are") {
  CHECK(KeyGroup{"g", {{"user", "city"}}}.keys == Keys{"user", "city"});
  CHECK(SelectKeys<>{"b", "a"}(Ids::from_lengths({"a", "b"}, {}, {})).keys() == Keys{"b", "a"});
}

TEST_CASE("offsets may be empty where there are no bags, as in TorchRec") {
  const auto none = Tensor<Index>::zeros({0});
  CHECK(JaggedTensor<Index>::from_offsets(none, none) == JaggedTensor<Index>());
  CHECK(Ids::from_offsets({}, none, none) == Ids());
  const Ids batch = Ids::concat({Ids::from_lengths({"a"}, none, none), Ids::from_offsets({"b"}, none, none)});
  CHECK(batch == Ids::from_lengths({"a", "b"}, none, none));
  CHECK(pytree::traits<Ids>::assemble({"a", "b"}, none, {}, none, none, {}, {}) == batch);
  CHECK_ERROR("expected bags that hold all 1 values", Ids::from_offsets({"a"}, {7}, none));
  CHECK_ERROR("that agree", pytree::traits<Ids>::assemble({"a"}, none, {}, Tensor<Index>{0}, none, {}, {}));
}

TEST_CASE("lengths may be a matrix of keys by samples") {
  const Tensor<Index> values{7, 4, 9, 1, 1, 5};
  const Tensor<Index> lengths = Tensor<Index>{2, 0, 0, 1, 3, 0}.reshape({2, 3});
  const Ids batch = Ids::from_lengths({"a", "b"}, values, lengths);
  CHECK(batch == Ids::from_lengths({"a", "b"}, values, {2, 0, 0, 1, 3, 0}));
  CHECK(Ids::from_lengths({"a", "b"}, values, lengths.columns(0, 2)) == batch.slice(0, 2));
  CHECK(pytree::traits<Ids>::assemble({"a", "b"}, values, {}, lengths, {}, {}, {}) == batch);
  CHECK(Ids::from_lengths({"a", "b"}, Tensor<Index>::zeros({0}), Tensor<Index>::zeros({2, 0})) == batch.slice(0, 0));
  CHECK_ERROR("a row of lengths for each of 2 keys, got int64[3, 2]",
              Ids::from_lengths({"a", "b"}, values, lengths.reshape({3, 2})));

  const auto make = []<class B>(const Tensor<Index, B>& ids, const Tensor<Index, B>& sizes) {
    return IdsOn<B>::from_lengths({"a", "b"}, ids, sizes);
  };
  const Program<> program = compile(trace(make, values, mark_dynamic(lengths, 1)));
  CHECK(program.run<Ids>(values, lengths.columns(0, 2)) == batch.slice(0, 2));
  CHECK_ERROR("got int64[3, 2]", program.run<Ids>(values, lengths.reshape({3, 2})));
}

TEST_CASE("weights may have a row for each value, and an op that multiplies by them says that it cannot") {
  const Ids plain = Ids::from_lengths({"a"}, {1, 1, 1}, {1, 1, 1});
  const Ids batch = plain.with_weights(matrix(3, {1, 2, 9, 1, 3, 9, 1, 2, 9}).columns(0, 2));
  CHECK(text(batch.bag("a", 1)) == "[1] weights [[1, 3]]");
  CHECK(batch.deduplicate().weights() == matrix(2, {1, 2, 1, 3}));
  CHECK(collection_t({"a"})(batch) == collection_t({"a"})(plain));
  CHECK_ERROR("expected one weight for each id, got rows", collection_t({"a"}, Pooling::sum, true)(batch));
  CHECK_ERROR("expected one weight for each id, got rows", CrossFeatures<>{{"aa", "a", "a", 5}}(batch));
  CHECK_ERROR("expected weights of float32[?, 2], got float32[3]", Ids::join({batch, plain.with_weights({1, 2, 3})}));
  CHECK_ERROR("float32[3, ?], got float32[2, 2]", plain.with_weights(matrix(2, {1, 2, 3, 4})));
}

TEST_CASE("a variable batch can be made of offsets") {
  const Tensor<Index> offsets{0, 2, 3, 4, 5};
  const Ids batch = Ids::from_variable_offsets({"user", "item"}, {5, 6, 1, 2, 3}, offsets, {1, 3});
  CHECK(batch == Ids::from_variable_batch({"user", "item"}, {5, 6, 1, 2, 3}, {2, 1, 1, 1}, {1, 3}));
  CHECK(batch.offsets().data() == offsets.data());
  CHECK_ERROR("add up to 4", Ids::from_variable_offsets({"user", "item"}, {5, 6, 1, 2, 3}, offsets, {1, 2}));
}

TEST_CASE("a slice checks the offsets and inverse indices that it reads") {
  using Sizes = std::optional<Tensor<Index>>;
  const auto slice = [](const Tensor<Index>& offsets, const Sizes& strides, const Sizes& inverse) {
    call(detail::SliceSamples{1, 1, 1}, Tensor<Index>{7, 8, 9}, AnyTensor<>(), offsets, strides, inverse);
  };
  const Tensor<Index> strides = Tensor<Index>{3}.reshape({1, 1});
  for (const Sizes& form : {Sizes(), Sizes(strides)}) {
    CHECK_ERROR("never fall, got -1", slice({0, -1, 2, 3}, form, {}));
    CHECK_ERROR("never fall, got 1 after 2", slice({0, 2, 1, 3}, form, {}));
    CHECK_ERROR("got a total length of 9", slice({0, 1, 9, 9}, form, {}));
  }
  for (const Index bag : {-1, 3}) {
    CHECK_ERROR("inverse indices among the 3 bags",
                slice({0, 1, 2, 3}, strides, Tensor<Index>{0, bag}.reshape({1, 2})));
  }
}
