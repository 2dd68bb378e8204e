#pragma once

#include <jagrec/jagrec.hpp>
#include <vector>

namespace examples {

/// Multi-gate mixture of experts, with a logit for each of two tasks. multi_task.py is the same model in PyTorch.
template <class B>
struct MultiTask {
  using Floats = jagrec::Tensor<float, B>;
  using Linear = jagrec::Linear<B>;
  using Expert = jagrec::Sequential<Linear, jagrec::GELU, Linear, jagrec::LayerNorm<B>>;
  using Tower = jagrec::Sequential<Linear, jagrec::ReLU, Linear>;

  jagrec::EmbeddingBagCollection<B> tables{{"user", 30, 8}, {"tags", 20, 8, {}, jagrec::Pooling::mean}};
  jagrec::BatchNorm<B> norm{5};
  std::vector<Expert> experts{expert(0), expert(1), expert(2)};
  std::vector<Linear> gates{{21, 3, {.seed = 0}}, {21, 3, {.seed = 1}}};
  std::vector<Tower> towers{tower(0), tower(1)};
  JAGREC_FIELDS(tables, norm, experts, gates, towers)

  static Expert expert(unsigned seed) { return {{21, 16, {.seed = seed}}, {}, {16, 12, {.seed = seed}}, 12}; }
  static Tower tower(unsigned seed) { return {{12, 8, {.seed = seed}}, {}, {8, 1, {.seed = seed}}}; }

  Floats operator()(const Floats& dense, const jagrec::KeyedJaggedTensor<jagrec::Index, B>& ids) const {
    using namespace jagrec;
    const Floats x = concat({norm(log1p(dense)), tables(ids).values()}, 1);
    std::vector<Floats> opinions, logits;
    for (const Expert& each : experts) opinions.push_back(each(x));
    const Floats stacked = stack(opinions, 1);
    for (const int task : {0, 1})
      logits.push_back(towers[task](sum(unsqueeze(softmax(gates[task](x), 1), 2) * stacked, 1)));
    return concat(logits, 1);
  }
};

}  // namespace examples
