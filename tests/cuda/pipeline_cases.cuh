#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <optional>

#include "tests/cuda/runtime_cases.cuh"

namespace test::pipelines {

using namespace jagrec;
using runtime::Batch;
using runtime::batch_of;
using runtime::ClickLoss;

/// Gives `make(0)` to `make(count - 1)`.
template <class B>
struct Source {
  std::function<Batch<B>(unsigned)> make;
  unsigned count;
  unsigned position = 0;

  std::optional<Batch<B>> next() { return position < count ? std::optional(make(position++)) : std::nullopt; }
};

inline Batch<Cpu> uneven_batch(unsigned seed) { return batch_of(seed, 1 + seed * 3 % 5); }

/// The bits of each step's loss, or the message of what it threw.
inline Strings outcomes(unsigned steps, const std::function<FloatsOn<Cuda>(unsigned)>& step) {
  Strings found;
  for (unsigned i = 0; i < steps; ++i) {
    try {
      found.push_back(text("bits ", std::bit_cast<std::uint32_t>(step(i).item())));
    } catch (const Error& error) {
      found.emplace_back(error.what());
    }
  }
  return found;
}

/// Returns the outcomes.
template <class B>
Strings check_equals_sequential(const std::function<Batch<Cpu>(unsigned)>& make, Source<B> source) {
  const Stream stream;
  const auto reference = ClickLoss<Cuda>::make(stream.cuda());
  TrainPipeline sequential(reference, Optimizer<Cuda>(Adagrad{0.1F}));
  const Strings expected = outcomes(source.count, [&](unsigned i) { return sequential.step(make(i)); });

  const auto model = ClickLoss<Cuda>::make(stream.cuda());
  CHECK_FALSE(allclose(to(model, Cpu{}), to(reference, Cpu{})));
  SparseDistPipeline pipeline(model, Optimizer<Cuda>(Adagrad{0.1F}));
  CHECK(outcomes(source.count, [&](unsigned) { return pipeline.progress(source).value(); }) == expected);
  CHECK_FALSE(pipeline.progress(source).has_value());
  check_same(model, to(reference, Cpu{}));
  return expected;
}

TEST_CASE("training on three streams equals training on one, bit for bit, from batches on the host or on a fourth") {
  check_equals_sequential<Cpu>(uneven_batch, {uneven_batch, 5});
  const Stream other;
  check_equals_sequential<Cuda>(uneven_batch, {[&](unsigned i) { return to(uneven_batch(i), other.cuda()); }, 4});
}

TEST_CASE("an error on any of the three streams is thrown in its turn, and the other batches still run") {
  const auto make = [](unsigned i) {
    Batch<Cpu> batch = i == 5 ? batch_of(i, 6, /*rows=*/1000) : uneven_batch(i);
    // Batches 1 and 3 fail on the host, with the reordering of their keys or the first layers already queued.
    if (i == 1 || i == 3) batch.ids = batch.ids.permute({1, 0});
    if (i == 1) batch.labels = batch.dense;
    if (i == 2) throw Error("unreadable");
    if (i == 3) batch.labels = random_tensor({9}, i);
    return batch;
  };
  const Strings found = check_equals_sequential<Cpu>(make, {make, 7});
  for (unsigned i = 0; i < 7; ++i) {
    CAPTURE(found[i]);
    CHECK(found[i].starts_with("bits ") == (i == 0 || i == 4 || i == 6));
  }
}

TEST_CASE("a compiled pipeline's transform gets the batch on the model's stream, and its hints count") {
  const Stream stream;
  const auto transform = [&](Batch<Cuda> batch) {
    CHECK((batch.dense.backend() == stream.cuda() && batch.ids.values().backend() == stream.cuda()));
    batch.dense = mark_static(batch.dense, 0);
    return batch;
  };
  CompileSchedule at_once;
  at_once.compile_on_iter = 0;
  CompiledPipeline pipeline(ClickLoss<Cuda>::make(stream.cuda()), Optimizer<Cuda>(Sgd{1}), {}, transform, at_once);
  TrainPipeline expected(ClickLoss<Cpu>::make({}), Optimizer<>(Sgd{1}));
  for (const Index samples : {2, 2, 3}) {
    check_same(pipeline.step(batch_of(0, samples)), expected.step(batch_of(0, samples)), reordering);
    CHECK(pipeline.compilations() == samples - 1);
  }
}

TEST_CASE("a checkpoint passes from a GPU to the CPU and back") {
  const Stream stream;
  const auto folder = fresh_folder();
  const Adam rule{0.1F, 0.9F, 0.999F, 0.1F};
  TrainPipeline on_gpu(ClickLoss<Cuda>::make(stream.cuda()), Optimizer<Cuda>(rule));
  TrainPipeline on_cpu(ClickLoss<Cpu>::make({}), Optimizer<>(rule));
  on_gpu.step(batch_of(0));
  on_gpu.save_checkpoint(folder, {{"step", 1}});
  CHECK(on_cpu.load_checkpoint(folder) == Dict<Index>{{"step", 1}});
  check_same(on_gpu.model(), on_cpu.model());

  on_cpu.step(batch_of(1));
  on_cpu.save_checkpoint(folder);
  CHECK_FALSE(allclose(to(on_gpu.model(), Cpu{}), on_cpu.model()));
  CHECK(on_gpu.load_checkpoint(folder).has_value());
  // They stay together only if the optimizer's state came too.
  check_same(on_gpu.step(batch_of(2)), on_cpu.step(batch_of(2)), reordering);
  check_same(on_gpu.model(), on_cpu.model(), reordering);
}

}  // namespace test::pipelines
