#pragma once

#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/backward.hpp"
#include "jagrec/ops/lookup_plan.hpp"

namespace jagrec::detail {

/// One stored id's part in a lookup's gradient.
struct IdUse {
  Index position;  // Among the batch's values.
  Index row;       // Of the table, once the policy for bad ids has been applied.
  float scale;     // What pooling multiplied that row by, the id's own weight aside.
  const float* gradient;
  Index samples;  // How many rows of the output's gradient `gradient` is the sum of.
};

/// From a pooled lookup's operands and its outputs' gradients, the gradient of each input's weights, if it has any.
struct LookupWeightGradient : LookupPlan {
  static constexpr std::string_view name = "lookup_weight_gradient";
  explicit LookupWeightGradient(Attributes attributes) : LookupPlan(name, /*is_pooled=*/true, std::move(attributes)) {}

  void infer(const Signature& types) const {
    types.expect_operands(operand_count() + std::ssize(output_widths()));
    const Index samples = expect_lookup(types);
    for (Index operand = operand_count(); const Index width : output_widths()) {
      if (types[operand].present()) types.expect(operand, "a gradient", DType::float32, {samples, width});
      ++operand;
    }
    for (Index i = 0; i < std::ssize(inputs()); ++i)
      types.add_output(types[i * JaggedSlot::count + JaggedSlot::weights]);
  }
};

/// Adds to the gradients of a lookup's tables. `operands` are those that the lookup read.
template <class B>
void add_table_gradients(const LookupPlan& plan, std::span<const AnyTensor<Traced<B>>> operands, Backward<B>& step) {
  for (const LookupFeature& feature : plan.features()) {
    step.add_sparse(plan.table_operand(feature.table), feature,
                    operands.subspan(feature.input * JaggedSlot::count, JaggedSlot::count));
  }
}

/// The shape rule, gradient rule and kernel of the lookups that give a row for each sample.
struct PooledLookup : LookupPlan {
  PooledLookup(std::string_view module, Attributes attributes)
      : LookupPlan(module, /*is_pooled=*/true, std::move(attributes)) {}

  void infer(const Signature& types) const {
    types.expect_operands(operand_count());
    add_outputs(types);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    const auto operands = step.operands();
    add_table_gradients<B>(*this, operands, step);
    const auto gradients = call(LookupWeightGradient(attributes()), operands, step.output_gradients());
    for (Index i = 0; i < std::ssize(inputs()); ++i)
      step.add(i * JaggedSlot::count + JaggedSlot::weights, gradients[i]);
  }

  /// Whether to pool a tile of samples at a time, for a reader to take from the cache. That loses the order by table,
  /// which keeps hot rows in cache, so it is only for bags that are short. The operands have passed the shape rule.
  bool gains_from_tiles(std::span<const TensorRef> operands, std::span<const TensorRef> outputs) const {
    constexpr Index most_ids_per_bag = 2;
    constexpr Index least_output_bytes = 4 << 20;
    // A lookup that fails counts no bad id, which it could not promise once earlier tiles had counted theirs.
    if (counts_bad_ids()) return false;
    for (Index first = 0; first < table_operand(0); first += JaggedSlot::count) {
      const std::span<const TensorRef> batch = operands.subspan(first);
      if (batch[JaggedSlot::inverse].present()) return false;
      if (batch[JaggedSlot::values].shape[0] > most_ids_per_bag * batch[JaggedSlot::offsets].shape[0]) return false;
    }
    Index bytes = 0;
    for (const TensorRef& output : outputs) bytes += output.bytes();
    return bytes >= least_output_bytes;
  }

  /// Checks the first `operand_count()` operands, and adds the outputs.
  void add_outputs(const Signature& types) const {
    const Index samples = expect_lookup(types);
    Dim rows = samples;
    if (samples == dynamic) {
      rows = inputs().front().table_count > 0 ? symbolic_samples(types, inputs().front().keys.size()) : unknown_size();
    }
    for (const Index width : output_widths()) {
      types.add_output({DType::float32, {samples, width}});
      types.set_size(0, rows);
    }
  }
};

struct EmbeddingBagLookup : PooledLookup {
  static constexpr std::string_view name = "embedding_bag_collection";
  static constexpr std::string_view summary =
      "From a keyed batch for each of `inputs`, and then the weights of `tables`, their pooled rows: one matrix, or "
      "one for each of `groups`.";
  explicit EmbeddingBagLookup(Attributes attributes) : PooledLookup("EmbeddingBagCollection", std::move(attributes)) {}
};

struct GroupedLookup : PooledLookup {
  static constexpr std::string_view name = "pooled_embedding_arch";
  static constexpr std::string_view summary = "As `embedding_bag_collection`.";
  explicit GroupedLookup(Attributes attributes) : PooledLookup("PooledEmbeddingArch", std::move(attributes)) {}
};

/// The outputs are each feature's rows, and then each feature's offsets.
struct UnpooledLookup : LookupPlan {
  static constexpr std::string_view name = "embedding_collection";
  static constexpr std::string_view summary =
      "From a keyed batch and the weights of `tables`, each feature's rows, and then each feature's offsets.";
  explicit UnpooledLookup(Attributes attributes)
      : LookupPlan("EmbeddingCollection", /*is_pooled=*/false, std::move(attributes)) {}

  void infer(const Signature& types) const {
    types.expect_operands(operand_count());
    expect_lookup(types);
    for (Index i = 0; i < std::ssize(inputs()); ++i) {
      if (types[i * JaggedSlot::count + JaggedSlot::weights].present()) types.fail("expected no weights, got some");
    }
    for (const Index width : output_widths()) types.add_kernel_sized_output({DType::float32, {dynamic, width}});
    for (Index i = 0; i < std::ssize(features()); ++i) types.add_kernel_sized_output({DType::int64, {dynamic}});
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    add_table_gradients<B>(*this, step.operands(), step);
  }
};

JAGREC_INLINE void kernel(const LookupPlan& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const LookupWeightGradient& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
