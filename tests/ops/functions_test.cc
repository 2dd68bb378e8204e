// What the functions add to the ops that every_op_test.cc checks: promotion, compositions, accuracy and refusals.

#include <jagrec/jagrec.hpp>

#include "tests/support/checks.hpp"
#include "tests/support/instruction_sets.hpp"
#include "tests/support/probe.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// The largest error in units in the last place, over floats of every magnitude from `least` to `greatest`.
template <class Function>
double worst_ulps(const Cpu& cpu, const Function& function, double (*reference)(double), float least, float greatest) {
  Floats inputs;
  for (std::uint32_t bits = 0; bits < 0x7F80'0000; bits += 50'021) {
    for (const float x : {std::bit_cast<float>(bits), -std::bit_cast<float>(bits)}) {
      if (x >= least && x <= greatest) inputs.push_back(x);
    }
  }
  const Floats outputs = function(Tensor<float>(inputs, cpu)).to_vector();
  double worst = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const double wanted = reference(inputs[i]);
    const float magnitude = std::abs(static_cast<float>(wanted));
    const double ulps = std::abs(outputs[i] - wanted) / (std::nextafter(magnitude, infinity) - magnitude);
    worst = std::isnan(ulps) ? infinity : std::max(worst, ulps);
  }
  return worst;
}

}  // namespace

TEST_CASE("the vector functions are within a few units in the last place, with each instruction set") {
  for (const InstructionSet set : supported_sets()) {
    CAPTURE(set);
    const Cpu cpu({.instruction_set = set});
    const auto logistic = [](double x) { return 1 / (1 + std::exp(-x)); };
    CHECK(worst_ulps(cpu, [](const auto& x) { return exp(x); }, std::exp, -3e38F, 88.7F) < 2);
    CHECK(worst_ulps(cpu, [](const auto& x) { return expm1(x); }, std::expm1, -3e38F, 88.7F) < 5);
    CHECK(worst_ulps(cpu, [](const auto& x) { return log(x); }, std::log, 1e-45F, 3e38F) < 4);
    CHECK(worst_ulps(cpu, [](const auto& x) { return log1p(x); }, std::log1p, -0.9999F, 3e38F) < 5);
    CHECK(worst_ulps(cpu, [](const auto& x) { return tanh(x); }, std::tanh, -3e38F, 3e38F) < 5);
    CHECK(worst_ulps(cpu, [](const auto& x) { return sigmoid(x); }, logistic, -3e38F, 3e38F) < 4);
    CHECK(worst_ulps(cpu, [](const auto& x) { return erf(x); }, std::erf, -3e38F, 3e38F) < 4);
  }
}

TEST_CASE("types are promoted as in PyTorch") {
  const Tensor<Index> wide{7, -7};
  const Tensor<std::int32_t> narrow{2, 2};
  const Tensor<bool> mask{true, false};
  CHECK(wide + narrow == Tensor<Index>{9, -5});
  CHECK(narrow * 3 == Tensor<std::int32_t>{6, 6});
  CHECK(wide / narrow == Tensor<float>{3.5F, -3.5F});
  CHECK(wide * 0.5 == Tensor<float>{3.5F, -3.5F});
  CHECK(wide % 3 == Tensor<Index>{1, 2});
  CHECK(floor_divide(wide, 2) == Tensor<Index>{3, -4});
  CHECK(1 - mask == Tensor<Index>{0, 1});
  CHECK(mask * Tensor<float>{2, 2} == Tensor<float>{2, 0});
  CHECK(((wide < 0) | mask) == Tensor<bool>{true, true});
  CHECK(~mask == eq(wide, -7));
  CHECK(where(mask, 1, 2) == Tensor<Index>{1, 2});
  CHECK(where(mask, -infinity, wide) == Tensor<float>{-infinity, -7});
  CHECK_ERROR("numbers that int64 can hold", masked_fill(wide, mask, -infinity));
  CHECK(sum(mask).item() == 1);
  CHECK((wide + (Index{1} << 60)).to_vector().front() == (Index{1} << 60) + 7);
  CHECK(text(mask, Tensor<std::int8_t>{-3}) == "bool[2] [1, 0]int8[1] [-3]");
}

TEST_CASE("numbers that would be lost are refused") {
  const Tensor<std::int32_t> narrow{2, 300};
  CHECK_ERROR("add: expected a number that int32 can hold", narrow + (Index{1} << 40));
  CHECK_ERROR("cannot divide an integer by 0", narrow % 0);
  CHECK_ERROR("cast: expected numbers that int8 can hold, got 300 at element 1", cast<std::int8_t>(narrow));
  CHECK_ERROR("cast: expected numbers that int64 can hold, got nan", cast<Index>(Tensor<float>{test::nan}));
  CHECK_ERROR("cast: expected numbers that uint8 can hold, got -1", cast<std::uint8_t>(Tensor<float>{-1}));
  CHECK_ERROR("cast: expected numbers that float16 can hold", cast<Float16>(Tensor<Index>{70'000}));
  CHECK(floor_divide(Tensor<Index>{std::numeric_limits<Index>::min()}, -1).item() == std::numeric_limits<Index>::min());
}

TEST_CASE("bad axes, sizes and indices are refused by name") {
  const Tensor<float> x = random_tensor({2, 3}, 1);
  CHECK_ERROR("softmax: axis 2 is out of range for 2 dimensions", softmax(x, 2));
  CHECK_ERROR("each axis at most once", sum(x, {1, -1}));
  CHECK_ERROR("each axis of float32[2, 3] once", permute(x, {0, 0}));
  CHECK_ERROR("cannot expand axis 1", expand(x, {2, 4}));
  CHECK_ERROR("a step of 1 or more", slice(x, 0, 0, 1, 0));
  CHECK_ERROR("position 3 is out of range", select(x, 1, 3));
  CHECK_ERROR("a size of 1 at axis 0", squeeze(x, 0));
  CHECK_ERROR("cannot split axis 1", unflatten(x, 1, {2, dynamic}));
  CHECK_ERROR("add up to axis 1", split(x, {1, 1}, 1));
  CHECK_ERROR("cannot multiply [2, 3] by [2, 3]", matmul(x, x));
  CHECK_ERROR("expected an operand of float32[?, 3]", concat({x, transpose(x, 0, 1)}, 0));
  CHECK_ERROR("at least 4 elements", topk(x, 4));
  CHECK_ERROR("at least one element to choose from", amax(Tensor<float>()));
  CHECK_ERROR("expected indices in [0, 3), got 3 at element 1", index_select(x, 1, Tensor<Index>{0, 3}));
  CHECK_ERROR("expected indices in [0, 2), got -1", gather(flatten(x, 0).rows(0, 2), 0, Tensor<int>{-1}));
  CHECK_ERROR("embedding: expected an id in [0, 2), got 2 at position or bag 1", embedding(Tensor<Index>{0, 2}, x));
  CHECK_ERROR("LayerNorm: expected an input that ends with the sizes [4]", LayerNorm<>(4)(x));
  CHECK_ERROR("BatchNorm: expected an input with [4] along axis 1", BatchNorm<>(4)(x));
  CHECK_ERROR("a multiple of the heads", MultiheadAttention<>(8, 3));
}

TEST_CASE("the composed functions") {
  const Tensor<float> x = matrix(2, {3, 4, 0, 1, 5, 5});
  CHECK(argmax(x, 1).to_vector() == Ints{1, 1});
  CHECK(topk(x, 1, {.axis = 0, .largest = false}).values.to_vector() == Floats{1, 4, 0});
  CHECK(split(x, {2, 1}, -1).back() == matrix(2, {0, 5}));
  CHECK(split(x, 2, 1) == split(x, {2, 1}, 1));
  CHECK(argmax(x, 1, {.keepdim = true}).shape() == Shape{2, 1});
  CHECK(masked_fill(Tensor<int>{1, 2}, Tensor<bool>{true, false}, -1.0) == Tensor<int>{-1, 2});
  CHECK(PReLU<>(3, 0.5F)(-x) == x * -0.5F);
  CHECK(slice(freeze(x), 0, 1).is_frozen());
  CHECK(stack({x, x * 2}, -1).shape() == Shape{2, 3, 2});
  CHECK(matmul(x, Tensor<float>{1, 0, 1}) == Tensor<float>{3, 6});
  CHECK(matmul(Tensor<float>{1, 1}, x) == Tensor<float>{4, 9, 5});
  CHECK(distance(normalize(x.rows(0, 1), 1).to_vector(), {0.6F, 0.8F, 0}) < 1e-6);
  CHECK(slice(x, 0, 1).data() == x.data() + 3);

  const Tensor<int> ids{1, 0, 1};
  CHECK(embedding(ids.reshape({3, 1}), x) == unsqueeze(index_select(x, 0, ids), 1));
  CHECK(embedding_bag(ids, x, Tensor<int>{0, 0, 2}) == matrix(3, {0, 0, 0, 2, 4.5F, 2.5F, 1, 5, 5}));
  CHECK(embedding_bag(ids.reshape({1, 3}), x, {}, {.mode = Pooling::sum}, matrix(1, {1, 2, 0})) ==
        matrix(1, {7, 13, 5}));
  CHECK(embedding_bag(ids, x, Tensor<int>{0, 3}, {Pooling::sum, true}) == matrix(1, {5, 14, 10}));
  CHECK_ERROR("embedding", embedding_bag(ids, x, Tensor<int>{0, 4}));

  const Tensor<bool> sees = Tensor<bool>{false, true, false, false}.reshape({2, 2});
  CHECK(scaled_dot_product_attention(x, x, x, sees) == matrix(2, {1, 5, 5, 0, 0, 0}));
  CHECK(select(scaled_dot_product_attention(x, x, x, {}, {.is_causal = true}), 0, 0) == select(x, 0, 0));
}

TEST_CASE("large dense ops do not depend on the threads") {
  const Tensor<float> x = random_tensor({7, 130, 300}, 1);
  const auto compute = [&](const Cpu& cpu) {
    const Tensor<float> y = to(x, cpu);
    return std::vector{
        gelu(y - sum(y, 1, {.keepdim = true})), permute(y, {2, 0, 1}), mean(y, {0, 2}), softmax(y, 1), layer_norm(y),
        matmul(y, transpose(y, 1, 2)),          topk(y, 3).values,     cumsum(y, 1)};
  };
  const auto alone = compute({});
  CHECK(compute(Cpu({.threads = 3})) == alone);
  const Floats elements = x.to_vector();
  std::vector<double> means(130);
  for (Index i = 0; i < x.numel(); ++i) means[i / 300 % 130] += elements[i] / 2100.0;
  CHECK(distance(alone[2].to_vector(), means) < 1e-7);
  CHECK(permute(alone[1], {1, 2, 0}) == x);
}

TEST_CASE("softmax and sums along a middle axis are those along the last, under every instruction set") {
  for (const InstructionSet set : supported_sets()) {
    const Cpu cpu({.instruction_set = set});
    for (const auto [length, width] : {std::array<Index, 2>{1, 2}, {5, 19}, {70, 64}, {130, 277}}) {
      INFO(text(set, ' ', length, 'x', width));
      const Tensor<float> scores = to(random_tensor({2, length, width}, 1, -30, 30), cpu);
      const Tensor<float> x = masked_fill(scores, scores < -20, -1e9F);
      const Tensor<float> turned = transpose(x, 1, 2);
      CHECK(allclose(softmax(x, 1), transpose(softmax(turned, 2), 1, 2), {1e-6, 1e-7}));
      CHECK(allclose(log_softmax(x, 1), transpose(log_softmax(turned, 2), 1, 2), {1e-6, 1e-6}));
      CHECK(sum(round(scores), 1) == sum(round(transpose(scores, 1, 2)), 2));
    }
  }
}

TEST_CASE("a norm's gradients are those of its formula, under every instruction set") {
  const auto gradients = [](const std::vector<Tensor<float>>& parameters, bool centers, bool is_written_out) {
    const auto loss = [&](const auto& p) {
      const auto x = centers ? p[0] - mean(p[0], 1, {.keepdim = true}) : p[0];
      const auto y = is_written_out ? x * rsqrt(mean(square(x), 1, {.keepdim = true}) + 0.25F) * p[1]
                     : centers      ? layer_norm(p[0], p[1], {}, {.eps = 0.25F})
                                    : rms_norm(p[0], p[1], {.eps = 0.25F});
      return sum(y * p[2]);
    };
    std::vector<Tensor<float>> dense;
    for (const auto& [path, gradient] : differentiate(trace_function(parameters, loss)).run<Tensor<float>>().gradients)
      dense.push_back(gradient.to_dense());
    REQUIRE(dense.size() == 3);
    return dense;
  };
  for (const InstructionSet set : supported_sets()) {
    for (const auto [rows, width] : {std::array<Index, 2>{0, 3}, {3, 1}, {19, 21}, {70, 64}, {9, 2100}}) {
      const std::vector parameters{random_tensor({rows, width}, 1, -1, 3), random_tensor({width}, 2),
                                   random_tensor({rows, width}, 3)};
      for (const bool centers : {true, false}) {
        INFO(text(set, ' ', rows, 'x', width, ' ', centers));
        const auto found = gradients(to(parameters, Cpu({.threads = 2, .instruction_set = set})), centers, false);
        const auto wanted = gradients(parameters, centers, true);
        for (std::size_t i = 0; i < wanted.size(); ++i) CHECK(allclose(found[i], wanted[i], {1e-5, 1e-5}));
      }
    }
  }
}
