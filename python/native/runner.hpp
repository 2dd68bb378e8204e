#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/serve.hpp"
#include "values.hpp"

namespace jagrec::python {

/// A program that any number of Python's threads may run at once.
class Runner {
 public:
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  Runner(const Exported<>& model, int threads)
      : cpu_({.threads = threads}), program_(compile(model, {.for_serving = true})) {}

  /// From the Parts of each input to those of each output.
  nb::list run(const nb::list& inputs) {
    // A workspace that a failed run took is dropped, and with it the memory that a bad request asked for.
    std::unique_ptr<Workspace<>> workspace = take_workspace();
    const nb::list outputs = run_in(*workspace, inputs);
    idle_.push_back(std::move(workspace));
    return outputs;
  }

  /// Runs once, and gives `(op, the type of its first output, seconds)` for each step.
  nb::list time_steps(const nb::list& inputs) {
    std::vector<detail::StepTime> times;
    std::unique_ptr<Workspace<>> workspace = take_workspace();
    detail::WorkspaceAccess::executor(*workspace).time_steps(&times);
    run_in(*workspace, inputs);
    detail::WorkspaceAccess::executor(*workspace).time_steps(nullptr);
    idle_.push_back(std::move(workspace));
    nb::list steps;
    for (const detail::StepTime& step : times) {
      steps.append(nb::make_tuple(std::string(step.op), detail::text(step.first_output), step.seconds));
    }
    return steps;
  }

  /// Gives `(op, the type of its first output, runs once, weight, inputs read, inputs)` for each step.
  nb::list describe_steps(const std::vector<std::string>& shared) const {
    nb::list steps;
    for (const detail::StepSummary& step : detail::ProgramAccess::serving_plans(program_)->describe(shared)) {
      steps.append(nb::make_tuple(step.op, detail::text(step.output), step.runs_once, step.weight, step.inputs_read,
                                  step.inputs));
    }
    return steps;
  }

  nb::dict unknown_id_counts() const {
    nb::dict counts;
    for (const auto& [map, count] : jagrec::unknown_id_counts(program_.parameters())) counts[map.c_str()] = count;
    return counts;
  }

  double verify(const std::filesystem::path& path, double tolerance) const {
    return jagrec::verify(program_, path, {.tolerance = tolerance});
  }

 private:
  std::unique_ptr<Workspace<>> take_workspace() {
    if (idle_.empty()) return std::make_unique<Workspace<>>();
    std::unique_ptr<Workspace<>> workspace = std::move(idle_.back());
    idle_.pop_back();
    return workspace;
  }

  nb::list run_in(Workspace<>& workspace, const nb::list& given) const {
    const BorrowedValues inputs(given, program_.inputs(), cpu_);
    std::vector<AnyValue<>> outputs(program_.outputs().size());
    {
      const nb::gil_scoped_release released;
      program_.run(workspace, inputs.values(), outputs);
      for (AnyValue<>& output : outputs) copy_for_numpy(output);
    }
    nb::list parts;
    for (const AnyValue<>& output : outputs) parts.append(to_parts(output));
    return parts;
  }

  Cpu cpu_;
  Program<> program_;
  std::vector<std::unique_ptr<Workspace<>>> idle_;  // The GIL guards it.
};

}  // namespace jagrec::python
