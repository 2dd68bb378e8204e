// Modules' metadata and trees' specs, read from and written as what record_formats.py recorded.

#include <fstream>
#include <jagrec/io/serialize.hpp>
#include <nlohmann/json.hpp>

#include "tests/support/batches.hpp"

namespace formats_test {
namespace {

using namespace jagrec;
using test::Ids;
using Json = nlohmann::json;

constexpr const char* odd_name = R"(é "商品" \ 🙂)";

Json recorded_case(const std::string& name) {
  std::ifstream file("tests/torchrec/formats.jsonl");
  for (std::string line; std::getline(file, line);) {
    if (Json recorded = Json::parse(line); recorded.at("name") == name) return recorded;
  }
  throw std::runtime_error("formats.jsonl has no case named " + name);
}

std::string recorded_metadata(const std::string& name) {
  return recorded_case(name).at("metadata").dump(-1, ' ', true);
}

Json list_state(const Dict<AnyTensor<>>& tensors) {
  Json state = Json::array();
  for (const auto& [path, tensor] : tensors) {
    state.push_back({path, test::text(tensor.dtype()), test::Ints(tensor.shape().begin(), tensor.shape().end())});
  }
  return state;
}

template <class Module>
void check_metadata(const std::string& name, const Module& module) {
  CAPTURE(name);
  CHECK(pytree::spec(deserialize<Module>(recorded_metadata(name))) == pytree::spec(module));
  CHECK(Json::parse(serialize(module)) == recorded_case(name).at("metadata"));
}

template <class Module>
void check_module(const std::string& name, const Module& module) {
  check_metadata(name, module);
  CAPTURE(name);
  CHECK(list_state(state_dict(deserialize<Module>(recorded_metadata(name)))) == recorded_case(name).at("state_dict"));
}

EmbeddingBagConfig table_of(const std::string& name, DataType data_type = DataType::fp32) {
  return {.name = name, .num_embeddings = 10, .embedding_dim = 4, .data_type = data_type};
}

TEST_CASE("a bag collection's metadata is read and written in TorchRec's schema") {
  check_module("bags", EmbeddingBagCollection<>{table_of("t")});
  check_module("weighted bags on meta", EmbeddingBagCollection<>::deferred({table_of("t")}, {.is_weighted = true}));
  const EmbeddingBagConfig half{.name = "u",
                                .num_embeddings = 7,
                                .embedding_dim = 3,
                                .feature_names = {"b", "a"},
                                .data_type = DataType::fp16,
                                .weight_init_min = -0.25F,
                                .weight_init_max = 0.1F};
  EmbeddingBagConfig mean = table_of(odd_name);
  mean.feature_names = {"a", odd_name};
  mean.pooling = Pooling::mean;
  mean.weight_init_max = 2;
  check_module("bags with every setting", EmbeddingBagCollection<>{half, mean});

  // TorchRec stores these as FP16, so its state_dict is not ours.
  check_metadata("bags of narrow types",
                 EmbeddingBagCollection<>{table_of("BF16", DataType::bf16), table_of("INT8", DataType::int8),
                                          table_of("INT4", DataType::int4)});

  const auto read = deserialize<EmbeddingBagCollection<>>(recorded_metadata("bags with every setting"));
  mean.pooling = Pooling::sum;
  CHECK(pytree::spec(read) != pytree::spec(EmbeddingBagCollection<>{half, mean}));
}

TEST_CASE("need_pos is dropped, and a data type that jagrec lacks is refused") {
  const auto read = [](const std::string& name) {
    return deserialize<EmbeddingBagCollection<>>(recorded_metadata(name));
  };
  CHECK(serialize(read("bags that need positions")) == serialize(read("bags")));
  CHECK_THROWS_WITH_AS(read("bags of a type that jagrec lacks"), doctest::Contains("INT2"), Error);
}

TEST_CASE("an unpooled collection's metadata describes TorchRec's module") {
  const EmbeddingConfig first{
      .name = "t", .num_embeddings = 10, .embedding_dim = 4, .feature_names = {"b", "a"}, .weight_init_min = -0.25F};
  const EmbeddingConfig second{
      .name = odd_name, .num_embeddings = 7, .embedding_dim = 4, .feature_names = {"a"}, .data_type = DataType::fp16};
  check_module("unpooled", EmbeddingCollection<>{first, second});
}

TEST_CASE("position weighting's metadata is read and written in TorchRec's schema") {
  using Position = PositionWeightedModule<>;
  using Processed = FeatureProcessedEmbeddingBagCollection<>;
  check_module("positions", Position(6));
  check_module("positions by key", PositionWeightedModuleCollection<>{{"b", 3}, {odd_name, 5}});

  EmbeddingBagConfig table = table_of("t");
  table.feature_names = {"b", "a"};
  const EmbeddingBagCollection<> bags({table}, {.is_weighted = true});
  check_module("processed by a collection", Processed(bags, PositionWeightedModuleCollection<>{{"b", 3}}));
  check_module("processed by a dict", Processed(bags, Dict<Position>({"b", "a"}, {Position(3), Position(5)})));

  Json parent_alone = recorded_case("processed by a dict").at("metadata");
  parent_alone.erase("children");
  CHECK_THROWS_WITH_AS(deserialize<Processed>(parent_alone.dump()), doctest::Contains("children"), Error);
}

TEST_CASE("a regroup's metadata is read and written in TorchRec's schema") {
  check_module("regroup", KTRegroupAsDict<>{{"y", {"b", "a"}}, {odd_name, {"a", odd_name}}});
  const std::vector<KeyGroup> groups{{"x", {"a"}}};
  check_module("regroup to FP32", KTRegroupAsDict<>(groups, DType::float32));
  check_module("regroup to FP16", KTRegroupAsDict<>(groups, DType::float16));
  check_module("regroup to BF16", KTRegroupAsDict<>(groups, DType::bfloat16));
}

/// A context is JSON in a string, where spaces and escapes may differ.
void parse_contexts(Json& node) {
  if (node.at("context").is_string()) node["context"] = Json::parse(node["context"].get<std::string>());
  for (Json& child : node.at("children_spec")) parse_contexts(child);
}

Json comparable_spec(const std::string& serialized) {
  Json spec = Json::parse(serialized);
  parse_contexts(spec.at("treespec").at(1));
  return spec;
}

/// What treespec_dumps wrote, to the letter, in jagrec's envelope.
std::string recorded_spec(const std::string& name) {
  const Json recorded = recorded_case(name);
  return test::text(R"({"treespec": )", recorded.at("treespec").get<std::string>(), R"(, "present": )",
                    recorded.at("present").dump(), '}');
}

/// Every integer as int64: TorchRec's strides are int32.
std::vector<AnyTensor<>> recorded_leaves(const std::string& name) {
  const Json recorded = recorded_case(name);
  std::vector<AnyTensor<>> leaves;
  for (const Json& leaf : recorded.at("leaves")) {
    const Shape shape(leaf.at("shape").get<test::Ints>());
    if (leaf.at("dtype") == "float32") {
      leaves.push_back(Tensor<float>(leaf.at("data").get<test::Floats>()).reshape(shape));
    } else {
      leaves.push_back(Tensor<Index>(leaf.at("data").get<test::Ints>()).reshape(shape));
    }
  }
  return leaves;
}

/// Torch's spec and leaves make `tree`, and that spec is written back as it came.
template <class Tree>
void check_read(const std::string& name, const Tree& tree) {
  CAPTURE(name);
  const auto spec = deserialize<pytree::Spec>(recorded_spec(name));
  CHECK(allclose(pytree::unflatten<Tree>(spec, recorded_leaves(name)), tree));
  CHECK(comparable_spec(serialize(spec)) == comparable_spec(recorded_spec(name)));
}

/// For a recording that fills the slots that jagrec does: offsets, and not lengths.
template <class Tree>
void check_tree(const std::string& name, const Tree& tree) {
  check_read(name, tree);
  CAPTURE(name);
  CHECK(comparable_spec(serialize(pytree::spec(tree))) == comparable_spec(recorded_spec(name)));
}

TEST_CASE("specs are read and written as torch's treespec_dumps writes them") {
  const Keys keys{"b", odd_name};
  const Tensor<Index> ids{7, 8, 9};
  const Tensor<Index> lengths{2, 0, 0, 1};
  const Tensor<float> weights{0.5F, 1, 2};

  const auto jagged = JaggedTensor<Index>::from_lengths(ids, lengths);
  check_tree("jagged", jagged);
  check_read("jagged from lengths", jagged);
  check_tree("weighted jagged", jagged.with_weights(weights));

  const Ids batch = Ids::from_lengths(keys, ids, lengths);
  check_tree("batch", batch);
  check_read("batch from lengths", batch);
  check_read("batch with offsets filled", batch);
  check_tree("weighted batch", batch.with_weights(weights));
  CHECK(comparable_spec(serialize(pytree::spec(batch))) != comparable_spec(recorded_spec("weighted batch")));

  const Ids variable = Ids::from_variable_batch(keys, ids, lengths, Tensor<Index>{3, 1}.reshape({2, 1}))
                           .with_inverse_indices(Tensor<Index>{2, 0, 0, 0}.reshape({2, 2}));
  check_tree("variable batch", variable);
  check_read("variable batch from lengths", variable);

  const KeyedTensor<float> keyed(keys, {2, 1}, weights.reshape({1, 3}));
  check_tree("keyed", keyed);
  check_tree("nest", std::tuple(Dict<Ids>({"z", odd_name}, {batch, batch}), std::vector{keyed, keyed}, weights,
                                std::optional<Tensor<float>>(), std::vector<Tensor<float>>()));
}

}  // namespace
}  // namespace formats_test
