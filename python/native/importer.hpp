#pragma once

// The importer, which is compiled apart from the bindings, and with less optimisation.

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/graph/exported.hpp"

namespace jagrec::python {

Exported<> open_archive(const std::filesystem::path& path, bool copy_weights);

/// The ops that have a lowering, under their headings in the manual.
std::vector<std::pair<std::string, std::vector<std::string>>> covered_ops();

}  // namespace jagrec::python
