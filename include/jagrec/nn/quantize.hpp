#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/core/function_ref.hpp"
#include "jagrec/nn/embedding_bag_collection.hpp"

namespace jagrec {
namespace detail {

/// Decodes a row of `table`. Throws for a number that `format` cannot hold.
inline void decode_for(DataType format, const EmbeddingBagConfig& table, Index row, const std::byte* bytes,
                       float* numbers) {
  decode_row(table.data_type, bytes, table.embedding_dim, numbers);
  for (const float number : std::span(numbers, table.embedding_dim)) {
    if (format == DataType::fp32 || std::abs(number) <= greatest_encodable(format)) continue;
    fail("quantize", "table \"", table.name, "\", row ", row, ": expected numbers within ±", greatest_encodable(format),
         " for ", format, ", got ", number);
  }
}

/// The rows of `table`, which are `weight`, in another format.
inline AnyTensor<Cpu> convert_table(const EmbeddingBagConfig& table, const AnyTensor<Cpu>& weight, DataType format) {
  const Index width = table.embedding_dim;
  const TensorType type = storage_type(format, table.num_embeddings, width);
  if (weight.is_deferred() && table.data_type == DataType::fp32) {
    Initializer initializer = initializer_of(weight);
    initializer.format = format;
    return deferred_tensor<Cpu>(type, initializer, weight.is_frozen());
  }
  const AnyTensor<Cpu> packed = materialize_tensor(weight, weight.backend()).contiguous();
  const auto* const rows = ref_of(packed).data<const std::byte>();
  AnyTensor<Cpu> converted = make_rows(weight.backend(), type, format, width, [&](Index row, float* numbers) {
    decode_for(format, table, row, rows + row * row_bytes(table.data_type, width), numbers);
  });
  state_of(converted).parameter.frozen = weight.is_frozen();
  return converted;
}

/// For `map_leaves`: replaces each module that has tables, and keeps every other tensor.
template <Eager B>
class TableConverter {
 public:
  explicit TableConverter(FunctionRef<DataType(const EmbeddingBagConfig&)> format_of) : format_of_(format_of) {}

  AnyTensor<B> operator()(const Path& /*path*/, const AnyTensor<B>& leaf) const { return leaf; }

  template <class Module>
    requires std::derived_from<pytree::traits<Module>, TableModuleTraits<Module>>
  Module replace(const Module& module) const {
    auto config = pytree::traits<Module>::context(module);
    std::vector<AnyTensor<B>> tensors = pytree::traits<Module>::children(module);
    config.tables = convert_all(config.tables, tensors);
    return pytree::traits<Module>::assemble(config, std::move(tensors));
  }

 private:
  /// A GPU's table goes through the host, so that there is one codec.
  static AnyTensor<B> convert(const EmbeddingBagConfig& table, const AnyTensor<B>& weight, DataType format) {
    if constexpr (Queued<B>) {
      return transfer(convert_table(table, transfer(weight, Cpu{}), format), weight.backend());
    } else {
      return convert_table(table, weight, format);
    }
  }

  TableSet convert_all(const TableSet& tables, std::vector<AnyTensor<B>>& tensors) const {
    std::vector<EmbeddingBagConfig> configs = tables.configs();
    for (Index i = 0; i < tables.size(); ++i) {
      const DataType format = configs[i].data_type = format_of_(tables[i]);
      if (format == tables[i].data_type) continue;
      const auto [entry, is_new] = converted_.try_emplace(
          text(identity_of(tensors[i]), ' ', tables[i].data_type, ' ', tables[i].embedding_dim, ' ', format));
      if (is_new) entry->second = convert(tables[i], tensors[i], format);
      tensors[i] = entry->second;
    }
    for (Index i = tables.size(); i < tables.tensor_count(); ++i)
      tensors[i] = Tensor<Index, B>::zeros({}, tensors[i].backend());
    return TableSet(std::move(configs), "quantize");
  }

  FunctionRef<DataType(const EmbeddingBagConfig&)> format_of_;
  mutable std::map<std::string, AnyTensor<B>> converted_;  // So that a shared table stays shared.
};

/// For `map_leaves`: replaces each EmbeddingBagCollection, and keeps every other tensor.
template <Eager B>
struct TableGrouper {
  using Bags = EmbeddingBagCollection<B>;

  AnyTensor<B> operator()(const Path& /*path*/, const AnyTensor<B>& leaf) const { return leaf; }

  Bags replace(const std::same_as<Bags> auto& bags) const {
    BagCollectionConfig config = pytree::traits<Bags>::context(bags);
    const std::vector<AnyTensor<B>>& tensors = pytree::traits<Bags>::children(bags);
    const TableSet& tables = config.tables;
    std::vector<Index> order(tables.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_partition(order, [&](Index i) { return tables[i].pooling == tables[0].pooling; });

    std::vector<EmbeddingBagConfig> configs;
    std::vector<AnyTensor<B>> grouped;
    for (const Index i : order) {
      configs.push_back(tables[i]);
      grouped.push_back(tensors[i]);
    }
    for (const Index i : order) {
      if (tables[i].bad_ids != BadIds::throw_error) grouped.push_back(tensors[tables.counter_of(i)]);
    }
    config.tables = TableSet(std::move(configs));
    return pytree::traits<Bags>::assemble(config, std::move(grouped));
  }
};

}  // namespace detail

/// A model or a module with each embedding table stored as `format_of(config)`. It shares with `model` all that did not
/// change, so training or loading either changes the dense weights of both: `clone` it to part them. It counts bad ids
/// from 0. Throws for a number that the format cannot hold.
template <class Model, std::invocable<const EmbeddingBagConfig&> FormatOf>
Model quantize(const Model& model, const FormatOf& format_of) {
  using B = detail::BackendOf<Model>;
  static_assert(detail::is_tree<Model>,
                "quantize takes a module, or a pytree of them: quantize a model before tracing it");
  const auto choose = [&](const EmbeddingBagConfig& table) -> DataType { return format_of(table); };
  return detail::map_leaves<B>(model, detail::TableConverter<B>(choose), {});
}

/// As above, with one format for every table: `quantize(model, DataType::int8)`. DataType::fp32 dequantizes.
template <class Model>
Model quantize(const Model& model, DataType format) {
  return quantize(model, [format](const EmbeddingBagConfig& /*table*/) { return format; });
}

/// The model with the columns of each EmbeddingBagCollection in the order of TorchRec's quantized one: first the tables
/// that pool as its first does, and then the rest. It shares every weight with `model`. `quantize` keeps the order that
/// the model was trained with, and TorchRec does not, so this matters only to what reads the columns by position.
template <class Model>
Model group_tables_by_pooling(const Model& model) {
  using B = detail::BackendOf<Model>;
  return detail::map_leaves<B>(model, detail::TableGrouper<B>{}, {});
}

}  // namespace jagrec
