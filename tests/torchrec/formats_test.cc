// An unpooled collection's metadata and trees' specs, read from and written as what record_formats.py recorded.

#include <jagrec/io/serialize.hpp>
#include <nlohmann/json.hpp>

#include "tests/support/batches.hpp"
#include "tests/torchrec/recording.hpp"

namespace formats_test {
namespace {

using namespace jagrec;
using test::Ids;
using Json = nlohmann::json;

constexpr const char* odd_name = R"(é "商品" \ 🙂)";

Json recorded_case(const std::string& name) { return test::case_named(test::read_recording("formats.jsonl"), name); }

Json list_state(const Dict<AnyTensor<>>& tensors) {
  Json state = Json::array();
  for (const auto& [path, tensor] : tensors) {
    state.push_back({path, test::text(tensor.dtype()), test::Ints(tensor.shape().begin(), tensor.shape().end())});
  }
  return state;
}

TEST_CASE("an unpooled collection's metadata describes TorchRec's module") {
  const EmbeddingConfig first{
      .name = "t", .num_embeddings = 10, .embedding_dim = 4, .feature_names = {"b", "a"}, .weight_init_min = -0.25F};
  const EmbeddingConfig second{
      .name = odd_name, .num_embeddings = 7, .embedding_dim = 4, .feature_names = {"a"}, .data_type = DataType::fp16};
  const EmbeddingCollection<> module{first, second};
  const Json recorded = recorded_case("unpooled");
  const auto read = deserialize<EmbeddingCollection<>>(recorded.at("metadata").dump());
  CHECK(pytree::spec(read) == pytree::spec(module));
  CHECK(list_state(state_dict(read)) == recorded.at("state_dict"));
  CHECK(Json::parse(serialize(module)) == recorded.at("metadata"));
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
