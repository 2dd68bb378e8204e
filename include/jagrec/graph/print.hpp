#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/graph.hpp"

namespace jagrec {
namespace detail {

/// A user's name on one line: control characters become `\x0a` and the like.
inline std::string printable(std::string_view name) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string shown;
  for (const char letter : name) {
    const auto code = static_cast<unsigned char>(letter);
    shown += code < 0x20 || code == 0x7f ? std::string{'\\', 'x', digits[code / 16], digits[code % 16]}
                                         : std::string{letter};
  }
  return shown;
}

/// Prints `cells`, row by row, in aligned columns. The last row has no line break.
inline void print_table(std::ostream& out, std::vector<std::string> cells, std::size_t columns) {
  for (std::string& cell : cells) cell = printable(cell);
  std::vector<Index> widths(columns);
  for (std::size_t i = 0; i < cells.size(); ++i)
    widths[i % columns] = std::max(widths[i % columns], std::ssize(cells[i]));
  for (std::size_t row = 0; row < cells.size(); row += columns) {
    std::string line = row > 0 ? "\n" : "";
    for (std::size_t column = 0; column < columns; ++column) {
      line.append(cells[row + column]).append(widths[column] + 2 - cells[row + column].size(), ' ');
    }
    out << line.substr(0, line.find_last_not_of(' ') + 1);
  }
}

/// The type of each value, with the names that hints give its sizes: `float32[batch, 13]`.
inline std::vector<std::string> describe_types(const Graph& graph) {
  std::vector<std::string> types;
  for (const TensorType& type : graph.types()) types.push_back(text(type.dtype, graph.sizes(std::ssize(types))));
  return types;
}

/// Null for a node that is of no leaf.
inline std::vector<const LeafCall*> leaf_of_each_node(const Graph& graph) {
  std::vector<const LeafCall*> leaves(graph.nodes().size());
  for (const LeafCall& leaf : graph.leaves()) std::fill_n(leaves.begin() + leaf.first_node, leaf.node_count, &leaf);
  return leaves;
}

/// `%3, -, %7..%9`: a dash for an absent operand, and runs of three or more folded.
inline std::string describe_values(const std::vector<ValueId>& values) {
  std::string list;
  for (std::size_t first = 0, end = 0; first < values.size(); first = end) {
    end = first + 1;
    while (values[first] != no_value && end < values.size() && values[end] == values[end - 1] + 1) ++end;
    if (end - first < 3) end = first + 1;
    list += first > 0 ? ", " : "";
    list += values[first] == no_value ? "-" : text('%', values[first]);
    if (end - first > 1) list += text("..%", values[end - 1]);
  }
  return list;
}

/// The operands, then the attributes if they are short enough to help.
inline std::string describe_arguments(const Node& node) {
  constexpr std::size_t longest_attributes = 32;
  std::string operands = describe_values(node.operands);
  const std::string attributes = text(node.attributes);
  if (node.attributes.is_null() || attributes.size() > longest_attributes) return operands;
  return operands.empty() ? attributes : text(operands, ' ', attributes);
}

}  // namespace detail

/// Prints a table with a row for each value. A leaf's nodes end with its path. The last row has no line break.
///
///     value  op         type            from
///     %0     parameter  float32[1, 16]  weight
///     %1     input      float32[?, 16]  args.0
///     %2     linear     float32[?, 1]   %1, %0, -
///            output     float32[?, 1]   %2 as result
inline std::ostream& operator<<(std::ostream& out, const Graph& graph) {
  using detail::text;
  std::vector<std::string> cells;
  const auto add_row = [&](std::initializer_list<std::string> row) { cells.insert(cells.end(), row); };
  add_row({"value", "op", "type", "from"});
  const std::size_t columns = cells.size();
  const std::vector<std::string> types = detail::describe_types(graph);
  ValueId value = 0;
  const auto add_value = [&](const std::string& op, const std::string& from) {
    if (graph.types()[value].present()) add_row({text('%', value), op, types[value], from});
    ++value;
  };
  for (const std::string& path : graph.parameter_paths()) add_value("parameter", path);
  for (const std::string& path : graph.input_spec().leaf_paths(detail::input_root)) add_value("input", path);
  const std::vector<const LeafCall*> leaves = detail::leaf_of_each_node(graph);
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    const Node& node = graph.nodes()[i];
    const std::string place = leaves[i] != nullptr && !leaves[i]->path.empty() ? " at " + leaves[i]->path : "";
    for (const ValueId output : node.outputs) {
      if (output == node.outputs.front()) {
        add_value(node.op, detail::describe_arguments(node) + place);
      } else {
        add_value("", "");
      }
    }
  }
  const std::vector<std::string> output_paths = graph.output_spec().leaf_paths(detail::output_root);
  for (std::size_t i = 0; i < output_paths.size(); ++i) {
    const ValueId output = graph.outputs()[i];
    add_row({"", "output", types[output], text('%', output, " as ", output_paths[i])});
  }

  detail::print_table(out, std::move(cells), columns);
  return out;
}

}  // namespace jagrec
