#include "tests/support/probe.hpp"
#include "tests/support/ranker.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Spells a graph as one expression.
struct Speller {
  using Value = std::string;

  static std::vector<Value> spell(const std::string& name, std::span<const Value> operands, std::size_t outputs) {
    std::string list;
    for (const Value& operand : operands) list += (list.empty() ? "" : " ") + (operand.empty() ? "-" : operand);
    return std::vector<Value>(outputs, text(name, '(', list, ')'));
  }

  static std::vector<Value> call(const Node& node, std::span<const Value> operands) {
    return spell(node.op, operands, node.outputs.size());
  }
};

struct LeafSpeller : Speller {
  using Speller::call;

  static std::vector<Value> call(const LeafCall& leaf, std::span<const Value> operands) {
    return spell(leaf.path, operands, leaf.outputs.size());
  }
};

/// A leaf of two nodes, one of them another leaf.
template <class B>
struct Squashed {
  static constexpr std::string_view leaf_name = "test.Squashed";
  EmbeddingBagCollection<B> bags;
  JAGREC_FIELDS(bags)

  auto operator()(const IdsOn<B>& ids) const {
    return as_leaf(*this, std::tie(ids), [&] { return tanh(bags(ids).values()); });
  }
};

Exported<> traced_squashed() {
  const auto twice = [](const auto& model, const auto& ids) { return -model(ids); };
  return trace_function(Squashed<Cpu>{collection_t({"a"})}, twice, random_batch({"a"}, {}));
}

}  // namespace

TEST_CASE("a tracer gets each node, or if it asks, each leaf whole with TorchRec's six slots") {
  const Graph graph = through_a_file(traced_squashed()).graph();
  Speller nodes;
  CHECK(replay(graph, nodes, {"t"}, {"values", "offsets"}) ==
        Strings{"negate(tanh(embedding_bag_collection(values - offsets - - t)))"});
  LeafSpeller leaves;
  CHECK(replay(graph, leaves, {"t"}, {"values", "offsets"}) == Strings{"negate(parameters(values - - offsets - - t))"});
  CHECK_ERROR("replay: expected 2 values for the inputs, got 1", replay(graph, nodes, {"t"}, {"values"}));
}

TEST_CASE("tracing leaves a model untouched, and a regroup that has seen no batch exports") {
  const Ranker<Cpu> model = ranker();
  const Ranker<Cpu> before = clone(model);
  const RankerBatch batch;
  const Exported<> traced = batch.trace(model);
  CHECK(allclose(model, before, {0, 0}));
  CHECK(batch.through(compile(traced, {.fuse = false})) == batch.through(before));
  CHECK(batch.through(model) == batch.through(before));
}

TEST_CASE("a graph prints for Graphviz") {
  CHECK(to_dot(traced_squashed().graph()) == R"(digraph model {
  node [shape=box, style=filled, fontname=Helvetica, fontsize=11];
  n1 [label="args.0.values\nint64[?]", fillcolor="#e3edf7", style="filled,rounded"];
  n2 [label="args.0.offsets\nint64[?]", fillcolor="#e3edf7", style="filled,rounded"];
  n3 [label="parameters.bags.embedding_bags.t.weight", shape=note, fillcolor="#f2f2f2", fontsize=9];
  n4 [label="embedding_bag_collection\nat parameters\nfloat32[?, 2]", fillcolor="#fde9c9"];
  n1 -> n4;
  n2 -> n4;
  n3 -> n4;
  n5 [label="tanh\nat parameters\nfloat32[?, 2]", fillcolor="#fde9c9"];
  n4 -> n5;
  n6 [label="negate\nfloat32[?, 2]", fillcolor=white];
  n5 -> n6;
  n7 [label="result", fillcolor="#e4f3e1", style="filled,rounded"];
  n6 -> n7;
}
)");
}

TEST_CASE("users' names cannot break a table's rows or a Graphviz label") {
  const EmbeddingBagCollection<> bags{{"a\"];\\N&lt;\n", 5, 2, {"a"}}};
  const Graph graph = trace(bags, random_batch({"a"}, {})).graph();
  CHECK(to_dot(graph).c_str() == doctest::Contains(R"("embedding_bags.a\"];\\N&amp;lt;\\x0a.weight")"));
  CHECK(text(graph).c_str() == doctest::Contains(R"(embedding_bags.a"];\N&lt;\x0a.weight)"));
}
