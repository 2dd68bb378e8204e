#pragma once

#include <filesystem>
#include <string>

namespace test {

/// Makes a model file of one of tests/torchrec/archives. It has a file of its own so that nvcc need not read the
/// importer.
std::filesystem::path import_archive(const std::string& name);

}  // namespace test
