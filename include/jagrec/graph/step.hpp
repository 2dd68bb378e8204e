#pragma once

#include <optional>
#include <span>
#include <vector>

#include "jagrec/graph/op.hpp"

namespace jagrec::detail {

/// One run of one op. An eager call and a program's plan both go through this, and differ only in where outputs live.
class Step {
 public:
  /// Runs the shape rule, which puts the outputs' types in `outputs`. All of the arguments must outlive this.
  Step(const OpInterface& interface, const void* op, std::span<const TensorRef> operands,
       std::vector<TensorRef>& outputs, BoundOperands bound = {})
      : interface_(interface), op_(op), operands_(operands), outputs_(outputs) {
    interface.infer(op, Signature(interface.name, operands, outputs, bound));
  }

  /// Points the output into the first operand, if it is a contiguous part of that. Otherwise the step must `run`.
  bool make_view() const {
    std::optional<Index> start;
    if (interface_.traits.is_view) start = 0;
    if (interface_.view_start != nullptr) start = interface_.view_start(op_, operands_, outputs_[0].shape);
    if (start) outputs_[0].address = element_at(operands_[0], *start);
    return start.has_value();
  }

  /// Allocates the outputs whose sizes the shape rule knew, and calls the kernel.
  [[gnu::noinline]] void run(const void* backend, Scratch& scratch,
                             FunctionRef<void*(Index output, const TensorType&)> output_memory,
                             const Communicator* communicator = nullptr, const void* prepared = nullptr,
                             const RowOverlays* overlays = nullptr, std::optional<Index> training_step = {},
                             const TileRows* tile = nullptr, const Index* step_on_device = nullptr) const {
    const auto is_sized = [](const TensorRef& output) { return output.shape.numel() != dynamic; };
    for (Index i = 0; i < std::ssize(outputs_); ++i) {
      if (outputs_[i].present() && is_sized(outputs_[i])) outputs_[i].address = output_memory(i, outputs_[i]);
    }
    scratch.reset();
    interface_.kernel(op_, backend,
                      {operands_, outputs_, scratch, output_memory, communicator, prepared, overlays, training_step,
                       tile, step_on_device});
    for (const TensorRef& output : outputs_) {
      if (output.present() && !is_sized(output)) {
        fail(interface_.name, "expected its kernel to allocate the output of ", output);
      }
    }
  }

 private:
  const OpInterface& interface_;
  const void* op_;
  std::span<const TensorRef> operands_;
  std::vector<TensorRef>& outputs_;
};

}  // namespace jagrec::detail
