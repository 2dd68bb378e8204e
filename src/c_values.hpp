#pragma once

// Between the structs of <jagrec/jagrec.h> and the library's values.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/jagrec.h"
#include "jagrec/ops/cast.hpp"
#include "jagrec/runtime/ports.hpp"

namespace jagrec::detail {

static_assert(JAGREC_MAX_RANK == Shape::rank_limit && JAGREC_BOOL + 1 == enum_names(DType{}).size());
static_assert(JAGREC_KEYED_TENSOR + 1 == enum_names(ValueKind{}).size());

inline jagrec_array to_c(const TensorType& type, const void* data = nullptr) {
  jagrec_array array{static_cast<std::int32_t>(type.dtype), type.shape.rank(), {}, data};
  std::copy(type.shape.begin(), type.shape.end(), array.sizes);
  return array;
}

/// A view of the caller's memory. `what` names it in errors.
inline AnyTensor<Cpu> from_c(std::string_view what, const jagrec_array& array, const Cpu& cpu) {
  if (array.dtype == JAGREC_NONE) return {};
  if (array.dtype < 0 || array.dtype > JAGREC_BOOL) fail(what, "expected a jagrec_dtype, got ", array.dtype);
  if (array.rank < 0 || array.rank > JAGREC_MAX_RANK) fail(what, "expected a rank of 0 to 8, got ", array.rank);
  const TensorType type{static_cast<DType>(array.dtype), Shape(std::span(array.sizes, array.rank))};
  if (type.shape.numel() == dynamic) fail(what, "expected sizes of 0 or more, got ", type.shape);
  if (type.bytes() > 0 && array.data == nullptr) fail(what, "expected the elements of ", type, ", got a null pointer");
  if (type.bytes() > 0 && reinterpret_cast<std::uintptr_t>(array.data) % size_of(type.dtype) != 0) {
    fail(what, "expected elements that are aligned to ", size_of(type.dtype), " bytes");
  }
  return {{.type = type, .address = const_cast<void*>(array.data), .read_only = true}, cpu};
}

/// Offsets, lengths, strides or inverse indices.
inline AnyTensor<Cpu> sizes_from_c(std::string_view what, const jagrec_array& array, const Cpu& cpu) {
  AnyTensor<Cpu> sizes = from_c(what, array, cpu);
  if (sizes.type().present() && sizes.dtype() != DType::int32 && sizes.dtype() != DType::int64)
    fail(what, "expected int32 or int64, got ", sizes.type());
  return sizes;
}

/// The port's own if they are the same, which a program then compares in constant time.
inline Keys keys_from_c(const jagrec_value& value, const Port& port) {
  if (value.key_count < 0 || (value.key_count > 0 && value.keys == nullptr)) {
    fail("keys", "expected ", value.key_count, " keys, got none");
  }
  const std::span names(value.keys, value.key_count);
  if (std::ranges::count(names, nullptr) > 0) fail("keys", "expected strings, got a null pointer");
  if (std::equal(names.begin(), names.end(), port.keys.begin(), port.keys.end())) return port.keys;
  return std::vector<std::string>(names.begin(), names.end());
}

inline void bags_from_c(const jagrec_value& value, const Cpu& cpu, ValueParts<Cpu>& parts) {
  const bool is_keyed = parts.kind == ValueKind::keyed_jagged_tensor;
  const Index key_count = is_keyed ? parts.keys.size() : 1;
  const AnyTensor<Cpu> offsets = sizes_from_c("offsets", value.offsets, cpu);
  const AnyTensor<Cpu> lengths = sizes_from_c("lengths", value.lengths, cpu);
  if (offsets.type().present() == lengths.type().present()) {
    fail("offsets", "expected either offsets or lengths, got ", offsets.type().present() ? "both" : "neither");
  }
  parts.slots[JaggedSlot::weights] = from_c("weights", value.weights, cpu);
  AnyTensor<Cpu>& own = parts.slots[JaggedSlot::offsets];
  if (offsets.type().present()) {
    with_id_type(offsets.dtype(), [&]<class T>(T /*tag*/) { own = with_leading_zero(offsets.as<T>()); });
  } else if (lengths.dtype() == DType::int32) {
    own = offsets_from(flat_lengths(lengths.as<std::int32_t>(), key_count), parts.slots[JaggedSlot::values].type())
              .stored();
  } else {
    own = offsets_from(flat_lengths(lengths.as<Index>(), key_count));
  }
  if (is_keyed) {
    parts.slots[JaggedSlot::strides] = sizes_from_c("stride_per_key_per_rank", value.stride_per_key_per_rank, cpu);
    parts.slots[JaggedSlot::inverse] = sizes_from_c("inverse_indices", value.inverse_indices, cpu);
    for (AnyTensor<Cpu>& sizes : std::span(parts.slots).subspan(JaggedSlot::strides)) {
      if (sizes.type().present()) sizes = widened(sizes);
    }
  }
  std::array<const AnyTensor<Cpu>*, JaggedSlot::count> present{};
  for (std::size_t slot = 0; slot < present.size(); ++slot) {
    if (parts.slots[slot].type().present()) present[slot] = &parts.slots[slot];
  }
  check_batch<Cpu>(is_keyed ? keyed_jagged_type : jagged_type, present, key_count);
}

inline AnyValue<Cpu> from_c(const jagrec_value& value, const Port& port, const Cpu& cpu) try {
  if (value.kind < 0 || value.kind > JAGREC_KEYED_TENSOR)
    fail("kind", "expected a jagrec_value_kind, got ", value.kind);
  AnyValue<Cpu> result;
  ValueParts<Cpu>& parts = ValueAccess::parts(result);
  parts.kind = static_cast<ValueKind>(value.kind);
  if (parts.kind != port.kind) fail("kind", "expected ", port.kind, ", got ", parts.kind);
  parts.slots[JaggedSlot::values] = from_c("values", value.values, cpu);
  if (!result.values().type().present()) fail("values", "expected an array, got JAGREC_NONE");
  if (value.kind >= JAGREC_KEYED_JAGGED_TENSOR) parts.keys = keys_from_c(value, port);
  if (parts.kind == ValueKind::keyed_tensor) {
    if (value.key_count > 0 && value.widths == nullptr) fail("widths", "expected one for each key, got a null pointer");
    parts.layout =
        ColumnLayout({parts.keys, {value.widths, value.widths + value.key_count}, value.keys_divide_rows != 0 ? 0 : 1});
    parts.layout->expect_values(result.values().type());
  } else if (parts.kind != ValueKind::tensor) {
    bags_from_c(value, cpu, parts);
  }
  return result;
} catch (const Error& error) {
  fail(error.kind(), "run", "at ", port.name, ", ", error.what());
}

/// The C form of a program's inputs or outputs. It points into those ports.
class CPorts {
 public:
  CPorts(const CPorts&) = delete;
  CPorts& operator=(const CPorts&) = delete;

  explicit CPorts(const std::vector<Port>& ports) : keys_(ports.size()), are_required_(ports.size()) {
    for (std::size_t i = 0; i < ports.size(); ++i) {
      const Port& port = ports[i];
      for (const std::string& key : port.keys) {
        keys_[i].push_back(key.c_str());
        are_required_[i].push_back(port.required_keys.contains(key) ? 1 : 0);
      }
      jagrec_value traced{};
      traced.name = port.name.c_str();
      traced.kind = static_cast<std::int32_t>(port.kind);
      traced.values = to_c({port.dtype, port.sizes.to_shape()});
      if (port.is_weighted) traced.weights = to_c({DType::float32, {dynamic}});
      traced.key_count = port.keys.size();
      traced.keys = keys_[i].data();
      traced.widths = port.widths.data();
      traced.keys_divide_rows = port.key_dim == 0 ? 1 : 0;
      ports_.push_back({traced, are_required_[i].data(), port.is_optional ? 1 : 0});
    }
  }

  const std::vector<jagrec_port>& list() const { return ports_; }

 private:
  std::vector<std::vector<const char*>> keys_;
  std::vector<std::vector<std::uint8_t>> are_required_;
  std::vector<jagrec_port> ports_;
};

/// It points into `value`, whose tensors are first copied if they are the caller's own memory, passed on by the model.
inline jagrec_value to_c(AnyValue<Cpu>& value, const jagrec_port& port) {
  jagrec_value result = port.traced;
  jagrec_array* const arrays[] = {&result.values, &result.weights, &result.offsets, &result.stride_per_key_per_rank,
                                  &result.inverse_indices};
  for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
    AnyTensor<Cpu>& tensor = ValueAccess::parts(value).slots[slot];
    if (tensor.type().present() && !state_of(tensor).owner) tensor = tensor.clone();
    *arrays[slot] = to_c(tensor.type(), state_of(tensor).address);
  }
  return result;
}

}  // namespace jagrec::detail
