#pragma once

// A model with every kind of lookup, and data for it that can be dealt out to ranks. The checkpoint in
// tests/compatibility/release1/files is of this model and these batches, so a change to them needs a copy for that
// test.

#include <jagrec/jagrec.hpp>

#include "tests/support/batches.hpp"

namespace test {

template <class B>
struct ZooBatch {
  IdsOn<B> ids;
  FloatsOn<B> targets;
  JAGREC_FIELDS(ids, targets)
};

template <class B>
struct Zoo {
  jagrec::TruncateBags<B> truncate;
  jagrec::EmbeddingBagCollection<B> bags;
  jagrec::FeatureProcessedEmbeddingBagCollection<B> positional;
  jagrec::PooledEmbeddingArch<B> arch;
  jagrec::EmbeddingCollection<B> sequences;
  jagrec::Linear<B> head;
  JAGREC_FIELDS(truncate, bags, positional, arch, sequences, head)

  /// The loss has a mean over samples, a mean over ids, a sum over ids and a term without the batch.
  auto operator()(const ZooBatch<B>& batch) const {
    const IdsOn<B> ids = truncate(batch.ids);
    const auto pooled = bags(ids);
    const auto groups = arch(ids, ids);
    const auto rows = sequences(ids);
    const FloatsOn<B> all = jagrec::concat({pooled.values(), positional(ids).values(), groups["x"]});
    const FloatsOn<B> loss = mse_loss(head(all), batch.targets) + mean(rows["a"].values() * rows["a"].values()) +
                             sum(tanh(rows["c"].values())) * 0.01F + sum(head.weight() * head.weight()) * 0.01F;
    return std::tuple(loss, pooled, all, groups["unused"], rows);
  }
};

/// Its tables are deferred. Ids go up to 11, which is one too many for the lenient ones.
inline Zoo<jagrec::Cpu> deferred_zoo() {
  using Bags = jagrec::EmbeddingBagCollection<>;
  using enum jagrec::Pooling;
  using enum jagrec::BadIds;
  using enum jagrec::DataType;
  Bags bags = Bags::deferred({{"shared", 12, 5, {"b", "a"}, mean},
                              {"skips", 11, 3, {"c"}, mean, fp32, skip},
                              {"tiny", 2, 1, {"a"}, sum, fp32, row_zero},
                              {"coded", 12, 4, {"d"}, sum, int8}});
  auto sequences =
      jagrec::EmbeddingCollection<>::deferred({{"shared", 12, 5, {"a"}}, {"holes", 11, 2, {"c", "d"}, fp32, skip}});
  sequences.set_weight("shared", bags.weight("shared"));
  return {{{"a", 3}},
          bags,
          {Bags::deferred({{"placed", 12, 2, {"a", "d"}, mean}}, {.is_weighted = true}), {{"a", 4}}},
          jagrec::PooledEmbeddingArch<>::deferred(
              {{{"plain", 13, 2, {"b"}}}, {{"scored", 12, 3, {"c"}}}, {{"x", {"c", "b", "c"}}, {"unused", {"b"}}}}),
          sequences,
          {30, 1}};
}

/// Rank r's share of a step's samples. They are uneven, and some are empty.
inline ZooBatch<jagrec::Cpu> zoo_batch(int step, int rank, bool deduplicated = false) {
  const auto seed = static_cast<unsigned>(100 * step + rank);
  const jagrec::Index samples = (step + 2 * rank + 3) % 5;
  const Ids ids = random_batch({"a", "b", "c", "d"}, {.samples = samples, .rows = 12, .weighted = true, .seed = seed});
  return {deduplicated ? Ids::join({ids, ids}).slice(0, samples).deduplicate() : ids,
          random_tensor({samples, 1}, seed)};
}

inline ZooBatch<jagrec::Cpu> joined(const std::vector<ZooBatch<jagrec::Cpu>>& batches) {
  std::vector<Ids> ids;
  Floats targets;
  for (const auto& batch : batches) {
    ids.push_back(batch.ids);
    std::ranges::copy(batch.targets.to_vector(), std::back_inserter(targets));
  }
  const auto samples = std::ssize(targets);
  return {Ids::join(ids), jagrec::Tensor<float>(std::move(targets)).reshape({samples, 1})};
}

/// Gives its batches, and after saying that they have ended, starts again.
template <class Batch>
struct ListSource {
  std::vector<Batch> batches{};
  std::size_t position = 0;

  std::optional<Batch> next() {
    if (position < batches.size()) return batches[position++];
    position = 0;
    return std::nullopt;
  }
};

}  // namespace test
