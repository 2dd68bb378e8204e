#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <memory_resource>
#include <optional>

#include "jagrec/core/backend.hpp"
#include "jagrec/core/error.hpp"
#include "jagrec/core/function_ref.hpp"
#include "jagrec/core/host_memory.hpp"
#include "jagrec/core/instruction_set.hpp"
#include "jagrec/core/per_process.hpp"
#include "jagrec/core/thread_pool.hpp"

namespace jagrec {

class Cpu;

namespace detail {
inline Cpu on_heap(Cpu cpu);
inline void forbid_bfloat16_products(Cpu& cpu);
}  // namespace detail

struct CpuOptions {
  /// Threads that share each op, the caller included. Results do not depend on it.
  int threads = 1;
  /// Where tensors are allocated; it must outlive them. By default the heap, with huge pages for large tensors. What
  /// outlasts a call, such as a workspace's memory or an optimizer's state, never comes from a batch's.
  std::pmr::memory_resource* memory = nullptr;
  /// The kernels to use. By default the best that the processor runs.
  std::optional<InstructionSet> instruction_set{};
  /// Whether large matrix products may round their operands to bfloat16, on a processor that multiplies those faster.
  /// Sums, weights and gradients stay float. It is PyTorch's `set_float32_matmul_precision("medium")`. A program takes
  /// it from its first input's backend, and ignores it if it is compiled for serving.
  bool allow_bfloat16_products = false;
};

/// The CPU backend. `Cpu{}` runs on the calling thread. `Cpu({.threads = 4})` starts three helpers, which its copies
/// share and the last copy stops. Any number of threads may use one value at once. After a `fork`, the child starts
/// helpers of its own when it first needs them.
class Cpu {
 public:
  using EagerBackend = Cpu;

  Cpu() = default;

  explicit Cpu(const CpuOptions& options)
      : memory_(options.memory),
        instruction_set_(options.instruction_set),
        allows_bfloat16_products_(options.allow_bfloat16_products) {
    if (options.threads < 1 || options.threads > max_threads) {
      detail::fail("Cpu", "expected 1 to ", max_threads, " threads, got ", options.threads);
    }
    if (instruction_set_ && !is_supported(*instruction_set_)) {
      detail::fail("Cpu", "this processor cannot run ", *instruction_set_, " kernels");
    }
    if (options.threads == 1) return;
    threads_ = options.threads;
    pool_ = std::make_shared<detail::PerProcess<detail::ThreadPool>>();
    pool_->get(threads_);
  }

  int threads() const { return pool_ ? threads_ : 1; }
  InstructionSet instruction_set() const {
    return instruction_set_ ? *instruction_set_ : detail::best_instruction_set();
  }

  bool allows_bfloat16_products() const { return allows_bfloat16_products_; }

  /// Uninitialised memory, aligned to 64 bytes.
  std::shared_ptr<void> allocate(Index bytes) const { return detail::allocate_host(bytes, memory_); }

  void fill_zero(void* to, Index bytes) const {
    if (bytes > 0) std::memset(to, 0, bytes);
  }

  /// Packs `rows` runs of `row_bytes`, which lie `from_pitch` bytes apart, one after another.
  void copy_rows(void* to, const void* from, Index rows, Index row_bytes, Index from_pitch) const {
    if (row_bytes == 0) return;
    for (Index row = 0; row < rows; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * row_bytes, static_cast<const std::byte*>(from) + row * from_pitch,
                  row_bytes);
    }
  }

  /// Calls `body(begin, end, worker)` for consecutive ranges of `grain` items that cover [0, count), and rethrows the
  /// first exception. The ranges do not depend on the number of threads. Calls that overlap in time have different
  /// workers, all below `threads()`.
  [[gnu::noinline]] void parallel_for(Index count, Index grain,
                                      detail::FunctionRef<void(Index, Index, int)> body) const {
    grain = std::max<Index>(grain, 1);
    const Index tasks = (count + grain - 1) / grain;
    const auto run = [&](Index task, int worker) { body(task * grain, std::min(count, (task + 1) * grain), worker); };
    if (pool_ && tasks > 1) return pool_->get(threads_).run(tasks, run);
    for (Index task = 0; task < tasks; ++task) run(task, 0);
  }

 private:
  friend Cpu detail::on_heap(Cpu cpu);
  friend void detail::forbid_bfloat16_products(Cpu& cpu);

  static constexpr int max_threads = 1024;

  std::shared_ptr<detail::PerProcess<detail::ThreadPool>> pool_;
  std::pmr::memory_resource* memory_ = nullptr;
  std::optional<InstructionSet> instruction_set_;
  bool allows_bfloat16_products_ = false;
  int threads_ = 1;
};

static_assert(Eager<Cpu>);

namespace detail {

/// A batch's backend, for allocating what the library keeps: the batch's memory resource may end with the batch.
inline Cpu on_heap(Cpu cpu) {
  cpu.memory_ = nullptr;
  return cpu;
}

/// Other backends have no memory resource.
template <Eager B>
B on_heap(const B& backend) {
  return backend;
}

inline void forbid_bfloat16_products(Cpu& cpu) { cpu.allows_bfloat16_products_ = false; }

/// Elements that one task should touch: some tens of microseconds, against the one or two it takes to hand it over.
inline constexpr Index elements_per_task = Index{1} << 15;

/// The grain for items that each touch `elements`.
constexpr Index grain_for(Index elements) { return elements_per_task / std::max<Index>(elements, 1); }

}  // namespace detail
}  // namespace jagrec
