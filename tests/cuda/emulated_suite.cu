// The suite on the emulator, and what only the emulator can see or arrange.

#include <emulator.hpp>

#include "tests/cuda/suite.cu"  // NOLINT(bugprone-suspicious-include)
// Then the cases that it leaves out.
#include "tests/cuda/nccl_cases.cuh"
#include "tests/cuda/stream_cases.cuh"

namespace test::emulated {

/// The cost of a compiled function's second run on a batch.
template <class Function>
emulator::Counters steady_cost(const Function& function, const Ids& example) {
  const IdsOn<Cuda> ids = to(example, Cuda{});
  const auto leaves = [function](const auto& /*parameters*/, const auto& batch) {
    return pytree::flatten(function(batch)).leaves;
  };
  const Program<Cuda> program = compile(on_cuda(trace_function(Tensor<float>{1}, leaves, example)));
  Workspace<Cuda> workspace;
  const auto run = [&] { program.run<std::vector<AnyTensor<Cuda>>>(workspace, ids); };
  run();
  return cost_of(run);
}

TEST_CASE("a program's steady state neither allocates nor waits, and a training step waits once") {
  const Stream stream;
  const auto model = ClickLoss<Cuda>::make({});
  const auto large = to(batch_of(0, 50), stream.cuda());
  const auto small = to(batch_of(1, 40), stream.cuda());
  const Differentiated<Cuda> program = differentiate(trace(model, large));
  Workspace<Cuda> workspace;
  Optimizer<Cuda> optimizer(Adam{});
  optimizer.step(program.run<FloatsOn<Cuda>>(workspace, large).gradients);

  Gradients<Cuda> gradients;
  const emulator::Counters run = cost_of([&] { gradients = program.run<FloatsOn<Cuda>>(workspace, small).gradients; });
  const emulator::Counters step = cost_of([&] { optimizer.step(gradients); });
  CHECK(run.kernel_launches > 0);
  CHECK(run.device_allocations + run.pinned_allocations + run.host_waits == 0);
  CHECK(step.device_allocations + step.pinned_allocations == 0);
  CHECK(step.host_waits == 1);
  CHECK(cost_of([&] { to(batch_of(2), stream.cuda()); }).host_waits == 0);
}

TEST_CASE("the ops that wait are those that the manual lists") {
  const Ids fixed = random_batch({"a", "b"}, {});
  const auto waits = [&](const auto& function) {
    const emulator::Counters cost = steady_cost(function, fixed);
    CHECK(cost.device_allocations == 0);
    return cost.host_waits > 0;
  };
  CHECK_FALSE(waits([]<class B>(const IdsOn<B>& ids) {
    const IdsOn<B> joined = IdsOn<B>::concat({IdsOn<B>::join({ids, ids}), IdsOn<B>::join({ids, ids}).permute({1, 0})});
    const auto bags = JaggedTensor<Index, B>::from_lengths(joined.values(), joined.lengths());
    return std::pair(bags.to_padded_dense(3), HashIds<B>{{"a", 3}}(ids));
  }));
  CHECK(waits([](const auto& ids) { return ids.permute({1}); }));
  CHECK(waits([](const auto& ids) { return ids.slice(1, 1); }));
}

TEST_CASE("a lookup of one format, and a regroup either way, is one launch beside that of its plan") {
  std::vector<EmbeddingBagConfig> tables = lookups::tables_of_every_kind();
  std::erase_if(tables,
                [](const auto& table) { return table.data_type != DataType::fp32 || table.embedding_dim % 4 != 0; });
  const EmbeddingBagCollection<Cuda> bags(tables);
  const IdsOn<Cuda> ids = to(random_batch({"a", "b"}, {}), Cuda{});
  KeyedTensor<float, Cuda> pooled;
  CHECK(cost_of([&] { pooled = bags(ids); }).kernel_launches == 2);
  const Keys reversed(
      Strings(std::reverse_iterator(pooled.keys().end()), std::reverse_iterator(pooled.keys().begin())));
  const detail::Regroup regroup({{pytree::traits<decltype(pooled)>::context(pooled)}, {{"all", reversed}}});
  CHECK(cost_of([&] { call(regroup, pooled.values()); }).kernel_launches == 2);
  CHECK(cost_of([&] { call(detail::ScatterColumns{regroup.plan()}, pooled.values()); }).kernel_launches == 2);
  CHECK(cost_of([&] { bags(to(random_batch({"a", "b"}, {.deduplicated = true}), Cuda{})); }).host_waits == 0);
}

TEST_CASE("a second device works whichever is current, and tensors of two do not mix") {
  const Cuda second({.device = 1});
  const auto model = ClickLoss<Cuda>::make(second);
  const auto reference = ClickLoss<Cpu>::make({});
  check_same(TrainPipeline(model, Optimizer<Cuda>(Sgd{1})).step(batch_of(0)),
             TrainPipeline(reference, Optimizer<>(Sgd{1})).step(batch_of(0)), reordering);
  check_same(to(model, Cuda{}), reference, reordering);
  CHECK_ERROR("expected tensors on one device, got devices 0 and 1", model(to(batch_of(0), Cuda{})));

  const EmbeddingBagCollection<Cuda> lenient(
      {{.name = "a", .num_embeddings = 1, .embedding_dim = 1, .bad_ids = BadIds::skip}}, {}, second);
  lenient(to(Ids::from_lengths({"a"}, {3}, {1}), second));
  CHECK(lenient.bad_id_count("a") == 1);
  int current = -1;
  CHECK((cudaGetDevice(&current) == cudaSuccess && current == 0));
}

TEST_CASE("a machine without a driver or a GPU is told so") {
  emulator::set_device_count_status(cudaErrorInsufficientDriver);
  CHECK_ERROR("Cuda: this machine has no NVIDIA driver", Cuda(CudaOptions{}));
  emulator::set_device_count_status(cudaErrorNoDevice);
  CHECK_ERROR("Cuda: this machine has no usable NVIDIA GPU", Cuda(CudaOptions{}));
  emulator::set_device_count_status(cudaSuccess);
}

}  // namespace test::emulated
