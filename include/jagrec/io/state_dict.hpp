#pragma once

// Weights by name, in plain safetensors files: what passes between jagrec and TorchRec.

#include <algorithm>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "jagrec/cpu/cast.hpp"
#include "jagrec/io/merge_shards.hpp"
#include "jagrec/io/safetensors.hpp"
#include "jagrec/ops/embedding_config.hpp"
#include "jagrec/pytree/map.hpp"

namespace jagrec {

template <Eager B = Cpu>
struct StateDictOptions {
  /// What precedes the model's paths, such as the "model." of TorchRec's DLRMTrain. Names without it are ignored.
  std::string prefix{};
  /// If false, tensors that the model lacks are ignored, and the model keeps those that the dict lacks.
  bool strict = true;
  /// Where the weights go. By default each goes where the one that it replaces is, so a deferred model needs it.
  std::optional<B> backend{};
};

namespace detail {

/// Where torch.distributed.checkpoint says, for each tensor of a file, where in the whole it lies.
inline constexpr std::string_view torch_shards_entry = "DCP_SHARDING_INFO";

inline void collect_shards(const std::filesystem::path& path, std::map<std::string, std::vector<TensorShard>>& shards) {
  const Safetensors file = read_safetensors(path, /*skips_other_dtypes=*/true);
  const Attribute places =
      file.metadata.contains(torch_shards_entry) ? parse_json(file.metadata[torch_shards_entry]) : Attribute();
  for (const auto& [name, tensor] : file.tensors) {
    TensorShard& shard = shards[name].emplace_back(TensorShard{tensor});
    if (places.is_null()) continue;
    const auto offsets = from_attribute<std::vector<Index>>(places[name]["saved_offsets"]);
    const bool is_cut_deeper = offsets.size() > 2 && std::any_of(offsets.begin() + 1, offsets.end(), std::identity());
    if (std::ssize(offsets) != tensor.rank() || is_cut_deeper) {
      fail(name, "expected the offsets of rows or columns of ", tensor.type(), ", got ", to_attribute(offsets));
    }
    shard.first_row = offsets.empty() ? 0 : offsets[0];
    shard.first_column = offsets.size() < 2 ? 0 : offsets[1];
  }
}

/// The path itself, or a folder's safetensors files.
inline std::vector<std::filesystem::path> safetensors_files(const std::filesystem::path& path) {
  std::error_code error;
  if (!std::filesystem::is_directory(path, error)) return {path};
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(path, error)) {
    if (entry.path().extension() == ".safetensors") files.push_back(entry.path());
  }
  if (files.empty())
    fail("read_state_dict", path.string(),
         ": expected .safetensors files in the folder, got none; torch.distributed.checkpoint writes them through "
         "HuggingFaceStorageWriter");
  return files;
}

/// Matches a model's tensors, by path, with those of a state dict.
template <Eager B>
class StateDictLoader {
 public:
  StateDictLoader(const Dict<AnyTensor<Cpu>>& stored, const StateDictOptions<B>& options)
      : stored_(stored), options_(options) {}

  /// What replaces each of the model's tensors that is to be replaced, by its identity.
  std::map<std::string, AnyTensor<B>> match(const Dict<AnyTensor<B>>& own) const {
    for (const std::string& name : stored_.keys()) {
      if (!options_.strict || !name.starts_with(options_.prefix) || own.contains(name.substr(options_.prefix.size())))
        continue;
      fail(operation, name, ": the model has no such tensor");
    }
    std::map<std::string, std::string> names;
    std::map<std::string, AnyTensor<B>> loaded;
    for (const auto& [path, tensor] : own) {
      const std::string name = options_.prefix + path;
      if (!stored_.contains(name)) continue;
      const std::string identity = identity_of(tensor);
      if (const auto [first, is_new] = names.try_emplace(identity, name); is_new) {
        loaded[identity] = converted(name, tensor);
      } else if (!have_same_bytes(stored_[name], stored_[first->second])) {
        fail(operation, name, ": the model shares it with ", first->second, ", but their values differ");
      }
    }
    for (const auto& [path, tensor] : own) {
      if (!options_.strict || path.ends_with(counter_suffix) || loaded.contains(identity_of(tensor))) continue;
      fail(operation, options_.prefix, path, ": expected this tensor, got a state dict without it");
    }
    return loaded;
  }

 private:
  static constexpr std::string_view operation = "load_state_dict";

  AnyTensor<B> converted(const std::string& name, const AnyTensor<B>& own) const {
    const AnyTensor<Cpu>& stored = stored_[name];
    if (stored.is_deferred()) fail(operation, name, ": expected elements, got a deferred tensor");
    if (stored.shape() != own.shape() || !is_convertible(stored.dtype(), own.dtype())) {
      const bool is_early = own.dtype() == DType::uint8 && is_floating(stored.dtype());
      fail(operation, name, ": expected ", own.type(), ", got ", stored.type(),
           is_early ? "; load a model of floats, and then quantize it" : "");
    }
    AnyTensor<B> weight =
        transfer(stored.dtype() == own.dtype() ? stored.contiguous() : call(Cast{own.dtype()}, stored).front(),
                 options_.backend.value_or(own.backend()));
    state_of(weight).frozen = own.is_frozen();
    return weight;
  }

  static bool have_same_bytes(const AnyTensor<Cpu>& a, const AnyTensor<Cpu>& b) {
    const auto bytes = [](const AnyTensor<Cpu>& packed) {
      return std::string_view(ref_of(packed).data<const char>(), packed.is_deferred() ? 0 : packed.type().bytes());
    };
    return a.type() == b.type() && bytes(a.contiguous()) == bytes(b.contiguous());
  }

  const Dict<AnyTensor<Cpu>>& stored_;
  const StateDictOptions<B>& options_;
};

}  // namespace detail

/// The tensors of safetensors files, or of folders of them, in the order of their names. They are mapped as by `load`.
/// Those of a type that jagrec lacks, such as BOOL, are left out.
/// Shards that torch.distributed.checkpoint wrote are merged, as by `merge_shards`, into copies.
inline Dict<AnyTensor<Cpu>> read_state_dict(const std::vector<std::filesystem::path>& paths) {
  std::map<std::string, std::vector<TensorShard>> shards;
  for (const std::filesystem::path& path : paths) {
    for (const std::filesystem::path& file : detail::safetensors_files(path)) {
      try {
        detail::collect_shards(file, shards);
      } catch (const Error& error) {
        detail::fail("read_state_dict", file.string(), ": ", error.what());
      }
    }
  }
  std::vector<std::string> names;
  std::vector<AnyTensor<Cpu>> tensors;
  for (const auto& [name, pieces] : shards) {
    try {
      tensors.push_back(merge_shards(names.emplace_back(name), pieces));
    } catch (const Error& error) {
      detail::fail("read_state_dict", paths.front().string(), paths.size() > 1 ? " and the rest: " : ": ",
                   error.what());
    }
  }
  return {std::move(names), std::move(tensors)};
}

inline Dict<AnyTensor<Cpu>> read_state_dict(const std::filesystem::path& path) {
  return read_state_dict(std::vector<std::filesystem::path>(1, path));
}

/// So that `{"a", "b"}` is two paths, and not a range of characters.
inline Dict<AnyTensor<Cpu>> read_state_dict(std::initializer_list<std::filesystem::path> paths) {
  return read_state_dict(std::vector(paths));
}

/// Gives each of the model's tensors, which may be deferred, the one under its path. On the CPU that is not copied,
/// unless it is of another floating type. A shared tensor needs only one of its names. As with `set_weight`, earlier
/// copies, traces and pipelines keep the old weights. Throws, naming the tensor and with the model unchanged, if one is
/// missing, left over, or of another shape.
template <class Model>
void load_state_dict(Model& model, const Dict<AnyTensor<Cpu>>& tensors,
                     const StateDictOptions<detail::BackendOf<Model>>& options = {}) {
  using B = detail::BackendOf<Model>;
  const auto loaded = detail::StateDictLoader<B>(tensors, options).match(state_dict(model));
  model = pytree::map(model, [&](const AnyTensor<B>& own) {
    const auto found = loaded.find(detail::identity_of(own));
    return found != loaded.end() ? found->second : own;
  });
}

/// Writes `state_dict(model)` as a file that Python reads with `safetensors.torch.load_file`, and that has only what
/// TorchRec's `load_state_dict` expects: no counts of bad ids. It appears whole or not at all.
template <Eager B>
void write_state_dict(const Dict<AnyTensor<B>>& tensors, const std::filesystem::path& path) {
  // With the widest elements first, every tensor is aligned without padding.
  std::vector<std::string> names(tensors.keys().begin(), tensors.keys().end());
  std::erase_if(names, [](const std::string& name) { return name.ends_with(detail::counter_suffix); });
  std::ranges::stable_sort(names, std::greater(),
                           [&](const std::string& name) { return size_of(tensors[name].dtype()); });
  std::vector<TensorType> types;
  types.reserve(names.size());
  for (const std::string& name : names) types.push_back(tensors[name].type());
  const auto write_tensor = [&](Index i, detail::WriteBytes write) {
    detail::write_elements(names[i], tensors[names[i]], write);
  };
  try {
    detail::write_safetensors({names, std::move(types)}, {{"format", "pt"}}, path, write_tensor, /*alignment=*/1);
  } catch (const Error& error) {
    detail::fail("write_state_dict", path.string(), ": ", error.what());
  }
}

}  // namespace jagrec
