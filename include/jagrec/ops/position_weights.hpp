#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/lookup.hpp"

namespace jagrec::detail {

/// Which keys of a batch have a vector with a weight for each position in a bag.
struct PositionPlan {
  Keys keys{};      // The batch's, in its order.
  Keys features{};  // One for each vector. Those that the batch lacks are ignored.
  JAGREC_FIELDS(keys, features)

  /// Checks that the vectors start at operand `first`.
  void expect_vectors(const Signature& types, Index first) const {
    for (Index i = 0; i < features.size(); ++i) types.expect(first + i, "position weights", DType::float32, {dynamic});
  }
};

/// From the operands of PositionWeights and its output's gradient, the gradient of each vector.
struct PositionWeightsGradient {
  static constexpr std::string_view name = "position_weights_gradient";
  PositionPlan plan{};
  JAGREC_FIELDS(plan)

  void infer(const Signature& types) const {
    const Index gradient = JaggedSlot::count + plan.features.size();
    types.expect_operands(gradient + 1);
    types.expect(gradient, "a gradient", DType::float32, {expect_jagged(types, plan.keys.size()).values});
    plan.expect_vectors(types, JaggedSlot::count);
    for (Index i = JaggedSlot::count; i < gradient; ++i) types.add_output(types[i]);
  }
};

/// From the jagged five and the vectors, a weight for each value: its position's, or 1 if its key has no vector.
struct PositionWeights {
  static constexpr std::string_view name = "position_weights";
  static constexpr std::string_view summary =
      "From a keyed batch and a vector for each feature of `plan`, a weight for each value.";
  PositionPlan plan{};
  JAGREC_FIELDS(plan)

  void infer(const Signature& types) const {
    types.expect_operands(JaggedSlot::count + plan.features.size());
    plan.expect_vectors(types, JaggedSlot::count);
    types.add_output({DType::float32, {expect_jagged(types, plan.keys.size()).values}});
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    const auto gradients = call(PositionWeightsGradient{plan}, step.operands(), step.output_gradient());
    for (Index i = 0; i < plan.features.size(); ++i) step.add(JaggedSlot::count + i, gradients[i]);
  }
};

/// PositionWeights and then a lookup with those weights. The operands are the lookup's, and then the vectors.
class PositionWeightedLookup {
 public:
  static constexpr std::string_view name = "feature_processed_embedding_bag_collection";
  static constexpr std::string_view summary = "`position_weights`, and then a pooled lookup. The vectors come last.";

  struct Attributes {
    LookupPlan::Attributes lookup{};
    Keys features{};
    JAGREC_FIELDS(lookup, features)
  };

  explicit PositionWeightedLookup(Attributes attributes)
      : lookup_("FeatureProcessedEmbeddingBagCollection", std::move(attributes.lookup)) {
    if (lookup_.inputs().size() != 1) fail(name, "expected one batch, got ", lookup_.inputs().size());
    positions_ = {lookup_.inputs().front().keys, std::move(attributes.features)};
  }

  Attributes attributes() const { return {lookup_.attributes(), positions_.features}; }
  const PooledLookup& lookup() const { return lookup_; }
  const PositionPlan& positions() const { return positions_; }

  /// The part of a call that is the lookup's, with `weights` for the values.
  KernelCall lookup_call(const KernelCall& call, float* weights) const {
    const std::span<TensorRef> operands = call.scratch.take<TensorRef>(lookup_.operand_count());
    std::copy_n(call.operands.begin(), operands.size(), operands.begin());
    operands[JaggedSlot::weights] = {{DType::float32, operands[JaggedSlot::values].shape}, weights};
    return {operands, call.outputs, call.scratch, call.output_memory, call.communicator, nullptr, call.overlays};
  }

  void infer(const Signature& types) const {
    types.expect_operands(lookup_.operand_count() + positions_.features.size());
    positions_.expect_vectors(types, lookup_.operand_count());
    lookup_.add_outputs(types);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    std::vector<AnyTensor<Traced<B>>> looked_up = step.operands();
    std::vector<AnyTensor<Traced<B>>> weighed = looked_up;
    looked_up.resize(lookup_.operand_count());
    weighed.erase(weighed.begin() + JaggedSlot::count, weighed.begin() + lookup_.operand_count());

    looked_up[JaggedSlot::weights] = call(PositionWeights{positions_}, weighed).front();
    add_table_gradients<B>(lookup_, looked_up, step);
    const auto of_weights = call(LookupWeightGradient(lookup_.attributes()), looked_up, step.output_gradients());
    const auto of_vectors = call(PositionWeightsGradient{positions_}, weighed, of_weights);
    for (Index i = 0; i < positions_.features.size(); ++i) step.add(lookup_.operand_count() + i, of_vectors[i]);
  }

 private:
  PooledLookup lookup_;
  PositionPlan positions_;
};

JAGREC_INLINE void kernel(const PositionWeights& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const PositionWeightsGradient& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const PositionWeightedLookup& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
