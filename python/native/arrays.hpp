#pragma once

// Between Python's arrays and tensors. NumPy has no bfloat16, so such numbers reach Python as float32.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "c_values.hpp"

namespace jagrec::python {

namespace nb = nanobind;

/// Any object with DLPack or the buffer protocol, which this keeps alive.
using Array = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

inline nb::dlpack::dtype dlpack_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = Code::Int;
  if (detail::is_floating(dtype)) code = dtype == DType::bfloat16 ? Code::Bfloat : Code::Float;
  if (dtype == DType::uint8) code = Code::UInt;
  if (dtype == DType::boolean) code = Code::Bool;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

/// The value of an enum that has this name.
template <class Enum>
Enum named(const std::string& name) {
  constexpr auto names = enum_names(Enum{});
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) detail::fail("jagrec", "expected the name of a type, got ", name);
  return static_cast<Enum>(found - names.begin());
}

/// It points into `array`.
inline jagrec_array to_c(const Array& array) {
  jagrec_array described{JAGREC_BOOL, static_cast<std::int32_t>(array.ndim()), {}, array.data()};
  while (dlpack_type(static_cast<DType>(described.dtype)) != array.dtype()) {
    if (--described.dtype == JAGREC_NONE) detail::fail("array", "expected one of jagrec's element types, got another");
  }
  // `from_c` refuses a greater rank.
  std::copy_n(array.shape_ptr(), std::min<std::size_t>(array.ndim(), JAGREC_MAX_RANK), described.sizes);
  return described;
}

/// It borrows from `array`.
inline AnyTensor<Cpu> to_tensor(const Array& array) { return detail::from_c("array", to_c(array), {}); }

/// A copy that `to_numpy` can take. It needs no GIL.
inline AnyTensor<Cpu> copy_for_numpy(const AnyTensor<Cpu>& tensor) {
  return tensor.dtype() == DType::bfloat16 ? detail::converted(tensor, DType::float32) : tensor.clone();
}

/// An array that shares a contiguous tensor's memory. If that is borrowed, it belongs to `lender`, and is read-only.
inline nb::object to_numpy(const AnyTensor<Cpu>& tensor, nb::handle lender = {}) {
  const detail::TensorState& state = detail::state_of(tensor);
  if (!state.type.present()) return nb::none();
  std::array<std::size_t, Shape::rank_limit> sizes{};
  std::copy(state.type.shape.begin(), state.type.shape.end(), sizes.begin());
  const auto rank = static_cast<std::size_t>(state.type.shape.rank());
  const nb::dlpack::dtype dtype = dlpack_type(state.type.dtype);
  if (!state.owner && lender) {
    return nb::ndarray<nb::numpy, nb::ro>(state.address, rank, sizes.data(), lender, nullptr, dtype).cast();
  }
  const nb::capsule owner(new std::shared_ptr<void>(state.owner),
                          [](void* share) noexcept { delete static_cast<std::shared_ptr<void>*>(share); });
  return nb::ndarray<nb::numpy>(state.address, rank, sizes.data(), owner, nullptr, dtype).cast();
}

}  // namespace jagrec::python
