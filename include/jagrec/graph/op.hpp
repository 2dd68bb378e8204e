#pragma once

#include <concepts>
#include <map>
#include <memory>
#include <string_view>

#include "jagrec/core/backend.hpp"
#include "jagrec/graph/graph.hpp"
#include "jagrec/graph/kernel_call.hpp"
#include "jagrec/graph/signature.hpp"
#include "jagrec/pytree/attribute_codec.hpp"

namespace jagrec {

/// One kind of graph node. The library's ops and a user's are written alike:
///
///     struct Scale {
///       static constexpr std::string_view name = "acme.scale";   // unique and stable: files store it
///       float factor;
///       JAGREC_FIELDS(factor)                                    // the attributes, if there are any
///       void infer(const Signature& types) const;                // checks operands, adds outputs
///       template <class B> void gradient(Backward<B>& step) const;   // optional
///     };
///     void kernel(const Scale& op, const Cpu& backend, const KernelCall& call);   // in the op's namespace
template <class T>
concept Op = requires(const T& op, const Signature& types) {
  { T::name } -> std::convertible_to<std::string_view>;
  op.infer(types);
};

namespace detail {

struct OpTableAccess;

/// An op type's shape rule and its kernel for `B`, as plain functions of an op's address. Everything that handles ops
/// works through this, and so is compiled once and not for each op.
template <Eager B>
struct OpInterface {
  std::string_view name;
  void (*infer)(const void* op, const Signature& types);
  void (*kernel)(const void* op, const B& backend, const KernelCall& call);

  /// Allocates the outputs whose sizes `infer` knew, and calls the kernel.
  [[gnu::noinline]] void run(const void* op, const B& backend, const KernelCall& call) const {
    const auto is_sized = [](const TensorRef& output) { return output.shape.numel() != dynamic; };
    for (Index i = 0; i < std::ssize(call.outputs); ++i) {
      TensorRef& output = call.outputs[i];
      if (output.present() && is_sized(output)) output.address = call.output_memory(i, output);
    }
    if constexpr (Queued<B>) {
      const auto scope = device_scope(backend);
      kernel(op, backend, call);
    } else {
      kernel(op, backend, call);
    }
    for (const TensorRef& output : call.outputs) {
      if (output.present() && !is_sized(output)) fail(name, "expected its kernel to allocate the output of ", output);
    }
  }
};

template <Op T, Eager B>
inline constexpr OpInterface<B> interface_of{
    T::name, [](const void* op, const Signature& types) { static_cast<const T*>(op)->infer(types); },
    [](const void* op, const B& backend, const KernelCall& call) {
      static_assert(
          requires { kernel(*static_cast<const T*>(op), backend, call); },
          "this op has no kernel for this backend: include <jagrec/jagrec.hpp>, or for Cuda jagrec.cuh, or declare "
          "kernel(const Op&, const Backend&, const KernelCall&) in the op's namespace");
      kernel(*static_cast<const T*>(op), backend, call);
    }};

/// What a graph needs of an op type beside that: to make one from a node's attributes.
template <Eager B>
struct OpDefinition : OpInterface<B> {
  void* (*create)(const Attribute& attributes);
  void (*destroy)(void* op);
};

template <Op T>
void* create_op(const Attribute& attributes) {
  return new T(from_attribute<T>(attributes));
}

template <Op T, Eager B>
const OpDefinition<B>& definition_of() {
  static constexpr OpDefinition<B> definition{interface_of<T, B>, &create_op<T>,
                                              [](void* op) { delete static_cast<T*>(op); }};
  return definition;
}

/// An op, with its attributes, whose type is known at run time.
template <Eager B>
class AnyOp {
 public:
  /// Throws if the attributes are not that op's.
  AnyOp(const OpDefinition<B>& definition, const Attribute& attributes) : definition_(&definition) {
    try {
      op_.reset(definition.create(attributes), definition.destroy);
    } catch (const Error& error) {
      fail(definition.name, "bad attributes: ", error.what());
    }
  }

  void infer(const Signature& types) const { definition_->infer(op_.get(), types); }
  void run(const B& backend, const KernelCall& call) const { definition_->run(op_.get(), backend, call); }

 private:
  const OpDefinition<B>* definition_;
  std::shared_ptr<void> op_;
};

}  // namespace detail

/// The ops that a graph may use, by name, with their kernels for `B`. It is a value: there is no global registry.
template <Eager B>
class OpTable {
 public:
  /// Adds each of `Ops`. Throws if another op has taken its name.
  template <Op... Ops>
  OpTable& add() {
    (add(detail::definition_of<Ops, B>()), ...);
    return *this;
  }

 private:
  friend detail::OpTableAccess;

  [[gnu::noinline]] void add(const detail::OpDefinition<B>& definition) {
    if (definitions_.emplace(definition.name, &definition).first->second != &definition) {
      detail::fail("OpTable", "two ops are named \"", definition.name, '"');
    }
  }

  std::map<std::string_view, const detail::OpDefinition<B>*> definitions_;
};

namespace detail {

struct OpTableAccess {
  template <Eager B>
  static void add(OpTable<B>& ops, const OpDefinition<B>& definition) {
    ops.add(definition);
  }

  template <Eager B>
  static const OpDefinition<B>& find(const OpTable<B>& ops, std::string_view name) {
    const auto found = ops.definitions_.find(name);
    if (found == ops.definitions_.end()) fail("OpTable", "unknown op \"", name, "\": add it to the table");
    return *found->second;
  }
};

/// The op that `node` calls. Throws if it is not in the table.
template <Eager B>
AnyOp<B> instantiate(const OpTable<B>& ops, const Node& node) {
  return {OpTableAccess::find(ops, node.op), node.attributes};
}

}  // namespace detail
}  // namespace jagrec
