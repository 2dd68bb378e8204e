#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "jagrec/cuda/run_writer.cuh"
#include "jagrec/ops/permute.hpp"

namespace jagrec::detail::device {

/// Consecutive bags of one key of a source, which become the output's bags from `start` on.
struct Segment {
  Index source;
  Index key;
  Index first_bag;
  Index start;
};

/// An output that is made of segments, which the host can list.
class Segments {
 public:
  void add(Index source, Index key, Range bags) {
    segments_.push_back({source, key, bags.begin, bag_count_});
    bag_count_ += bags.size();
  }

  struct OnDevice {
    List<Segment> segments;
    List<Source> sources;
    Index bag_count;
  };

  /// If `takes_all`, the segments hold each source bag once.
  OnDevice write(const RunWriter& out, bool takes_all) const {
    const List<Segment> segments = upload(out.cuda(), out.scratch(), segments_);
    const List<Source> sources = upload(out.cuda(), out.scratch(), out.sources());
    const Runs runs = out.take_runs(bag_count_);
    for_each(out.cuda(), bag_count_, [=] __device__(Index bag) {
      const Segment& segment = item_at(bag, segments);
      const Source& source = sources[segment.source];
      runs.set(bag, source.batch.values_of(segment.first_bag + bag - segment.start), source.start);
    });
    out.write(runs,
              {.count = bag_count_, .value_count = takes_all ? std::optional(out.source_values()) : std::nullopt});
    return {segments, sources, bag_count_};
  }

 private:
  std::vector<Segment> segments_;
  Index bag_count_ = 0;
};

inline void rearrange(const PermuteKeys& op, RunWriter& out) {
  struct Key {
    Index source;
    Index key;
    Range bags;
    Index uses;
  };
  std::vector<Key> keys;
  for (Index source = 0; source < out.input_count(); ++source) {
    const std::vector<Index> bags = first_bags_on_host(out.cuda(), out.read_input(op.key_counts[source]));
    for (Index key = 0; key < op.key_counts[source]; ++key)
      keys.push_back({source, key, {bags[key], bags[key + 1]}, 0});
  }
  Segments segments;
  for (const Index index : op.indices) {
    segments.add(keys[index].source, keys[index].key, keys[index].bags);
    ++keys[index].uses;
  }
  const Segments::OnDevice written =
      segments.write(out, std::all_of(keys.begin(), keys.end(), [](const Key& key) { return key.uses == 1; }));

  for (const Index slot : {JaggedSlot::strides, JaggedSlot::inverse}) {
    Index* const rows = out.variable_output(slot);
    const Index columns = rows != nullptr ? out.call().outputs[slot].shape[1] : 0;
    for_each(out.cuda(), written.segments.size * columns, [=] __device__(Index i) {
      const Segment& segment = written.segments[i / columns];
      const Batch& batch = written.sources[segment.source].batch;
      rows[i] = slot == JaggedSlot::strides ? batch.bags_of_rank(segment.key, i % columns)
                                            : batch.inverse[segment.key * columns + i % columns];
    });
  }
}

}  // namespace jagrec::detail::device
