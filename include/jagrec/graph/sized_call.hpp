#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <vector>

#include "jagrec/graph/call.hpp"

// Ops that take sizes, such as `reshape`. A size that is symbolic is stored as an expression over the axes of the op's
// operands, and a tensor that it was read from becomes one more operand, of which the op uses only the shape.
namespace jagrec::detail {

inline Dim storable(Dim size) {
  if (!size.known() && size.expression()->is_unknown) {
    fail("Dim", "expected a size of at most ", most_terms_in_size, " terms, each a number or an operand's axis");
  }
  return size;
}

/// A number, `["size", operand, axis]`, or `["+", a, b]` and likewise with `*` and `/`.
template <>
struct Codec<Dim> {
  static const Keys& operators() {
    static const Keys names{"size", "+", "*", "/"};  // In the order of DimOperator.
    return names;
  }

  [[gnu::cold]] static Attribute encode(const Dim& dim) {
    if (dim.known()) return Attribute(*dim.known());
    const DimExpression& expression = *dim.expression();
    const bool is_symbol = expression.op == DimOperator::none;
    return Attribute(Attribute::List{Attribute(operators()[static_cast<Index>(expression.op)]),
                                     encode(is_symbol ? Dim(expression.symbol.source) : expression.left),
                                     encode(is_symbol ? Dim(expression.symbol.axis) : expression.right)});
  }

  [[gnu::cold]] static Dim decode(const Attribute& attribute) {
    if (!attribute.is<Attribute::List>()) return attribute.integer();
    const Attribute::List parts = attribute.list();
    if (parts.size() != 3) fail("Attribute", "expected an operator and its two operands, got ", parts.size(), " items");
    const auto op = static_cast<DimOperator>(operators().index_of(parts[0].string(), "Attribute"));
    if (op == DimOperator::none) return symbolic({parts[1].integer(), from_attribute<int>(parts[2])});
    return storable(combine(op, decode(parts[1]), decode(parts[2])));
  }
};

template <>
struct Codec<Dims> {
  static Attribute encode(const Dims& dims) { return to_attribute(std::vector<Dim>(dims.begin(), dims.end())); }

  static Dims decode(const Attribute& attribute) {
    Dims dims;
    for (const Attribute& size : attribute.list()) dims.push_back(from_attribute<Dim>(size));
    return dims;
  }
};

/// In a shape rule, a size among the op's attributes.
[[gnu::noinline]] inline Dim resolve(const Dim& size, const Signature& types) {
  return substitute(size, [&](const Symbol& symbol) { return types.size(symbol.source, symbol.axis); });
}

/// In a kernel, the value of a size among the op's attributes. The shape rule must have resolved it.
inline Index evaluate(const Dim& size, std::span<const TensorRef> operands) {
  return *substitute(size, [&](const Symbol& symbol) {
            return Dim(operands[symbol.source].shape[symbol.axis]);
          }).known();
}

/// Collects the operands of one call of such an op.
///
///     SizedCall call(x.backend(), {x});
///     return call.run(Reshape{call.bind(sizes)});
template <Backend B>
class SizedCall {
 public:
  SizedCall(const B& backend, std::vector<AnyTensor<B>> operands) : backend_(backend), operands_(std::move(operands)) {}

  /// `size`, as the op's attributes hold it.
  Dim bind(const Dim& size) {
    return substitute(storable(size),
                      [&](const Symbol& symbol) { return symbolic({operand_with(symbol), symbol.axis}); });
  }

  Dims bind(const Dims& sizes) {
    Dims bound;
    for (const Dim& size : sizes) bound.push_back(bind(size));
    return bound;
  }

  /// Those that it was given, and then the tensors whose sizes were bound.
  const std::vector<AnyTensor<B>>& operands() const { return operands_; }

  /// The op's one output.
  template <Op T>
  AnyTensor<B> run(const T& op) const {
    return dispatch(op, backend_, list_operands(operands_)).front();
  }

 private:
  Index operand_with(const Symbol& symbol) {
    if constexpr (!Eager<B>) {
      for (std::size_t i = 0; i < operands_.size(); ++i) {
        const bool is_of_trace = operands_[i].backend().recording == symbol.trace;
        if (is_of_trace && state_of(operands_[i]).trace.value == symbol.source) return static_cast<Index>(i);
      }
      if (symbol.trace) {
        operands_.push_back(traced_tensor(B{symbol.trace}, symbol.source));
        return std::ssize(operands_) - 1;
      }
    }
    fail("Dim", "expected a number, or the size of a tensor of this trace, got a symbol from elsewhere");
  }

  B backend_;
  std::vector<AnyTensor<B>> operands_;
};

}  // namespace jagrec::detail
