#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/formats/elements.hpp"
#include "jagrec/graph/op.hpp"

namespace jagrec::detail {

/// A tensor whose elements are in the graph: one that a model makes in its forward.
class TensorConstant {
 public:
  static constexpr std::string_view name = "jagrec.tensor";
  static constexpr std::string_view summary = "A constant tensor, with its `values` in row-major order.";
  static constexpr OpTraits traits{.is_pure = true};

  struct Attributes {
    DType dtype = DType::float32;
    Shape shape = Shape::empty_vector();
    Attribute values{Keys()};
    JAGREC_FIELDS(dtype, shape, values)
  };

  /// Copies a contiguous tensor of the host's.
  explicit TensorConstant(const TensorRef& tensor) : TensorConstant(static_cast<const TensorType&>(tensor)) {
    Cpu().copy_rows(elements_.data(), tensor.address, 1, tensor.bytes(), 0);
  }

  [[gnu::cold]] explicit TensorConstant(const Attributes& attributes) : TensorConstant(checked_type(attributes)) {
    for (Index i = 0; const Attribute& value : attributes.values.list()) {
      if (is_floating(type_.dtype)) {
        const auto number = from_attribute<double>(value);
        store(&number, DType::float64, i++);
      } else {
        const Index number = value.integer();
        store(&number, DType::int64, i++);
      }
    }
  }

  [[gnu::cold]] Attributes attributes() const {
    Attribute::List values;
    for (Index i = 0; i < type_.shape.numel(); ++i) {
      values.push_back(is_floating(type_.dtype) ? to_attribute(load_double(elements(), i, type_.dtype))
                                                : Attribute(load_integer(elements(), i, type_.dtype)));
    }
    return {type_.dtype, type_.shape, Attribute(std::move(values))};
  }

  const void* elements() const { return elements_.data(); }

  void infer(const Signature& types) const {
    types.expect_operands(0);
    types.add_output(type_);
  }

 private:
  explicit TensorConstant(const TensorType& type) : type_(type), elements_(type.bytes()) {}

  static TensorType checked_type(const Attributes& attributes) {
    const TensorType type{attributes.dtype, attributes.shape};
    const Index count = std::ssize(attributes.values.list());
    if (!type.present() || count != type.shape.numel()) fail(name, "expected the values of ", type, ", got ", count);
    return type;
  }

  void store(const void* number, DType dtype, Index position) {
    if (overflows_at(number, 0, dtype, type_.dtype)) {
      reject_overflow(name, type_.dtype, load_double(number, 0, dtype), position);
    }
    convert_element(number, 0, dtype, elements_.data(), position, type_.dtype);
  }

  TensorType type_;
  std::vector<std::byte> elements_;
};

template <Eager B>
void kernel(const TensorConstant& op, const B& backend, const KernelCall& call) {
  if constexpr (Queued<B>) {
    backend.copy_from_host(call.outputs[0].address, op.elements(), call.outputs[0].bytes());
  } else {
    backend.copy_rows(call.outputs[0].address, op.elements(), 1, call.outputs[0].bytes(), 0);
  }
}

}  // namespace jagrec::detail
