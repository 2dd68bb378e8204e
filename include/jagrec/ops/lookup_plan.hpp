#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/tuner.hpp"
#include "jagrec/ops/embedding_config.hpp"
#include "jagrec/ops/feature_order.hpp"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/regroup.hpp"

namespace jagrec::detail {

/// One keyed batch that a lookup reads: its keys, in its order, and how many of the tables look up in it.
struct LookupInput {
  Keys keys{};
  Index table_count = 0;
  JAGREC_FIELDS(keys, table_count)
};

/// What every lookup and its gradients share. Their operands are the jagged five of each input, then the tables'
/// tensors. An input is weighted if its weights are present.
class LookupPlan {
 public:
  struct Attributes {
    TableSet tables{};
    /// The first takes the first tables, and so on.
    std::vector<LookupInput> inputs{};
    /// A pooled lookup has an output for each group, or without groups one with every feature.
    std::optional<std::vector<KeyGroup>> groups{};
    JAGREC_FIELDS(tables, inputs, groups)
  };

  const Attributes& attributes() const { return attributes_; }
  const TableSet& tables() const { return attributes_.tables; }
  const std::vector<LookupInput>& inputs() const { return attributes_.inputs; }
  std::span<const LookupFeature> features() const { return features_; }
  const std::vector<Index>& output_widths() const { return output_widths_; }
  bool is_pooled() const { return is_pooled_; }

  const FeatureOrder& order() const { return order_; }
  bool counts_bad_ids() const { return tables().tensor_count() > tables().size(); }

  /// For calls that read and write about so many rows. Copies of the plan share it.
  Tuner& tuner_for(Index rows) const { return (*tuners_)[rows < 256 ? 0 : rows < 8192 ? 1 : 2]; }

  /// The module that errors name.
  std::string_view module() const { return module_; }

  /// The operand that is the tables' tensor `i`.
  Index table_operand(Index i) const { return std::ssize(inputs()) * JaggedSlot::count + i; }
  Index operand_count() const { return table_operand(tables().tensor_count()); }

  /// Checks the batches and the tables, and returns the number of samples.
  Index expect_lookup(const Signature& types) const {
    Index samples = dynamic;
    for (Index i = 0; i < std::ssize(inputs()); ++i) {
      const Index own =
          expect_jagged(types, inputs()[i].keys.size(), i * JaggedSlot::count, OffsetWidth::either).samples;
      expect_ids(types, i * JaggedSlot::count);
      expect_scalar_weights(types, i * JaggedSlot::count);
      if (inputs()[i].table_count > 0 || tables().size() == 0) samples = common_size(types, "samples", samples, own);
    }
    const Index unbound = std::min(operand_count(), BoundOperands::of(types).first) - table_operand(0);
    for (Index i = 0; i < unbound; ++i) tables().expect_tensor(module_, i, types[table_operand(i)]);
    return samples;
  }

 protected:
  /// Unless `is_pooled`, each feature has an output of its own.
  [[gnu::cold]] LookupPlan(std::string_view module, bool is_pooled, Attributes attributes)
      : module_(module), is_pooled_(is_pooled), attributes_(std::move(attributes)) {
    place_all();
    order_ = {features_, output_widths_};
  }

 private:
  using Placed = std::set<std::pair<Index, Index>>;  // Tables and keys.

  [[gnu::cold]] void place_all() {
    const std::vector<LookupFeature> sources = list_sources();
    Placed placed;
    const Keys& names = tables().output_layout().keys();
    if (is_pooled_ && attributes_.groups) {
      for (const KeyGroup& group : *attributes_.groups) {
        output_widths_.push_back(0);
        for (const std::string& name : group.keys) place(sources[names.index_of(name, module_)], placed);
      }
      return;
    }
    if (is_pooled_) output_widths_.push_back(0);
    for (Index source = 0; source < names.size(); ++source) {
      if (!is_pooled_) output_widths_.push_back(0);
      place(sources[source], placed);
    }
  }

  /// Each table's features, in order, with `key` still their place among that table's feature names.
  std::vector<LookupFeature> list_sources() const {
    std::vector<LookupFeature> sources;
    Index table = 0;
    for (Index input = 0; input < std::ssize(inputs()); ++input) {
      const Index count = inputs()[input].table_count;
      if (count < 0 || count > tables().size() - table) fail(module_, "expected a count of tables, got ", count);
      for (const Index end = table + count; table < end; ++table) {
        for (Index i = 0; i < std::ssize(tables()[table].feature_names); ++i)
          sources.push_back({{.key = i}, input, table});
      }
    }
    if (inputs().empty() || table < tables().size())
      fail(module_, "expected a batch for each table, got none for some");
    return sources;
  }

  /// Extends the last output.
  void place(LookupFeature feature, Placed& placed) {
    const EmbeddingBagConfig& table = tables()[feature.table];
    const Keys& keys = inputs()[feature.input].keys;
    feature.key = keys.index_of(table.feature_names[feature.key], module_);
    feature.is_repeat = !placed.emplace(feature.table, feature.key).second;
    feature.key_count = keys.size();
    feature.output = std::ssize(output_widths_) - 1;
    feature.column = output_widths_.back();
    feature.reduction = !is_pooled_                      ? Reduction::none
                        : table.pooling == Pooling::mean ? Reduction::mean
                                                         : Reduction::sum;
    feature.bad_ids = table.bad_ids;
    feature.format = table.data_type;
    feature.rows = table.num_embeddings;
    feature.width = table.embedding_dim;
    feature.row_bytes = row_bytes(feature.format, feature.width);
    features_.push_back(feature);
    output_widths_.back() = checked_add(feature.column, table.embedding_dim);
  }

  std::string_view module_;
  bool is_pooled_;
  Attributes attributes_;
  std::vector<LookupFeature> features_;
  std::vector<Index> output_widths_;
  FeatureOrder order_;
  std::shared_ptr<std::array<Tuner, 3>> tuners_ = std::make_shared<std::array<Tuner, 3>>();
};

}  // namespace jagrec::detail
