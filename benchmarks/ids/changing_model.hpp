#pragma once

#include <cstdint>
#include <jagrec/jagrec.hpp>
#include <optional>
#include <random>
#include <vector>

#include "benchmarks/raw_ids.hpp"

namespace benchmarks {

template <class B>
struct MappedDlrm {
  jagrec::MapIds<B> map;
  jagrec::DLRM<B> dlrm;
  JAGREC_FIELDS(map, dlrm)

  auto operator()(const jagrec::Tensor<float, B>& dense, const jagrec::KeyedJaggedTensor<std::int64_t, B>& ids) const {
    return dlrm(dense, map(ids));
  }
};

/// A DLRM with MLPerf's dense layers, or for narrow tables those of the `dlrm` example. It stands in for one that is
/// being trained.
class ChangingModel {
 public:
  static constexpr Index dense_features = 13;

  ChangingModel(const Workload& workload, bool has_raw_ids)
      : dlrm_(jagrec::EmbeddingBagCollection<>(raw_table_configs(workload)),
              layers_for(workload.features.front().width)) {
    if (has_raw_ids) map_ = full_map(workload);
    for (const Feature& feature : workload.features) ids_.push_back(known_ids(std::ssize(ids_), feature.rows));
  }

  /// Changes every dense weight, and each row with a chance of 1%. With raw ids, a tenth of those rows get new ids.
  void change() {
    for (const auto& [path, weight] : jagrec::state_dict(dlrm_)) {
      if (!path.starts_with("sparse_arch")) nudge(weight.as<float>().mutable_data(), weight.numel());
    }
    for (std::size_t table = 0; table < ids_.size(); ++table) change_table(table);
  }

  /// It shares the weights and the ids.
  jagrec::Exported<> trace(const jagrec::Tensor<float>& dense, const Ids& ids) const {
    return map_ ? jagrec::trace(MappedDlrm<jagrec::Cpu>{*map_, dlrm_}, dense, ids) : jagrec::trace(dlrm_, dense, ids);
  }

 private:
  static jagrec::DLRMConfig layers_for(Index width) {
    if (width == 128) return {dense_features, {512, 256, 128}, {1024, 1024, 512, 256, 1}};
    return {dense_features, {64, width}, {128, 64, 1}};
  }

  static void nudge(float* weights, Index count) {
    for (Index i = 0; i < count; ++i) weights[i] += 1e-4F;
  }

  void change_table(std::size_t table) {
    const jagrec::EmbeddingBagCollection<>& bags = dlrm_.embedding_bag_collection();
    const jagrec::EmbeddingBagConfig& config = bags.embedding_bag_configs()[table];
    float* const weights = bags.weight(config.name).as<float>().mutable_data();
    for (Index row = 0; row < std::ssize(ids_[table]); ++row) {
      if (random_() % 100 != 0) continue;
      nudge(weights + row * config.embedding_dim, config.embedding_dim);
      if (random_() % 10 == 0) ids_[table][row] = static_cast<std::int64_t>(random_());
    }
    if (map_) map_->assign(config.name, ids_[table]);
  }

  jagrec::DLRM<> dlrm_;
  std::optional<jagrec::MapIds<>> map_;
  std::vector<std::vector<std::int64_t>> ids_;  // For each table, each row's id.
  std::mt19937_64 random_{2};
};

}  // namespace benchmarks
