#include <memory_resource>
#include <optional>

#include "tests/support/ranker.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Stands for a request's arena, and knows whether anything is still in it.
class CountingArena : public std::pmr::memory_resource {
 public:
  int live_blocks = 0;

  Ids copy_of(const Ids& ids) { return clone(to(ids, Cpu({.memory = this}))); }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    ++live_blocks;
    return std::pmr::new_delete_resource()->allocate(bytes, alignment);
  }
  void do_deallocate(void* block, std::size_t bytes, std::size_t alignment) override {
    --live_blocks;
    std::pmr::new_delete_resource()->deallocate(block, bytes, alignment);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace

TEST_CASE("a workspace keeps nothing of a request, whether the run returns or throws") {
  const auto bags = collection_t({"a", "b"});
  const Program<> program = compile(trace(bags, random_batch({"a", "b"}, {})));
  Workspace<> workspace;
  for (const Keys& keys : {Keys{"a", "b"}, Keys{"b", "other", "a"}}) {
    for (const Index samples : {3, 40, 1}) {
      CountingArena arena;
      const Ids ids = random_batch(keys, {.samples = samples});
      const auto pooled = program.run<KeyedTensor<float>>(workspace, arena.copy_of(ids));
      const auto kept = clone(pooled);
      CHECK(arena.live_blocks == 0);
      CHECK(kept == bags(ids));

      const Ids bad = random_batch(keys, {.rows = 1000, .shortest = 1});
      CHECK_ERROR("table \"t\"", program.run<KeyedTensor<float>>(workspace, arena.copy_of(bad)));
      CHECK(arena.live_blocks == 0);
    }
  }
}

TEST_CASE("without a workspace, the result is in the request's memory") {
  const Ids ids = random_batch({"a"}, {});
  CountingArena arena;
  const auto pooled = compile(trace(collection_t({"a"}), ids)).run<KeyedTensor<float>>(arena.copy_of(ids));
  CHECK(arena.live_blocks > 0);
}

TEST_CASE("a pipeline and its optimizer keep nothing in a batch's memory") {
  struct Source {
    CountingArena arena;
    std::optional<Ids> next() { return arena.copy_of(random_batch({"a"}, {.shortest = 1})); }
  };
  const auto check = [](auto&& pipeline) {
    Source source;
    for (int step = 0; step < 5; ++step) {
      const auto loss = pipeline.progress(source);
      CHECK(source.arena.live_blocks == 0);
    }
  };
  const PooledSum<Cpu> model{collection_t({"a"})};
  check(TrainPipeline(model, Adam{}));
  check(SparseDistPipeline(model, Adam{}));
  check(CompiledPipeline(model, Adam{}));
}

TEST_CASE("a workspace gives back what a large request took, and the last result stays valid") {
  const auto bags = collection_t({"a"});
  const Ids small = random_batch({"a"}, {.samples = 8});
  const Ids large = random_batch({"a"}, {.samples = 5000});
  const Program<> program = compile(trace(bags, small));
  Workspace<> workspace;
  program.run<KeyedTensor<float>>(workspace, small);
  const Index usual = workspace.bytes();

  const auto pooled = program.run<KeyedTensor<float>>(workspace, large);
  CHECK(workspace.bytes() >= size_in_bytes(pooled));
  workspace.release();
  CHECK(workspace.bytes() == 0);
  CHECK(program.run<KeyedTensor<float>>(workspace, small) == bags(small));
  CHECK(workspace.bytes() == usual);
  CHECK(pooled == bags(large));
}
