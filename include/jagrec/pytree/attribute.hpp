#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/core/error.hpp"
#include "jagrec/core/keys.hpp"

namespace jagrec {

/// An immutable value with JSON's data model: what an op's attributes and a pytree's context are in a graph or spec.
/// Copies are cheap. Each accessor throws if the value is of another kind.
class Attribute {
 public:
  using List = std::vector<Attribute>;
  using Record = Dict<Attribute>;

  /// Null.
  Attribute() = default;
  JAGREC_OUT_OF_LINE_HANDLE(Attribute)
  explicit Attribute(bool value) : value_(value) {}
  explicit Attribute(std::int64_t value) : value_(value) {}
  explicit Attribute(double value) : value_(value) {}
  [[gnu::noinline]] explicit Attribute(std::string value)
      : value_(std::make_shared<const std::string>(std::move(value))) {}
  explicit Attribute(const char* value) : Attribute(std::string(value)) {}
  explicit Attribute(Keys value) : value_(std::move(value)) {}
  [[gnu::noinline]] explicit Attribute(Record value) : value_(std::make_shared<const Record>(std::move(value))) {}

  [[gnu::noinline]] explicit Attribute(List items) {
    if (std::all_of(items.begin(), items.end(), [](const Attribute& item) { return item.is<std::string>(); })) {
      std::vector<std::string> names;
      names.reserve(items.size());
      for (const Attribute& item : items) names.push_back(item.string());
      value_ = Keys(std::move(names));
    } else {
      value_ = std::make_shared<const List>(std::move(items));
    }
  }

  bool is_null() const { return value_.index() == 0; }

  /// Whether it holds a bool, std::int64_t, double, std::string, Keys, List or Record. A list that holds only strings,
  /// or nothing, is always Keys, so that a batch's keys compare in constant time.
  template <class T>
  bool is() const {
    return std::holds_alternative<Stored<T>>(value_);
  }

  bool boolean() const { return get<bool>("true or false"); }
  std::int64_t integer() const { return get<std::int64_t>("an integer"); }
  double number() const { return is<std::int64_t>() ? static_cast<double>(integer()) : get<double>("a number"); }
  const std::string& string() const { return *get<std::string>("a string"); }
  const Keys& keys() const { return get<Keys>("a list of strings"); }
  const Record& record() const { return *get<Record>("a record"); }

  [[gnu::noinline]] List list() const {
    if (!is<Keys>()) return *get<List>("a list");
    List items;
    for (const std::string& name : keys()) items.emplace_back(name);
    return items;
  }

  /// A record's field.
  [[gnu::noinline]] const Attribute& operator[](std::string_view field) const {
    return record().values()[record().keys().index_of(field, "Attribute")];
  }

  std::size_t hash() const {
    std::size_t seed = value_.index();
    if (is<Record>()) {
      for (const Attribute& field : record().values()) seed += field.hash();
    } else if (is<List>()) {
      for (const Attribute& item : list()) seed = detail::combine_hashes(seed, item.hash());
    } else {
      seed += is<Keys>() ? keys().hash() : std::hash<std::string>{}(detail::text(*this));
    }
    return seed;
  }

  /// The order of a record's fields does not count.
  friend bool operator==(const Attribute& a, const Attribute& b) {
    if (a.value_.index() != b.value_.index()) return false;
    if (a.value_ == b.value_) return true;
    if (a.is<std::string>()) return a.string() == b.string();
    if (a.is<List>()) return *a.get<List>({}) == *b.get<List>({});
    if (!a.is<Record>() || a.record().size() != b.record().size()) return false;
    const Keys& fields = a.record().keys();
    return std::all_of(fields.begin(), fields.end(),
                       [&](const std::string& field) { return b.record().contains(field) && a[field] == b[field]; });
  }

  /// Prints for a person: `{name: users, widths: [16, 32]}`.
  friend std::ostream& operator<<(std::ostream& out, const Attribute& attribute) {
    attribute.print(out);
    return out;
  }

 private:
  template <class T>
  using Stored =
      std::conditional_t<std::is_same_v<T, std::string> || std::is_same_v<T, List> || std::is_same_v<T, Record>,
                         std::shared_ptr<const T>, T>;

  template <class T>
  [[gnu::noinline]] const Stored<T>& get(std::string_view expected) const {
    if (const auto* stored = std::get_if<Stored<T>>(&value_)) return *stored;
    const char* const kind = is<std::string>() ? "the string " : is<double>() ? "the float " : "";
    detail::fail("Attribute", "expected ", expected, ", got ", kind, detail::text(*this).substr(0, 80));
  }

  void print(std::ostream& out) const {
    if (is_null()) out << "null";
    if (is<bool>()) out << (boolean() ? "true" : "false");
    if (is<std::int64_t>()) out << integer();
    if (is<double>()) out << number() + 0.0;  // -0 equals 0, so must print and hash as it does.
    if (is<std::string>()) out << string();
    if (is<Keys>()) out << keys();
    if (is<List>()) {
      const char* separator = "[";
      for (const Attribute& item : list()) item.print(out << std::exchange(separator, ", "));
      out << ']';
    }
    if (is<Record>()) {
      out << '{';
      for (Index i = 0; i < record().size(); ++i) {
        record().values()[i].print(out << (i > 0 ? ", " : "") << record().keys()[i] << ": ");
      }
      out << '}';
    }
  }

  std::variant<std::monostate, bool, std::int64_t, double, Stored<std::string>, Keys, Stored<List>, Stored<Record>>
      value_;
};

}  // namespace jagrec
