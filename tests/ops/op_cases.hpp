#pragma once

// The tests of every op in `builtin_ops`, for any backend. They follow from the schemas, and from the calls that
// tests/torchrec/record_ops.py has recorded, so an op without a recording fails.

#include <fstream>
#include <jagrec/jagrec.hpp>
#include <map>

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"

namespace test::ops {

using jagrec::AnyTensor;
using jagrec::Attribute;
using jagrec::DType;
using jagrec::Index;
using jagrec::Tensor;
using Tensors = std::vector<AnyTensor<>>;

/// A recorded call. A tensor is absent where PyTorch has None.
struct Call {
  std::string op;
  Attribute attributes;
  Tensors operands;
  Tensors outputs;
  Tensors gradients{};
  bool is_smooth = false;
};

inline Tensors tensors_in(const Attribute& list) {
  Tensors tensors;
  for (const Attribute& stored : list.list()) {
    if (stored.is_null()) {
      tensors.emplace_back();
      continue;
    }
    const auto constant = jagrec::detail::from_attribute<jagrec::detail::TensorConstant>(stored);
    tensors.push_back(jagrec::detail::dispatch(constant, jagrec::Cpu{}, {}).front());
  }
  return tensors;
}

inline std::map<std::string, std::vector<Call>> recorded_calls(const std::string& path = "tests/torchrec/ops.jsonl") {
  std::map<std::string, std::vector<Call>> calls;
  std::ifstream file(path);
  for (std::string text; std::getline(file, text);) {
    const Attribute line = jagrec::detail::parse_json(text);
    Call call{line["op"].string(), line["attributes"], tensors_in(line["operands"]), tensors_in(line["outputs"])};
    if (line.record().contains("gradients")) {
      call.gradients = tensors_in(line["gradients"]);
      call.is_smooth = line["is_smooth"].boolean();
    }
    calls[call.op].push_back(call);
  }
  return calls;
}

/// As in record_ops.py.
inline Tensor<float> wave(const jagrec::Shape& shape, double phase) {
  Floats elements(shape.numel());
  for (std::size_t i = 0; i < elements.size(); ++i)
    elements[i] = static_cast<float>(std::sin(1.7 * static_cast<double>(i) + phase));
  return Tensor<float>(elements).reshape(shape);
}

/// Floats agree to 1e-5, relative to the expected value where that is above 1. All else is equal.
inline void check_close(const AnyTensor<>& actual, const AnyTensor<>& expected) {
  REQUIRE(actual.type() == expected.type());
  if (expected.dtype() != DType::float32) {
    CHECK(actual == expected);
    return;
  }
  const Floats found = actual.as<float>().to_vector();
  const Floats wanted = expected.as<float>().to_vector();
  const auto agree = [](float x, float y) {
    return x == y || (std::isnan(x) && std::isnan(y)) ||
           (std::isfinite(y) && std::abs(x - y) <= 1e-5 * std::max(1.0F, std::abs(y)));
  };
  CHECK_MESSAGE(std::ranges::equal(found, wanted, agree), doctest::toString(found), " against ",
                doctest::toString(wanted));
}

template <class B>
class CallChecker {
 public:
  using Value = typename jagrec::GraphBuilder<B>::Value;

  CallChecker(const Call& call, const B& backend) : call_(call), backend_(backend) {}

  /// With the operands as inputs, whose sizes are all free if `is_symbolic`.
  void check_outputs(bool is_symbolic, bool through_file) const {
    jagrec::GraphBuilder<B> builder(ops_);
    builder.parameters("unused", Tensor<float, B>::zeros({1}, backend_));  // It says which backend value to run on.
    std::vector<Value> operands;
    std::vector<jagrec::AnyValue<B>> inputs;
    for (const AnyTensor<>& operand : call_.operands) {
      if (!operand.type().present()) {
        operands.emplace_back();
        continue;
      }
      AnyTensor<B> example = jagrec::to(operand, backend_);
      inputs.emplace_back(example);
      for (int axis = 0; axis < example.rank(); ++axis) {
        example = is_symbolic ? jagrec::mark_dynamic(example, axis) : jagrec::mark_static(example, axis);
      }
      operands.push_back(builder.input("", example));
    }
    jagrec::Exported<B> model = builder.finish(present(builder.call(call_.op, operands, call_.attributes.record())));
    if (through_file) {
      const std::filesystem::path path = fresh_folder() / "op.safetensors";
      jagrec::save(model, path);
      const jagrec::Graph saved = model.graph();
      model = jagrec::load<B>(path, {.ops = ops_, .backend = backend_});
      CHECK(model.graph() == saved);
    }
    const Tensors expected = present(call_.outputs);
    std::vector<jagrec::AnyValue<B>> outputs(expected.size());
    jagrec::Workspace<B> workspace;
    jagrec::compile(model).run(workspace, inputs, outputs);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      check_close(jagrec::to(outputs[i].values(), jagrec::Cpu{}), expected[i]);
      CHECK(jagrec::detail::may_equal(model.graph().types()[model.graph().outputs()[i]].shape, expected[i].shape()));
    }
  }

  void check_gradients() const {
    const auto outcome = jagrec::differentiate(loss_of(call_.operands), rules_).template run<Tensor<float, B>>();
    for (std::size_t i = 0; i < call_.operands.size(); ++i) {
      if (!call_.gradients[i].type().present()) continue;
      CAPTURE(i);
      const jagrec::Shape shape = call_.operands[i].shape();
      const Tensor<float> gradient = outcome.gradients.contains(text(i))
                                         ? jagrec::to(outcome.gradients[text(i)].to_dense(), jagrec::Cpu{})
                                         : Tensor<float>::zeros(shape);
      check_close(gradient, call_.gradients[i]);
      if (!call_.is_smooth) continue;
      constexpr float step = 1.0F / 128;
      const Tensor<float> direction = wave(shape, 0.5);
      const auto loss_at = [&](float distance) {
        Tensors moved = call_.operands;
        moved[i] = moved[i].template as<float>() + distance * direction;
        return jagrec::compile(loss_of(moved)).template run<Tensor<float, B>>().item();
      };
      // The recording holds PyTorch to half of this, which is what float rounding and the step's size leave.
      CHECK(distance({(loss_at(step) - loss_at(-step)) / (2 * step)}, {sum(gradient * direction).item()}) < 2e-3);
    }
  }

 private:
  template <class T>
  static std::vector<T> present(std::vector<T> tensors) {
    std::erase_if(tensors, [](const T& tensor) { return !tensor.type().present(); });
    return tensors;
  }

  /// With the operands as weights, named by their positions.
  jagrec::Exported<B> loss_of(const Tensors& weights) const {
    jagrec::GraphBuilder<B> builder(ops_);
    std::vector<Value> operands;
    for (const AnyTensor<>& weight : weights) {
      operands.push_back(
          weight.type().present() ? builder.parameters(text(operands.size()), jagrec::to(weight, backend_)) : Value());
    }
    auto loss = jagrec::full({}, 0.0F, builder.backend());
    const std::vector<Value> outputs = builder.call(call_.op, operands, call_.attributes.record());
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].dtype() != DType::float32) continue;
      const auto weighting =
          jagrec::freeze(jagrec::to(wave(call_.outputs[i].shape(), static_cast<double>(i + 1)), backend_));
      loss = loss + sum(outputs[i].template as<float>() * builder.parameters(text("weighting", i), weighting));
    }
    return builder.finish(loss);
  }

  const Call& call_;
  B backend_;
  jagrec::OpTable<B> ops_ = jagrec::builtin_ops<B>();
  jagrec::GradientRules<B> rules_ = jagrec::builtin_gradient_rules<B>();
};

/// Ops whose attributes hold a size of their operands.
inline bool needs_static_sizes(std::string_view op) {
  return op.find("embedding") != std::string_view::npos || op == "pairwise_interaction" || op == "jagrec.map_ids";
}

template <class B>
void check_every_op(const B& backend) {
  auto calls = recorded_calls();
  const std::vector<jagrec::OpSchema> schemas = jagrec::builtin_ops<B>().schemas();
  CHECK(calls.size() == schemas.size());
  for (const jagrec::OpSchema& schema : schemas) {
    const std::string op(schema.name);
    CAPTURE(op);
    CHECK(!schema.summary.empty());
    CHECK_MESSAGE(!calls[op].empty(), "record a call of this op: tests/torchrec/record ops.jsonl");
    // The rule of `deduplicate` only says that it has no gradient.
    if (schema.has_gradient && op != "deduplicate") CHECK(std::ranges::any_of(calls[op], &Call::is_smooth));
    for (std::size_t number = 0; number < calls[op].size(); ++number) {
      CAPTURE(number);
      const Call& call = calls[op][number];
      const CallChecker<B> checker(call, backend);
      checker.check_outputs(/*is_symbolic=*/false, /*through_file=*/false);
      checker.check_outputs(!needs_static_sizes(op), /*through_file=*/true);
      if (!call.gradients.empty()) checker.check_gradients();
    }
  }
}

}  // namespace test::ops
