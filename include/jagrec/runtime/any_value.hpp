#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "jagrec/sparse/keyed_jagged_tensor.hpp"
#include "jagrec/sparse/keyed_tensor.hpp"

namespace jagrec {

/// The four things that a program takes and gives.
enum class ValueKind : std::uint8_t { tensor, jagged_tensor, keyed_jagged_tensor, keyed_tensor };

/// The name of each ValueKind, in order.
constexpr auto enum_names(ValueKind /*tag*/) {
  return std::to_array<std::string_view>({"tensor", "JaggedTensor", "KeyedJaggedTensor", "KeyedTensor"});
}

namespace detail {

template <Eager B>
struct ValueParts {
  ValueKind kind = ValueKind::tensor;
  std::array<AnyTensor<B>, JaggedSlot::count> slots{};
  Keys keys{};
  std::optional<ColumnLayout> layout{};  // Of a KeyedTensor.
};

struct ValueAccess {
  static auto& parts(auto& value) { return value.parts_; }
};

}  // namespace detail

/// One input or output of a program, whose kind and element type are known at run time. Like those types, it is a
/// handle. The default value is an input that is left out.
template <Eager B = Cpu>
class AnyValue {
 public:
  AnyValue() = default;
  JAGREC_OUT_OF_LINE_HANDLE(AnyValue)

  template <std::derived_from<AnyTensor<B>> T>
  AnyValue(const T& tensor) {
    parts_.slots[0] = tensor;
  }

  template <Element T>
  AnyValue(const JaggedTensor<T, B>& jagged) {
    set_bags(ValueKind::jagged_tensor, detail::JaggedAccess::parts(jagged));
  }

  template <Element T>
  AnyValue(const KeyedJaggedTensor<T, B>& batch) {
    set_bags(ValueKind::keyed_jagged_tensor, detail::JaggedAccess::parts(batch));
    parts_.keys = batch.keys();
  }

  template <Element T>
  AnyValue(const KeyedTensor<T, B>& keyed) {
    parts_.kind = ValueKind::keyed_tensor;
    parts_.slots[0] = keyed.values();
    parts_.keys = keyed.keys();
    parts_.layout = pytree::traits<KeyedTensor<T, B>>::context(keyed);
  }

  ValueKind kind() const { return parts_.kind; }

  /// The tensor itself, or the values of the other kinds. It is absent in the default value.
  const AnyTensor<B>& values() const& { return parts_.slots[0]; }
  AnyTensor<B> values() const&& { return values(); }

  /// The same value as a Tensor, JaggedTensor, KeyedJaggedTensor or KeyedTensor. Throws if it is another, or holds
  /// another element type.
  template <class T>
  T as() const {
    using detail::JaggedSlot;
    if constexpr (detail::TensorLeaf<T>) {
      expect_kind(detail::tensor_type);
      return T(values());
    } else {
      using Traits = pytree::traits<T>;
      using Values = decltype(std::declval<T>().values());
      expect_kind(Traits::name);
      const auto sizes = [&](Index slot) { return detail::if_present<Index>(parts_.slots[slot]); };
      const auto offsets = [&] { return detail::widened(parts_.slots[JaggedSlot::offsets]); };
      const auto weights = detail::if_present<float>(parts_.slots[JaggedSlot::weights]);
      if constexpr (Traits::name == detail::jagged_type) {
        return Traits::assemble({}, Values(values()), weights, {}, offsets());
      } else if constexpr (Traits::name == detail::keyed_jagged_type) {
        return Traits::assemble(parts_.keys, Values(values()), weights, {}, offsets(), sizes(JaggedSlot::strides),
                                sizes(JaggedSlot::inverse));
      } else {
        return Traits::assemble(*parts_.layout, Values(values()));
      }
    }
  }

 private:
  friend detail::ValueAccess;

  template <Element T>
  void set_bags(ValueKind kind, const detail::JaggedParts<T, B>& bags) {
    using detail::JaggedSlot;
    parts_.kind = kind;
    parts_.slots[JaggedSlot::values] = bags.values;
    parts_.slots[JaggedSlot::offsets] = bags.offsets.stored();
    if (bags.weights) parts_.slots[JaggedSlot::weights] = *bags.weights;
    if (bags.strides) parts_.slots[JaggedSlot::strides] = *bags.strides;
    if (bags.inverse) parts_.slots[JaggedSlot::inverse] = *bags.inverse;
  }

  void expect_kind(std::string_view name) const {
    if (name != enum_names(kind())[static_cast<std::size_t>(kind())]) {
      detail::fail("AnyValue", "expected a ", name, ", got a ", kind());
    }
  }

  detail::ValueParts<B> parts_;
};

}  // namespace jagrec
