#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/ops/elementwise_op.hpp"

// The linear layer of a program that is compiled for serving. It is never stored, and only the CPU runs it.
namespace jagrec::detail {

/// A weight of [columns, depth], laid out in the order in which every instruction set's kernel reads it. A word is 32
/// bits of one column: a float, two bfloat16 or four int8. A panel is the first word of each of 64 columns, then their
/// second, and so on, so any range of the depth can be read in place. Columns are padded with zeros to a multiple
/// of 16.
struct PackedLayout {
  static constexpr Index panel_columns = 64;
  static constexpr Index word_bytes = 4;
  static constexpr Index panel_row_bytes = panel_columns * word_bytes;

  DType dtype = DType::float32;
  Index columns = 0;
  Index depth = 0;
  JAGREC_FIELDS(dtype, columns, depth)

  Index numbers_per_word() const { return word_bytes / size_of(dtype); }
  Index words() const { return (depth + numbers_per_word() - 1) / numbers_per_word(); }
  Index padded_columns() const { return whole_lines(columns); }

  /// Of the panel that starts at this column.
  Index panel_width(Index column) const { return std::min(panel_columns, padded_columns() - column); }

  TensorType packed_type() const { return {DType::int32, {checked_mul(padded_columns(), words())}}; }

  /// Rows of a scale, a bias and a floor for each column.
  TensorType terms_type() const { return {DType::float32, {3, padded_columns()}}; }
};

/// `weight_of(column)` gives that column's numbers.
JAGREC_INLINE void pack_weight(const PackedLayout& layout, FunctionRef<const void*(Index)> weight_of, void* packed);

/// `count` columns of a source from `column` on, which are the layer's inputs from `input` on.
struct InputRun {
  Index source = 0;
  Index column = 0;
  Index input = 0;
  Index count = 0;
  JAGREC_FIELDS(source, column, input, count)
};

/// `count` words of each row of a source from `column` on, which meet the weight's words from `word` on.
struct WordRun {
  Index source;
  Index column;
  Index word;
  Index count;
};

/// What follows from a PackedLinear's runs and its weight. Narrow formats first round their inputs into one matrix.
struct ProductSchedule {
  std::vector<WordRun> runs{};
  /// Where in `runs` each block ends. A block's part of a panel stays in L2 while the rows pass by.
  std::vector<Index> block_ends{};
  /// For a narrow format: what goes where in that matrix, with `input` for its column; and its words in a row.
  std::vector<InputRun> rounded_inputs{};
  Index rounded_words = 0;
  /// For int8: each column's sum over the words that are read.
  std::vector<std::int32_t> weight_sums{};
};

/// Multiplies some of a layer's inputs, which lie in several tensors, by their part of its weight. Before the result
/// leaves the cache it is scaled, biased, combined with each of the extra operands, floored and activated, in that
/// order.
///
/// The operands are the packed weight, the terms, the extras and the sources. Sources differ only in their last size.
/// An extra has all of the output's columns, and its other axes broadcast.
struct PackedLinear {
  static constexpr std::string_view name = "jagrec.packed_linear";
  static constexpr OpTraits traits{.is_pure = true};
  static constexpr Index first_extra = 2;

  PackedLayout layout{};
  /// In the order of their inputs.
  std::vector<InputRun> runs{};
  /// For each extra, add or multiply.
  std::vector<Index> combiners{};
  /// An ElementwiseFunction of one operand.
  std::optional<Index> activation{};
  /// Whether any floor is above −∞. A floor of 0 is a ReLU, which only some columns of merged layers may have.
  bool has_floors = false;
  JAGREC_FIELDS(layout, runs, combiners, activation, has_floors)

  Index first_source() const { return first_extra + std::ssize(combiners); }

  void infer(const Signature& types) const {
    Dims sizes = types.sizes(first_source());
    const int last = sizes.rank() - 1;
    const Shape& first = types[first_source()].shape;
    for (Index i = first_source() + 1; i < types.operand_count(); ++i) {
      const Shape& own = types[i].shape;
      if (own.rank() == first.rank() && may_equal(own, first.with_size(last, dynamic))) continue;
      types.fail("expected inputs that differ only in their last size, got ", first, " and ", own);
    }
    sizes[last] = layout.columns;
    types.add_output(DType::float32, sizes);
    for (Index i = first_extra; i < first_source(); ++i) {
      const Shape& extra = types[i].shape;
      for (int back = 2; back <= extra.rank(); ++back) {
        if (extra.end()[-back] == 1 || may_equal(extra.end()[-back], first.end()[-back])) continue;
        types.fail("expected inputs that differ only in their last size, got ", first, " and ", extra);
      }
    }
  }

  JAGREC_INLINE ProductSchedule prepare(const Cpu& cpu, std::span<const TensorRef> operands) const;
};

JAGREC_INLINE void kernel(const PackedLinear& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
