#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "jagrec/core/dim.hpp"

namespace jagrec {
namespace detail {

inline Index fold_constants(DimOperator op, Index a, Index b) {
  Index result = 0;
  if (op == DimOperator::add && !__builtin_add_overflow(a, b, &result)) return result;
  if (op == DimOperator::multiply && !__builtin_mul_overflow(a, b, &result)) return result;
  if (op == DimOperator::divide && b == 0) fail("Dim", "cannot divide ", a, " by 0");
  if (op == DimOperator::divide && a != std::numeric_limits<Index>::min()) return a / b;
  fail("Dim", "expected a size below 2^63, got one made of ", a, " and ", b);
}

[[gnu::noinline]] inline Dim make_expression(DimOperator op, const Dim& left, const Dim& right) {
  DimExpression expression{.op = op, .left = left, .right = right, .term_count = 0};
  for (const DimExpression* part : {left.expression(), right.expression()}) {
    expression.term_count += part != nullptr ? part->term_count : 1;
    expression.is_unknown = expression.is_unknown || (part != nullptr && part->is_unknown);
  }
  if (expression.term_count > most_terms_in_size) return unknown_size();
  return Dim(std::make_shared<const DimExpression>(std::move(expression)));
}

inline bool is_made_by(DimOperator op, const Dim& dim) { return !dim.known() && dim.expression()->op == op; }

/// Multiplies `constant` by the known factors of `dim`, and lists the others.
inline void collect_factors(const Dim& dim, Index& constant, std::vector<Dim>& others) {
  if (dim.known()) {
    constant = fold_constants(DimOperator::multiply, constant, *dim.known());
  } else if (is_made_by(DimOperator::multiply, dim)) {
    collect_factors(dim.expression()->left, constant, others);
    collect_factors(dim.expression()->right, constant, others);
  } else {
    others.push_back(dim);
  }
}

/// `a` / `b` as a product, if `a` has every factor of `b`.
inline std::optional<Dim> cancel_factors(const Dim& a, const Dim& b) {
  Index top = 1;
  Index bottom = 1;
  std::vector<Dim> above;
  std::vector<Dim> below;
  collect_factors(a, top, above);
  collect_factors(b, bottom, below);
  if (bottom < 1 || top % bottom != 0) return std::nullopt;
  for (const Dim& divisor : below) {
    auto factor = above.begin();
    while (factor != above.end() && !is_same_size(*factor, divisor)) ++factor;
    if (factor == above.end()) return std::nullopt;
    *factor = 1;
  }
  Dim quotient = top / bottom;
  for (const Dim& factor : above) quotient = quotient * factor;
  return quotient;
}

JAGREC_INLINE Dim combine(DimOperator op, const Dim& a, const Dim& b) {
  if (a.known() && b.known()) return fold_constants(op, *a.known(), *b.known());
  if (op == DimOperator::divide) {
    const std::optional<Dim> product = cancel_factors(a, b);
    return product ? *product : make_expression(op, a, b);
  }
  // A constant goes on the right, where the next one finds it.
  if (a.known()) return combine(op, b, a);
  if (!b.known()) return make_expression(op, a, b);
  if (b.known() == (op == DimOperator::add ? 0 : 1)) return a;
  if (op == DimOperator::multiply && b.known() == 0) return b;
  if (is_made_by(op, a) && a.expression()->right.known()) {
    return combine(op, a.expression()->left, combine(op, a.expression()->right, b));
  }
  return make_expression(op, a, b);
}

JAGREC_INLINE Dim symbolic(Symbol symbol) {
  const bool is_unknown = symbol.source == Symbol::unknown;
  return Dim(
      std::make_shared<const DimExpression>(DimExpression{.symbol = std::move(symbol), .is_unknown = is_unknown}));
}

JAGREC_INLINE Dim substitute(const Dim& dim, FunctionRef<Dim(const Symbol&)> replace) {
  const DimExpression* const expression = dim.expression();
  if (expression == nullptr) return dim;
  if (expression->op == DimOperator::none) return replace(expression->symbol);
  const Dim left = substitute(expression->left, replace);  // First, so that symbols are met in order.
  return combine(expression->op, left, substitute(expression->right, replace));
}

JAGREC_INLINE bool is_same_size(const Dim& a, const Dim& b) {
  if (a.known() || b.known()) return a.known() == b.known();
  const DimExpression& x = *a.expression();
  const DimExpression& y = *b.expression();
  if (x.is_unknown || x.op != y.op) return false;
  if (x.op == DimOperator::none) return x.symbol.source == y.symbol.source && x.symbol.axis == y.symbol.axis;
  return is_same_size(x.left, y.left) && is_same_size(x.right, y.right);
}

JAGREC_INLINE bool is_same_size(const Dims& a, const Dims& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const Dim& x, const Dim& y) { return is_same_size(x, y); });
}

/// Empty if one of its symbols has no name.
inline std::string spell(const Dim& dim) {
  if (dim.known()) return text(*dim.known());
  const DimExpression& expression = *dim.expression();
  if (expression.op == DimOperator::none) return expression.symbol.name;
  std::string left = spell(expression.left);
  std::string right = spell(expression.right);
  if (left.empty() || right.empty()) return {};
  if (expression.op == DimOperator::add) return text(left, right.starts_with('-') ? "" : "+", right);
  if (is_made_by(DimOperator::add, expression.left) || is_made_by(DimOperator::divide, expression.left)) {
    left = text('(', left, ')');
  }
  if (!expression.right.known() && !is_made_by(DimOperator::none, expression.right)) right = text('(', right, ')');
  if (expression.op == DimOperator::divide) return text(left, '/', right);
  return expression.right.known() ? text(right, '*', left) : text(left, '*', right);
}

}  // namespace detail

JAGREC_INLINE std::ostream& operator<<(std::ostream& out, const Dim& dim) {
  const std::string spelling = detail::spell(dim);
  return out << (spelling.empty() ? "?" : spelling.c_str());
}

JAGREC_INLINE void Dims::push_back(const Dim& size) {
  if (rank_ == Shape::rank_limit) detail::fail("Shape", "expected at most 8 dimensions, got more");
  sizes_[rank_++] = size;
}

JAGREC_INLINE Dim Dims::numel() const {
  Dim product = 1;
  for (const Dim& size : *this) product = product * size;
  return product;
}

JAGREC_INLINE Shape Dims::to_shape() const {
  std::array<Index, Shape::rank_limit> sizes{};
  for (int axis = 0; axis < rank_; ++axis) sizes[axis] = sizes_[axis].known().value_or(dynamic);
  return Shape(std::span<const Index>(sizes).first(rank_));
}

JAGREC_INLINE int Dims::checked(int axis) const {
  if (axis < 0 || axis >= rank_) detail::fail("Shape", "axis ", axis, " is out of range for ", *this);
  return axis;
}

JAGREC_INLINE std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (int axis = 0; axis < dims.rank(); ++axis) out << (axis > 0 ? ", " : "") << dims[axis];
  return out << ']';
}

}  // namespace jagrec
