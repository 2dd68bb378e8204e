#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/io/delta_file.hpp"

namespace jagrec {
namespace detail {

/// One version of a model, on the host. It needs none of the model's ops.
struct StoredVersion {
  VersionStamp stamp;
  /// That of a model file, without the stamp and the checksums.
  Dict<std::string> metadata{};
  Dict<AnyTensor<Cpu>> weights{};
  /// The id of each version from its base to the one before this.
  std::map<Index, std::string> earlier_ids{};

  /// Throws, naming the file and with nothing changed, unless the delta is whole and comes next.
  [[gnu::cold]] void apply(const std::filesystem::path& path) {
    RowBuffer buffer;
    const Delta delta = read_delta(path, stamp, weights, buffer);
    std::vector<AnyTensor<Cpu>> tensors = weights.values();
    for (const auto& [weight, values, rows] : delta.changes) {
      if (rows) {
        set_rows_at(tensors[weight], *rows, values);
      } else {
        tensors[weight] = values;
      }
    }
    weights = {weights.keys(), std::move(tensors)};
    earlier_ids.emplace(stamp.number, stamp.id);
    stamp = delta.stamp;
  }

  /// Applies the rest of the folder's deltas. If it throws, those before the bad one have been applied.
  void catch_up(const VersionFolder& folder) {
    while (stamp.number < folder.newest()) {
      folder.expect_delta(stamp.number + 1);
      apply(folder.delta(stamp.number + 1));
    }
  }
};

inline Dict<std::string> with_stamp(const Dict<std::string>& metadata, const VersionStamp& stamp) {
  std::vector<std::string> names(metadata.keys().begin(), metadata.keys().end());
  std::vector<std::string> entries = metadata.values();
  names.emplace_back(VersionStamp::entry);
  entries.push_back(write_json(to_attribute(stamp)));
  return {std::move(names), std::move(entries)};
}

/// `number` may be VersionFolder::none, which is an error. Unless the weights are copied they are mapped,
/// copy-on-write.
[[gnu::cold]] inline StoredVersion read_base(const VersionFolder& folder, Index number, bool copies, bool verifies) {
  if (number == VersionFolder::none) {
    fail(ErrorKind::bad_file, "folder", "expected a base such as ", folder.base(0).filename().string(), ", got none");
  }
  return in_file(folder.base(number), [&] {
    SafetensorsFile file(folder.base(number));
    StoredVersion version{read_stamp(file.metadata())};
    if (version.stamp.number != number || !version.stamp.follows.empty()) {
      fail("version", "expected base ", number, ", got ", version.stamp.follows.empty() ? "base " : "delta ",
           version.stamp.number);
    }
    std::vector<std::string> names;
    std::vector<std::string> entries;
    for (const auto& [name, entry] : file.metadata()) {
      if (name == VersionStamp::entry || name == header_checksum_entry || name == checksums_entry) continue;
      names.push_back(name);
      entries.push_back(entry);
    }
    version.metadata = {std::exchange(names, {}), std::move(entries)};

    std::vector<AnyTensor<Cpu>> tensors;
    for (const StoredTensor& tensor : file.tensors()) {
      const bool is_padding = tensor.name.starts_with(padding_prefix);
      if (verifies && (is_padding || !copies)) file.verify(tensor);
      if (is_padding) continue;
      names.push_back(tensor.name);
      tensors.push_back(copies ? file.copy(tensor, verifies, Cpu{}) : file.map(tensor));
    }
    version.weights = {std::move(names), std::move(tensors)};
    return version;
  });
}

/// It starts again if a compaction has taken files from under it.
[[gnu::cold]] inline StoredVersion read_newest(const std::filesystem::path& path, bool copies, bool verifies) {
  while (true) {
    const VersionFolder folder(path);
    try {
      StoredVersion version = read_base(folder, folder.newest_base(), copies, verifies);
      version.catch_up(folder);
      return version;
    } catch (const Error&) {
      if (VersionFolder(path).newest_base() <= folder.newest_base()) throw;
    }
  }
}

}  // namespace detail

/// Writes the newest version in a DeltaWriter's folder as a base, removes the files that led to it, and returns its
/// number. The writer and any servers may be running, but one that had not reached that version loads all of the base.
/// Throws, with nothing removed, if a file is missing or bad.
inline Index compact(const std::filesystem::path& folder) try {
  detail::StoredVersion version = detail::read_newest(folder, /*copies=*/false, /*verifies=*/true);
  const Index number = version.stamp.number;
  const detail::VersionFolder files(folder);
  detail::remove_partial_files(folder);
  if (!version.stamp.follows.empty()) {
    version.stamp.follows.clear();
    detail::write_safetensors(version.weights, detail::with_stamp(version.metadata, version.stamp),
                              detail::Contents::aligned_and_checked, files.base(number));
  }
  files.remove_before(number);
  return number;
} catch (const Error& error) {
  detail::fail(detail::kind_in_file(error), "compact", folder.string(), ": ", error.what());
}

}  // namespace jagrec
