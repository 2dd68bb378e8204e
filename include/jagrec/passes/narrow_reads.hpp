#pragma once

#include <algorithm>
#include <compare>
#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/ops/permute.hpp"
#include "jagrec/passes/lookup_node.hpp"

// A node that reads a few keys of a batch can still cost as much as the whole batch: it finds its keys among a variable
// batch's strides, and its gradient has the batch's size. With a node for each key, that is quadratic.
namespace jagrec::detail {

/// How many nodes may share a batch or a matrix before it is cut up for them.
inline constexpr Index most_readers = 32;

/// A lookup in at most half of its batch's many keys.
struct NarrowLookup {
  Index node = 0;
  Keys whole{};
  Keys keys{};
  PermuteKeys cut{};  // From `whole` to `keys`.
};

/// Those that share their batch with more than `most_readers` in all, in the order of their nodes.
[[gnu::cold]] inline std::vector<NarrowLookup> narrow_lookups(const std::vector<Node>& nodes) {
  std::vector<NarrowLookup> lookups;
  std::map<ValueId, Index> readers;
  for (Index node = 0; node < std::ssize(nodes); ++node) {
    const auto lookup = as_lookup(nodes[node]);
    if (!lookup || lookup->plan.inputs().size() != 1) continue;
    const Keys& whole = lookup->plan.inputs().front().keys;
    std::map<Index, std::string> read;
    for (const LookupFeature& feature : lookup->plan.features()) read[feature.key] = whole[feature.key];
    if (read.empty() || whole.size() <= most_readers || 2 * std::ssize(read) > whole.size()) continue;
    PermuteKeys cut{{whole.size()}};
    std::vector<std::string> names;
    for (const auto& [key, name] : read) {
      cut.indices.push_back(key);
      names.push_back(name);
    }
    lookups.push_back({node, whole, std::move(names), std::move(cut)});
    ++readers[nodes[node].operands[JaggedSlot::offsets]];
  }
  std::erase_if(lookups, [&](const NarrowLookup& lookup) {
    return readers[nodes[lookup.node].operands[JaggedSlot::offsets]] <= most_readers;
  });
  return lookups;
}

/// A node's first five operands.
inline std::vector<ValueId> batch_read_by(const Node& node) {
  return {node.operands.begin(), node.operands.begin() + JaggedSlot::count};
}

/// Gives a node another batch. The slots that it left absent stay so.
inline void read_batch_from(Node& node, std::span<const ValueId> batch) {
  for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
    if (node.operands[slot] != no_value) node.operands[slot] = batch[slot];
  }
}

/// Tells a lookup in one batch what that batch's keys are.
inline void set_batch_keys(Node& node, const LookupNode& lookup, const Keys& keys) {
  LookupPlan::Attributes attributes = lookup.plan.attributes();
  attributes.inputs.front().keys = keys;
  node.attributes =
      lookup.weighted_features
          ? to_attribute(PositionWeightedLookup::Attributes{std::move(attributes), *lookup.weighted_features})
          : to_attribute(attributes);
}

/// Rewrites a model so that no batch or matrix has many nodes that each read a little of it.
template <Eager B>
class ReadNarrowing {
 public:
  explicit ReadNarrowing(const Exported<B>& model) : rewrite_(model) { rewrite_.graph().leaves.clear(); }

  [[gnu::cold]] Exported<B> run() && {
    // On a GPU a cut waits for the device, and a lookup does not.
    if constexpr (!Queued<B>) cut_for_lookups();
    std::map<std::pair<std::vector<ValueId>, Index>, std::vector<Cut>> cuts;
    std::map<Matrix, std::vector<Slice>> slices;
    for (Index i = 0; i < std::ssize(nodes()); ++i) {
      const Node& node = nodes()[i];
      if (const std::optional<ColumnPlan> plan = as_slice(node)) {
        const ColumnBlock& block = plan->blocks.front();
        if (block.width > plan->input_widths.front() / 2) continue;
        slices[{node.operands.front(), plan->input_widths.front(), plan->axis}].push_back(
            {node.outputs.front(), block.input_column, block.input_column + block.width});
      } else if (node.op == PermuteKeys::name) {
        auto op = from_attribute<PermuteKeys>(node.attributes);
        if (op.key_counts.size() != 1 || 2 * std::ssize(op.indices) > op.key_counts.front()) continue;
        cuts[{node.operands, op.key_counts.front()}].push_back({i, std::move(op)});
      }
    }
    for (auto& [batch, readers] : cuts) cut_in_stages(batch.first, batch.second, readers);
    for (const auto& [matrix, readers] : slices) {
      if (std::ssize(readers) > most_readers) slice_at_once(matrix, readers);
    }
    return std::move(rewrite_).finish();
  }

 private:
  struct Cut {
    Index node;
    PermuteKeys op;
  };

  struct Matrix {
    ValueId value;
    Index width;
    int axis;  // With 0, read rows for columns.

    auto operator<=>(const Matrix&) const = default;
  };

  struct Slice {
    ValueId output;
    Index begin;
    Index end;
  };

  std::vector<Node>& nodes() const { return rewrite_.graph().nodes; }

  /// The plan of a node that copies one run of columns from one matrix.
  static std::optional<ColumnPlan> as_slice(const Node& node) {
    if (node.op == SliceColumns::name) return from_attribute<SliceColumns>(node.attributes).plan();
    if (node.op != Regroup::name || node.operands.size() != 1 || node.outputs.size() != 1) return std::nullopt;
    const auto regroup = from_attribute<Regroup>(node.attributes);
    if (regroup.attributes().dtype || regroup.plan().blocks.size() != 1) return std::nullopt;
    return regroup.plan();
  }

  /// Gives each narrow lookup a batch of its own keys. A plain one needs none, since it touches only those anyway.
  void cut_for_lookups() {
    for (const NarrowLookup& narrow : narrow_lookups(nodes())) {
      const std::vector<ValueId> batch = batch_read_by(nodes()[narrow.node]);
      if (nodes()[narrow.node].op == EmbeddingBagLookup::name && batch[JaggedSlot::weights] == no_value &&
          batch[JaggedSlot::strides] == no_value &&
          rewrite_.graph().types[batch[JaggedSlot::values]].dtype == DType::int64) {
        continue;
      }
      const std::vector<ValueId> own = rewrite_.record(narrow.cut, batch);
      Node& node = nodes()[narrow.node];
      read_batch_from(node, own);
      set_batch_keys(node, as_lookup(node).value(), narrow.keys);
    }
  }

  /// Has `cuts` read from a tree of ever smaller parts of `batch`, each with at most `most_readers` readers.
  [[gnu::cold]] void cut_in_stages(const std::vector<ValueId>& batch, Index key_count, std::span<Cut> cuts) {
    const Index count = std::ssize(cuts);
    if (count <= most_readers) {
      for (Cut& cut : cuts) {
        cut.op.key_counts = {key_count};
        nodes()[cut.node].attributes = to_attribute(cut.op);
        read_batch_from(nodes()[cut.node], batch);
      }
      return;
    }
    const Index share = std::max(most_readers, (count + most_readers - 1) / most_readers);
    for (Index first = 0; first < count; first += share) {
      const std::span<Cut> readers = cuts.subspan(first, std::min(share, count - first));
      PermuteKeys part{{key_count}};
      std::map<Index, Index> places;
      for (Cut& cut : readers) {
        for (Index& key : cut.op.indices) {
          const auto [place, is_new] = places.try_emplace(key, std::ssize(places));
          if (is_new) part.indices.push_back(key);
          key = place->second;
        }
      }
      cut_in_stages(rewrite_.record(part, batch), std::ssize(places), readers);
    }
  }

  /// One regroup in place of many slices of a matrix. Its keys are the runs of columns between their ends.
  void slice_at_once(const Matrix& matrix, const std::vector<Slice>& slices) {
    std::map<Index, Index> run_at{{0, 0}, {matrix.width, 0}};
    for (const Slice& slice : slices) run_at.insert({{slice.begin, 0}, {slice.end, 0}});
    std::vector<std::string> names;
    std::vector<Index> widths;
    for (Index begin = 0; auto& [column, run] : run_at) {
      if (column == 0) continue;
      names.push_back(text(begin));
      widths.push_back(column - std::exchange(begin, column));
      run = std::ssize(names);
    }
    Regroup::Attributes regroup{{ColumnLayout({names, widths, matrix.axis})}};
    for (const Slice& slice : slices) {
      regroup.groups.push_back(
          {.keys = std::vector(names.begin() + run_at[slice.begin], names.begin() + run_at[slice.end])});
    }
    const std::vector<ValueId> outputs = rewrite_.record(Regroup(std::move(regroup)), {matrix.value});
    for (std::size_t i = 0; i < slices.size(); ++i) rewrite_.substitute(slices[i].output, outputs[i]);
  }

  Rewrite<B> rewrite_;
};

/// The model with its reads narrowed, and without its leaves.
template <Eager B>
Exported<B> narrow_reads(const Exported<B>& model) {
  return ReadNarrowing<B>(model).run();
}

}  // namespace jagrec::detail
