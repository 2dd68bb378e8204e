#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "jagrec/dist/communicator.hpp"
#include "jagrec/io/blocks.hpp"
#include "jagrec/io/safetensors.hpp"
#include "jagrec/train/optimizer.hpp"

// A checkpoint is a folder with a safetensors file of blocks from each rank, and a manifest that names those files. The
// manifest is replaced last, by a rename, so a reader sees the old checkpoint or all of the new one.
namespace jagrec::detail {

struct Manifest {
  static constexpr std::string_view file_name = "checkpoint.json";
  static constexpr Index current_version = 1;

  Index format_version = current_version;
  Index generation = 0;
  Index ranks = 1;
  Index steps = 0;
  /// The kinds of the optimizer's two rules.
  Keys rules{};
  /// The caller's numbers, as a record.
  Attribute position{};
  /// If `set_learning_rate` has been called. The first release's manifests lack the field.
  std::optional<LearningRates> learning_rates{};
  JAGREC_FIELDS(format_version, generation, ranks, steps, rules, position, learning_rates)

  static constexpr std::string_view blocks_prefix = "blocks-";
  std::string file_of(Index rank) const { return text(blocks_prefix, generation, '-', rank, ".safetensors"); }
};

inline constexpr std::string_view blocks_entry = "jagrec.blocks";

inline std::string read_manifest_text(const std::filesystem::path& folder) try {
  const MappedFile file = map_file(folder / Manifest::file_name);
  if (file.size == 0) fail("JSON", "expected text, got an empty file");
  expect_at_most("JSON", max_json_bytes, "bytes", file.size);
  return {reinterpret_cast<const char*>(file.data()), static_cast<std::size_t>(file.size)};
} catch (const Error& error) {
  fail(Manifest::file_name, error.what());
}

/// The record, with null under `name` if it has nothing there.
inline Attribute with_null_field(const Attribute::Record& record, const std::string& name) {
  if (record.contains(name)) return Attribute(record);
  std::vector<std::string> names(record.keys().begin(), record.keys().end());
  Attribute::List values = record.values();
  names.push_back(name);
  values.emplace_back();
  return Attribute(Attribute::Record(std::move(names), std::move(values)));
}

inline Manifest parse_manifest(std::string_view json) try {
  const Attribute fields = parse_json(json);
  if (fields["format_version"].integer() != Manifest::current_version) {
    fail("format_version", "expected format version ", Manifest::current_version, ", got ", fields["format_version"],
         "; a newer jagrec may read it");
  }
  auto manifest = from_attribute<Manifest>(with_null_field(fields.record(), "learning_rates"));
  if (manifest.learning_rates) {
    check_learning_rate(manifest.learning_rates->dense);
    check_learning_rate(manifest.learning_rates->tables);
  }
  if (manifest.ranks < 1 || manifest.steps < 0 || manifest.generation < 0 ||
      std::max(manifest.generation, manifest.steps) > Index{1} << 62) {
    fail("fields", "expected counts of ranks, steps and generations, got ", manifest.ranks, ", ", manifest.steps,
         " and ", manifest.generation);
  }
  return manifest;
} catch (const Error& error) {
  fail(Manifest::file_name, error.what());
}

/// Collective. Nothing if the folder has no checkpoint.
inline std::optional<Manifest> read_manifest(const Communicator& communicator, const std::filesystem::path& folder) {
  std::string json;
  std::error_code error;
  if (communicator.rank() == 0 && (std::filesystem::exists(folder / Manifest::file_name, error) || error)) {
    json = read_manifest_text(folder);
  }
  json = communicator.broadcast(std::move(json), 0);
  if (json.empty()) return std::nullopt;
  return parse_manifest(json);
}

/// Of earlier checkpoints, and of saves that were killed.
inline void remove_stale_files(const std::filesystem::path& folder, const Manifest& manifest) {
  std::set<std::string> current;
  for (Index rank = 0; rank < manifest.ranks; ++rank) current.insert(manifest.file_of(rank));
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    const bool is_old =
        name.starts_with(Manifest::blocks_prefix) && name.ends_with(".safetensors") && !current.contains(name);
    if (is_old || (name.starts_with(".jagrec-") && name.ends_with(".partial"))) std::filesystem::remove(entry, ignored);
  }
}

/// Collective. Each rank gives the blocks that it is to write.
inline void write_checkpoint(const Communicator& communicator, const std::filesystem::path& folder, Manifest manifest,
                             const std::vector<Block>& blocks) {
  std::error_code error;
  if (communicator.rank() == 0) std::filesystem::create_directories(folder, error);
  if (error) fail("cannot make the folder", error.message());
  manifest.generation = read_manifest(communicator, folder).value_or(Manifest{}).generation + 1;
  manifest.ranks = communicator.size();

  std::vector<BlockPlace> places;
  std::vector<std::string> names;
  std::vector<AnyTensor<Cpu>> tensors;
  for (const auto& [place, tensor] : blocks) {
    places.push_back(place);
    names.push_back(place.name);
    tensors.push_back(tensor);
  }
  write_safetensors(
      {{std::move(names), std::move(tensors)}, {{std::string(blocks_entry), write_json(to_attribute(places))}}},
      folder / manifest.file_of(communicator.rank()));
  communicator.barrier();
  if (communicator.rank() == 0) {
    const std::string json = write_json(to_attribute(manifest));
    AtomicFile file(folder / Manifest::file_name);
    file.write(json.data(), std::ssize(json));
    file.commit();
    remove_stale_files(folder, manifest);
  }
  communicator.barrier();
}

/// The files are mapped, so only the blocks that are asked for are read.
inline BlockSet read_blocks(const std::filesystem::path& folder, const Manifest& manifest) {
  BlockSet blocks;
  for (Index rank = 0; rank < manifest.ranks; ++rank) {
    try {
      const Safetensors file = read_safetensors(folder / manifest.file_of(rank));
      const auto places = from_attribute<std::vector<BlockPlace>>(parse_json(file.metadata[blocks_entry]));
      // Blocks of one tensor are compared in pairs, so a file may not list many.
      std::set<std::string> names;
      for (const BlockPlace& place : places) {
        if (!names.insert(place.name).second) fail(place.name, "expected one block in a file, got more");
        blocks.add({place, file.tensors[place.name]});
      }
    } catch (const Error& error) {
      fail(manifest.file_of(rank), error.what());
    }
  }
  return blocks;
}

}  // namespace jagrec::detail
