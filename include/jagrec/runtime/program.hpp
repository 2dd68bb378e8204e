#pragma once

#include <concepts>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "jagrec/graph/exported.hpp"
#include "jagrec/pytree/flatten.hpp"
#include "jagrec/runtime/workspace.hpp"

namespace jagrec {

struct CompileOptions {
  /// Whether lookups pool straight into the groups of a regroup that alone reads them, and chains of elementwise ops
  /// run as one. Results are the same either way.
  bool fuse = true;
  /// Whether to do all that makes requests on the CPU faster: to copy the dense weights into the kernels' layout, with
  /// batch norms folded in, and to compute once what a request's candidates share. Results are then within about 1e-5
  /// of the model's, and the program does not follow later changes to the model's weights. On a GPU it has no effect.
  bool for_serving = false;
};

namespace detail {

struct ProgramAccess {
  static const ServingPlans* serving_plans(const auto& program) { return program.serving_.get(); }

  static const Plan& plan(const auto& program) { return *program.plan_; }

  /// For a program with gradients. It uses the plans only for batches in which many samples share bags.
  static void share_with(auto& program, std::shared_ptr<const SharedPlans> plans) {
    program.shared_ = std::move(plans);
  }

  /// Runs a program, and gives what `finish(results, shared)` does. The results are those of the plan `shared`, unless
  /// that is null.
  static auto run(const auto& program, auto& workspace, const auto& finish, const auto&... arguments) {
    return program.run_and(workspace, finish, arguments...);
  }

  /// The program, reading `overlays`. It and its copies hold `in_use`, which must keep those alive.
  static auto as_version(auto program, const RowOverlays* overlays, std::shared_ptr<const void> in_use) {
    program.overlays_ = overlays;
    program.version_in_use_ = std::move(in_use);
    return program;
  }
};

/// In place of a run's arguments: their tensors, in the order of the graph's inputs.
template <Eager B>
struct InputLeaves {
  std::span<const AnyTensor<B>> tensors;
};

/// For FlattenLike: collects the typed arguments of a run as a value for each input port.
template <Eager B>
struct ArgumentSink {
  std::vector<AnyValue<B>>& arguments;
  const std::vector<Port>& ports;

  template <std::convertible_to<AnyValue<B>> T>
  void take(const T& value) const {
    arguments.emplace_back(value);
  }

  /// Leaves out an entry of a Dict, if that is allowed.
  [[gnu::noinline]] bool skip(const pytree::Spec& entry) const {
    const std::size_t end = arguments.size() + count_ports(entry);
    for (std::size_t i = arguments.size(); i < end; ++i) {
      if (i >= ports.size() || !ports[i].is_optional) return false;
    }
    if (end == arguments.size()) return false;
    arguments.resize(end);
    return true;
  }
};

}  // namespace detail

/// A graph ready to run. It is immutable, so any number of threads may run it at once. Unless it is compiled
/// `for_serving`, it shares its weights with the model, and its results equal the model's own, bit for bit.
///
/// A run uses the backend value of its first input. A keyed input's keys may come in any order, with others among them,
/// and without those that the model does not read. A keyed batch may be fixed or variable, whichever was traced.
template <Eager B = Cpu>
class Program {
 public:
  /// Plans the graph as it stands; `compile` improves it first. Throws if a weight is deferred.
  explicit Program(Exported<B> exported, const CompileOptions& options = {});

  const Graph& graph() const { return exported_.graph(); }
  const Dict<AnyTensor<B>>& parameters() const { return exported_.parameters(); }

  /// What it takes and gives: each tensor, jagged tensor and keyed batch among the model's arguments and in its result.
  const std::vector<Port>& inputs() const { return plan_->inputs.ports; }
  const std::vector<Port>& outputs() const { return plan_->outputs.ports; }

  /// Runs on inputs under the names of `inputs()`, and gives outputs under those of `outputs()`.
  Dict<AnyValue<B>> run(const Dict<AnyValue<B>>& inputs) const;

  /// As above, in the workspace's memory. The outputs are valid until the workspace's next run.
  Dict<AnyValue<B>> run(Workspace<B>& workspace, const Dict<AnyValue<B>>& inputs) const;

  /// As above, with a value for each of `inputs()` and of `outputs()`, in order. With a warm workspace it allocates
  /// nothing.
  void run(Workspace<B>& workspace, std::span<const AnyValue<B>> inputs, std::span<AnyValue<B>> outputs) const;

  /// Runs on arguments with the structure that was traced. `Result` is what the model returned.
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
    const auto finish = [&](detail::Unflatten<B> results, const detail::SharedPlan* /*shared*/) {
      return results.template build<Result>(graph().output_spec(), {.root = detail::output_root});
    };
    return run_and(workspace, finish, arguments...);
  }

 private:
  friend detail::ProgramAccess;

  template <class Finish, class... Arguments>
  auto run_and(Workspace<B>& workspace, const Finish& finish, const Arguments&... arguments) const {
    const typename Workspace<B>::RunScope scope{workspace};
    take_arguments(workspace, arguments...);
    const detail::SharedPlan* const shared = run_ports(workspace);
    const detail::SpecMatcher matcher{"run", &workspace.layouts_};
    return finish(detail::Unflatten<B>{matcher, workspace.results_}, shared);
  }

  template <class... Arguments>
  void take_arguments(Workspace<B>& workspace, const Arguments&... arguments) const {
    const detail::SpecMatcher matcher{"run", &workspace.layouts_};
    detail::FlattenLike<detail::ArgumentSink<B>>{matcher, {workspace.arguments_, inputs()}}.walk(
        graph().input_spec(), std::tie(arguments...), {.root = detail::input_root});
  }

  void take_arguments(Workspace<B>& workspace, const detail::InputLeaves<B>& leaves) const;

  /// Every run: from the workspace's arguments to its results. It returns the plan that it used, unless that was the
  /// plain one.
  const detail::SharedPlan* run_ports(Workspace<B>& workspace) const;

  /// Brings the arguments into the traced key order, and gives the plan for what they share, if that is anything.
  const detail::SharedPlan* take_inputs(Workspace<B>& workspace) const;

  void bind_inputs(Workspace<B>& workspace, const detail::Plan& plan) const;
  void collect_results(Workspace<B>& workspace, const detail::Plan& plan, std::span<const ValueId> outputs,
                       const B& allocator) const;
  void wrap_results(Workspace<B>& workspace, std::span<AnyValue<B>> outputs) const;

  Exported<B> exported_;
  std::shared_ptr<const detail::ServingPlans> serving_;  // Null unless it is compiled for serving.
  std::shared_ptr<const detail::Plan> plan_;             // For a request that shares nothing.
  std::shared_ptr<const detail::SharedPlans> shared_;    // For the others. Null if it has none.
  // Null unless it is a version of a LiveModel.
  const detail::RowOverlays* overlays_ = nullptr;
  std::shared_ptr<const void> version_in_use_;
};

/// Prepares a traced or loaded model to run: drops what no output needs, fuses, and computes what is constant.
template <Eager B>
Program<B> compile(const Exported<B>& model, const CompileOptions& options = {});

JAGREC_PRECOMPILED(class Program<Cpu>);
JAGREC_PRECOMPILED(Program<Cpu> compile(const Exported<Cpu>&, const CompileOptions&));

}  // namespace jagrec
