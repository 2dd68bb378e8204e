#pragma once

#include <algorithm>
#include <jagrec/jagrec.hpp>
#include <sstream>
#include <string>

namespace test::ops {

/// docs/op-reference.md.
inline std::string reference() {
  using namespace jagrec;
  std::ostringstream elementwise;
  std::ostringstream others;
  for (const OpSchema& op : builtin_ops().schemas()) {
    const auto* const row = std::ranges::find(detail::elementwise_rows, op.name, &detail::ElementwiseRow::name);
    const char* const gradient = op.has_gradient ? "yes" : "";
    if (row != std::end(detail::elementwise_rows)) {
      constexpr std::array types{"float32",
                                 "float32, integers",
                                 "integers, bool",
                                 "float32, integers, bool; gives bool",
                                 "a is bool; b and c are float32, integers or bool",
                                 "float32, of one shape"};
      elementwise << "| `" << op.name << "` | " << std::string_view("a, b, c", 3 * row->operand_count - 2) << " | "
                  << types[static_cast<std::size_t>(row->types)] << " | `";
      for (const char letter : op.summary) elementwise << (letter == '|' ? "\\" : "") << letter;
      elementwise << "` | " << gradient << " |\n";
      continue;
    }
    others << "| `" << op.name << "` | " << op.traits.version << " | " << op.summary << " | ";
    if (!op.defaults.is_null()) others << '`' << op.defaults << '`';
    others << " | " << gradient << " |\n";
  }
  return R"(# Op reference

<!-- Generated from the schemas: ./bazelw run //tests:op_reference > docs/op-reference.md -->

These are the ops of `builtin_ops()`: the names and attributes that a model file stores, and that
[`GraphBuilder::call`](graphs.md#building-a-graph-by-name) takes. To write a model, see [Dense layers](dense.md).

- A **keyed batch** is five operands or outputs: values, weights, offsets, strides per key and rank, and inverse indices.
  The weights and the last two may be absent.
- A **size** is a number, `["size", operand, axis]`, or `["+", a, b]` of two sizes, and likewise with `*` and `/`. An op that
  takes sizes may have further operands, of which it reads only the shapes.
- A negative `axis` counts from the end.

## Ops

| Name | Version | Gives | Attributes, with their defaults | Gradient |
|---|---|---|---|---|
)" + others.str() +
         R"(
## Elementwise ops

Each is of version 1, and has no attributes. Its operands broadcast, and have one element type.

| Name | Operands | Types | Gives | Gradient |
|---|---|---|---|---|
)" + elementwise.str();
}

}  // namespace test::ops
