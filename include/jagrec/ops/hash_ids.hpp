#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "jagrec/ops/jagged.hpp"

namespace jagrec::detail {

/// The values of a jagged batch, each reduced modulo its key's bucket count. Keys without a count are left alone.
struct HashIdsOp {
  static constexpr std::string_view name = "hash_ids";
  std::vector<std::optional<Index>> buckets{};
  JAGREC_FIELDS(buckets)

  void infer(const Signature& types) const {
    types.expect_operands(JaggedSlot::count);
    expect_jagged(types, std::ssize(buckets));
    expect_ids(types);
    const int id_bits = types[JaggedSlot::values].dtype == DType::int32 ? 31 : 63;
    for (const std::optional<Index>& count : buckets) {
      if (count && (*count < 1 || (*count - 1) >> id_bits != 0)) {
        types.fail("expected 1 to 2^", id_bits, " buckets for ids of ", types[JaggedSlot::values].dtype, ", got ",
                   *count);
      }
    }
    types.add_output(types[JaggedSlot::values]);
  }
};

}  // namespace jagrec::detail
