#pragma once

// Converts the linear layers of a model that has been traced, loaded or imported.

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/formats/elements.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/quantized_linear.hpp"
#include "jagrec/ops/strided.hpp"
#include "jagrec/passes/rewrite.hpp"

namespace jagrec {

/// The weight of one or more linear layers, as `quantize_dense` shows it.
struct DenseLayer {
  /// Such as `over_arch.model.1.weight`.
  std::string path{};
  Index in_features = 0;
  Index out_features = 0;
  /// fp32, bf16 or int8.
  DataType data_type = DataType::fp32;
};

namespace detail {

/// A parameter that products read as their weight.
struct GraphLayer : DenseLayer {
  /// Whether it is stored as [in, out].
  bool is_transposed = false;
  ValueId scales = no_value;
  std::vector<Index> nodes{};
  /// What else depends on how it is stored, in words. If there is something, it cannot be converted.
  std::string other_reader{};
};

/// Under their parameters' values.
[[gnu::cold]] inline std::map<ValueId, GraphLayer> layers_of(const Graph& graph) {
  const auto is_parameter = [&](ValueId value) { return value >= 0 && value < std::ssize(graph.parameter_paths()); };
  std::map<ValueId, GraphLayer> layers;
  std::map<ValueId, ValueId> transposes;  // Of parameters.
  std::map<ValueId, std::string> other_readers;
  const auto add_reader = [&](const std::vector<ValueId>& values, const std::string& reader) {
    for (const ValueId value : values)
      other_readers.try_emplace(transposes.contains(value) ? transposes[value] : value, reader);
  };
  for (Index i = 0; i < std::ssize(graph.nodes()); ++i) {
    const Node& node = graph.nodes()[i];
    std::vector<ValueId> others = node.operands;
    if (node.op == PermuteAxes::name && is_parameter(others[0]) && graph.types()[others[0]].shape.rank() == 2 &&
        from_attribute<PermuteAxes>(node.attributes).is_transpose()) {
      transposes[node.outputs[0]] = others[0];
      continue;
    }
    const bool is_matmul = node.op == MatMul::name;
    const MatMul matmul = is_matmul ? from_attribute<MatMul>(node.attributes) : MatMul{};
    const bool is_quantized = node.op == QuantizedLinear::name;
    const bool is_product = node.op == LinearOp::name || is_quantized || (is_matmul && !matmul.transpose_left);
    const bool is_permuted = is_product && transposes.contains(others[1]);
    const ValueId weight = !is_product ? no_value : is_permuted ? transposes[others[1]] : others[1];
    const ValueId scales = is_quantized && others[2] != no_value ? others[2] : no_value;
    if (is_parameter(weight) && graph.types()[weight].shape.rank() == 2 &&
        (scales == no_value || is_parameter(scales))) {
      const TensorType& type = graph.types()[weight];
      const bool is_transposed = is_permuted != (is_matmul && !matmul.transpose_right);
      const DataType format = !is_quantized               ? DataType::fp32
                              : type.dtype == DType::int8 ? DataType::int8
                                                          : DataType::bf16;
      const DenseLayer own{graph.parameter_paths()[weight], type.shape[is_transposed ? 0 : 1],
                           type.shape[is_transposed ? 1 : 0], format};
      GraphLayer& layer = layers.try_emplace(weight, GraphLayer{own, is_transposed, scales}).first->second;
      layer.nodes.push_back(i);
      if (layer.is_transposed == is_transposed && layer.scales == scales) others[1] = no_value;
    }
    add_reader(others, text("the op ", node.op));
  }
  add_reader(graph.outputs(), "the model's result");
  for (const LeafCall& leaf : graph.leaves()) add_reader(leaf.operands, text("the module ", leaf.name()));
  for (auto& [value, layer] : layers) layer.other_reader = other_readers[value];
  return layers;
}

/// A layer's weight in a format, as [out, in], and for int8 the scale of each row.
[[gnu::cold]] inline std::pair<AnyTensor<Cpu>, AnyTensor<Cpu>> convert_layer(const GraphLayer& layer,
                                                                             const AnyTensor<Cpu>& weight,
                                                                             const AnyTensor<Cpu>& scales,
                                                                             DataType format) {
  constexpr float greatest_code = 127;
  if (weight.is_deferred()) fail("quantize_dense", "expected weights with elements, got a deferred ", layer.path);
  const DType dtype = format == DataType::int8 ? DType::int8 : storage_dtype(format);
  const auto converted = AnyTensor<Cpu>::empty({dtype, {layer.out_features, layer.in_features}});
  const auto own_scales =
      format == DataType::int8 ? AnyTensor<Cpu>::empty({DType::float32, {layer.out_features}}) : AnyTensor<Cpu>();
  const TensorRef from = ref_of(weight);
  const TensorRef to = ref_of(converted);
  std::vector<float> row(layer.in_features);
  for (Index i = 0; i < layer.out_features; ++i) {
    const double old_scale = scales.type().present() ? ref_of(scales).data<const float>()[i] : 1;
    float largest = 0;
    for (Index k = 0; k < layer.in_features; ++k) {
      const Index place = layer.is_transposed ? k * layer.out_features + i : i * layer.in_features + k;
      const double number = from.dtype == DType::int8 ? from.data<const std::int8_t>()[place]
                                                      : load_double(from.address, place, from.dtype);
      row[k] = static_cast<float>(number * old_scale);
      if (format != DataType::fp32 && !(std::abs(row[k]) <= greatest_bfloat16)) {
        fail("quantize_dense", layer.path, ", row ", i, ": expected finite numbers that ", format, " can hold, got ",
             row[k]);
      }
      largest = std::max(largest, std::abs(row[k]));
    }
    const float scale = largest / greatest_code;
    if (format == DataType::int8) ref_of(own_scales).data<float>()[i] = scale;
    for (Index k = 0, place = i * layer.in_features; k < layer.in_features; ++k, ++place) {
      if (format == DataType::fp32) to.data<float>()[place] = row[k];
      if (format == DataType::bf16) to.data<BFloat16>()[place] = BFloat16(row[k]);
      if (format != DataType::int8) continue;
      const float code = scale > 0 ? std::clamp(std::nearbyint(row[k] / scale), -greatest_code, greatest_code) : 0;
      to.data<std::int8_t>()[place] = static_cast<std::int8_t>(code);
    }
  }
  return {converted, own_scales};
}

[[gnu::cold]] inline Exported<Cpu> quantize_layers(const Exported<Cpu>& model,
                                                   FunctionRef<DataType(const DenseLayer&)> format_of) {
  Rewrite<Cpu> rewrite(model);
  Recording& recording = *rewrite.backend().recording;
  std::set<ValueId> old_scales;
  for (const auto& [value, layer] : layers_of(model.graph())) {
    const DataType format = format_of(layer);
    if (format != DataType::fp32 && format != DataType::bf16 && format != DataType::int8) {
      fail("quantize_dense", layer.path, ": expected fp32, bf16 or int8",
           is_named(format) ? text(", got ", format) : "");
    }
    const bool fits =
        layer.in_features > 0 && (format != DataType::int8 || layer.in_features <= QuantizedLinear::most_int8_inputs);
    if (format == layer.data_type || !layer.other_reader.empty() || !fits) continue;
    const auto& tensors = model.parameters().values();
    const auto [weight, scales] = convert_layer(
        layer, tensors[value], layer.scales != no_value ? tensors[layer.scales] : AnyTensor<Cpu>(), format);
    old_scales.insert(layer.scales);
    const ValueId new_weight = recording.add_value(weight.type());
    rewrite.parameters()[value] = {layer.path, weight, new_weight};
    const ValueId new_scales = scales.type().present() ? recording.add_value(scales.type()) : no_value;
    if (new_scales != no_value) {
      std::string path = layer.path + "_scales";
      while (model.parameters().contains(path)) path += '_';
      rewrite.parameters().push_back({std::move(path), scales, new_scales});
    }
    for (const Index number : layer.nodes) {
      const Node& node = model.graph().nodes()[number];
      const ValueId x = node.operands[0];
      const ValueId bias = node.op == MatMul::name ? no_value : node.operands.back();
      const ValueId output = format == DataType::fp32
                                 ? rewrite.record(LinearOp{}, {x, new_weight, bias}).front()
                                 : rewrite.record(QuantizedLinear{}, {x, new_weight, new_scales, bias}).front();
      rewrite.substitute(node.outputs[0], output);
      recording.graph.nodes[number].operands.clear();
    }
  }
  for (const Node& node : recording.graph.nodes) {
    for (const ValueId operand : node.operands) old_scales.erase(operand);
  }
  for (const ValueId output : recording.graph.outputs) old_scales.erase(output);
  std::erase_if(rewrite.parameters(), [&](const auto& parameter) { return old_scales.contains(parameter.value); });
  return std::move(rewrite).finish();
}

}  // namespace detail

/// A traced, loaded or imported model with the weight of each linear layer stored as `format_of(layer)`:
/// DataType::int8, bf16 or fp32. An int8 weight has a scale for each output. Such a layer rounds each row of its input
/// as it runs, so nothing needs calibrating. The result shares the other weights with `model`, and cannot be trained.
///
/// A layer is left as it is if anything but a product reads its weight, or it has over 65,536 inputs for int8. Throws
/// for another format, and for a weight that is not finite.
template <std::invocable<const DenseLayer&> FormatOf>
Exported<Cpu> quantize_dense(const Exported<Cpu>& model, const FormatOf& format_of) {
  return detail::quantize_layers(model, [&](const DenseLayer& layer) -> DataType { return format_of(layer); });
}

/// As above, with one format: `quantize_dense(model, DataType::int8)`. A layer with one output, such as a model's last,
/// is kept in fp32, since rounding its input would take longer than the product.
inline Exported<Cpu> quantize_dense(const Exported<Cpu>& model, DataType format) {
  return quantize_dense(model,
                        [format](const DenseLayer& layer) { return layer.out_features > 1 ? format : DataType::fp32; });
}

}  // namespace jagrec
