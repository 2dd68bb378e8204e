// Threads run one after another as plain calls on one fiber. A thread that must wait keeps that fiber, and the rest go
// on in another. Woken threads come before new ones, so each warp runs as far ahead as barriers allow.
#include "tests/emulator/src/scheduler.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "tests/emulator/src/checker.hpp"
#include "tests/emulator/src/fault.hpp"
#include "tests/emulator/src/fiber.hpp"
#include "tests/emulator/src/launch_order.hpp"

namespace emulator::detail {

Position position;

namespace {

template <class T>
class BoundedStack {
 public:
  bool empty() const { return size_ == 0; }
  void push(T value) { values_[size_++] = value; }
  T pop() { return values_[--size_]; }

 private:
  T values_[max_block_threads] = {};
  int size_ = 0;
};

struct Thread {
  Fiber* fiber = nullptr;
  // The shuffle that it is in.
  Shuffle kind = Shuffle::by_index;
  unsigned mask = 0;
  int source_lane = 0;
  uint64_t sent = 0, received = 0;
};

/// Sets of lanes.
struct Warp {
  unsigned returned = 0, shuffling = 0;
};

uint3 unflatten(uint64_t index, dim3 size) {
  if (index < size.x) return {static_cast<unsigned>(index), 0, 0};
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

class Scheduler {
 public:
  void run_grid(dim3 grid, dim3 block, const KernelCall& call) {
    position.grid_size = grid;
    position.block_size = block;
    call_ = call;
    blocks_left_ = uint64_t{grid.x} * grid.y * grid.z;
    block_order_ = Order(blocks_left_, ++launches_, 0);
    order_threads(static_cast<int>(block.x * block.y * block.z));
    begin_block();
    running_ = &host_;
    switch_to(fresh_fiber());
  }

  void wait_at_barrier() {
    at_barrier_.push(current_);
    suspend();
  }

  uint64_t shuffle(Shuffle kind, unsigned mask, uint64_t bits, int operand, int width) {
    if (width < 1 || width > warpSize || (width & (width - 1)) != 0) fault("a shuffle's width is %d", width);
    const int lane = current_ % warpSize;
    int source = kind == Shuffle::by_index ? (lane & -width) | (operand & (width - 1)) : lane ^ (operand & 31);
    if (source > (lane | (width - 1))) source = lane;
    if ((mask >> lane & 1) == 0) fault("shuffle mask %#x leaves out the calling lane", mask);
    if ((mask >> source & 1) == 0) fault("shuffle mask %#x leaves out the source lane, %d", mask, source);
    Thread& self = threads_[current_];
    self = {.kind = kind, .mask = mask, .source_lane = source, .sent = bits};
    warps_[current_ / warpSize].shuffling |= 1U << lane;
    if (!try_exchange(current_)) suspend();
    return self.received;
  }

  /// The life of a fiber: it starts threads until there is a woken one to give way to, or the launch is over.
  void start_threads() {
    do {
      while (woken_.empty() && started_ < thread_count_) run_thread(thread_order_[started_++]);
      if (woken_.empty()) open_barrier();
    } while (woken_.empty() && begin_block());
    idle_.push(running_);
    switch_to(woken_.empty() ? host_ : *threads_[woken_.pop()].fiber);
  }

 private:
  /// The lanes of a warp stay together, so that shuffles need only 32 fibers.
  void order_threads(int count) {
    warp_count_ = (count + warpSize - 1) / warpSize;
    Order warps(warp_count_, launches_, 1), lanes(warpSize, launches_, 2);
    thread_count_ = 0;
    for (int w = 0; w < warp_count_; ++w) {
      const int first = static_cast<int>(warps.next()) * warpSize;
      for (int l = 0; l < warpSize; ++l) {
        const int thread = first + static_cast<int>(lanes.next());
        if (thread < count) thread_order_[thread_count_++] = thread;
      }
    }
  }

  /// False if no block is left.
  bool begin_block() {
    if (blocks_left_ == 0) return false;
    --blocks_left_;
    position.block = unflatten(block_order_.next(), position.grid_size);
    started_ = 0;
    for (int w = 0; w < warp_count_; ++w) warps_[w] = {};
    if (const int lanes = thread_count_ % warpSize; lanes != 0) warps_[warp_count_ - 1].returned = ~0U << lanes;
    checker::begin_block();
    return true;
  }

  void enter(int thread) {
    current_ = checker::running.thread = thread;
    position.thread = unflatten(thread, position.block_size);
  }

  void run_thread(int thread) {
    enter(thread);
    checker::watching = true;
    call_.run(call_.closure);
    checker::watching = false;
    Warp& warp = warps_[thread / warpSize];
    warp.returned |= 1U << thread % warpSize;
    // This may be the lane that others were waiting for.
    for (unsigned lanes = warp.shuffling; lanes != 0; lanes &= lanes - 1, lanes &= warp.shuffling) {
      try_exchange(thread / warpSize * warpSize + std::countr_zero(lanes));
    }
  }

  /// Completes the shuffle that `thread` is in and wakes its lanes, unless one has yet to arrive.
  bool try_exchange(int thread) {
    const int first = thread / warpSize * warpSize;
    Warp& warp = warps_[thread / warpSize];
    const Thread& model = threads_[thread];
    const unsigned group = model.mask & ~warp.returned;
    if ((group & ~warp.shuffling) != 0) return false;
    int greatest = INT32_MIN;
    for (unsigned lanes = group; lanes != 0; lanes &= lanes - 1) {
      const Thread& other = threads_[first + std::countr_zero(lanes)];
      if (other.mask != model.mask || other.kind != model.kind) return false;
      greatest = std::max(greatest, static_cast<int>(other.sent));
    }
    for (unsigned lanes = group; lanes != 0; lanes &= lanes - 1) {
      const int member = first + std::countr_zero(lanes);
      const int source = threads_[member].source_lane;
      if ((group >> source & 1) == 0) fault("a shuffle reads lane %d, which has returned", source);
      threads_[member].received = model.kind == Shuffle::greatest ? greatest : threads_[first + source].sent;
      if (member != current_) woken_.push(member);
    }
    warp.shuffling &= ~group;
    return true;
  }

  /// Called when every thread of the block has returned or is waiting.
  void open_barrier() {
    for (int w = 0; w < warp_count_; ++w) {
      if (warps_[w].shuffling == 0) continue;
      enter(w * warpSize + std::countr_zero(warps_[w].shuffling));
      fault("shuffle mask %#x names a lane that never makes the same call", threads_[current_].mask);
    }
    if (at_barrier_.empty()) return;
    checker::pass_barrier();
    while (!at_barrier_.empty()) woken_.push(at_barrier_.pop());
  }

  /// Runs other threads until this one is woken.
  void suspend() {
    const int self = current_;
    threads_[self].fiber = running_;
    if (woken_.empty() && started_ == thread_count_) open_barrier();
    Fiber& next = woken_.empty() ? fresh_fiber() : *threads_[woken_.pop()].fiber;
    if (&next != running_) switch_to(next);
    enter(self);
  }

  Fiber& fresh_fiber();

  void switch_to(Fiber& next) {
    Fiber& previous = *running_;
    running_ = &next;
    checker::running.stack = {next.stack(), next.stack_bytes()};
    previous.switch_to(next);
  }

  KernelCall call_ = {};
  uint64_t launches_ = 0, blocks_left_ = 0;
  Order block_order_;
  int thread_order_[max_block_threads] = {};
  int thread_count_ = 0, warp_count_ = 0, started_ = 0, current_ = 0;
  Thread threads_[max_block_threads];
  Warp warps_[max_block_threads / warpSize];
  BoundedStack<int> woken_, at_barrier_;

  Fiber host_;
  Fiber fibers_[max_block_threads];
  int fibers_used_ = 0;
  BoundedStack<Fiber*> idle_;
  Fiber* running_ = nullptr;
};

constinit Scheduler scheduler;

Fiber& Scheduler::fresh_fiber() {
  Fiber& fiber = idle_.empty() ? fibers_[fibers_used_++] : *idle_.pop();
  fiber.restart([] { scheduler.start_threads(); });
  return fiber;
}

}  // namespace

void run_grid(dim3 grid, dim3 block, const KernelCall& call, int device) {
  checker::begin_launch(device, {call.closure, call.closure_bytes});
  running_kernel = call.mangled_type;
  scheduler.run_grid(grid, block, call);
  running_kernel = nullptr;
}

uint64_t shuffle_bits(Shuffle kind, unsigned mask, uint64_t bits, int operand, int width) {
  const checker::Pause pause("a shuffle");
  return scheduler.shuffle(kind, mask, bits, operand, width);
}

}  // namespace emulator::detail

void __syncthreads() {  // NOLINT(bugprone-reserved-identifier)
  const emulator::detail::checker::Pause pause("__syncthreads");
  emulator::detail::scheduler.wait_at_barrier();
}
