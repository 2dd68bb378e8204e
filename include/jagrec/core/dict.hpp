#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/error.hpp"
#include "jagrec/core/keys.hpp"

namespace jagrec {
namespace detail {
struct LeftOutAccess;  // io/read_state_dict.hpp
}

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

  /// `Dict<int>{{"a", 1}, {"b", 2}}`.
  Dict(std::initializer_list<std::pair<std::string, T>> entries) {
    std::vector<std::string> names;
    for (const auto& [name, value] : entries) {
      names.push_back(name);
      values_.push_back(value);
    }
    keys_ = std::move(names);
    keys_.expect_unique("Dict", "keys");
  }

  Index size() const { return keys_.size(); }
  bool contains(std::string_view key) const { return keys_.contains(key); }

  const Keys& keys() const& { return keys_; }
  Keys keys() const&& { return keys_; }

  const std::vector<T>& values() const& { return values_; }
  std::vector<T> values() const&& { return values_; }

  const T& operator[](std::string_view key) const& { return values_[keys_.index_of(key, "Dict")]; }
  T operator[](std::string_view key) const&& { return (*this)[key]; }
  void operator[](Index) const& = delete;  // Or a 0 would pass for a null string.
  void operator[](Index) const&& = delete;

  /// For `for (const auto& [key, value] : dict)`.
  class Iterator {
   public:
    using value_type = std::pair<const std::string&, const T&>;
    using difference_type = std::ptrdiff_t;

    Iterator() = default;
    Iterator(const Dict* dict, Index position) : dict_(dict), position_(position) {}

    value_type operator*() const { return {dict_->keys_[position_], dict_->values_[position_]}; }
    Iterator& operator++() { return *this = {dict_, position_ + 1}; }
    Iterator operator++(int) { return {dict_, position_++}; }
    bool operator==(const Iterator&) const = default;

   private:
    const Dict* dict_ = nullptr;
    Index position_ = 0;
  };

  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, size()}; }

  /// The order counts.
  friend bool operator==(const Dict& a, const Dict& b) { return a.keys_ == b.keys_ && a.values_ == b.values_; }

  /// Prints `{a: 1, b: 2}`.
  friend std::ostream& operator<<(std::ostream& out, const Dict& dict) {
    out << '{';
    const char* separator = "";
    for (const auto& [key, value] : dict) out << std::exchange(separator, ", ") << key << ": " << value;
    return out << '}';
  }

 private:
  friend detail::LeftOutAccess;

  Keys keys_;
  std::vector<T> values_;
  /// Of a state dict that was read from files: the types of their tensors that it could not hold.
  std::shared_ptr<const Dict<std::string>> left_out_;
};

}  // namespace jagrec
