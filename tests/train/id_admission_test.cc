#include <algorithm>
#include <jagrec/train/id_admission.hpp>
#include <map>
#include <set>
#include <tuple>

#include "tests/support/raw_ids.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// The policy, as the manual states it, by searching. It never forgets an id that is waiting.
struct PlainMap {
  struct Entry {
    Index row;
    Index sightings;
    Index last_seen;
    Index admitted;
  };

  IdPolicy policy;
  Index capacity;
  std::map<Index, Entry> entries{};
  std::map<Index, Index> waiting{};

  void admit(const Ints& ids, Index step) {
    std::set<Index> unknown;
    for (const Index id : ids) {
      if (entries.contains(id)) {
        ++entries[id].sightings;
        entries[id].last_seen = step;
      } else {
        ++waiting[id];
        unknown.insert(id);
      }
    }
    std::erase_if(entries, [&](const auto& entry) {
      return policy.time_to_live > 0 && step - entry.second.last_seen >= policy.time_to_live;
    });
    Ints newcomers(unknown.begin(), unknown.end());
    std::ranges::stable_sort(newcomers, std::greater(), [&](Index id) { return waiting[id]; });
    for (const Index id : newcomers) {
      const Index row = waiting[id] >= policy.admit_after ? take_row(step) : -1;
      if (row >= 0) entries[id] = {row, waiting[id], step, step};
      if (row >= 0 || policy.admit_after == 1) waiting.erase(id);
    }
  }

  Index take_row(Index step) {
    std::set<Index> used;
    std::set<std::tuple<Index, Index, Index, Index>> victims;
    for (const auto& [id, entry] : entries) {
      used.insert(entry.row);
      if (entry.last_seen == step) continue;
      if (policy.eviction == Eviction::least_frequent) victims.emplace(entry.sightings, entry.last_seen, entry.row, id);
      if (policy.eviction == Eviction::least_recent) victims.emplace(entry.last_seen, 0, entry.row, id);
      if (policy.eviction == Eviction::oldest) victims.emplace(entry.admitted, 0, entry.row, id);
    }
    for (Index row = 0; row < capacity; ++row) {
      if (!used.contains(row)) return row;
    }
    if (victims.empty()) return -1;
    entries.erase(std::get<3>(*victims.begin()));
    return std::get<2>(*victims.begin());
  }

  std::vector<std::optional<Index>> ids() const {
    std::vector<std::optional<Index>> of_row(capacity + 1);
    for (const auto& [id, entry] : entries) of_row[entry.row] = id;
    return of_row;
  }
};

struct Admitting {
  MapIds<> map;
  detail::IdAdmission admission{map.configs()[0], map.id_table("a")};
  Index step = 0;

  Admitting(Index capacity, const IdPolicy& policy) : map{{"a", capacity + 1, {}, policy}} {}

  /// The ids that have rows afterwards, by row.
  Ints after(const Ints& ids) {
    admission.admit(ids, ++step);
    Ints held;
    for (const std::optional<Index>& id : map.ids("a")) {
      if (id) held.push_back(*id);
    }
    return held;
  }
};

}  // namespace

TEST_CASE("each eviction gives up the id that its name says") {
  const auto survivors = [](Eviction eviction) {
    Admitting map(3, {.eviction = eviction});
    for (const Ints& ids : {Ints{1, 1}, {2, 2, 2}, {3}, {1}}) map.after(ids);
    return map.after({4});
  };
  CHECK(survivors(Eviction::least_frequent) == Ints{1, 2, 4});
  CHECK(survivors(Eviction::least_recent) == Ints{1, 4, 3});
  CHECK(survivors(Eviction::oldest) == Ints{4, 2, 3});
  CHECK(survivors(Eviction::none) == Ints{1, 2, 3});
}

TEST_CASE("an id is admitted at its nth sighting, and expires when it has gone unseen") {
  Admitting map(5, {.admit_after = 3, .time_to_live = 2});
  CHECK(map.after({7, 8, 8, 9, 9, 9}) == Ints{9});
  CHECK(map.after({7, 8}) == Ints{9, 8});
  CHECK(map.after({}) == Ints{8});
  CHECK(map.after({7, 8, 9}) == Ints{7, 8});
}

TEST_CASE("a batch with more ids than rows keeps its most frequent, and evicts none of its own") {
  Admitting map(2, {});
  CHECK(map.after({5, 6, 7, 7}) == Ints{7, 5});
  CHECK(map.after({5, 7, 8, 8, 8}) == Ints{7, 5});
}

TEST_CASE("admission agrees with a plain reference, over random steps of which some are taken back") {
  std::mt19937_64 random(1);
  const auto below = [&](Index limit) { return static_cast<Index>(random() % limit); };
  for (int trial = 0; trial < 96; ++trial) {
    const IdPolicy policy{.admit_after = 1 + below(3),
                          .eviction = static_cast<Eviction>(trial % 4),
                          .time_to_live = below(2) * (1 + below(12))};
    const Index capacity = trial < 92 ? below(30) : 300;
    CAPTURE(trial);
    Admitting actual(capacity, policy);
    PlainMap expected{policy, capacity};
    for (Index step = 1; step <= 50;) {
      Ints ids(below(capacity / 2 + 8));
      for (Index& id : ids) id = raw_id(step + below(1 + below(3 * capacity + 3)));
      const Tensor<Index> before = actual.map.id_table("a").as<Index>().clone();
      const auto given = actual.admission.admit(ids, step);
      if (below(12) == 0) {
        actual.admission.undo();
        REQUIRE(actual.map.id_table("a") == before);
        continue;
      }
      expected.admit(ids, step);
      REQUIRE(actual.map.ids("a") == expected.ids());
      const auto is_new = [&](const auto& entry) { return entry.second.admitted == step; };
      REQUIRE(std::ssize(given) == std::ranges::count_if(expected.entries, is_new));
      ++step;
    }
  }
}

TEST_CASE("admission follows a table that was changed behind its back") {
  Admitting map(3, {.eviction = Eviction::least_recent});
  map.after({1, 2, 3});
  map.map.assign("a", Ints{9, 2});
  CHECK(map.after({4}) == Ints{9, 2, 4});
  CHECK(map.after({2, 5}) == Ints{5, 2, 4});
}

TEST_CASE("ids that are chosen to collide are all admitted, and that can be taken back") {
  Admitting map(200, {});
  map.after({-1, -2});
  const Tensor<Index> before = map.map.id_table("a").as<Index>().clone();
  const Ints ids = colliding_ids(201, 150);
  CHECK(map.after(ids).size() == 152);
  map.admission.undo();
  CHECK(map.map.id_table("a") == before);
}
