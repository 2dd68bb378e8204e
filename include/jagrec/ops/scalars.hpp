#pragma once

#include <concepts>
#include <string_view>
#include <type_traits>
#include <utility>

#include "jagrec/graph/sized_call.hpp"
#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/primitives.hpp"

// Tensors that are made of numbers and sizes, and not of other tensors' elements.
namespace jagrec {
namespace detail {

struct Constant {
  static constexpr std::string_view name = "constant";
  static constexpr std::string_view summary = "A scalar of float32.";
  static constexpr OpTraits traits{.is_pure = true};
  float value = 0;
  JAGREC_FIELDS(value)

  static void infer(const Signature& types) {
    types.expect_operands(0);
    types.add_output({DType::float32, {}});
  }
};

struct SizeScalar {
  static constexpr std::string_view name = "jagrec.size";
  static constexpr std::string_view summary = "The size `value`, as a scalar of int64.";
  static constexpr OpTraits traits{.is_pure = true};
  Dim value{};
  JAGREC_FIELDS(value)

  void infer(const Signature& types) const {
    resolve(value, types);
    types.add_output({DType::int64, {}});
  }
};

/// The inverse of SizeScalar. A graph keeps no table of symbols, so a tensor has to carry the size.
struct SizeFromData {
  static constexpr std::string_view name = "jagrec.size_from_data";
  static constexpr std::string_view summary =
      "From a scalar n of int64, a tensor of [n, 0], from which other ops can take n as a size. A GPU waits for n.";

  static void infer(const Signature& types) {
    types.expect_operands(1);
    types.expect(0, "a size", DType::int64, {});
    types.add_kernel_sized_output({DType::uint8, {dynamic, 0}});
  }
};

struct Arange {
  static constexpr std::string_view name = "jagrec.arange";
  static constexpr std::string_view summary = "0, 1, ... below the size `count`, as int64.";
  static constexpr OpTraits traits{.is_pure = true};
  Dim count{};
  JAGREC_FIELDS(count)

  void infer(const Signature& types) const { types.add_output(DType::int64, {resolve(count, types)}); }
};

template <class T>
struct CountFrom {
  T first;
  T* numbers;

  JAGREC_HOST_DEVICE void operator()(Index i) const { numbers[i] = i == 0 ? first : first + static_cast<T>(i); }
};

template <Eager B>
void kernel(const Constant& op, const B& backend, const KernelCall& call) {
  for_each_item(backend, 1, 1, CountFrom<float>{op.value, call.outputs[0].data<float>()});
}

template <Eager B>
void kernel(const SizeScalar& op, const B& backend, const KernelCall& call) {
  for_each_item(backend, 1, 1, CountFrom<Index>{evaluate(op.value, call.operands), call.outputs[0].data<Index>()});
}

template <Eager B>
void kernel(const SizeFromData& op, [[maybe_unused]] const B& backend, const KernelCall& call) {
  Index size = 0;
  if constexpr (Queued<B>) {
    backend.copy_to_host(&size, call.operands[0].address, sizeof size);
  } else {
    size = *call.operands[0].data<Index>();
  }
  if (size < 0) fail(op.name, "expected a size of 0 or more, got ", size);
  call.allocate(0, {size, 0});
}

template <Eager B>
void kernel(const Arange& /*op*/, const B& backend, const KernelCall& call) {
  for_each_item(backend, call.outputs[0].shape[0], 1, CountFrom<Index>{0, call.outputs[0].data<Index>()});
}

template <Backend B>
Tensor<float, B> constant(float value, const B& backend) {
  return Tensor<float, B>(dispatch(Constant{value}, backend, {}).front());
}

/// What may stand for a scalar tensor.
template <class T>
concept Number = std::is_arithmetic_v<T> || std::same_as<T, Dim>;

/// A scalar of `dtype`. Throws, on behalf of `operation`, if that cannot hold the number.
template <Number T, Backend B>
[[gnu::noinline]] AnyTensor<B> scalar(std::string_view operation, const T& number, DType dtype, const B& backend) {
  if constexpr (std::same_as<T, Dim>) {
    SizedCall<B> sized(backend, {});
    return converted(sized.run(SizeScalar{sized.bind(number)}), dtype);
  } else {
    const auto reject = [&] { fail(operation, "expected a number that ", dtype, " can hold, got ", +number); };
    if constexpr (std::is_floating_point_v<T>) {
      if (overflows(number, DType::float32)) reject();
    } else if (!is_floating(dtype)) {
      const auto integer = static_cast<Index>(number);
      if ((integer < 0 && std::is_unsigned_v<T>) || !holds_integer(dtype, integer)) reject();
      return scalar(operation, Dim(integer), dtype, backend);
    }
    return converted<B>(constant(static_cast<float>(number), backend), dtype);
  }
}

}  // namespace detail

namespace no_adl {

/// The vector 0, 1, ..., count − 1. In a model, pass a tensor's backend: `arange(x.size(1), x.backend())`.
template <Backend B = Cpu>
Tensor<Index, B> arange(const Dim& count, const B& backend = {}) {
  detail::SizedCall<B> sized(backend, {});
  return Tensor<Index, B>(sized.run(detail::Arange{sized.bind(count)}));
}

}  // namespace no_adl
}  // namespace jagrec
