#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/packed_linear.hpp"
#include "jagrec/ops/quantized_linear.hpp"
#include "jagrec/passes/serving/editor.hpp"

namespace jagrec::detail {

/// A table that a product also reads is packed only up to this size, since that copies it.
inline constexpr Index most_copied_table_bytes = Index{64} << 20;

/// A PackedLinear's terms, in memory of their own.
struct LayerTerms {
  AnyTensor<Cpu> tensor;
  std::span<float> scales;
  std::span<float> biases;
  std::span<float> floors;

  /// Those that change nothing.
  explicit LayerTerms(const PackedLayout& layout) : LayerTerms(AnyTensor<Cpu>::empty(layout.terms_type())) {
    std::ranges::fill(scales, 1.0F);
    std::ranges::fill(biases, 0.0F);
    std::ranges::fill(floors, -std::numeric_limits<float>::infinity());
  }

  explicit LayerTerms(AnyTensor<Cpu> terms)
      : tensor(std::move(terms)), scales(row(0)), biases(row(1)), floors(row(2)) {}

 private:
  std::span<float> row(Index i) const {
    return {ref_of(tensor).data<float>() + i * tensor.size(1), static_cast<std::size_t>(tensor.size(1))};
  }
};

/// With the compiler's own vectors, since g++ leaves a loop of unknown length scalar at -O2.
inline bool are_finite(std::span<const float> numbers) {
  using Four = float __attribute__((vector_size(16)));
  decltype(Four{} == Four{}) others{};
  for (; numbers.size() >= 4; numbers = numbers.subspan(4)) {
    Four own;
    std::memcpy(&own, numbers.data(), sizeof own);
    others |= own * 0 != 0;
  }
  return (others[0] | others[1] | others[2] | others[3]) == 0 &&
         std::ranges::all_of(numbers, [](float each) { return std::isfinite(each); });
}

inline std::span<const float> floats_of(const AnyTensor<Cpu>& tensor) {
  return {ref_of(tensor).data<const float>(), static_cast<std::size_t>(tensor.numel())};
}

/// Makes a PackedLinear of each linear layer whose weights are known, and takes into it the elementwise ops around it:
/// batch norms, biases, gates, residuals and activations. The weights must have been folded.
class LayerPacking {
 public:
  [[gnu::cold]] explicit LayerPacking(const Exported<Cpu>& model) : editor_(model) {
    for (const Node& node : model.graph().nodes()) {
      if (as_lookup(node)) tables_.insert(node.operands.begin(), node.operands.end());
      if (node.op != LinearOp::name) read_by_other_ops_.insert(node.operands.begin(), node.operands.end());
    }
    read_by_other_ops_.insert(model.graph().outputs().begin(), model.graph().outputs().end());
  }

  [[gnu::cold]] Exported<Cpu> run() && {
    return std::move(editor_).apply([&](const OpCall& call) {
      if (call.as<LinearOp>() != nullptr) pack(call, no_value, call.operands[2]);
      if (call.as<QuantizedLinear>() != nullptr) pack(call, call.operands[2], call.operands[3]);
      if (call.function() && editor_.type(call.outputs[0]).dtype == DType::float32) {
        for (Index i = 0; i < std::ssize(call.operands); ++i) {
          if (fuse(call, i)) break;
        }
      }
    });
  }

 private:
  using Function = ElementwiseFunction;

  /// x · scale + shift, for each column.
  struct Affine {
    std::vector<double> scales;
    std::vector<double> shifts;
  };

  /// Nothing unless the op adds, subtracts, multiplies or divides operand `own` by a finite weight for each column.
  [[gnu::cold]] std::optional<Affine> as_affine(const OpCall& call, Index own) const {
    const std::optional<Function> function = call.function();
    const bool commutes = function == Function::add || function == Function::multiply;
    if (!commutes && (own != 0 || (function != Function::subtract && function != Function::divide))) return {};
    const auto* const other = editor_.weight(call.operands[1 - own]);
    const Shape shape = editor_.shape(call.operands[own]);
    if (other == nullptr || other->tensor.dtype() != DType::float32 || shape.rank() == 0) return {};
    const Index columns = shape.end()[-1];
    const std::span<const float> numbers = floats_of(other->tensor);
    const bool is_by_column = other->tensor.rank() > 0 && other->tensor.size(-1) == std::ssize(numbers);
    if (columns < 1 || editor_.shape(call.outputs[0]) != shape) return {};
    if (numbers.size() != 1 && (!is_by_column || std::ssize(numbers) != columns)) return {};
    Affine affine{std::vector<double>(columns, 1), std::vector<double>(columns, 0)};
    for (Index i = 0; i < columns; ++i) {
      const double number = numbers[i % numbers.size()];
      if (function == Function::add || function == Function::subtract) {
        affine.shifts[i] = function == Function::add ? number : -number;
      } else {
        affine.scales[i] = function == Function::multiply ? number : 1 / number;
      }
      if (!is_moderate(affine.scales[i]) || !std::isfinite(number)) return {};
    }
    return affine;
  }

  /// Whether multiplying by it earlier or later than the model does is safe from overflow.
  static bool is_moderate(double scale) { return std::abs(scale) < 1e12; }

  bool is_read_only_by_layers(ValueId value) const {
    return !editor_.is_new(value) && !read_by_other_ops_.contains(value);
  }

  /// Takes the affine ops that make `x` into a copy of the weight and into the biases, and returns their input. It
  /// stops at a shift so large that the products would cancel, as when a batch norm centres raw counts.
  [[gnu::cold]] ValueId absorb_inputs(ValueId x, AnyTensor<Cpu>& weight, std::span<float> biases) const {
    constexpr double most_shift = 2;
    const Index depth = weight.size(1);
    std::vector<double> shifted(weight.size(0));
    for (bool is_copy = false; editor_.has_one_reader(x) || is_read_only_by_layers(x); is_copy = true) {
      const OpCall& call = editor_.producer(x);
      if (call.operands.size() != 2) break;
      const Index own = editor_.weight(call.operands[0]) != nullptr ? 1 : 0;
      const std::optional<Affine> affine = as_affine(call, own);
      if (!affine) break;
      std::vector<double> sums(weight.size(0));
      for (Index row = 0; row < weight.size(0); ++row) {
        for (Index k = 0; const float number : floats_of(weight).subspan(row * depth, depth)) {
          sums[row] += number * affine->shifts[k];
          shifted[row] += std::abs(number * affine->shifts[k++]);
        }
      }
      if (std::ranges::max(shifted) > most_shift * std::sqrt(depth)) break;
      if (!is_copy) weight = weight.clone();
      for (Index row = 0; row < weight.size(0); ++row) {
        biases[row] = static_cast<float>(biases[row] + sums[row]);
        float* const numbers = ref_of(weight).data<float>() + row * depth;
        for (Index k = 0; k < depth; ++k) numbers[k] = static_cast<float>(numbers[k] * affine->scales[k]);
      }
      x = call.operands[own];
    }
    return x;
  }

  [[gnu::cold]] void pack(const OpCall& call, ValueId scales, ValueId bias) {
    const auto is_known = [&](ValueId value) { return !editor_.type(value).present() || editor_.weight(value); };
    if (!is_known(call.operands[1]) || !is_known(scales) || !is_known(bias)) return;
    const auto [path, given, value] = *editor_.weight(call.operands[1]);
    const PackedLayout layout{given.dtype(), given.size(0), given.size(1)};
    if (given.numel() == 0 || editor_.shape(call.operands[0]).end()[-1] != layout.depth) return;
    if (tables_.contains(value) && given.type().bytes() > most_copied_table_bytes) return;
    // One column is faster as dot products, unless its input could have been read in pieces.
    const OpCall& before = editor_.producer(call.operands[0]);
    if (layout.columns == 1 && layout.dtype == DType::float32 && before.as<PackedLinear>() != nullptr) return;

    const LayerTerms terms(layout);
    if (const auto* const own = editor_.weight(scales)) std::ranges::copy(floats_of(own->tensor), terms.scales.begin());
    if (const auto* const own = editor_.weight(bias)) std::ranges::copy(floats_of(own->tensor), terms.biases.begin());
    AnyTensor<Cpu> weight = given;
    ValueId x = call.operands[0];
    const bool is_float = layout.dtype == DType::float32;
    if (is_float && editor_.has_one_reader(value)) x = absorb_inputs(x, weight, terms.biases);
    // An unrolled recurrence has one weight in many layers.
    const bool is_as_given = ref_of(weight).address == ref_of(given).address;
    ValueId packed = is_as_given && packed_.contains(value) ? packed_.at(value) : no_value;
    if (packed == no_value) {
      // The kernel skips inputs that are 0, which would lose the NaN of 0 · ∞.
      if (is_float && !are_finite(floats_of(weight))) return;
      const auto tensor = AnyTensor<Cpu>::empty(layout.packed_type());
      const TensorRef rows = ref_of(weight);
      pack_weight(
          layout, [&](Index column) -> const void* { return element_at(rows, column * layout.depth); },
          ref_of(tensor).address);
      packed = editor_.add_weight(path, tensor);
      if (is_as_given) packed_.emplace(value, packed);
    }
    const PackedLinear layer{layout, {{.count = layout.depth}}};
    editor_.replace(call.outputs[0], editor_.add(layer, {packed, editor_.add_weight("terms", terms.tensor), x}));
  }

  /// Takes an elementwise op into the layer that makes its operand `own`, if it can.
  [[gnu::cold]] bool fuse(const OpCall& call, Index own) {
    constexpr std::size_t most_extras = 4;
    const OpCall& before = editor_.producer(call.operands[own]);
    const auto* const found = before.as<PackedLinear>();
    if (found == nullptr || !editor_.has_one_reader(call.operands[own]) || found->activation || found->has_floors) {
      return false;
    }
    PackedLinear layer = *found;
    std::vector<ValueId> operands = before.operands;
    const LayerTerms terms(editor_.weight(operands[1])->tensor.clone());
    const Function function = *call.function();
    if (function == Function::relu) {
      std::ranges::fill(terms.floors, 0.0F);
      layer.has_floors = true;
    } else if (call.operands.size() == 1) {
      layer.activation = static_cast<Index>(function);
    } else if (const auto affine = call.operands.size() == 2 ? as_affine(call, own) : std::nullopt;
               affine && layer.combiners.empty()) {
      for (Index i = 0; i < layer.layout.columns; ++i) {
        terms.scales[i] = static_cast<float>(terms.scales[i] * affine->scales[i]);
        terms.biases[i] = static_cast<float>(terms.biases[i] * affine->scales[i] + affine->shifts[i]);
        if (!is_moderate(terms.scales[i])) return false;
      }
    } else if ((function == Function::add || function == Function::multiply) && layer.combiners.size() < most_extras &&
               is_extra_for(call.operands[own], call.operands[1 - own])) {
      operands.insert(operands.begin() + layer.first_source(), call.operands[1 - own]);
      layer.combiners.push_back(static_cast<Index>(function));
    } else {
      return false;
    }
    operands[1] = editor_.add_weight("terms", terms.tensor);
    editor_.replace(call.outputs[0], editor_.add(layer, std::move(operands)));
    return true;
  }

  /// Whether `other` has all of the product's columns, and is sure not to make it any larger.
  bool is_extra_for(ValueId product, ValueId other) const {
    const Dims wide = editor_.sizes(product);
    const Dims narrow = editor_.sizes(other);
    if (narrow.rank() == 0 || narrow.rank() > wide.rank()) return false;
    for (int back = 1; back <= narrow.rank(); ++back) {
      const Dim& size = narrow.end()[-back];
      if (!is_same_size(size, wide.end()[-back]) && (back == 1 || size.known() != 1)) return false;
    }
    return true;
  }

  GraphEditor editor_;
  std::set<ValueId> tables_;
  std::set<ValueId> read_by_other_ops_;  // Than linear layers, or by the caller.
  std::map<ValueId, ValueId> packed_;
};

}  // namespace jagrec::detail
