#pragma once

#include <cstddef>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/core/error.hpp"
#include "jagrec/core/shape.hpp"

namespace jagrec {

class Signature;

namespace detail {

/// The symbolic sizes of a node's values, while it is recorded. A list is empty where the type says all.
struct SymbolicSizes {
  std::vector<const std::vector<Dim>*> of_operand{};
  std::vector<std::vector<Dim>> of_output{};
};

/// A plan binds the constants that end a step's operands once, and they passed its shape rule when it was recorded.
struct BoundOperands {
  Index first = std::numeric_limits<Index>::max();

  static inline BoundOperands of(const Signature& types);
};

/// Whether a node is being recorded, and not run.
inline bool is_tracing(const Signature& types);

}  // namespace detail

/// What an op's shape rule works with: it checks the operands' types and adds the outputs'. The rule runs when tracing,
/// where sizes may be `dynamic`, and again before every kernel call, so a kernel can rely on all that it checks.
class Signature {
 public:
  Signature(std::string_view op, std::span<const TensorRef> operands, std::vector<TensorRef>& outputs, bool tracing)
      : op_(op), operands_(operands), outputs_(&outputs), tracing_(tracing) {
    outputs.clear();
  }

  Signature(std::string_view op, std::span<const TensorRef> operands, std::vector<TensorRef>& outputs,
            detail::SymbolicSizes& sizes)
      : Signature(op, operands, outputs, /*tracing=*/true) {
    sizes_ = &sizes;
  }

  Signature(std::string_view op, std::span<const TensorRef> operands, std::vector<TensorRef>& outputs,
            detail::BoundOperands bound)
      : Signature(op, operands, outputs, /*tracing=*/false) {
    bound_ = bound;
  }

  /// The op's name.
  std::string_view op() const { return op_; }

  Index operand_count() const { return std::ssize(operands_); }

  const TensorType& operator[](Index operand) const {
    if (operand < 0 || operand >= operand_count())
      fail("expected at least ", operand + 1, " operands, got ", operand_count());
    return operands_[operand];
  }

  [[gnu::noinline]] void expect_operands(Index count) const {
    if (operand_count() != count) fail("expected ", count, " operands, got ", operand_count());
  }

  /// The shape of an operand, which must hold `dtype`. `what` names it in the error.
  const Shape& expect(Index operand, std::string_view what, DType dtype) const {
    const TensorType& type = (*this)[operand];
    if (type.dtype != dtype) fail("expected ", what, " of ", dtype, ", got ", type);
    return type.shape;
  }

  /// As above, and it must fit `shape`, in which `dynamic` allows any size.
  [[gnu::noinline]] const Shape& expect(Index operand, std::string_view what, DType dtype, const Shape& shape) const {
    const TensorType& type = (*this)[operand];
    if (type.dtype != dtype || !detail::may_equal(type.shape, shape)) {
      fail("expected ", what, " of ", TensorType{dtype, shape}, ", got ", type);
    }
    return type.shape;
  }

  [[gnu::noinline]] void add_output(const TensorType& type) const {
    if (!tracing_ && type.shape.numel() == dynamic) fail("expected an output of known size, got ", type);
    add_kernel_sized_output(type);
  }

  /// An output whose `dynamic` sizes depend on the data. The kernel decides them, with `KernelCall::allocate`.
  [[gnu::noinline]] void add_kernel_sized_output(const TensorType& type) const { outputs_->push_back({type}); }

  /// An operand's size: a symbol where its type says `dynamic`, and a number in a run.
  [[gnu::noinline]] Dim size(Index operand, int axis) const {
    const Index fixed = (*this)[operand].shape[axis];
    if (fixed != dynamic) return fixed;
    return sizes_ != nullptr ? (*sizes_->of_operand[operand])[axis] : detail::unknown_size();
  }

  /// All of an operand's sizes. Throws if it is absent.
  [[gnu::noinline]] Dims sizes(Index operand) const {
    const TensorType& type = (*this)[operand];
    if (!type.present()) fail("expected a tensor as operand ", operand, ", got none");
    Dims all = type.shape;
    for (int axis = 0; tracing_ && axis < all.rank(); ++axis) all[axis] = size(operand, axis);
    return all;
  }

  /// Adds an output, and tells the graph how its sizes follow from the operands'. Otherwise each dynamic size of an
  /// output is a new symbol.
  [[gnu::noinline]] void add_output(DType dtype, const Dims& sizes) const {
    for (const Dim& size : sizes) {
      if (size.known().value_or(0) < 0) fail("expected sizes of 0 or more, got ", sizes);
    }
    add_output({dtype, sizes.to_shape()});
    for (int axis = 0; sizes_ != nullptr && axis < sizes.rank(); ++axis) set_size(axis, sizes[axis]);
  }

  /// As above, for one size of the output that was added last.
  [[gnu::noinline]] void set_size(int axis, const Dim& size) const {
    if (sizes_ == nullptr) return;
    sizes_->of_output.resize(outputs_->size());
    sizes_->of_output.back().resize(Shape::rank_limit);
    sizes_->of_output.back().at(axis) = size;
  }

  /// Throws an Error that names the op.
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    detail::fail(op_, parts...);
  }

 private:
  friend detail::BoundOperands;
  friend bool detail::is_tracing(const Signature& types);

  std::string_view op_;
  std::span<const TensorRef> operands_;
  std::vector<TensorRef>* outputs_;
  bool tracing_;
  detail::SymbolicSizes* sizes_ = nullptr;
  detail::BoundOperands bound_{};
};

inline detail::BoundOperands detail::BoundOperands::of(const Signature& types) { return types.bound_; }
inline bool detail::is_tracing(const Signature& types) { return types.tracing_; }

}  // namespace jagrec
