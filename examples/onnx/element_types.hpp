#pragma once

#include <array>
#include <cstdint>
#include <jagrec/core/tensor.hpp>
#include <stdexcept>
#include <string>

namespace examples {

/// An element type, as jagrec and ONNX each know it, and the way between its tensors and untyped memory.
struct ElementType {
  jagrec::DType dtype;
  /// Its TensorProto.DataType, which is also ONNX Runtime's ONNXTensorElementDataType.
  int onnx;
  /// A read-only tensor on the caller's elements.
  jagrec::AnyTensor<> (*borrow)(const void* elements, const jagrec::Shape& shape);
  /// The first element of a tensor of this type.
  const void* (*data)(const jagrec::AnyTensor<>& tensor);

  template <jagrec::Element T>
  static constexpr ElementType of(int onnx) {
    return {jagrec::dtype_of<T>, onnx,
            [](const void* elements, const jagrec::Shape& shape) -> jagrec::AnyTensor<> {
              const T* first = static_cast<const T*>(elements);
              return jagrec::Tensor<T>::borrow({first, first + shape.numel()}).reshape(shape);
            },
            [](const jagrec::AnyTensor<>& tensor) -> const void* { return tensor.as<T>().data(); }};
  }
};

inline constexpr std::array element_types{ElementType::of<float>(1),
                                          ElementType::of<std::uint8_t>(2),
                                          ElementType::of<std::int8_t>(3),
                                          ElementType::of<std::int32_t>(6),
                                          ElementType::of<std::int64_t>(7),
                                          ElementType::of<bool>(9),
                                          ElementType::of<jagrec::Float16>(10),
                                          ElementType::of<double>(11),
                                          ElementType::of<jagrec::BFloat16>(16)};

/// Throws for `DType::none`.
inline const ElementType& element_type(jagrec::DType dtype) {
  for (const ElementType& type : element_types) {
    if (type.dtype == dtype) return type;
  }
  throw std::invalid_argument("expected a tensor, got none");
}

/// Throws for a type that jagrec's tensors cannot hold.
inline const ElementType& element_type_from_onnx(int onnx) {
  for (const ElementType& type : element_types) {
    if (type.onnx == onnx) return type;
  }
  throw std::invalid_argument("expected floats of 16 to 64 bits, int32, int64 or uint8, got ONNX's element type " +
                              std::to_string(onnx));
}

}  // namespace examples
