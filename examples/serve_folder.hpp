#pragma once

// serve FOLDER [SECONDS [LOG]]
// Serves the newest version in a folder from two threads, and applies deltas as they come. For each it prints the
// version, its lag behind the trainer, and the unknown ids so far. It stops when there has been none for SECONDS, by
// default 10. Requests are the first rows of the click log LOG, or else made up.

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <future>
#include <iomanip>
#include <iostream>
#include <jagrec/datasets/criteo.hpp>
#include <jagrec/serve.hpp>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "examples/dlrm_cli/synthetic_log.hpp"

namespace following {

using Seconds = std::chrono::duration<double>;
using Requests = std::vector<jagrec::CriteoBatch<>>;
inline constexpr std::chrono::milliseconds polling_interval{10};

inline Requests read_requests(jagrec::CriteoReader reader) {
  constexpr std::size_t most_requests = 1000;
  Requests requests;
  while (requests.size() < most_requests) {
    std::optional<jagrec::CriteoBatch<>> batch = reader.next();
    if (!batch) break;
    requests.push_back(std::move(*batch));
  }
  if (requests.empty()) throw std::runtime_error("expected rows of a click log, got none");
  return requests;
}

/// Traffic from two threads, for as long as this lives.
class Traffic {
 public:
  Traffic(const jagrec::LiveProgram<>& program, const Requests& requests) {
    const auto serve = [this, &program, &requests] {
      jagrec::Workspace<> workspace;
      for (std::size_t i = 0; !is_over_; i = (i + 1) % requests.size(), ++served_) {
        program.run<jagrec::Tensor<float>>(workspace, requests[i].dense, requests[i].ids);
        std::this_thread::sleep_for(std::chrono::milliseconds(1));  // Leaves the trainer a core.
      }
    };
    for (std::future<void>& thread : threads_) thread = std::async(std::launch::async, serve);
  }

  ~Traffic() { is_over_ = true; }

  std::int64_t served() const { return served_; }

  /// Throws what a request has thrown, if any has.
  void rethrow() {
    for (std::future<void>& thread : threads_) {
      if (thread.wait_for(Seconds(0)) == std::future_status::ready) thread.get();
    }
  }

 private:
  std::atomic<bool> is_over_{false};
  std::atomic<std::int64_t> served_{0};
  std::array<std::future<void>, 2> threads_;
};

inline std::int64_t count_unknown_ids(const jagrec::LiveModel<>& model) {
  std::int64_t total = 0;
  for (const auto& [map, count] : jagrec::unknown_id_counts(model.current().program->parameters())) total += count;
  return total;
}

/// The lag is from when the trainer began to write the version until now.
inline void report_version(const jagrec::LiveModel<>& model) {
  const jagrec::ModelVersion version = model.current().version;
  const Seconds lag = std::chrono::system_clock::now() - version.written_at;
  std::cout << "version=" << version.number << " lag=" << std::fixed << std::setprecision(3) << lag.count()
            << "s unknown_ids=" << count_unknown_ids(model) << '\n'
            << std::flush;
}

/// A trainer may not have made the folder, or written its base, yet.
inline jagrec::LiveModel<> open_within(const std::filesystem::path& folder, Seconds patience) {
  for (const auto start = std::chrono::steady_clock::now();; std::this_thread::sleep_for(polling_interval)) {
    try {
      return jagrec::LiveModel<>(folder);
    } catch (const jagrec::Error&) {
      if (std::chrono::steady_clock::now() - start >= patience) throw;
    }
  }
}

inline void follow(const std::filesystem::path& folder, Seconds patience, const Requests& requests) {
  jagrec::LiveModel<> model = open_within(folder, patience);
  std::cerr << "following " << folder.string() << ", until no version comes for " << patience.count() << " s\n";
  report_version(model);
  Traffic traffic(model.program(), requests);
  std::string refusal;
  auto written_at = model.current().version.written_at;
  for (auto last_change = std::chrono::steady_clock::now();
       std::chrono::steady_clock::now() - last_change < patience;) {
    std::this_thread::sleep_for(polling_interval);
    traffic.rethrow();
    try {
      model.update();
    } catch (const jagrec::Error& error) {
      // The last good version goes on serving, and a file that is still being copied will be taken when it is whole.
      if (std::exchange(refusal, error.what()) != error.what()) std::cerr << "serve: " << refusal << '\n';
    }
    if (model.current().version.written_at == written_at) continue;
    written_at = model.current().version.written_at;
    last_change = std::chrono::steady_clock::now();
    report_version(model);
  }
  std::cout << "in all: requests=" << traffic.served() << " unknown_ids=" << count_unknown_ids(model) << '\n';
}

}  // namespace following

inline void serve_folder(const std::vector<std::string>& arguments) {
  double seconds = 10;
  std::istringstream given(arguments.size() > 1 ? arguments[1] : "10");
  if (arguments.size() > 3 || !(given >> seconds) || !given.eof() || seconds < 0) {
    throw std::runtime_error("usage: serve [MODEL], or serve FOLDER [SECONDS [LOG]]");
  }
  const jagrec::CriteoOptions options{.batch_size = 32, .labels = false};
  std::stringstream made_up;
  dlrm::write_synthetic_rows(made_up, 3200, /*seed=*/3);
  following::follow(
      arguments[0], following::Seconds(seconds),
      following::read_requests(arguments.size() > 2 ? jagrec::CriteoReader(arguments[2], options)
                                                    : jagrec::CriteoReader(made_up, "requests", options)));
}
