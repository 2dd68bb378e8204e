#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/core/unroll.hpp"
#include "jagrec/ops/primitives.hpp"
#include "jagrec/ops/rearrange.hpp"

// The ops with which a plan computes shared values once. They are never stored, and only the CPU runs them.
namespace jagrec::detail {

/// From the two operands of a Spread and its output's gradient, the sum over each user's samples.
struct SpreadGradient {
  static constexpr std::string_view name = "jagrec.spread_gradient";
  int axis = 0;
  Index span = 1;
  JAGREC_FIELDS(axis, span)

  static void infer(const Signature& types) { types.add_output(DType::float32, types.sizes(0)); }
};

/// Each sum is in the order of the samples, and in double, since a user may have any number.
inline void kernel(const SpreadGradient& op, const Cpu& cpu, const KernelCall& call) {
  constexpr Index columns = 64;
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const Index elements = op.span * output.shape.numel(op.axis + 1);
  const Index users = output.shape[op.axis] / op.span;
  const Index samples = call.operands[1].shape[0];
  const Index pieces = (elements + columns - 1) / columns;
  double* const all_sums = call.scratch.take<double>(users * columns * cpu.threads()).data();
  cpu.parallel_for(output.shape.numel() / elements / users * pieces, 1, [&](Index task, Index /*end*/, int worker) {
    const Index first = task % pieces * columns;
    const Index count = std::min(columns, elements - first);
    double* const sums = all_sums + worker * users * columns;
    std::fill_n(sums, users * columns, 0.0);
    const float* terms = call.operands[2].data<const float>() + task / pieces * samples * elements + first;
    for (Index sample = 0; sample < samples; ++sample) {
      double* const own = sums + call.operands[1].data<const Index>()[sample] * columns;
      JAGREC_UNROLL_4 for (Index i = 0; i < count; ++i) own[i] += terms[sample * elements + i];
    }
    float* const to = output.data<float>() + task / pieces * users * elements + first;
    for (Index user = 0; user < users; ++user) {
      for (Index i = 0; i < count; ++i) to[user * elements + i] = static_cast<float>(sums[user * columns + i]);
    }
  });
}

/// From x, with `span` slices along `axis` for each user, and the user of each sample, a copy of those slices for each
/// sample. If `repeats`, there is one user, and only the length of the second operand counts.
///
/// A third operand is one that the reader will broadcast this against. If that has a slice for each sample and x has
/// just one, the result is x itself.
struct Spread {
  static constexpr std::string_view name = "jagrec.spread";
  static constexpr OpTraits traits{.is_pure = true};
  int axis = 0;
  Index span = 1;
  bool repeats = false;
  JAGREC_FIELDS(axis, span, repeats)

  void infer(const Signature& types) const {
    Dims sizes = types.sizes(0);
    const Dim samples = types.size(1, 0) * span;
    const bool is_broadcast = types.operand_count() > 2 && sizes[axis].known() == 1 && samples.known() &&
                              types[2].shape.end()[axis - sizes.rank()] == samples.known();
    if (!is_broadcast) sizes[axis] = samples;
    types.add_output(types[0].dtype, sizes);
  }

  /// Only for one that does not repeat, and has two operands.
  template <class B>
  void gradient(Backward<B>& step) const {
    step.add(0, call_float(SpreadGradient{axis, span}, step.operands(), step.output_gradient()));
  }

  std::optional<Index> view_start(std::span<const TensorRef> operands, const Shape& output) const {
    return operands[0].shape[axis] == span && output[axis] == span ? std::optional<Index>(0) : std::nullopt;
  }
};

inline void kernel(const Spread& op, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& x = call.operands[0];
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const Index elements = op.span * x.shape.numel(op.axis + 1);
  const Index bytes = elements * size_of(x.dtype);
  const Index users = x.shape[op.axis] / op.span;
  const Index samples = output.shape[op.axis] / op.span;
  const Index* const user_of = users == 1 ? nullptr : call.operands[1].data<const Index>();
  for_each_item(cpu, output.shape.numel() / elements, elements, [&](Index i) {
    const Index from = i / samples * users + (user_of != nullptr ? user_of[i % samples] : 0);
    std::memcpy(output.data<std::byte>() + i * bytes, x.data<const std::byte>() + from * bytes, bytes);
  });
}

/// From a keyed batch and optionally a list of its samples, a fixed batch of those samples in which only the keys that
/// are `kept` have values. It has all of the keys, so any op that took the batch can take it.
struct SideOfBatch {
  static constexpr std::string_view name = "jagrec.side_of_batch";
  Index key_count = 0;
  /// In order.
  std::vector<Index> kept{};
  JAGREC_FIELDS(key_count, kept)

  void infer(const Signature& types) const {
    expect_jagged(types, key_count);
    add_bag_outputs(types);
  }
};

JAGREC_INLINE void kernel(const SideOfBatch& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
