#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <ostream>
#include <span>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"

namespace jagrec {

/// A size that is not known until a graph runs, such as the batch size. It prints as `?`.
inline constexpr Index dynamic = -1;

namespace detail {

/// Leaves room to multiply by an element size, and to add a few sizes, without overflow.
inline constexpr Index max_elements = Index{1} << 56;

/// The sum of two sizes. Throws if one is negative, or the sum is more than a tensor can hold.
inline Index checked_add(Index a, Index b) {
  if (a < 0 || b < 0) fail("Shape", "expected sizes of 0 or more, got ", std::min(a, b));
  if (a > max_elements - b) fail("Shape", "expected at most 2^56 elements, got ", a, " + ", b);
  return a + b;
}

/// As `checked_add`, for the product.
inline Index checked_mul(Index a, Index b) {
  if (a < 0 || b < 0) fail("Shape", "expected sizes of 0 or more, got ", std::min(a, b));
  Index product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product > max_elements) {
    fail("Shape", "expected at most 2^56 elements, got ", a, " * ", b);
  }
  return product;
}

}  // namespace detail

/// The sizes of up to eight dimensions, outermost first. `Shape{}` is a scalar's.
class Shape {
 public:
  static constexpr int rank_limit = 8;
  /// The limit of release 1 and of model format 1. It keeps that value, since programs have sized their arrays by it.
  static constexpr int max_rank = 4;

  Shape() = default;
  Shape(std::initializer_list<Index> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}

  /// Throws if there are too many sizes, one is negative and not `dynamic`, or their product could overflow.
  [[gnu::noinline]] explicit Shape(std::span<const Index> sizes) : rank_(static_cast<int>(sizes.size())) {
    if (sizes.size() > rank_limit) detail::fail("Shape", "expected at most 8 dimensions, got ", sizes.size());
    std::copy(sizes.begin(), sizes.end(), sizes_.begin());
    Index product = 1;
    for (const Index size : sizes) {
      if (size < dynamic) detail::fail("Shape", "expected sizes of 0 or more, got ", size);
      if (__builtin_mul_overflow(product, std::max<Index>(size, 1), &product) || product > detail::max_elements) {
        detail::fail("Shape", "expected at most 2^56 elements, got ", *this);
      }
    }
  }

  /// `Shape{0}`, at no cost.
  static Shape empty_vector() noexcept {
    Shape shape;
    shape.rank_ = 1;
    return shape;
  }

  int rank() const { return rank_; }
  const Index* begin() const { return sizes_.data(); }
  const Index* end() const { return sizes_.data() + rank_; }

  Index operator[](int axis) const { return sizes_[checked(axis)]; }

  /// This shape with another size along `axis`.
  Shape with_size(int axis, Index size) const {
    auto sizes = sizes_;
    sizes[checked(axis)] = size;
    return Shape(std::span(sizes).first(rank_));
  }

  /// The product of the sizes from `first_axis` on, or `dynamic` if any of them is.
  Index numel(int first_axis = 0) const {
    Index product = 1;
    for (int axis = std::max(first_axis, 0); axis < rank_; ++axis) {
      if (sizes_[axis] == dynamic) return dynamic;
      product *= sizes_[axis];
    }
    return product;
  }

  friend bool operator==(const Shape&, const Shape&) = default;

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    out << '[';
    for (int axis = 0; axis < shape.rank_; ++axis) {
      if (axis > 0) out << ", ";
      if (shape.sizes_[axis] == dynamic) {
        out << '?';
      } else {
        out << shape.sizes_[axis];
      }
    }
    return out << ']';
  }

 private:
  int checked(int axis) const {
    if (axis < 0 || axis >= rank_) detail::fail("Shape", "axis ", axis, " is out of range for ", *this);
    return axis;
  }

  std::array<Index, rank_limit> sizes_{};
  int rank_ = 0;
};

/// All that is known of a tensor without its data. It prints as `float32[?, 16]`.
struct TensorType {
  DType dtype = DType::none;
  Shape shape{};

  /// False for an optional tensor that was left out.
  bool present() const { return dtype != DType::none; }

  /// The size of the data. The shape must not be dynamic.
  Index bytes() const { return shape.numel() * size_of(dtype); }

  friend bool operator==(const TensorType&, const TensorType&) = default;

  friend std::ostream& operator<<(std::ostream& out, const TensorType& type) {
    return type.present() ? out << type.dtype << type.shape : out << type.dtype;
  }
};

namespace detail {

/// False only if both sizes are known and differ.
constexpr bool may_equal(Index a, Index b) { return a == b || a == dynamic || b == dynamic; }

inline bool may_equal(const Shape& a, const Shape& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](Index x, Index y) { return may_equal(x, y); });
}

/// `wanted`, with its one dynamic size filled in so that it holds as many elements as `from`, if that is known.
inline Shape resolve_reshape(const Shape& from, const Shape& wanted) {
  const auto free_sizes = std::count(wanted.begin(), wanted.end(), dynamic);
  if (free_sizes > 1) fail("reshape", "expected at most one size to infer, got ", wanted);
  const Index elements = from.numel();
  if (elements == dynamic) return wanted;
  Shape resolved = wanted;
  if (free_sizes == 1) {
    const auto axis = static_cast<int>(std::find(wanted.begin(), wanted.end(), dynamic) - wanted.begin());
    const Index others = wanted.with_size(axis, 1).numel();
    if (others > 0) resolved = wanted.with_size(axis, elements / others);
  }
  if (resolved.numel() != elements) fail("reshape", "cannot lay out the elements of ", from, " as ", wanted);
  return resolved;
}

}  // namespace detail
}  // namespace jagrec
