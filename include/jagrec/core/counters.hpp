#pragma once

// The counts of bad and of unknown ids. They are among a model's tensors, and are the only ones that its ops write.

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/core/tensor.hpp"

namespace jagrec {
namespace detail {

/// What ends the path of a table's count of bad ids.
inline constexpr std::string_view counter_suffix = ".bad_id_count";
/// And of a map's count of unknown ids.
inline constexpr std::string_view unknown_counter_suffix = ".unknown_id_count";

/// Whether it is either. Requests add to those, so they are no part of what is trained.
inline bool is_counter(std::string_view path) {
  return path.ends_with(counter_suffix) || path.ends_with(unknown_counter_suffix);
}

inline TensorType counter_type() { return {DType::int64, {}}; }

/// Reads a counter, while other threads may be adding to it. A GPU waits for the model's own backend.
template <Eager B>
Index read_counter(const AnyTensor<B>& counter) {
  return __atomic_load_n(on_host(counter.template as<Index>()).data(), __ATOMIC_RELAXED);
}

/// The counters whose paths end with `suffix`, under the rest of those.
template <Eager B>
Dict<Index> read_counters(const Dict<AnyTensor<B>>& tensors, std::string_view suffix) {
  std::vector<std::string> names;
  std::vector<Index> counts;
  for (const auto& [path, tensor] : tensors) {
    if (!path.ends_with(suffix) || tensor.type() != counter_type()) continue;
    names.push_back(path.substr(0, path.size() - suffix.size()));
    counts.push_back(read_counter(tensor));
  }
  return {std::move(names), std::move(counts)};
}

}  // namespace detail

/// How many bad ids each lenient table has met, by the table's path. It takes `state_dict(model)`, or the
/// `parameters()` of a traced or loaded model.
template <Eager B>
Dict<Index> bad_id_counts(const Dict<AnyTensor<B>>& tensors) {
  return detail::read_counters(tensors, detail::counter_suffix);
}

/// How many unknown ids each map has met, by the map's path. It takes `state_dict(model)`, or the `parameters()` of a
/// program or of a traced or loaded model. The counts of a model that has just been loaded are 0.
template <Eager B>
Dict<Index> unknown_id_counts(const Dict<AnyTensor<B>>& tensors) {
  return detail::read_counters(tensors, detail::unknown_counter_suffix);
}

}  // namespace jagrec
