#pragma once

// For the emulator alone: two ranks that are threads, with a device each.

#include <chrono>
#include <emulator.hpp>
#include <functional>
#include <jagrec/dist/nccl.cuh>
#include <stdexcept>

#include "tests/cuda/runtime_cases.cuh"
#include "tests/cuda/sharding_cases.cuh"

namespace test::sharded {

TEST_CASE("a model that is sharded over two GPUs trains as one CPU does, through NCCL") {
  const emulator::Counters before = emulator::counters();
  const auto connect = [](const Communicator& host) {
    const Cuda cuda = with_own_stream(Cuda({.device = host.rank()}));
    return std::pair(with_nccl(host, cuda), cuda);
  };
  check_trains_as_one_cpu(connect, /*deduplicated=*/false);
  CHECK((emulator::counters() - before).collectives > 0);
}

TEST_CASE("a bad id on one GPU ends the job on both") {
  const Strings errors = on_threads(2, [](const Communicator& world) {
    const Cuda cuda({.device = world.rank()});
    const Zoo<Cuda> model = to(deferred_zoo(), cuda);
    SparseDistPipeline pipeline(model, Optimizer<Cuda>(rule),
                                {.sharding = Sharding(model, with_nccl(world, cuda), mixed, cuda)});
    auto source = source_of(world.rank(), 3);
    Ids& ids = source.batches[1].ids;
    if (world.rank() == 1) ids = random_batch(ids.keys(), {.samples = ids.stride(), .rows = 1000, .weighted = true});
    while (pipeline.progress(source)) continue;
  });
  CHECK_FALSE(errors[0].empty());
  CHECK(doctest::String(errors[1].c_str()) == doctest::Contains("expected an id in [0, 12)"));
}

TEST_CASE("NCCL's calls take their turn in the stream, and the host does not wait") {
  const auto exchange = [](const Communicator& host) {
    const int rank = host.rank();
    const Cuda cuda({.device = rank});
    const Communicator world = with_nccl(host, cuda);
    const FloatsOn<Cuda> sent(rank == 0 ? Floats{1, 2, 3} : Floats{10, 20, 30}, cuda);
    const FloatsOn<Cuda> received(Floats{0, 0, 0}, cuda);
    float* const from = detail::ref_of(sent).data<float>();
    float* const into = detail::ref_of(received).data<float>();
    const auto send = rank == 0 ? std::vector<Message>{{from, 4}, {from + 1, 8}} : std::vector<Message>{{}, {from, 4}};
    const auto receive =
        rank == 0 ? std::vector<Message>{{into, 4}, {}} : std::vector<Message>{{into, 8}, {into + 2, 4}};

    host.barrier();
    const emulator::Counters before = emulator::counters();
    detail::DeviceCollectives{world}.all_to_all(send, receive, cuda.stream());
    detail::DeviceCollectives{world}.all_reduce({from, 3}, cuda.stream());
    CHECK((emulator::counters() - before).host_waits == 0);
    host.barrier();
    CHECK(received.to_vector() == (rank == 0 ? Floats{1, 0, 0} : Floats{2, 3, 10}));
    CHECK(sent.to_vector() == Floats{11, 22, 33});
  };
  CHECK(on_threads(2, exchange) == no_errors);
}

/// Runs `body` on two ranks that NCCL has joined, and returns what each threw.
inline Strings with_two_gpus(const std::function<void(const Communicator& world, const Cuda& cuda)>& body) {
  return on_threads(2, [&](const Communicator& host) {
    const Cuda cuda = with_own_stream(Cuda({.device = host.rank()}));
    body(with_nccl(host, cuda), cuda);
  });
}

/// Queues a sum over the ranks.
inline FloatsOn<Cuda> summed(const Communicator& world, const Cuda& cuda, Index count = 1) {
  const auto numbers = FloatsOn<Cuda>::zeros({count}, cuda);
  detail::all_reduce(cuda, world, detail::ref_of(numbers));
  return numbers;
}

inline void check_each_has(const Strings& errors, const char* words) {
  for (const std::string& error : errors) CHECK(doctest::String(error.c_str()) == doctest::Contains(words));
}

TEST_CASE("NCCL's errors are thrown on every rank, with its own words and with the group ended") {
  check_each_has(on_threads(2, [](const Communicator& host) { with_nccl(host, Cuda{}); }),
                 "NCCL: cannot join the ranks, which need a GPU each: invalid usage; see the emulator");

  const auto use_other_device = [](const Communicator& world, const Cuda& cuda) {
    if (world.rank() == 1) return world.barrier();
    const std::shared_ptr<void> memory = cuda.allocate(4);
    const std::vector<Message> messages(2, {memory.get(), 4});
    const Cuda other = with_own_stream(Cuda({.device = 1}));
    CHECK_THROWS(detail::DeviceCollectives{world}.all_to_all(messages, messages, other.stream()));
    CHECK(ncclGroupEnd() == ncclInvalidUsage);
    world.barrier();
  };
  check_each_has(with_two_gpus(use_other_device), "NCCL: cannot queue an all-to-all: invalid argument");
}

TEST_CASE("a sharded step keeps to its budget of waits, however many tables are replicated") {
  const auto waits_with = [](const PlannerOptions& options) {
    std::int64_t waits = 0;
    const Strings errors = with_two_gpus([&](const Communicator& world, const Cuda& cuda) {
      const auto model = runtime::ClickLoss<Cuda>::make(cuda);
      TrainPipeline pipeline(model, Optimizer<Cuda>(rule), {.sharding = Sharding(model, world, options, cuda)});
      const auto batch = to(runtime::batch_of(world.rank()), cuda);
      pipeline.step(batch);
      world.barrier();
      const emulator::Counters before = emulator::counters();
      world.barrier();
      pipeline.step(batch);
      world.barrier();
      if (world.rank() == 0) waits = (emulator::counters() - before).host_waits / 2;
      world.barrier();
    });
    REQUIRE(errors == no_errors);
    return waits;
  };
  CHECK(waits_with({.type = replicated}) <= 3);
  CHECK(waits_with({.type = row_wise}) <= 6);
}

TEST_CASE("a rank that throws or returns while the other is in a call ends the job, and does not wait in NCCL") {
  const Strings thrown = with_two_gpus([](const Communicator& world, const Cuda& cuda) {
    summed(world, cuda).to_vector();
    if (world.rank() == 0) throw std::runtime_error("a file is missing");
    world.barrier();
  });
  CHECK(thrown == Strings{"a file is missing", "rank 0 failed: an exception ended its use of NCCL"});

  const Strings returned = with_two_gpus([](const Communicator& world, const Cuda& /*cuda*/) {
    if (world.rank() == 1) world.barrier();
  });
  check_each_has({returned[1]}, "the ranks are in different collectives");
}

TEST_CASE("a wait behind NCCL throws if the other rank fails, a link does, or the timeout passes") {
  const auto abort_on_rank_0 = [](const Communicator& world, const Cuda& cuda) {
    if (world.rank() == 1) summed(world, cuda).to_vector();
    world.abort("the disk is gone");
    world.barrier();
  };
  check_each_has(with_two_gpus(abort_on_rank_0), "rank 0 failed: the disk is gone");

  for (const bool is_noticed : {true, false}) {
    const auto cut_link = [is_noticed](const Communicator& world, const Cuda& cuda) {
      const FloatsOn<Cuda> sums = summed(world, cuda, /*count=*/world.size() << 16);
      world.barrier();
      emulator::cut_nccl_links(is_noticed);
      if (!is_noticed) world.set_timeout(std::chrono::milliseconds(50));
      // On another stream, and with more than fits the pinned memory of a read.
      const Cuda other = with_own_stream(cuda);
      other.wait_for(cuda);
      (world.rank() == 0 ? sums : FloatsOn<Cuda>::zeros({1}, other)).to_vector();
    };
    check_each_has(with_two_gpus(cut_link), is_noticed ? "network error" : "timed out after 0.05 s");
  }
}

TEST_CASE("a thread that has selected the second device trains and serves there without ever selecting the first") {
  const Cuda second({.device = 1});
  const auto scope = device_scope(second);
  const emulator::Counters before = emulator::counters();
  {
    const Zoo<Cuda> model = to(deferred_zoo(), second);
    SparseDistPipeline pipeline(model, Optimizer<Cuda>(rule), {.sharding = Sharding(model, {}, mixed, second)});
    auto source = source_of(0, 2);
    while (pipeline.progress(source)) continue;
    const auto batch = runtime::batch_of(0);
    CapturedProgram(trace(runtime::ClickLoss<Cuda>::make(second), to(batch, second)), second).run<Tensor<float>>(batch);
  }
  CHECK((emulator::counters() - before).first_device_selections == 0);
  Cuda{}.synchronize();
  CHECK((emulator::counters() - before).first_device_selections > 0);
}

}  // namespace test::sharded
