#pragma once

// The bodies of what live_model.hpp declares.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "jagrec/deploy/graph_tables.hpp"
#include "jagrec/deploy/live_model.hpp"
#include "jagrec/deploy/pending_rows.hpp"
#include "jagrec/io/model_file.hpp"
#include "jagrec/runtime/compile.hpp"

namespace jagrec {
namespace detail {

/// Applies deltas under running requests, in three moves:
///
///  1. It publishes the new version, whose changed rows are in overlays beside the tables.
///  2. Once every older version is out of use, it writes those rows into the tables.
///  3. It publishes that version again, without the overlays.
///
/// So no table is copied, and between deltas a lookup costs what it does in any program.
template <Eager B>
class Follower {
 public:
  [[gnu::cold]] Follower(std::filesystem::path folder, LoadOptions<B> loading, const CompileOptions& compiling)
      : folder_(std::move(folder)), loading_(std::move(loading)), compiling_(compiling) {
    on_folder([&] { start(VersionFolder(folder_)); });
  }

  const LiveProgram<B>& program() const { return *live_; }

  ModelSnapshot<B> current() const {
    const std::scoped_lock lock(snapshot_mutex_);
    return snapshot_;
  }

  [[gnu::cold]] bool update() {
    const std::scoped_lock lock(mutex_);
    const std::string before = stamp_.id;
    settle(no_wait);
    on_folder([&] {
      const VersionFolder folder(folder_);
      if (folder.newest() <= stamp_.number && has_diverged(folder)) reload(folder, Goal::newest);
      while (stamp_.number < folder.newest()) take_next(folder);
    });
    return stamp_.id != before;
  }

  [[gnu::cold]] void apply(const std::filesystem::path& path) {
    const std::scoped_lock lock(mutex_);
    settle(no_wait);
    on_behalf_of("LiveModel", [&] { apply_delta(path); });
  }

 private:
  /// Under their weights' values.
  using Pending = std::map<ValueId, PendingRows>;

  /// What one publication needs. This object lets go of it last, so that no request pays for freeing it.
  struct Publication {
    Program<B> program;
    Pending pending;
    RowOverlays overlays{};
    std::atomic<bool> is_in_use{true};
  };

  /// How far the deltas after a base must lead.
  enum class Goal : std::uint8_t { last_good, newest };

  /// Of a base, which is not read again for a while unless the folder changes.
  struct Refusal {
    std::string files;  // The paths, sizes and times of that and of the newest delta.
    Error error;
    std::chrono::steady_clock::time_point until;
  };

  /// How long an update waits for older requests to end. If they have not, the next one goes on from there.
  static constexpr std::chrono::milliseconds patience{100};
  static constexpr std::chrono::milliseconds no_wait{0};

  void on_folder(FunctionRef<void()> action) const {
    try {
      action();
    } catch (const Error& error) {
      fail(kind_in_file(error), "LiveModel", folder_.string(), ": ", error.what());
    }
  }

  /// A newer base that is bad may be half copied, and the older chain whole.
  void start(const VersionFolder& folder) {
    try {
      return load_base(folder, folder.newest_base(), Goal::last_good);
    } catch (const Error&) {
      if (folder.bases().size() < 2) throw;
    }
    load_base(folder, *std::next(folder.bases().rbegin()), Goal::last_good);
  }

  /// Whether the folder has been rolled back or replaced, and has other versions than those that led to this one.
  bool has_diverged(const VersionFolder& folder) const {
    const Index number = std::min(stamp_.number, folder.newest());
    if (number == VersionFolder::none) return true;
    const std::string id = folder.id_of(number);
    return !id.empty() && !(ids_.contains(number) && ids_.at(number) == id);
  }

  void take_next(const VersionFolder& folder) {
    const bool has_newer_base = folder.newest_base() > stamp_.number;
    try {
      folder.expect_delta(stamp_.number + 1);
      return apply_delta(folder.delta(stamp_.number + 1));
    } catch (const Error&) {
      if (!has_newer_base && !has_diverged(folder)) throw;
    }
    reload(folder, has_newer_base ? Goal::last_good : Goal::newest);
  }

  /// A server that polls would otherwise do nothing but read a bad base again and again.
  void reload(const VersionFolder& folder, Goal goal) {
    std::string files;
    for (const std::filesystem::path& path : {folder.base(folder.newest_base()), folder.delta(folder.newest())}) {
      std::error_code ignored;
      files += text(path, std::filesystem::file_size(path, ignored), ' ',
                    std::filesystem::last_write_time(path, ignored).time_since_epoch().count());
    }
    const auto began = std::chrono::steady_clock::now();
    if (refusal_ && refusal_->files == files && began < refusal_->until) throw Error(refusal_->error);
    try {
      load_base(folder, folder.newest_base(), goal);
    } catch (const Error& error) {
      refusal_ = Refusal{files, error, began + 20 * (std::chrono::steady_clock::now() - began)};
      throw;
    }
    settle(patience);
  }

  void load_base(const VersionFolder& folder, Index number, Goal goal) {
    StoredVersion version = read_base(folder, number, loading_.copy_weights && !Queued<B>, loading_.verify_weights);
    try {
      version.catch_up(folder);
    } catch (const Error&) {
      if (goal == Goal::newest) throw;  // Otherwise `update` meets that delta again, and tells of it.
    }
    in_file(folder.base(number), [&] {
      const Exported<B> model = model_of(version, loading_);
      std::map<ValueId, Index> reaches = find_reaches(model.graph());
      const Program<B> program = compile(model, compiling_);
      if (first_graph_) check_interface(*first_graph_, program.graph());
      if (!first_graph_) first_graph_ = program.graph();
      ids_ = std::move(version.earlier_ids);
      publish(program, {}, version.stamp);
      model_ = model;
      reaches_ = std::move(reaches);
    });
  }

  /// The weights that can have an overlay, each with its `rows_touched_after`. Lookups and maps are not pure, so
  /// `compile` folds none of these into a constant.
  static std::map<ValueId, Index> find_reaches(const Graph& graph) {
    std::map<ValueId, Index> reaches;
    for (const auto& [weight, table] : tables_of(graph)) {
      if (table.other_reader.empty()) reaches[weight] = rows_touched_after(table.configs.front());
    }
    for (const ValueId weight : id_tables_of(graph)) reaches[weight] = 0;
    return reaches;
  }

  void apply_delta(const std::filesystem::path& path) {
    const Publication& present = *publications_.back();
    if (publications_.size() == 1 && present.pending.empty()) buffer_.release();
    const Delta delta = read_delta(path, stamp_, model_->parameters(), buffer_, &present.overlays);
    std::vector<AnyTensor<B>> weights = model_->parameters().values();
    Pending pending = present.pending;
    bool has_new_weights = false;
    for (const WeightChange& change : delta.changes) {
      if (add_pending(change, pending)) continue;
      weights[change.weight] = changed_copy(weights[change.weight], change);
      pending.erase(change.weight);
      has_new_weights = true;
    }

    const Exported<B> model(Recording{data_of(model_->graph()), ops_of(model_->ops())}, std::move(weights));
    const Program<B> program = has_new_weights ? compile(model, compiling_) : present.program;
    if (const ServingPlans* const plans = ProgramAccess::serving_plans(program); plans != nullptr && has_new_weights) {
      plans->warm_up_like(*ProgramAccess::serving_plans(present.program));
    }
    const bool is_held_up = publications_.size() > 1;  // By a version that has been waited for already.
    publish(program, std::move(pending), delta.stamp);
    model_ = model;
    settle(is_held_up ? no_wait : patience);
  }

  /// Returns false if the weight cannot have an overlay.
  bool add_pending([[maybe_unused]] const WeightChange& change, [[maybe_unused]] Pending& pending) const {
    if constexpr (!Queued<B>) {
      if (!change.rows || !reaches_.contains(change.weight)) return false;
      const auto earlier = pending.find(change.weight);
      pending.insert_or_assign(change.weight, PendingRows(model_->parameters().values()[change.weight],
                                                          reaches_.at(change.weight), {*change.rows, change.values},
                                                          earlier != pending.end() ? &earlier->second : nullptr));
    }
    return !Queued<B>;
  }

  static AnyTensor<B> changed_copy(const AnyTensor<B>& weight, const WeightChange& change) {
    AnyTensor<B> copy = change.rows ? weight.clone() : transfer(change.values, weight.backend());
    if (change.rows) set_rows_at(copy, *change.rows, change.values);
    state_of(copy).describe_as(state_of(weight));
    return copy;
  }

  void publish(const Program<B>& program, Pending pending, const VersionStamp& stamp) {
    const auto publication = std::make_shared<Publication>(program, std::move(pending));
    for (const auto& [weight, rows] : publication->pending) {
      publication->overlays.of_table.emplace(state_of(rows.table()).address, &rows.overlay());
    }
    const auto end_use = [publication](const void* /*itself*/) { publication->is_in_use = false; };
    const Program<B> served =
        ProgramAccess::as_version(program, publication->pending.empty() ? nullptr : &publication->overlays,
                                  std::shared_ptr<const void>(publication.get(), end_use));
    publications_.reserve(publications_.size() + 1);
    if (live_) {
      live_->publish(served, {.check_interface = false});
    } else {
      live_.emplace(served);
    }
    publications_.push_back(publication);
    stamp_ = stamp;
    ids_[stamp.number] = stamp.id;

    const std::chrono::system_clock::time_point written_at{std::chrono::microseconds(stamp.written_at)};
    ModelSnapshot<B> snapshot{live_->current(), {stamp.number, written_at}};
    const std::scoped_lock lock(snapshot_mutex_);
    std::swap(snapshot_, snapshot);
  }

  /// Moves 2 and 3, if the older versions go out of use in time.
  void settle(std::chrono::milliseconds wait) {
    if (!drop_older(wait) || publications_.back()->pending.empty()) return;
    for (const auto& [weight, rows] : publications_.back()->pending) rows.write_into_table();
    publish(publications_.back()->program, {}, stamp_);
    drop_older(wait);
  }

  /// Returns whether only the newest publication is left.
  bool drop_older(std::chrono::milliseconds wait) {
    const auto deadline = std::chrono::steady_clock::now() + wait;
    while (true) {
      std::erase_if(publications_, [](const auto& publication) { return !publication->is_in_use; });
      if (publications_.size() == 1) return true;
      if (std::chrono::steady_clock::now() >= deadline) return false;
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  std::filesystem::path folder_;
  LoadOptions<B> loading_;
  CompileOptions compiling_;
  std::optional<LiveProgram<B>> live_;

  std::mutex mutex_;  // Of updates. It guards these.
  std::optional<Graph> first_graph_;
  std::optional<Exported<B>> model_;  // Its tables lack the rows that are pending.
  std::map<ValueId, Index> reaches_;
  VersionStamp stamp_;
  RowBuffer buffer_;
  std::map<Index, std::string> ids_;  // Of the versions from the base on.
  std::optional<Refusal> refusal_;
  std::vector<std::shared_ptr<Publication>> publications_;  // The last is serving.

  mutable std::mutex snapshot_mutex_;  // Held only to copy it.
  ModelSnapshot<B> snapshot_;
};

}  // namespace detail

template <Eager B>
LiveModel<B>::LiveModel(const std::filesystem::path& folder, const LoadOptions<B>& loading,
                        const CompileOptions& compiling)
    : follower_(std::make_shared<detail::Follower<B>>(folder, loading, compiling)), program_(&follower_->program()) {}

template <Eager B>
ModelSnapshot<B> LiveModel<B>::current() const {
  return follower_->current();
}

template <Eager B>
bool LiveModel<B>::update() {
  return follower_->update();
}

template <Eager B>
void LiveModel<B>::apply(const std::filesystem::path& delta) {
  follower_->apply(delta);
}

}  // namespace jagrec
