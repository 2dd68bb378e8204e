#pragma once

#include <jagrec/jagrec.hpp>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "tests/support/batches.hpp"

namespace test {

/// Ids that use all 64 bits. `number` 0 gives 0.
inline std::int64_t raw_id(std::int64_t number) { return static_cast<std::int64_t>(number * 0x9E3779B97F4A7C15U); }

/// Ids that all have the same two buckets, in a new table for `rows`.
inline Ints colliding_ids(std::int64_t rows, std::size_t count) {
  const jagrec::detail::IdHash hash(0, jagrec::detail::id_table_type(rows).shape[0]);
  Ints ids;
  for (std::int64_t id = 0; ids.size() < count; ++id) {
    if (hash.first(id) == 1 && hash.second(id) == 2) ids.push_back(id);
  }
  return ids;
}

/// A model with a pooled and a sequence lookup of raw ids. Its first result is a loss.
template <class B>
struct RawModel {
  jagrec::MapIds<B> map;
  jagrec::EmbeddingBagCollection<B> bags;
  jagrec::EmbeddingCollection<B> sequences;
  jagrec::Linear<B> head;
  JAGREC_FIELDS(map, bags, sequences, head)

  std::tuple<FloatsOn<B>, FloatsOn<B>> operator()(const IdsOn<B>& ids) const {
    const IdsOn<B> rows = map(ids);
    const FloatsOn<B> scores = head(bags(rows).values());
    const FloatsOn<B> history = sequences(rows)["history"].values();
    return {sum(scores * scores) + sum(history * history), scores};
  }
};

using RawResult = std::tuple<jagrec::Tensor<float>, jagrec::Tensor<float>>;

/// "item" and "history" share a map, which two tables use. "plain" is not mapped. Its tables are deferred.
template <class B = jagrec::Cpu>
RawModel<B> raw_model(const jagrec::IdPolicy& policy = {}, const B& backend = {}) {
  using namespace jagrec;
  const BadIds bad_ids = policy.unknown_ids == UnknownIds::zeros ? BadIds::skip : BadIds::throw_error;
  return {MapIds<B>({{"user", 13, {}, policy}, {"items", 20, {"item", "history"}, policy}}, backend),
          EmbeddingBagCollection<B>::deferred({{"user", 13, 4, {}, Pooling::sum, DataType::fp32, bad_ids},
                                               {"item", 20, 16, {}, Pooling::mean, DataType::fp32, bad_ids},
                                               {"plain", 5, 3}},
                                              {}, backend),
          EmbeddingCollection<B>::deferred({{"history", 20, 6, {}, DataType::fp32, bad_ids}}, {}, backend),
          Linear<B>(23, 1, {}, backend)};
}

/// The vocabulary drifts with the step.
inline Ids raw_batch(unsigned step, std::int64_t samples = 6) {
  const Ids batch =
      random_batch({"item", "plain", "user", "history"}, {.samples = samples, .rows = 16, .longest = 2, .seed = step});
  Ints values = batch.values().to_vector();
  const Ints offsets = batch.offsets().to_vector();
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const bool is_plain = i >= offsets[samples] && i < offsets[2 * samples];
    values[i] = is_plain ? values[i] % 5 : raw_id(values[i] + 2 * std::int64_t{step});
  }
  return Ids::from_offsets(batch.keys(), values, offsets);
}

/// The batches of some steps, or one rank's samples of those.
struct RawSource {
  unsigned step;
  unsigned end;
  int rank = 0;
  int ranks = 1;

  std::optional<Ids> next() {
    if (step == end) return std::nullopt;
    return raw_batch(step++).slice(6 * rank / ranks, 6 * (rank + 1) / ranks - 6 * rank / ranks);
  }
};

}  // namespace test
