#pragma once

#include <algorithm>
#include <cstdio>
#include <jagrec/sparse.cuh>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace benchmarks {

/// Uniform in [-1, 1). Zeros would hide wrong indexing, and can move faster than real data.
inline jagrec::Tensor<float> random_floats(const jagrec::Shape& shape) {
  std::minstd_rand random(static_cast<unsigned>(shape.numel()));
  std::vector<float> numbers(shape.numel());
  for (float& number : numbers) number = std::uniform_real_distribution<float>(-1, 1)(random);
  return jagrec::Tensor<float>(std::move(numbers)).reshape(shape);
}

template <class OnGpu, class OnCpu>
void expect_agreement(const std::string& name, const OnGpu& found, const OnCpu& expected) {
  if (!jagrec::allclose(jagrec::to(found, jagrec::Cpu{}), expected, {.relative = 1e-4, .absolute = 1e-4})) {
    throw std::runtime_error(name + ": the GPU disagrees with the CPU");
  }
}

inline void print_card() {
  jagrec::detail::device::expect_device(0);
  cudaDeviceProp card{};
  jagrec::detail::device::check(cudaGetDeviceProperties(&card, 0), "describe the GPU");
  std::printf("%s, sm_%d%d, %d MB of L2 cache\n", card.name, card.major, card.minor, card.l2CacheSize >> 20);
}

/// Times work on one backend's stream, and prints it as a share of the card's copy bandwidth.
class Meter {
 public:
  using Work = jagrec::detail::FunctionRef<void()>;

  /// Measures and prints the bandwidth of a device-to-device copy of `copy_bytes`, counting its reads and its writes.
  Meter(jagrec::Cuda cuda, jagrec::Index copy_bytes, int rounds) : cuda_(std::move(cuda)), rounds_(rounds) {
    const auto from = to(random_floats({copy_bytes / jagrec::Index{sizeof(float)}}), cuda_);
    const auto into = cuda_.allocate(copy_bytes);
    const double time = seconds(10, [&] { cuda_.copy_rows(into.get(), from.data(), 1, copy_bytes, 0); });
    const double bytes = 2 * static_cast<double>(copy_bytes);
    copy_bandwidth_ = bytes / time;
    std::printf("%-44s %11s %10s %9s %8s %5s\n", "case", "time (us)", "MB", "GB/s", "of copy", "goal");
    report("copy", time, bytes);
  }

  /// The time of one call of `work`: the median over the rounds, each of which queues `calls` of them between two
  /// events. So the host's share shows only where the GPU has to wait for it. `prepare` comes before each round.
  double seconds(jagrec::Index calls, Work work, Work prepare = [] {}) const {
    std::vector<double> times;
    for (int round = 0; round <= rounds_; ++round) {
      prepare();
      cuda_.synchronize();
      check(cudaEventRecord(start_.get(), cuda_.stream()));
      for (jagrec::Index i = 0; i < calls; ++i) work();
      check(cudaEventRecord(stop_.get(), cuda_.stream()));
      cuda_.synchronize();
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()));
      if (round > 0) times.push_back(milliseconds / 1e3 / static_cast<double>(calls));  // The first one allocates.
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

  /// `goal` is a percentage of the copy bandwidth.
  void report(const std::string& name, double time, double bytes, std::optional<int> goal = {}) const {
    std::printf("%-44s %11.1f %10.1f %9.0f %7.0f%%", name.c_str(), time * 1e6, bytes / 1e6, bytes / time / 1e9,
                100 * bytes / time / copy_bandwidth_);
    if (goal) std::printf(" %4d%%", *goal);
    std::printf("\n");
    std::fflush(stdout);
  }

  /// For work that is not bound by memory.
  static void report(const std::string& name, double time) {
    std::printf("%-44s %11.1f\n", name.c_str(), time * 1e6);
    std::fflush(stdout);
  }

 private:
  using Event = jagrec::detail::device::Event;

  static void check(cudaError_t status) { jagrec::detail::device::check(status, "time the work"); }

  static Event timing_event() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event));
    return Event(event);
  }

  jagrec::Cuda cuda_;
  int rounds_;
  Event start_ = timing_event();
  Event stop_ = timing_event();
  double copy_bandwidth_ = 0;
};

}  // namespace benchmarks
