#pragma once

// The bodies of what program.hpp declares. A server that links the compiled library needs only the declarations.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/graph/queue_order.hpp"
#include "jagrec/passes/fuse.hpp"
#include "jagrec/passes/narrow_reads.hpp"
#include "jagrec/runtime/conform.hpp"
#include "jagrec/runtime/program.hpp"

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/runtime/serving_plans.ipp"
#include "jagrec/runtime/shared_plans.ipp"
#endif

namespace jagrec {
namespace detail {

[[noreturn]] inline void reject_input(const std::string& path, const TensorType& traced, const TensorType& given,
                                      bool is_deferred) {
  std::string dimension;
  for (int axis = 0; traced.shape.rank() == given.shape.rank() && axis < given.shape.rank(); ++axis) {
    if (dimension.empty() && !may_equal(traced.shape[axis], given.shape[axis])) dimension = text(", dimension ", axis);
  }
  fail("run", "at ", path, dimension, ", expected ", traced, is_deferred ? ", got a deferred " : ", got ", given);
}

/// Of those that have elements, each once.
template <Queued B>
std::vector<B> backends_of(const std::vector<AnyTensor<B>>& tensors) {
  std::vector<B> backends;
  for (const AnyTensor<B>& tensor : tensors) {
    if (state_of(tensor).address == nullptr) continue;
    if (std::ranges::count(backends, tensor.backend()) == 0) backends.push_back(tensor.backend());
  }
  return backends;
}

/// Throws unless one of a graph's inputs may be of this type.
inline void expect_input(const Graph& graph, Index leaf, const TensorType& given, bool is_deferred,
                         bool is_narrow_offsets = false) {
  const TensorType& traced = graph.types()[graph.parameter_paths().size() + leaf];
  if ((given.dtype != traced.dtype && !is_narrow_offsets) || !may_equal(given.shape, traced.shape) || is_deferred) {
    reject_input(graph.input_spec().leaf_paths(input_root)[leaf], traced, given, is_deferred);
  }
}

}  // namespace detail

template <Eager B>
Program<B>::Program(Exported<B> exported, const CompileOptions& options) : exported_(std::move(exported)) {
  for (const auto& [path, parameter] : parameters()) {
    if (!parameter.is_deferred()) continue;
    detail::fail("compile", "expected weights with elements, got a deferred ", path, "; materialize the model first");
  }
  if constexpr (std::same_as<B, Cpu>) {
    if (options.for_serving) {
      serving_ = std::make_shared<const detail::ServingPlans>(exported_, options.fuse);
      plan_ = {serving_, &serving_->plain()};
      shared_ = {serving_, &serving_->shared()};
      return;
    }
  }
  // Constants live with the first weight. A GPU's graph without weights does not say which device it is for.
  const bool has_weights = parameters().size() > 0;
  const B backend = has_weights ? detail::on_heap(parameters().values().front().backend()) : B{};
  const auto allocate = [&](Index bytes) { return backend.allocate(bytes); };
  // cuBLAS may sum a transposed operand in another order.
  const detail::PlanOptions planning{.fuses_elementwise = options.fuse,
                                     .folds_transposes = options.fuse && !detail::Queued<B>,
                                     .folds_constants = has_weights || !detail::Queued<B>};
  detail::Plan plan = detail::make_plan(graph(), detail::ops_of(exported_.ops()),
                                        detail::states_of(parameters().values()), {&backend, allocate}, planning);
  if constexpr (detail::Queued<B>) plan.readers = make_weight_readers(detail::backends_of(parameters().values()));
  plan_ = std::make_shared<const detail::Plan>(std::move(plan));
}

template <Eager B>
Dict<AnyValue<B>> Program<B>::run(const Dict<AnyValue<B>>& inputs) const {
  Workspace<B> workspace;
  workspace.outlives_request_ = false;
  return run(workspace, inputs);
}

template <Eager B>
Dict<AnyValue<B>> Program<B>::run(Workspace<B>& workspace, const Dict<AnyValue<B>>& inputs) const {
  std::vector<AnyValue<B>> ordered(this->inputs().size());
  for (const auto& [name, value] : inputs) ordered[plan_->inputs.names.index_of(name, "run")] = value;
  std::vector<AnyValue<B>> results(outputs().size());
  run(workspace, ordered, results);
  return {plan_->outputs.names, std::move(results)};
}

template <Eager B>
void Program<B>::run(Workspace<B>& workspace, std::span<const AnyValue<B>> inputs,
                     std::span<AnyValue<B>> outputs) const {
  if (outputs.size() != this->outputs().size()) {
    detail::fail("run", "expected room for the outputs ", plan_->outputs.names, ", got room for ", outputs.size());
  }
  const typename Workspace<B>::RunScope scope{workspace};
  workspace.arguments_.assign(inputs.begin(), inputs.end());
  run_ports(workspace);
  wrap_results(workspace, outputs);
}

template <Eager B>
void Program<B>::take_arguments(Workspace<B>& workspace, const detail::InputLeaves<B>& leaves) const {
  workspace.arguments_.resize(inputs().size());
  for (auto tensor = leaves.tensors.begin(); const auto& [port, slot] : plan_->inputs.place_of_leaf) {
    detail::ValueParts<B>& value = detail::ValueAccess::parts(workspace.arguments_[port]);
    value.kind = inputs()[port].kind;
    value.keys = inputs()[port].keys;
    value.layout = plan_->inputs.leaves[port].layout;
    value.slots[slot] = *tensor++;
  }
}

template <Eager B>
const detail::SharedPlan* Program<B>::run_ports(Workspace<B>& workspace) const {
  if (workspace.arguments_.size() != inputs().size()) {
    detail::fail("run", "expected the inputs ", plan_->inputs.names, ", got ", workspace.arguments_.size(), " values");
  }
  const std::vector<AnyTensor<B>>& weights = parameters().values();
  const AnyTensor<B>* first = workspace.arguments_.empty() && !weights.empty() ? &weights.front() : nullptr;
  for (const AnyValue<B>& argument : workspace.arguments_) {
    if (first == nullptr && argument.values().type().present()) first = &argument.values();
  }
  B backend = first == nullptr ? B{} : first->backend();
  if constexpr (std::same_as<B, Cpu>) {
    // Otherwise results would depend on how a request is cut into tiles.
    if (serving_) detail::forbid_bfloat16_products(backend);
  }
  const B allocator = workspace.outlives_request_ ? detail::on_heap(backend) : backend;
  workspace.use_with(backend);
  const detail::SharedPlan* const shared = take_inputs(workspace);
  const detail::Plan& plan = shared != nullptr ? shared->plan : *plan_;
  workspace.executor_.begin(plan);
  bind_inputs(workspace, plan);
  if (shared != nullptr) {
    detail::bind_users(workspace.executor_, *shared, workspace.users_);
    detail::expand_hinted_sizes(workspace.hinted_, graph().hints(), *shared, workspace.given_,
                                workspace.users_.samples());
  }
  detail::HintChecker("run", graph().input_spec(), workspace.hinted_).check(graph().hints(), plan.first_hint_with_name);

  // The weights' queue is not held until the end, which would make the streams that share them take turns.
  detail::QueueOrder<B> weights_order(backend);
  detail::QueueOrder<B> inputs_order(backend);
  for (const AnyTensor<B>& weight : weights) weights_order.add(weight);
  for (const AnyValue<B>& argument : workspace.arguments_) {
    for (const AnyTensor<B>& tensor : detail::ValueAccess::parts(argument).slots) inputs_order.add(tensor);
  }
  weights_order.start();
  inputs_order.start();
  const auto allocate = [&](Index bytes) { return allocator.allocate(bytes); };
  const auto run = [&] { workspace.executor_.run(plan, {&backend, allocate, overlays_}, workspace.outlives_request_); };
  if constexpr (detail::Queued<B>) {
    read_weights(backend, plan.readers.get(), run);
    if (detail::HeldMemory* const held = memory_of_graph(backend)) {
      workspace.executor_.share_memory(*held);
      held->push_back(plan_);
      held->push_back(std::make_shared<const std::vector<AnyValue<B>>>(workspace.arguments_));
    }
  } else {
    run();
  }
  inputs_order.finish();
  const bool has_own_outputs = shared != nullptr && shared->graph_outputs;
  collect_results(workspace, plan, has_own_outputs ? *shared->graph_outputs : graph().outputs(), allocator);
  return shared;
}

template <Eager B>
const detail::SharedPlan* Program<B>::take_inputs(Workspace<B>& workspace) const {
  using detail::JaggedSlot;
  if (workspace.batch_copies_.size() < inputs().size()) workspace.batch_copies_.resize(inputs().size());
  workspace.given_.resize(shared_ ? inputs().size() : 0);
  for (std::size_t i = 0; i < inputs().size(); ++i) {
    const Port& port = inputs()[i];
    detail::ValueParts<B>& value = detail::ValueAccess::parts(workspace.arguments_[i]);
    const bool is_left_out = !value.slots[JaggedSlot::values].type().present();
    if (is_left_out && !port.is_optional) detail::fail("run", "at ", port.name, ", expected ", port.kind, ", got none");
    if (!is_left_out) detail::conform(value, port, plan_->inputs.leaves[i], workspace.batch_copies_[i]);
    for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
      AnyTensor<B>& tensor = value.slots[slot];
      if (!tensor.is_contiguous()) tensor = tensor.clone();
      if (shared_) workspace.given_[i][slot] = detail::ref_of(tensor);
    }
  }
  // Ranks must take the same steps, whatever their requests share.
  if (!shared_ || workspace.has_other_ranks_) return nullptr;
  if (serving_) {
    workspace.users_.find(inputs(), shared_->ties(), workspace.given_);
  } else if (!workspace.users_.find_for_training(inputs(), shared_->ties(), workspace.given_)) {
    return nullptr;
  }
  const detail::SharedPlan* const shared = shared_->choose(workspace.users_, workspace.given_, workspace.unkept_plan_);
  return shared != nullptr && shared->is_usable ? shared : nullptr;
}

template <Eager B>
void Program<B>::bind_inputs(Workspace<B>& workspace, const detail::Plan& plan) const {
  using detail::JaggedSlot;
  workspace.input_owners_.clear();
  workspace.hinted_.resize(plan.input_values.size());
  for (std::size_t i = 0; i < inputs().size(); ++i) {
    const detail::PortLeaves& leaves = plan.inputs.leaves[i];
    detail::ValueParts<B>& value = detail::ValueAccess::parts(workspace.arguments_[i]);
    const bool is_left_out = !value.slots[JaggedSlot::values].type().present();
    if (!is_left_out) detail::conform_to_plan(value, inputs()[i], leaves, workspace.batch_copies_[i]);
    for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
      const Index leaf = leaves.of_slot[slot];
      if (leaf == detail::PortLeaves::absent) continue;
      const AnyTensor<B>& tensor = value.slots[slot];
      if (!is_left_out && (slot < JaggedSlot::strides || !leaves.takes_any_form)) {
        const bool is_narrow =
            slot == JaggedSlot::offsets && leaves.takes_narrow_offsets && tensor.dtype() == DType::int32;
        detail::expect_input(graph(), leaf, tensor.type(), tensor.is_deferred(), is_narrow);
      }
      workspace.input_owners_.push_back(detail::state_of(tensor).owner.get());
      workspace.hinted_[leaf] = detail::ref_of(tensor);
      workspace.executor_.bind(plan.input_values[leaf], workspace.hinted_[leaf]);
    }
  }
  workspace.executor_.release_slots_of(workspace.input_owners_);
}

/// What a plan does not compute is one of the graph's weights or inputs.
template <Eager B>
void Program<B>::collect_results(Workspace<B>& workspace, const detail::Plan& plan, std::span<const ValueId> outputs,
                                 const B& allocator) const {
  for (std::size_t i = 0; i < plan.output_values.size(); ++i) {
    const ValueId output = outputs[i];
    if (plan.slot_of[plan.output_values[i]] != detail::Plan::no_slot) {
      workspace.results_.emplace_back(workspace.executor_.result(plan, plan.output_values[i]), allocator);
    } else if (output < parameters().size()) {
      workspace.results_.push_back(parameters().values()[output]);
    } else {
      const auto [port, slot] = plan_->inputs.place_of_leaf[output - parameters().size()];
      workspace.results_.push_back(detail::ValueAccess::parts(workspace.arguments_[port]).slots[slot]);
    }
  }
}

/// A graph from a file may say that any tensors are a batch, so they are checked as a typed result is.
template <Eager B>
void Program<B>::wrap_results(Workspace<B>& workspace, std::span<AnyValue<B>> outputs) const {
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Port& port = this->outputs()[i];
    const detail::PortLeaves& leaves = plan_->outputs.leaves[i];
    detail::ValueParts<B> value{.kind = port.kind, .keys = port.keys, .layout = leaves.layout};
    std::array<const AnyTensor<B>*, detail::JaggedSlot::count> present{};
    for (Index slot = 0; slot < detail::JaggedSlot::count; ++slot) {
      if (leaves.of_slot[slot] == detail::PortLeaves::absent) continue;
      value.slots[slot] = workspace.results_[leaves.of_slot[slot]];
      present[slot] = &value.slots[slot];
    }
    if (port.kind == ValueKind::keyed_tensor) {
      leaves.layout->expect_values(value.slots[0].type());
    } else if constexpr (detail::RunsBatches<B>) {
      const Index key_count = port.kind == ValueKind::jagged_tensor ? 1 : port.keys.size();
      if (port.kind != ValueKind::tensor) detail::check_batch<B>("run", present, key_count);
    }
    detail::ValueAccess::parts(outputs[i]) = std::move(value);
  }
}

template <Eager B>
Program<B> compile(const Exported<B>& model, const CompileOptions& options) {
  const Exported<B> plain = detail::narrow_reads(model);
  return Program<B>(options.fuse ? detail::fuse_lookups(plain) : plain, options);
}

}  // namespace jagrec
