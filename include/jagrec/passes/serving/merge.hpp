#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/ops/columns.hpp"
#include "jagrec/ops/strided.hpp"
#include "jagrec/passes/serving/pack.hpp"

namespace jagrec::detail {

/// Makes one layer of the PackedLinears that read one input, as experts and their gates do. That input is then read,
/// and for a narrow format rounded, once.
class LayerMerging {
 public:
  [[gnu::cold]] explicit LayerMerging(const Exported<Cpu>& model) : editor_(model) {
    std::map<ValueId, Index> uses;
    for (const Node& node : model.graph().nodes()) {
      if (node.op == PackedLinear::name) ++uses[node.operands[0]];
    }
    std::map<std::tuple<ValueId, DType, std::optional<Index>>, std::vector<Layer>> by_input;
    for (const Node& node : model.graph().nodes()) {
      // A weight that other layers share would be copied for each.
      if (node.op != PackedLinear::name || uses[node.operands[0]] > 1) continue;
      const auto op = from_attribute<PackedLinear>(node.attributes);
      if (op.combiners.empty() && !is_faster_alone(op.layout))
        by_input[{node.operands.back(), op.layout.dtype, op.activation}].push_back({&node, op});
    }
    for (auto& [input, layers] : by_input) {
      if (layers.size() > 1) siblings_.emplace(layers.back().node->outputs[0], std::move(layers));
    }
  }

  [[gnu::cold]] Exported<Cpu> run() && {
    return std::move(editor_).apply([&](const OpCall& call) {
      if (call.as<PackedLinear>() != nullptr && siblings_.contains(call.outputs[0])) {
        merge(siblings_.at(call.outputs[0]), call.operands.back());
      }
    });
  }

 private:
  struct Layer {
    const Node* node;
    PackedLinear op;
  };

  /// With few inputs and a whole panel of floats, as attention's projections have, copying a layer's columns out of the
  /// merged result costs more than merging saves.
  static bool is_faster_alone(const PackedLayout& layout) {
    return layout.dtype == DType::float32 && layout.depth <= 128 && layout.columns >= PackedLayout::panel_columns;
  }

  /// Each layer keeps its padding.
  [[gnu::cold]] void merge(const std::vector<Layer>& layers, ValueId input) {
    PackedLinear merged = layers.front().op;
    PackedLayout& layout = merged.layout;
    layout.columns = 0;
    for (const Layer& layer : layers) {
      layout.columns += layer.op.layout.padded_columns();
      merged.has_floors = merged.has_floors || layer.op.has_floors;
    }
    const auto packed = AnyTensor<Cpu>::empty(layout.packed_type());
    const LayerTerms terms(layout);
    std::string path;
    for (Index first = 0; const Layer& layer : layers) {
      const auto& weight = *editor_.weight(layer.node->operands[0]);
      copy_columns(layer.op.layout, ref_of(weight.tensor), layout, ref_of(packed), first);
      const LayerTerms own(editor_.weight(layer.node->operands[1])->tensor);
      std::ranges::copy(own.scales, terms.scales.begin() + first);
      std::ranges::copy(own.biases, terms.biases.begin() + first);
      std::ranges::copy(own.floors, terms.floors.begin() + first);
      path += text(first > 0 ? " + " : "", weight.path.substr(0, weight.path.find('#')));
      first += layer.op.layout.padded_columns();
    }
    const ValueId all =
        editor_.add(merged, {editor_.add_weight(path, packed), editor_.add_weight("terms", terms.tensor), input});
    for (Index first = 0; const Layer& layer : layers) {
      const Index count = layer.op.layout.columns;
      editor_.replace(layer.node->outputs[0], editor_.rank(all) == 2
                                                  ? editor_.add(SliceColumns({first, count, layout.columns}), {all})
                                                  : editor_.add(SliceAxis{-1, first, first + count}, {all}));
      first += layer.op.layout.padded_columns();
    }
  }

  static void copy_columns(const PackedLayout& part, const TensorRef& from, const PackedLayout& whole,
                           const TensorRef& to, Index first) {
    const auto place = [](const PackedLayout& layout, Index word, Index column) {
      const Index panel = column / PackedLayout::panel_columns * PackedLayout::panel_columns;
      return panel * layout.words() + word * layout.panel_width(panel) + column - panel;
    };
    for (Index column = 0; column < part.columns; column += floats_per_line) {
      for (Index word = 0; word < part.words(); ++word) {
        std::memcpy(element_at(to, place(whole, word, first + column)), element_at(from, place(part, word, column)),
                    cache_line_bytes);
      }
    }
  }

  GraphEditor editor_;
  std::map<ValueId, std::vector<Layer>> siblings_;  // Under the output of the last.
};

}  // namespace jagrec::detail
