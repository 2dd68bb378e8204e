#pragma once

// For the emulator alone: the rules of streams, captures and the libraries' handles, whose breach a GPU shows only now
// and then.

#include <emulator.hpp>
#include <optional>

#include "tests/cuda/capture_cases.cuh"

namespace test::emulated {

using namespace jagrec;
using runtime::batch_of;
using runtime::ClickLoss;

template <class Action>
emulator::Counters cost_of(const Action& action) {
  const emulator::Counters before = emulator::counters();
  action();
  return emulator::counters() - before;
}

template <class Work>
void during_capture(const Cuda& cuda, const Work& work) {
  const CudaGraph graph(cuda, work, detail::EmptyGraph::allowed);
}

inline Program<Cuda> click_program(const Cuda& cuda) {
  return compile(trace(ClickLoss<Cuda>::make(cuda), to(batch_of(0), cuda)));
}

inline void check_loss(const FloatsOn<Cuda>& loss) {
  check_same(loss, ClickLoss<Cpu>::make({})(batch_of(0)), reordering);
}

TEST_CASE("requests on blocking streams do not take turns through the default stream") {
  const Program<Cuda> program = click_program({});
  const std::array<Stream, 2> streams{Stream(cudaStreamDefault), Stream(cudaStreamDefault)};
  std::vector<FloatsOn<Cuda>> losses;
  const auto serve = [&] {
    for (const int i : {0, 1, 0, 1}) losses.push_back(program.run<FloatsOn<Cuda>>(to(batch_of(0), streams[i].cuda())));
  };
  CHECK(cost_of(serve).null_stream_barriers == 0);
  for (const FloatsOn<Cuda>& loss : losses) check_loss(loss);
}

TEST_CASE("a request waits for its weights while their stream is out of use for another's capture") {
  const Stream blocking(cudaStreamDefault);
  const Cuda own = with_own_stream(Cuda{});
  const auto request = to(batch_of(0), own);
  const Program<Cuda> program = click_program({});
  during_capture(blocking.cuda(),
                 [&] { std::thread([&] { check_loss(program.run<FloatsOn<Cuda>>(request)); }).join(); });
}

TEST_CASE("a stream is not drawn into a capture that begins as it is about to wait") {
  const Cuda first = with_own_stream(Cuda{});
  const Cuda second = with_own_stream(Cuda{});
  emulator::before_next_event_record([&] { cudaStreamBeginCapture(second.stream(), cudaStreamCaptureModeRelaxed); });
  first.wait_for(second);
  CHECK_FALSE(is_being_captured(first));
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(second.stream(), &graph) == cudaSuccess);
  cudaGraphDestroy(graph);
}

TEST_CASE("weights that are replaced under queued requests are freed only after those") {
  const Cuda weights = with_own_stream(Cuda{});
  LiveProgram live(click_program(weights));
  const std::array<Stream, 2> streams;
  std::vector<FloatsOn<Cuda>> losses;
  // The first stream's backend is gone before the second's comes.
  live.run<FloatsOn<Cuda>>(to(batch_of(0), Cuda({.stream = streams[0].cuda().stream()})));
  losses.push_back(live.run<FloatsOn<Cuda>>(to(batch_of(0), streams[1].cuda())));
  losses.push_back(live.run<FloatsOn<Cuda>>(to(batch_of(0), with_own_stream(weights))));
  live.publish(click_program(weights));
  weights.synchronize();
  for (const Stream& stream : streams) stream.cuda().synchronize();
  for (const FloatsOn<Cuda>& loss : losses) check_loss(loss);
}

TEST_CASE("a backend ends without a wait, on any device, and leaves another's capture whole") {
  for (const int device : {0, 1}) {
    const Cuda capturing = with_own_stream(Cuda({.device = device}));
    std::optional<FloatsOn<Cuda>> last_tensor;
    const auto use_new_backend = [&] {
      const Cuda cuda = with_own_stream(capturing);
      last_tensor = ClickLoss<Cuda>::make(cuda)(to(batch_of(0), cuda));
      cuda.synchronize();
    };
    use_new_backend();
    CHECK(cost_of([&] { during_capture(capturing, [&] { last_tensor.reset(); }); }).host_waits == 0);
    CHECK(cost_of(use_new_backend).pinned_allocations == 0);
  }
}

TEST_CASE("an error that the program has dealt with is not taken for a scan's") {
  const auto lengths = to(Tensor<Index>{1, 0}, Cuda{});
  REQUIRE(cudaSetDevice(99) != cudaSuccess);
  CHECK(call(detail::LengthsToOffsets{}, lengths).front().as<Index>().to_vector() == Ints{0, 1, 1});
}

TEST_CASE("a layer is one call of cuBLASLt, or a product and a kernel where that cannot do it") {
  const MLP<Cpu> reference(5, {3});
  const Tensor<float> x = random_tensor({4, 5}, 1);
  const FloatsOn<Cuda> input = to(x, Cuda{});
  const Program<Cuda> program = compile(trace(to(reference, Cuda{}), input));
  const auto launches_for = [&](Index first) {
    const emulator::Counters cost = cost_of([&] {
      check_same(program.run<FloatsOn<Cuda>>(input.rows(first, 3)), reference(x.rows(first, 3)), reordering);
    });
    CHECK(cost.library_calls == 1);
    return cost.kernel_launches;
  };
  CHECK(launches_for(0) == 0);
  CHECK(launches_for(1) == 1);
  emulator::refuse_epilogues(true);
  CHECK(launches_for(0) == 1);
  emulator::refuse_epilogues(false);

  const auto error_on = [&](const Cuda& cuda) {
    const FloatsOn<Cuda> own = to(x, with_own_stream(cuda));
    return std::min(distance(to(reference, own.backend())(own).to_vector(), reference(x).to_vector()),
                    distance(jagrec::matmul(own, jagrec::transpose(own, 0, 1)).to_vector(),
                             jagrec::matmul(x, jagrec::transpose(x, 0, 1)).to_vector()));
  };
  const double of_tf32 = error_on(Cuda({.allow_tf32_products = true}));
  CHECK(of_tf32 > reordering);
  CHECK(error_on(Cuda({.allow_bfloat16_products = true})) > of_tf32);
}

// Raise a budget only for work that a step must do.
TEST_CASE("a DLRM's training step and request keep to their budgets of launches and waits") {
  const Cuda cuda = with_own_stream(Cuda{});
  const auto batch = to(batch_of(0), cuda);
  for (const bool capturable : {false, true}) {
    TrainPipeline pipeline(ClickLoss<Cuda>::make(cuda), Optimizer<Cuda>(Adam{}, Adam{}, {.capturable = capturable}));
    pipeline.step(batch);
    const emulator::Counters step = cost_of([&] { pipeline.step(batch); });
    CHECK(step.kernel_launches + step.library_calls <= (capturable ? 49 : 48));
    CHECK(step.host_waits == (capturable ? 0 : 1));
    CHECK(step.device_allocations == 1);  // For the loss that it returns.
  }

  const Exported<Cuda> scores = trace(captures::Scores<Cuda>{ClickLoss<Cuda>::make(cuda)}, batch.dense, batch.ids);
  CapturedProgram served(scores, cuda);
  const auto request = [&](Index samples) {
    const auto own = captures::ragged_batch(0, samples, /*longest=*/1);
    return cost_of([&] { served.run<Tensor<float>>(own.dense, own.ids); });
  };
  const emulator::Counters first = request(8);
  CHECK((first.kernel_launches + first.library_calls) / 2 <= 11);  // It runs, and is then captured.
  const emulator::Counters later = request(5);
  CHECK(later.graph_launches == 1);
  CHECK(later.host_waits == 1);
  CHECK(later.kernel_launches + later.library_calls + later.device_allocations + later.pinned_allocations == 0);
}

}  // namespace test::emulated
