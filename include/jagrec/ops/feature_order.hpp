#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "jagrec/core/host_memory.hpp"
#include "jagrec/core/table_format.hpp"
#include "jagrec/graph/feature_placement.hpp"

namespace jagrec::detail {

/// A feature of a table, matched to a key of a batch and to a place in an output.
struct LookupFeature : FeaturePlacement {
  Index input = 0;
  Index table = 0;
  bool is_repeat = false;  // An earlier feature has the same key and table.
  /// Of its table, so that a call works nothing out from the configs.
  DataType format = DataType::fp32;
  Index rows = 0;
  Index width = 0;
  Index row_bytes = 0;
};

/// A lookup's features in the order in which the CPU pools them. Those of one kind come together: they have one batch,
/// and one way to pool.
class FeatureOrder {
 public:
  /// What sets a feature apart from others of its kind. At batch 1, reading more for each would show.
  struct Member {
    Index rows;
    Index column;
    std::int32_t number;
    std::int32_t key;
    std::int32_t table;
    std::int32_t output;
    BadIds bad_ids;
  };

  struct Kind {
    LookupFeature first;
    /// Whether its columns of the output are whole cache lines.
    bool is_in_whole_lines;
    Index end;  // Of its members.
  };

  FeatureOrder() = default;

  [[gnu::cold]] FeatureOrder(std::span<const LookupFeature> features, std::span<const Index> output_widths) {
    std::map<std::array<Index, 5>, std::vector<Member>> kinds;
    for (std::int32_t number = 0; const LookupFeature& feature : features) {
      const bool is_aligned = (feature.width | feature.column | output_widths[feature.output]) % floats_per_line == 0;
      kinds[{is_aligned, feature.input, feature.width, static_cast<Index>(feature.format),
             static_cast<Index>(feature.reduction)}]
          .push_back({feature.rows, feature.column, number++, static_cast<std::int32_t>(feature.key),
                      static_cast<std::int32_t>(feature.table), static_cast<std::int32_t>(feature.output),
                      feature.bad_ids});
      widest_ = std::max(widest_, feature.width);
    }
    for (const auto& [traits, members] : kinds) {
      members_.insert(members_.end(), members.begin(), members.end());
      kinds_.push_back({features[members.front().number], traits[0] != 0, std::ssize(members_)});
      for (std::size_t i = 0; i < members.size(); ++i)
        costs_.push_back(costs_.back() + static_cast<double>(kinds_.back().first.width + cost_of_finding_row));
    }
  }

  std::span<const Kind> kinds() const { return kinds_; }
  std::span<const Member> members() const { return members_; }
  Index widest() const { return widest_; }

  /// Of pooling one row, in elements. There must be a feature.
  Index mean_cost() const { return static_cast<Index>(costs_.back() / static_cast<double>(members_.size())); }

  /// The first member of one of so many parts, whose bags should take about as long to pool.
  Index start_of_part(Index part, Index parts) const {
    if (part == parts) return std::ssize(members_);
    const double cost = costs_.back() * static_cast<double>(part) / static_cast<double>(parts);
    return std::ranges::lower_bound(costs_, cost) - costs_.begin();
  }

 private:
  static constexpr Index cost_of_finding_row = 32;

  std::vector<Kind> kinds_;
  std::vector<Member> members_;
  std::vector<double> costs_{0};  // Of the members before each.
  Index widest_ = 0;
};

}  // namespace jagrec::detail
