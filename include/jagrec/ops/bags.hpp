#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "jagrec/ops/bag_ranges.hpp"
#include "jagrec/ops/rearrange.hpp"
#include "jagrec/ops/reduce.hpp"

// Ops within each bag of a jagged tensor. Their functions are in sparse/bag_functions.hpp.
namespace jagrec::detail {

/// The operands are a row for each bag, offsets, and the bags' values, of which only the number is read.
struct BroadcastBags {
  static constexpr std::string_view name = "jagrec.broadcast_to_bags";
  static constexpr std::string_view summary =
      "From a row for each bag, offsets and values, that row for each of the bag's values.";
  static constexpr OpTraits traits{.is_pure = true, .gradient_operands = 1};

  static void infer(const Signature& types) {
    types.expect_operands(3);
    const Index bags = expect_offsets(types, 1);
    expect_values(types, 2);
    if (types[0].shape.rank() == 0 || !may_equal(types[0].shape[0], bags)) {
      types.fail("expected a row for each of ", types.size(1, 0) - 1, " bags, got ", types[0]);
    }
    types.add_output(types[0].dtype, spliced(types.sizes(0), 0, 1, Dims{types.size(2, 0)}));
  }

  template <class B>
  static void gradient(Backward<B>& step);
};

struct ReduceBags {
  static constexpr std::string_view name = "jagrec.reduce_bags";
  static constexpr std::string_view summary =
      "From values and offsets, each bag's sum, mean, max or min, as `reducer` says. An empty bag gives zeros.";
  static constexpr OpTraits traits{.is_pure = true};
  Reducer reducer = Reducer::sum;
  JAGREC_FIELDS(reducer)

  static void infer(const Signature& types) {
    types.expect_operands(2);
    expect_values(types, 0);
    types.expect(0, "values", DType::float32);
    expect_offsets(types, 1);
    types.add_output(DType::float32, spliced(types.sizes(0), 0, 1, Dims{types.size(1, 0) - 1}));
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    const auto x = step.operand(0);
    const auto offsets = step.any_operand(1);
    const auto for_each_value = [&](const auto& of_bag) { return call_float(BroadcastBags{}, of_bag, offsets, x); };
    const auto g = step.output_gradient();
    if (reducer == Reducer::sum) return step.add(0, for_each_value(g));
    // The values that count share it: all of them, or as in PyTorch those that tie.
    const auto counts = reducer == Reducer::mean ? full(x.shape(), 1.0F, x.backend())
                                                 : cast<float>(eq(x, for_each_value(step.output())));
    step.add(0, counts * for_each_value(g / call_float(ReduceBags{}, counts, offsets)));
  }
};

template <class B>
void BroadcastBags::gradient(Backward<B>& step) {
  step.add(0, call_float(ReduceBags{}, step.output_gradient(), step.any_operand(1)));
}

/// Up to `Width` neighbouring columns of one bag. Sums are in double, in the order of the rows.
template <Index Width>
struct ReduceBagColumns {
  Reducer reducer;
  BagRanges bags;
  Index width;
  const float* values;
  float* results;

  constexpr Index pieces() const { return (width + Width - 1) / Width; }

  JAGREC_HOST_DEVICE void operator()(Index item) const {
    const Index bag = item / pieces();
    const Index first = item % pieces() * Width;
    const Index count = within(width - first, 0, Width);
    const RowRange rows = bags[bag];
    double totals[Width]{};
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index i = 0; i < count; ++i) {
        const float x = values[row * width + first + i];
        const bool is_nan = x != x;  // NOLINT(misc-redundant-expression)
        if (reducer <= Reducer::mean) {
          totals[i] += x;
        } else if (row == rows.begin || is_nan || (reducer == Reducer::max ? x > totals[i] : x < totals[i])) {
          totals[i] = x;
        }
      }
    }
    const auto divisor = static_cast<double>(reducer == Reducer::mean && rows.size() > 0 ? rows.size() : 1);
    for (Index i = 0; i < count; ++i) results[bag * width + first + i] = static_cast<float>(totals[i] / divisor);
  }
};

template <Eager B>
void kernel(const ReduceBags& op, const B& backend, const KernelCall& call) {
  const TensorRef& values = call.operands[0];
  const BagRanges bags = BagRanges::checked(backend, op.name, call.operands[1], values.shape[0]);
  if (call.outputs[0].bytes() == 0) return;
  constexpr Index width = Queued<B> ? 1 : floats_per_line;
  const ReduceBagColumns<width> columns{op.reducer, bags, values.shape.numel(1), values.data<const float>(),
                                        call.outputs[0].data<float>()};
  for_each_item(backend, bags.count * columns.pieces(), bags.rows / bags.count * width, columns);
}

/// Copies `piece_bytes` of a row.
struct BroadcastPiece {
  BagRanges bags;
  Index pieces_per_row;
  Index piece_bytes;
  const std::byte* from;
  std::byte* to;

  JAGREC_HOST_DEVICE void operator()(Index piece) const {
    const Index source = bags.bag_of(piece / pieces_per_row) * pieces_per_row + piece % pieces_per_row;
    ::memcpy(to + piece * piece_bytes, from + source * piece_bytes, piece_bytes);
  }
};

template <Eager B>
void kernel(const BroadcastBags& op, const B& backend, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  const BagRanges bags = BagRanges::checked(backend, op.name, call.operands[1], output.shape[0]);
  if (output.bytes() == 0 || bags.count == 0) return backend.fill_zero(output.address, output.bytes());
  const Index pieces = Queued<B> ? output.shape.numel(1) : 1;
  const Index bytes = output.bytes() / bags.rows / pieces;
  for_each_item(
      backend, bags.rows * pieces, bytes,
      BroadcastPiece{bags, pieces, bytes, call.operands[0].data<const std::byte>(), output.data<std::byte>()});
}

/// Adds the outputs of an op that keeps the number of bags of its first input, a fixed batch with one key.
inline void add_same_number_of_bags(const Signature& types) {
  if (types[JaggedSlot::strides].present()) types.fail("expected a fixed batch, got a variable one");
  add_bag_outputs(types);
  types.set_size(0, types.size(JaggedSlot::offsets, 0));
}

/// One side of a cut through each bag. After the jagged five comes the number of values before each cut.
struct SplitBags {
  static constexpr std::string_view name = "jagrec.split_bags";
  static constexpr std::string_view summary =
      "From a jagged batch and a count for each bag, that many of its first values, or with `takes_rest` the others.";
  static constexpr std::string_view gradient_name = "jagrec.split_bags_gradient";
  bool takes_rest = false;
  JAGREC_FIELDS(takes_rest)

  static void infer(const Signature& types) {
    types.expect_operands(JaggedSlot::count + 1);
    types.expect(JaggedSlot::count, "a count for each bag, so counts", DType::int64, {expect_jagged(types, 1).bags});
    add_same_number_of_bags(types);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    rearrange_gradient(*this, step);
  }
};

struct ConcatBags {
  static constexpr std::string_view name = "jagrec.concat_bags";
  static constexpr std::string_view summary = "From jagged batches, bags that hold their bag of each, in order.";
  static constexpr std::string_view gradient_name = "jagrec.concat_bags_gradient";

  static void infer(const Signature& types) {
    const Index inputs = std::max<Index>(types.operand_count() / JaggedSlot::count, 1);
    types.expect_operands(inputs * JaggedSlot::count);
    for (Index input = 0, bags = dynamic; input < inputs; ++input) {
      bags = common_size(types, "bags", bags, expect_jagged(types, 1, input * JaggedSlot::count).bags);
      expect_like_first(types, input);
    }
    add_same_number_of_bags(types);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    rearrange_gradient(*this, step);
  }
};

struct SameBags {
  static constexpr std::string_view name = "jagrec.same_bags";
  static constexpr std::string_view summary = "The first of two vectors of offsets. It throws unless they are equal.";
  static constexpr OpTraits traits{.is_pure = true};

  static void infer(const Signature& types) {
    types.expect_operands(2);
    common_size(types, "bags", expect_offsets(types, 0), expect_offsets(types, 1));
    types.add_output(DType::int64, types.sizes(0));
  }
};

JAGREC_INLINE void kernel(const SplitBags& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const ConcatBags& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const SameBags& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const RearrangeGradient<SplitBags>& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const RearrangeGradient<ConcatBags>& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
