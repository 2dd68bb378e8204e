#pragma once

// Between a program's values and the tuples that jagrec/_values.py calls Parts.

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "arrays.hpp"

namespace jagrec::python {

inline nb::list to_list(const Keys& keys) {
  nb::list list;
  for (const std::string& key : keys) list.append(key);
  return list;
}

/// A value for each port, over Python's own arrays. It is made and destroyed under the GIL.
class BorrowedValues {
 public:
  /// `given` has Parts for each port, or None for one that is left out.
  BorrowedValues(const nb::list& given, const std::vector<Port>& ports, const Cpu& cpu) : values_(ports.size()) {
    if (given.size() != ports.size()) detail::fail("run", "expected ", ports.size(), " values, got ", given.size());
    for (std::size_t i = 0; i < ports.size(); ++i) {
      if (!given[i].is_none()) values_[i] = read(nb::cast<nb::tuple>(given[i]), ports[i], cpu);
    }
  }

  const std::vector<AnyValue<>>& values() const { return values_; }

 private:
  AnyValue<> read(const nb::tuple& parts, const Port& port, const Cpu& cpu) {
    jagrec_value value{};
    value.kind = static_cast<std::int32_t>(port.kind);
    std::size_t field = 0;
    for (jagrec_array* array : {&value.values, &value.weights, &value.offsets, &value.lengths,
                                &value.stride_per_key_per_rank, &value.inverse_indices}) {
      const nb::object item = parts[field++];
      if (!item.is_none()) *array = to_c(arrays_.emplace_back(nb::cast<Array>(item)));
    }
    std::vector<const char*> keys;
    for (const nb::handle key : nb::object(parts[field++])) keys.push_back(nb::cast<const char*>(key));
    const auto widths = nb::cast<std::vector<Index>>(parts[field++]);
    value.key_count = std::ssize(keys);
    value.keys = keys.data();
    value.widths = widths.size() == keys.size() ? widths.data() : nullptr;
    value.keys_divide_rows = nb::cast<int>(parts[field]) == 0 ? 1 : 0;

    AnyValue<> result = detail::from_c(value, port, cpu);
    AnyTensor<Cpu>& values = detail::ValueAccess::parts(result).slots[detail::JaggedSlot::values];
    if (port.dtype == DType::bfloat16) values = detail::converted(values, DType::bfloat16);
    return result;
  }

  std::vector<Array> arrays_;
  std::vector<AnyValue<>> values_;
};

/// Gives a value memory of its own, so that Python may keep it and write to it. It needs no GIL.
inline void copy_for_numpy(AnyValue<>& value) {
  for (AnyTensor<Cpu>& tensor : detail::ValueAccess::parts(value).slots) {
    if (tensor.type().present()) tensor = copy_for_numpy(tensor);
  }
}

/// The Parts of a value that has been through `copy_for_numpy`.
inline nb::tuple to_parts(const AnyValue<>& value) {
  using detail::JaggedSlot;
  const detail::ValueParts<Cpu>& parts = detail::ValueAccess::parts(value);
  const auto array = [&](Index slot) { return to_numpy(parts.slots[slot]); };
  return nb::make_tuple(array(JaggedSlot::values), array(JaggedSlot::weights), array(JaggedSlot::offsets), nb::none(),
                        array(JaggedSlot::strides), array(JaggedSlot::inverse), to_list(parts.keys),
                        parts.layout ? parts.layout->widths() : std::vector<Index>(),
                        parts.layout ? parts.layout->key_dim() : 1);
}

}  // namespace jagrec::python
