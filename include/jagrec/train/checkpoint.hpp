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
#include "jagrec/io/safetensors_file.hpp"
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
  static bool names_blocks(std::string_view file) {
    return file.starts_with(blocks_prefix) && file.ends_with(".safetensors");
  }
};

inline constexpr std::string_view blocks_entry = "jagrec.blocks";
/// The checksum of the manifest's text, in each file of blocks. So it also ties those files to that manifest.
inline constexpr std::string_view manifest_checksum_entry = "jagrec.manifest_checksum";

/// The fields that a manifest has only if they are set. Without them it is as the first release reads and writes it.
inline Attribute manifest_defaults() { return make_record({"learning_rates"}, {Attribute()}); }

inline Manifest parse_manifest(std::string_view json) try {
  const Attribute fields = parse_json(json);
  if (fields["format_version"].integer() != Manifest::current_version) {
    fail("format_version", "expected format version ", Manifest::current_version, ", got ", fields["format_version"],
         "; a newer jagrec may read it");
  }
  auto manifest = from_attribute<Manifest>(with_defaults(fields, manifest_defaults()));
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
  fail(kind_in_file(error), Manifest::file_name, error.what());
}

/// Throws if a folder without a manifest has had one. A first save that was killed leaves only blocks of generation 1.
inline void expect_no_checkpoint(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    if (!Manifest::names_blocks(name) || name.starts_with(text(Manifest::blocks_prefix, "1-"))) continue;
    fail(Manifest::file_name, "expected this file beside ", name,
         ", got none; restore it, or to start afresh empty the folder");
  }
}

/// Collective. Empty if the folder has no checkpoint.
inline std::string read_manifest_text(const Communicator& communicator, const std::filesystem::path& folder) {
  std::string json;
  std::error_code error;
  if (communicator.rank() == 0 && (std::filesystem::exists(folder / Manifest::file_name, error) || error)) {
    try {
      json = read_json_text(folder / Manifest::file_name);
    } catch (const Error& cause) {
      fail(kind_in_file(cause), Manifest::file_name, cause.what());
    }
  }
  return communicator.broadcast(std::move(json), 0);
}

/// Of earlier checkpoints, and of saves that were killed.
inline void remove_stale_files(const std::filesystem::path& folder, const Manifest& manifest) {
  std::set<std::string> current;
  for (Index rank = 0; rank < manifest.ranks; ++rank) current.insert(manifest.file_of(rank));
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    if (Manifest::names_blocks(name) && !current.contains(name)) std::filesystem::remove(entry, ignored);
  }
  remove_partial_files(folder);
}

/// Collective. Each rank gives the blocks that it is to write. The folder has been claimed, and so exists.
inline void write_checkpoint(const Communicator& communicator, const std::filesystem::path& folder, Manifest manifest,
                             const std::vector<Block>& blocks) {
  const std::string last = read_manifest_text(communicator, folder);
  manifest.generation = last.empty() ? 1 : parse_manifest(last).generation + 1;
  manifest.ranks = communicator.size();
  const std::string json =
      communicator.broadcast(write_json(without_defaults(to_attribute(manifest), manifest_defaults())), 0);

  std::vector<BlockPlace> places;
  std::vector<std::string> names;
  std::vector<AnyTensor<Cpu>> tensors;
  for (const Block& block : blocks) {
    places.push_back(block.place);
    names.push_back(block.place.name);
    tensors.push_back(block.tensor);
  }
  write_safetensors(Dict<AnyTensor<Cpu>>(std::move(names), std::move(tensors)),
                    {{std::string(blocks_entry), write_json(to_attribute(places))},
                     {std::string(manifest_checksum_entry), checksum_of(json)}},
                    Contents::aligned_and_checked, folder / manifest.file_of(communicator.rank()));
  communicator.barrier();
  if (communicator.rank() == 0) {
    AtomicFile file(folder / Manifest::file_name);
    file.write(json.data(), std::ssize(json));
    file.commit();
    remove_stale_files(folder, manifest);
  }
  communicator.barrier();
}

/// The files are mapped, so only the blocks that are asked for are read and verified. `json` is the manifest's text.
inline BlockSet read_blocks(const std::filesystem::path& folder, const Manifest& manifest, std::string_view json) {
  BlockSet blocks;
  const std::string manifest_checksum = checksum_of(json);
  for (Index rank = 0; rank < manifest.ranks; ++rank) {
    const std::string file_name = manifest.file_of(rank);
    try {
      SafetensorsFile file(folder / file_name, Storage::read_only_mapping);
      if (file.metadata().contains(manifest_checksum_entry)) {
        expect_checksum(Manifest::file_name, file.metadata()[manifest_checksum_entry], manifest_checksum);
      }
      const auto places = from_attribute<std::vector<BlockPlace>>(parse_json(file.metadata()[blocks_entry]));
      // Blocks of one tensor are compared in pairs, so a file may not list many.
      std::set<std::string> names;
      for (const BlockPlace& place : places) {
        if (!names.insert(place.name).second) fail(place.name, "expected one block in a file, got more");
        blocks.add({place, file.map(file[place.name]), file_name, file[place.name].checksum});
      }
    } catch (const Error& error) {
      fail(kind_in_file(error), file_name, error.what());
    }
  }
  return blocks;
}

}  // namespace jagrec::detail
