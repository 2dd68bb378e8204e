#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <future>
#include <jagrec/jagrec.hpp>
#include <optional>
#include <stdexcept>
#include <thread>
#include <vector>

#include "benchmarks/ids/changing_model.hpp"
#include "benchmarks/raw_ids.hpp"
#include "benchmarks/resident_memory.hpp"
#include "benchmarks/timing.hpp"

namespace benchmarks {

struct Requests {
  jagrec::Tensor<float> dense;
  std::vector<Ids> ids;

  jagrec::Tensor<float> score(const auto& program, jagrec::Workspace<>& workspace, std::size_t turn) const {
    return program.template run<jagrec::Tensor<float>>(workspace, dense, ids[turn % ids.size()]);
  }
};

inline Requests draw_requests(Workload workload, Index batch_size, bool has_raw_ids) {
  workload.batch_size = batch_size;
  std::vector<Ids> ids = draw_batches(workload, /*zipf=*/true, 2'000'000);
  if (has_raw_ids) std::ranges::transform(ids, ids.begin(), with_raw_ids);
  return {jagrec::Tensor<float>::zeros({batch_size, ChangingModel::dense_features}) + 1, ids};
}

/// A base and its deltas. They are written beforehand, since a trainer would not share a server's cores.
struct Versions {
  std::filesystem::path base;
  std::vector<std::filesystem::path> deltas;
  /// What the model that was written last gives for the first request.
  jagrec::Tensor<float> scores;
};

inline double file_megabytes(const std::filesystem::path& file) {
  return static_cast<double>(std::filesystem::file_size(file)) / 1e6;
}

/// Prints the writer's times.
inline Versions write_versions(ChangingModel model, const Requests& requests, const std::filesystem::path& folder) {
  jagrec::DeltaWriter writer(folder);
  const jagrec::Exported<> traced = model.trace(requests.dense, requests.ids.front());
  const double base_time = seconds([&] { writer.write(traced); });
  const jagrec::detail::VersionFolder files(folder);
  Versions versions{files.base(0), {}, {}};
  std::vector<double> times(10);
  for (double& time : times) {
    model.change();
    time = seconds([&] { versions.deltas.push_back(files.delta(writer.write(traced))); });
  }
  std::printf("  writing: %.2f s for a base of %.0f MB, %.2f s for a delta of %.1f MB\n", base_time,
              file_megabytes(versions.base), median(times), file_megabytes(versions.deltas.back()));

  const auto program = jagrec::compile(traced, {.for_serving = true});
  jagrec::Workspace<> workspace;
  versions.scores = requests.score(program, workspace, 0).clone();
  return versions;
}

/// Makes a finished file appear in the folder that a server follows.
inline void deliver(const std::filesystem::path& file, const std::filesystem::path& folder) {
  std::filesystem::create_hard_link(file, folder / file.filename());
}

/// Leaves only the base in `folder`, and returns that folder.
inline std::filesystem::path start_over(const Versions& versions, const std::filesystem::path& folder) {
  std::filesystem::remove_all(folder);
  std::filesystem::create_directory(folder);
  deliver(versions.base, folder);
  return folder;
}

/// The seconds to load and compile, without those to free the model.
inline double full_load_seconds(const std::filesystem::path& file) {
  std::optional<jagrec::Program<>> program;
  return seconds([&] { program = jagrec::compile(jagrec::load(file, {.copy_weights = true}), {.for_serving = true}); });
}

/// Prints the time and memory of an update on an idle server, and checks its scores after the last.
inline void measure_applying(const Versions& versions, const Requests& requests, const std::filesystem::path& folder) {
  std::vector<double> loads(5);
  for (double& load : loads) load = full_load_seconds(versions.base);
  const double fastest_load = std::ranges::min(loads);  // A slow one would flatter the update.

  jagrec::LiveModel<> live(start_over(versions, folder));
  const double at_base = held_megabytes();
  std::vector<double> times;
  std::vector<double> peaks;
  for (const std::filesystem::path& delta : versions.deltas) {
    deliver(delta, folder);
    reset_peak();
    const double before = peak_megabytes();
    times.push_back(seconds([&] { live.update(); }));
    peaks.push_back(peak_megabytes() - before);
  }
  std::printf("  a full load: %.0f ms; an update: %.1f ms, or %.1f%% of that; the slowest update: %.1f ms\n",
              1e3 * fastest_load, 1e3 * median(times), 100 * median(times) / fastest_load,
              1e3 * std::ranges::max(times));
  std::printf("  extra memory: at most %.0f MB in an update; %.0f MB more than the base is held after %zu\n",
              std::ranges::max(peaks), held_megabytes() - at_base, times.size());

  jagrec::Workspace<> workspace;
  if (requests.score(live.program(), workspace, 0) != versions.scores) {
    throw std::runtime_error("the base and its deltas give other scores than the model that was written");
  }
}

struct Latencies {
  std::vector<double> usual;
  /// Of the requests that overlap an update, and of the first that starts after it, which meets the new version cold.
  std::vector<double> meanwhile;
  std::vector<double> updates;
};

/// Adds to `latencies`: this thread serves one request after another, while a second applies each delta after a pause.
inline void serve_through_deltas(const Versions& versions, const Requests& requests,
                                 const std::filesystem::path& folder, Latencies& latencies) {
  using namespace std::chrono_literals;
  jagrec::LiveModel<> live(start_over(versions, folder));
  jagrec::Workspace<> workspace;
  std::size_t turn = 0;
  while (turn < 20) requests.score(live.program(), workspace, turn++);

  std::atomic<int> phase = 0;  // It counts the starts and ends of updates, and so is odd during one.
  std::future<void> updating = std::async(std::launch::async, [&] {
    for (const std::filesystem::path& delta : versions.deltas) {
      deliver(delta, folder);
      std::this_thread::sleep_for(50ms);
      ++phase;
      latencies.updates.push_back(seconds([&] { live.update(); }));
      ++phase;
    }
    std::this_thread::sleep_for(50ms);
  });
  int at_last_start = 0;
  while (updating.wait_for(0s) != std::future_status::ready) {
    const int at_start = phase;
    const double time = seconds([&] { requests.score(live.program(), workspace, turn++); });
    const bool is_usual = at_last_start % 2 == 0 && phase == at_last_start;
    (is_usual ? latencies.usual : latencies.meanwhile).push_back(time);
    at_last_start = at_start;
  }
  updating.get();
}

inline void measure_latency(const Versions& versions, const Requests& requests, const std::filesystem::path& folder,
                            int replays) {
  Latencies latencies;
  for (int replay = 0; replay < replays; ++replay) serve_through_deltas(versions, requests, folder, latencies);
  const auto print = [](const char* name, const std::vector<double>& times) {
    std::printf("    %-9s p50 %6.0f us   p99 %6.0f us   slowest %6.0f us   of %zu\n", name, 1e6 * median(times),
                1e6 * quantile(times, 0.99), 1e6 * std::ranges::max(times), times.size());
  };
  std::printf("  serving batches of %td: an update takes %.1f ms, and p99 meanwhile is %.2f times the usual\n",
              requests.dense.size(0), 1e3 * median(latencies.updates),
              quantile(latencies.meanwhile, 0.99) / quantile(latencies.usual, 0.99));
  print("usual", latencies.usual);
  print("meanwhile", latencies.meanwhile);
}

inline void measure_deltas(const Workload& workload, bool has_raw_ids, const std::filesystem::path& folder) {
  std::printf("%s, %s\n", workload.name.c_str(), has_raw_ids ? "raw ids" : "plain tables");
  const Requests requests = draw_requests(workload, 32, has_raw_ids);
  const Versions versions = write_versions({workload, has_raw_ids}, requests, folder / "written");
  measure_applying(versions, requests, folder / "served");
  measure_latency(versions, draw_requests(workload, 1, has_raw_ids), folder / "served", /*replays=*/3);
  // Few of the longer requests fit in an update.
  measure_latency(versions, requests, folder / "served", /*replays=*/8);
}

}  // namespace benchmarks
