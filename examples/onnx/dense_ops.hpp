#pragma once

#include <algorithm>
#include <cstdint>
#include <jagrec/graph/graph.hpp>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "examples/onnx/graph_builder.hpp"

// jagrec's dense ops in terms of ONNX's standard ones.
namespace examples {

/// The version of the standard ops that these are written for.
inline constexpr int standard_opset = 18;

/// The dense vector, and then what lies above the diagonal of each sample's matrix of dot products.
inline Name add_interaction(GraphBuilder& out, const Name& dense, const Name& sparse, std::int64_t width,
                            std::int64_t count) {
  std::vector<std::int64_t> pairs;
  for (std::int64_t i = 0; i < count; ++i) {
    for (std::int64_t j = i + 1; j < count; ++j) pairs.push_back(i * count + j);
  }
  if (pairs.empty()) return dense;
  const Name joined = out.op("Concat", {dense, sparse}, {{"axis", 1}});
  const Name vectors = out.op("Reshape", {joined, out.integers({-1, count, width})});
  const Name transposed = out.op("Transpose", {vectors}, {{"perm", std::vector<std::int64_t>{0, 2, 1}}});
  const Name products = out.op("Flatten", {out.op("MatMul", {vectors, transposed})});
  return out.op("Concat", {dense, out.op("Gather", {products, out.integers(pairs)}, {{"axis", 1}})}, {{"axis", 1}});
}

/// Not ReduceMean, which leaves the mean of no elements undefined. In jagrec it is 0.
inline Name add_mean(GraphBuilder& out, const Name& x) {
  const Name count = out.op("Cast", {out.op("Size", {x})}, {{"to", onnx::TensorProto::FLOAT}});
  return out.op("Div", {out.op("ReduceSum", {x}, {{"keepdims", 0}}), out.op("Max", {count, out.scalar(1)})});
}

/// An attribute spells what JSON has no number for as "inf", "-inf" or "nan".
inline float to_float(const jagrec::Attribute& number) {
  return number.is<std::string>() ? std::stof(number.string()) : static_cast<float>(number.number());
}

/// False for a use of a known op that the code below would get wrong.
inline bool has_onnx_form(const jagrec::Graph& graph, const jagrec::Node& node) {
  const jagrec::TensorType& result = graph.types()[node.outputs.at(0)];
  if (node.op == "linear") return result.shape.rank() == 2;
  if (node.op == "sum" || node.op == "mean") return result.shape.rank() == 0;
  return node.op != "reshape" || std::count(result.shape.begin(), result.shape.end(), jagrec::dynamic) <= 1;
}

/// Adds what computes `node`, a node of `graph`, from the operands `x`. Throws if it is not a dense op of the library.
inline Name add_dense_op(GraphBuilder& out, const jagrec::Graph& graph, const jagrec::Node& node,
                         const std::vector<Name>& x) {
  static const std::map<std::string, std::string> renamed{
      {"negate", "Neg"},   {"abs", "Abs"},    {"relu", "Relu"},   {"sigmoid", "Sigmoid"}, {"tanh", "Tanh"},
      {"exp", "Exp"},      {"log", "Log"},    {"sqrt", "Sqrt"},   {"add", "Add"},         {"subtract", "Sub"},
      {"multiply", "Mul"}, {"divide", "Div"}, {"maximum", "Max"}, {"minimum", "Min"}};
  const std::string& op = node.op;
  const auto width = [&](int operand) { return graph.types()[node.operands[operand]].shape[1]; };
  const auto result = [&] { return graph.types()[node.outputs[0]]; };

  if (!has_onnx_form(graph, node)) {
    throw std::runtime_error("expected \"" + op +
                             "\" as this example can write it: of matrices for linear, "
                             "of all elements for a reduction, and with one free size for a reshape");
  }
  if (renamed.contains(op)) return out.op(renamed.at(op), x);
  if (op == "constant") return out.scalar(to_float(node.attributes["value"]));
  if (op == "cast") return out.op("Cast", x, {{"to", element_type(result().dtype).onnx}});
  if (op == "linear") return out.op("Gemm", x, {{"transB", 1}});
  if (op == "dot") return out.op("ReduceSum", {out.op("Mul", x), out.integers({1})}, {{"keepdims", 0}});
  if (op == "pairwise_interaction") return add_interaction(out, x[0], x[1], width(0), 1 + width(1) / width(0));
  if (op == "concat") return out.op("Concat", x, {{"axis", node.attributes["axis"].integer()}});
  if (op == "columns") {
    const std::int64_t first = node.attributes["first"].integer();
    const std::int64_t end = first + node.attributes["count"].integer();
    return out.op("Slice", {x[0], out.integers({first}), out.integers({end}), out.integers({1})});
  }
  if (op == "reshape") {
    const jagrec::Shape shape = result().shape;  // In both, -1 is the size to infer.
    return out.op("Reshape", {x[0], out.integers({shape.begin(), shape.end()})}, {{"allowzero", 1}});
  }
  if (op == "sum") return out.op("ReduceSum", x, {{"keepdims", 0}});
  if (op == "mean") return add_mean(out, x[0]);
  if (op == "squared_error") return out.op("Pow", {out.op("Sub", x), out.scalar(2)});
  if (op == "logistic_loss") return out.op("Sub", {out.op("Softplus", {x[0]}), out.op("Mul", x)});
  throw std::runtime_error("expected dense ops and leaf modules, got the op \"" + op +
                           "\", which has no ONNX form: call it inside a leaf module");
}

}  // namespace examples
