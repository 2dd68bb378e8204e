#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/error.hpp"
#include "jagrec/core/keys.hpp"

namespace jagrec {

/// Values under unique names, in a fixed order. Unlike std::map's, its `[]` throws for a name that is not there.
template <class T>
class Dict {
 public:
  Dict() = default;

  [[gnu::noinline]] Dict(Keys keys, std::vector<T> values) : keys_(std::move(keys)), values_(std::move(values)) {
    keys_.expect_unique("Dict", "keys");
    if (keys_.size() != std::ssize(values_)) {
      detail::fail("Dict", "expected a value for each of ", keys_.size(), " keys, got ", values_.size());
    }
  }

  Index size() const { return keys_.size(); }
  const Keys& keys() const { return keys_; }
  const std::vector<T>& values() const { return values_; }
  bool contains(std::string_view key) const { return keys_.contains(key); }
  const T& operator[](std::string_view key) const& { return values_[keys_.index_of(key, "Dict")]; }
  T operator[](std::string_view key) const&& { return (*this)[key]; }

  /// For `for (const auto& [key, value] : dict)`.
  struct Iterator {
    const Dict* dict;
    Index position;

    std::pair<const std::string&, const T&> operator*() const {
      return {dict->keys_[position], dict->values_[position]};
    }
    void operator++() { ++position; }
    bool operator==(const Iterator&) const = default;
  };

  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, size()}; }

 private:
  Keys keys_;
  std::vector<T> values_;
};

}  // namespace jagrec
