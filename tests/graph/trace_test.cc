#include <atomic>
#include <jagrec/cpu/kernels.hpp>
#include <jagrec/graph/trace.hpp>
#include <jagrec/runtime/compile.hpp>
#include <memory_resource>
#include <thread>

#include "tests/support/batches.hpp"
#include "tests/support/probe.hpp"
#include "tests/support/user_op.hpp"

using namespace jagrec;
using namespace test;

namespace {

template <class B>
struct Towers {
  EmbeddingBagCollection<B> bags;
  KTRegroupAsDict<B> groups;
  JAGREC_FIELDS(bags, groups)

  auto operator()(const IdsOn<B>& ids) const {
    const auto towers = groups(bags(ids));
    return dot(towers["left"], towers["right"]);
  }
};

Towers<Cpu> towers(bool weighted = false) {
  return {EmbeddingBagCollection<>({{"t", 5, 3, {"a", "b"}}, {"u", 5, 6, {"c"}, Pooling::mean}}, {weighted}),
          {{"left", {"c"}}, {"right", {"b", "a"}}}};
}

class CountingResource : public std::pmr::memory_resource {
 public:
  int allocations = 0;

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    ++allocations;
    return std::pmr::new_delete_resource()->allocate(bytes, alignment);
  }
  void do_deallocate(void* block, std::size_t bytes, std::size_t alignment) override {
    std::pmr::new_delete_resource()->deallocate(block, bytes, alignment);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace

TEST_CASE("a graph prints as a table") {
  CHECK(text(trace(towers(), random_batch({"a", "b", "c"}, {})).graph()) ==
        "value  op                        type            from\n"
        "%0     parameter                 float32[5, 3]   bags.embedding_bags.t.weight\n"
        "%1     parameter                 float32[5, 6]   bags.embedding_bags.u.weight\n"
        "%2     input                     int64[?]        args.0.values\n"
        "%3     input                     int64[?]        args.0.offsets\n"
        "%4     embedding_bag_collection  float32[?, 12]  %2, -, %3, -, -, %0, %1 at bags\n"
        "%5     regroup                   float32[?, 6]   %4 at groups\n"
        "%6                               float32[?, 6]\n"
        "%7     dot                       float32[?]      %5, %6\n"
        "       output                    float32[?]      %7 as result");
}

TEST_CASE("a collection is one node however many tables it has, and tracing reads no data") {
  std::vector<EmbeddingBagConfig> tables(300);
  for (int i = 0; i < 300; ++i) tables[i] = {text("t", i), Index{1} << 40, 8};
  const auto bags = EmbeddingBagCollection<>::deferred(tables);
  const Exported<> exported = trace(bags, Ids::from_lengths(bags.output_keys(), Ints(300, -1), Ints(300, 1)));
  CHECK(ops_of(exported) == Strings{"embedding_bag_collection"});
  CHECK(exported.parameters().size() == 300);
  CHECK(text(exported.graph().types().back()) == "float32[?, 2400]");
  CHECK_ERROR("deferred embedding_bags.t0.weight", compile(exported));
}

TEST_CASE("a program equals eager execution at any batch size and key order") {
  for (const bool weighted : {false, true}) {
    for (const bool deduplicated : {false, true}) {
      const Towers<Cpu> model = towers(weighted);
      const Program<> program =
          compile(trace(model, random_batch({"a", "b", "c"}, {2, 5, 4, weighted, deduplicated}).permute({0, 1, 2})));
      Workspace<> workspace;
      for (const Index samples : {5, 0, 1, 40, 3}) {
        for (const Keys& keys : {Keys{"a", "b", "c"}, Keys{"c", "extra", "a", "b"}}) {
          const Ids ids = random_batch(keys, {samples, 5, 4, weighted, deduplicated, static_cast<unsigned>(samples)});
          CHECK(program.run<Tensor<float>>(ids).to_vector() == model(ids).to_vector());
          CHECK(program.run<Tensor<float>>(workspace, ids).to_vector() == model(ids).to_vector());
        }
      }
    }
  }
}

TEST_CASE("a call that differs from the traced one is refused with the place where it does") {
  const Ids ids = random_batch({"a", "b", "c"}, {});
  const Program<> program = compile(trace(towers(), ids));
  using Result = Tensor<float>;
  CHECK_ERROR("at args.0, KeyedJaggedTensor: key \"c\" not found", program.run<Result>(ids.permute({0, 1})));
  CHECK_ERROR("at args.0.weights, expected none, got tensor",
              program.run<Result>(random_batch(ids.keys(), {.weighted = true})));
  CHECK_ERROR("at args.0.values, expected int64[?], got int32",
              program.run<Result>(random_batch<std::int32_t>(ids.keys(), {})));
  CHECK_ERROR("at args, expected 1 items, got 2", program.run<Result>(ids, ids));
  CHECK_ERROR("at result, expected tensor, got KeyedJaggedTensor", program.run<Ids>(ids));
  CHECK_ERROR("key \"a\", sample 0", program.run<Result>(Ids::from_lengths(ids.keys(), {9}, {1, 0, 0})));

  const Program<> scaled = compile(trace([](const auto& x, int factor) { return x * factor; }, matrix(1, {1, 2}), 3));
  CHECK(scaled.run<Result>(matrix(2, {1, 2, 3, 4, 5, 6}).columns(1, 2), 3).to_vector() == Floats{6, 9, 15, 18});
  CHECK_ERROR("at args.1, expected 3, got 4", scaled.run<Result>(matrix(1, {1, 2}), 4));
  CHECK_ERROR("at args.0, dimension 1, expected float32[?, 2], got float32[1, 1]",
              scaled.run<Result>(matrix(1, {1}), 3));
}

TEST_CASE("a keyed tensor is matched to the traced one by name") {
  const KeyedTensor<float> example({"a", "b"}, {1, 2}, matrix(1, {0, 0, 0}));
  const Program<> program =
      compile(trace([](const auto& keyed) { return std::pair(keyed["a"], keyed["b"]); }, example));
  using Result = std::pair<Tensor<float>, Tensor<float>>;
  const auto [a, b] = program.run<Result>(KeyedTensor<float>({"b", "a"}, {2, 1}, matrix(1, {7, 8, 9})));
  CHECK(a.to_vector() == Floats{9});
  CHECK(b.to_vector() == Floats{7, 8});
  CHECK_ERROR("width of 1 for \"a\", got 2",
              program.run<Result>(KeyedTensor<float>({"a", "b"}, {2, 1}, example.values())));
}

TEST_CASE("jagged operations trace, and their sizes follow the data") {
  const auto model = [](const auto& ids) {
    return std::tuple(ids.permute({1, 1, 0}), ids.split({1, 1})[1], ids["a"], ids.lengths());
  };
  for (const bool deduplicated : {false, true}) {
    const Program<> program =
        compile(trace(model, random_batch({"a", "b"}, {.weighted = true, .deduplicated = deduplicated})));
    const Ids ids = random_batch({"a", "b"}, {.samples = 6, .weighted = true, .deduplicated = deduplicated, .seed = 1});
    const auto print = [](const auto&... parts) { return text(parts...); };
    CHECK(std::apply(print, program.run<decltype(model(ids))>(ids)) == std::apply(print, model(ids)));
  }
}

TEST_CASE("the order of recording does not show in the graph, and unused nodes are dropped") {
  const auto forwards = [](const auto& x) {
    const auto left = exp(x);
    return left + tanh(x);
  };
  const auto backwards = [](const auto& x) {
    [[maybe_unused]] const auto unused = log(x);
    const auto right = tanh(x);
    return exp(x) + right;
  };
  std::string ops;
  for (const Node& node : trace(backwards, Tensor<float>()).graph().nodes()) ops += node.op + ' ';
  CHECK(ops == "exp tanh add ");
  CHECK(trace(backwards, Tensor<float>()).graph() == trace(forwards, Tensor<float>()).graph());
}

TEST_CASE("a shared table is one parameter, and a program follows its weights") {
  Towers<Cpu> model{{{"t", 5, 2, {"a"}}, {"u", 5, 2, {"b"}}}, {{"left", {"a"}}, {"right", {"b"}}}};
  const Tensor<float> table = table_t();
  model.bags.set_weight("t", table);
  model.bags.set_weight("u", table);
  const Ids ids = Ids::from_lengths({"a", "b"}, {0, 1}, {1, 1});
  const Exported<> exported = trace(model, ids);
  CHECK(exported.parameters().size() == 1);
  const Program<> program = compile(exported);
  table.mutable_data()[0] = 100;
  CHECK(program.run<Tensor<float>>(ids).item() == 100 * 2 + 10 * 20);
}

TEST_CASE("a long chain runs in two buffers, which a workspace keeps") {
  const auto chain = [](auto x) {
    for (int i = 0; i < 1001; ++i) x = -x;
    return x;
  };
  CountingResource memory;
  const Tensor<float> x = to(Tensor<float>{1, 2}, Cpu({.memory = &memory}));
  const Program<> program = compile(trace(chain, x));
  Workspace<> workspace;
  for (int run = 0; run < 3; ++run) CHECK(program.run<Tensor<float>>(workspace, x).to_vector() == Floats{-1, -2});
  CHECK(workspace.bytes() == 2 * 256 + 2 * Index{sizeof(float)});  // Aligned in the arena, and then the result.
  CHECK(memory.allocations == 0);
}

TEST_CASE("a result is the caller's own without a workspace, and may be fed back with one") {
  const Program<> program = compile(
      trace([](const auto& x) { return concat({x.columns(1, 1), x.columns(0, 1)}) * 2 + x; }, matrix(1, {0, 0})));
  const auto first = program.run<Tensor<float>>(matrix(1, {1, 2}));
  program.run<Tensor<float>>(matrix(1, {8, 9}));
  CHECK(first.to_vector() == Floats{5, 4});
  Workspace<> workspace;
  CHECK(program.run<Tensor<float>>(workspace, program.run<Tensor<float>>(workspace, matrix(1, {1, 2}))).to_vector() ==
        Floats{13, 14});
}

TEST_CASE("threads share one program") {
  const Towers<Cpu> model = towers();
  const Program<> program = compile(trace(model, random_batch({"a", "b", "c"}, {})));
  const Cpu cpu({.threads = 2});
  std::atomic<int> correct = 0;
  {
    std::vector<std::jthread> threads(3);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        Workspace<> workspace;
        for (unsigned seed = 0; seed < 5; ++seed) {
          const Ids ids = to(random_batch({"b", "c", "a"}, {.samples = 3000, .seed = seed}), cpu);
          correct += program.run<Tensor<float>>(workspace, ids).to_vector() == model(ids).to_vector() ? 1 : 0;
        }
      });
    }
  }
  CHECK(correct == 3 * 5);
}

TEST_CASE("a user's op runs eagerly and traces as one node") {
  const auto model = [](const auto& x) { return acme::scaled_square(x, 3); };
  CHECK(model(Tensor<float>{2}).item() == 12);
  const Exported<> exported = trace(model, Tensor<float>());
  CHECK(ops_of(exported) == Strings{"acme.scaled_square"});
  CHECK(compile(exported).run<Tensor<float>>(Tensor<float>{1, 2}).to_vector() == Floats{3, 12});
}

TEST_CASE("shape errors and tensors of another trace are found while tracing") {
  CHECK_ERROR("dot: expected", trace([](const auto& x) { return dot(x, x.columns(0, 1)); }, matrix(1, {1, 2})));
  Tensor<float, Traced<Cpu>> leaked;
  CHECK_ERROR("tensor of this trace", trace([&](const auto& x) { return x + leaked; }, Tensor<float>()));
  trace([&](const auto& x) { return leaked = x; }, Tensor<float>());
  CHECK_ERROR("tensor of this trace", trace([&](const auto& x) { return x + leaked; }, Tensor<float>()));
}
