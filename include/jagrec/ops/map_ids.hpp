#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/formats/id_table.hpp"
#include "jagrec/ops/embedding_config.hpp"
#include "jagrec/ops/jagged.hpp"

namespace jagrec {

/// What an id that has no row becomes.
enum class UnknownIds : std::uint8_t {
  shared_row,  ///< The table's last row, as in TorchRec. No id gets that row, and it is trained on the unknown ones.
  zeros        ///< -1, which a table with BadIds::skip leaves out of its bag, or for a sequence gives zeros.
};

/// The name of each UnknownIds, in order.
constexpr auto enum_names(UnknownIds /*tag*/) { return std::to_array<std::string_view>({"shared_row", "zeros"}); }

/// Which id gives up its row when a new one finds none free. It is never one of the batch at hand.
enum class Eviction : std::uint8_t {
  least_frequent,  ///< The one with the fewest sightings, and among those the least recent.
  least_recent,    ///< The one that has gone unseen for the most steps.
  oldest,          ///< The one that was admitted first.
  none             ///< The new id stays unknown.
};

/// The name of each Eviction, in order.
constexpr auto enum_names(Eviction /*tag*/) {
  return std::to_array<std::string_view>({"least_frequent", "least_recent", "oldest", "none"});
}

/// How ids get their rows in training, and what becomes of the others.
struct IdPolicy {
  UnknownIds unknown_ids = UnknownIds::shared_row;
  /// The sighting at which an id gets a row. Each time that a sample has the id is one.
  Index admit_after = 1;
  Eviction eviction = Eviction::least_frequent;
  /// An id that this many steps in a row have not had loses its row, even if others are free. 0 is never.
  Index time_to_live = 0;
  /// A newly admitted id's weights follow from this, the table and the id alone.
  std::uint64_t seed = 0;
  JAGREC_FIELDS(unknown_ids, admit_after, eviction, time_to_live, seed)
};

/// One map of a MapIds. It serves one table, or several that have the same rows and features.
struct IdMapConfig {
  std::string name{};
  /// The table's rows, with any shared one. At most 2^31.
  Index num_embeddings = 0;
  /// The keys whose ids it maps. None means the map's name.
  std::vector<std::string> feature_names{};
  IdPolicy policy{};
  JAGREC_FIELDS(name, num_embeddings, feature_names, policy)
};

namespace detail {

inline constexpr std::string_view id_table_suffix = ".id_table";

/// How many ids a map can hold.
inline Index capacity_of(const IdMapConfig& map) {
  return map.num_embeddings - (map.policy.unknown_ids == UnknownIds::shared_row ? 1 : 0);
}

inline Index unknown_row_of(const IdMapConfig& map) {
  return map.policy.unknown_ids == UnknownIds::shared_row ? map.num_embeddings - 1 : no_row;
}

/// The maps with their feature names filled in. Throws if one is bad, or two have the same name or feature.
[[gnu::cold]] inline std::vector<IdMapConfig> checked_maps(std::vector<IdMapConfig> maps) {
  std::vector<std::string> names;
  std::vector<std::string> features;
  for (IdMapConfig& map : maps) {
    const auto expect = [&](bool holds, std::string_view what, Index value) {
      if (!holds) fail("MapIds", "map \"", map.name, "\": expected ", what, ", got ", value);
    };
    const IdPolicy& policy = map.policy;
    expect(map.num_embeddings >= 1 && map.num_embeddings <= most_mapped_rows, "1 to 2^31 rows", map.num_embeddings);
    expect(policy.admit_after >= 1, "an admit_after of 1 or more", policy.admit_after);
    expect(policy.time_to_live >= 0, "a time_to_live of 0 or more", policy.time_to_live);
    expect(is_named(policy.unknown_ids), "one of the named UnknownIds", static_cast<Index>(policy.unknown_ids));
    expect(is_named(policy.eviction), "one of the named evictions", static_cast<Index>(policy.eviction));
    if (map.feature_names.empty()) map.feature_names = {map.name};
    names.push_back(map.name);
    features.insert(features.end(), map.feature_names.begin(), map.feature_names.end());
  }
  Keys(std::move(names)).expect_unique("MapIds", "map names");
  Keys(std::move(features)).expect_unique("MapIds", "feature names");
  return maps;
}

/// Its operands are a keyed batch, each map's id table, and each map's count of unknown ids.
class MapIdsOp {
 public:
  static constexpr std::string_view name = "jagrec.map_ids";
  static constexpr std::string_view summary =
      "From a keyed batch, the id table of each of `maps`, and then their counts of unknown ids, the batch's values "
      "with rows in place of ids.";
  static constexpr std::string_view module = "MapIds";
  static constexpr Index no_map = -1;

  struct Attributes {
    Keys keys{};  // The batch's, in its order.
    std::vector<IdMapConfig> maps{};
    JAGREC_FIELDS(keys, maps)
  };

  [[gnu::cold]] explicit MapIdsOp(Attributes attributes)
      : attributes_{attributes.keys, checked_maps(std::move(attributes.maps))}, map_of_key_(keys().size(), no_map) {
    for (Index map = 0; map < std::ssize(maps()); ++map) {
      for (const std::string& feature : maps()[map].feature_names) map_of_key_[keys().index_of(feature, module)] = map;
    }
  }

  const Attributes& attributes() const { return attributes_; }
  const Keys& keys() const { return attributes_.keys; }
  const std::vector<IdMapConfig>& maps() const { return attributes_.maps; }
  Index map_of(Index key) const { return map_of_key_[key]; }

  static Index table_operand(Index map) { return JaggedSlot::count + map; }
  Index counter_operand(Index map) const { return table_operand(std::ssize(maps())) + map; }

  void infer(const Signature& types) const {
    types.expect_operands(counter_operand(std::ssize(maps())));
    expect_jagged(types, keys().size());
    expect_ids(types);
    for (Index map = 0; map < std::ssize(maps()) && table_operand(map) < BoundOperands::of(types).first; ++map) {
      expect_exactly(types, table_operand(map), "an id table", id_table_type(maps()[map].num_embeddings));
    }
    for (Index map = 0; map < std::ssize(maps()) && counter_operand(map) < BoundOperands::of(types).first; ++map) {
      expect_exactly(types, counter_operand(map), "a count of unknown ids", counter_type());
    }
    types.add_output(types[JaggedSlot::values].dtype, types.sizes(JaggedSlot::values));
  }

 private:
  static void expect_exactly(const Signature& types, Index operand, std::string_view what, const TensorType& type) {
    if (types[operand] != type) types.fail("expected ", what, " of ", type, ", got ", types[operand]);
  }

  Attributes attributes_;
  std::vector<Index> map_of_key_;
};

JAGREC_INLINE void kernel(const MapIdsOp& op, const Cpu& cpu, const KernelCall& call);

}  // namespace detail
}  // namespace jagrec
