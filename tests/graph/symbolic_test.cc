// Symbolic sizes, constants in a forward, and graphs that are built by name.

#include <jagrec/jagrec.hpp>

#include "tests/support/batches.hpp"
#include "tests/support/probe.hpp"

using namespace jagrec;
using namespace test;

namespace {

Tensor<float> named_history(Index samples, Index length) {
  const Tensor<float> x = random_tensor({samples, length, 8}, 1);
  return mark_dynamic(mark_dynamic(x, 0, {.name = "batch"}), 1, {.name = "length"});
}

/// The sizes of a function's result. It also checks that one trace serves other sizes.
template <class Function>
std::string traced_sizes(const Function& function) {
  const auto model = [](const std::tuple<>& /*none*/, const auto& x) { return Function{}(x); };
  const Exported traced = trace_function(std::tuple(), model, named_history(2, 3));
  const Program program = compile(traced);
  for (const Tensor<float>& x : {named_history(1, 1), named_history(3, 4), named_history(5, 2)}) {
    CHECK(program.template run<AnyTensor<>>(x) == function(x));
  }
  return text(traced.graph().sizes(traced.graph().outputs().front()));
}

}  // namespace

TEST_CASE("sizes are followed through a graph") {
  CHECK(traced_sizes([](const auto& x) { return transpose(relu(x).reshape({x.size(0), x.size(1), 2, -1}), 1, 2); }) ==
        "[batch, 2, length, 4]");
  CHECK(traced_sizes([](const auto& x) { return x.reshape({x.size(0) * x.size(1), dynamic}); }) == "[batch*length, 8]");
  CHECK(traced_sizes([](const auto& x) { return x.reshape({4 * x.size(0), -1, 2}); }) == "[4*batch, length, 2]");
  CHECK(traced_sizes([](const auto& x) { return concat({x, sum(x, 1, {.keepdim = true})}, 1); }) ==
        "[batch, length+1, 8]");
  CHECK(traced_sizes([](const auto& x) { return matmul(x, transpose(x, 1, 2)) / x.size(1); }) ==
        "[batch, length, length]");
  CHECK(traced_sizes([](const auto& x) { return arange(x.size(1) - 1, x.backend()); }) == "[length-1]");
  CHECK(traced_sizes([](const auto& x) { return slice(x, 1, x.size(1) / 2); }) == "[batch, ?, 8]");
  CHECK(traced_sizes([](const auto& x) { return select(x, 1, -1); }) == "[batch, 8]");
  CHECK(traced_sizes([](const auto& x) { return topk(x, x.size(1), {.axis = 1}).values; }) == "[batch, length, 8]");
  CHECK(traced_sizes([](const auto& x) { return x.reshape({x.size(0), 1, x.size(1), 1, 2, 2, 1, 2}); }) ==
        "[batch, 1, length, 1, 2, 2, 1, 2]");
}

TEST_CASE("a size may come from a kernel's output") {
  const auto model = [](const std::tuple<>& /*none*/, const auto& bags) {
    const auto padded = bags.to_padded_dense();
    return padded * arange(padded.size(1), padded.backend());
  };
  const Program program = compile(trace_function(std::tuple(), model, JaggedTensor<Index>::from_lengths({1}, {1})));
  CHECK(program.run<Tensor<Index>>(JaggedTensor<Index>::from_lengths({5, 6, 7, 8}, {1, 3})).to_vector() ==
        Ints{0, 0, 0, 0, 7, 16});
  CHECK(program.run<Tensor<Index>>(JaggedTensor<Index>::from_lengths({}, {0, 0})).shape() == Shape{2, 0});
}

TEST_CASE("sizes that do not fit are refused when they are known") {
  const auto halves = [](const std::tuple<>& /*none*/, const auto& x) { return unflatten(x, 1, {2, x.size(1) / 2}); };
  const Program program = compile(trace_function(std::tuple(), halves, named_history(2, 4)));
  CHECK(program.run<Tensor<float>>(named_history(0, 4)).shape() == Shape{0, 2, 2, 8});
  CHECK_ERROR("cannot lay out the elements of [2, 3, 8]", program.run<Tensor<float>>(named_history(2, 3)));
  CHECK_ERROR("expected sizes of 0 or more", arange(-1));
  CHECK_ERROR("cannot divide 1 by 0", Dim(1) / 0);
  CHECK_ERROR("expected a size below 2^63", Dim(Index{1} << 62) * 2);
  CHECK_ERROR("at most 8 dimensions", unsqueeze(Tensor<float>::zeros({1, 1, 1, 1, 1, 1, 1, 1}), 0));
}

TEST_CASE("a long chain of symbolic sizes stays small") {
  const auto doubled = [](const std::tuple<>& /*none*/, auto x) {
    for (int i = 0; i < 200; ++i) x = concat({x, x}, 1);
    return x;
  };
  CHECK(text(trace_function(std::tuple(), doubled, named_history(1, 1)).graph()).size() < 100'000);
}

TEST_CASE("a size has at most 256 terms") {
  const auto repeated = [](const std::tuple<>& /*none*/, const auto& x) {
    Dim size = 1;
    for (int i = 0; i < 257; ++i) size = size * x.size(0);
    return arange(size, x.backend());
  };
  CHECK_ERROR("at most 256 terms", trace_function(std::tuple(), repeated, named_history(1, 1)));

  using List = Attribute::List;
  Attribute product(List{Attribute("size"), Attribute(Index{0}), Attribute(Index{0})});
  for (int i = 0; i < 9; ++i) product = Attribute(List{Attribute("*"), product, product});
  GraphBuilder builder(builtin_ops());
  const auto x = builder.input("x", named_history(1, 1));
  CHECK_ERROR("at most 256 terms", builder.call("jagrec.arange", {x}, {{"count", product}}));
}

TEST_CASE("a position, a remainder or an enumerator may be a size") {
  enum : std::uint8_t { heads = 2 };
  CHECK(traced_sizes([](const auto& x) { return select(x, 1, x.size(1) - 1); }) == "[batch, 8]");
  CHECK(traced_sizes([](const auto& x) { return x * (x.size(1) % 3); }) == "[batch, length, 8]");
  CHECK(traced_sizes([](const auto& x) { return x.reshape({dynamic, heads, 4}); }) == "[batch*length, 2, 4]");
}

TEST_CASE("an empty batch can be split into heads, and an empty history has no last item") {
  const auto model = [](const std::tuple<>& /*none*/, const auto& x) {
    return select(x.reshape({x.size(0), x.size(1), 4, dynamic}), 1, -1);
  };
  const Program program = compile(trace_function(std::tuple(), model, named_history(2, 3)));
  CHECK(program.run<Tensor<float>>(named_history(0, 3)).shape() == Shape{0, 4, 2});
  CHECK_ERROR("position -1 is out of range for axis 1", program.run<Tensor<float>>(named_history(2, 0)));
}

TEST_CASE("no gradient is sought through a detached tensor, or one that only gives its size") {
  const auto loss = []<class B>(const FloatsOn<B>& table, const Tensor<Index, B>& ids) {
    const auto ones = full({index_select(table, 0, ids).size(0), 1}, 1.0F, ids.backend());
    return sum(embedding(ids, detach(table)) * ones) + sum(table);
  };
  const Tensor<Index> ids{1, 1};
  const auto outcome = differentiate(trace_function(matrix(2, {1, 2}), loss, ids)).run<Tensor<float>>(ids);
  CHECK(outcome.gradients.values().front().to_dense() == matrix(2, {1, 1}));
}

TEST_CASE("a builder records the calls of leaf modules") {
  const Ids ids = Ids::from_lengths({"a"}, {1}, {1});
  GraphBuilder builder(builtin_ops());
  const auto bags = builder.parameters("bags", EmbeddingBagCollection<>{{"a", 5, 2}});
  const Exported model = builder.finish(bags(builder.input("ids", ids)));
  REQUIRE(model.graph().leaves().size() == 1);
  CHECK(model.graph().leaves().front().path == "bags");
}

TEST_CASE("a forward may make tensors of its own") {
  CHECK(traced_sizes([]<class B>(const FloatsOn<B>& x) { return searchsorted(FloatsOn<B>{-0.5F, 0, 0.5F}, x); }) ==
        "[batch, length, 8]");
  CHECK(traced_sizes([]<class B>(const FloatsOn<B>& x) { return exp(FloatsOn<B>{1, 2}).reshape({2, 1, 1, 1}) * x; }) ==
        "[2, batch, length, 8]");
  CHECK(traced_sizes([]<class B>(const FloatsOn<B>& x) {
          return expand(Tensor<bool, B>{true, false}, {x.size(0), 2});
        }) == "[batch, 2]");
  CHECK(traced_sizes([]<class B>(const FloatsOn<B>& x) { return index_select(x, 2, Tensor<Index, B>{7, 0}); }) ==
        "[batch, length, 2]");
}

TEST_CASE("a builder adds nodes by name, with defaults for their attributes") {
  const Linear<> layer(3, 2);
  const Tensor<float> x = random_tensor({4, 3}, 1);
  GraphBuilder builder(builtin_ops());
  const auto input = builder.input("dense", x);
  const auto weights = builder.parameters("layer", layer);
  const auto logits = builder.call("linear", {input, weights.weight(), *weights.bias()});
  const auto scores = builder.call("jagrec.softmax", logits).front();
  const auto totals = builder.call("sum", {scores}, {{"keepdim", Attribute(true)}}).front();
  CHECK_ERROR("a newer jagrec may have it", builder.call("jagrec.mish", logits));
  CHECK_ERROR("did you mean \"jagrec.softmax\"", builder.call("softmax", logits));
  CHECK_ERROR("expected the fields [axis], got [dim, axis]",
              builder.call("jagrec.softmax", logits, {{"dim", Attribute(Index{0})}}));
  CHECK_ERROR("axis 2 is out of range", builder.call("jagrec.softmax", logits, {{"axis", Attribute(Index{2})}}));
  CHECK_ERROR("expected 3 operands", builder.call("linear", logits));
  const Exported model = builder.finish(Dict<AnyTensor<Traced<Cpu>>>{{"scores", scores}, {"totals", totals}});
  CHECK_ERROR("has not finished", builder.call("relu", logits));

  CHECK(model.parameters().keys() == Keys{"layer.weight", "layer.bias"});
  CHECK(text(model.graph().nodes().back().attributes) == "{keepdim: true, axes: []}");
  const auto outputs = compile(model).run({{"args.dense", x}});
  CHECK(outputs["result.scores"].values() == softmax(layer(x), -1));
  CHECK(outputs["result.totals"].values().shape() == Shape{1, 1});
  CHECK(compile(model).run<Dict<Tensor<float>>>(x)["scores"] == softmax(layer(x), -1));
}

namespace {

/// Clang compiles these initializers for the traced type too, when it is in a tuple.
template <class B>
struct WithDefaults {
  EmbeddingBagCollection<B> bags{{"a", 5, 2}};
  EmbeddingCollection<B> rows{{"a", 5, 2}};
  PositionWeightedModuleCollection<B> positions{{"a", 4}};
  MLP<B> mlp{2, {2}};
  LowRankCrossNet<B> cross{2, {1, 1}};
  EmbeddingBag<B> bag{5, 2};
  FloatsOn<B> bias = FloatsOn<B>::zeros({2});
  JAGREC_FIELDS(bags, rows, positions, mlp, cross, bag, bias)

  FloatsOn<B> operator()(const FloatsOn<B>& x) const { return mlp(x) + bias + FloatsOn<B>::zeros({2}); }
};

}  // namespace

TEST_CASE("a model's fields may have default initializers, but its forward may make no weights") {
  const Sequential<WithDefaults<Cpu>, ReLU> model{{}, {}};
  const Tensor<float> x = random_tensor({3, 2}, 1);
  CHECK(compile(trace(model, x)).run<Tensor<float>>(x) == model(x));
  const auto makes_layer = []<class B>(const std::tuple<>& /*none*/, const FloatsOn<B>& y) {
    return Linear<B>(2, 1)(y);
  };
  CHECK_ERROR("keep modules in the model's fields", trace_function(std::tuple(), makes_layer, x));
}
