#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/formats/id_table_editor.hpp"
#include "jagrec/nn/table_module.hpp"
#include "jagrec/ops/map_ids.hpp"

namespace jagrec {
namespace detail {

struct IdMapsConfig {
  std::vector<IdMapConfig> maps{};
  JAGREC_FIELDS(maps)
};

/// Throws unless a table can be looked up by all that a map may give.
template <class TableConfig>
void expect_fit(const IdMapConfig& map, const TableConfig& table) {
  if (table.num_embeddings < map.num_embeddings) {
    fail("MapIds", "table \"", table.name, "\": expected the ", map.num_embeddings, " rows of map \"", map.name,
         "\", got ", table.num_embeddings);
  }
  if (map.policy.unknown_ids == UnknownIds::zeros && table.bad_ids != BadIds::skip) {
    fail("MapIds", "table \"", table.name, "\": expected BadIds::skip, for UnknownIds::zeros, got ", table.bad_ids);
  }
}

/// A map for each table. One that has an earlier table's rows and features shares its map.
template <class TableConfig>
std::vector<IdMapConfig> maps_for(const std::vector<TableConfig>& tables, const IdPolicy& policy) {
  std::vector<IdMapConfig> maps;
  for (const TableConfig& table : tables) {
    IdMapConfig map{table.name, table.num_embeddings, table.feature_names, policy};
    if (map.feature_names.empty()) map.feature_names = {map.name};
    expect_fit(map, table);
    const auto is_alike = [&](const IdMapConfig& other) {
      return other.num_embeddings == map.num_embeddings && other.feature_names == map.feature_names;
    };
    if (std::ranges::none_of(maps, is_alike)) maps.push_back(std::move(map));
  }
  return maps;
}

}  // namespace detail

/// Gives each raw 64-bit id a row of its own in a table. It goes before the lookup, in place of HashIds:
///
///     MapIds<> map(bags.embedding_bag_configs());
///     const auto pooled = bags(map(ids));
///
/// It starts with no ids, and calling it never adds one: the train pipelines do, before each step, unless it is frozen.
/// Other keys pass unchanged. Copies share their ids, and any number of threads may call it at once.
template <Backend B = Cpu>
class MapIds {
 public:
  static constexpr std::string_view leaf_name = "jagrec.MapIds";
  template <IdType Id>
  using LeafArguments = std::tuple<KeyedJaggedTensor<Id, B>>;

  MapIds(std::initializer_list<IdMapConfig> maps) : MapIds(std::vector<IdMapConfig>(maps)) {}

  /// Throws if a map is bad, or two have the same name or feature.
  explicit MapIds(std::vector<IdMapConfig> maps, const B& backend = {}) : MapIds(deferred({std::move(maps)}, backend)) {
    for (AnyTensor<B>& tensor : tensors_) tensor = detail::materialize_tensor(tensor, backend);
    if constexpr (std::same_as<B, Cpu>)
      detail::pack_id_tables(tensors_, [&](Index i) { return i < std::ssize(configs()); });
  }

  /// A map for each of the tables of a collection, under its name. Tables with the same rows and features share one.
  template <class TableConfig>
    requires requires(TableConfig table) { table.bad_ids; }
  explicit MapIds(const std::vector<TableConfig>& tables, const IdPolicy& policy = {}, const B& backend = {})
      : MapIds(detail::maps_for(tables, policy), backend) {}

  /// The batch with rows in place of ids. Keys are found by name. Throws if a feature is missing.
  template <IdType Id>
  KeyedJaggedTensor<Id, B> operator()(const KeyedJaggedTensor<Id, B>& ids) const {
    const auto op = plan_.get([&](const detail::MapIdsOp& plan) { return plan.keys() == ids.keys(); },
                              [&] { return detail::MapIdsOp({ids.keys(), configs()}); });
    return as_leaf(*this, std::tie(ids), [&] {
      const detail::JaggedParts<Id, B>& parts = detail::JaggedAccess::parts(ids);
      return detail::JaggedAccess::make<KeyedJaggedTensor<Id, B>>(ids.keys(),
                                                                  parts.with_slots(call(*op, parts.slots(), tensors_)));
    });
  }

  /// The maps, with their feature names filled in.
  const std::vector<IdMapConfig>& configs() const { return config_.maps; }

  /// Replaces a map's ids, as from a vocabulary: id i gets row i. Its copies and traces see the change, so none may be
  /// running. Throws, with nothing changed, if an id repeats or there are more than the map can hold.
  void assign(std::string_view map, std::span<const Index> ids) const {
    const IdMapConfig& config = configs()[position_of(map)];
    if (std::ssize(ids) > detail::capacity_of(config)) {
      detail::fail("MapIds", "map \"", map, "\": expected at most ", detail::capacity_of(config), " ids, got ",
                   ids.size());
    }
    const Tensor<Index> made =
        detail::on_behalf_of("MapIds", [&] { return detail::make_id_table(config.num_embeddings, ids); });
    const Tensor<Index, B> table(id_table(map));
    if constexpr (detail::Queued<B>) {
      table.backend().copy_from_host(table.mutable_data(), made.data(), made.type().bytes());
    } else {
      made.copy_to(table.mutable_data());
    }
  }

  /// The id that has each row of a map's table, if one does.
  std::vector<std::optional<Index>> ids(std::string_view map) const {
    std::vector<std::optional<Index>> of_row(configs()[position_of(map)].num_embeddings);
    const Tensor<Index> table = detail::on_host(Tensor<Index, B>(id_table(map)));
    table.data();  // Throws if it is deferred.
    for (const detail::IdBucket& bucket : detail::buckets_of(detail::ref_of(table)).subspan(1)) {
      detail::for_each_id(bucket, [&](detail::IdAndRow entry) { of_row.at(entry.row) = entry.id; });
    }
    return of_row;
  }

  /// How many ids a map holds.
  Index size(std::string_view map) const {
    return Tensor<Index, B>(id_table(map)).rows(0, 1).to_vector()[detail::IdTableHeader::id_count];
  }

  /// How many times a map has met an id that it lacked, in this module, its copies and its traces.
  Index unknown_id_count(std::string_view map) const {
    return detail::read_counter(tensors_[configs().size() + position_of(map)]);
  }

  /// The tensor that holds a map's ids. docs/model-file.md has its layout.
  const AnyTensor<B>& id_table(std::string_view map) const { return tensors_[position_of(map)]; }

 private:
  friend pytree::traits<MapIds>;
  friend detail::LeafTraits<MapIds>;

  /// The tensors are each map's id table, and then each one's count. The op checks their types.
  MapIds(detail::IdMapsConfig config, std::vector<AnyTensor<B>> tensors)
      : config_{detail::checked_maps(std::move(config.maps))}, tensors_(std::move(tensors)) {
    const std::size_t count = configs().size();
    if (tensors_.size() != 2 * count) detail::fail("MapIds", "expected ", 2 * count, " tensors, got ", tensors_.size());
    for (std::size_t i = 0; i < count; ++i) {
      if (const TensorType type = detail::id_table_type(configs()[i].num_embeddings); tensors_[i].type() != type) {
        detail::fail("MapIds", "expected an id table of ", type, ", got ", tensors_[i].type());
      }
      const AnyTensor<B>& counter = tensors_[count + i];
      if (counter.type() != detail::counter_type() || detail::state_of(counter).read_only) {
        detail::fail("MapIds", "expected a count of unknown ids that can be written, got ", counter.type());
      }
    }
  }

  static MapIds deferred(detail::IdMapsConfig config, const B& backend) {
    std::vector<AnyTensor<B>> tensors;
    for (const IdMapConfig& map : detail::checked_maps(config.maps)) {
      tensors.push_back(
          detail::deferred_tensor<B>(detail::id_table_type(map.num_embeddings), detail::zero_initializer()));
    }
    while (tensors.size() < 2 * config.maps.size()) tensors.push_back(Tensor<Index, B>::zeros({}, backend));
    return MapIds(std::move(config), std::move(tensors));
  }

  Index position_of(std::string_view map) const {
    const auto found = std::ranges::find(configs(), map, &IdMapConfig::name);
    if (found != configs().end()) return found - configs().begin();
    std::vector<std::string> names;
    for (const IdMapConfig& config : configs()) names.push_back(config.name);
    return Keys(std::move(names)).index_of(map, "MapIds");
  }

  detail::IdMapsConfig config_;
  std::vector<AnyTensor<B>> tensors_;
  detail::PlanCache<detail::MapIdsOp> plan_;
};

template <Backend B>
struct pytree::traits<MapIds<B>> {
  static constexpr std::string_view name = "MapIds";

  static const detail::IdMapsConfig& context(const MapIds<B>& module) { return module.config_; }
  static const std::vector<AnyTensor<B>>& children(const MapIds<B>& module) { return module.tensors_; }

  static MapIds<B> assemble(const detail::IdMapsConfig& config, std::vector<AnyTensor<B>> tensors) {
    return MapIds<B>(config, std::move(tensors));
  }

  static Keys child_names(const detail::IdMapsConfig& config) {
    std::vector<std::string> names;
    for (const std::string_view suffix : {detail::id_table_suffix, detail::unknown_counter_suffix}) {
      for (const IdMapConfig& map : config.maps) names.push_back(detail::text(map.name, suffix));
    }
    return {std::move(names)};
  }
};

template <Backend B>
struct detail::LeafTraits<MapIds<B>> {
  static Attribute describe(const MapIds<B>& module) {
    return make_metadata(MapIds<B>::leaf_name, to_attribute(module.config_));
  }

  static MapIds<B> rebuild(const Attribute& metadata, const B& backend) {
    return MapIds<B>::deferred(from_attribute<IdMapsConfig>(metadata_fields(MapIds<B>::leaf_name, metadata)), backend);
  }
};

}  // namespace jagrec
