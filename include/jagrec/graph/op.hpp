#pragma once

#include <concepts>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/backend.hpp"
#include "jagrec/graph/graph.hpp"
#include "jagrec/graph/kernel_call.hpp"
#include "jagrec/graph/signature.hpp"
#include "jagrec/pytree/attribute_codec.hpp"

namespace jagrec {

template <Eager B>
class Backward;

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

template <Op T, Eager B>
void run_kernel(const T& op, const B& backend, const KernelCall& call) {
  static_assert(requires { kernel(op, backend, call); },
                "this op has no kernel for this backend: include <jagrec/jagrec.hpp>, or declare "
                "kernel(const Op&, const Backend&, const KernelCall&) in the op's namespace");
  kernel(op, backend, call);
}

/// An op, with its attributes, whose type is known at run time.
template <Eager B>
class AnyOp {
 public:
  virtual ~AnyOp() = default;
  virtual void infer(const Signature& types) const = 0;
  virtual void run(const B& backend, const KernelCall& call) const = 0;
  /// False if the op has no gradient rule.
  virtual bool gradient(Backward<B>& step) const = 0;
};

template <Op T, Eager B>
class ErasedOp final : public AnyOp<B> {
 public:
  explicit ErasedOp(const Attribute& attributes) : op_(from_attribute<T>(attributes)) {}

  void infer(const Signature& types) const override { op_.infer(types); }
  void run(const B& backend, const KernelCall& call) const override { run_kernel(op_, backend, call); }

  bool gradient([[maybe_unused]] Backward<B>& step) const override {
    constexpr bool has_rule = requires { op_.gradient(step); };
    if constexpr (has_rule) op_.gradient(step);
    return has_rule;
  }

 private:
  T op_;
};

}  // namespace detail

/// The ops that a graph may use, by name, with their kernels for `B`. It is a value: there is no global registry.
template <Eager B>
class OpTable {
 public:
  /// Adds each of `Ops`. Throws if another op has taken its name.
  template <Op... Ops>
  OpTable& add() {
    (add(Ops::name, &make<Ops>), ...);
    return *this;
  }

  /// The op that `node` calls. Throws if it is unknown, or its attributes are not that op's.
  std::shared_ptr<const detail::AnyOp<B>> instantiate(const Node& node) const {
    const auto found = factories_.find(node.op);
    if (found == factories_.end()) detail::fail("OpTable", "unknown op \"", node.op, "\": add it to the table");
    try {
      return found->second(node.attributes);
    } catch (const Error& error) {
      detail::fail(node.op, "bad attributes: ", error.what());
    }
  }

 private:
  using Factory = std::shared_ptr<const detail::AnyOp<B>> (*)(const Attribute&);

  template <Op T>
  static std::shared_ptr<const detail::AnyOp<B>> make(const Attribute& attributes) {
    return std::make_shared<const detail::ErasedOp<T, B>>(attributes);
  }

  void add(std::string_view name, Factory factory) {
    if (factories_.emplace(name, factory).first->second != factory) {
      detail::fail("OpTable", "two ops are named \"", name, '"');
    }
  }

  std::map<std::string, Factory, std::less<>> factories_;
};

}  // namespace jagrec
