// What a plan does beyond running the nodes in order, and that none of it changes a result.

#include <jagrec/jagrec.hpp>

#include "tests/support/allocations.hpp"
#include "tests/support/batches.hpp"
#include "tests/support/probe.hpp"

using namespace jagrec;
using namespace test;

namespace {

using NoWeights = std::tuple<>;

/// The bytes of a workspace that has run `function` on `x`. It also checks the result.
template <class Function>
Index workspace_bytes(const Function& function, const Tensor<float>& x, const CompileOptions& options = {}) {
  const auto model = [](const NoWeights& /*none*/, const auto& input) { return Function{}(input); };
  Workspace workspace;
  CHECK(compile(trace_function(NoWeights{}, model, x), options).template run<Tensor<float>>(workspace, x) ==
        function(x));
  return workspace.bytes();
}

/// Gives what it was prepared with: its operand if that is a constant, and otherwise -1. Unprepared, it gives -2.
struct Witness {
  static constexpr std::string_view name = "acme.witness";

  static void infer(const Signature& types) { types.add_output({DType::float32, {}}); }

  static float prepare(const Cpu& /*cpu*/, std::span<const TensorRef> operands) {
    return operands[0].address != nullptr ? *operands[0].data<float>() : -1;
  }
};

void kernel(const Witness& /*op*/, const Cpu& /*cpu*/, const KernelCall& call) {
  *call.outputs[0].data<float>() = call.prepared != nullptr ? *static_cast<const float*>(call.prepared) : -2;
}

}  // namespace

TEST_CASE("views take no memory, even as results") {
  const Tensor<float> x = random_tensor({64, 1024}, 1);
  const Index one = x.type().bytes();
  CHECK(workspace_bytes([](const auto& y) { return unflatten(relu(y.reshape({dynamic, 8})), 1, {2, 4}); }, x) == one);
  CHECK(workspace_bytes([](const auto& y) { return sum(transpose(unsqueeze(slice(y, 0, 1), 0), 0, 1)); }, x) < 100);
  // A result never shares an input's memory, unless it is that input.
  CHECK(workspace_bytes([](const auto& y) { return flatten(y, 0); }, x) == one);
}

TEST_CASE("a view keeps its source alive, and two results never share memory") {
  const auto model = [](const NoWeights& /*none*/, const auto& x) {
    const auto view = flatten(slice(softmax(x, 1), 0, 1), 0);
    const auto other = softmax(softmax(x * 3, 0), 1);
    return std::vector{view * sum(other), other, flatten(other, 0)};
  };
  const Tensor<float> x = random_tensor({5, 7}, 1);
  const Program program = compile(trace_function(NoWeights{}, model, x));
  Workspace workspace;
  for (int run = 0; run < 2; ++run) {
    const auto results = program.run<std::vector<Tensor<float>>>(workspace, x);
    CHECK(results == model({}, x));
    CHECK(results[1].data() != results[2].data());
  }
}

TEST_CASE("values of any size share the arena") {
  const MLP<> mlp(64, {512, 256, 128, 64, 32});
  const Tensor<float> x = random_tensor({64, 64}, 1);
  const Program program = compile(trace(mlp, x));
  Workspace workspace;
  CHECK(program.run<Tensor<float>>(workspace, x) == mlp(x));
  CHECK(workspace.bytes() == 64 * (512 + 256 + 32) * 4);  // The two widest layers, and the result.
  const Tensor<float> fewer = x.rows(0, 9);
  CHECK(count_allocations([&] {
          program.run<Tensor<float>>(workspace, x);
          program.run<Tensor<float>>(workspace, fewer);
        }) == 0);
}

TEST_CASE("an arena never gives out memory that is in use") {
  std::mt19937 random(1);
  const auto allocate = [](Index bytes) { return Cpu{}.allocate(bytes); };
  detail::Arena arena;
  for (int run = 0; run < 20; ++run) {
    std::map<Index, std::span<char>> live;
    for (int step = 0; step < 200; ++step) {
      if (live.empty() || random() % 2 == 0) {
        const auto bytes = static_cast<std::size_t>(random() % 2000);
        const Index buffer = arena.take(static_cast<Index>(bytes), allocate);
        std::ranges::fill(live[buffer] = {static_cast<char*>(arena.address_of(buffer)), bytes},
                          static_cast<char>(buffer));
        continue;
      }
      const auto freed = std::next(live.begin(), static_cast<Index>(random() % live.size()));
      REQUIRE(std::ranges::count(freed->second, static_cast<char>(freed->first)) == std::ssize(freed->second));
      arena.remove_user(freed->first);
      live.erase(freed);
    }
    arena.grow(allocate);
    arena.reset();
  }
  CHECK(arena.bytes() < 100'000);
}

TEST_CASE("elementwise chains run as one step, and stay nodes of the graph") {
  const Tensor<float> x = random_tensor({64, 1024}, 1);
  const auto chain = [](const auto& y) { return where(y > 0.5F, tanh(y * 2 + 1), exp(-y)) / 3; };
  CHECK(workspace_bytes(chain, x) == x.type().bytes());
  CHECK(workspace_bytes(chain, x, {.fuse = false}) > 3 * x.type().bytes());
  const auto model = [](const NoWeights& /*none*/, const auto& y) { return exp(-y); };
  CHECK(ops_of(compile(trace_function(NoWeights{}, model, x))) == Strings{"negate", "exp"});
}

TEST_CASE("random elementwise graphs give the same bits fused as one by one") {
  const std::vector<Shape> shapes{{3, 1, 37}, {5, 37}, {5, 1}, {37}, {}, {3, 5, 37}};
  const auto compute = []<class B>(std::vector<FloatsOn<B>> values, unsigned seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < 40; ++i) {
      const FloatsOn<B> a = random() % 4 > 0 ? values.back() : values[random() % values.size()];
      const FloatsOn<B> b = values[random() % values.size()];
      const std::array choices{a + b,           tanh(a * b), b - sigmoid(a), where(a < b, a, b * 0.5F),
                               clamp(a, -1, b), a * a / 4};
      values.push_back(choices[random() % choices.size()]);
    }
    return std::vector{values.back(), values[values.size() / 2]};
  };
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::vector<Tensor<float>> inputs;
    inputs.reserve(shapes.size());
    for (const Shape& shape : shapes)
      inputs.push_back(random_tensor(shape, seed + static_cast<unsigned>(inputs.size())));
    GraphBuilder builder{OpTable<Cpu>()};
    const Program program = compile(builder.finish(compute(builder.input("", inputs), seed)));
    CHECK(program.run<std::vector<Tensor<float>>>(inputs) == compute(inputs, seed));
  }
}

TEST_CASE("a transpose is folded into the product that reads it") {
  const Tensor<float> x = random_tensor({3, 4000}, 1);
  const auto gram = [](const auto& y) { return matmul(y, transpose(y, 0, 1)); };
  CHECK(workspace_bytes(gram, x) + x.type().bytes() <= workspace_bytes(gram, x, {.fuse = false}));
}

TEST_CASE("constants are computed once, and an op is prepared with them, but not with weights") {
  const auto model = [](const auto& weight, const auto& x) {
    using Vector = std::remove_cvref_t<decltype(x)>;
    const auto constant = sum(exp(Vector({0, 0, 0}, x.backend())));
    return std::vector{call(Witness{}, constant).front(), call(Witness{}, weight).front(), call(Witness{}, x).front()};
  };
  const Tensor<float> x{5};
  const auto results = compile(trace_function(Tensor<float>{7}, model, x)).run<std::vector<Tensor<float>>>(x);
  CHECK(results[0].item() == 3);
  CHECK(results[1].item() == -1);
  CHECK(results[2].item() == -1);
  CHECK(call(Witness{}, x).front().as<float>().item() == -2);
}

TEST_CASE("a constant result is the caller's to write") {
  const auto model = [](const NoWeights& /*none*/, const auto& x) {
    return flatten(full({2, 2}, 4.0F, x.backend()), 0);
  };
  const Program program = compile(trace_function(NoWeights{}, model, Tensor<float>{1}));
  program.run<Tensor<float>>(Tensor<float>{1}).mutable_data()[0] = 0;
  CHECK(program.run<Tensor<float>>(Tensor<float>{1}).to_vector() == Floats{4, 4, 4, 4});
}

TEST_CASE("a training step applies each ReLU, and its gradient, in the product before it, with the same bits") {
  const MLP<> mlp(70, {130, 133, 3});
  const auto loss = [](const auto& layers, const auto& x) { return sum(square(layers(x))); };
  for (const Index rows : {0, 5, 70}) {
    const Tensor<float> x = random_tensor({rows, 70}, 1);
    const Exported<> graph =
        detail::BackwardPass<Cpu>(trace_function(mlp, loss, x), builtin_gradient_rules()).run().exported;
    using Result = std::pair<Tensor<float>, std::vector<Tensor<float>>>;
    Workspace workspace;
    std::vector<detail::StepTime> steps;
    detail::WorkspaceAccess::executor(workspace).time_steps(&steps);
    CHECK((compile(graph).run<Result>(workspace, x) == compile(graph, {.fuse = false}).run<Result>(x)));
    CHECK(std::ranges::count(steps, "linear + relu", &detail::StepTime::op) == 3);
    CHECK(std::ranges::count(steps, "jagrec.matmul + jagrec.gate", &detail::StepTime::op) == 2);
  }
}
