#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <string_view>

#include "jagrec/core/table_format.hpp"
#include "jagrec/ops/jagged.hpp"

namespace jagrec::detail {

/// The operands are queries, a table, and optionally the ids that each query excludes and their offsets.
struct TopItems {
  static constexpr std::string_view name = "jagrec.top_items";
  static constexpr std::string_view summary =
      "From queries, a table of `data_type`, and optionally ids to exclude and their offsets, the `k` greatest dot "
      "products of each query with the table's rows, and those rows' numbers.";
  static constexpr OpTraits traits{.is_pure = true, .gradient_operands = 0};
  Index k = 1;
  DataType data_type = DataType::fp32;
  JAGREC_FIELDS(k, data_type)

  void infer(const Signature& types) const {
    types.expect_operands(4);
    if (k < 0) types.fail("expected a k of 0 or more, got ", k);
    const Shape& queries = types.expect(0, "queries", DType::float32, {dynamic, dynamic});
    if (queries[1] == 0) types.fail("expected queries with at least one column, got ", types[0]);
    const Index bytes =
        queries[1] != dynamic && is_quantized(data_type) ? row_bytes(data_type, queries[1]) : queries[1];
    const Index rows =
        types.expect(1, "a table as wide as the queries, so one", storage_dtype(data_type), {dynamic, bytes})[0];
    if (rows > std::numeric_limits<std::uint32_t>::max()) types.fail("expected fewer than 2^32 rows, got ", rows);
    if (types[2].present() || types[3].present()) {
      expect_ids(types, 2);
      common_size(types, "queries and bags to exclude", queries[0], expect_offsets(types, 3));
    }
    types.add_output(DType::float32, {types.size(0, 0), k});
    types.add_output(DType::int64, {types.size(0, 0), k});
  }
};

/// A score and its row as one integer, which is greater for the better of two. NaN is above every number, as in
/// `topk`, and of equal scores the earlier row's is the better.
struct RankKey {
  static constexpr Index none = std::numeric_limits<Index>::min();
  static constexpr std::int32_t magnitude = 0x7FFF'FFFF;
  static constexpr Index low_half = 0xFFFF'FFFF;

  static constexpr Index of(float score, Index row) {
    const auto bits = std::bit_cast<std::int32_t>(score + 0.0F);  // So that −0 is 0.
    const bool is_nan = score != score;                           // NOLINT(misc-redundant-expression)
    return Index{is_nan ? magnitude : bits < 0 ? bits ^ magnitude : bits} * (low_half + 1) + (low_half - row);
  }

  static constexpr float score(Index key) {
    const auto bits = static_cast<std::int32_t>(key >> 32);
    return key == none ? -std::numeric_limits<float>::infinity()
                       : std::bit_cast<float>(bits < 0 ? bits ^ magnitude : bits);
  }

  static constexpr Index row(Index key) { return key == none ? -1 : low_half - (key & low_half); }
};

JAGREC_INLINE void kernel(const TopItems& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
