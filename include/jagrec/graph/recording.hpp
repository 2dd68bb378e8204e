#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/graph/graph.hpp"
#include "jagrec/graph/op_table.hpp"

namespace jagrec::detail {

/// A pytree whose leaves are values of a graph.
struct TracedTree {
  pytree::Spec spec{};
  std::vector<ValueId> values{};

  bool operator==(const TracedTree& other) const { return values == other.values && spec == other.spec; }

  std::size_t hash() const {
    std::size_t seed = spec.hash();
    for (const ValueId value : values) seed = combine_hashes(seed, value);
    return seed;
  }
};

/// A leaf module of the model that is being traced. Its address only tells it from others that are the same in all
/// else.
struct KnownModule {
  std::string path;
  std::string_view name;
  const void* address;
  TracedTree tree;
};

/// Under the hashes of their trees, so that a call is not compared with every module of a large model.
using KnownModules = std::map<std::size_t, std::vector<KnownModule>>;

/// A graph under construction, and the ops that it has used. Tracing, loading, building and passes all add to one.
struct Recording {
  GraphData graph{};
  OpSet ops{};
  KnownModules modules{};
  std::vector<ValueId> kept{};  // See `keep`.
  /// The symbol of each name that a hint has given a size.
  std::map<std::string, Dim> named_sizes{};

  /// Adds a parameter, an input or an output. Each dynamic size that `sizes` does not tell becomes a new symbol.
  JAGREC_INLINE ValueId add_value(const TensorType& type, const std::vector<Dim>& sizes = {});

  /// Adds a hint of the input `value`, which no node has read yet. Sizes of one name become one symbol.
  JAGREC_INLINE void add_hint(ValueId value, const SizeHint& hint);

  /// Appends a node, with defaults for the attributes that it lacks. Its op's shape rule checks the operands and gives
  /// it its outputs.
  JAGREC_INLINE const Node& add_node(Node node);
};

}  // namespace jagrec::detail

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/graph/recording.ipp"
#endif
