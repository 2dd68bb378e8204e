#pragma once

#include <cstdint>
#include <jagrec/datasets/criteo.hpp>
#include <jagrec/jagrec.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "examples/dlrm_cli/commands.hpp"

namespace dlrm {

template <class B>
using Floats = jagrec::Tensor<float, B>;
template <class B>
using Ids = jagrec::KeyedJaggedTensor<std::int64_t, B>;

/// From a log's raw counts and ids to the probability of a click. What gives ids their rows, and the dense transform,
/// are part of it, so they are saved with the weights and serving cannot drift from training.
template <class B, class Net = jagrec::DLRM<B>>
struct ClickModel {
  /// It has one of these two.
  std::optional<jagrec::HashIds<B>> hash;
  std::optional<jagrec::MapIds<B>> map;
  Net dlrm;
  float dense_shift = default_dense_shift;
  JAGREC_FIELDS(hash, map, dlrm, dense_shift)

  Floats<B> logits(const Floats<B>& counts, const Ids<B>& ids) const {
    return dlrm(jagrec::log(jagrec::maximum(counts + dense_shift, 1)), map ? (*map)(ids) : hash.value()(ids));
  }

  Floats<B> operator()(const Floats<B>& counts, const Ids<B>& ids) const {
    return jagrec::sigmoid(logits(counts, ids));
  }
};

/// Takes each id modulo the rows of its table.
template <class B>
jagrec::HashIds<B> hash_into(const jagrec::EmbeddingBagCollection<B>& bags) {
  std::vector<jagrec::HashRule> rules;
  for (const jagrec::EmbeddingBagConfig& table : bags.embedding_bag_configs()) {
    rules.push_back({table.feature_names.front(), table.num_embeddings});
  }
  return jagrec::HashIds<B>(std::move(rules));
}

/// What training minimises. It shares the model's weights.
template <class B>
struct ClickLoss {
  ClickModel<B> model;
  JAGREC_FIELDS(model)

  Floats<B> operator()(const jagrec::CriteoBatch<B>& batch) const {
    return jagrec::binary_cross_entropy_with_logits(model.logits(batch.dense, batch.ids), batch.labels);
  }
};

struct ModelOptions {
  jagrec::Index rows = 100'003;
  jagrec::Index width = 16;
  std::uint64_t seed = 0;
  /// Without one, ids are hashed.
  std::optional<jagrec::IdPolicy> raw_ids{};
};

/// Its tables are deferred, so that each rank makes only its own shards.
template <class B>
ClickModel<B> make_click_model(const ModelOptions& options, const B& backend) {
  const bool skips_unknown = options.raw_ids && options.raw_ids->unknown_ids == jagrec::UnknownIds::zeros;
  std::vector<jagrec::EmbeddingBagConfig> tables;
  for (const std::string& key : jagrec::criteo_keys()) {
    tables.push_back({.name = "t_" + key,
                      .num_embeddings = options.rows,
                      .embedding_dim = options.width,
                      .feature_names = {key},
                      .bad_ids = skips_unknown ? jagrec::BadIds::skip : jagrec::BadIds::throw_error});
  }
  const auto bags = jagrec::EmbeddingBagCollection<B>::deferred(tables, {.seed = options.seed}, backend);
  std::optional<jagrec::MapIds<B>> map;
  if (options.raw_ids) map.emplace(tables, *options.raw_ids, backend);
  return {.hash = map ? std::nullopt : std::optional(hash_into(bags)),
          .map = map,
          .dlrm{bags,
                {.dense_in_features = jagrec::criteo_dense_features,
                 .dense_arch_layer_sizes = {64, options.width},
                 .over_arch_layer_sizes = {128, 64, 1},
                 .seed = options.seed},
                backend}};
}

}  // namespace dlrm
