#pragma once

#include <algorithm>
#include <any>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/formats/initialize.hpp"
#include "jagrec/io/read_state_dict.hpp"
#include "jagrec/pytree/map.hpp"

namespace jagrec {

template <Eager B = Cpu>
struct StateDictOptions {
  /// What precedes the model's paths, such as the "model." of TorchRec's DLRMTrain. Names without it are ignored.
  std::string prefix{};
  /// If false, tensors that the model lacks are ignored, and the model keeps those that the dict lacks.
  bool strict = true;
  /// Where the weights go. By default each stays where it is, so a deferred model for a GPU needs it.
  std::optional<B> backend{};
  /// As in PyTorch: the model takes the dict's own tensors, so those of a file stay mapped and nothing is read yet. It
  /// then shares them with the dict, and whatever else held its old weights keeps those.
  bool assign = false;
  /// Lets a table have more rows than the dict has for it. The extra rows keep their values, or get their initial ones.
  bool grow_tables = false;
  /// Of tables that are stored as bytes. By default it is found from the file or the bytes, or is an error.
  std::optional<RowLayout> layout{};
};

/// What a load passed over, under the names that PyTorch gives the two lists.
struct UnmatchedKeys {
  /// The model's tensors that the dict lacks, with the prefix.
  Keys missing_keys{};
  /// The dict's tensors that the model lacks.
  Keys unexpected_keys{};
};

namespace detail {

/// Writes what `stored` has of a block of a weight.
template <Eager B>
void write_block(const StoredWeight& stored, const AnyTensor<B>& block, Index first_row = 0, Index first_column = 0) {
  const Index rows = std::clamp<Index>(rows_of(stored.type().shape) - first_row, 0, rows_of(block.shape()));
  const Index pitch = bytes_per_row(stored.type());
  const Index block_pitch = bytes_per_row(block.type());
  fill_rows(block, rows, [&](Index first, Index count, std::byte* destination) {
    if (block_pitch == pitch) return stored.read(first_row + first, count, destination);
    std::vector<std::byte> whole_rows(count * pitch);
    stored.read(first_row + first, count, whole_rows.data());
    Cpu().copy_rows(destination, &whole_rows[first_column * size_of(block.dtype())], count, block_pitch, pitch);
  });
}

/// Matches a model's tensors, by path, with those of a state dict. The constructor does all that can fail.
template <Eager B>
class StateDictLoader {
 public:
  StateDictLoader(const Dict<AnyTensor<B>>& own, const Dict<AnyTensor<Cpu>>& stored, const StateDictOptions<B>& options)
      : stored_(stored), left_out_(left_out_of(stored)), options_(options) {
    // Before any handle on them is copied.
    for (const auto& [name, tensor] : stored) {
      const TensorState& state = state_of(tensor);
      if (state.owner.use_count() == 1 && state.storage == Storage::allocated) unshared_.insert(name);
    }
    for (const AnyTensor<B>& tensor : own.values()) own_memory_.insert(state_of(tensor).owner.get());
    for (const auto& [path, tensor] : own) match(path, tensor);
    unmatched_ = {find_missing(own), find_unexpected()};
    if (options.strict) expect_all_matched();
    for (auto& entry : loads_) allocate(entry.second);
  }

  const UnmatchedKeys& unmatched() const { return unmatched_; }

  /// What the model will hold in place of one of its tensors.
  AnyTensor<B> successor_of(const AnyTensor<B>& own) const {
    const auto load = loads_.find(identity_of(own));
    return load == loads_.end() ? own : load->second.result;
  }

  void write() const {
    for (const auto& [identity, load] : loads_) {
      if (load.needs_writing) write_block(load.stored, load.result);
      if (load.left_behind) write_block(load.stored, *load.left_behind);
      for (const auto& block : load.blocks) {
        write_block(load.stored, std::any_cast<AnyTensor<B>>(block->tensor), block->first_row, block->first_column);
      }
    }
  }

 private:
  static constexpr std::string_view operation = "load_state_dict";

  /// Of one weight, under however many names.
  struct Load {
    std::string name;
    StoredWeight stored;
    /// The model's tensor, until `allocate` has run.
    AnyTensor<B> result;
    bool needs_writing = true;
    /// The model's tensor, if the model moves to another GPU queue and others may still hold this one.
    std::optional<AnyTensor<B>> left_behind{};
    std::vector<std::shared_ptr<const HeldBlock>> blocks{};
  };

  void match(const std::string& path, const AnyTensor<B>& own) {
    std::string name = options_.prefix + path;
    if (!stored_.contains(name) && !left_out_.contains(name)) name = options_.prefix + quantized_module_name(path);
    if (left_out_.contains(name))
      fail(operation, name, ": expected ", own.type(), ", got ", left_out_[name], ", a type that jagrec lacks");
    if (!stored_.contains(name)) return;
    claimed_.insert(name);
    const std::string identity = identity_of(own);
    if (const auto first = loads_.find(identity); first == loads_.end() || identity.empty()) {
      loads_.insert({identity.empty() ? name : identity, {name, read(name, own), own}});
    } else if (!have_same_bytes(stored_[name], stored_[first->second.name])) {
      fail(operation, name, ": the model shares it with ", first->second.name, ", but their values differ");
    } else if (has_parts(name)) {
      claimed_.insert({name + "_qscale", name + "_qbias"});
    }
  }

  bool has_parts(const std::string& name) const {
    return stored_.contains(name + "_qscale") && stored_.contains(name + "_qbias");
  }

  StoredWeight read(const std::string& name, const AnyTensor<B>& own) try {
    const AnyTensor<Cpu> stored = elements_of(name, own);
    const WeightInfo* const table = table_info_of(own);
    const bool is_bytes = table != nullptr && stored.dtype() == DType::uint8 && stored.rank() == 2;
    if (!is_bytes && !is_convertible(stored.dtype(), own.dtype())) {
      const bool is_early = own.dtype() == DType::uint8 && is_floating(stored.dtype());
      fail(name, "expected ", own.type(), ", got ", stored.type(),
           is_early ? "; load a model of floats, and then quantize it" : "");
    }
    if (is_bytes && has_parts(name)) claimed_.insert({name + "_qscale", name + "_qbias"});
    StoredWeight weight = !is_bytes         ? StoredWeight::of_elements(name, stored, own.dtype())
                          : has_parts(name) ? StoredWeight::of_parts(name, stored, elements_of(name + "_qscale", own),
                                                                     elements_of(name + "_qbias", own), *table)
                                            : StoredWeight::of_bytes(name, stored, *table, options_.layout);
    const Shape& shape = weight.type().shape;
    const bool has_grown = table != nullptr && shape.rank() == 2 && shape[0] < own.size(0) && shape[1] == own.size(1);
    if (shape != own.shape() && !(has_grown && options_.grow_tables)) {
      fail(name, "expected ", own.type(), ", got ", TensorType{stored.dtype(), shape},
           has_grown ? "; its last row shard is missing, or else it has grown: only then set grow_tables" : "");
    }
    return weight;
  } catch (const Error& error) {
    fail(error.kind(), operation, error.what());
  }

  /// Contiguous, and not in memory that the load will write first, as when the dict swaps two of the model's weights.
  AnyTensor<Cpu> elements_of(const std::string& name, const AnyTensor<B>& own) const {
    const AnyTensor<Cpu>& stored = stored_[name];
    if (!stored.type().present() || stored.is_deferred()) fail(name, "expected elements, got a deferred tensor");
    const TensorState& state = state_of(stored);
    const bool is_at_risk = !options_.assign && state.owner && own_memory_.contains(state.owner.get()) &&
                            state.address != state_of(own).address;
    return is_at_risk ? stored.clone() : stored.contiguous();
  }

  Keys find_missing(const Dict<AnyTensor<B>>& own) const {
    std::vector<std::string> names;
    for (const auto& [path, tensor] : own) {
      const std::string name = options_.prefix + path;
      if (is_counter(path) || loads_.contains(name) || loads_.contains(identity_of(tensor))) continue;
      names.push_back(name);
    }
    return {std::move(names)};
  }

  Keys find_unexpected() const {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : stored_) {
      if (!name.starts_with(options_.prefix) || claimed_.contains(name) || is_kernel_state(name, tensor)) continue;
      names.push_back(name);
    }
    return {std::move(names)};
  }

  void expect_all_matched() const {
    const auto& [missing, unexpected] = unmatched_;
    for (const std::string& name : unexpected) {
      // Release 1 could not read these, and so loaded a model strictly from a file that had such a buffer, as a mask.
      const AnyTensor<Cpu>& tensor = stored_[name];
      const bool is_excused =
          tensor.dtype() == DType::boolean || tensor.dtype() == DType::int8 || tensor.rank() > Shape::max_rank;
      if (!is_excused) fail(operation, name, ": the model has no such tensor");
    }
    if (!missing.empty()) fail(operation, missing[0], ": expected this tensor, got a state dict without it");
  }

  /// `quantize_inference_model` adds the sizes and counters of FBGEMM's kernels, which are no part of the model unless
  /// they map ids to other rows.
  static bool is_kernel_state(const std::string& name, const AnyTensor<Cpu>& tensor) {
    if (!name.starts_with("tbes.") && name.find(".tbes.") == std::string::npos) return false;
    const bool maps_ids = name.ends_with(".index_remappings_array") || name.ends_with(".index_remapping_hash_table");
    if (maps_ids && tensor.numel() > 0) fail(operation, name, ": expected whole tables, got pruned ones");
    return true;
  }

  /// Decides where the weight goes, and takes any memory that this needs.
  void allocate(Load& load) const {
    const AnyTensor<B> own = load.result;
    const B backend = options_.backend.value_or(own.backend());
    const std::shared_ptr<WeightInfo>& info = state_of(own).parameter.info;
    if (info && !options_.assign) load.blocks = info->blocks_of(identity_of(own));
    std::erase_if(load.blocks,
                  [](const auto& block) { return std::any_cast<AnyTensor<B>>(&block->tensor) == nullptr; });
    const bool is_whole = load.stored.type() == own.type();
    const bool is_writable = !own.is_deferred() && !state_of(own).read_only && own.is_contiguous();
    const AnyTensor<Cpu>* const as_is = is_whole ? load.stored.as_is() : nullptr;

    if (own.is_deferred() && !load.blocks.empty()) {
      load.needs_writing = false;  // A Sharding stands for it, so that no rank holds it whole.
    } else if (is_writable && !options_.assign) {
      load.result = transfer(own, backend);
      if (state_of(load.result).address != state_of(own).address) load.left_behind = own;
      load.needs_writing = as_is == nullptr || state_of(*as_is).address != state_of(load.result).address;
    } else if (as_is != nullptr && (options_.assign || unshared_.contains(load.name))) {
      load.result = transfer(*as_is, backend);
      load.needs_writing = false;
    } else if (is_whole) {
      load.result = AnyTensor<B>::empty(own.type(), backend);
    } else {
      load.result = own.is_deferred() ? materialize_tensor(own, backend) : transfer(own.clone(), backend);
    }
    state_of(load.result).parameter.frozen = own.is_frozen();
  }

  static bool have_same_bytes(const AnyTensor<Cpu>& a, const AnyTensor<Cpu>& b) {
    const auto bytes = [](const AnyTensor<Cpu>& packed) {
      return std::string_view(ref_of(packed).data<const char>(), packed.is_deferred() ? 0 : packed.type().bytes());
    };
    return a.type() == b.type() && bytes(a.contiguous()) == bytes(b.contiguous());
  }

  const Dict<AnyTensor<Cpu>>& stored_;
  const Dict<std::string> left_out_;
  const StateDictOptions<B>& options_;
  /// The stored tensors that nothing else holds, and that are not in a file. Taking one ties the model to nothing.
  std::set<std::string> unshared_;
  std::set<const void*> own_memory_;
  std::set<std::string> claimed_;
  /// By the weight's identity; or by its name, if it has no memory and so no identity.
  std::map<std::string, Load> loads_;
  UnmatchedKeys unmatched_;
};

}  // namespace detail

/// Copies into each of the model's tensors the one under its path. As in PyTorch the weights change in place, so copies
/// of the model, its traces, programs, pipelines and Shardings all see them, and none may be running meanwhile. The
/// model shares nothing with the dict or its files afterwards. A shared tensor needs only one of its names.
///
/// A deferred or borrowed tensor has no memory to write, so `model` alone gets a new one. A file's pages are released
/// as they are copied.
///
/// Throws, naming the tensor and with the model unchanged, if one is missing, left over, of another shape or layout, or
/// too large for the model's type.
template <class Model>
// NOLINTNEXTLINE(performance-unnecessary-value-param): by value, so that a temporary's tensors have no other handle.
UnmatchedKeys load_state_dict(Model& model, Dict<AnyTensor<Cpu>> tensors,
                              const StateDictOptions<detail::BackendOf<Model>>& options = {}) {
  using B = detail::BackendOf<Model>;
  const detail::StateDictLoader<B> loader(state_dict(model), tensors, options);
  loader.write();
  model = pytree::map(model, [&](const AnyTensor<B>& own) { return loader.successor_of(own); });
  return loader.unmatched();
}

}  // namespace jagrec
