#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/core/tensor.hpp"
#include "jagrec/graph/feature_placement.hpp"
#include "jagrec/graph/graph.hpp"
#include "jagrec/graph/traced.hpp"

namespace jagrec {
namespace detail {

/// One feature's share of a table's gradient, left unexpanded: the gradient of the lookup's output, and the lookup's
/// five jagged operands. `Value` is whatever stands for a tensor at that stage.
template <class Value>
struct SparseTerm {
  FeaturePlacement feature{};
  Value output_gradient{};
  std::array<Value, 5> bags{};

  template <class Function>
  auto transform(const Function& function) const {
    SparseTerm<decltype(function(output_gradient))> result{feature, function(output_gradient)};
    for (std::size_t slot = 0; slot < bags.size(); ++slot) result.bags[slot] = function(bags[slot]);
    return result;
  }
};

/// What the backward pass knows of one value. Its gradient is the sum of all the terms.
struct GradientTerms {
  bool wanted = false;  // Whether a trainable parameter reaches it.
  std::vector<ValueId> dense{};
  std::vector<SparseTerm<ValueId>> sparse{};
};

struct GradientRulesAccess {
  static auto& rules(auto& table) { return table.rules_; }
};

}  // namespace detail

/// What an op's gradient rule works with. The rule computes with traced tensors, so it adds nodes to the graph:
///
///     template <class B>
///     void gradient(Backward<B>& step) const { step.add(0, step.output_gradient() * factor); }
template <Eager B>
class Backward {
 public:
  using Value = Tensor<float, Traced<B>>;

  /// Each output of `node` has at most one dense term.
  Backward(const Traced<B>& backend, const Node& node, std::span<detail::GradientTerms> terms)
      : backend_(backend), node_(node), terms_(terms) {}

  Value operand(Index i) const { return Value(any_operand(i)); }
  Value output(Index i = 0) const { return Value(detail::traced_tensor(backend_, node_.outputs.at(i))); }

  /// An operand of any type, which may be absent.
  AnyTensor<Traced<B>> any_operand(Index i) const { return detail::traced_tensor(backend_, node_.operands.at(i)); }

  /// Every operand, in order.
  std::vector<AnyTensor<Traced<B>>> operands() const { return detail::traced_tensors(backend_, node_.operands); }

  /// For the functions that make a tensor from nothing, such as `full`.
  const Traced<B>& backend() const { return backend_; }

  /// The gradient of the only output.
  Value output_gradient() const { return Value(output_gradients().front()); }

  /// The gradient of each output. Those that the loss does not depend on are absent, but never all.
  std::vector<AnyTensor<Traced<B>>> output_gradients() const {
    std::vector<AnyTensor<Traced<B>>> gradients;
    for (const ValueId output : node_.outputs) {
      const std::vector<ValueId>& dense = terms_[output].dense;
      gradients.push_back(detail::traced_tensor(backend_, dense.empty() ? no_value : dense.front()));
    }
    return gradients;
  }

  /// Adds to an operand's gradient, which is float whatever its own floating type. If nothing needs it, the nodes that
  /// compute it are dropped.
  void add(Index i, const AnyTensor<Traced<B>>& gradient) {
    if (!wanted(i)) return;
    const TensorType type{DType::float32, any_operand(i).type().shape};
    if (gradient.dtype() != type.dtype || !detail::may_equal(gradient.type().shape, type.shape)) {
      detail::fail(node_.op, "expected a gradient of ", type, " for operand ", i, ", got ", gradient.type());
    }
    terms_[node_.operands[i]].dense.push_back(detail::traced_value(node_.op, backend_, gradient));
  }

  /// For a lookup: adds the share of a feature of `bags`, five jagged tensors, to a table's gradient.
  void add_sparse(Index table, const detail::FeaturePlacement& feature, std::span<const AnyTensor<Traced<B>>> bags) {
    const std::vector<ValueId>& incoming = terms_[node_.outputs.at(feature.output)].dense;
    if (!wanted(table) || incoming.empty()) return;
    detail::SparseTerm<ValueId> term{feature, incoming.front()};
    for (std::size_t slot = 0; slot < term.bags.size(); ++slot)
      term.bags[slot] = detail::state_of(bags[slot]).trace.value;
    terms_[node_.operands[table]].sparse.push_back(term);
  }

  /// Whether a trainable parameter reaches this operand.
  bool wanted(Index i) const { return node_.operands.at(i) != no_value && terms_[node_.operands[i]].wanted; }

 private:
  const Traced<B>& backend_;
  const Node& node_;
  std::span<detail::GradientTerms> terms_;
};

/// The gradient rules that `differentiate` may use, by op name. They are kept apart from the OpTable so that a program
/// that only serves compiles no backward pass.
template <Eager B>
class GradientRules {
 public:
  /// Adds the rule of each of `Ops` that has one.
  template <Op... Ops>
  GradientRules& add() {
    (add_one<Ops>(), ...);
    return *this;
  }

  /// Applies the rule of `node`'s op. Throws if there is none.
  void apply(const Node& node, Backward<B>& step) const {
    const auto found = rules_.find(node.op);
    if (found == rules_.end()) {
      detail::fail("differentiate", "the loss depends on a parameter through op \"", node.op,
                   "\", which has no rule in the GradientRules");
    }
    found->second(node, step);
  }

 private:
  friend detail::GradientRulesAccess;

  template <Op T>
  void add_one() {
    if constexpr (requires(const T& op, Backward<B>& step) { op.gradient(step); }) {
      rules_[T::name] = [](const Node& node, Backward<B>& step) {
        detail::from_attribute<T>(node.attributes).gradient(step);
      };
    }
  }

  std::map<std::string_view, void (*)(const Node&, Backward<B>&)> rules_;
};

}  // namespace jagrec
