#pragma once

#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/core/function_ref.hpp"
#include "jagrec/core/shape.hpp"
#include "jagrec/pytree/attribute.hpp"
#include "jagrec/pytree/fields.hpp"

namespace jagrec::detail {

template <class T, template <class...> class Template>
inline constexpr bool is_instance = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool is_instance<Template<Arguments...>, Template> = true;

/// Turns plain C++ values into Attributes and back. `decode` throws for an Attribute that `encode` could not give.
template <class T>
struct Codec {
  static_assert(sizeof(T) == 0,
                "a spec or an op cannot store this type: use numbers, enums, strings, Keys, vectors, optionals and "
                "structs with JAGREC_FIELDS");
};

template <class T>
Attribute to_attribute(const T& value) {
  return Codec<T>::encode(value);
}

template <class T>
T from_attribute(const Attribute& attribute) {
  return Codec<T>::decode(attribute);
}

template <>
struct Codec<Attribute> {
  static Attribute encode(const Attribute& value) { return value; }
  static Attribute decode(const Attribute& attribute) { return attribute; }
};

template <>
struct Codec<bool> {
  static Attribute encode(bool value) { return Attribute(value); }
  static bool decode(const Attribute& attribute) { return attribute.boolean(); }
};

/// A std::uint64_t is stored as the signed integer with the same bits.
template <std::integral T>
struct Codec<T> {
  static Attribute encode(T value) { return Attribute(static_cast<std::int64_t>(value)); }
  static T decode(const Attribute& attribute) {
    const auto value = static_cast<T>(attribute.integer());
    if (static_cast<std::int64_t>(value) != attribute.integer()) fail("Attribute", attribute, " is out of range");
    return value;
  }
};

/// JSON has no numbers that are not finite, so those are the strings "nan", "inf" and "-inf".
template <std::floating_point T>
struct Codec<T> {
  static Attribute encode(T value) {
    if (std::isnan(value)) return Attribute("nan");
    if (std::isinf(value)) return Attribute(value > 0 ? "inf" : "-inf");
    return Attribute(static_cast<double>(value));
  }
  static T decode(const Attribute& attribute) {
    using Limits = std::numeric_limits<T>;
    if (attribute.is<std::string>()) {
      for (const T special : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
        if (attribute == encode(special)) return special;
      }
    }
    if (std::abs(attribute.number()) > Limits::max()) fail("Attribute", attribute, " is out of range");
    return static_cast<T>(attribute.number());
  }
};

/// An enum is stored by name if it has an `enum_names` overload, otherwise by number.
template <class T>
  requires std::is_enum_v<T>
struct Codec<T> {
  static Attribute encode(T value) {
    if constexpr (NamedEnum<T>) {
      return Attribute(std::string(enum_names(T{}).at(static_cast<std::size_t>(value))));
    } else {
      return to_attribute(static_cast<std::underlying_type_t<T>>(value));
    }
  }
  static T decode(const Attribute& attribute) {
    if constexpr (NamedEnum<T>) {
      constexpr auto names = enum_names(T{});
      return static_cast<T>(
          Keys(std::vector<std::string>(names.begin(), names.end())).index_of(attribute.string(), "Attribute"));
    } else {
      return static_cast<T>(from_attribute<std::underlying_type_t<T>>(attribute));
    }
  }
};

template <>
struct Codec<std::string> {
  static Attribute encode(const std::string& value) { return Attribute(value); }
  static std::string decode(const Attribute& attribute) { return attribute.string(); }
};

template <>
struct Codec<Keys> {
  static Attribute encode(const Keys& value) { return Attribute(value); }
  static Keys decode(const Attribute& attribute) { return attribute.keys(); }
};

template <class T>
struct Codec<std::optional<T>> {
  static Attribute encode(const std::optional<T>& value) { return value ? to_attribute(*value) : Attribute(); }
  static std::optional<T> decode(const Attribute& attribute) {
    if (attribute.is_null()) return std::nullopt;
    return from_attribute<T>(attribute);
  }
};

template <class T>
struct Codec<std::vector<T>> {
  [[gnu::cold]] static Attribute encode(const std::vector<T>& values) {
    Attribute::List items;
    items.reserve(values.size());
    for (const T& value : values) items.push_back(to_attribute(value));
    return Attribute(std::move(items));
  }
  [[gnu::cold]] static std::vector<T> decode(const Attribute& attribute) {
    std::vector<T> values;
    for (const Attribute& item : attribute.list()) values.push_back(from_attribute<T>(item));
    return values;
  }
};

template <>
struct Codec<Shape> {
  static Attribute encode(const Shape& shape) { return to_attribute(std::vector<Index>(shape.begin(), shape.end())); }
  static Shape decode(const Attribute& attribute) { return Shape(from_attribute<std::vector<Index>>(attribute)); }
};

/// A class that derives state from its attributes names their type, is built from them and gives them back.
template <class T>
concept BuiltFromAttributes = requires(const T& value) { T(value.attributes()); };

template <BuiltFromAttributes T>
struct Codec<T> {
  static Attribute encode(const T& value) { return to_attribute(value.attributes()); }
  static T decode(const Attribute& attribute) { return T(from_attribute<typename T::Attributes>(attribute)); }
};

[[gnu::noinline]] inline Attribute make_record(const Keys& names, std::initializer_list<Attribute> fields) {
  return Attribute(Attribute::Record(names, fields));
}

/// `record` without the fields for which `is_left_out(name, value)`.
inline Attribute without_fields(const Attribute& record,
                                FunctionRef<bool(const std::string&, const Attribute&)> is_left_out) {
  std::vector<std::string> names;
  Attribute::List values;
  for (const auto& [name, value] : record.record()) {
    if (is_left_out(name, value)) continue;
    names.push_back(name);
    values.push_back(value);
  }
  return Attribute(Attribute::Record(std::move(names), std::move(values)));
}

/// `record` with a last field of this name, in place of any that it had.
inline Attribute with_field(const Attribute& record, const std::string& name, Attribute value) {
  const Attribute others =
      without_fields(record, [&](const std::string& own, const Attribute&) { return own == name; });
  std::vector<std::string> names(others.record().keys().begin(), others.record().keys().end());
  Attribute::List values = others.record().values();
  names.push_back(name);
  values.push_back(std::move(value));
  return Attribute(Attribute::Record(std::move(names), std::move(values)));
}

/// For a stored struct that has gained fields: `record` without those that are as in `defaults`.
inline Attribute without_defaults(const Attribute& record, const Attribute& defaults) {
  return without_fields(record, [&](const std::string& name, const Attribute& value) {
    return defaults.record().contains(name) && value == defaults[name];
  });
}

/// The inverse of `without_defaults`.
inline Attribute with_defaults(Attribute record, const Attribute& defaults) {
  for (const auto& [name, value] : defaults.record()) {
    if (!record.record().contains(name)) record = with_field(record, name, value);
  }
  return record;
}

/// Hands out a record's fields in the order of `names`. It may have no others, and may lack only optional ones, so a
/// stored struct can gain those.
class FieldReader {
 public:
  [[gnu::noinline]] FieldReader(const Attribute& record, const Keys& names) : record_(record), names_(names) {
    for (const std::string& name : record.record().keys()) {
      if (!names.contains(name)) reject();
    }
  }

  /// Errors name the field.
  template <class T>
  [[gnu::noinline]] T next() {
    const std::string& name = names_[position_++];
    const Attribute& field = find(name, is_instance<T, std::optional>);
    try {
      return from_attribute<T>(field);
    } catch (const Error& error) {
      fail(error.kind(), name, error.what());
    }
  }

 private:
  [[noreturn]] void reject() const {
    fail("Attribute", "expected the fields ", names_, ", got ", record_.record().keys());
  }

  [[gnu::noinline]] const Attribute& find(const std::string& name, bool is_optional) const {
    static const Attribute null;
    if (record_.record().contains(name)) return record_[name];
    if (!is_optional) reject();
    return null;
  }

  const Attribute& record_;
  const Keys& names_;
  Index position_ = 0;
};

template <class... Fields>
struct FieldTypes {
  template <class T>
  static T decode(FieldReader fields) {
    return T{fields.next<Fields>()...};
  }
};

inline constexpr auto types_of_fields = []<class... Fields>(const Fields&...) { return FieldTypes<Fields...>{}; };

template <HasFields T>
struct FieldsCodec {
  static Attribute encode(const T& value) {
    return apply_to_fields(
        value, [](const auto&... field) { return make_record(field_names<T>(), {to_attribute(field)...}); });
  }
  static T decode(const Attribute& attribute) {
    using Types = decltype(std::declval<const T&>().jagrec_apply(types_of_fields));
    return Types::template decode<T>({attribute, field_names<T>()});
  }
};

template <HasFields T>
struct Codec<T> : FieldsCodec<T> {};

template <class T>
  requires std::is_empty_v<T> && std::is_aggregate_v<T>
struct Codec<T> {
  static Attribute encode(const T& /*value*/) { return {}; }
  static T decode(const Attribute& attribute) {
    if (!attribute.is_null()) fail("Attribute", "expected null, got ", attribute);
    return {};
  }
};

}  // namespace jagrec::detail
