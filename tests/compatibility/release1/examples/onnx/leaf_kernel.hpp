#pragma once

// The library is given ONNX Runtime's functions when it is loaded, so does not link them.
#define ORT_API_MANUAL_INIT
#include <onnxruntime/core/session/onnxruntime_cxx_api.h>

#include <cstddef>
#include <exception>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "examples/leaves.hpp"
#include "examples/onnx/element_types.hpp"
#include "examples/onnx/leaf_node.hpp"

namespace examples {

/// Runs `action`, and returns what it throws as a status: no exception may cross ONNX Runtime's C interface.
template <class Action>
OrtStatus* status_of(const Action& action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_FAIL, error.what());
  } catch (...) {
    return Ort::GetApi().CreateStatus(ORT_FAIL, "a leaf module threw something that is not a std::exception");
  }
}

/// In both, a size that is not known is -1.
inline jagrec::TensorType tensor_type(const auto& info) {
  return {element_type_from_onnx(info.GetElementType()).dtype, jagrec::Shape(info.GetShape())};
}

/// Appends, for each slot of `spec`, whether it holds a tensor.
inline void list_slots(const jagrec::pytree::Spec& spec, std::vector<bool>& slots) {
  if (spec.type == "tensor" || spec.type == "none") slots.push_back(spec.type == "tensor");
  for (const jagrec::pytree::Spec& child : spec.children) list_slots(child, slots);
}

/// A node's inputs, or their types, as a LeafOp takes them: with an absent one in each empty slot of `spec`.
template <class T>
std::vector<T> with_empty_slots(std::vector<T> inputs, const jagrec::pytree::Spec& spec) {
  std::vector<bool> slots;
  list_slots(spec, slots);
  for (std::size_t i = 0; i < slots.size() && i <= inputs.size(); ++i) {
    if (!slots[i]) inputs.insert(inputs.begin() + i, T());
  }
  return inputs;
}

/// Runs one leaf node. It never changes, so any number of runs may share it.
class LeafKernel {
 public:
  /// Rebuilds the node's module. Throws if that is unknown, or does not fit the node's inputs and outputs.
  explicit LeafKernel(const Ort::ConstKernelInfo& node) : op_(make_op(node)) {}

  /// Reads the inputs and the weights where they are, and copies the outputs into the runtime's tensors.
  OrtStatus* ComputeV2(OrtKernelContext* call) const noexcept {
    return status_of([&] {
      const Ort::KernelContext context(call);
      const std::vector<jagrec::AnyTensor<>> outputs = op_.run(borrow_inputs(context));
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        Ort::UnownedValue target = context.GetOutput(i, outputs[i].shape().begin(), outputs[i].rank());
        if (target != nullptr) outputs[i].copy_to(target.GetTensorMutableRawData());
      }
    });
  }

 private:
  static jagrec::LeafOp<> make_op(const Ort::ConstKernelInfo& node) {
    const auto spec = jagrec::deserialize<jagrec::pytree::Spec>(node.GetAttribute<std::string>(leaf_node::input_spec));
    std::vector<jagrec::TensorType> inputs(node.GetInputCount());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = tensor_type(node.GetInputTypeInfo(i).GetTensorTypeAndShapeInfo());
    }
    inputs = with_empty_slots(inputs, spec);
    jagrec::LeafOp<> op = leaves().make_op(node.GetAttribute<std::string>(leaf_node::metadata), spec, inputs);
    expect_outputs(node, op.infer(inputs));
    return op;
  }

  /// The runtime allocates each output with the element type that the file declares, which must be the one written.
  static void expect_outputs(const Ort::ConstKernelInfo& node, const std::vector<jagrec::TensorType>& outputs) {
    bool fits = node.GetOutputCount() == outputs.size();
    for (std::size_t i = 0; fits && i < outputs.size(); ++i) {
      fits = tensor_type(node.GetOutputTypeInfo(i).GetTensorTypeAndShapeInfo()).dtype == outputs[i].dtype;
    }
    if (fits) return;
    std::ostringstream message;
    message << node.GetNodeName() << ": expected it to declare its module's outputs:";
    for (const jagrec::TensorType& type : outputs) message << ' ' << type;
    throw std::runtime_error(message.str());
  }

  std::vector<jagrec::AnyTensor<>> borrow_inputs(const Ort::KernelContext& context) const {
    std::vector<jagrec::AnyTensor<>> inputs(context.GetInputCount());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Ort::ConstValue value = context.GetInput(i);
      const jagrec::TensorType type = tensor_type(value.GetTensorTypeAndShapeInfo());
      inputs[i] = element_type(type.dtype).borrow(value.GetTensorRawData(), type.shape);
    }
    // A lenient table adds to its count of bad ids, but an initializer must not be written.
    const jagrec::Keys& weights = op_.parameters().keys();
    for (jagrec::Index i = 0; i < weights.size(); ++i) {
      if (!weights[i].ends_with(".bad_id_count")) continue;
      jagrec::AnyTensor<>& count = inputs.at(inputs.size() - weights.size() + i);
      count = count.clone();
    }
    return with_empty_slots(std::move(inputs), op_.input_spec());
  }

  jagrec::LeafOp<> op_;
};

}  // namespace examples
