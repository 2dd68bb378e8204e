#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/train/id_pool.hpp"

namespace jagrec::detail {

/// Decides, by a map's IdPolicy, which ids have its rows. The order of a step's ids makes no difference, so neither
/// does how they were dealt to ranks.
class IdAdmission {
 public:
  /// It writes to `table`.
  IdAdmission(const IdMapConfig& map, const AnyTensor<Cpu>& table)
      : policy_(map.policy), admitted_(table, capacity_of(map), map.policy.eviction) {
    if (policy_.admit_after == 1) return;
    const Index room = std::max(map.num_embeddings, least_waiting);
    waiting_.emplace(make_id_table(room, {}), room, Eviction::least_recent);
  }

  /// Takes in the ids of a step, which counts from 1. Returns those that it gave rows.
  std::vector<IdAndRow> admit(std::span<const Index> ids, Index step) {
    if (waiting_) waiting_->start_step(step);
    admitted_.start_step(step);
    std::vector<Index> unknown = admitted_.see(ids);
    if (policy_.time_to_live > 0) admitted_.expire(policy_.time_to_live);

    std::vector<Newcomer> newcomers = count_newcomers(std::move(unknown));
    std::ranges::stable_sort(newcomers, std::greater(), &Newcomer::sightings);
    std::vector<IdAndRow> given;
    constexpr std::size_t lookahead = 8;
    bool admits = true;
    for (std::size_t i = 0; i < newcomers.size(); ++i) {
      if (i + lookahead < newcomers.size()) admitted_.prefetch(newcomers[i + lookahead].id);
      const auto [id, sightings, waiting_row] = newcomers[i];
      const Index row = admits && sightings >= policy_.admit_after ? admitted_.add(id, sightings) : no_row;
      admits = row != no_row;  // Those that follow have no more sightings, and would find no more room.
      if (admits) given.push_back({id, row});
      if (!waiting_) continue;
      if (admits && waiting_row != no_row) waiting_->free(waiting_row);
      if (!admits && waiting_row == no_row) waiting_->add(id, sightings);
    }
    return given;
  }

  /// Takes back the last `admit`, even one that threw.
  void undo() {
    admitted_.undo();
    if (waiting_) waiting_->undo();
  }

  const IdPool& admitted() const { return admitted_; }

  /// What a checkpoint holds of it beside the table, under names that follow the table's path.
  std::vector<std::pair<std::string, AnyTensor<Cpu>>> state() const {
    std::vector<std::pair<std::string, AnyTensor<Cpu>>> tensors{{".records", admitted_.record_tensor()}};
    if (waiting_) {
      tensors.emplace_back(".waiting_table", waiting_->table());
      tensors.emplace_back(".waiting_records", waiting_->record_tensor());
    }
    return tensors;
  }

  /// For when that has been written.
  void follow_state() {
    admitted_.forget_order();
    if (waiting_) waiting_->forget_order();
  }

 private:
  /// Sightings are counted for as many ids without a row as the map has rows, or this many. The least recent are
  /// forgotten.
  static constexpr Index least_waiting = 4096;

  struct Newcomer {
    Index id;
    Index sightings;  // In this step and before.
    Index waiting_row = no_row;
  };

  /// Each of the ids once, in order.
  std::vector<Newcomer> count_newcomers(std::vector<Index> ids) {
    std::vector<Newcomer> newcomers;
    if (waiting_) {
      ids = waiting_->see(ids);
      for (const Index row : waiting_->seen_rows()) {
        newcomers.push_back({waiting_->record(row).id, waiting_->record(row).sightings, row});
      }
    }
    std::ranges::sort(ids);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (i == 0 || ids[i] != ids[i - 1]) newcomers.push_back({ids[i], 0});
      ++newcomers.back().sightings;
    }
    if (waiting_) std::ranges::sort(newcomers, {}, &Newcomer::id);
    return newcomers;
  }

  IdPolicy policy_;
  IdPool admitted_;
  std::optional<IdPool> waiting_;
};

}  // namespace jagrec::detail
