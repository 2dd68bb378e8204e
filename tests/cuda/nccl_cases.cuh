#pragma once

// For the emulator alone: two ranks that are threads, with a device each.

#include <array>
#include <emulator.hpp>
#include <jagrec/dist/nccl.cuh>

#include "tests/cuda/sharding_cases.cuh"

namespace test::sharded {

TEST_CASE("a model that is sharded over two GPUs trains as one CPU does, through NCCL") {
  const emulator::Counters before = emulator::counters();
  check_trains_as_one_cpu([](const Communicator& host) {
    const Cuda cuda = with_own_stream(Cuda({.device = host.rank()}));
    return std::pair(with_nccl(host, cuda), cuda);
  });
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

TEST_CASE("NCCL's errors are thrown with the group ended, and a failed job's communicator does not wait") {
  for (const std::string& error : on_threads(2, [](const Communicator& host) { with_nccl(host, Cuda{}); })) {
    CHECK(error == "NCCL: cannot join the ranks, which need a GPU each: invalid usage");
  }

  const std::array<Cuda, 2> devices{Cuda({.device = 0}), Cuda({.device = 1})};
  std::array<Communicator, 4> worlds;
  const auto join = [&](const Communicator& host) {
    for (const int first : {0, 2}) worlds[first + host.rank()] = with_nccl(host, devices[host.rank()]);
  };
  REQUIRE(on_threads(2, join) == no_errors);
  const auto waits_to_end = [](Communicator& world) {
    const emulator::Counters before = emulator::counters();
    world = {};
    return (emulator::counters() - before).host_waits > 0;
  };
  CHECK(waits_to_end(worlds[0]));
  worlds[1].abort("a test");
  CHECK_FALSE(waits_to_end(worlds[1]));

  const std::shared_ptr<void> memory = devices[0].allocate(4);
  const std::vector<Message> messages(2, {memory.get(), 4});
  const Cuda of_other_device = with_own_stream(devices[1]);
  CHECK_ERROR("NCCL: cannot queue an all-to-all: invalid argument",
              detail::DeviceCollectives{worlds[2]}.all_to_all(messages, messages, of_other_device.stream()));
  CHECK(ncclGroupEnd() == ncclInvalidUsage);
  CHECK_FALSE(waits_to_end(worlds[2]));
}

TEST_CASE("a thread that has selected the second device trains there without ever selecting the first") {
  const Cuda second({.device = 1});
  const auto scope = device_scope(second);
  const emulator::Counters before = emulator::counters();
  {
    const Zoo<Cuda> model = to(deferred_zoo(), second);
    SparseDistPipeline pipeline(model, Optimizer<Cuda>(rule), {.sharding = Sharding(model, {}, mixed, second)});
    auto source = source_of(0, 2);
    while (pipeline.progress(source)) continue;
  }
  CHECK((emulator::counters() - before).first_device_selections == 0);
  Cuda{}.synchronize();
  CHECK((emulator::counters() - before).first_device_selections > 0);
}

}  // namespace test::sharded
