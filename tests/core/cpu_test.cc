#include <atomic>
#include <bit>
#include <jagrec/core/cpu.hpp>
#include <memory_resource>
#include <thread>

#include "tests/support/checks.hpp"

using namespace jagrec;
using namespace test;

namespace {

bool covers_each_item_once(const Cpu& cpu, Index count, Index grain) {
  std::vector<int> visits(count);
  std::vector<Index> per_worker(cpu.threads());  // Unguarded, so that TSan sees any two calls that share a worker.
  cpu.parallel_for(count, grain, [&](Index begin, Index end, int worker) {
    per_worker.at(worker) += end - begin;
    for (Index i = begin; i < end; ++i) ++visits[i];
  });
  return std::count(visits.begin(), visits.end(), 1) == count;
}

}  // namespace

TEST_CASE("parallel_for covers each item once") {
  for (const int threads : {1, 2, 5}) {
    const Cpu cpu({.threads = threads});
    for (const Index count : {0, 1, 7, 1000}) {
      for (const Index grain : {0, 3, 2000}) CHECK(covers_each_item_once(cpu, count, grain));
    }
  }
}

TEST_CASE("helpers take part") {
  std::atomic<int> arrived = 0;
  Cpu({.threads = 3}).parallel_for(3, 1, [&](Index, Index, int) {
    for (++arrived; arrived < 3;) std::this_thread::yield();
  });
  CHECK(arrived == 3);
}

TEST_CASE("an exception reaches the caller, and the pool goes on") {
  const Cpu cpu({.threads = 3});
  CHECK_ERROR("task 17", cpu.parallel_for(100, 1, [](Index task, Index, int) {
    if (task == 17) throw Error("task 17");
  }));
  CHECK(covers_each_item_once(cpu, 100, 1));
}

TEST_CASE("callers may share a pool, and nest") {
  const Cpu cpu({.threads = 3});
  std::atomic<int> correct = 0;
  {
    std::vector<std::jthread> callers(3);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] {
        for (int round = 0; round < 50; ++round) {
          cpu.parallel_for(4, 1, [&](Index, Index, int) { correct += covers_each_item_once(cpu, 20, 2) ? 1 : 0; });
        }
      });
    }
  }
  CHECK(correct == 3 * 50 * 4);
}

TEST_CASE("memory is aligned to a line, and to a huge page if it is large") {
  CHECK(std::bit_cast<std::uintptr_t>(Cpu().allocate(0).get()) % 64 == 0);
  CHECK(std::bit_cast<std::uintptr_t>(Tensor<float>::zeros({1 << 20}).data()) % (2U << 20U) == 0);
}

TEST_CASE("bad options and exhausted memory are errors") {
  CHECK_ERROR("got 0", Cpu({.threads = 0}));
  const auto foreign = is_supported(InstructionSet::neon) ? InstructionSet::avx2 : InstructionSet::neon;
  CHECK_ERROR("cannot run", Cpu({.instruction_set = foreign}));
  CHECK_ERROR("cannot allocate 40 bytes",
              Tensor<float>::empty({10}, Cpu({.memory = std::pmr::null_memory_resource()})));
}
