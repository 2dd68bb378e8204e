#include "leaf_api.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <exception>
#include <jagrec/interop/dlpack.hpp>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "leaves.hpp"

/// A LeafOp, and what JagrecOpInfo points into.
struct JagrecOp {
  explicit JagrecOp(jagrec::LeafOp<> op)
      : leaf(std::move(op)),
        input_spec(jagrec::serialize(leaf.input_spec())),
        output_spec(jagrec::serialize(leaf.output_spec())),
        output_count(leaf.output_spec().leaf_count()) {
    for (const std::string& name : leaf.parameters().keys()) parameter_names.push_back(name.c_str());
  }

  jagrec::LeafOp<> leaf;
  std::string input_spec;
  std::string output_spec;
  std::size_t output_count;
  std::vector<const char*> parameter_names;
};

namespace {

constexpr auto dtype_names = enum_names(jagrec::DType{});
static_assert(std::size(JagrecType{}.sizes) == jagrec::Shape::max_rank);

/// Turns what `body` throws into a message. That allocates nothing, so it can report a lack of memory too.
template <class Body>
const char* guarded(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::array<char, 4096> message;
    std::snprintf(message.data(), message.size(), "%s", error.what());
    return message.data();
  } catch (...) {
    return "jagrec: a module threw something other than a std::exception";
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) throw std::invalid_argument(std::string("jagrec: expected ") + name + ", got NULL");
  return pointer;
}

template <class T>
std::span<T> array_of(T* first, std::size_t count, const char* name) {
  return {count == 0 ? first : required(first, name), count};
}

template <class T>
std::span<T> outputs_of(const JagrecOp* op, T* first, std::size_t count) {
  if (count != required(op, "an op")->output_count) {
    throw std::invalid_argument("jagrec: expected room for " + std::to_string(op->output_count) + " outputs, got " +
                                std::to_string(count));
  }
  return array_of(first, count, "outputs");
}

jagrec::TensorType from_c(const JagrecType& type) {
  if (type.dtype == nullptr) return {};
  const auto* name = std::ranges::find(dtype_names, type.dtype);
  if (name == dtype_names.end()) throw std::invalid_argument(std::string("jagrec: no tensor holds ") + type.dtype);
  if (type.rank < 0 || type.rank > jagrec::Shape::max_rank) {
    throw std::invalid_argument("jagrec: expected 0 to 4 dimensions, got " + std::to_string(type.rank));
  }
  return {static_cast<jagrec::DType>(name - dtype_names.begin()), jagrec::Shape(std::span(type.sizes, type.rank))};
}

std::vector<jagrec::TensorType> from_c(const JagrecType* first, std::size_t count) {
  std::vector<jagrec::TensorType> types;
  for (const JagrecType& type : array_of(first, count, "inputs")) types.push_back(from_c(type));
  return types;
}

JagrecType to_c(const jagrec::TensorType& type) {
  static const std::vector<std::string> terminated_names(dtype_names.begin(), dtype_names.end());
  JagrecType result{terminated_names.at(static_cast<std::size_t>(type.dtype)).c_str(), type.shape.rank(), {}};
  std::ranges::copy(type.shape, result.sizes);
  return result;
}

/// Takes all the tensors over. If one is refused, those before it go with the vector, and those after it are released.
std::vector<jagrec::AnyTensor<>> adopt(std::span<DLManagedTensorVersioned* const> managed) {
  std::vector<jagrec::AnyTensor<>> tensors;
  auto next = managed.begin();
  try {
    while (next != managed.end()) {
      DLManagedTensorVersioned* tensor = *next++;
      tensors.push_back(tensor == nullptr ? jagrec::AnyTensor<>() : jagrec::from_dlpack(tensor));
    }
  } catch (...) {
    std::for_each(next, managed.end(), jagrec_tensor_release);
    throw;
  }
  return tensors;
}

/// Hands over all the tensors, or none.
void hand_over(const std::vector<jagrec::AnyTensor<>>& tensors, std::span<DLManagedTensorVersioned*> outputs) {
  using Owned = std::unique_ptr<DLManagedTensorVersioned, decltype(&jagrec_tensor_release)>;
  std::vector<Owned> owned;
  owned.reserve(tensors.size());
  for (const jagrec::AnyTensor<>& tensor : tensors) owned.emplace_back(to_dlpack(tensor), jagrec_tensor_release);
  std::ranges::transform(owned, outputs.begin(), &Owned::release);
}

}  // namespace

const char* jagrec_op_create(const char* metadata, const char* input_spec, const JagrecType* inputs, size_t input_count,
                             JagrecOp** op) {
  return guarded([&] {
    required(op, "room for an op");
    const auto spec = jagrec::deserialize<jagrec::pytree::Spec>(required(input_spec, "a spec"));
    *op = new JagrecOp(
        jagrec::python::leaves().make_op(required(metadata, "metadata"), spec, from_c(inputs, input_count)));
  });
}

void jagrec_op_destroy(JagrecOp* op) { delete op; }

const char* jagrec_op_info(const JagrecOp* op, JagrecOpInfo* info) {
  return guarded([&] {
    required(op, "an op");
    *required(info, "room for its info") = {.metadata = op->leaf.metadata().c_str(),
                                            .input_spec = op->input_spec.c_str(),
                                            .output_spec = op->output_spec.c_str(),
                                            .output_count = op->output_count,
                                            .parameter_count = op->parameter_names.size(),
                                            .parameter_names = op->parameter_names.data()};
  });
}

const char* jagrec_op_infer(const JagrecOp* op, const JagrecType* inputs, size_t input_count, JagrecType* outputs,
                            size_t output_count) {
  return guarded([&] {
    const auto room = outputs_of(op, outputs, output_count);
    std::ranges::transform(op->leaf.infer(from_c(inputs, input_count)), room.begin(), to_c);
  });
}

const char* jagrec_op_run(const JagrecOp* op, DLManagedTensorVersioned* const* inputs, size_t input_count,
                          DLManagedTensorVersioned** outputs, size_t output_count) {
  return guarded([&] {
    // First, so that the inputs are released whatever else is wrong.
    const auto tensors = adopt(array_of(inputs, input_count, "inputs"));
    const auto room = outputs_of(op, outputs, output_count);
    hand_over(op->leaf.run(tensors), room);
  });
}

void jagrec_tensor_release(DLManagedTensorVersioned* tensor) {
  if (tensor != nullptr && tensor->deleter != nullptr) tensor->deleter(tensor);
}
