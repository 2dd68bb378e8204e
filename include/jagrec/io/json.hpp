#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "jagrec/core/linkage.hpp"
#include "jagrec/io/file.hpp"
#include "jagrec/io/limits.hpp"
#include "jagrec/pytree/attribute.hpp"

namespace jagrec::detail {

/// A record's fields keep their order. Throws for JSON that is malformed, repeats a field or exceeds a limit.
JAGREC_INLINE Attribute parse_json(std::string_view json);

/// The text of a JSON file, for `parse_json`.
JAGREC_INLINE std::string read_json_text(const std::filesystem::path& path);

/// Throws for what `parse_json` would refuse.
JAGREC_INLINE std::string write_json(const Attribute& attribute);

}  // namespace jagrec::detail

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/io/json.ipp"
#endif
