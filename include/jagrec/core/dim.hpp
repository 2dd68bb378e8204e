#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <utility>

#include "jagrec/core/function_ref.hpp"
#include "jagrec/core/linkage.hpp"
#include "jagrec/core/shape.hpp"

namespace jagrec {

class Dim;

namespace detail {

struct Recording;  // graph/recording.hpp
struct DimExpression;

enum class DimOperator : std::uint8_t { none, add, multiply, divide };

/// It bounds the depth of every walk over a size, which may come from a file.
inline constexpr Index most_terms_in_size = 256;

/// `a` and `b` combined, with constants folded and common factors cancelled. A result with too many terms is an unknown
/// size. Throws for an overflow, or a division by 0.
JAGREC_INLINE Dim combine(DimOperator op, const Dim& a, const Dim& b);

/// An integer, or what converts to one, such as an enumerator.
template <class T>
concept IntegerLike = !std::same_as<T, Dim> && !std::floating_point<T> && std::convertible_to<const T&, Index>;

template <class T>
concept DimOrInteger = std::same_as<T, Dim> || std::integral<T>;

template <class X, class Y>
concept DimOperands = DimOrInteger<X> && DimOrInteger<Y> && (std::same_as<X, Dim> || std::same_as<Y, Dim>);

/// Stops the compilation of code that needs real data or a real size under a trace.
template <bool IsEager>
constexpr void require_eager() {
  static_assert(IsEager,
                "a traced tensor has no data and no fixed size: compute with ops, or read a static size from type()");
}

}  // namespace detail

/// A size that may not be known until a graph runs: a number, a symbol such as the batch size, or a sum, product or
/// quotient of those. Under a trace `x.size(0)` gives one. Compute with it as with an integer, and pass it to any op
/// that takes sizes:
///
///     x.reshape({x.size(0) * x.size(1), heads, dynamic})
class Dim {
 public:
  Dim() = default;

  template <detail::IntegerLike T>
  Dim(const T& size) : constant_(static_cast<Index>(size)) {}

  explicit Dim(std::shared_ptr<const detail::DimExpression> expression) : expression_(std::move(expression)) {}

  /// The size, unless it depends on a symbol.
  std::optional<Index> known() const { return expression_ ? std::nullopt : std::optional(constant_); }

  /// Null if the size is known.
  const detail::DimExpression* expression() const { return expression_.get(); }

  /// These fail to compile: a graph cannot branch on a size, or fix one that is free.
  template <std::same_as<Index> T>
  operator T() const {
    detail::require_eager<sizeof(T) == 0>();
    return 0;
  }

  template <detail::DimOrInteger T>
  bool operator==(const T& /*other*/) const {
    detail::require_eager<sizeof(T) == 0>();
    return false;
  }

  template <detail::DimOrInteger T>
  std::strong_ordering operator<=>(const T& /*other*/) const {
    detail::require_eager<sizeof(T) == 0>();
    return std::strong_ordering::equal;
  }

 private:
  Index constant_ = 0;
  std::shared_ptr<const detail::DimExpression> expression_;
};

template <class X, class Y>
  requires detail::DimOperands<X, Y>
Dim operator+(const X& a, const Y& b) {
  return detail::combine(detail::DimOperator::add, a, b);
}

template <class X, class Y>
  requires detail::DimOperands<X, Y>
Dim operator*(const X& a, const Y& b) {
  return detail::combine(detail::DimOperator::multiply, a, b);
}

/// Rounds toward zero, as integers do.
template <class X, class Y>
  requires detail::DimOperands<X, Y>
Dim operator/(const X& a, const Y& b) {
  return detail::combine(detail::DimOperator::divide, a, b);
}

template <std::same_as<Dim> X>
Dim operator-(const X& a) {
  return a * -1;
}

template <class X, class Y>
  requires detail::DimOperands<X, Y>
Dim operator-(const X& a, const Y& b) {
  return a + -Dim(b);
}

/// It has the sign of `a`, as for integers.
template <class X, class Y>
  requires detail::DimOperands<X, Y>
Dim operator%(const X& a, const Y& b) {
  return a - a / b * b;
}

/// Prints `16`, `batch`, `2*batch+1`, or `?` if one of its symbols has no name.
JAGREC_INLINE std::ostream& operator<<(std::ostream& out, const Dim& dim);

/// A shape whose sizes may be symbolic. A Shape converts to one.
class Dims {
 public:
  Dims() = default;

  Dims(std::initializer_list<Dim> sizes) {
    for (const Dim& size : sizes) push_back(size);
  }

  Dims(const Shape& shape) {
    for (const Index size : shape) sizes_[rank_++] = size;
  }

  int rank() const { return rank_; }
  const Dim* begin() const { return sizes_.data(); }
  const Dim* end() const { return sizes_.data() + rank_; }

  /// These throw for an axis that is out of range.
  const Dim& operator[](int axis) const { return sizes_[checked(axis)]; }
  Dim& operator[](int axis) { return sizes_[checked(axis)]; }

  /// Throws if there are `Shape::rank_limit` sizes already.
  JAGREC_INLINE void push_back(const Dim& size);

  JAGREC_INLINE Dim numel() const;

  /// With `dynamic` for each size that is not known. Throws as Shape's constructor does.
  JAGREC_INLINE Shape to_shape() const;

 private:
  JAGREC_INLINE int checked(int axis) const;

  std::array<Dim, Shape::rank_limit> sizes_{};
  int rank_ = 0;
};

JAGREC_INLINE std::ostream& operator<<(std::ostream& out, const Dims& dims);

namespace detail {

/// One axis of something. In a traced tensor's size that is a value of `trace`. In an op's attributes it is one of the
/// op's operands. In a graph's sizes it is the input or kernel output that first had the size.
struct Symbol {
  /// The source of a size that a shape rule cannot tell. It equals nothing, not even itself.
  static constexpr Index unknown = -1;

  Index source = unknown;
  int axis = 0;
  std::string name{};
  std::shared_ptr<Recording> trace{};
};

/// A symbol if `op` is none, and otherwise `left op right`.
struct DimExpression {
  DimOperator op = DimOperator::none;
  Symbol symbol{};
  Dim left{};
  Dim right{};
  Index term_count = 1;
  bool is_unknown = false;
};

JAGREC_INLINE Dim symbolic(Symbol symbol);

inline Dim unknown_size() { return symbolic({}); }

/// `dim` with `replace(symbol)` in place of each of its symbols.
JAGREC_INLINE Dim substitute(const Dim& dim, FunctionRef<Dim(const Symbol&)> replace);

/// True only if the two are sure to be equal.
JAGREC_INLINE bool is_same_size(const Dim& a, const Dim& b);
JAGREC_INLINE bool is_same_size(const Dims& a, const Dims& b);

/// False only if both are known and differ.
inline bool may_be_same_size(const Dim& a, const Dim& b) { return !a.known() || !b.known() || a.known() == b.known(); }

/// `axis`, counted from the front if it is negative. Throws, on behalf of `operation`, if it is out of range.
inline int axis_from_front(std::string_view operation, int axis, int rank) {
  if (axis < -rank || axis >= rank) fail(operation, "axis ", axis, " is out of range for ", rank, " dimensions");
  return axis < 0 ? axis + rank : axis;
}

}  // namespace detail
}  // namespace jagrec

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/core/dim.ipp"
#endif
