#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/core/error.hpp"
#include "jagrec/core/shape.hpp"

namespace jagrec {

/// What an op's shape rule works with: it checks the operands' types and adds the outputs'. The rule runs when tracing,
/// where sizes may be `dynamic`, and again before every kernel call, so a kernel can rely on all that it checks.
class Signature {
 public:
  Signature(std::string_view op, std::span<const TensorRef> operands, std::vector<TensorRef>& outputs, bool tracing)
      : op_(op), operands_(operands), outputs_(&outputs), tracing_(tracing) {
    outputs.clear();
  }

  Index operand_count() const { return std::ssize(operands_); }

  const TensorType& operator[](Index operand) const {
    if (operand >= operand_count()) fail("expected at least ", operand + 1, " operands, got ", operand_count());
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

  /// Throws an Error that names the op.
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    detail::fail(op_, parts...);
  }

 private:
  std::string_view op_;
  std::span<const TensorRef> operands_;
  std::vector<TensorRef>* outputs_;
  bool tracing_;
};

}  // namespace jagrec
