#pragma once

#include <any>
#include <concepts>
#include <cstddef>
#include <utility>
#include <vector>

#include "jagrec/pytree/attribute_codec.hpp"

namespace jagrec::detail {

/// A context that is cheap to copy and to compare, and allocates when it is encoded or decoded: a KeyedTensor's.
template <class T>
concept CachedLayout = BuiltFromAttributes<T> && std::equality_comparable<T>;

/// Decodes each such context once, so that a workspace's later runs do not allocate.
class LayoutCache {
 public:
  template <CachedLayout T>
  T decode(const Attribute& context) {
    for (const auto& [encoded, decoded] : entries_) {
      if (const T* const layout = std::any_cast<T>(&decoded); layout != nullptr && encoded == context) return *layout;
    }
    if (entries_.size() == most_entries) entries_.clear();
    return std::any_cast<T>(entries_.emplace_back(context, from_attribute<T>(context)).second);
  }

 private:
  /// More than one program has. A workspace may outlive any number of programs.
  static constexpr std::size_t most_entries = 256;

  std::vector<std::pair<Attribute, std::any>> entries_;
};

}  // namespace jagrec::detail
