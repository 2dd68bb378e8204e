#pragma once

#include <jagrec/interop/dlpack.hpp>
#include <thread>

#include "tests/cuda/comparisons.cuh"
#include "tests/support/files.hpp"
#include "tests/support/ranker.hpp"
#include "tests/support/user_op.hpp"

namespace acme {

static __global__ void square_kernel(const float* x, float factor, float* y) {
  y[blockIdx.x] = factor * x[blockIdx.x] * x[blockIdx.x];
}

inline void kernel(const ScaledSquare& op, const jagrec::Cuda& cuda, const jagrec::KernelCall& call) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(call.outputs[0].shape.numel()));
  config.blockDim = dim3(1);
  config.stream = cuda.stream();
  REQUIRE(cudaLaunchKernelEx(&config, &square_kernel, call.operands[0].data<const float>(), op.factor,
                             call.outputs[0].data<float>()) == cudaSuccess);
}

}  // namespace acme

namespace test::runtime {

using namespace jagrec;

template <class B>
struct Batch {
  FloatsOn<B> dense;
  IdsOn<B> ids;
  FloatsOn<B> labels;
  JAGREC_FIELDS(dense, ids, labels)
};

inline Batch<Cpu> batch_of(unsigned seed, Index samples = 6, Index rows = 20) {
  std::mt19937 random(seed);
  Ints ids(4 * samples);
  for (Index& id : ids) id = static_cast<Index>(random() % rows);
  return {random_tensor({samples, 3}, seed), Ids::from_lengths({"a", "b"}, ids, Ints(2 * samples, 2)),
          random_tensor({samples}, seed + 1, 0, 1)};
}

/// Written once, for any backend.
template <class B>
struct ClickLoss {
  HashIds<B> hash;
  DLRM<B> dlrm;
  JAGREC_FIELDS(hash, dlrm)

  static ClickLoss make(const B& backend) {
    return {{{"a", 7}},
            {EmbeddingBagCollection<B>({{"a", 7, 4}, {"b", 20, 4}}, {}, backend), {3, {5, 4}, {6, 1}}, backend}};
  }

  FloatsOn<B> operator()(const Batch<B>& batch) const {
    return binary_cross_entropy_with_logits(dlrm(batch.dense, hash(batch.ids)), batch.labels);
  }
};

TEST_CASE("a model runs, trains, saves and serves with Cuda for Cpu") {
  const Stream stream;
  const auto model = ClickLoss<Cuda>::make(stream.cuda());
  const auto reference = ClickLoss<Cpu>::make({});
  const Batch<Cuda> batch = to(batch_of(0), stream.cuda());
  CHECK(trace(model, batch).graph() == trace(reference, batch_of(0)).graph());

  TrainPipeline pipeline(model, Optimizer<Cuda>(Sgd{0.5F}, RowWiseAdagrad{0.1F, 0.1F}));
  TrainPipeline expected(reference, Optimizer<>(Sgd{0.5F}, RowWiseAdagrad{0.1F, 0.1F}));
  for (unsigned seed = 1; seed < 6; ++seed) {
    check_same(pipeline.step(batch_of(seed, 3 * seed)), expected.step(batch_of(seed, 3 * seed)), reordering);
  }
  check_same(model, reference, reordering);
  CHECK_FALSE(allclose(reference, ClickLoss<Cpu>::make({})));

  const auto path = fresh_folder() / "model.safetensors";
  save(trace(model, batch), path);
  check_same(model(batch), compile(load(path)).run<Tensor<float>>(batch_of(0)), reordering);
  const Program<Cuda> served = compile(load<Cuda>(path, {.backend = stream.cuda()}));
  const Batch<Cuda> reordered{batch.dense, batch.ids.permute({1, 0}), batch.labels};
  CHECK(served.run<FloatsOn<Cuda>>(reordered) == model(batch));
  CHECK_ERROR("unknown op \"linear\"", load<Cuda>(path, {.ops = sparse_ops<Cuda>()}));
}

TEST_CASE("a state dict loads in place on a GPU, or into deferred tables there, and comes back as it went") {
  const Stream stream;
  const auto blank = [](const auto& backend, std::uint64_t seed) {
    const std::vector<EmbeddingBagConfig> tables{{"a", 5, 3}, {"b", 5, 12, {}, Pooling::sum, DataType::int8}};
    return EmbeddingBagCollection<std::remove_cvref_t<decltype(backend)>>::deferred(tables, {.seed = seed}, backend);
  };
  const EmbeddingBagCollection<> source = materialize(blank(Cpu{}, 1));
  const auto path = fresh_folder() / "weights.safetensors";
  write_state_dict(state_dict(to(source, stream.cuda())), path);

  EmbeddingBagCollection<Cuda> model = blank(stream.cuda(), 2);
  const EmbeddingBagCollection<Cuda> holder = materialize(model, stream.cuda());
  load_state_dict(model, read_state_dict(path), {.backend = stream.cuda()});
  CHECK(allclose(to(model, Cpu{}), source, {0, 0}));
  model = holder;
  CHECK_FALSE(allclose(to(holder, Cpu{}), source));
  load_state_dict(model, read_state_dict(path));
  CHECK(allclose(to(holder, Cpu{}), source, {0, 0}));
}

TEST_CASE("a regroup that was exported from the CPU before any batch runs on a GPU, fused or not") {
  const Stream stream;
  const RankerBatch batch({.samples = 5, .deduplicated = true});
  const Ranker<Cpu> model = ranker({{"x", {"w", "b", "p"}}, {"y", {"d", "a", "b"}}});
  const auto path = fresh_folder() / "ranker.safetensors";
  save(batch.trace(model), path);
  const Exported<Cuda> loaded = load<Cuda>(path, {.backend = stream.cuda()});
  for (int fuse = 0; fuse < 2; ++fuse) {
    const auto groups = compile(loaded, {fuse == 1})
                            .run<Dict<FloatsOn<Cuda>>>(to(batch.ids, stream.cuda()), to(batch.scored, stream.cuda()),
                                                       to(batch.dense, stream.cuda()));
    check_same(groups, batch.through(model), reordering);
  }
}

TEST_CASE("a leaf runs on a host's device memory, which crosses through DLPack") {
  const Stream stream;
  const Cuda& cuda = stream.cuda();
  const std::vector<TensorType> types{{DType::int64, {2}}, {}, {}, {DType::int32, {2}}, {}, {}};
  const pytree::Spec spec = pytree::spec(std::tuple(Ids::from_lengths({"a"}, {}, {})));
  const LeafOp<Cuda> op =
      LeafTable<Cuda>().add<EmbeddingBagCollection<Cuda>>().make_op(serialize(collection_t({"a"})), spec, types, cuda);
  const auto crossed = [&](const AnyTensor<>& tensor) { return from_dlpack(to_dlpack(to(tensor, cuda)), cuda); };
  const auto pooled =
      op.run({crossed(Tensor<Index>{0, 1}), {}, {}, crossed(Tensor<std::int32_t>{0, 2}), {}, {}, crossed(table_t())});
  CHECK(pooled.front().as<float>().to_vector() == Floats{3, 30});
  CHECK_ERROR("got device 0 of type 2", from_dlpack(to_dlpack(pooled.front())));
}

TEST_CASE("to() copies a tree at once, and keeps what it shares and freezes") {
  const Stream stream;
  const Tensor<float> numbers = matrix(2, {1, 2, 3, 4});
  const auto moved = to(std::vector{numbers, numbers, freeze(numbers.columns(1, 1)), Tensor<float>()}, stream.cuda());
  numbers.mutable_data()[1] = 99;
  CHECK(moved[0].to_vector() == Floats{1, 2, 3, 4});
  CHECK(moved[0].columns(1, 1).to_vector() == Floats{2, 4});
  CHECK(moved[2].to_vector() == Floats{2, 4});
  CHECK(moved[0].backend().stream() == stream.cuda().stream());
  CHECK(moved[0].data() == moved[1].data());
  CHECK((moved[2].is_frozen() && !moved[0].is_frozen()));
  CHECK(to(moved, stream.cuda())[0].data() == moved[0].data());
  CHECK(to(moved, Cuda{})[0].data() != moved[0].data());
  CHECK(to(moved, Cuda{})[0] == moved[0]);
}

TEST_CASE("copies that outgrow the staging memory arrive whole") {
  const Stream stream;
  std::vector<std::int32_t> numbers(5'000'001);
  std::vector<Tensor<std::int32_t, Cuda>> copies;
  for (int copy = 0; copy < 8; ++copy) {
    for (std::size_t i = 0; i < numbers.size(); i += 500'000) numbers[i] = copy + static_cast<int>(i);
    copies.push_back(to(Tensor<std::int32_t>::borrow(numbers), stream.cuda()));
  }
  for (int copy = 0; copy < 8; ++copy) {
    for (int i = 0; i < 5'000'001; i += 500'000) CHECK(copies[copy].rows(i, 1).item() == copy + i);
  }
}

TEST_CASE("tensors of different streams meet in an op, a program and an optimizer") {
  const Stream first;
  const Stream second;
  const FloatsOn<Cuda> sums =
      FloatsOn<Cuda>(Floats{1, 2}, first.cuda()) + FloatsOn<Cuda>(Floats{10, 20}, second.cuda()) * 2;
  second.cuda().synchronize();  // It frees the product.
  CHECK(sums.to_vector() == Floats{21, 42});
  const FloatsOn<Cuda> row = FloatsOn<Cuda>(Floats{3, 4, 5, 6}, second.cuda()).reshape({2, 2});
  CHECK(concat({sums.reshape({2, 1}), row.columns(0, 1), row.columns(1, 1)}).to_vector() == Floats{21, 3, 4, 42, 5, 6});

  const auto model = ClickLoss<Cuda>::make(first.cuda());
  const auto reference = ClickLoss<Cpu>::make({});
  TrainPipeline(model, Optimizer<Cuda>(Sgd{1})).step(to(batch_of(1), second.cuda()));
  TrainPipeline(reference, Optimizer<>(Sgd{1})).step(batch_of(1));
  check_same(model, reference, reordering);

  const Program<Cuda> program = compile(trace(model, to(batch_of(0), first.cuda())));
  Workspace<Cuda> workspace;
  for (const Stream* const stream : {&first, &second, &first}) {
    check_same(program.run<FloatsOn<Cuda>>(workspace, to(batch_of(2), stream->cuda())), reference(batch_of(2)),
               reordering);
  }
}

TEST_CASE("an optimizer may step on one stream and then another, and be destroyed at once") {
  const std::array<Stream, 2> streams;
  const auto model = ClickLoss<Cuda>::make({});
  const auto reference = ClickLoss<Cpu>::make({});
  const auto train = [](const auto& loss, const auto& first, const auto& second) {
    TrainPipeline pipeline(loss, Adagrad{0.1F, 0.1F});
    pipeline.step(to(batch_of(1), first));
    pipeline.step(to(batch_of(2), second));
  };
  train(model, streams[0].cuda(), streams[1].cuda());
  train(reference, Cpu{}, Cpu{});
  streams[0].cuda().synchronize();  // It frees whatever the optimizer kept there.
  check_same(model, reference, reordering);
}

TEST_CASE("threads with a stream each share a program") {
  const Program<Cuda> program = compile(trace(ClickLoss<Cuda>::make({}), to(batch_of(0), Cuda{})));
  const std::array<Stream, 3> streams;
  Floats losses(streams.size());
  const auto serve = [&](unsigned i) {
    Workspace<Cuda> workspace;
    for (int run = 0; run < 5; ++run)
      losses[i] = program.run<FloatsOn<Cuda>>(workspace, to(batch_of(i), streams[i].cuda())).item();
  };
  std::vector<std::thread> threads;
  threads.reserve(streams.size());
  for (unsigned i = 0; i < streams.size(); ++i) threads.emplace_back(serve, i);
  for (std::thread& thread : threads) thread.join();
  for (unsigned i = 0; i < streams.size(); ++i)
    CHECK(losses[i] == program.run<FloatsOn<Cuda>>(to(batch_of(i), Cuda{})).item());
}

TEST_CASE("a program with its backward pass is captured, and replayed on other data") {
  const Stream stream;
  const Cuda& cuda = stream.cuda();
  const auto model = ClickLoss<Cuda>::make({});
  const Batch<Cuda> inputs = to(batch_of(0), cuda);
  const Differentiated<Cuda> program = differentiate(trace(model, inputs));
  Workspace<Cuda> workspace;
  program.run<FloatsOn<Cuda>>(workspace, to(batch_of(0), cuda));  // The capture lets go of this batch.

  FloatsOn<Cuda> loss;
  Gradients<Cuda> gradients;
  const CudaGraph graph(cuda, [&] {
    const auto outcome = program.run<FloatsOn<Cuda>>(workspace, inputs);
    loss = outcome.result;
    gradients = outcome.gradients;
  });
  const auto replay_on = [&](const Batch<Cpu>& batch) {
    copy_into(inputs, batch);
    graph.replay();
  };
  replay_on(batch_of(1, 6, /*rows=*/999));
  CHECK_ERROR("EmbeddingBagCollection: key \"b\", sample 0", cuda.synchronize());
  for (const unsigned seed : {2, 3}) {
    replay_on(batch_of(seed));
    const auto expected = program.run<FloatsOn<Cuda>>(to(batch_of(seed), cuda));
    CHECK(loss == expected.result);
    for (const auto& [path, gradient] : gradients) CHECK(gradient.to_dense() == expected.gradients[path].to_dense());
  }
}

TEST_CASE("what cannot be captured says so, and leaves the capture valid") {
  const Stream stream;
  const Batch<Cuda> batch = to(batch_of(0), stream.cuda());
  const auto recent = trace(TruncateBags<Cuda>{{"a", 1}}, batch.ids);
  const Program<Cuda> program = compile(recent);
  Workspace<Cuda> workspace;
  program.run<IdsOn<Cuda>>(workspace, batch.ids);
  FloatsOn<Cuda> of_another_stream{1, 2};
  const CudaGraph graph(
      stream.cuda(),
      [&] {
        CHECK_ERROR("cannot allocate while the stream is being captured", relu(batch.dense));
        CHECK_ERROR("cannot wait for the device while", program.run<IdsOn<Cuda>>(workspace, batch.ids));
        CHECK_ERROR("cannot wait for the device while", batch.dense.to_vector());
        of_another_stream = {};
      },
      detail::EmptyGraph::allowed);
  graph.replay();  // It must hold no copy into the vector that was refused.
  CHECK_NOTHROW(stream.cuda().synchronize());
  CHECK_NOTHROW(Cuda{}.synchronize());
}

TEST_CASE("a user's op has a kernel of its own") {
  const Stream stream;
  const auto square = [](const auto& x) { return acme::scaled_square(x, 2); };
  const Exported<Cuda> model = trace_function(FloatsOn<Cuda>(Floats{1, -3}, stream.cuda()), square);
  CHECK(compile(model).run<FloatsOn<Cuda>>().to_vector() == Floats{2, 18});
}

TEST_CASE("a missing device and a failed allocation are errors, after which the backend works") {
  CHECK_ERROR("Cuda: expected a device from 0 to", Cuda({.device = 999}));
  CHECK_ERROR("got cudaStreamPerThread", Cuda({.stream = cudaStreamPerThread}));
  CHECK_ERROR("Cuda: cannot allocate 1125899906842624 bytes", Cuda{}.allocate(Index{1} << 50));
  CHECK(IdsOn<Cuda>::from_lengths({"a"}, {7, 8}, {0, 2}).offsets().to_vector() == Ints{0, 0, 2});
}

}  // namespace test::runtime
