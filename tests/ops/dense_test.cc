#include <jagrec/cpu/eigen.hpp>
#include <jagrec/jagrec.hpp>

#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

namespace {

using Doubles = std::vector<double>;

Doubles doubles(const AnyTensor<>& tensor) {
  const Floats elements = tensor.as<float>().to_vector();
  return {elements.begin(), elements.end()};
}

Doubles naive_linear(const Doubles& x, const AnyTensor<>& weight, const AnyTensor<>& bias, bool relu = false) {
  const Doubles w = doubles(weight);
  const Doubles b = doubles(bias);
  const Index inputs = weight.size(1);
  Doubles y;
  for (Index start = 0; start < std::ssize(x); start += inputs) {
    for (Index out = 0; out < weight.size(0); ++out) {
      y.push_back(std::inner_product(&x[start], &x[start] + inputs, &w[out * inputs], b[out]));
      if (relu) y.back() = std::max(y.back(), 0.0);
    }
  }
  return y;
}

/// One sample's vectors, dense first, to its interaction.
Doubles naive_interaction(const Doubles& vectors, Index width) {
  Doubles out(vectors.begin(), vectors.begin() + width);
  for (Index i = 0; i < std::ssize(vectors); i += width) {
    for (Index j = i + width; j < std::ssize(vectors); j += width)
      out.push_back(std::inner_product(&vectors[i], &vectors[i] + width, &vectors[j], 0.0));
  }
  return out;
}

double element_at(const Tensor<float>& tensor, const Shape& full, Index position) {
  Index offset = 0;
  for (int back = 1; back <= tensor.rank(); ++back) {
    const Index size = full[full.rank() - back];
    if (tensor.size(tensor.rank() - back) != 1)
      offset += position % size * tensor.shape().numel(tensor.rank() - back + 1);
    position /= size;
  }
  return tensor.data()[offset];
}

DLRM<> small_dlrm() {
  return {EmbeddingBagCollection<>{{"t", 9, 4, {"a", "b"}}, {"u", 9, 4, {"b"}}},
          {.dense_in_features = 3, .dense_arch_layer_sizes = {6, 4}, .over_arch_layer_sizes = {7, 1}}};
}

}  // namespace

TEST_CASE("functions of one element match the standard library's") {
  const auto check = [](const Tensor<float>& x, const Tensor<float>& y, double (*reference)(double)) {
    Doubles expected = doubles(x);
    std::ranges::transform(expected, expected.begin(), reference);
    CHECK(distance(y.to_vector(), expected) < 1e-6);
  };
  const Tensor<float> x = to(random_tensor({301, 230}, 1, -20, 20), Cpu({.threads = 2})).columns(1, 227);
  const Tensor<float> positive = random_tensor({99}, 2, 1e-3F, 1e3F);
  check(x, -x, [](double v) { return -v; });
  check(x, abs(x), [](double v) { return std::abs(v); });
  check(x, relu(x), [](double v) { return std::max(v, 0.0); });
  check(x, sigmoid(x), [](double v) { return 1 / (1 + std::exp(-v)); });
  check(x, tanh(x), [](double v) { return std::tanh(v); });
  check(x, exp(x), [](double v) { return std::exp(v); });
  check(positive, log(positive), [](double v) { return std::log(v); });
  check(positive, sqrt(positive), [](double v) { return std::sqrt(v); });
}

TEST_CASE("NaN is never hidden, and a sigmoid saturates") {
  const Tensor<float> x(Floats(37, test::nan));
  for (const Tensor<float>& y :
       {relu(x), maximum(x, 1), maximum(1, x), minimum(x, 1), minimum(1, x), sigmoid(x), tanh(x), exp(x)}) {
    CHECK(std::ranges::all_of(y.to_vector(), [](float v) { return std::isnan(v); }));
  }
  CHECK(distance(sigmoid(Tensor<float>{-infinity, -200, -200, 200, 200, infinity}).to_vector(),
                 Floats{0, 0, 0, 1, 1, 1}) < 1e-30);
}

TEST_CASE("arithmetic takes tensors and numbers in either order") {
  const Tensor<float> x{1, 4};
  CHECK((x + x * 2 - 1).to_vector() == Floats{2, 11});
  CHECK((8 / x).to_vector() == Floats{8, 2});
  CHECK((1.5 - x / x).to_vector() == Floats{0.5, 0.5});
  CHECK(minimum(maximum(x, 2), 3).to_vector() == Floats{2, 3});
}

TEST_CASE("every pair of shapes broadcasts as in NumPy") {
  const std::vector<Shape> shapes{{},          {1},       {300},        {3, 1},         {3, 300},
                                  {2, 1, 300}, {2, 3, 1}, {2, 1, 3, 1}, {2, 2, 3, 300}, {0, 1, 1, 1}};
  for (const Shape& left : shapes) {
    for (const Shape& right : shapes) {
      if (left.rank() == 4 && right.rank() == 4 && left[0] != right[0]) continue;
      const Tensor<float> a = random_tensor(left, 1);
      const Tensor<float> b = random_tensor(right, 2);
      const Tensor<float> difference = a - b;
      std::vector<Index> sizes(std::max(left.rank(), right.rank()), 1);
      for (const Shape& shape : {left, right}) {
        for (auto size = sizes.end() - shape.rank(); const Index own : shape) {
          if (own != 1) *size = own;
          ++size;
        }
      }
      REQUIRE(difference.shape() == Shape(sizes));
      Doubles expected(difference.numel());
      for (Index i = 0; i < difference.numel(); ++i)
        expected[i] = element_at(a, difference.shape(), i) - element_at(b, difference.shape(), i);
      CHECK_MESSAGE(distance(difference.to_vector(), expected) < 1e-7, left, " - ", right);
    }
  }
  CHECK((random_tensor({2, 1, 3}, 1) + random_tensor({4, 1}, 1)).shape() == Shape{2, 4, 3});
  CHECK_ERROR("add: expected shapes that broadcast, got [2] and [3]", Tensor<float>{1, 2} + Tensor<float>{1, 2, 3});
}

TEST_CASE("reductions and losses") {
  CHECK(sum(matrix(2, {1, 2, 3, 6})).item() == 12);
  CHECK(mean(matrix(2, {1, 2, 3, 6})).item() == 3);
  CHECK(mean(Tensor<float>()).item() == 0);
  CHECK(mse_loss(Tensor<float>{1, 5}, Tensor<float>{2, 2}).item() == 5);
  CHECK(binary_cross_entropy_with_logits(Tensor<float>{0, 2}, Tensor<float>{1, 0}).item() ==
        doctest::Approx((std::log(2) + std::log1p(std::exp(2))) / 2).epsilon(1e-6));
  CHECK(binary_cross_entropy_with_logits(Tensor<float>{1000, -1000}, Tensor<float>{0, 0}).item() == 500);
  CHECK_ERROR("targets of float32[2, 1], got float32[2]", mse_loss(matrix(2, {1, 2}), Tensor<float>{1, 2}));
}

TEST_CASE("dot and concat work row by row") {
  const Tensor<float> x = matrix(2, {1, 2, 3, 4, 5, 6});
  CHECK(dot(x.columns(0, 2), x.columns(1, 2)).to_vector() == Floats{8, 50});
  CHECK(concat({x.columns(2, 1), x}).to_vector() == Floats{3, 1, 2, 3, 6, 4, 5, 6});
  CHECK_ERROR("dot: expected a right operand of float32[2, 3], got float32[1, 3]", dot(x, x.rows(0, 1)));
  CHECK_ERROR("concat: expected an operand of float32[2, 3], got float32[1, 3]", concat({x, x.rows(0, 1)}));
  CHECK_ERROR("expected matrices", concat({Tensor<float>{1}}));
  CHECK_ERROR("at least one tensor", concat(std::vector<Tensor<float>>()));
}

TEST_CASE("a linear layer matches the reference at any size, whatever the threads") {
  for (const auto& [rows, inputs, outputs] :
       {std::array<Index, 3>{0, 3, 2}, {1, 1, 1}, {1, 70, 33}, {9, 5, 1}, {300, 131, 67}}) {
    const Linear<> layer(inputs, outputs);
    const Tensor<float> x = random_tensor({rows, inputs}, 3);
    CHECK(layer(x).shape() == Shape{rows, outputs});
    CHECK(distance(layer(x).to_vector(), naive_linear(doubles(x), layer.weight(), layer.bias().value())) < 2e-6);
    CHECK(layer(to(x, Cpu({.threads = 3}))).to_vector() == layer(x).to_vector());
  }
  CHECK(Linear<>::from_weights(matrix(1, {2, 3}))(matrix(1, {1, 10})).item() == 32);
  CHECK_ERROR("linear: expected an input of float32[..., 3], got float32[1, 2]", Linear<>(3, 1)(matrix(1, {1, 2})));
  CHECK_ERROR("got 0 and 1", Linear<>(0, 1));
  CHECK_ERROR("a bias of [out]", Linear<>::from_weights(matrix(1, {2, 3}), Tensor<float>{1, 2}));
}

TEST_CASE("layers of one shape start from different weights") {
  const MLP<> mlp(4, {4, 4});
  CHECK(mlp.layers()[0].weight().to_vector() != mlp.layers()[1].weight().to_vector());
  CHECK(Linear<>(4, 4, {.seed = 1}).weight().to_vector() != Linear<>(4, 4).weight().to_vector());
  CHECK(std::ranges::max(abs(Linear<>(100, 100).weight()).to_vector()) == doctest::Approx(0.1).epsilon(1e-3));
}

TEST_CASE("the interaction gives the dense vector, then the pairs in row-major order") {
  CHECK(pairwise_interaction(matrix(1, {2}), matrix(1, {3, 5, 7})).to_vector() == Floats{2, 6, 10, 14, 15, 21, 35});
  const Tensor<float> vectors = to(random_tensor({70, 27 * 16}, 4), Cpu({.threads = 2}));
  const Tensor<float> out = pairwise_interaction(vectors.columns(0, 16), vectors.columns(16, 26 * 16));
  for (const Index row : {0, 69})
    CHECK(distance(out.rows(row, 1).to_vector(), naive_interaction(doubles(vectors.rows(row, 1)), 16)) < 2e-6);
  CHECK_ERROR("multiple of the dense width", pairwise_interaction(matrix(1, {1, 2}), matrix(1, {1, 2, 3})));
}

TEST_CASE("DLRM computes TorchRec's structure from parameters under TorchRec's names") {
  const DLRM<> model = small_dlrm();
  const auto state = state_dict(model);
  CHECK(state.size() == 10);
  CHECK(state.keys()[1] == "sparse_arch.embedding_bag_collection.embedding_bags.u.weight");
  const auto layer = [&](const Doubles& x, const std::string& path, bool relu) {
    return naive_linear(x, state[path + ".weight"], state[path + ".bias"], relu);
  };
  const Tensor<float> dense = random_tensor({3, 3}, 5);
  const Ids ids = random_batch({"b", "a"}, {.rows = 9});
  const Tensor<float> logits = model(dense, ids);
  CHECK(logits.shape() == Shape{3});
  for (Index row = 0; row < 3; ++row) {
    Doubles vectors = layer(layer(doubles(dense.rows(row, 1)), "dense_arch.model._mlp.0._linear", true),
                            "dense_arch.model._mlp.1._linear", true);
    for (const double element : doubles(model.embedding_bag_collection()(ids).values().rows(row, 1)))
      vectors.push_back(element);
    const Doubles expected = layer(layer(naive_interaction(vectors, 4), "over_arch.model.0._mlp.0._linear", true),
                                   "over_arch.model.1", false);
    CHECK(distance(logits.rows(row, 1).to_vector(), expected) < 1e-6);
  }
}

TEST_CASE("DLRM keeps its batch axis for one sample, and refuses sizes that disagree") {
  const Tensor<float> dense = random_tensor({2, 3}, 5);
  const Tensor<float> alone = small_dlrm()(dense.rows(0, 1), Ids::from_lengths({"a", "b"}, {1, 3}, {1, 1}));
  const Ids both = Ids::from_lengths({"a", "b"}, {1, 2, 3, 4}, {1, 1, 1, 1});
  CHECK(alone.shape() == Shape{1});
  CHECK(distance(alone.to_vector(), small_dlrm()(dense, both).rows(0, 1).to_vector()) < 1e-6);
  CHECK_ERROR("sparse features of float32[1, ?], got float32[2, 12]", small_dlrm()(dense.rows(0, 1), both));
  CHECK_ERROR("(3), got 2 for \"t\"", DLRM<>(collection_t({"a"}), {3, {3}, {2, 1}}));
  CHECK_ERROR("2 top layers", DLRM<>(collection_t({"a"}), {3, {2}, {1}}));
}

TEST_CASE_TEMPLATE("16-bit floats convert as Eigen's do, at and between every pair of values", Pair,
                   std::pair<Float16, Eigen::half>, std::pair<BFloat16, Eigen::bfloat16>) {
  using Ours = typename Pair::first_type;
  using Eigens = typename Pair::second_type;
  const auto same = [](float a, float b) {
    return std::isnan(a) ? std::isnan(b) : std::bit_cast<int>(a) == std::bit_cast<int>(b);
  };
  int wrong = 0;
  for (unsigned bits = 0; bits <= 0xFFFF; ++bits) {
    const float value = std::bit_cast<Ours>(static_cast<std::uint16_t>(bits));
    wrong += !same(value, static_cast<float>(Eigen::numext::bit_cast<Eigens>(static_cast<std::uint16_t>(bits))));
    const float next = std::bit_cast<Ours>(static_cast<std::uint16_t>(bits + 1));
    const float tie = std::isinf(next) ? value * (1 + 0x1p-12F) : value + (next - value) / 2;
    for (const float x : {value, tie, std::nextafter(tie, infinity), std::nextafter(tie, -infinity), value * 3}) {
      wrong += !same(Ours(x), static_cast<float>(Eigens(x)));
    }
  }
  CHECK(wrong == 0);
}
