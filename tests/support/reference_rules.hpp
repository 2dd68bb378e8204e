#pragma once

#include <cmath>
#include <jagrec/ops/update.hpp>
#include <variant>
#include <vector>

namespace test {

/// The documented rules, in double, on whole gradients.
struct ReferenceState {
  std::vector<double> w, m, v;

  void update(const jagrec::UpdateRule& rule, jagrec::Index first, jagrec::Index width, const std::vector<float>& g,
              int step) {
    const auto* row_wise = std::get_if<jagrec::RowWiseAdagrad>(&rule);
    const double l2 =
        row_wise != nullptr && row_wise->weight_decay_mode == jagrec::WeightDecay::l2 ? row_wise->weight_decay : 0;
    for (jagrec::Index i = first; row_wise != nullptr && i < first + width; ++i)
      v[first] += std::pow(g[i] + l2 * w[i], 2) / static_cast<double>(width);
    for (jagrec::Index i = first; i < first + width; ++i) {
      const double gradient = g[i];
      if (const auto* sgd = std::get_if<jagrec::Sgd>(&rule)) w[i] -= sgd->learning_rate * gradient;
      if (const auto* adagrad = std::get_if<jagrec::Adagrad>(&rule)) {
        v[i] += gradient * gradient;
        w[i] -= adagrad->learning_rate * gradient / (std::sqrt(v[i]) + adagrad->epsilon);
      }
      if (row_wise != nullptr) {
        w[i] -= row_wise->learning_rate * ((gradient + l2 * w[i]) / (std::sqrt(v[first]) + row_wise->epsilon) +
                                           (row_wise->weight_decay - l2) * w[i]);
      }
      if (const auto* adam = std::get_if<jagrec::Adam>(&rule)) {
        m[i] = adam->beta1 * m[i] + (1 - adam->beta1) * gradient;
        v[i] = adam->beta2 * v[i] + (1 - adam->beta2) * gradient * gradient;
        const double deviation = std::sqrt(v[i] / (1 - std::pow(adam->beta2, step))) + adam->epsilon;
        w[i] -=
            adam->learning_rate * (m[i] / (1 - std::pow(adam->beta1, step)) / deviation + adam->weight_decay * w[i]);
      }
    }
  }
};

}  // namespace test
