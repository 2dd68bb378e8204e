#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <memory>
#include <ostream>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"

namespace jagrec {
namespace detail {

constexpr std::size_t combine_hashes(std::size_t seed, std::size_t hash) {
  return seed ^ (hash + 0x9e3779b97f4a7c15U + (seed << 6U) + (seed >> 2U));
}

}  // namespace detail

/// An immutable list of names, which may repeat. Copies share storage and compare in constant time, so build one and
/// reuse it for every batch.
class Keys {
 public:
  Keys() = default;
  Keys(std::initializer_list<std::string> names) : Keys(std::vector<std::string>(names)) {}
  Keys(std::vector<std::string> names) : table_(std::make_shared<const Table>(std::move(names))) {}

  Index size() const { return std::ssize(table().names); }
  bool empty() const { return table().names.empty(); }
  std::vector<std::string>::const_iterator begin() const { return table().names.begin(); }
  std::vector<std::string>::const_iterator end() const { return table().names.end(); }
  std::size_t hash() const { return table().hash; }

  const std::string& operator[](Index position) const {
    if (position < 0 || position >= size()) {
      detail::fail("Keys", "position ", position, " is out of range for ", size(), " keys");
    }
    return table().names[position];
  }

  bool contains(std::string_view name) const { return table().positions.contains(name); }

  /// The position of `name`. Throws, on behalf of `operation`, if it is missing or repeated.
  Index index_of(std::string_view name, std::string_view operation = "Keys") const {
    const auto found = table().positions.find(name);
    if (found == table().positions.end()) detail::fail(operation, "key \"", name, "\" not found; have ", *this);
    if (found->second == repeated) detail::fail(operation, "key \"", name, "\" is repeated in ", *this);
    return found->second;
  }

  /// Throws, on behalf of `operation`, if any name repeats. `what` says what the names are of.
  void expect_unique(std::string_view operation, std::string_view what) const {
    if (table().positions.size() == table().names.size()) return;
    const auto name = std::find_if(begin(), end(), [&](const auto& n) { return table().positions.at(n) == repeated; });
    detail::fail(operation, "expected unique ", what, ", got \"", *name, "\" more than once");
  }

  friend bool operator==(const Keys& a, const Keys& b) {
    return a.table_ == b.table_ || (a.hash() == b.hash() && a.table().names == b.table().names);
  }

  /// Prints `[a, b]`; a long list is cut short.
  friend std::ostream& operator<<(std::ostream& out, const Keys& keys) {
    const Index shown = std::min<Index>(keys.size(), 32);
    out << '[';
    for (Index i = 0; i < shown; ++i) out << (i > 0 ? ", " : "") << keys[i];
    if (shown < keys.size()) out << ", and " << keys.size() - shown << " more";
    return out << ']';
  }

 private:
  static constexpr Index repeated = -1;

  struct Table {
    explicit Table(std::vector<std::string> all) : names(std::move(all)) {
      positions.reserve(names.size());
      for (Index i = 0; i < std::ssize(names); ++i) {
        const auto [entry, is_new] = positions.try_emplace(names[i], i);
        if (!is_new) entry->second = repeated;
        hash = detail::combine_hashes(hash, std::hash<std::string>{}(names[i]));
      }
    }

    std::vector<std::string> names;
    std::unordered_map<std::string_view, Index> positions;  // Views of `names`.
    std::size_t hash = 0;
  };

  const Table& table() const {
    if (table_) return *table_;
    static const Table no_names{std::vector<std::string>{}};
    return no_names;
  }

  std::shared_ptr<const Table> table_;
};

}  // namespace jagrec
