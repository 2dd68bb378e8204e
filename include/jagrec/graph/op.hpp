#pragma once

#include <concepts>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include "jagrec/core/backend.hpp"
#include "jagrec/graph/kernel_call.hpp"
#include "jagrec/graph/signature.hpp"
#include "jagrec/pytree/attribute_codec.hpp"

namespace jagrec {

/// One kind of graph node. The library's ops and a user's are written alike:
///
///     struct Scale {
///       static constexpr std::string_view name = "acme.scale";   // unique and stable: files store it
///       float factor = 1;                                        // the default, for a node that does not say
///       JAGREC_FIELDS(factor)                                    // the attributes, if there are any
///       void infer(const Signature& types) const;                // checks operands, adds outputs
///     };
///     void kernel(const Scale& op, const Cpu& backend, const KernelCall& call);   // in the op's namespace
///
/// These members are optional:
///
///     static constexpr std::string_view summary = "x * factor";
///     static constexpr OpTraits traits{.version = 2, .is_pure = true};
///     template <class B> void gradient(Backward<B>& step) const;
///     static Attribute upgrade(int version, const Attribute& attributes);   // from an older version's to its own
///     State prepare(const Cpu& backend, std::span<const TensorRef> operands) const;   // see KernelCall::prepared
template <class T>
concept Op = requires(const T& op, const Signature& types) {
  { T::name } -> std::convertible_to<std::string_view>;
  op.infer(types);
};

/// What passes and files may assume of an op.
struct OpTraits {
  /// Raise it when the op gains an attribute or changes one. A file with a later version is refused.
  int version = 1;
  /// Its outputs follow from its operands and attributes alone, so a plan may compute them once if those are constant.
  bool is_pure = false;
  /// Its one output is always its first operand's memory, under another shape. Its kernel copies that memory, and runs
  /// only where the output needs memory of its own.
  bool is_view = false;
  /// A gradient reaches only the first so many operands. The rest give their sizes, for instance.
  int gradient_operands = std::numeric_limits<int>::max();
};

template <Eager B>
class Backward;  // graph/backward.hpp

namespace detail {

/// An op type's shape rule and its kernel for one backend, as plain functions of an op's address. Everything that
/// handles ops works through this, and so is compiled once and not for each op and backend.
struct OpInterface {
  std::string_view name{};
  OpTraits traits{};
  void (*infer)(const void* op, const Signature& types) = nullptr;
  void (*kernel)(const void* op, const void* backend, const KernelCall& call) = nullptr;
  /// For an op whose output is, at some shapes, a contiguous part of its first operand: at which element that starts.
  std::optional<Index> (*view_start)(const void* op, std::span<const TensorRef> operands,
                                     const Shape& output) = nullptr;
};

/// What a graph needs of an op type beside that. A function is null if the op lacks that member.
struct OpDefinition : OpInterface {
  std::string_view summary{};
  bool has_gradient = false;
  void* (*create)(std::string_view name, const Attribute& attributes) = nullptr;
  void (*destroy)(void* op) = nullptr;
  Attribute (*defaults)() = nullptr;
  Attribute (*upgrade)(int version, const Attribute& attributes) = nullptr;
  std::shared_ptr<const void> (*prepare)(const void* op, const void* backend,
                                         std::span<const TensorRef> operands) = nullptr;
  /// The op that does what this one does, and then a ReLU. Null unless the backend has a kernel for it.
  const OpDefinition* with_relu = nullptr;
};

template <class T, class B>
concept HasKernel = requires(const T& op, const B& backend, const KernelCall& call) { kernel(op, backend, call); };

template <class T, Eager B>
void call_kernel(const void* op, const void* backend, const KernelCall& call) {
  static_assert(
      HasKernel<T, B>,
      "this op has no kernel for this backend: include <jagrec/jagrec.hpp>, or for Cuda jagrec.cuh, or declare "
      "kernel(const Op&, const Backend&, const KernelCall&) in the op's namespace");
  if constexpr (Queued<B>) {
    const auto scope = device_scope(*static_cast<const B*>(backend));
    kernel(*static_cast<const T*>(op), *static_cast<const B*>(backend), call);
  } else {
    kernel(*static_cast<const T*>(op), *static_cast<const B*>(backend), call);
  }
}

template <class T>
void call_infer(const void* op, const Signature& types) {
  static_cast<const T*>(op)->infer(types);
}

template <class T>
std::optional<Index> call_view_start(const void* op, std::span<const TensorRef> operands, const Shape& output) {
  return static_cast<const T*>(op)->view_start(operands, output);
}

// An older op may have an attribute with the name of an optional member, so each is known by its type too.
template <Op T, Eager B>
consteval OpInterface make_interface() {
  OpInterface interface{.name = T::name, .infer = &call_infer<T>, .kernel = &call_kernel<T, B>};
  if constexpr (requires { requires std::same_as<decltype(&T::traits), const OpTraits*>; }) {
    interface.traits = T::traits;
  }
  if constexpr (requires(const T& op) { op.view_start(std::span<const TensorRef>(), Shape()); }) {
    interface.view_start = &call_view_start<T>;
  }
  return interface;
}

template <Op T, Eager B>
inline constexpr OpInterface interface_of = make_interface<T, B>();

template <class T>
[[gnu::cold]] void* create_op(std::string_view /*name*/, const Attribute& attributes) {
  return new T(from_attribute<T>(attributes));
}

template <class T>
void destroy_op(void* op) {
  delete static_cast<T*>(op);
}

template <class Fields>
[[gnu::cold]] Attribute default_attributes() {
  static const Attribute defaults = to_attribute(Fields{});
  return defaults;
}

template <class T, Eager B>
std::shared_ptr<const void> call_prepare(const void* op, const void* backend, std::span<const TensorRef> operands) {
  auto state = static_cast<const T*>(op)->prepare(*static_cast<const B*>(backend), operands);
  return std::make_shared<const decltype(state)>(std::move(state));
}

template <Op T, Eager B>
consteval OpDefinition make_definition();

template <Op T, Eager B>
inline constexpr OpDefinition definition_of = make_definition<T, B>();

template <Op T, Eager B>
consteval OpDefinition make_definition() {
  OpDefinition definition{make_interface<T, B>()};
  definition.has_gradient = requires(const T& op, Backward<B>& step) { op.gradient(step); };
  definition.create = &create_op<T>;
  definition.destroy = &destroy_op<T>;
  if constexpr (requires { requires std::same_as<decltype(&T::summary), const std::string_view*>; }) {
    definition.summary = T::summary;
  }
  if constexpr (BuiltFromAttributes<T>) {
    using Fields = typename T::Attributes;
    if constexpr (HasFields<Fields> && std::is_default_constructible_v<Fields>) {
      definition.defaults = &default_attributes<Fields>;
    }
  } else if constexpr (HasFields<T> && std::is_default_constructible_v<T>) {
    definition.defaults = &default_attributes<T>;
  }
  if constexpr (requires { definition.upgrade = &T::upgrade; }) definition.upgrade = &T::upgrade;
  if constexpr (requires(const T& op, const B& backend) { op.prepare(backend, std::span<const TensorRef>()); }) {
    definition.prepare = &call_prepare<T, B>;
  }
  if constexpr (requires { requires HasKernel<typename T::WithRelu, B>; }) {
    definition.with_relu = &definition_of<typename T::WithRelu, B>;
  }
  return definition;
}

}  // namespace detail
}  // namespace jagrec
