#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/graph/print.hpp"

namespace jagrec {
namespace detail {

class DotWriter {
 public:
  explicit DotWriter(const Graph& graph)
      : graph_(graph), types_(describe_types(graph)), parameter_count_(std::ssize(graph.parameter_paths())) {}

  std::string write() && {
    boxes_.resize(parameter_count_);
    for (const std::string& path : graph_.input_spec().leaf_paths(input_root)) {
      add_box({path, types_[boxes_.size()]}, "fillcolor=\"#e3edf7\", style=\"filled,rounded\"", {});
      boxes_.push_back(box_count_);
    }
    const std::vector<const LeafCall*> leaves = leaf_of_each_node(graph_);
    for (std::size_t i = 0; i < leaves.size(); ++i) add_node(graph_.nodes()[i], leaves[i]);
    for (std::size_t i = 0; const std::string& path : graph_.output_spec().leaf_paths(output_root)) {
      add_box({path}, "fillcolor=\"#e4f3e1\", style=\"filled,rounded\"", {graph_.outputs()[i++]});
    }
    return text("digraph model {\n  node [shape=box, style=filled, fontname=Helvetica, fontsize=11];\n", body_, "}\n");
  }

 private:
  static constexpr std::size_t most_listed = 3;

  /// Inside a label's quotes, Graphviz reads backslash escapes and HTML entities.
  static std::string escaped(std::string_view name) {
    std::string label;
    for (const char letter : printable(name)) {
      if (letter == '"' || letter == '\\') label += '\\';
      label += letter;
      if (letter == '&') label += "amp;";
    }
    return label;
  }

  static void append_some(std::vector<std::string>& lines, std::vector<std::string> items) {
    if (items.size() > most_listed) items = {items.front(), text("and ", items.size() - 1, " more")};
    lines.insert(lines.end(), items.begin(), items.end());
  }

  void add_node(const Node& node, const LeafCall* leaf) {
    std::vector<std::string> lines{node.op};
    if (leaf != nullptr && !leaf->path.empty()) lines.push_back(text("at ", leaf->path));
    std::vector<std::string> outputs;
    for (const ValueId output : node.outputs) {
      if (graph_.types()[output].present()) outputs.push_back(types_[output]);
    }
    append_some(lines, outputs);
    add_box(lines, leaf != nullptr ? "fillcolor=\"#fde9c9\"" : "fillcolor=white", node.operands);
    boxes_.resize(boxes_.size() + node.outputs.size(), box_count_);
  }

  /// The parameters among `operands` share one note, since a lookup may have hundreds.
  void add_box(const std::vector<std::string>& lines, std::string_view style, const std::vector<ValueId>& operands) {
    std::set<Index> sources;
    std::vector<std::string> parameters;
    for (const ValueId operand : operands) {
      if (operand >= parameter_count_) sources.insert(boxes_[operand]);
      if (operand >= 0 && operand < parameter_count_) parameters.push_back(graph_.parameter_paths()[operand]);
    }
    if (!parameters.empty()) {
      std::vector<std::string> listed;
      append_some(listed, parameters);
      add_box(listed, "shape=note, fillcolor=\"#f2f2f2\", fontsize=9", {});
      sources.insert(box_count_);
    }
    std::string label;
    for (const std::string& line : lines) label += text(label.empty() ? "" : "\\n", escaped(line));
    body_ += text("  n", ++box_count_, " [label=\"", label, "\", ", style, "];\n");
    for (const Index source : sources) body_ += text("  n", source, " -> n", box_count_, ";\n");
  }

  const Graph& graph_;
  std::vector<std::string> types_;
  Index parameter_count_;
  std::vector<Index> boxes_;  // The box that makes each value.
  Index box_count_ = 0;
  std::string body_;
};

}  // namespace detail

/// The graph in Graphviz's language, for `dot -Tsvg`. Leaves are shaded, and labelled with their paths.
inline std::string to_dot(const Graph& graph) { return detail::DotWriter(graph).write(); }

}  // namespace jagrec
