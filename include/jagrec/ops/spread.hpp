#pragma once

#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/ops/primitives.hpp"
#include "jagrec/ops/rearrange.hpp"

// The ops with which a program that is compiled for serving computes shared values once. They are never stored, and
// only the CPU runs them.
namespace jagrec::detail {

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
