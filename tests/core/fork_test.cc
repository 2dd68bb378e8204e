#include <atomic>
#include <optional>
#include <thread>

#include "tests/support/ranker.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Returns only if every one of the threads takes a task.
bool all_threads_meet(const Cpu& cpu) {
  std::atomic<int> arrived = 0;
  cpu.parallel_for(cpu.threads(), 1, [&](Index, Index, int) {
    for (++arrived; arrived < cpu.threads();) std::this_thread::yield();
  });
  return arrived > 1;
}

}  // namespace

TEST_CASE("a forked child can use a Cpu, with threads of its own, and destroy it") {
  std::optional cpu(Cpu({.threads = 3}));
  REQUIRE(all_threads_meet(*cpu));
  const auto destroy = [&] {
    cpu.reset();
    return true;
  };
  const auto use = [&] { return all_threads_meet(*cpu); };
  CHECK(succeeds_in_child(destroy));
  CHECK(succeeds_in_child([&] { return use() && succeeds_in_child([&] { return use() && destroy(); }) && destroy(); }));
  CHECK(use());
}

TEST_CASE("a forked child can go on with a pipeline that has threads, and destroy it") {
  struct {
    static std::optional<Ids> next() { return Ids::from_lengths({"t"}, {1}, {1}); }
  } source;
  std::optional<SparseDistPipeline<PooledSum<Cpu>>> pipeline;
  pipeline.emplace(PooledSum<Cpu>{collection_t({"t"})}, Sgd{0.5F});
  CHECK(pipeline->progress(source)->item() == 22);
  CHECK(succeeds_in_child([&] {
    const float loss = pipeline->progress(source)->item();
    pipeline.reset();
    return loss == 21;
  }));
  CHECK(pipeline->progress(source)->item() == 21);
}
