#pragma once

#include <jagrec/jagrec.hpp>

#include "tests/support/batches.hpp"
#include "tests/support/files.hpp"

namespace test {

/// Three kinds of collection behind one regroup.
template <class B>
struct Ranker {
  jagrec::EmbeddingBagCollection<B> plain;
  jagrec::EmbeddingBagCollection<B> weighted;
  jagrec::FeatureProcessedEmbeddingBagCollection<B> positional;
  jagrec::KTRegroupAsDict<B> regroup;
  JAGREC_FIELDS(plain, weighted, positional, regroup)

  auto operator()(const IdsOn<B>& ids, const IdsOn<B>& scored, const jagrec::KeyedTensor<float, B>& dense) const {
    return regroup(plain(ids), dense, weighted(scored), positional(ids));
  }
};

/// Two of its collections name a table `t`, and two tables count bad ids.
inline Ranker<jagrec::Cpu> ranker(std::vector<jagrec::KeyGroup> groups = {{"x", {"w", "b", "p"}}, {"y", {"c", "a"}}}) {
  using Bags = jagrec::EmbeddingBagCollection<>;
  using enum jagrec::BadIds;
  constexpr auto fp32 = jagrec::DataType::fp32;
  return {Bags{{"t", 5, 3, {"a", "b"}, jagrec::Pooling::mean, fp32, skip}, {"u", 5, 2, {"c"}}},
          Bags({{"t", 5, 4, {"w"}, jagrec::Pooling::sum, fp32, row_zero}}, {.is_weighted = true, .seed = 1}),
          {Bags({{"v", 5, 1, {"p"}}}, {.is_weighted = true}),
           jagrec::PositionWeightedModuleCollection<>(jagrec::Dict<jagrec::Tensor<float>>{{"p", {4, 3, 2, 1}}})},
          jagrec::KTRegroupAsDict<>(std::move(groups))};
}

struct RankerBatch {
  Ids ids;
  Ids scored;
  jagrec::KeyedTensor<float> dense;

  explicit RankerBatch(BatchOptions options = {})
      : ids(random_batch({"a", "b", "c", "p"}, options)),
        scored((options.weighted = true, random_batch({"w"}, options))),
        dense({"d"}, {2}, random_tensor({options.samples, 2}, options.seed)) {}

  auto through(const Ranker<jagrec::Cpu>& model) const { return model(ids, scored, dense); }
  auto through(const jagrec::Program<>& program) const {
    return program.run<jagrec::Dict<jagrec::Tensor<float>>>(ids, scored, dense);
  }
  jagrec::Exported<> trace(const Ranker<jagrec::Cpu>& model) const { return jagrec::trace(model, ids, scored, dense); }
};

inline jagrec::Exported<> through_a_file(const jagrec::Exported<>& model,
                                         const jagrec::OpTable<jagrec::Cpu>& ops = jagrec::builtin_ops()) {
  const auto path = fresh_folder() / "model.safetensors";
  jagrec::save(model, path);
  return jagrec::load(path, {.ops = ops});
}

inline Strings leaf_paths_of(const jagrec::Exported<>& model) {
  Strings paths;
  for (const jagrec::LeafCall& leaf : model.graph().leaves()) paths.push_back(leaf.path);
  return paths;
}

}  // namespace test
