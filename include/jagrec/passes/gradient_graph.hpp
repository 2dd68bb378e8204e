#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/canonicalize.hpp"
#include "jagrec/graph/exported.hpp"
#include "jagrec/ops/elementwise.hpp"
#include "jagrec/passes/input_needs.hpp"

namespace jagrec::detail {

/// Where a parameter's gradient lies among a GradientGraph's extra outputs.
struct GradientLayout {
  static constexpr Index absent = -1;

  Index parameter = 0;
  Index dense = absent;
  std::vector<SparseTerm<Index>> sparse{};
};

/// A graph that returns a pair: the model's own result, and a list of the tensors that make up its gradients.
template <Eager B>
struct GradientGraph {
  Exported<B> exported;
  std::vector<GradientLayout> layouts;  // For each trainable parameter that the loss depends on.
};

/// Reverse-mode differentiation of a graph's first output. It only appends nodes, so the graph stays pure.
template <Eager B>
class BackwardPass {
 public:
  BackwardPass(const Exported<B>& model, const GradientRules<B>& rules)
      : model_(model), rules_(rules), forward_(model.graph()), terms_(forward_.types().size()) {
    backend_.recording = std::make_shared<Recording>(Recording{data_of(forward_), ops_of(model.ops())});
    backend_.recording->graph.leaves.clear();
    backend_.recording->graph.input_needs = input_needs(forward_);
  }

  GradientGraph<B> run() && {
    mark_wanted();
    expect_separate_parameters();
    seed();
    std::for_each(forward_.nodes().rbegin(), forward_.nodes().rend(), [&](const Node& node) { visit(node); });

    for (const ValueId value : backend_.recording->kept) extra_output(value);
    std::vector<GradientLayout> layouts;
    for (ValueId parameter = 0; parameter < model_.parameters().size(); ++parameter) {
      const GradientTerms& terms = merge_dense_terms(parameter);
      if (!terms.wanted || (terms.dense.empty() && terms.sparse.empty())) continue;
      GradientLayout& layout = layouts.emplace_back(
          GradientLayout{parameter, extra_output(terms.dense.empty() ? no_value : terms.dense.front())});
      for (const SparseTerm<ValueId>& term : terms.sparse) {
        layout.sparse.push_back(term.transform([&](ValueId value) { return extra_output(value); }));
      }
    }
    GraphData& graph = backend_.recording->graph;
    const pytree::Spec leaf{.type = std::string(tensor_type)};
    const pytree::Spec extras{.type = "list", .children = std::vector<pytree::Spec>(extras_.size(), leaf)};
    graph.output_spec = pytree::Spec{.type = "tuple", .children = {graph.output_spec, extras}};
    canonicalize(graph);
    return {{std::move(*backend_.recording), model_.parameters().values()}, std::move(layouts)};
  }

 private:
  void mark_wanted() {
    for (ValueId value = 0; const AnyTensor<B>& parameter : model_.parameters().values()) {
      terms_[value++].wanted = is_trainable(parameter);
    }
    const OpSet& ops = ops_of(model_.ops());
    for (const Node& node : forward_.nodes()) {
      const Index count = std::min<Index>(ops[node.op].traits.gradient_operands, std::ssize(node.operands));
      const bool reached = std::any_of(node.operands.begin(), node.operands.begin() + count,
                                       [&](ValueId operand) { return operand != no_value && terms_[operand].wanted; });
      for (const ValueId output : node.outputs) {
        terms_[output].wanted = reached && is_floating(forward_.types()[output].dtype);
      }
    }
  }

  /// Two views that share only some elements would each update them.
  void expect_separate_parameters() const {
    const std::vector<AnyTensor<B>>& parameters = model_.parameters().values();
    std::multimap<std::uintptr_t, ValueId> starts;
    for (ValueId i = 0; i < std::ssize(parameters); ++i) {
      const TensorRef parameter = ref_of(parameters[i]);
      if (terms_[i].wanted && parameter.address != nullptr && parameter.bytes() > 0) {
        starts.emplace(std::bit_cast<std::uintptr_t>(parameter.address), i);
      }
    }
    const auto overlap = std::adjacent_find(starts.begin(), starts.end(), [&](const auto& first, const auto& second) {
      return first.first + parameters[first.second].type().bytes() > second.first;
    });
    if (overlap != starts.end()) {
      fail("differentiate", "expected parameters that are the same tensor or separate, got ",
           model_.parameters().keys()[overlap->second], " and ", model_.parameters().keys()[std::next(overlap)->second],
           ", which overlap");
    }
  }

  void seed() {
    const TensorType loss = forward_.outputs().empty() ? TensorType{} : forward_.types()[forward_.outputs().front()];
    if (loss != TensorType{DType::float32, {}}) {
      fail("differentiate", "expected the first tensor that the model returns to be a loss of float32[], got ", loss,
           "; take its mean or sum");
    }
    GradientTerms& terms = terms_[forward_.outputs().front()];
    const auto one = constant(1, backend_);
    if (terms.wanted) terms.dense.push_back(state_of(one).trace.value);
  }

  void visit(const Node& node) {
    bool reached = false;
    for (const ValueId output : node.outputs) {
      const GradientTerms& terms = merge_dense_terms(output);
      if (!terms.sparse.empty())
        fail("differentiate", "expected tables that are parameters, got one made by ", node.op,
             "; index_select takes rows of any tensor");
      reached = reached || !terms.dense.empty();
    }
    Backward<B> step(backend_, node, terms_);
    if (reached) rules_.apply(node, step);
  }

  const GradientTerms& merge_dense_terms(ValueId value) {
    std::vector<ValueId>& dense = terms_[value].dense;
    for (; dense.size() > 1; dense.pop_back()) {
      const auto term = [&](ValueId id) { return traced_tensor(backend_, id).template as<float>(); };
      const auto total = term(dense.front()) + term(dense.back());
      dense.front() = state_of(total).trace.value;
    }
    return terms_[value];
  }

  /// Makes `value` an output, once, and returns its place among the extra ones.
  Index extra_output(ValueId value) {
    if (value == no_value) return GradientLayout::absent;
    const auto [entry, is_new] = extras_.try_emplace(value, std::ssize(extras_));
    if (is_new) backend_.recording->graph.outputs.push_back(value);
    return entry->second;
  }

  const Exported<B>& model_;
  const GradientRules<B>& rules_;
  const Graph& forward_;
  Traced<B> backend_;
  std::vector<GradientTerms> terms_;  // For each value of the forward graph.
  std::map<ValueId, Index> extras_;
};

}  // namespace jagrec::detail
