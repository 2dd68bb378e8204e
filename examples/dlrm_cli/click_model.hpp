#pragma once

#include <cstdint>
#include <jagrec/datasets/criteo.hpp>
#include <jagrec/jagrec.hpp>
#include <string>
#include <utility>
#include <vector>

namespace dlrm {

template <class B>
using Floats = jagrec::Tensor<float, B>;
template <class B>
using Ids = jagrec::KeyedJaggedTensor<std::int64_t, B>;

/// From a log's raw counts and ids to the probability of a click. Hashing and the dense transform are part of it, so
/// they are saved with the weights and serving cannot drift from training.
template <class B>
struct ClickModel {
  jagrec::HashIds<B> hash;
  jagrec::DLRM<B> dlrm;
  JAGREC_FIELDS(hash, dlrm)

  Floats<B> logits(const Floats<B>& counts, const Ids<B>& ids) const {
    // Criteo's counts start at -2 or so.
    return dlrm(jagrec::log(jagrec::maximum(counts + 3, 1)), hash(ids));
  }

  Floats<B> operator()(const Floats<B>& counts, const Ids<B>& ids) const {
    return jagrec::sigmoid(logits(counts, ids));
  }
};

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
};

/// Its tables are deferred, so that each rank makes only its own shards.
template <class B>
ClickModel<B> make_click_model(const ModelOptions& options, const B& backend) {
  const jagrec::Keys& keys = jagrec::criteo_keys();
  std::vector<jagrec::EmbeddingBagConfig> tables;
  std::vector<jagrec::HashRule> hashes;
  for (const std::string& key : keys) {
    tables.push_back(
        {.name = "t_" + key, .num_embeddings = options.rows, .embedding_dim = options.width, .feature_names = {key}});
    hashes.push_back({key, options.rows});
  }
  return {.hash = jagrec::HashIds<B>(std::move(hashes)),
          .dlrm{jagrec::EmbeddingBagCollection<B>::deferred(std::move(tables), {.seed = options.seed}, backend),
                {.dense_in_features = jagrec::criteo_dense_features,
                 .dense_arch_layer_sizes = {64, options.width},
                 .over_arch_layer_sizes = {128, 64, 1},
                 .seed = options.seed},
                backend}};
}

}  // namespace dlrm
