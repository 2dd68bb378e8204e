#pragma once

// Finds the files of a state dict, and notices those that are missing.

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "jagrec/io/json.hpp"

namespace jagrec::detail {

struct StateDictFiles {
  std::set<std::filesystem::path> paths;
  /// The tensors that an index says they have.
  std::vector<std::string> listed;
};

/// Hugging Face's `model.safetensors.index.json`, which gives each tensor's file.
inline void add_indexed_files(const std::filesystem::path& index, StateDictFiles& files) try {
  const Attribute fields = parse_json(read_json_text(index));
  std::set<std::string> names;
  for (const auto& [tensor, file] : fields["weight_map"].record()) {
    files.listed.push_back(tensor);
    if (!names.insert(file.string()).second) continue;
    const std::filesystem::path path = index.parent_path() / file.string();
    std::error_code ignored;
    if (!std::filesystem::exists(path, ignored)) fail(tensor, "expected its file ", file, ", got a folder without it");
    files.paths.insert(path);
  }
} catch (const Error& error) {
  fail(kind_in_file(error), index.filename().string(), error.what());
}

/// Throws if a file is named as one of a series, as in `model-00001-of-00003.safetensors`, and the one before or after
/// it is not there.
inline void expect_whole_series(const std::set<std::filesystem::path>& paths) {
  constexpr std::size_t digits = 5;
  constexpr std::string_view of = "-of-";
  for (const std::filesystem::path& path : paths) {
    const std::string stem = path.stem().string();
    const std::size_t middle = stem.rfind(of);
    // A rank of torch.distributed.checkpoint writes only the files that it has tensors for.
    if (stem.starts_with("shard-") || middle == std::string::npos || middle < digits) continue;
    int number = 0;
    int count = 0;
    const char* const number_end = stem.data() + middle;
    if (std::from_chars(number_end - digits, number_end, number).ptr != number_end) continue;
    std::from_chars(number_end + of.size(), stem.data() + stem.size(), count);
    const auto with_number = [&](int other) {
      const std::string padded = text(std::string(digits, '0'), other);
      return path.parent_path() /
             path.filename().string().replace(middle - digits, digits, padded.substr(padded.size() - digits));
    };
    const int last = paths.contains(with_number(0)) ? count - 1 : count;  // Some writers count from 0.
    for (const int neighbour : {number - 1, number + 1}) {
      if (neighbour < 1 || neighbour > last || paths.contains(with_number(neighbour))) continue;
      fail(with_number(neighbour).filename().string(), "expected all ", count,
           " files of the series, got a folder without this one");
    }
  }
}

/// A file itself, those that an index lists, or those in a folder. Hidden ones, such as macOS's `._*`, are ignored.
inline StateDictFiles find_state_dict_files(const std::filesystem::path& path) {
  StateDictFiles files;
  std::error_code error;
  if (!std::filesystem::is_directory(path, error)) {
    if (!path.string().ends_with(".index.json")) return {{path}, {}};
    add_indexed_files(path, files);
    return files;
  }
  for (const auto& entry : std::filesystem::directory_iterator(path, error)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with('.')) continue;
    if (name.ends_with(".safetensors")) files.paths.insert(entry.path());
    if (name.ends_with(".safetensors.index.json")) add_indexed_files(entry.path(), files);
  }
  if (error) fail("cannot list it", error.message());
  if (files.paths.empty()) {
    fail("folder",
         "expected .safetensors files in it, got none; to convert what torch.distributed.checkpoint saved, use its "
         "format_utils.dcp_to_torch_save, and then safetensors.torch.save_file");
  }
  expect_whole_series(files.paths);
  return files;
}

}  // namespace jagrec::detail
