// Two accesses by different threads of a launch are ordered by a barrier of their common block, or by a fence after the
// first followed by an atomic in the block of the second. Otherwise they race, unless both read or both are atomic.
#include "tests/emulator/src/checker.hpp"

#include <algorithm>
#include <vector>

#include "tests/emulator/include/device_functions.h"
#include "tests/emulator/src/memory.hpp"
#include "tests/emulator/src/runtime.hpp"
#include "tests/emulator/src/segments.hpp"
#include "tests/emulator/src/shadow.hpp"

namespace emulator::detail::checker {

Running running;
constinit thread_local bool watching = false;
bool instrumented = false;

namespace {

/// It publishes its own thread's accesses up to `time`, and its whole block's before the last barrier.
struct Fence {
  Time time, block_start, barrier_time;
  int thread;
};

/// The access being checked.
struct Request {
  const char* address;
  size_t bytes;
  Use use;
  bool shared;

  const char* name() const { return use == Use::read ? "a read" : use == Use::write ? "a write" : "an atomic"; }
};

class Checker {
 public:
  void begin_launch(int device, Range parameters) {
    launch_start_ = ++now_;
    device_ = device;
    parameters_ = parameters;
    shared_ = shared_memory();
    fences_.clear();
    shadow_.begin_launch(now_);
  }

  void begin_block() {
    block_start_ = barrier_time_ = ++now_;
    last_atomic_ = 0;
  }

  void pass_barrier() { barrier_time_ = ++now_; }
  void pass_fence() { fences_.push_back({now_++, block_start_, barrier_time_, running.thread}); }

  void check(const char* address, size_t bytes, Use use, size_t alignment) {
    const Request request{address, bytes, use, shared_.contains(address)};
    const auto begin = reinterpret_cast<uintptr_t>(address), end = begin + bytes;
    if (use == Use::atomic) last_atomic_ = now_;
    for (uintptr_t at = begin; at < end;) {
      Page* page = shadow_.find(at);
      if (page == nullptr) {
        if (use == Use::read && !is_device_address(address) && is_constant(address)) return;
        const uintptr_t allocation_end = check_bounds(request);
        page = &shadow_.add(at);
        page->allocation_end = allocation_end;
      }
      if (end > page->allocation_end) check_bounds(request);
      const uintptr_t stop = std::min(end, (at / Page::bytes + 1) * Page::bytes);
      while (at < stop) at += visit_word(page->words[at % Page::bytes / Word::bytes], at, stop, request);
    }
    if ((begin & (alignment - 1)) != 0) fault_misaligned(address, alignment);
  }

 private:
  bool is_constant(const void* address) const { return parameters_.contains(address) || is_read_only(address); }

  /// Faults unless the request is within memory that this launch may use. Returns the end of that memory.
  uintptr_t check_bounds(const Request& request) const {
    if (request.shared) return reinterpret_cast<uintptr_t>(shared_.begin) + shared_.bytes;
    require_live(request.name(), request.address, request.bytes);
    const Allocation& allocation = *find_allocation(request.address);
    if (allocation.device != device_ && allocation.device != Allocation::pinned) {
      fault("%s on device %d is to the memory of device %d", request.name(), device_, allocation.device);
    }
    return reinterpret_cast<uintptr_t>(allocation.begin) + allocation.bytes;
  }

  /// Visits the part of [at, stop) that lies in `word`, and returns its length.
  size_t visit_word(Word& word, uintptr_t at, uintptr_t stop, const Request& request) {
    const size_t first = at % Word::bytes, count = std::min(Word::bytes - first, stop - at);
    if (count == Word::bytes && !shadow_.is_split(word)) {
      visit(word.whole, request);
    } else {
      auto& histories = shadow_.split(word);
      for (size_t byte = first; byte < first + count; ++byte) visit(histories[byte], request);
    }
    return count;
  }

  void visit(History& history, const Request& request) const {
    const Access access{now_, static_cast<uint16_t>(running.thread), request.use == Use::atomic};
    const bool after_foreign_write = is_concurrent(history.write, request);
    if (after_foreign_write && !(history.write.atomic && access.atomic)) {
      report_race(request, history.write, history.write.atomic ? "an atomic" : "a write");
    }
    if (request.shared && request.use != Use::write && history.write.time < block_start_ && instrumented) {
      fault("%s of unwritten shared memory", request.name());
    }
    // Where there is a choice, keep the access that the running thread is not ordered after.
    if (request.use == Use::read) {
      (is_concurrent(history.read, request) ? history.other_read : history.read) = access;
      return;
    }
    if (is_concurrent(history.read, request)) report_race(request, history.read, "a read");
    if (is_concurrent(history.other_read, request)) report_race(request, history.other_read, "a read");
    if (!after_foreign_write) history.write = access;
  }

  bool is_concurrent(const Access& earlier, const Request& request) const {
    if (earlier.time < (request.shared ? block_start_ : launch_start_)) return false;
    if (earlier.time >= block_start_ && (earlier.time < barrier_time_ || earlier.thread == running.thread))
      return false;
    return fences_.empty() || !is_published(earlier);
  }

  bool is_published(const Access& access) const {
    auto fence = std::ranges::lower_bound(fences_, access.time, {}, &Fence::time);
    for (; fence != fences_.end() && fence->block_start <= access.time && fence->time < last_atomic_; ++fence) {
      if (fence->thread == access.thread || access.time < fence->barrier_time) return true;
    }
    return false;
  }

  [[noreturn]] void report_race(const Request& request, const Access& earlier, const char* earlier_name) const {
    fault("race on %s memory at %p: %s follows %s by thread %d of %s block", request.shared ? "shared" : "global",
          request.address, request.name(), earlier_name, earlier.thread,
          earlier.time >= block_start_ ? "this" : "another");
  }

  Time now_ = 0, launch_start_ = 0, block_start_ = 0, barrier_time_ = 0, last_atomic_ = 0;
  int device_ = 0;
  Range parameters_, shared_;
  std::vector<Fence> fences_;
  Shadow shadow_;
};

}  // namespace

void begin_launch(int device, Range parameters) { immortal<Checker>().begin_launch(device, parameters); }
void begin_block() { immortal<Checker>().begin_block(); }
void pass_barrier() { immortal<Checker>().pass_barrier(); }
void pass_fence() { immortal<Checker>().pass_fence(); }

void check(const void* address, size_t bytes, Use use, size_t alignment) {
  immortal<Checker>().check(static_cast<const char*>(address), bytes, use, alignment);
}

}  // namespace emulator::detail::checker

bool emulator::checks_races() { return detail::checker::instrumented; }
