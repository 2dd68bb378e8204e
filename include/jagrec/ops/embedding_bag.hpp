#pragma once

#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/backward.hpp"
#include "jagrec/ops/embedding_config.hpp"
#include "jagrec/ops/jagged.hpp"

namespace jagrec::detail {

/// A feature of a table, matched to a key of the batch.
struct LookupFeature : FeaturePlacement {
  Index table = 0;
};

/// What a pooled lookup and its gradient share. Their operands are the jagged five, then the tables.
class LookupPlan {
 public:
  struct Attributes {
    Keys keys;  // The batch's, in its order.
    TableSet tables;
    JAGREC_FIELDS(keys, tables)
  };

  explicit LookupPlan(Attributes attributes) : attributes_(std::move(attributes)) {
    const std::vector<Index>& columns = attributes_.tables.output_layout().offsets();
    for (Index table = 0; table < std::ssize(tables()); ++table) {
      for (const std::string& feature : tables()[table].feature_names) {
        features_.push_back({{.key = keys().index_of(feature, "EmbeddingBagCollection"),
                              .key_count = keys().size(),
                              .column = columns[features_.size()],
                              .mean = tables()[table].pooling == Pooling::mean},
                             table});
      }
    }
  }

  const Attributes& attributes() const { return attributes_; }
  const Keys& keys() const { return attributes_.keys; }
  const std::vector<EmbeddingBagConfig>& tables() const { return attributes_.tables.configs(); }
  std::span<const LookupFeature> features() const { return features_; }
  Index output_width() const { return attributes_.tables.output_layout().total_width(); }

 protected:
  Index operand_count() const { return JaggedSlot::count + std::ssize(tables()); }

  /// Checks the bags and the tables, and returns the shape of the pooled output.
  Shape expect_lookup(const Signature& types) const {
    const JaggedSizes sizes = expect_jagged(types, keys().size());
    expect_ids(types);
    Index operand = JaggedSlot::count;
    for (const EmbeddingBagConfig& table : tables()) {
      const TensorType& weight = types[operand++];
      if (weight.dtype != DType::float32 || weight.shape.rank() != 2 || weight.shape[0] != table.num_embeddings ||
          weight.shape[1] != table.embedding_dim) {
        types.fail("expected table \"", table.name, "\" of float32[", table.num_embeddings, ", ", table.embedding_dim,
                   "], got ", weight);
      }
    }
    return {sizes.samples, output_width()};
  }

 private:
  Attributes attributes_;
  std::vector<LookupFeature> features_;
};

/// From a lookup's operands and its output's gradient, the gradient of each id's weight.
struct PooledLookupWeightGradient : LookupPlan {
  static constexpr std::string_view name = "embedding_bag_weight_gradient";
  using LookupPlan::LookupPlan;

  void infer(const Signature& types) const {
    types.expect_operands(operand_count() + 1);
    types.expect(operand_count(), "a gradient", DType::float32, expect_lookup(types));
    types.add_output({DType::float32, types[JaggedSlot::values].shape});
  }
};

/// A whole EmbeddingBagCollection. It is weighted if the weights are present.
struct PooledLookup : LookupPlan {
  static constexpr std::string_view name = "embedding_bag_collection";
  using LookupPlan::LookupPlan;

  void infer(const Signature& types) const {
    types.expect_operands(operand_count());
    types.add_output({DType::float32, expect_lookup(types)});
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    for (const LookupFeature& feature : features()) step.add_sparse(JaggedSlot::count + feature.table, feature);
    if (!step.wanted(JaggedSlot::weights)) return;
    std::vector<AnyTensor<Traced<B>>> operands(operand_count());
    for (Index i = 0; i < operand_count(); ++i) operands[i] = step.any_operand(i);
    step.add(JaggedSlot::weights,
             call_float(PooledLookupWeightGradient(attributes()), operands, step.output_gradient()));
  }
};

}  // namespace jagrec::detail
