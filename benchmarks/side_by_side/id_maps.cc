#include <cstdint>
#include <jagrec/jagrec.hpp>
#include <jagrec/train/id_admission.hpp>
#include <memory>
#include <span>
#include <utility>

#include "benchmarks/raw_ids.hpp"
#include "benchmarks/side_by_side/contenders.hpp"
#include "benchmarks/side_by_side/served.hpp"

namespace benchmarks {

Ids arriving_ids(const Ids& rows, Index step) {
  const Ids batch = with_raw_ids(rows);
  const auto random = jagrec::detail::RandomStream(step).fork("arrivals");
  std::int64_t* const ids = batch.values().mutable_data();
  for (Index i = 0; i < batch.values().numel(); ++i) {
    if (random.bits(i) % 20 == 0) ids[i] = static_cast<std::int64_t>(random.bits(i));
  }
  return batch;
}

Contender map_serve(const std::string& workload, const Batches& batches, const Cpu& cpu) {
  const auto served = serve<Ids>(full_map(workload_named(workload)), batches.front());
  const auto run = [served, keys = batches.front().keys(), inputs = raw(batches, cpu)](Index turn) {
    const auto& [values, lengths] = at_turn(inputs, turn);
    served->run(Ids::from_lengths(keys, values, lengths));
  };
  return {run, [served] { return Outputs{served->result.values()}; }};
}

Contender map_train(const std::string& workload, const Batches& batches, const Cpu& cpu) {
  struct State {
    jagrec::MapIds<> map;
    std::vector<jagrec::detail::IdAdmission> admissions{};
    RawBatch<> next{};
    Ids rows{};
  };
  const auto state = std::make_shared<State>(State{full_map(workload_named(workload))});
  for (const jagrec::IdMapConfig& config : state->map.configs()) {
    state->admissions.emplace_back(config, state->map.id_table(config.name));
  }
  const auto draw = [=](Index step) { state->next = raw({arriving_ids(at_turn(batches, step), step)}, cpu).front(); };
  const auto run = [state, keys = batches.front().keys()](Index step) {
    const Ids ids = Ids::from_lengths(keys, state->next.values, state->next.lengths);
    const std::vector<Index> starts = ids.offset_per_key();
    ids.values().backend().parallel_for(std::ssize(state->admissions), 1,
                                        [&](Index table, Index /*end*/, int /*worker*/) {
                                          const std::span<const Index> own(ids.values().data() + starts[table],
                                                                           ids.values().data() + starts[table + 1]);
                                          state->admissions[table].admit(own, step);
                                        });
    state->rows = state->map(ids);
  };
  return {.run = run, .written = [state] { return Outputs{state->rows.values()}; }, .prepare = draw};
}

}  // namespace benchmarks
