// Pooled fp32 lookups beside their limit: a loop that only touches the same rows. See docs/performance.md.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <jagrec/graph/trace.hpp>
#include <jagrec/passes/compile.hpp>
#include <jagrec/sparse.hpp>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "benchmarks/workloads.hpp"

namespace benchmarks {
namespace {

using Pooled = jagrec::KeyedTensor<float>;
constexpr Index floats_per_line = 16;

/// Calls `visit(column, row, width, sample)` for each id of a batch.
template <class Visit>
void for_each_row(const jagrec::EmbeddingBagCollection<>& tables, const Ids& ids, const Visit& visit) {
  const Index* offset = ids.offsets().data();
  const std::int64_t* const values = ids.values().data();
  Index column = 0;
  for (const jagrec::EmbeddingBagConfig& table : tables.embedding_bag_configs()) {
    const float* const rows = tables.weight(table.name).as<float>().data();
    for (Index sample = 0; sample < ids.stride(); ++sample, ++offset) {
      for (Index i = offset[0]; i < offset[1]; ++i)
        visit(column, rows + values[i] * table.embedding_dim, table.embedding_dim, sample);
    }
    column += table.embedding_dim;
  }
}

bool agrees_with_a_plain_loop(const jagrec::EmbeddingBagCollection<>& tables, const Ids& ids, const Pooled& pooled) {
  std::vector<float> expected(pooled.values().numel());
  for_each_row(tables, ids, [&](Index column, const float* row, Index width, Index sample) {
    for (Index i = 0; i < width; ++i) expected[sample * pooled.values().size(1) + column + i] += row[i];
  });
  return pooled.values().to_vector() == expected;
}

struct Prefetch {
  Index rows_ahead;
  bool into_l1;
};

/// The limit. It is given the rows' addresses, reads one word of each of their cache lines, and writes nothing.
class RowToucher {
 public:
  static constexpr Index most_lookahead = 128;

  RowToucher(const jagrec::EmbeddingBagCollection<>& tables, const Ids& ids) {
    // Rows of one width go together, so that the loop over their lines is unrolled and prefetch crosses tables.
    for_each_row(tables, ids, [&](Index, const float* row, Index width, Index) {
      rows_.at(width / floats_per_line - 1).push_back(row);
    });
    for (std::vector<const float*>& rows : rows_)
      rows.resize(rows.size() + most_lookahead, rows.empty() ? nullptr : rows.back());
  }

  void operator()(const jagrec::Cpu& cpu, Prefetch prefetch) const {
    [&]<int... I>(std::integer_sequence<int, I...>) {
      (touch<I + 1>(cpu, prefetch), ...);
    }(std::make_integer_sequence<int, most_lines>{});
  }

 private:
  static constexpr int most_lines = 8;

  template <int Lines>
  void touch(const jagrec::Cpu& cpu, Prefetch prefetch) const {
    const float* const* const rows = rows_[Lines - 1].data();
    const Index count = std::ssize(rows_[Lines - 1]) - most_lookahead;
    cpu.parallel_for(count, std::max<Index>(count / 32, 128), [=](Index begin, Index end, int) {
      for (Index i = begin; i < end; ++i) {
        const float* const ahead = rows[i + prefetch.rows_ahead];
        const volatile float* const row = rows[i];
        if (prefetch.into_l1) {
#pragma GCC unroll 8
          for (int line = 0; line < Lines; ++line) __builtin_prefetch(ahead + line * floats_per_line, 0, 3);
        } else if (prefetch.rows_ahead > 0) {
#pragma GCC unroll 8
          for (int line = 0; line < Lines; ++line) __builtin_prefetch(ahead + line * floats_per_line, 0, 2);
        }
#pragma GCC unroll 8
        for (int line = 0; line < Lines; ++line) [[maybe_unused]]
          const float word = row[line * floats_per_line];
      }
    });
  }

  std::array<std::vector<const float*>, most_lines> rows_;
};

template <class Work>
double seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> samples) {
  const auto middle = samples.begin() + std::ssize(samples) / 2;
  std::nth_element(samples.begin(), middle, samples.end());
  return *middle;
}

/// What the next layer would do first.
void read(const jagrec::Tensor<float>& output) {
  const volatile float* const elements = output.data();
  for (Index i = 0, count = output.numel(); i < count; i += floats_per_line) benchmark::DoNotOptimize(+elements[i]);
}

/// Only one workload's tables are kept at a time, since each takes gigabytes.
const jagrec::EmbeddingBagCollection<>& tables_of(const Workload& workload) {
  static std::string name;
  static std::unique_ptr<jagrec::EmbeddingBagCollection<>> tables;
  if (name != workload.name) {
    tables.reset();
    tables = std::make_unique<jagrec::EmbeddingBagCollection<>>(make_tables(workload));
    name = workload.name;
  }
  return *tables;
}

/// Batches of at least 8 million ids in all, taken in turn, so that no run finds the last one's cold rows in cache.
class Rotation {
 public:
  Rotation(const Workload& workload, bool zipf, const jagrec::Cpu& cpu) {
    const jagrec::EmbeddingBagCollection<>& tables = tables_of(workload);
    std::mt19937_64 random(1);
    for (Index ids = 0; ids < 8'000'000; ids += batches_.back().values().numel()) {
      batches_.push_back(jagrec::to(make_batch(workload, tables.output_keys(), zipf, random), cpu));
      limits_.emplace_back(tables, batches_.back());
    }
  }

  const Ids& next_batch() { return batches_[turn_++ % batches_.size()]; }
  const RowToucher& next_limit() { return limits_[turn_++ % limits_.size()]; }

 private:
  std::vector<Ids> batches_;
  std::vector<RowToucher> limits_;
  std::size_t turn_ = 0;
};

/// The limit gets whichever prefetching suits it best.
Prefetch best_prefetch(Rotation& rotation, const jagrec::Cpu& cpu) {
  std::vector<Prefetch> candidates{{0, false}};
  for (Index rows = 8; rows <= RowToucher::most_lookahead; rows *= 2)
    candidates.insert(candidates.end(), {{rows, false}, {rows, true}});
  std::vector<std::vector<double>> times(candidates.size());
  for (int round = 0; round < 9; ++round) {
    for (std::size_t i = 0; i < candidates.size(); ++i)
      times[i].push_back(seconds([&] { rotation.next_limit()(cpu, candidates[i]); }));
  }
  const auto faster = [](const auto& a, const auto& b) { return median(a) < median(b); };
  return candidates[std::min_element(times.begin(), times.end(), faster) - times.begin()];
}

void lookup(benchmark::State& state, const Workload& workload, bool zipf, int threads) {
  const jagrec::Cpu cpu({.threads = threads});
  const jagrec::EmbeddingBagCollection<>& tables = tables_of(workload);
  Rotation rotation(workload, zipf, cpu);
  const jagrec::Program<> program = jagrec::compile(jagrec::trace(tables, rotation.next_batch()));
  jagrec::Workspace<> workspace;
  if (const Ids& ids = rotation.next_batch();
      !agrees_with_a_plain_loop(tables, ids, program.run<Pooled>(workspace, ids))) {
    return state.SkipWithError("the lookup disagrees with a plain loop");
  }
  const Prefetch prefetch = best_prefetch(rotation, cpu);

  // The contenders take turns, so that a change in the machine's speed reaches all of them.
  std::vector<double> limit;
  std::vector<double> compiled;
  std::vector<double> compiled_and_read;
  std::vector<double> eager;
  for ([[maybe_unused]] auto iteration : state) {
    limit.push_back(seconds([&] { rotation.next_limit()(cpu, prefetch); }));
    Pooled pooled;
    compiled.push_back(seconds([&] { pooled = program.run<Pooled>(workspace, rotation.next_batch()); }));
    compiled_and_read.push_back(compiled.back() + seconds([&] { read(pooled.values()); }));
    eager.push_back(seconds([&] { benchmark::DoNotOptimize(tables(rotation.next_batch())); }));
    state.SetIterationTime(compiled.back());
  }
  state.counters["limit_us"] = median(limit) * 1e6;
  state.counters["median_us"] = median(compiled) * 1e6;
  state.counters["of_limit"] = median(limit) / median(compiled);
  state.counters["of_limit_eager"] = median(limit) / median(eager);
  state.counters["of_limit_read"] = median(limit) / median(compiled_and_read);
}

void register_lookups() {
  for (const Workload& workload : lookup_workloads()) {
    for (const bool zipf : {true, false}) {
      for (const int threads : {1, 2}) {
        const std::string name = workload.name + (zipf ? "/zipf" : "/uniform") + "/threads:" + std::to_string(threads);
        const Index iterations = std::clamp<Index>(8000 / workload.batch_size, 100, 4000);
        benchmark::RegisterBenchmark(name, lookup, workload, zipf, threads)
            ->UseManualTime()
            ->Iterations(iterations)
            ->Unit(benchmark::kMicrosecond);
      }
    }
  }
}

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmarks::register_lookups();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
