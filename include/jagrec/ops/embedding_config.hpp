#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/column_layout.hpp"
#include "jagrec/pytree/fields.hpp"

namespace jagrec {

/// How the rows of a bag become one. The mean divides by the bag's length, weighted or not. An empty bag gives zeros.
enum class Pooling : std::uint8_t { sum, mean };

/// The name of each Pooling, in order.
constexpr auto enum_names(Pooling /*tag*/) { return std::to_array<std::string_view>({"sum", "mean"}); }

/// One table of an EmbeddingBagCollection.
struct EmbeddingBagConfig {
  std::string name{};
  Index num_embeddings = 0;
  Index embedding_dim = 0;
  /// The keys that look rows up in this table. None means the table's name.
  std::vector<std::string> feature_names{};
  Pooling pooling = Pooling::sum;
  /// Initial weights are uniform between these, by default ±√(1 / num_embeddings).
  std::optional<float> weight_init_min{};
  std::optional<float> weight_init_max{};
  JAGREC_FIELDS(name, num_embeddings, embedding_dim, feature_names, pooling, weight_init_min, weight_init_max)
};

namespace detail {

inline std::pair<float, float> initial_range(const EmbeddingBagConfig& table) {
  const auto bound = static_cast<float>(std::sqrt(1.0 / static_cast<double>(table.num_embeddings)));
  return {table.weight_init_min.value_or(-bound), table.weight_init_max.value_or(bound)};
}

/// The tables of a collection, checked, with their defaults filled in and their outputs named. Copies are cheap.
class TableSet {
 public:
  using Attributes = std::vector<EmbeddingBagConfig>;

  explicit TableSet(std::vector<EmbeddingBagConfig> tables) {
    std::vector<std::string> names;
    std::vector<std::string> features;
    for (EmbeddingBagConfig& table : tables) {
      if (table.feature_names.empty()) table.feature_names = {table.name};
      check(table);
      names.push_back(table.name);
      features.insert(features.end(), table.feature_names.begin(), table.feature_names.end());
    }
    tables_ = std::make_shared<const Attributes>(std::move(tables));
    names_ = std::move(names);
    names_.expect_unique(operation, "table names");
    name_outputs(std::move(features));
  }

  const Attributes& attributes() const { return *tables_; }
  const std::vector<EmbeddingBagConfig>& configs() const { return *tables_; }
  const Keys& names() const { return names_; }

  /// A key for each feature of each table, in order. A feature of several tables is `feature@table` in all of them.
  const ColumnLayout& output_layout() const { return output_layout_; }

 private:
  static constexpr std::string_view operation = "EmbeddingBagCollection";

  static void check(const EmbeddingBagConfig& table) {
    if (table.num_embeddings < 1 || table.embedding_dim < 1) {
      fail(operation, "table \"", table.name, "\": expected at least 1 row and 1 column, got ", table.num_embeddings,
           " by ", table.embedding_dim);
    }
    if (const auto [low, high] = initial_range(table); !(low <= high) || !std::isfinite(high - low)) {
      fail(operation, "table \"", table.name, "\": expected a finite initial range, got ", low, " to ", high);
    }
    Keys(table.feature_names).expect_unique(operation, text("features in table \"", table.name, '"'));
  }

  void name_outputs(const Keys& features) {
    std::vector<std::string> keys;
    std::vector<Index> widths;
    for (const EmbeddingBagConfig& table : *tables_) {
      for (const std::string& feature : table.feature_names) {
        keys.push_back(features.count(feature) > 1 ? text(feature, '@', table.name) : feature);
        widths.push_back(table.embedding_dim);
      }
    }
    output_layout_ = ColumnLayout({std::move(keys), std::move(widths)});
  }

  std::shared_ptr<const Attributes> tables_;
  Keys names_;
  ColumnLayout output_layout_;
};

}  // namespace detail
}  // namespace jagrec
