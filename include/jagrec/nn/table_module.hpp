#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/plan_cache.hpp"
#include "jagrec/formats/torchrec_rows.hpp"
#include "jagrec/graph/leaf.hpp"
#include "jagrec/nn/initialize.hpp"
#include "jagrec/ops/lookup.hpp"
#include "jagrec/sparse/keyed_jagged_tensor.hpp"

namespace jagrec {
namespace detail {

/// Throws for quantized bytes on the host that can only be in TorchRec's layout, which at some widths has our size.
template <Backend B>
void expect_our_layout(std::string_view module, const EmbeddingBagConfig& table, const AnyTensor<B>& weight) {
  if constexpr (std::same_as<B, Cpu>) {
    if (!is_quantized(table.data_type) || weight.is_deferred() || table_info_of(weight) != nullptr) return;
    const RowEvidence evidence(weight, table.embedding_dim);
    if (evidence.allows_ours(table.data_type) || !evidence.torchrec_format(table.data_type)) return;
    fail(module, "table \"", table.name,
         "\": expected each row's scale and bias after its codes, got TorchRec's layout; load_state_dict converts it");
  }
}

template <class Module>
struct TableModuleTraits;

/// The base of the modules that hold embedding tables. `Config` is the module's pytree context. It has the `tables`,
/// and static members that give the `module`'s name and the `prefix` of its tensors' paths.
template <class Config, Backend B>
class TableModule {
 public:
  /// A table's rows: a matrix of float, Float16 or BFloat16, or of bytes if the table is quantized.
  const AnyTensor<B>& weight(std::string_view table) const { return tensors_[position_of(table)]; }

  /// Makes `weight` itself this table's, so one tensor may serve several tables. Earlier copies, traces and pipelines
  /// keep the old one, which `load_state_dict` would write. Throws if its type is not the table's.
  void set_weight(std::string_view table, const AnyTensor<B>& weight) {
    const Index position = position_of(table);
    config_.tables.expect_tensor(Config::module, position, weight.type());
    const AnyTensor<B> packed = weight.contiguous();
    expect_our_layout(Config::module, config_.tables[position], packed);
    tensors_[position] = packed;
    mark_table(position);
  }

  /// How many ids out of range a table has skipped or replaced, in this module, its copies and its traces.
  Index bad_id_count(std::string_view table) const {
    const Index position = position_of(table);
    if (config_.tables[position].bad_ids == BadIds::throw_error) return 0;
    return read_counter(tensors_[config_.tables.counter_of(position)]);
  }

 protected:
  TableModule(Config config, std::vector<AnyTensor<B>> tensors)
      : config_(std::move(config)), tensors_(std::move(tensors)) {
    const TableSet& tables = config_.tables;
    if (std::ssize(tensors_) != tables.tensor_count()) {
      fail(Config::module, "expected ", tables.tensor_count(), " tensors for ", tables.size(), " tables, got ",
           tensors_.size());
    }
    for (Index i = 0; i < tables.tensor_count(); ++i) {
      tables.expect_tensor(Config::module, i, tensors_[i].type());
      if (i < tables.size()) mark_table(i);
      if (i >= tables.size() && state_of(tensors_[i]).read_only) {
        fail(Config::module, "expected a count of bad ids that can be written, got a borrowed one");
      }
    }
  }

  /// With deferred tables. A row's initial values follow from the seed, its table's name and its number alone.
  TableModule(Config config, std::uint64_t seed, const B& backend) : config_(std::move(config)) {
    for (const EmbeddingBagConfig& table : config_.tables.configs()) {
      const auto [low, high] = initial_range(table);
      tensors_.push_back(deferred_tensor<B>(
          weight_type(table), {RandomStream(seed).fork(table.name), low, high, table.embedding_dim, table.data_type}));
      mark_table(std::ssize(tensors_) - 1);
    }
    while (std::ssize(tensors_) < config_.tables.tensor_count())
      tensors_.push_back(Tensor<Index, B>::zeros({}, backend));
  }

  void allocate_tables(const B& backend) {
    for (AnyTensor<B>& tensor : tensors_) tensor = materialize_tensor(tensor, backend);
    for (Index i = 0; i < config_.tables.size(); ++i) mark_table(i);
  }

  const Config& config() const { return config_; }
  const std::vector<AnyTensor<B>>& tensors() const { return tensors_; }

 private:
  template <class Module>
  friend struct TableModuleTraits;

  Index position_of(std::string_view table) const { return config_.tables.names().index_of(table, Config::module); }

  void mark_table(Index i) { mark_as_table(tensors_[i], config_.tables[i].data_type, config_.tables[i].embedding_dim); }

  Config config_;
  std::vector<AnyTensor<B>> tensors_;
};

/// The pytree traits of a class that derives from TableModule and inherits its constructors.
template <class Module>
struct TableModuleTraits {
  using Config = decltype(Module::config_);
  using Tensors = decltype(Module::tensors_);

  static constexpr std::string_view name = Config::module;
  static const Config& context(const Module& module) { return module.config_; }
  static const Tensors& children(const Module& module) { return module.tensors_; }
  static Module assemble(const Config& config, Tensors tensors) { return Module(config, std::move(tensors)); }

  static Module deferred(const Config& config, const auto& backend) { return Module(config, /*seed=*/0, backend); }

  static Keys child_names(const Config& config) {
    std::vector<std::string> names;
    for (const std::string& table : config.tables.names()) names.push_back(text(Config::prefix, table, ".weight"));
    for (const EmbeddingBagConfig& table : config.tables.configs()) {
      if (table.bad_ids != BadIds::throw_error) names.push_back(text(Config::prefix, table.name, counter_suffix));
    }
    return {std::move(names)};
  }
};

/// The leaf traits of such a class, if TorchRec has no schema for it: the metadata is its `Config`.
template <class Module>
struct TableLeafTraits {
  using Tree = TableModuleTraits<Module>;

  static Attribute describe(const Module& module) {
    return make_metadata(Module::leaf_name, to_attribute(Tree::context(module)));
  }

  template <Eager B>
  static Module rebuild(const Attribute& metadata, const B& backend) {
    return Tree::deferred(from_attribute<typename Tree::Config>(metadata_fields(Module::leaf_name, metadata)), backend);
  }
};

/// A batch's jagged five, with its weights if `is_weighted` and otherwise without.
template <IdType Id, Backend B>
auto lookup_operands(const KeyedJaggedTensor<Id, B>& ids, bool is_weighted, std::string_view module) {
  static const AnyTensor<B> none;
  const JaggedParts<Id, B>& bags = JaggedAccess::parts(ids);
  const AnyTensor<B>& weights = is_weighted ? bags.required_weights(module) : none;
  return std::tie(bags.values, weights, bags.offsets.stored(), bags.strides, bags.inverse);
}

}  // namespace detail

}  // namespace jagrec
