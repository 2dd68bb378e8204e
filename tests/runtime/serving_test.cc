#include <atomic>
#include <memory_resource>
#include <thread>

#include "tests/support/allocations.hpp"
#include "tests/support/probe.hpp"
#include "tests/support/ranker.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Its score is 2 · version², and is something else if a request mixes two versions' weights.
template <class B>
struct Versioned {
  EmbeddingBagCollection<B> bags;
  Linear<B> head;
  JAGREC_FIELDS(bags, head)

  FloatsOn<B> operator()(const IdsOn<B>& ids) const { return head(bags(ids).values()); }
};

Exported<> version(float number, const Keys& keys = {"a"}, Index outputs = 1) {
  auto bags = collection_t({"a"});
  bags.set_weight("t", matrix(5, Floats(10, number)));
  return trace(Versioned<Cpu>{bags, Linear<>::from_weights(matrix(outputs, Floats(2 * outputs, number)))},
               random_batch(keys, {}));
}

template <class T>
Tensor<T> borrowed(const Tensor<T>& tensor, const Cpu& cpu) {
  return Tensor<T>::borrow({tensor.data(), static_cast<std::size_t>(tensor.numel())}, cpu).reshape(tensor.shape());
}

/// Of a second pass over the batch sizes.
long allocations_when_warm(const std::function<void(std::size_t)>& request, std::size_t kinds) {
  const auto pass = [&] {
    for (std::size_t i = 0; i < kinds; ++i) request(i);
  };
  CHECK(count_allocations(pass) > 0);
  return count_allocations(pass);
}

}  // namespace

TEST_CASE("allocations are counted, be they by new or by malloc") {
  CHECK(count_allocations([] { Tensor<float>::empty({3}); }) == 2);
  void* volatile block = nullptr;
  CHECK(count_allocations([&] { block = std::malloc(9); }) == 1);
  std::free(block);
}

TEST_CASE("after warm-up a request over the caller's spans allocates nothing, whatever its products' sizes") {
  const Keys keys{"a", "b"};
  const EmbeddingBagCollection<> bags{{"a", 5, 150}, {"b", 5, 150}};
  const DLRM<> model(quantize(bags, DataType::int8), {3, {300, 150}, {4, 1}});
  std::vector<std::pair<Tensor<float>, Ids>> requests;
  for (const Index samples : {1, 140, 0, 7})
    requests.emplace_back(random_tensor({samples, 3}, 1), random_batch(keys, {samples}));
  const LiveProgram live(compile(trace(model, requests[0].first, requests[0].second)));
  for (const int threads : {1, 2}) {
    const Cpu cpu({.threads = threads});
    Workspace<> workspace;
    Tensor<float> scores;
    const auto serve = [&](std::size_t i) {
      const auto& [dense, ids] = requests[i];
      scores =
          live.run<Tensor<float>>(workspace, borrowed(dense, cpu),
                                  Ids::from_offsets(keys, borrowed(ids.values(), cpu), borrowed(ids.offsets(), cpu)));
    };
    CHECK(allocations_when_warm(serve, requests.size()) == 0);
    CHECK(scores == model(requests.back().first, requests.back().second));
  }
}

TEST_CASE("with a pool, neither do batches from lengths, variable batches or keyed results") {
  const auto bags = collection_t({"a", "b"});
  const Keys keys{"a", "b"};
  const Ids example = random_batch(keys, {.samples = 9, .deduplicated = true});
  const Tensor<Index> lengths = example.lengths();
  const Program<> program = compile(trace(bags, example));
  std::pmr::unsynchronized_pool_resource pool;
  const Cpu cpu({.memory = &pool});
  Workspace<> workspace;
  KeyedTensor<float> pooled;
  const auto serve = [&](std::size_t /*i*/) {
    const Ids ids = Ids::from_variable_batch(keys, borrowed(example.values(), cpu), borrowed(lengths, cpu),
                                             *example.stride_per_key_per_rank());
    pooled = program.run<KeyedTensor<float>>(workspace, ids.with_inverse_indices(*example.inverse_indices()));
  };
  CHECK(allocations_when_warm(serve, 2) == 0);
  CHECK(pooled == bags(example));
}

TEST_CASE("while versions are swapped, each request sees one whole, and a bad file leaves the last one serving") {
  const std::filesystem::path path = fresh_folder() / "model.safetensors";
  const Ids ids = Ids::from_lengths({"a"}, {3}, {1});
  LiveProgram live(compile(version(1)));
  constexpr int last = 12;
  std::atomic<int> served = 0;
  std::atomic<bool> saw_a_mix = false;
  const auto serve = [&] {
    Workspace<> workspace;
    for (float seen = 0; seen < last; ++served) {
      const float number = std::sqrt(live.run<Tensor<float>>(workspace, ids).item() / 2);
      if (number != std::round(number) || number < seen) saw_a_mix = true;
      seen = number;
    }
  };
  std::array<std::jthread, 3> servers{std::jthread(serve), std::jthread(serve), std::jthread(serve)};
  for (int number = 2; number <= last; ++number) {
    save(version(static_cast<float>(number)), path);
    const std::string whole = read_file(path);
    write_file(path, whole.substr(0, whole.size() - 70));
    CHECK_ERROR("cut short", live.publish(compile(load(path))));
    for (const int before = served; served < before + 5;) std::this_thread::yield();
    write_file(path, whole);
    const auto in_flight = live.current();
    CHECK(live.publish(compile(load(path))) == in_flight);
    CHECK(in_flight->run<Tensor<float>>(ids).item() == static_cast<float>(2 * (number - 1) * (number - 1)));
  }
  for (std::jthread& server : servers) server.join();
  CHECK(!saw_a_mix);
}

TEST_CASE("a program that could not serve the same requests is not published, unless forced") {
  LiveProgram live(compile(version(1, {"a", "b"})));
  CHECK_ERROR("at result, expected float32[?, 1] as in", live.publish(compile(version(2, {"a"}, 3))));
  CHECK_ERROR("at result, expected *", live.publish(compile(trace(collection_t({"a"}), random_batch({"a"}, {})))));
  CHECK_ERROR("at args.0.weights",
              live.publish(compile(trace(collection_t({"a"}), random_batch({"a"}, {.weighted = true})))));
  const Ids ids = Ids::from_lengths({"b", "a"}, {3}, {0, 1});
  CHECK(live.run<Tensor<float>>(ids).item() == 2);
  live.publish(compile(version(2, {"a"})));
  CHECK(live.run<Tensor<float>>(ids).item() == 8);
  live.publish(compile(version(2, {"a"}, 3)), {.check_interface = false});
  CHECK(live.run<Tensor<float>>(ids).size(1) == 3);
}

TEST_CASE("a program that allows fewer sizes is not published, and a swap can be undone") {
  const auto bounded = [](std::optional<Index> most) {
    return compile(trace(collection_t({"a"}), mark_dynamic(random_batch({"a"}, {}), {.samples{"batch", 0, most}})));
  };
  LiveProgram live(bounded(8));
  CHECK_ERROR("args.0.offsets, dimension 0, expected batch of 0 to 8", live.publish(bounded(4)));
  const auto first = live.publish(bounded(std::nullopt));
  CHECK(live.publish(*first) != first);

  const auto negate = [](const auto& x) { return -x; };
  LiveProgram any_size(compile(trace(negate, Tensor<float>{1, 2})));
  CHECK_ERROR("at args.0", any_size.publish(compile(trace(negate, mark_static(Tensor<float>{1, 2}, 0)))));
}

TEST_CASE(
    "a program whose weights allow fewer ids or shorter bags is not published, unless its input modules see to it") {
  const Ids ids = Ids::from_lengths({"uid"}, {0}, {1});
  const auto program = [&](Index rows, Index positions, Index buckets = 1 << 30, Index longest = 1 << 30) {
    const std::tuple parts(HashIds<>{{"uid", buckets}}, SelectKeys<>{renamed("uid", "a")},
                           TruncateBags<>{{"a", longest}},
                           FeatureProcessedEmbeddingBagCollection<>(
                               EmbeddingBagCollection<>({{"a", rows, 2}}, {.is_weighted = true}), {{"a", positions}}));
    const auto forward = [](const auto& model, const auto& batch) {
      const auto& [hash, select, truncate, bags] = model;
      return bags(truncate(select(hash(batch))));
    };
    return compile(trace_function(parts, forward, ids));
  };
  LiveProgram live(program(1000, 8));
  CHECK_ERROR("at key \"uid\", expected ids below 1000 as in the first program, got ids below 10",
              live.publish(program(10, 8)));
  CHECK_ERROR("expected bags of up to 8 as in the first program, got bags of up to 4", live.publish(program(1000, 4)));
  live.publish(program(2000, 9));
  live.publish(program(10, 4, 10, 4));
  CHECK(live.run<KeyedTensor<float>>(Ids::from_lengths({"uid"}, Ints(8, 999), {8})).values().size(0) == 1);

  live.publish(program(10, 4, 10, 4), {.check_interface = false});
  CHECK_ERROR("expected no limit as in", live.publish(program(1000, 4, 1001, 4)));
}

TEST_CASE("a table that throws for bad ids does not replace one that skips them") {
  const auto program = [](BadIds bad_ids) {
    const EmbeddingBagCollection<> bags({{"a", 5, 2, {}, Pooling::sum, DataType::fp32, bad_ids}});
    return compile(trace(bags, Ids::from_lengths({"a"}, {0}, {1})));
  };
  LiveProgram strict(program(BadIds::throw_error));
  strict.publish(program(BadIds::skip));
  LiveProgram lenient(program(BadIds::skip));
  CHECK_ERROR("expected no limit as in the first program, got ids below 5",
              lenient.publish(program(BadIds::throw_error)));
}

TEST_CASE("a hashed key stays within its table when batches are joined") {
  const auto program = [](Index rows) {
    const std::tuple parts(HashIds<>{{"b", rows}}, EmbeddingBagCollection<>({{"a", 5, 2}, {"b", rows, 2}}));
    const auto forward = [](const auto& model, const auto& first, const auto& second) {
      const auto& [hash, bags] = model;
      return bags(std::remove_cvref_t<decltype(first)>::concat({first, hash(second)}));
    };
    return compile(
        trace_function(parts, forward, Ids::from_lengths({"a"}, {0}, {1}), Ids::from_lengths({"b"}, {0}, {1})));
  };
  LiveProgram live(program(1000));
  live.publish(program(10));
  const auto pooled =
      live.run<KeyedTensor<float>>(Ids::from_lengths({"a"}, {4}, {1}), Ids::from_lengths({"b"}, {999}, {1}));
  CHECK(pooled.values().shape() == Shape{1, 4});
}

static_assert(!std::is_copy_constructible_v<Workspace<>>);
static_assert(![]<class Vector>(const Vector& /*tag*/) {
  return requires { Tensor<float>::borrow(Vector()); };
}(Floats()));
