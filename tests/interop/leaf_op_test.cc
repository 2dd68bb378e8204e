#include "tests/support/probe.hpp"
#include "tests/support/ranker.hpp"
#include "tests/support/user_leaf.hpp"

using namespace jagrec;
using namespace test;

namespace {

using Slots = std::vector<AnyTensor<>>;

std::vector<TensorType> types_of(const Slots& tensors) {
  std::vector<TensorType> types;
  for (const AnyTensor<>& tensor : tensors) types.push_back(tensor.type());
  return types;
}

Slots slots_of(const pytree::Flattened<>& arguments) {
  Slots slots;
  auto leaf = arguments.leaves.begin();
  for (const bool is_present : detail::slots_of(arguments.spec)) slots.push_back(is_present ? *leaf++ : AnyTensor<>());
  return slots;
}

/// As a host does it: stores two strings and the weights, and later makes the op again from those alone.
void check_through_a_host(const LeafTable<>& table, const LeafOp<>& op, const pytree::Flattened<>& arguments,
                          const pytree::Flattened<>& result) {
  CAPTURE(op.name());
  Slots inputs = slots_of(arguments);
  CHECK(op.run(inputs) == result.leaves);
  inputs.insert(inputs.end(), op.parameters().values().begin(), op.parameters().values().end());
  const LeafOp<> again =
      table.make_op(op.metadata(), deserialize<pytree::Spec>(serialize(op.input_spec())), types_of(inputs));
  CHECK(again.run(inputs) == result.leaves);
  CHECK(again.output_spec() == result.spec);
  CHECK(again.parameters().keys() == op.parameters().keys());
  const std::vector<TensorType> inferred = again.infer(types_of(inputs));
  CHECK(std::ranges::equal(inferred, types_of(result.leaves), [](const TensorType& a, const TensorType& b) {
    return a.dtype == b.dtype && detail::may_equal(a.shape, b.shape);
  }));
}

template <class Module, class... Arguments>
void check_leaf(const Module& module, const Arguments&... arguments) {
  check_through_a_host(LeafTable<>().add<Module>(), LeafOp(module, arguments...),
                       pytree::flatten(std::tie(arguments...)), pytree::flatten(module(arguments...)));
  CHECK(pytree::spec(materialize(deserialize<Module>(serialize(module)))) == pytree::spec(module));
}

}  // namespace

TEST_CASE("every sparse module is one opaque op, which its metadata alone rebuilds") {
  const Ranker<Cpu> model = ranker();
  const RankerBatch batch({.deduplicated = true});
  check_leaf(model.plain, batch.ids);
  check_leaf(quantize(model.weighted, DataType::int8_fp32_scale), batch.scored);
  check_leaf(model.positional, batch.ids);
  check_leaf(KTRegroupAsDict<>{{"x", {"d", "a"}}}, std::vector{model.plain(batch.ids), batch.dense});
  check_leaf(PooledEmbeddingArch<>({{{"t", 5, 2, {"a"}}}, {{"u", 5, 3, {"w"}}}, {{"x", {"w", "a"}}}}), batch.ids,
             batch.scored);
  check_leaf(EmbeddingCollection<>{{"t", 5, 2, {"a", "b"}}}, batch.ids);
  check_leaf(PositionWeightedModule<>(Tensor<float>{4, 3, 2, 1}), batch.ids["a"]);
  check_leaf(PositionWeightedModuleCollection<>{{"b", 4}, {"a", 6}}, batch.ids);
  check_leaf(TruncateBags<>{{"a", 1}}, batch.ids);
  check_leaf(acme::Decay<Cpu>{Tensor<float>{0.5F}.reshape({})}, batch.scored);
}

TEST_CASE("a host's batch crosses as TorchRec's six slots, with int32 ids and lengths") {
  const std::string spec = R"({"treespec": [1, {"type": "builtins.tuple", "context": "null", "children_spec": [
      {"type": "torchrec.sparse.jagged_tensor.KeyedJaggedTensor", "context": "[\"b\", \"a\"]", "children_spec": [
        {"type": null, "context": null, "children_spec": []}, {"type": null, "context": null, "children_spec": []},
        {"type": null, "context": null, "children_spec": []}]}]}], "present": [true, false, true]})";
  const std::vector<TensorType> types{{DType::int32, {dynamic}}, {}, {DType::int32, {dynamic}}, {}, {}, {}};
  const LeafOp<> op = LeafTable<>().add<EmbeddingBagCollection<>>().make_op(serialize(collection_t({"a", "b"})),
                                                                            deserialize<pytree::Spec>(spec), types);
  CHECK(op.infer(types).front() == TensorType{DType::float32, {dynamic, 4}});
  CHECK(op.infer({{DType::int32, {9}}, {}, {DType::int64, {6}}, {}, {}, {}}).front().shape == Shape{3, 4});

  const Tensor<std::int32_t> values{4, 0, 1};
  const Tensor<std::int32_t> lengths{1, 2};
  CHECK(op.run({values, {}, lengths, {}, {}, {}, table_t()}).front() == matrix(1, {3, 30, 5, 50}));
  CHECK_ERROR("deferred", op.run({values, {}, lengths, {}, {}, {}}));
  CHECK_ERROR("expected 6 slots, then 1 parameters or none, got 2 inputs", op.run({values, lengths}));
  CHECK_ERROR("at args.0.lengths, expected a tensor, got none", op.run({values, {}, {}, lengths, {}, {}, table_t()}));
  CHECK_ERROR("at embedding_bags.t.weight, expected float32[5, 2], got float32[1, 2]",
              op.run({values, {}, lengths, {}, {}, {}, matrix(1, {1, 2})}));
  CHECK_ERROR("KeyedJaggedTensor", op.run({values, {}, Tensor<std::int32_t>{1, 1}, {}, {}, {}, table_t()}));
}

TEST_CASE("a regroup's conversion is part of its metadata") {
  const KTRegroupAsDict<> regroup{{"x", {"d"}}};
  const KeyedTensor<float> dense = RankerBatch().dense;
  const auto narrowed = [](const auto& module, const auto& keyed) { return module.template as<Float16>(keyed); };
  const LeafCall leaf = trace_function(regroup, narrowed, dense).graph().leaves().front();
  const LeafOp<> op =
      LeafTable<>().add<KTRegroupAsDict<>>().make_op(serialize(leaf), leaf.input_spec, {dense.values().type()});
  CHECK(op.run({dense.values()}).front() == regroup.as<Float16>(dense)["x"]);
  CHECK_ERROR("emb_dtype of float16, got one that gives float32; use as<T>",
              deserialize<KTRegroupAsDict<>>(serialize(leaf))(dense));
}

TEST_CASE("a module rebuilt from metadata has deferred weights, which start as its constructor's do") {
  const EmbeddingCollection<> tables{{"t", 5, 2}};
  const auto rebuilt = deserialize<EmbeddingCollection<>>(serialize(tables));
  CHECK(rebuilt.weight("t").is_deferred());
  CHECK(allclose(materialize(rebuilt), tables, {0, 0}));
  const acme::Decay<Cpu> decay{Tensor<float>{1, 2}};
  CHECK(materialize(deserialize<acme::Decay<Cpu>>(serialize(decay))).rate.to_vector() == Floats{0, 0});
}

TEST_CASE("damaged metadata and specs are refused") {
  using Bags = EmbeddingBagCollection<>;
  const auto with = [](const std::string& from, const std::string& to) {
    std::string json = serialize(ranker().plain);
    return json.replace(json.find(from), from.size(), to);
  };
  CHECK_ERROR("deserialize: JSON", deserialize<Bags>("{"));
  CHECK_ERROR("num_embeddings: Attribute: expected an integer, got the float 5",
              deserialize<Bags>(with("\"num_embeddings\":5", "\"num_embeddings\":5.0")));
  CHECK_ERROR("table \"t\": jagrec has no tables of INT2", deserialize<Bags>(with("FP32", "INT2")));
  CHECK_ERROR("table \"t\": pooling: key \"NONE\" not found", deserialize<Bags>(with("MEAN", "NONE")));
  CHECK_ERROR("expected 2 policies, got 1", deserialize<Bags>(with("\"skip\",", "")));
  CHECK_ERROR("at least 1 row", deserialize<Bags>(with("\"num_embeddings\":5", "\"num_embeddings\":0")));
  CHECK_ERROR("unknown module \"torchrec.modules.embedding_modules.EmbeddingBagCollection\"",
              LeafTable<>().make_op(with("", ""), {}, {}));

  const std::string slot = R"({"type": null, "context": null, "children_spec": []})";
  const auto read = [](const std::string& treespec, const std::string& present) {
    return deserialize<pytree::Spec>(text(R"({"treespec": )", treespec, R"(, "present": )", present, '}'));
  };
  CHECK(read("[1, " + slot + "]", "[true]").leaf_count() == 1);
  const std::string dict = R"([1, {"type": "builtins.dict", "context": "[\"a\", \"b\"]", "children_spec": [)";
  CHECK_ERROR("expected a dict with the children [a, b], got 1", read(dict + slot + "]}]", "[true]"));
  CHECK_ERROR("expected [1, node]", read("[2, " + slot + "]", "[true]"));
  CHECK_ERROR("to list its 1 slots, got 0", read("[1, " + slot + "]", "[]"));
  CHECK_ERROR("\"collections.deque\" not found",
              read(R"([1, {"type": "collections.deque", "context": "null", "children_spec": []}])", "[]"));
}

TEST_CASE("a spec keeps what torch's own types would lose") {
  const KeyedTensor<float> transposed({"a"}, {5}, table_t(), /*key_dim=*/0);
  const pytree::Spec spec =
      pytree::spec(std::tuple(transposed, acme::Decay<Cpu>{}, std::optional<Ids>(), 2.5, Dict<Ids>{{"k", Ids()}}));
  CHECK(deserialize<pytree::Spec>(serialize(spec)) == spec);
}
