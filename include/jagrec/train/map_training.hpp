#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/dist/sharding.hpp"
#include "jagrec/nn/map_ids.hpp"
#include "jagrec/ops/copy_rows.hpp"
#include "jagrec/runtime/compile.hpp"
#include "jagrec/train/id_admission.hpp"
#include "jagrec/train/mapped_tables.hpp"
#include "jagrec/train/raw_ids_graph.hpp"

namespace jagrec::detail {

/// This rank's block of a table whose rows a map gives out.
template <Eager B>
struct MappedBlock {
  std::string path;
  EmbeddingBagConfig table;
  AnyTensor<B> weight;
  Shard shard;
};

/// What one trace of a model needs to admit ids.
template <Eager B>
struct MapStage {
  std::vector<MapCall> calls;
  /// From the arguments of the compute stage.
  Program<B> raw_ids;
  /// Under the path of each id table that admits ids.
  std::map<std::string, std::vector<MappedBlock<B>>> blocks;
};

/// Trains a model's id maps: before each step it admits the batch's ids, and resets the rows that they get.
///
/// Every rank has each whole map, and admits the ids of all ranks, so that all have the same. For a GPU that is done on
/// a copy on the host, whose changes are then sent over.
template <Eager B>
class MapTraining {
 public:
  using Local = FunctionRef<LocalWeight<B>(const AnyTensor<B>&)>;
  using OptimizerState = std::map<std::string, std::vector<Tensor<float, B>>>;

  MapTraining() = default;

  template <class Model>
  MapTraining(const Model& model, Local local) {
    Finder finder;
    map_leaves<B>(model, finder, {});
    for (const auto& [path, tensor] : state_dict(model)) {
      const auto found = finder.configs.extract(identity_of(tensor));
      if (!found) continue;
      const AnyTensor<B> table = local(tensor).tensor;
      if (table.is_deferred()) fail("MapIds", "expected an id table, got a deferred ", path, "; materialize the model");
      maps_.try_emplace(path, Map{found.mapped(), table, IdAdmission(found.mapped(), transfer(table, Cpu{}))});
    }
  }

  /// `compute` is the last stage of `traced`. Null if no map admits ids: one that is frozen does not, nor one whose
  /// tables all are. Throws for a model in which the rows that a new id gets could not all be reset.
  std::shared_ptr<const MapStage<B>> make_stage(const Exported<B>& traced, const Exported<B>& compute, Local local,
                                                int rank) const {
    if (maps_.empty()) return nullptr;
    const Dict<AnyTensor<B>>& weights = traced.parameters();
    std::map<std::string, std::vector<MappedBlock<B>>> blocks;
    std::vector<bool> admits;
    for (const auto& [path, weight] : weights) {
      if (admits.emplace_back(maps_.contains(path) && !weight.is_frozen())) blocks[path];
    }
    std::set<std::string> with_frozen_tables;
    std::map<ValueId, ValueId> map_of_table;
    for (const MappedRead& read : MappedReadFinder(traced.graph(), admits).run()) {
      if (read.weight >= weights.size()) continue;
      const std::string& path = weights.keys()[read.weight];
      const bool is_trained = is_trainable(weights.values()[read.weight]);
      if (read.map == no_value && !is_trained) continue;
      const auto [known, is_new] = map_of_table.emplace(read.weight, read.map);
      if (read.map == no_value || !read.table || (is_trained && known->second != read.map)) {
        fail("MapIds", "cannot tell which rows of ", path, " to reset for a new id: read it with a lookup, such as ",
             "`embedding`, by one map's rows as they are; or freeze the maps");
      }
      const std::string& map = weights.keys()[read.map];
      expect_fit(maps_.at(map).config, *read.table);
      if (!is_trained) with_frozen_tables.insert(map);
      if (!is_trained || !is_new) continue;
      const auto [tensor, placement] = local(weights.values()[read.weight]);
      const Shard whole{.rows = read.table->num_embeddings, .columns = read.table->embedding_dim};
      blocks[map].push_back({path, *read.table, tensor, placement != nullptr ? placement->shard_of(rank) : whole});
    }
    for (const std::string& map : with_frozen_tables) {
      if (blocks.extract(map).mapped().empty()) continue;
      fail("MapIds", "expected all of the tables of ", map, " to be trained, or none; freeze the map to keep its ids");
    }
    if (blocks.empty()) return nullptr;
    RawIdsGraph<B> graph = raw_ids_graph(compute);
    return std::make_shared<const MapStage<B>>(std::move(graph.calls), Program<B>(graph.exported), std::move(blocks));
  }

  /// Collective. `raw_ids` is what the stage's program gave.
  void admit(const MapStage<B>& stage, const std::vector<AnyTensor<B>>& raw_ids, Index step, OptimizerState& states,
             const Communicator& communicator) {
    finish_step();
    std::map<std::string, std::vector<Index>> ids = ids_by_map(stage, raw_ids, communicator);
    for (const auto& [path, own] : ids) {
      Map& map = maps_.at(path);
      if constexpr (Queued<B>) {
        const auto header = [](const auto& table) { return table.template as<Index>().rows(0, 1).to_vector(); };
        if (header(map.table) != header(map.host_table())) copy_to_host(map.table, ref_of(map.host_table()).address);
      }
      steps_.push_back({&map, &stage.blocks.at(path), own});
    }
    Cpu threads;
    if constexpr (!Queued<B>) threads = raw_ids.empty() ? threads : raw_ids.front().backend();
    threads.parallel_for(std::ssize(steps_), 1, [&](Index i, Index /*end*/, int /*worker*/) {
      steps_[i].has_started = true;
      steps_[i].admitted = steps_[i].map->admission.admit(steps_[i].ids, step);
    });
    for (const MapStep& own : steps_) {
      send_changes(*own.map);
      for (const MappedBlock<B>& block : *own.blocks)
        reset_rows(block, own.admitted, own.map->config.policy.seed, states);
    }
  }

  /// The last `admit` can no longer be taken back.
  void finish_step() {
    steps_.clear();
    overwritten_.clear();
  }

  /// Leaves the maps, the weights and the optimizer's state as they were before that.
  void undo_step() {
    for (auto old = overwritten_.rbegin(); old != overwritten_.rend(); ++old)
      set_rows_at(old->tensor, old->rows, old->values);
    for (const MapStep& own : steps_) {
      if (!own.has_started) continue;
      own.map->admission.undo();
      send_changes(*own.map);
    }
    finish_step();
  }

  /// What a checkpoint holds beside the id tables.
  std::vector<std::pair<std::string, AnyTensor<Cpu>>> state() const {
    std::vector<std::pair<std::string, AnyTensor<Cpu>>> tensors;
    for (const auto& [path, map] : maps_) {
      for (const auto& [suffix, tensor] : map.admission.state()) tensors.emplace_back(path + suffix, tensor);
    }
    return tensors;
  }

  /// For when that has been written.
  void follow_state() {
    for (auto& entry : maps_) entry.second.admission.follow_state();
  }

 private:
  struct Map {
    IdMapConfig config;
    AnyTensor<B> table;
    IdAdmission admission;

    const AnyTensor<Cpu>& host_table() const { return admission.admitted().table(); }
  };

  /// One map's part in `admit`.
  struct MapStep {
    Map* map;
    const std::vector<MappedBlock<B>>* blocks;
    std::span<const Index> ids;
    bool has_started = false;
    std::vector<IdAndRow> admitted{};
  };

  struct OldRows {
    AnyTensor<B> tensor;
    Tensor<Index> rows;
    AnyTensor<B> values;
  };

  /// For `map_leaves`: notes each map's config under the identity of its table.
  struct Finder {
    mutable std::map<std::string, IdMapConfig> configs;

    AnyTensor<B> operator()(const Path& /*path*/, const AnyTensor<B>& leaf) const { return leaf; }

    MapIds<B> replace(const std::same_as<MapIds<B>> auto& module) const {
      for (const IdMapConfig& map : module.configs()) configs.emplace(identity_of(module.id_table(map.name)), map);
      return module;
    }
  };

  /// Collective. Those of all ranks, which travel in one message: for each map in turn, a count and then the ids.
  static std::map<std::string, std::vector<Index>> ids_by_map(const MapStage<B>& stage,
                                                              const std::vector<AnyTensor<B>>& raw_ids,
                                                              const Communicator& communicator) {
    std::map<std::string, std::vector<Index>> ids;
    for (const auto& entry : stage.blocks) ids[entry.first];
    Scratch scratch;
    auto next = raw_ids.begin();
    for (const MapCall& call : stage.calls) {
      const AnyTensor<Cpu> values = transfer(*next++, Cpu{});
      const AnyTensor<Cpu> offsets = transfer(*next++, Cpu{});
      const AnyTensor<Cpu> strides = call.is_variable ? transfer(*next++, Cpu{}) : AnyTensor<Cpu>();
      const std::array<TensorRef, JaggedSlot::count> slots{ref_of(values), {}, ref_of(offsets), ref_of(strides), {}};
      const JaggedView batch(MapIdsOp::module, slots, call.op.keys().size(), scratch);
      batch.check();
      for (Index key = 0; key < batch.key_count(); ++key) {
        const auto own =
            call.op.map_of(key) == MapIdsOp::no_map ? ids.end() : ids.find(call.paths[call.op.map_of(key)]);
        if (own == ids.end()) continue;
        for (Index i = batch.first_value(key); i < batch.first_value(key + 1); ++i)
          own->second.push_back(batch.ids()[i]);
      }
    }
    if (communicator.size() == 1) return ids;

    std::vector<Index> message;
    for (auto& [path, own] : ids) {
      message.push_back(std::ssize(own));
      message.insert(message.end(), own.begin(), own.end());
      own.clear();
    }
    message = gather_from_all(communicator, std::move(message));
    for (auto count = message.begin(); count != message.end();) {
      for (auto& [path, all] : ids) {
        all.insert(all.end(), count + 1, count + 1 + *count);
        count += 1 + *count;
      }
    }
    return ids;
  }

  static void send_changes([[maybe_unused]] const Map& map) {
    if constexpr (Queued<B>) {
      const Tensor<Index> rows(map.admission.admitted().changed_table_rows());
      set_rows_at(map.table, rows, rows_at(map.host_table(), rows));
    }
  }

  /// Gives the block's part of each newly admitted id's row its initial values, and clears its optimizer state.
  void reset_rows(const MappedBlock<B>& block, std::vector<IdAndRow> admitted, std::uint64_t seed,
                  OptimizerState& states) {
    const Shard& shard = block.shard;
    std::erase_if(admitted, [&](IdAndRow entry) { return !is_row(entry.row - shard.first_row, block.weight.size(0)); });
    if (admitted.empty() || block.weight.numel() == 0) return;
    std::vector<Index> own_rows;
    own_rows.reserve(admitted.size());
    for (const IdAndRow& entry : admitted) own_rows.push_back(entry.row - shard.first_row);
    const Tensor<Index> rows(std::move(own_rows));

    const RandomStream stream = RandomStream(seed).fork(block.table.name);
    const std::pair<float, float> range = initial_range(block.table);
    const DataType format = block.table.data_type;
    const auto fill = [&](Index i, float* numbers) {
      const RandomStream own = stream.fork(admitted[i].id);
      for (Index j = 0; j < shard.columns; ++j)
        numbers[j] = own.uniform(shard.first_column + j, range.first, range.second);
    };
    const TensorType type = storage_type(format, rows.numel(), shard.columns);
    overwrite(block.weight, rows, make_rows(Cpu{}, type, format, shard.columns, fill));

    if (!states.contains(block.path)) return;
    for (const Tensor<float, B>& state : states.at(block.path)) {
      overwrite(state, rows, Tensor<float>::zeros(state.shape().with_size(0, rows.numel())));
    }
  }

  void overwrite(const AnyTensor<B>& tensor, const Tensor<Index>& rows, const AnyTensor<Cpu>& values) {
    overwritten_.push_back({tensor, rows, rows_at(tensor, rows)});
    set_rows_at(tensor, rows, values);
  }

  std::map<std::string, Map> maps_;  // Under the paths of their id tables.
  std::vector<MapStep> steps_;
  std::vector<OldRows> overwritten_;
};

}  // namespace jagrec::detail
