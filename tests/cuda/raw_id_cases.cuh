#pragma once

#include "tests/cuda/comparisons.cuh"
#include "tests/support/versions.hpp"

namespace test::raw_ids {

using namespace jagrec;

TEST_CASE("a GPU trains raw ids as the CPU does, and follows the deltas") {
  const Stream stream;
  const IdPolicy policy{.unknown_ids = UnknownIds::zeros, .admit_after = 2};
  const RawModel<Cuda> model = materialize(raw_model(policy, stream.cuda()), stream.cuda());
  TrainPipeline on_gpu(model, Optimizer<Cuda>(Adagrad{0.1F, 0.1F}));
  TrainPipeline on_cpu(materialize(raw_model(policy)), Adagrad{0.1F, 0.1F});
  const Ids request = raw_batch(3, 20);
  const Exported<Cuda> traced = trace(model, to(request, stream.cuda()));
  const auto folder = fresh_folder();
  DeltaWriter writer(folder);
  writer.write(traced);
  LiveModel<Cuda> live(folder, {.backend = stream.cuda()});

  for (unsigned step = 0; step < 6; ++step) {
    if (step == 2) {
      const Ints ids = colliding_ids(20, 12);
      model.map.assign("items", ids);
      on_cpu.model().map.assign("items", ids);
    }
    if (step == 4) {
      const Ids bad = raw_batch(9);
      bad.values().mutable_data()[bad.offsets().data()[6]] = 5;
      CHECK_ERROR("table \"plain\"", on_gpu.step(bad));
    }
    check_same(on_gpu.step(raw_batch(step)), on_cpu.step(raw_batch(step)), reordering);
    CHECK(model.map.ids("items") == on_cpu.model().map.ids("items"));
    writer.write(traced);
  }

  const RawResult expected = on_cpu.model()(request);
  using Result = std::tuple<FloatsOn<Cuda>, FloatsOn<Cuda>>;
  CHECK(live.update());
  check_same(live.program().run<Result>(to(request, stream.cuda())), expected, reordering);
  const Ints rows = on_cpu.model().map(request)["user"].values().to_vector();
  CHECK(unknown_id_counts(live.current().program->parameters())["map.user"] == std::ranges::count(rows, -1));
  CHECK(std::ranges::count(rows, -1) > 0);
}

}  // namespace test::raw_ids
