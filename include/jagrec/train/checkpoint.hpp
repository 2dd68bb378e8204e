#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "jagrec/dist/communicator.hpp"
#include "jagrec/io/safetensors.hpp"

// A checkpoint is a folder with a safetensors file of blocks from each rank, and a manifest that names those files. The
// manifest is replaced last, by a rename, so a reader sees the old checkpoint or all of the new one.
namespace jagrec::detail {

/// Where some elements lie in a tensor, which is taken as a matrix with a row for each place on its first axis.
struct BlockPlace {
  std::string name{};
  Shape whole{};
  Index first_row = 0;
  Index first_column = 0;
  JAGREC_FIELDS(name, whole, first_row, first_column)
};

struct Block {
  BlockPlace place;
  AnyTensor<Cpu> tensor;
};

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
  JAGREC_FIELDS(format_version, generation, ranks, steps, rules, position)

  static constexpr std::string_view blocks_prefix = "blocks-";
  std::string file_of(Index rank) const { return text(blocks_prefix, generation, '-', rank, ".safetensors"); }
};

inline constexpr std::string_view blocks_entry = "jagrec.blocks";

/// Collective. Nothing if the folder has no checkpoint.
inline std::optional<Manifest> read_manifest(const Communicator& communicator, const std::filesystem::path& folder) {
  std::string json;
  std::error_code error;
  if (communicator.rank() == 0 && (std::filesystem::exists(folder / Manifest::file_name, error) || error)) {
    const MappedFile file = map_file(folder / Manifest::file_name);
    if (file.size == 0) fail(Manifest::file_name, "expected JSON, got an empty file");
    json.assign(reinterpret_cast<const char*>(file.data()), file.size);
  }
  json = communicator.broadcast(std::move(json), 0);
  if (json.empty()) return std::nullopt;
  const Attribute fields = parse_json(json);
  if (fields["format_version"].integer() != Manifest::current_version) {
    fail(Manifest::file_name, "expected format version ", Manifest::current_version, ", got ", fields["format_version"],
         "; a newer jagrec may read it");
  }
  const auto manifest = from_attribute<Manifest>(fields);
  if (manifest.ranks < 1 || manifest.steps < 0 || manifest.generation < 0 ||
      std::max(manifest.generation, manifest.steps) > Index{1} << 62) {
    fail(Manifest::file_name, "expected counts of ranks, steps and generations, got ", fields);
  }
  return manifest;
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

/// Reads any block of a checkpoint's tensors, however they were cut. The files are mapped, so only that is read.
class CheckpointReader {
 public:
  CheckpointReader(const std::filesystem::path& folder, const Manifest& manifest) {
    for (Index rank = 0; rank < manifest.ranks; ++rank) {
      try {
        const Safetensors file = read_safetensors(folder / manifest.file_of(rank));
        for (const BlockPlace& place :
             from_attribute<std::vector<BlockPlace>>(parse_json(file.metadata[blocks_entry]))) {
          add({place, file.tensors[place.name]});
        }
      } catch (const Error& error) {
        fail(manifest.file_of(rank), error.what());
      }
    }
  }

  bool contains(const std::string& name) const { return blocks_.contains(name); }

  /// Throws unless the checkpoint has each element of this block exactly once, in a tensor of that type and size.
  void expect(const BlockPlace& place, const TensorType& type) const {
    if (!contains(place.name)) fail(place.name, "expected this tensor, got a checkpoint without it");
    const Area wanted = area_of(place, type.shape);
    std::vector<Area> found;
    Index elements = 0;
    for (const auto& [stored, tensor] : blocks_.at(place.name)) {
      if (tensor.dtype() != type.dtype || stored.whole != place.whole) {
        fail(place.name, "expected ", TensorType{type.dtype, place.whole}, ", got ",
             TensorType{tensor.dtype(), stored.whole});
      }
      const Area common = wanted & area_of(stored, tensor.shape());
      if (common.size() == 0) continue;
      if (std::ranges::any_of(found, [&](const Area& other) { return (other & common).size() > 0; })) {
        fail(place.name, "expected each element once, got blocks that overlap at row ", common.first_row);
      }
      found.push_back(common);
      elements += common.size();
    }
    if (elements != wanted.size())
      fail(place.name, "expected ", wanted.size(), " elements, got blocks with a gap, and only ", elements);
  }

  /// Fills host memory with a block that has passed `expect`.
  void read(const BlockPlace& place, const TensorRef& into) const {
    const Area wanted = area_of(place, into.shape);
    const Index element = size_of(into.dtype);
    for (const auto& [stored, tensor] : blocks_.at(place.name)) {
      const Area held = area_of(stored, tensor.shape());
      const Area common = wanted & held;
      for (Index row = common.first_row; common.size() > 0 && row < common.end_row; ++row) {
        std::copy_n(ref_of(tensor).data<const std::byte>() + held.offset_of(row, common.first_column) * element,
                    (common.end_column - common.first_column) * element,
                    into.data<std::byte>() + wanted.offset_of(row, common.first_column) * element);
      }
    }
  }

 private:
  struct Area {
    Index first_row;
    Index end_row;
    Index first_column;
    Index end_column;

    Index size() const {
      return std::max<Index>(end_row - first_row, 0) * std::max<Index>(end_column - first_column, 0);
    }
    Index offset_of(Index row, Index column) const {
      return (row - first_row) * (end_column - first_column) + column - first_column;
    }

    friend Area operator&(const Area& a, const Area& b) {
      return {std::max(a.first_row, b.first_row), std::min(a.end_row, b.end_row),
              std::max(a.first_column, b.first_column), std::min(a.end_column, b.end_column)};
    }
  };

  static Index rows_of(const Shape& shape) { return shape.rank() == 0 ? 1 : shape[0]; }

  static Area area_of(const BlockPlace& place, const Shape& shape) {
    return {place.first_row, place.first_row + rows_of(shape), place.first_column, place.first_column + shape.numel(1)};
  }

  void add(Block block) {
    const auto& [name, whole, first_row, first_column] = block.place;
    const Shape& shape = block.tensor.shape();
    if (first_row < 0 || first_row > rows_of(whole) - rows_of(shape) || first_column < 0 ||
        first_column > whole.numel(1) - shape.numel(1)) {
      fail(name, "expected a block within ", whole, ", got ", shape, " at ", first_row, ", ", first_column);
    }
    blocks_[name].push_back(std::move(block));
  }

  std::map<std::string, std::vector<Block>> blocks_;
};

}  // namespace jagrec::detail
