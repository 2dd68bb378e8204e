#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "jagrec/core/dtype.hpp"

namespace jagrec {

/// What a table does with an id that is negative or beyond its rows. The last two count such ids.
enum class BadIds : std::uint8_t {
  throw_error,  ///< Throws an Error that names the key, the sample, the id and the table.
  skip,         ///< Leaves the id out of its bag, and out of a mean's length. An unpooled lookup gives it zeros.
  row_zero      ///< Reads and trains row 0 in its place, as FBGEMM does.
};

/// The name of each BadIds, in order.
constexpr auto enum_names(BadIds /*tag*/) {
  return std::to_array<std::string_view>({"throw_error", "skip", "row_zero"});
}

namespace detail {

/// With `none`, a lookup's output has a row for each of the key's ids. Otherwise it has one for each sample.
enum class Reduction : std::uint8_t { sum, mean, none };

/// Which bags of a keyed batch a feature looks up, how, and where the rows land among the lookup's outputs.
struct FeaturePlacement {
  Index key = 0;
  Index key_count = 0;
  Index output = 0;
  Index column = 0;
  Reduction reduction = Reduction::sum;
  BadIds bad_ids = BadIds::throw_error;
};

}  // namespace detail
}  // namespace jagrec
