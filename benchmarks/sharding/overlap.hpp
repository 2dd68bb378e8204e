#pragma once

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "benchmarks/sharding/model.hpp"
#include "benchmarks/timing.hpp"

namespace benchmarks {

inline Delay distribution_delay;

/// Takes `distribution_delay` at the start of each input distribution, on whichever channel a pipeline runs it.
class SlowTransport : public jagrec::Transport {
 public:
  explicit SlowTransport(std::shared_ptr<Transport> inner) : inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  void all_reduce(std::span<float> numbers) override { inner_->all_reduce(numbers); }
  std::shared_ptr<Transport> duplicate() override { return std::make_shared<SlowTransport>(inner_->duplicate()); }
  void abort(std::string_view reason) noexcept override { inner_->abort(reason); }

  void all_to_all(std::span<const jagrec::Message> send, std::span<const jagrec::Message> receive) override {
    // Nothing else in a step sends each rank two counts of its own.
    if (send[0].bytes == 2 * sizeof(Index) && send[0].data != send[1].data) distribution_delay.take();
    inner_->all_to_all(send, receive);
  }

 private:
  std::shared_ptr<Transport> inner_;
};

/// Times a step of both pipelines, with and without the two delays. Each call of `progress` prepares one batch, so it
/// pays for one of each.
inline void measure_overlap(const jagrec::Communicator& world) {
  constexpr int rounds = 101;
  if (world.size() < 2) throw std::runtime_error("overlap: expected 2 or more ranks, got 1");
  const Workload workload{"", mlperf_features(100'000, 64, /*one_hot=*/true), 1024};
  const Model model = make_model(workload, {512, 256}, {512, 256});
  const jagrec::Communicator slow(std::make_shared<SlowTransport>(world.transport()));
  const jagrec::Sharding sharding(model, slow, {.type = jagrec::ShardingType::table_wise});
  jagrec::TrainPipeline base(model, jagrec::Sgd{0.001F}, {.sharding = sharding});
  jagrec::SparseDistPipeline pipelined(model, jagrec::Sgd{0.001F}, {.sharding = sharding});
  Source source = repeat(random_batch(workload, world.rank()));

  const auto step = [&](auto& pipeline, double delay) -> std::function<void()> {
    return [&, delay] {
      preproc_delay.seconds = distribution_delay.seconds = delay / 2;
      pipeline.progress(source);
    };
  };
  const double compute = world.all_gather(median_seconds({step(base, 0), step(pipelined, 0)}, 15).front()).front();
  if (world.rank() == 0)
    std::puts("delay_ms  base_ms  base_delayed_ms  sparse_dist_ms  sparse_dist_delayed_ms  hidden");
  for (const double share : std::array{0.25, 0.5, 0.75}) {
    const double delay = share * compute;
    const std::vector<double> times =
        median_seconds({step(base, 0), step(base, delay), step(pipelined, 0), step(pipelined, delay)}, rounds);
    if (preproc_delay.taken.exchange(0) != 2 * rounds || distribution_delay.taken.exchange(0) != 2 * rounds) {
      throw std::runtime_error("overlap: expected each delay once in each delayed step");
    }
    if (world.rank() > 0) continue;
    std::printf("%8.1f %8.1f %16.1f %15.1f %23.1f %6.0f%%\n", 1e3 * delay, 1e3 * times[0], 1e3 * times[1],
                1e3 * times[2], 1e3 * times[3], 100 * (times[1] - times[3]) / (times[1] - times[0]));
  }
}

/// Times a pass of both pipelines over a click log in one process, with the model of //examples:dlrm.
inline void measure_parsing(const std::filesystem::path& log) {
  const Model model =
      jagrec::materialize(make_model({"", std::vector<Feature>(26, {100'003, 16, 1, 1}), 0}, {64}, {128, 64}));
  jagrec::TrainPipeline base(model, jagrec::Adagrad{0.02F});
  jagrec::SparseDistPipeline pipelined(model, jagrec::Adagrad{0.02F});
  std::puts("batch  parsing_ms  base_ms  sparse_dist_ms");
  for (const Index batch_size : std::array<Index, 3>{16, 64, 2048}) {
    const auto pass = [&](const auto& advance) -> std::function<void()> {
      return [&, advance] {
        jagrec::CriteoReader reader(log, {.batch_size = batch_size});
        Source source{[&] { return reader.next(); }};
        while (advance(source)) continue;
      };
    };
    const std::vector<double> times = median_seconds({pass([](Source& source) { return source.next(); }),
                                                      pass([&](Source& source) { return base.progress(source); }),
                                                      pass([&](Source& source) { return pipelined.progress(source); })},
                                                     7);
    std::printf("%5lld %11.0f %8.0f %15.0f\n", static_cast<long long>(batch_size), 1e3 * times[0], 1e3 * times[1],
                1e3 * times[2]);
  }
}

}  // namespace benchmarks
