#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/io/merge_shards.hpp"
#include "jagrec/io/safetensors_file.hpp"
#include "jagrec/io/state_dict_files.hpp"
#include "jagrec/io/stored_weight.hpp"
#include "jagrec/io/write_state_dict.hpp"

namespace jagrec {
namespace detail {

struct LeftOutAccess {
  static auto& of(auto& tensors) { return tensors.left_out_; }
};

/// Where torch.distributed.checkpoint says, for each tensor of a file, where in the whole it lies.
inline constexpr std::string_view torch_shards_entry = "DCP_SHARDING_INFO";

/// A table that `write_state_dict` wrote, as it was given.
inline AnyTensor<Cpu> restore_table(const WrittenTable& table, AnyTensor<Cpu> stored) {
  const bool has_layout = table.is_in_torchrec_layout();
  if (stored.dtype() != DType::uint8 || stored.rank() != (has_layout ? 2 : 3) || (!has_layout && stored.size(1) != 1)) {
    fail(table.name, "expected the bytes that ", tables_entry, " describes, got ", stored.type());
  }
  if (has_layout) {
    stored =
        StoredWeight::of_bytes(table.name, stored, {table.data_type, table.embedding_dim}, RowLayout::torchrec).copy();
  } else {
    state_of(stored).type.shape = {stored.size(0), stored.size(2)};
  }
  mark_as_table(stored, table.data_type, table.embedding_dim);
  return stored;
}

/// Gathers the tensors of any number of files.
class StateDictReader {
 public:
  void add(const std::filesystem::path& path) {
    StateDictFiles files;
    with_errors_naming(path, [&] { files = find_state_dict_files(path); });
    for (const std::filesystem::path& file : files.paths) with_errors_naming(file, [&] { add_file(file); });
    for (const std::string& name : files.listed) {
      if (shards_.contains(name) || left_out_.contains(name)) continue;
      fail(operation, path.string(), ": ", name, ": expected this tensor, which the index lists, got files without it");
    }
  }

  /// `source` says in errors where the files are.
  Dict<AnyTensor<Cpu>> finish(const std::string& source) const {
    std::vector<std::string> names;
    std::vector<AnyTensor<Cpu>> tensors;
    for (const auto& entry : shards_) {
      names.push_back(entry.first);
      with_errors_naming(source, [&] { tensors.push_back(merge_shards(entry.first, entry.second)); });
    }
    std::vector<std::string> other_names;
    std::vector<std::string> other_types;
    for (const auto& [name, type] : left_out_) {
      other_names.push_back(name);
      other_types.push_back(type);
    }
    Dict<AnyTensor<Cpu>> dict(std::move(names), std::move(tensors));
    LeftOutAccess::of(dict) = std::make_shared<const Dict<std::string>>(std::move(other_names), std::move(other_types));
    return dict;
  }

 private:
  static constexpr std::string_view operation = "read_state_dict";

  static void with_errors_naming(const std::filesystem::path& path, FunctionRef<void()> action) {
    try {
      action();
    } catch (const Error& error) {
      fail(kind_in_file(error), operation, path.string(), ": ", error.what());
    }
  }

  void add_file(const std::filesystem::path& path) {
    SafetensorsFile file(path);
    const auto parse_entry = [&](std::string_view entry) {
      return file.metadata().contains(entry) ? parse_json(file.metadata()[entry]) : Attribute();
    };
    const Attribute places = parse_entry(torch_shards_entry);
    const Attribute listed_tables = parse_entry(tables_entry);
    std::map<std::string, WrittenTable> tables;
    if (!listed_tables.is_null()) {
      for (const WrittenTable& table : from_attribute<std::vector<WrittenTable>>(listed_tables))
        tables[table.name] = table;
    }
    const bool has_our_rows = listed_tables.is_null() && file.is_written_by_jagrec();

    for (const StoredTensor& stored : file.tensors()) {
      file.verify(stored);
      if (stored.name.starts_with(padding_prefix) || stored.name.starts_with(reference_prefix)) continue;
      if (!stored.type.present()) {
        left_out_[stored.name] = stored.other_type;
        continue;
      }
      TensorShard& shard = shards_[stored.name].emplace_back(TensorShard{file.map(stored)});
      if (const auto table = tables.find(stored.name); table != tables.end()) {
        shard.tensor = restore_table(table->second, shard.tensor);
      } else if (has_our_rows && stored.type.dtype == DType::uint8 && stored.name.ends_with(".weight")) {
        mark_as_table(shard.tensor, DataType::int8, WeightInfo::unknown_width);
      }
      if (!places.is_null()) place_shard(stored.name, places[stored.name]["saved_offsets"], shard);
    }
  }

  static void place_shard(const std::string& name, const Attribute& saved_offsets, TensorShard& shard) {
    const auto offsets = from_attribute<std::vector<Index>>(saved_offsets);
    const bool is_cut_deeper = offsets.size() > 2 && std::any_of(offsets.begin() + 1, offsets.end(), std::identity());
    if (std::ssize(offsets) != shard.tensor.rank() || is_cut_deeper) {
      fail(name, "expected the offsets of rows or columns of ", shard.tensor.type(), ", got ", saved_offsets);
    }
    shard.first_row = offsets.empty() ? 0 : offsets[0];
    shard.first_column = offsets.size() < 2 ? 0 : offsets[1];
  }

  std::map<std::string, std::vector<TensorShard>> shards_;
  std::map<std::string, std::string> left_out_;
};

}  // namespace detail

/// The tensors of safetensors files, of folders of them, or of those that a `.index.json` lists, in the order of their
/// names. They are mapped as by `load`. Those of a type that jagrec lacks, such as FP8, are left out. Shards that
/// torch.distributed.checkpoint wrote are merged, as by `merge_shards`, into copies, and quantized tables that
/// `write_state_dict` wrote are copied back into jagrec's layout.
inline Dict<AnyTensor<Cpu>> read_state_dict(const std::vector<std::filesystem::path>& paths) {
  detail::StateDictReader reader;
  for (const std::filesystem::path& path : paths) reader.add(path);
  return reader.finish(paths.empty() ? "" : paths.front().string() + (paths.size() > 1 ? " and the rest" : ""));
}

inline Dict<AnyTensor<Cpu>> read_state_dict(const std::filesystem::path& path) {
  return read_state_dict(std::vector<std::filesystem::path>(1, path));
}

/// So that `{"a", "b"}` is two paths, and not a range of characters.
inline Dict<AnyTensor<Cpu>> read_state_dict(std::initializer_list<std::filesystem::path> paths) {
  return read_state_dict(std::vector(paths));
}

/// What `read_state_dict` left out of `tensors`: each one's type as its file gives it, such as `F8_E4M3[1000, 16]`.
inline Dict<std::string> left_out_of(const Dict<AnyTensor<Cpu>>& tensors) {
  const auto& types = detail::LeftOutAccess::of(tensors);
  return types ? *types : Dict<std::string>();
}

}  // namespace jagrec
