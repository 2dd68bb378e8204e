#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "jagrec/cuda/backend.cuh"

namespace jagrec::detail {
namespace device {

/// Orders the runs of a program after its weights were written, and the freeing of the weights after the runs, without
/// making the streams that share them take turns. Any number of threads may use it at once.
class WeightReaders {
 public:
  /// It must be destroyed before the weights, which `owners` have.
  explicit WeightReaders(std::vector<Cuda> owners) : owners_(std::move(owners)) {
    for (const Cuda& owner : owners_) {
      const auto scope = device_scope(owner);
      if (is_capturing(owner.stream())) continue;
      check(cudaEventRecord(written_.emplace_back(make_event()).get(), owner.stream()), "record an event");
    }
  }

  WeightReaders(const WeightReaders&) = delete;
  WeightReaders& operator=(const WeightReaders&) = delete;

  ~WeightReaders() {
    for (const Cuda& owner : owners_) {
      for (const Reader& reader : readers_) queue_of(owner)->memory.free_only_after(reader.last_run);
    }
  }

  /// The event that a run on `cuda` must record when it has been queued. Null if it need not, or is being captured.
  cudaEvent_t begin_run(const Cuda& cuda) {
    if (std::all_of(owners_.begin(), owners_.end(), [&](const Cuda& owner) { return owner == cuda; })) return nullptr;
    const auto scope = device_scope(cuda);
    if (is_capturing(cuda.stream())) return nullptr;
    const std::shared_ptr<Queue>& queue = queue_of(cuda);
    const std::scoped_lock lock(mutex_);
    for (const Reader& reader : readers_) {
      if (reader.queue.lock() == queue) return reader.last_run.get();
    }
    // A run also waits for the weights' stream as it is then, but cannot while that is being captured.
    for (const Event& event : written_) check(cudaStreamWaitEvent(cuda.stream(), event.get(), 0), "order two streams");
    for (Reader& reader : readers_) {
      if (!reader.queue.expired()) continue;
      check(cudaStreamWaitEvent(cuda.stream(), reader.last_run.get(), 0), "order two streams");
      reader.queue = queue;
      return reader.last_run.get();
    }
    return readers_.emplace_back(Reader{queue, make_event()}).last_run.get();
  }

 private:
  /// One whose queue is gone is taken over by the next new one, so that there are no more than ever ran at once.
  struct Reader {
    std::weak_ptr<Queue> queue;
    SharedEvent last_run;
  };

  std::vector<Cuda> owners_;
  std::vector<Event> written_;
  std::mutex mutex_;
  std::vector<Reader> readers_;
};

}  // namespace device

/// For Plan::readers.
inline std::shared_ptr<void> make_weight_readers(std::vector<Cuda> owners) {
  return std::make_shared<device::WeightReaders>(std::move(owners));
}

/// Calls `run`, which queues work on `cuda` that reads the weights of `readers`.
template <class Run>
void read_weights(const Cuda& cuda, void* readers, const Run& run) {
  cudaEvent_t event = static_cast<device::WeightReaders*>(readers)->begin_run(cuda);
  const auto record = [&] {
    if (event != nullptr)
      on_stream(cuda, "record an event", [&](cudaStream_t on) { return cudaEventRecord(event, on); });
  };
  try {
    run();
  } catch (...) {
    record();
    throw;
  }
  record();
}

}  // namespace jagrec::detail
