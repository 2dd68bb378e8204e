#pragma once

#include <bit>
#include <cmath>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "jagrec/cuda/update_rules.cuh"

// What can refuse a training step is checked on the device, and reported as a bad id is. So the host waits once for all
// of it, or not at all.
namespace jagrec::detail {
namespace device {

/// A tensor whose squares are summed by the blocks from `start` on.
struct SquaredTensor {
  Index start;
  const float* elements;
  Index count;
};

inline constexpr Index squares_per_block = 64 * block_threads;

/// Adds each tensor's squares to its zero in `sums`. The order varies, which is harmless since they are only a bound.
inline void sum_squares(const Cuda& cuda, List<SquaredTensor> tensors, Index blocks, double* sums) {
  for_each(cuda, blocks * block_threads, [=] __device__(Index thread) {
    const SquaredTensor& tensor = item_at(thread / block_threads, tensors);
    const Index first = (thread / block_threads - tensor.start) * squares_per_block;
    const Index last = within(tensor.count, first, first + squares_per_block);
    float sum = 0;
#pragma unroll 8
    for (Index i = first + threadIdx.x; i < last; i += block_threads) sum += tensor.elements[i] * tensor.elements[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) atomicAdd(sums + (&tensor - tensors.items), double{sum});
  });
}

/// One of the tensors whose norms bound an update's gradient. Those of one update are together.
struct BoundingTensor {
  Index update;
  const double* squares;
};

/// `scales` has, for each update, the sum of its uses' scales.
inline void report_bounds(const Cuda& cuda, List<BoundingTensor> tensors, const double* scales,
                          const FaultReporter& faults) {
  for_each(cuda, tensors.size, [=] __device__(Index first) {
    const Index update = tensors[first].update;
    if (first > 0 && tensors[first - 1].update == update) return;
    const auto check = [&](Index order, double bound) {
      if (!is_gradient_bounded(bound)) faults.report(order, Fault::gradient, update, std::bit_cast<Index>(bound));
    };
    double greatest = 0;
    for (Index i = first; i < tensors.size && tensors[i].update == update; ++i) {
      const double norm = ::sqrt(*tensors[i].squares);
      check(in_stage(0, i), norm);
      if (norm > greatest) greatest = norm;
    }
    check(in_stage(1, update), scales[update] * greatest);
  });
}

/// What bounds a step's gradients.
class GradientBounds {
 public:
  /// Queues the norms.
  GradientBounds(const Cuda& cuda, Scratch& scratch, std::span<const ParameterUpdate> updates)
      : cuda_(cuda), scratch_(scratch), updates_(updates) {
    std::vector<SquaredTensor> tensors;
    Index blocks = 0;
    for (const ParameterUpdate& update : updates) {
      update.for_each_bounding_tensor([&](const TensorRef& tensor) {
        if (!place_of_.try_emplace(tensor.address, updates.size() + tensors.size()).second) return;
        tensors.push_back({blocks, tensor.data<const float>(), tensor.shape.numel()});
        blocks += divide_up(tensor.shape.numel(), squares_per_block);
      });
    }
    const Index count = std::ssize(updates) + std::ssize(tensors);
    sums_ = scratch.take<double>(count, cuda);
    cuda.fill_zero(sums_, count * sizeof(double));
    sum_squares(cuda, upload(cuda, scratch, tensors), blocks, sums_ + updates.size());
  }

  /// Where the scales of an update's uses are to be added.
  double* scales(Index update) const { return sums_ + update; }

  /// Queues the check, which must come after that.
  void check() const {
    std::vector<BoundingTensor> tensors;
    std::vector<std::string> names;
    for (const ParameterUpdate& update : updates_) {
      update.for_each_bounding_tensor([&](const TensorRef& tensor) {
        tensors.push_back({std::ssize(names), sums_ + place_of_.at(tensor.address)});
      });
      names.emplace_back(update.name);
    }
    report_bounds(cuda_, upload(cuda_, scratch_, tensors), sums_, fault_reporter(cuda_, "Optimizer", std::move(names)));
  }

 private:
  const Cuda& cuda_;
  Scratch& scratch_;
  std::span<const ParameterUpdate> updates_;
  std::map<const void*, std::size_t> place_of_;  // The tables of a collection share one output gradient.
  double* sums_;                                 // Each update's scales, and then each tensor's squares.
};

/// Refuses the step if any kernel has found a fault since the last. Otherwise it counts the step, and writes what
/// follows from its number into the parameters, whose lists are this step's own.
inline void begin_step(const Cuda& cuda, const StepOnDevice& step, List<Parameter> tables, List<DenseParameter> dense) {
  FaultRecord* const faults = queue_of(cuda)->fault;
  for_each(cuda, block_threads, [=] __device__(Index thread) {
    const bool is_refused = faults->refuses_step != 0;
    const Index taken = *step.steps;
    __syncthreads();
    if (thread == 0) {
      faults->refuses_step = 0;
      // A graph's next replay has the same tickets, and must not replace what this one found.
      if (is_refused) faults->priority = ~Word{0};
      *step.steps = is_refused ? taken : taken + 1;
    }
    for (Index i = thread; i < tables.size + dense.size; i += block_threads) {
      auto& own = const_cast<Parameter&>(i < tables.size ? tables[i] : dense[i - tables.size]);
      own.is_refused = is_refused;
      own.rule.learning_rate = step.rates[own.has_table_rate ? 1 : 0] * schedule_factor(step.schedule, taken);
      own.rule.correct_bias(taken + 1);
      own.rounding.set_step(taken + 1);
    }
  });
}

}  // namespace device

/// The faults found so far are still reported, but do not refuse a step.
inline void spare_next_step(const Cuda& cuda) {
  cuda.fill_zero(&queue_of(cuda)->fault->refuses_step, sizeof(device::Word));
}

/// What ops/update.hpp declares for the Cpu. It does not wait.
inline void check_loss(const Cuda& cuda, const TensorRef& loss) {
  const device::FaultReporter faults = device::fault_reporter(cuda, "TrainPipeline");
  const auto* const number = loss.data<const float>();
  device::for_each(cuda, 1, [=] __device__(Index /*thread*/) {
    if (!::isfinite(*number)) faults.report(0, device::Fault::loss, __float_as_uint(*number));
  });
}

}  // namespace jagrec::detail
