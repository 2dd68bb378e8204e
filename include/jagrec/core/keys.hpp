#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <memory>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"
#include "jagrec/core/handle.hpp"

namespace jagrec {
namespace detail {

constexpr std::size_t combine_hashes(std::size_t seed, std::size_t hash) {
  return seed ^ (hash + 0x9e3779b97f4a7c15U + (seed << 6U) + (seed >> 2U));
}

/// A string in a braced list. std::string itself would take `{"a", "b"}` for a range of characters, and read past it.
struct Name {
  Name(const char* name) : text(name) {}
  Name(const std::string& name) : text(name) {}
  Name(std::string_view name) : text(name) {}
  explicit operator std::string() const { return std::string(text); }

  std::string_view text;
};

}  // namespace detail

/// An immutable list of names, which may repeat. Copies share storage and compare in constant time, so build one and
/// reuse it for every batch.
class Keys {
 public:
  Keys() = default;
  JAGREC_OUT_OF_LINE_HANDLE(Keys)
  [[gnu::noinline]] Keys(std::initializer_list<detail::Name> names)
      : Keys(std::vector<std::string>(names.begin(), names.end())) {}
  [[gnu::noinline]] Keys(std::vector<std::string> names) : table_(std::make_shared<const Table>(std::move(names))) {}

  Index size() const { return std::ssize(table().names); }
  bool empty() const { return table().names.empty(); }
  std::vector<std::string>::const_iterator begin() const { return table().names.begin(); }
  std::vector<std::string>::const_iterator end() const { return table().names.end(); }
  std::size_t hash() const { return table().hash; }

  [[gnu::noinline]] const std::string& operator[](Index position) const {
    if (position < 0 || position >= size()) {
      detail::fail("Keys", "position ", position, " is out of range for ", size(), " keys");
    }
    return table().names[position];
  }

  bool contains(std::string_view name) const { return table().find(name).count > 0; }

  /// How many times `name` occurs.
  Index count(std::string_view name) const { return table().find(name).count; }

  /// The position of `name`. Throws, on behalf of `operation`, if it is missing or repeated.
  [[gnu::noinline]] Index index_of(std::string_view name, std::string_view operation = "Keys") const {
    const Entry& entry = table().find(name);
    if (entry.count == 0) detail::fail(operation, "key \"", name, "\" not found; have ", *this);
    if (entry.count > 1) detail::fail(operation, "key \"", name, "\" is repeated in ", *this);
    return entry.position;
  }

  /// Throws, on behalf of `operation`, if any name repeats. `what` says what the names are of.
  [[gnu::noinline]] void expect_unique(std::string_view operation, std::string_view what) const {
    if (const std::string* name = table().repeated)
      detail::fail(operation, "expected unique ", what, ", got \"", *name, "\" more than once");
  }

  [[gnu::noinline]] friend bool operator==(const Keys& a, const Keys& b) {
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
  struct Entry {
    Index position = 0;
    Index count = 0;
  };

  /// Open addressing: batches make Keys too often for std::unordered_map's allocation for each name.
  struct Table {
    explicit Table(std::vector<std::string> all) : names(std::move(all)), entries(std::bit_ceil(2 * names.size() + 1)) {
      for (Index i = 0; i < std::ssize(names); ++i) {
        const std::size_t name_hash = std::hash<std::string_view>{}(names[i]);
        Entry& entry = entries[slot_of(names[i], name_hash)];
        entry = {i, entry.count + 1};
        if (entry.count > 1) repeated = &names[i];
        hash = detail::combine_hashes(hash, name_hash);
      }
    }

    [[gnu::noinline]] std::size_t slot_of(std::string_view name, std::size_t name_hash) const {
      const std::size_t mask = entries.size() - 1;
      std::size_t slot = name_hash & mask;
      while (entries[slot].count > 0 && names[entries[slot].position] != name) slot = (slot + 1) & mask;
      return slot;
    }

    const Entry& find(std::string_view name) const {
      return entries[slot_of(name, std::hash<std::string_view>{}(name))];
    }

    std::vector<std::string> names;
    std::vector<Entry> entries;
    const std::string* repeated = nullptr;
    std::size_t hash = 0;
  };

  const Table& table() const { return table_ ? *table_ : no_names(); }

  [[gnu::noinline]] static const Table& no_names() {
    static const Table table{std::vector<std::string>{}};
    return table;
  }

  std::shared_ptr<const Table> table_;
};

}  // namespace jagrec
