#pragma once

#include <string_view>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"

// What bounds the time and memory that a file can cost its reader. Writers keep to the same limits, so whatever is
// saved can be loaded. A later version may raise them, and never lower them.
namespace jagrec::detail {

/// Of a safetensors header, or any other JSON.
inline constexpr Index max_json_bytes = Index{32} << 20;

/// Values and field names. Two bytes of JSON can be one, which takes a hundred times that once parsed.
inline constexpr Index max_json_items = 3'000'000;

/// Walks over JSON recurse. A pytree takes two levels for each of its own.
inline constexpr Index max_json_depth = 128;

inline constexpr Index max_graph_nodes = 100'000;

/// Of a path in a spec. A name is written once, and then spelt out in the path of every leaf under it.
inline constexpr Index max_path_bytes = 1024;

/// Throws, on behalf of `operation`, if there are more than `limit` of `what`.
inline void expect_at_most(std::string_view operation, Index limit, std::string_view what, Index count) {
  if (count > limit) fail(operation, "expected at most ", limit, ' ', what, ", got ", count);
}

}  // namespace jagrec::detail
