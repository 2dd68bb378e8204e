#include <jagrec/core/dict.hpp>
#include <jagrec/core/keys.hpp>
#include <jagrec/core/tensor.hpp>

#include "tests/support/checks.hpp"

using namespace jagrec;
using namespace test;

TEST_CASE("a shape refuses what could not be allocated or indexed") {
  CHECK(Shape{2, 3}.numel() == 6);
  CHECK(Shape{}.numel() == 1);
  CHECK(Shape{dynamic, 3}.numel() == dynamic);
  CHECK_ERROR("at most 8 dimensions, got 9", Shape{1, 1, 1, 1, 1, 1, 1, 1, 1});
  CHECK_ERROR("got -2", Shape{-2});
  CHECK_ERROR("at most 2^56", Shape{Index{1} << 40, Index{1} << 40, 0});
  CHECK_ERROR("axis 2 is out of range for [2, 3]", Shape{2, 3}[2]);
  CHECK_ERROR("sizes of 0 or more", Tensor<float>::empty({dynamic}));
}

TEST_CASE("copies and views share elements, and a clone does not") {
  const Tensor<float> tensor = matrix(2, {1, 2, 3, 4, 5, 6});
  const Tensor<float> separate = tensor.clone();
  tensor.rows(1, 1).columns(1, 2).mutable_data()[0] = 50;
  CHECK(tensor.to_vector() == Floats{1, 2, 3, 4, 50, 6});
  CHECK(separate.to_vector() == Floats{1, 2, 3, 4, 5, 6});
}

TEST_CASE("a view of columns keeps its stride through other views, and outlives its parent") {
  const Tensor<float> view = matrix(3, {1, 2, 3, 4, 5, 6, 7, 8, 9}).columns(1, 2);
  CHECK_FALSE(view.is_contiguous());
  CHECK(view.row_stride() == 3);
  CHECK(view.rows(1, 2).to_vector() == Floats{5, 6, 8, 9});
  CHECK(view.columns(0, 2).to_vector() == Floats{2, 3, 5, 6, 8, 9});
  CHECK(view.columns(1, 1).reshape({3}).to_vector() == Floats{3, 6, 9});
  CHECK(view.columns(2, 0).shape() == Shape{3, 0});
  CHECK(view.rows(3, 0).to_vector().empty());
  CHECK_ERROR("cannot take 2 from position 1", view.columns(1, 2));
  CHECK_ERROR("cannot take 1 from position -1", view.rows(-1, 1));
}

TEST_CASE("reshape infers one size") {
  CHECK(Tensor<float>{1, 2, 3, 4}.reshape({dynamic, 2}).shape() == Shape{2, 2});
  CHECK(Tensor<float>().reshape({dynamic, 3}).shape() == Shape{0, 3});
  CHECK(Tensor<float>{7}.reshape({}).item() == 7);
  CHECK_ERROR("[3] as [?, 2]", Tensor<float>{1, 2, 3}.reshape({dynamic, 2}));
  CHECK_ERROR("[0] as [?, 0]", Tensor<float>().reshape({dynamic, 0}));
  CHECK_ERROR("at most one size", Tensor<float>{1}.reshape({dynamic, dynamic}));
  CHECK_ERROR("expected one element", Tensor<float>{1, 2}.item());
}

TEST_CASE("a vector is adopted and a span is borrowed, without a copy") {
  Ints owned{1, 2, 3};
  const std::int64_t* const address = owned.data();
  const auto borrowed = Tensor<std::int64_t>::borrow(owned);
  CHECK(borrowed.data() == address);
  CHECK_ERROR("read-only", borrowed.mutable_data());
  CHECK(borrowed.is_frozen());
  CHECK_FALSE(borrowed.clone().is_frozen());
  CHECK(Tensor(std::move(owned)).data() == address);
}

TEST_CASE("the element type is checked when it is recovered") {
  const AnyTensor<> any = Tensor<std::int32_t>{1, 2};
  CHECK(any.as<std::int32_t>().to_vector() == std::vector<std::int32_t>{1, 2});
  CHECK_ERROR("expected float32, got int32[2]", any.as<float>());
  CHECK_ERROR("got none", AnyTensor<>().as<float>());
}

TEST_CASE("tensors print their type, and the ends of long rows") {
  CHECK(text(matrix(2, {1, 2.5, 3, 4})) == "float32[2, 2] [[1, 2.5], [3, 4]]");
  CHECK(text(AnyTensor<>(Tensor<Index>{7}), ' ', AnyTensor<>()) == "int64[1] [7] none");
  CHECK(text(Tensor<std::uint8_t>{65}.reshape({})) == "uint8[] 65");
  CHECK(text(Tensor<std::int64_t>::zeros({99})) == "int64[99] [0, 0, 0, 0, 0, 0, 0, 0, ..., 0, 0, 0, 0, 0, 0, 0, 0]");
}

TEST_CASE("keys are found by name, and a repeated one is refused") {
  const Keys keys{"a", "b", "a", ""};
  CHECK(keys.index_of("b") == 1);
  CHECK(keys.index_of("") == 3);
  CHECK(keys.count("a") == 2);
  CHECK(keys == Keys{"a", "b", "a", ""});
  CHECK(keys != Keys{"b", "a", "a", ""});
  CHECK(Keys() == Keys(Strings()));
  CHECK_ERROR("key \"a\" is repeated", keys.index_of("a"));
  CHECK_ERROR("regroup: key \"c\" not found; have [a, b, a, ]", keys.index_of("c", "regroup"));
  CHECK_ERROR("out of range", keys[4]);

  Strings many;
  for (int i = 0; i < 1000; ++i) many.push_back(text("key", i));
  const Keys large(many);
  CHECK(
      std::all_of(many.begin(), many.end(), [&](const std::string& key) { return large[large.index_of(key)] == key; }));
}

TEST_CASE("a dict keeps its order and refuses unknown keys") {
  const Dict<int> dict({"z", "a"}, {1, 2});
  CHECK(dict["a"] == 2);
  CHECK(dict.keys() == Keys{"z", "a"});
  CHECK_ERROR("\"b\" not found", dict["b"]);
  CHECK_ERROR("more than once", Dict<int>({"a", "a"}, {1, 2}));
  CHECK_ERROR("each of 1 keys, got 2", Dict<int>({"a"}, {1, 2}));
}

TEST_CASE("a dict can be walked, and a temporary one's value outlives it") {
  std::string walked;
  for (const auto& [key, value] : Dict<int>({"z", "a"}, {1, 2})) walked += text(key, value);
  CHECK(walked == "z1a2");
  const auto& kept = Dict<Tensor<float>>({"a"}, {Tensor<float>{5}})["a"];
  CHECK(kept.item() == 5);
}

TEST_CASE("a tensor that has been moved from has no elements") {
  Tensor<float> source{1, 2};
  CHECK(Tensor<float>(std::move(source)).numel() == 2);
  CHECK(source.to_vector().empty());  // NOLINT(bugprone-use-after-move)
}
