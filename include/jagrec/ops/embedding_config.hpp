#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/counters.hpp"
#include "jagrec/ops/column_layout.hpp"
#include "jagrec/ops/table_config.hpp"

namespace jagrec::detail {

inline std::pair<float, float> initial_range(const EmbeddingBagConfig& table) {
  const auto bound = static_cast<float>(std::sqrt(1.0 / static_cast<double>(table.num_embeddings)));
  return {table.weight_init_min.value_or(-bound), table.weight_init_max.value_or(bound)};
}

inline TensorType weight_type(const EmbeddingBagConfig& table) {
  return storage_type(table.data_type, table.num_embeddings, table.embedding_dim);
}

/// The tables of a module, checked, with their defaults filled in and their outputs named. Copies are cheap. Their
/// tensors are a weight for each table, and then a count of bad ids for each table that does not throw for them.
class TableSet {
 public:
  using Attributes = std::vector<EmbeddingBagConfig>;

  TableSet() : TableSet(std::vector<EmbeddingBagConfig>()) {}

  /// Errors name `module`.
  [[gnu::cold]] explicit TableSet(std::vector<EmbeddingBagConfig> tables, std::string_view module = "tables") {
    auto parts = std::make_shared<Parts>();
    std::vector<std::string> names;
    for (EmbeddingBagConfig& table : tables) {
      if (table.feature_names.empty()) table.feature_names = {table.name};
      if (table.data_type != DataType::fp16 || table.torchrec_data_type == DataType::fp16)
        table.torchrec_data_type.reset();
      check(table, module);
      names.push_back(table.name);
      parts->tensor_types.push_back(weight_type(table));
      parts->bytes = std::min(parts->bytes + weight_type(table).bytes(), Index{1} << 62);
    }
    for (const EmbeddingBagConfig& table : tables) {
      parts->counters.push_back(std::ssize(parts->tensor_types));
      if (table.bad_ids != BadIds::throw_error) parts->tensor_types.push_back(counter_type());
    }
    parts->names = std::move(names);
    parts->names.expect_unique(module, "table names");
    parts->output_layout = name_outputs(tables);
    parts->tables = std::move(tables);
    parts_ = std::move(parts);
  }

  JAGREC_OUT_OF_LINE_HANDLE(TableSet)

  const Attributes& attributes() const { return parts_->tables; }
  const std::vector<EmbeddingBagConfig>& configs() const { return parts_->tables; }
  const EmbeddingBagConfig& operator[](Index table) const { return parts_->tables[table]; }
  Index size() const { return std::ssize(parts_->tables); }
  const Keys& names() const { return parts_->names; }

  /// A key for each feature of each table, in order. A feature of several tables is `feature@table` in all of them.
  /// So is one that a table repeats, and its repeats are `feature@table@2` and so on.
  const ColumnLayout& output_layout() const { return parts_->output_layout; }

  /// Of all the weights.
  Index bytes() const { return parts_->bytes; }
  Index tensor_count() const { return std::ssize(parts_->tensor_types); }

  /// Which tensor counts a lenient table's bad ids.
  Index counter_of(Index table) const { return parts_->counters[table]; }

  /// Throws, on behalf of `module`, unless tensor `i` may have this type.
  void expect_tensor(std::string_view module, Index i, const TensorType& type) const {
    const TensorType& wanted = parts_->tensor_types[i];
    if (type == wanted) return;
    if (i >= size()) fail(module, "expected a count of bad ids of ", wanted, ", got ", type);
    fail(module, "table \"", names()[i], "\": expected a weight of ", wanted, ", got ", type);
  }

 private:
  struct Parts {
    std::vector<EmbeddingBagConfig> tables;
    Keys names;
    ColumnLayout output_layout;
    std::vector<TensorType> tensor_types;
    std::vector<Index> counters;
    Index bytes = 0;
  };

  /// A name may be repeated in the key of each feature, which would let a small file ask for gigabytes.
  static constexpr std::size_t max_name_bytes = 256;

  static void check(const EmbeddingBagConfig& table, std::string_view module) {
    if (table.name.size() > max_name_bytes) {
      fail(module, "expected at most ", max_name_bytes, " bytes in a table's name, got ", table.name.size());
    }
    if (table.num_embeddings < 1 || table.embedding_dim < 1) {
      fail(module, "table \"", table.name, "\": expected at least 1 row and 1 column, got ", table.num_embeddings,
           " by ", table.embedding_dim);
    }
    if (!is_named(table.pooling) || !is_named(table.data_type) || !is_named(table.bad_ids)) {
      fail(module, "table \"", table.name, "\": expected one of the named poolings, data types and bad-id policies");
    }
    const float bound = greatest_encodable(table.data_type);
    if (const auto [low, high] = initial_range(table); !(low <= high) || low < -bound || high > bound) {
      fail(module, "table \"", table.name, "\": expected a finite initial range that ", table.data_type,
           " can hold, got ", low, " to ", high);
    }
    if (table.torchrec_data_type == DataType::fp32 || !is_named(table.torchrec_data_type.value_or(DataType::fp16))) {
      fail(module, "table \"", table.name, "\": expected a torchrec_data_type that TorchRec stores as fp16");
    }
  }

  [[gnu::cold]] static ColumnLayout name_outputs(const std::vector<EmbeddingBagConfig>& tables) {
    std::vector<std::string> keys;
    for (const EmbeddingBagConfig& table : tables) {
      for (const std::string& feature : table.feature_names) keys.push_back(feature);
    }
    const Keys features(keys);
    std::vector<Index> widths;
    for (const EmbeddingBagConfig& table : tables) {
      std::map<std::string_view, Index> uses;
      for (const std::string& feature : table.feature_names) {
        if (features.count(feature) > 1) {
          const Index use = ++uses[feature];
          keys[widths.size()] = text(feature, '@', table.name, use > 1 ? text('@', use) : "");
        }
        widths.push_back(table.embedding_dim);
      }
    }
    return ColumnLayout({std::move(keys), std::move(widths)});
  }

  std::shared_ptr<const Parts> parts_;
};

}  // namespace jagrec::detail
