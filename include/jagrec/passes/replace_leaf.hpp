#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/graph/leaf.hpp"
#include "jagrec/passes/rewrite.hpp"

namespace jagrec {
namespace detail {

/// Throws, on behalf of `operation`, if there are none.
inline std::vector<LeafCall> calls_of(std::string_view operation, const Graph& graph, std::string_view path) {
  std::vector<LeafCall> calls;
  for (const LeafCall& leaf : graph.leaves()) {
    if (leaf.path == path) calls.push_back(leaf);
  }
  if (!calls.empty()) return calls;
  std::set<std::string_view> seen;
  std::vector<std::string> paths;
  for (const LeafCall& leaf : graph.leaves()) {
    if (seen.insert(leaf.path).second) paths.push_back(leaf.path);
  }
  fail(operation, "no leaf at \"", path, "\"; have ", Keys(std::move(paths)));
}

/// The part of `replace_leaf` that does not depend on the new module's type.
template <Eager B>
class LeafReplacement : public Rewrite<B> {
 public:
  static constexpr std::string_view operation = "replace_leaf";

  LeafReplacement(const Exported<B>& model, std::string_view path)
      : Rewrite<B>(model), calls_(calls_of(operation, model.graph(), path)) {
    for (const Parameter& parameter : this->parameters()) known_[identity_of(parameter.tensor)] = parameter.value;
    known_.erase("");
    this->graph().input_needs.clear();  // The new module may read other keys.
    release_parameters(model.graph(), path);
  }

  const std::vector<LeafCall>& calls() const { return calls_; }

  /// A tensor that the graph already has stays one parameter, so a shared table stays shared.
  AnyTensor<Traced<B>> add_parameter(const std::string& path, const AnyTensor<B>& tensor) {
    if (!tensor.type().present() || !tensor.is_contiguous()) {
      fail(operation, "at ", path, ", expected a contiguous parameter, got ", tensor.type());
    }
    const std::string identity = identity_of(tensor);
    const ValueId value =
        known_.contains(identity) ? known_[identity] : this->backend().recording->add_value(tensor.type());
    if (!identity.empty()) known_[identity] = value;
    std::vector<Parameter>& kept = this->parameters();
    if (std::ranges::find(kept, value, &Parameter::value) == kept.end()) {
      // An old tensor that other nodes still read gives up its path.
      if (const auto old = std::ranges::find(kept, path, &Parameter::path); old != kept.end()) {
        while (old->path == path || std::ranges::count(kept, old->path, &Parameter::path) > 1) old->path += ".replaced";
      }
      kept.push_back({path, tensor, value});
    }
    return traced_tensor(this->backend(), value);
  }

  /// The leaves of a call's arguments.
  std::vector<AnyTensor<Traced<B>>> inputs_of(const LeafCall& call) const {
    std::vector<ValueId> values(call.operands.begin(), call.operands.end() - call.parameter_names.size());
    std::erase(values, no_value);
    return this->tensors(values);
  }

  /// Gives the consumers of `call` these leaves of the new result.
  void redirect(const LeafCall& call, const std::vector<AnyTensor<Traced<B>>>& outputs) {
    const std::vector<std::string> paths = call.output_spec.leaf_paths(output_root);
    std::map<ValueId, ValueId> replaced;
    for (const ValueId operand : call.operands) replaced[operand] = operand;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const TensorType& type = this->graph().types[call.outputs[i]];
      if (outputs[i].dtype() != type.dtype || !may_equal(outputs[i].type().shape, type.shape)) {
        fail(operation, "at ", paths[i], ", expected ", type, ", got ", outputs[i].type());
      }
      // The graph does not say which consumers of such a value had it from the module.
      const ValueId value = traced_value(operation, this->backend(), outputs[i]);
      if (replaced.try_emplace(call.outputs[i], value).first->second != value) {
        fail(operation, "at ", paths[i], ", expected the tensor that the old module passed on unchanged, got another");
      }
      this->substitute(call.outputs[i], value);
    }
  }

 private:
  using Parameter = typename Rewrite<B>::Parameter;

  /// Drops the old module's parameters. One that something else reads stays, under another leaf's name for it if any.
  void release_parameters(const Graph& graph, std::string_view path) {
    std::set<ValueId> used(graph.outputs().begin(), graph.outputs().end());
    std::vector<bool> is_replaced(graph.nodes().size());
    std::map<ValueId, std::string> other_paths;
    for (const LeafCall& leaf : graph.leaves()) {
      const auto parameters = leaf.operands.end() - leaf.parameter_names.size();
      std::fill_n(is_replaced.begin() + leaf.first_node, leaf.node_count, leaf.path == path);
      used.insert(leaf.operands.begin(), leaf.path == path ? parameters : leaf.operands.end());
      for (Index i = 0; leaf.path != path && i < leaf.parameter_names.size(); ++i) {
        other_paths.try_emplace(parameters[i], join_path(leaf.path, leaf.parameter_names[i]));
      }
    }
    for (std::size_t i = 0; i < is_replaced.size(); ++i) {
      if (!is_replaced[i]) used.insert(graph.nodes()[i].operands.begin(), graph.nodes()[i].operands.end());
    }

    const LeafCall& call = calls_.front();
    const std::set<ValueId> own(call.operands.end() - call.parameter_names.size(), call.operands.end());
    std::erase_if(this->parameters(),
                  [&](const Parameter& old) { return own.contains(old.value) && !used.contains(old.value); });
    for (Parameter& old : this->parameters()) {
      const bool is_named_here = path.empty() || old.path.starts_with(text(path, '.'));
      if (own.contains(old.value) && is_named_here && other_paths.contains(old.value))
        old.path = other_paths[old.value];
    }
  }

  std::vector<LeafCall> calls_;
  std::map<std::string, ValueId> known_;
};

}  // namespace detail

/// The leaf at `path` in a traced or loaded model, as a module again. It shares the model's weights. Throws if there is
/// no such leaf, or it is not a `Module`.
template <LeafModule Module, Eager B>
Module rebuild_leaf(const Exported<B>& model, std::string_view path) {
  const LeafCall call = detail::calls_of("rebuild_leaf", model.graph(), path).front();
  std::vector<AnyTensor<B>> weights;
  for (auto value = call.operands.end() - call.parameter_names.size(); value != call.operands.end(); ++value) {
    weights.push_back(model.parameters().values()[*value]);
  }
  return detail::on_behalf_of(detail::text("rebuild_leaf: ", path), [&] {
    const B backend = weights.empty() ? B{} : weights.front().backend();
    return detail::with_parameters<B>("", detail::LeafTraits<Module>::rebuild(call.metadata, backend), weights);
  });
}

/// The model with `module` in place of the leaf at `path`, at each of its calls. `model` is unchanged, and shares the
/// other weights. The new module may be any pytree that takes the same arguments and gives a result of the same
/// structure. Its keys may come in another order, and with others among them: consumers still get theirs by name.
/// Throws, naming the place, if the result does not fit.
template <Eager B, class Module>
Exported<B> replace_leaf(const Exported<B>& model, std::string_view path, const Module& module) {
  using Replacement = detail::LeafReplacement<B>;
  Replacement rewrite(model, path);
  const auto add_parameter = [&](const detail::Path& place, const AnyTensor<B>& tensor) {
    return rewrite.add_parameter(place.str(), tensor);
  };
  const auto traced = detail::map_leaves<Traced<B>>(module, add_parameter, {.root = path});
  detail::announce_leaves(rewrite.backend(), traced, {.root = path});

  for (const LeafCall& call : rewrite.calls()) {
    const auto inputs = rewrite.inputs_of(call);
    std::vector<AnyTensor<Traced<B>>> outputs;
    detail::with_argument_types<std::remove_const_t<decltype(traced)>>(
        inputs.empty() ? DType::none : inputs.front().dtype(), [&]<class Arguments>(std::type_identity<Arguments>) {
          const auto arguments =
              detail::Unflatten<Traced<B>>{{Replacement::operation}, inputs}.template build<Arguments>(
                  call.input_spec, {.root = detail::input_root});
          detail::FlattenLike<detail::LeafSink<Traced<B>>>{{Replacement::operation}, {outputs}}.walk(
              call.output_spec, detail::apply_module(traced, arguments), {.root = detail::output_root});
        });
    rewrite.redirect(call, outputs);
  }
  return std::move(rewrite).finish();
}

}  // namespace jagrec
