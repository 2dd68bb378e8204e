#pragma once

#include <cstdint>
#include <jagrec/sparse.hpp>
#include <random>
#include <vector>

#include "tests/support/checks.hpp"

namespace test {

using Ids = jagrec::KeyedJaggedTensor<std::int64_t>;
template <class B>
using IdsOn = jagrec::KeyedJaggedTensor<std::int64_t, B>;
template <class B>
using FloatsOn = jagrec::Tensor<float, B>;

/// Five rows, of which row i is (i + 1, 10(i + 1)).
inline jagrec::Tensor<float> table_t() { return matrix(5, {1, 10, 2, 20, 3, 30, 4, 40, 5, 50}); }

/// A collection whose one table is `table_t`.
inline jagrec::EmbeddingBagCollection<> collection_t(Strings features, jagrec::Pooling pooling = jagrec::Pooling::sum,
                                                     bool is_weighted = false) {
  auto bags = jagrec::EmbeddingBagCollection<>::deferred({{"t", 5, 2, std::move(features), pooling}}, {is_weighted});
  bags.set_weight("t", table_t());
  return bags;
}

/// The sum of what a collection pools, as a loss.
template <class B>
struct PooledSum {
  jagrec::EmbeddingBagCollection<B> bags;
  JAGREC_FIELDS(bags)

  FloatsOn<B> operator()(const IdsOn<B>& ids) const { return sum(bags(ids).values()); }
};

struct BatchOptions {
  std::int64_t samples = 3;
  std::int64_t rows = 5;
  std::int64_t longest = 4;
  bool weighted = false;
  bool deduplicated = false;
  unsigned seed = 0;
  std::int64_t shortest = 0;
};

template <class Id = std::int64_t>
jagrec::KeyedJaggedTensor<Id> random_batch(const jagrec::Keys& keys, const BatchOptions& options) {
  std::mt19937 random(options.seed);
  const auto below = [&](std::int64_t limit) { return static_cast<std::int64_t>(random() % limit); };
  std::vector<Id> values;
  Ints lengths;
  Ints bags_per_key;
  Ints inverse;
  for (std::int64_t key = 0; key < keys.size(); ++key) {
    bags_per_key.push_back(options.deduplicated ? 1 + below(options.samples + 1) : options.samples);
    for (std::int64_t sample = 0; sample < options.samples; ++sample) inverse.push_back(below(bags_per_key.back()));
    for (std::int64_t bag = 0; bag < bags_per_key.back(); ++bag) {
      lengths.push_back(options.shortest + below(options.longest - options.shortest + 1));
      for (std::int64_t i = 0; i < lengths.back(); ++i) values.push_back(static_cast<Id>(below(options.rows)));
    }
  }
  using Batch = jagrec::KeyedJaggedTensor<Id>;
  const Batch batch = options.deduplicated
                          ? Batch::from_variable_batch(keys, values, lengths, bags_per_key)
                                .with_inverse_indices(jagrec::Tensor(inverse).reshape({keys.size(), options.samples}))
                          : Batch::from_lengths(keys, values, lengths);
  return options.weighted ? batch.with_weights(random_tensor({std::ssize(values)}, options.seed)) : batch;
}

}  // namespace test
