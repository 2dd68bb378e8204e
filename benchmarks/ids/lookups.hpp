#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <jagrec/jagrec.hpp>
#include <stdexcept>
#include <vector>

#include "benchmarks/raw_ids.hpp"
#include "benchmarks/side_by_side/contender.hpp"
#include "benchmarks/side_by_side/served.hpp"
#include "benchmarks/timing.hpp"

namespace benchmarks {

template <class B>
struct MappedTables {
  jagrec::MapIds<B> map;
  jagrec::EmbeddingBagCollection<B> tables;
  JAGREC_FIELDS(map, tables)

  auto operator()(const jagrec::KeyedJaggedTensor<std::int64_t, B>& ids) const { return tables(map(ids)); }
};

inline Contender served_lookup(const auto& model, const std::vector<Ids>& batches, const jagrec::Cpu& cpu) {
  const auto served = serve<jagrec::KeyedTensor<float>>(model, batches.front());
  return {.run = [served, inputs = to(batches, cpu)](Index turn) { served->run(at_turn(inputs, turn)); },
          .written = [served] { return leaves_of(served->result); },
          .reader = cpu};
}

/// Prints the median times, and the median of the rounds' ratios.
inline void compare_lookups(const Contender& plain, const Contender& mapped, Index runs_in_burst) {
  plain.time(0);
  mapped.time(0);
  if (plain.written() != mapped.written()) throw std::runtime_error("raw ids and their rows give different outputs");

  Index turn = 1;  // Shared, so that neither finds in cache the rows that the other has just read.
  const auto burst = [&](const Contender& contender) {
    std::vector<double> times(runs_in_burst);
    for (double& time : times) time = contender.time(turn++);
    return median(times);
  };
  std::vector<double> plain_times;
  std::vector<double> mapped_times;
  std::vector<double> ratios;
  for (int round = 0; round < 11; ++round) {
    plain_times.push_back(burst(plain));
    mapped_times.push_back(burst(mapped));
    ratios.push_back(mapped_times.back() / plain_times.back());
  }
  std::printf("plain %7.0f us   raw ids %7.0f us   %.2f times\n", 1e6 * median(plain_times), 1e6 * median(mapped_times),
              median(ratios));
}

inline void measure_raw_lookups(const Workload& workload) {
  const jagrec::MapIds<> map = full_map(workload);
  for (const bool is_quantized : {false, true}) {
    const auto format = is_quantized ? jagrec::DataType::int8 : jagrec::DataType::fp32;
    const Tables tables(raw_table_configs(workload, format));
    for (const bool zipf : {true, false}) {
      const std::vector<Ids> rows = draw_batches(workload, zipf, 8'000'000);
      std::vector<Ids> ids(rows.size());
      std::ranges::transform(rows, ids.begin(), with_raw_ids);
      for (const int threads : {1, 2}) {
        const jagrec::Cpu cpu({.threads = threads});
        std::printf("%-8s %s %-8s threads %d   ", workload.name.c_str(), is_quantized ? "int8" : "fp32",
                    zipf ? "zipf" : "uniform", threads);
        compare_lookups(served_lookup(tables, rows, cpu),
                        served_lookup(MappedTables<jagrec::Cpu>{map, tables}, ids, cpu), std::ssize(rows) / 6);
      }
    }
  }
}

}  // namespace benchmarks
