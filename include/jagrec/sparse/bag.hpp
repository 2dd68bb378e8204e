#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <ostream>
#include <span>

#include "jagrec/core/tensor.hpp"

namespace jagrec {

/// One bag of a jagged tensor on the CPU: a span of its elements, which is valid while that tensor's values are. Values
/// that are rows of D lie one after another in it.
template <Element T>
class Bag : public std::span<const T> {
 public:
  /// `weights` is null if there are none.
  Bag(const T* values, const float* weights, Index length, Index width, Index weight_width = 1)
      : std::span<const T>(values, length * width),
        weights_(weights, weights != nullptr ? length * weight_width : 0),
        length_(length) {}

  /// The number of values: `size()`, unless they are rows.
  Index length() const { return length_; }

  /// The elements of value `i`.
  std::span<const T> row(Index i) const {
    if (i < 0 || i >= length_) detail::fail("Bag", "position ", i, " is out of range for ", length_, " values");
    const std::size_t width = this->size() / length_;
    return this->subspan(i * width, width);
  }

  /// One for each value, or a row for each, one after another. None if the tensor has none.
  std::span<const float> weights() const { return weights_; }

  friend bool operator==(const Bag& a, const Bag& b) {
    return a.length_ == b.length_ && std::ranges::equal(a, b) && std::ranges::equal(a.weights(), b.weights());
  }

  /// Prints `[7, 4]`, and any weights after it.
  friend std::ostream& operator<<(std::ostream& out, const Bag& bag) {
    detail::print_elements(out, bag.data(), bag.shape_of(std::ssize(bag)));
    if (bag.weights_.data() != nullptr) {
      detail::print_elements(out << " weights ", bag.weights_.data(), bag.shape_of(std::ssize(bag.weights_)));
    }
    return out;
  }

 private:
  Shape shape_of(Index elements) const {
    return elements == length_ ? Shape{elements} : Shape{length_, elements / length_};
  }

  std::span<const float> weights_;
  Index length_;
};

namespace detail {

/// Walks the bags of a jagged tensor.
template <Element T>
class BagIterator {
 public:
  using value_type = Bag<T>;
  using difference_type = std::ptrdiff_t;
  using iterator_concept = std::forward_iterator_tag;
  using iterator_category = std::input_iterator_tag;

  BagIterator() = default;
  BagIterator(const T* values, const float* weights, const Index* offset, Index width, Index weight_width)
      : values_(values), weights_(weights), offset_(offset), width_(width), weight_width_(weight_width) {}

  Bag<T> operator*() const {
    return {values_ + offset_[0] * width_, weights_ != nullptr ? weights_ + offset_[0] * weight_width_ : nullptr,
            offset_[1] - offset_[0], width_, weight_width_};
  }

  BagIterator& operator++() {
    ++offset_;
    return *this;
  }

  BagIterator operator++(int) { return {values_, weights_, offset_++, width_, weight_width_}; }
  bool operator==(const BagIterator&) const = default;

 private:
  const T* values_ = nullptr;
  const float* weights_ = nullptr;
  const Index* offset_ = nullptr;
  Index width_ = 0;
  Index weight_width_ = 0;
};

}  // namespace detail
}  // namespace jagrec
