#pragma once

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "jagrec/core/tensor.hpp"

// Tensors to and from other frameworks, without a copy. It needs DLPack's header, version 1.0 or newer.
namespace jagrec {
namespace detail {

static_assert(DLPACK_MAJOR_VERSION == 1, "jagrec needs the header of DLPack 1.x");

inline constexpr std::string_view from_dlpack_name = "from_dlpack";

constexpr DLDataType dlpack_type(DType dtype) {
  DLDataTypeCode code = is_floating(dtype) ? kDLFloat : kDLInt;
  if (dtype == DType::bfloat16) code = kDLBfloat;
  if (dtype == DType::uint8) code = kDLUInt;
  if (dtype == DType::boolean) code = kDLBool;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

inline DType dtype_from_dlpack(const DLDataType& type) {
  for (std::size_t number = 1; number < enum_names(DType{}).size(); ++number) {
    const DLDataType known = dlpack_type(static_cast<DType>(number));
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) return static_cast<DType>(number);
  }
  fail(from_dlpack_name, "expected floats of 16 to 64 bits, int32, int64, int8, uint8 or bool, got type code ",
       +type.code, " with ", +type.bits, " bits and ", type.lanes, " lanes");
}

template <Eager B>
DLDevice dlpack_device([[maybe_unused]] const B& backend) {
  if constexpr (Queued<B>) return {kDLCUDA, backend.device()};
  return {kDLCPU, 0};
}

/// What TensorState calls the row stride. The stride of a dimension of size 1 means nothing, and nor do any if there
/// are no elements.
inline Index row_stride_from_dlpack(const Shape& shape, const std::int64_t* strides) {
  if (strides == nullptr || shape.numel() == 0) return 0;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (shape[axis] == 1 || strides[axis] == shape.numel(axis + 1)) continue;
    if (axis == 0 && shape.rank() == 2 && strides[0] > shape[1]) return Shape{shape[0], strides[0]}[1];
    fail(from_dlpack_name, "expected a row-major tensor or a view of a matrix's columns, got a stride of ",
         strides[axis], " in dimension ", axis, " of ", shape, "; make it contiguous");
  }
  return 0;
}

inline TensorState state_from_dlpack(const DLTensor& tensor) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    fail(from_dlpack_name, "expected a shape, got none for ", tensor.ndim, " dimensions");
  }
  const Shape shape = on_behalf_of(from_dlpack_name, [&] { return Shape(std::span(tensor.shape, tensor.ndim)); });
  if (shape.numel() == dynamic) fail(from_dlpack_name, "expected sizes of 0 or more, got -1");
  TensorState state{.type = {dtype_from_dlpack(tensor.dtype), shape},
                    .row_stride = row_stride_from_dlpack(shape, tensor.strides)};
  if (shape.numel() == 0) return state;
  if (tensor.data == nullptr) fail(from_dlpack_name, "expected the elements of ", state.type, ", got a null pointer");
  state.address = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  if (std::bit_cast<std::uintptr_t>(state.address) % size_of(state.type.dtype) != 0) {
    fail(from_dlpack_name, "expected ", state.type.dtype, " aligned to ", size_of(state.type.dtype), " bytes");
  }
  return state;
}

/// What a consumer's DLManagedTensorVersioned points into.
struct DLPackExport {
  DLManagedTensorVersioned managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): to_dlpack fills it.
  std::shared_ptr<void> owner{};
  std::array<std::int64_t, Shape::rank_limit> shape{};
  std::array<std::int64_t, Shape::rank_limit> strides{};
};

}  // namespace detail

/// A DLPack tensor on the same elements, which it keeps alive until the consumer calls its deleter. A borrowed tensor
/// is marked read-only, and lives no longer than what it borrows. On a GPU nothing waits: the elements are ready in the
/// order of `tensor.backend().stream()`. Throws for a tensor that is absent or deferred.
template <Eager B>
[[nodiscard]] DLManagedTensorVersioned* to_dlpack(const AnyTensor<B>& tensor) {
  if (!tensor.type().present() || tensor.is_deferred()) {
    detail::fail("to_dlpack", "expected elements, got ", tensor.is_deferred() ? "a deferred " : "", tensor.type());
  }
  const detail::TensorState& state = detail::state_of(tensor);
  auto exported = std::make_unique<detail::DLPackExport>();
  exported->owner = state.owner;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    exported->shape[axis] = tensor.size(axis);
    exported->strides[axis] = std::max<Index>(tensor.shape().numel(axis + 1), 1);
  }
  if (!tensor.is_contiguous()) exported->strides[0] = state.row_stride;

  DLManagedTensorVersioned& managed = exported->managed;
  managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed.deleter = [](DLManagedTensorVersioned* self) {
    delete static_cast<detail::DLPackExport*>(self->manager_ctx);
  };
  managed.flags = state.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  managed.dl_tensor = {tensor.numel() > 0 ? state.address : nullptr,
                       detail::dlpack_device(tensor.backend()),
                       tensor.rank(),
                       detail::dlpack_type(tensor.dtype()),
                       exported->shape.data(),
                       exported->strides.data(),
                       0};
  managed.manager_ctx = exported.release();
  return &managed;
}

/// A tensor on the producer's elements. It takes `managed` over even if it throws: the deleter is called once, when the
/// last handle or view goes, on that thread. A read-only tensor stays so. On a GPU, the producer must have made the
/// elements ready for `backend.stream()`, and must not reuse them before the work queued there is done.
///
/// Throws for another major version, another device than the backend's, an element type that tensors cannot hold, or
/// strides other than those of a row-major tensor or a view of columns.
template <Eager B = Cpu>
AnyTensor<B> from_dlpack(DLManagedTensorVersioned* managed, const B& backend = {}) {
  constexpr std::string_view name = detail::from_dlpack_name;
  if (managed == nullptr) detail::fail(name, "expected a tensor, got a null pointer");
  const std::shared_ptr<DLManagedTensorVersioned> owner(managed, [](DLManagedTensorVersioned* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    detail::fail(name, "expected DLPack version ", DLPACK_MAJOR_VERSION, ", got ", managed->version.major);
  }
  const DLDevice own = detail::dlpack_device(backend);
  const DLDevice given = managed->dl_tensor.device;
  const bool is_pinned = own.device_type == kDLCPU && given.device_type == kDLCUDAHost;
  if (!is_pinned && (given.device_type != own.device_type || given.device_id != own.device_id)) {
    detail::fail(name, "expected device ", own.device_id, " of type ", static_cast<int>(own.device_type),
                 ", the backend's, got device ", given.device_id, " of type ", static_cast<int>(given.device_type));
  }
  detail::TensorState state = detail::state_from_dlpack(managed->dl_tensor);
  state.owner = owner;
  state.read_only = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  return {state, backend};
}

}  // namespace jagrec
