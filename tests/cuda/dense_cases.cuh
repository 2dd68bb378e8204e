#pragma once

#include "tests/cuda/comparisons.cuh"

namespace test::dense {

using namespace jagrec;

TEST_CASE("arithmetic, and its gradients, broadcast as on the CPU") {
  const auto outputs = []<class B>(const std::vector<FloatsOn<B>>& operands) {
    const auto& a = operands[0];
    const auto& b = operands[1];
    const std::vector<FloatsOn<B>> results{
        a + b,   a - b,  a * b,      a / (abs(b) + 1), maximum(a, b),   minimum(a, b),   -a,
        relu(a), exp(b), sigmoid(a), tanh(b),          log(abs(a) + 1), sqrt(abs(b) + 1)};
    FloatsOn<B> loss = mse_loss(a, a * a) + binary_cross_entropy_with_logits(b, abs(b));
    for (const FloatsOn<B>& result : results) loss = loss + mean(result * result);
    std::vector all{loss};
    all.insert(all.end(), results.begin(), results.end());
    return all;
  };
  const std::vector<std::pair<Shape, Shape>> shapes{
      {{3, 4}, {3, 4}},          {{5, 3}, {3}}, {{5, 1}, {1, 4}}, {{}, {7}},
      {{2, 1, 3, 1}, {4, 1, 5}}, {{0, 3}, {3}}, {{1100, 2}, {2}}, {{3, 70}, {3, 1}}};
  for (const auto& [left, right] : shapes) {
    INFO(text(left, " and ", right));
    check_gradients_agree(trace_function(std::vector{random_tensor(left, 1), random_tensor(right, 2)}, outputs));
  }
}

TEST_CASE("NaN and extremes pass through the functions") {
  const Tensor<float, Cuda> x{nan, -infinity, infinity, -200};
  for (const auto& y : {relu(x), sigmoid(x), tanh(x), maximum(x, 0), minimum(0, x)})
    CHECK(std::isnan(y.to_vector()[0]));
  CHECK(sigmoid(x).rows(1, 3).to_vector() == Floats{0, 1, 0});
  CHECK(binary_cross_entropy_with_logits(x.rows(3, 1), Tensor<float, Cuda>{1}).item() == 200);
}

TEST_CASE("matrix products and interactions, and their gradients, are the CPU's") {
  const auto outputs = []<class B>(const std::vector<FloatsOn<B>>& p) {
    return with_loss<B>({linear(p[0], p[1], p[2]), linear(p[0], p[1]), dot(p[0], relu(p[0])),
                         pairwise_interaction(p[0], concat({p[0] * p[0], -p[0], relu(p[0])}))});
  };
  for (const auto [rows, in, out] : {std::array<Index, 3>{5, 3, 7}, {1, 1, 1}, {0, 4, 2}, {9, 40, 2}}) {
    INFO(text(rows, 'x', in, 'x', out));
    check_gradients_agree(trace_function(
        std::vector{random_tensor({rows, in}, 1, -0.5F, 0.5F), random_tensor({out, in}, 2), random_tensor({out}, 3)},
        outputs));
  }
}

TEST_CASE("an interaction takes any number of vectors, of any width") {
  const auto outputs = []<class B>(const std::vector<FloatsOn<B>>& p) {
    return with_loss<B>({pairwise_interaction(p[0], p[1])});
  };
  for (const auto [sparse, width] : {std::array<Index, 2>{1, 4}, {4, 7}, {7, 20}, {9, 33}, {26, 8}}) {
    INFO(text(sparse, 'x', width));
    check_gradients_agree(
        trace_function(std::vector{random_tensor({3, width}, 1), random_tensor({3, sparse * width}, 2)}, outputs));
  }
}

TEST_CASE("an interaction takes samples that share a block, and samples that are too large for one") {
  const auto outputs = []<class B>(const std::vector<FloatsOn<B>>& p) {
    return with_loss<B>({pairwise_interaction(p[0], p[1])});
  };
  for (const auto [samples, sparse, width] : {std::array<Index, 3>{35, 2, 4},
                                              {9, 26, 36},
                                              {7, 31, 5},
                                              {2, 32, 8},
                                              {1, 70, 6},
                                              {2, 17, 132},
                                              {1, 5, 261},
                                              {2, 0, 4}}) {
    INFO(text(samples, 'x', sparse, 'x', width));
    check_gradients_agree(trace_function(std::vector{random_tensor({samples, width}, 1, -0.5F, 0.5F),
                                                     random_tensor({samples, sparse * width}, 2, -0.5F, 0.5F)},
                                         outputs));
  }
}

TEST_CASE("casts round as on the CPU") {
  const auto casts = [](const auto& x, const auto& ids) {
    return std::tuple(cast<Float16>(x), cast<BFloat16>(cast<double>(x)), cast<float>(cast<Float16>(x)),
                      cast<Index>(ids));
  };
  check_agrees(0, casts, Tensor<float>{1e-7F, 0.1F, -65519, infinity, 2049}, Tensor<std::int32_t>{-1, 7});
}

TEST_CASE("regrouping, and its gradient, take aligned, odd, repeated and unused keys") {
  const KTRegroupAsDict<> towers{{"x", {"c", "a", "e", "a"}}, {"y", {"d", "a", "b", "e"}}, {"empty", {}}};
  for (const Ints& widths : {Ints{8, 4, 16, 132, 4, 8}, Ints{8, 3, 5, 4, 0, 1}}) {
    for (const Index samples : {0, 1, 7, 12}) {
      for (const int key_dim : {0, 1}) {
        INFO(text(widths[1], ' ', samples, ' ', key_dim));
        std::vector<Tensor<float>> parts;
        for (const Index width : widths) {
          parts.push_back(random_tensor(key_dim == 1 ? Shape{samples, width} : Shape{width, samples},
                                        static_cast<unsigned>(parts.size())));
        }
        const std::vector inputs{
            KeyedTensor<float>::from_tensor_list({"a", "b", "c"}, {parts[0], parts[1], parts[2]}, key_dim),
            KeyedTensor<float>::from_tensor_list({"d", "e", "f"}, {parts[3], parts[4], parts[5]}, key_dim)};
        check_agrees(
            0, [](const auto& module, const auto& keyed) { return module.template as<Float16>(keyed); }, towers,
            inputs);
        const auto outputs = [](const auto& p) { return with_loss(p.first(p.second).values()); };
        check_gradients_agree(trace_function(std::pair(towers, inputs), outputs));
      }
    }
  }
}

}  // namespace test::dense
