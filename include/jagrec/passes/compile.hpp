#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/graph/exported.hpp"
#include "jagrec/graph/queue_order.hpp"
#include "jagrec/passes/fuse.hpp"
#include "jagrec/passes/input_needs.hpp"
#include "jagrec/passes/memory_plan.hpp"
#include "jagrec/passes/narrow_reads.hpp"
#include "jagrec/passes/workspace.hpp"
#include "jagrec/pytree/flatten.hpp"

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

}  // namespace detail

/// A graph ready to run. It is immutable, so any number of threads may run it at once, and shares its weights with
/// the model. Its results equal the model's own, bit for bit.
template <Eager B = Cpu>
class Program {
 public:
  /// Runs the graph as it stands; `compile` improves it first. Throws if a weight is deferred.
  explicit Program(Exported<B> exported) : exported_(std::move(exported)), memory_(detail::plan_memory(graph())) {
    for (const std::string& path : graph().parameter_paths()) {
      if (exported_.parameters()[path].is_deferred()) {
        detail::fail("compile", "expected weights with elements, got a deferred ", path,
                     "; materialize the model first");
      }
    }
    for (const Node& node : graph().nodes()) ops_.push_back(detail::instantiate(exported_.ops(), node));
  }

  const Graph& graph() const { return exported_.graph(); }
  const Dict<AnyTensor<B>>& parameters() const { return exported_.parameters(); }

  /// Runs on the backend value of the first tensor among the arguments. They must have the structure that was traced,
  /// though keys may come in any order, with others among them, and without those that the model does not read.
  /// `Result` is what the model returned.
  template <class Result, class... Arguments>
  Result run(const Arguments&... arguments) const {
    Workspace<B> workspace;
    workspace.outlives_request_ = false;
    return run<Result>(workspace, arguments...);
  }

  /// As above, in the workspace's memory. The result is valid until the workspace's next run.
  template <class Result, class... Arguments>
  Result run(Workspace<B>& workspace, const Arguments&... arguments) const {
    using Interface = std::tuple<Result, Arguments...>;
    static_assert(std::same_as<detail::Rebound<Interface, B>, Interface>,
                  "a program's arguments and result are on its own backend: move the arguments with to(tree, backend), "
                  "and name the backend in the result, as in Tensor<float, Cuda>");
    const typename Workspace<B>::RunScope scope{workspace};
    const detail::SpecMatcher matcher{"run", &workspace.layouts_};
    detail::FlattenLike<B>{matcher, workspace.inputs_, needs_}.walk(graph().input_spec(), std::tie(arguments...),
                                                                    {.root = detail::input_root});
    execute(workspace);
    return detail::Unflatten<B>{matcher, workspace.results_}.template build<Result>(graph().output_spec(),
                                                                                    {.root = detail::output_root});
  }

 private:
  void execute(Workspace<B>& workspace) const {
    const std::vector<AnyTensor<B>>& parameters = exported_.parameters().values();
    const std::vector<AnyTensor<B>>& sources = workspace.inputs_.empty() ? parameters : workspace.inputs_;
    const auto first = std::ranges::find_if(sources, [](const AnyTensor<B>& each) { return each.type().present(); });
    const B backend = first == sources.end() ? B{} : first->backend();
    const B allocator = workspace.outlives_request_ ? detail::on_heap(backend) : backend;
    workspace.use_with(backend);
    bind_sources(workspace);
    // The weights' queue is not held until the end, which would make the streams that share them take turns.
    detail::QueueOrder<B> weights_order(backend);
    detail::QueueOrder<B> inputs_order(backend);
    for (const AnyTensor<B>& parameter : parameters) weights_order.add(parameter);
    for (const AnyTensor<B>& input : workspace.inputs_) inputs_order.add(input);
    weights_order.start();
    inputs_order.start();
    for (std::size_t i = 0; i < ops_.size(); ++i) run_node(graph().nodes()[i], ops_[i], backend, allocator, workspace);
    inputs_order.finish();

    for (const ValueId output : graph().outputs()) {
      if (const Index slot = memory_.slot_of[output]; slot != detail::MemoryPlan::no_slot) {
        const TensorRef& value = workspace.values_[output];
        workspace.results_.push_back(
            {{.type = value, .address = value.address, .owner = workspace.slots_[slot].memory}, allocator});
      } else {
        const Index input = output - std::ssize(parameters);
        workspace.results_.push_back(input < 0 ? parameters[output] : workspace.inputs_[input]);
      }
    }
  }

  void bind_sources(Workspace<B>& workspace) const {
    workspace.slots_.resize(std::max<std::size_t>(workspace.slots_.size(), memory_.slot_count));
    workspace.release_slots_of_inputs();
    workspace.values_.resize(graph().types().size());
    std::size_t value = 0;
    for (const AnyTensor<B>& parameter : exported_.parameters().values()) {
      workspace.values_[value++] = detail::ref_of(parameter);
    }
    for (std::size_t i = 0; i < workspace.inputs_.size(); ++i, ++value) {
      AnyTensor<B>& input = workspace.inputs_[i];
      const TensorType& traced = graph().types()[value];
      if (needs_[i].is_optional && !input.type().present()) {
        workspace.values_[value] = {};
        continue;
      }
      if (input.dtype() != traced.dtype || !detail::may_equal(input.shape(), traced.shape) || input.is_deferred()) {
        detail::reject_input(graph().input_spec().leaf_paths(detail::input_root)[i], traced, input.type(),
                             input.is_deferred());
      }
      if (!input.is_contiguous()) input = input.clone();
      workspace.values_[value] = detail::ref_of(input);
    }
    const auto inputs = std::span(workspace.values_).subspan(exported_.parameters().size());
    detail::HintChecker("run", graph().input_spec(), inputs).check(graph().hints(), namesakes_);
  }

  void run_node(const Node& node, const detail::AnyOp<B>& op, const B& backend, const B& allocator,
                Workspace<B>& workspace) const {
    std::vector<TensorRef>& operands = workspace.operands_;
    std::vector<TensorRef>& outputs = workspace.outputs_;
    operands.clear();
    for (const ValueId operand : node.operands) {
      operands.push_back(operand == no_value ? TensorRef{} : workspace.values_[operand]);
    }
    op.infer(Signature(node.op, operands, outputs, /*tracing=*/false));
    if (outputs.size() != node.outputs.size()) {
      detail::fail(node.op, "expected the ", node.outputs.size(), " outputs that were traced, got ", outputs.size());
    }
    const auto reserve = [&](Index output, const TensorType& type) {
      return workspace.reserve(memory_.slot_of[node.outputs[output]], type.bytes(), allocator);
    };
    workspace.scratch_.reset();
    op.run(backend, {operands, outputs, workspace.scratch_, reserve, workspace.communicator_.get()});
    for (std::size_t i = 0; i < outputs.size(); ++i) workspace.values_[node.outputs[i]] = outputs[i];
  }

  Exported<B> exported_;
  detail::MemoryPlan memory_;
  std::vector<Index> namesakes_ = detail::first_namesakes(graph().hints());
  std::vector<detail::InputNeed> needs_ = detail::input_needs(graph());
  std::vector<detail::AnyOp<B>> ops_;
};

struct CompileOptions {
  /// Whether lookups pool straight into the groups of a regroup that alone reads them. Results are the same either way.
  bool fuse = true;
};

/// Prepares a traced or loaded model to run: drops what no output needs, fuses, and plans its memory.
template <Eager B>
Program<B> compile(const Exported<B>& model, const CompileOptions& options = {}) {
  const Exported<B> plain = detail::narrow_reads(model);
  return Program<B>(options.fuse ? detail::fuse_lookups(plain) : plain);
}

}  // namespace jagrec
