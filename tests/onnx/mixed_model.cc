// usage: mixed_model FOLDER
// Saves a model with what DLRM lacks as FOLDER/mixed.safetensors, and one that ONNX cannot express as
// FOLDER/permuting.safetensors. Prints a line of JSON for each of several batches: the first model's inputs and
// results, by path.

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <iostream>
#include <jagrec/jagrec.hpp>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <tuple>
#include <vector>

namespace {

using jagrec::Cpu;
using jagrec::Index;
template <class B>
using Floats = jagrec::Tensor<float, B>;
template <class B>
using Ids = jagrec::KeyedJaggedTensor<std::int32_t, B>;

template <class B>
struct Mixed {
  jagrec::TruncateBags<B> recent;
  jagrec::EmbeddingBagCollection<B> bags;
  jagrec::KTRegroupAsDict<B> regroup;
  jagrec::EmbeddingCollection<B> sequences;
  Floats<B> weight;
  JAGREC_FIELDS(recent, bags, regroup, sequences, weight)

  auto operator()(const Floats<B>& x, const Ids<B>& fixed, const Ids<B>& variable) const {
    const auto groups = regroup(bags(recent(variable)));
    const Floats<B> y = bags(fixed).values().columns(2, 4);
    const std::vector<Floats<B>> dense{
        x,
        jagrec::concat({-x, jagrec::tanh(y), jagrec::exp(x), jagrec::sqrt(jagrec::abs(y)), groups["left"]}),
        jagrec::minimum(x * y - x / 3, 0.25),
        jagrec::maximum(x, -std::numeric_limits<float>::infinity()),
        jagrec::linear(y, weight).reshape({jagrec::dynamic, 2, 1}),
        jagrec::cast<float>(jagrec::cast<double>(jagrec::dot(x, y))),
        jagrec::pairwise_interaction(x, y),
        jagrec::pairwise_interaction(x, y.columns(0, 0)),
        jagrec::sum(x * x),
        jagrec::mse_loss(x, y),
        jagrec::binary_cross_entropy_with_logits(x * 200, jagrec::sigmoid(y))};
    return std::tuple(groups, sequences(fixed), dense);
  }
};

template <class B>
struct Permuting {
  Floats<B> unused;
  JAGREC_FIELDS(unused)

  auto operator()(const Ids<B>& ids) const { return ids.permute({1, 0}); }
};

Floats<Cpu> waves(Index count) {
  std::vector<float> elements(count);
  for (Index i = 0; i < count; ++i) elements[i] = std::sin(static_cast<float>(i + count));
  return elements;
}

/// Weighted bags of up to three ids below 12, drawn from so few that some repeat.
Ids<Cpu> make_ids(Index samples) {
  std::vector<Index> lengths;
  std::vector<std::int32_t> values;
  for (Index bag = 0; bag < 2 * samples; ++bag) {
    lengths.push_back((bag + samples) % 4);
    for (Index i = 0; i < lengths.back(); ++i) values.push_back(static_cast<std::int32_t>((5 * bag + 7 * i) % 12));
  }
  std::vector<float> weights;
  weights.reserve(values.size());
  for (const std::int32_t id : values) weights.push_back(static_cast<float>(id + 1) / 8);
  return Ids<Cpu>::from_lengths({"a", "b"}, values, lengths).with_weights(weights);
}

auto make_arguments(Index samples) {
  return std::tuple(waves(4 * samples).reshape({samples, 4}), make_ids(samples), make_ids(samples).deduplicate());
}

nlohmann::json to_json(const auto& tree, const std::string& root) {
  const auto flat = jagrec::pytree::flatten(tree);
  const std::vector<std::string> paths = flat.spec.leaf_paths(root);
  nlohmann::json tensors;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const jagrec::AnyTensor<>& tensor = flat.leaves[i];
    std::vector<std::uint8_t> bytes(tensor.type().bytes());
    tensor.copy_to(bytes.data());
    tensors[paths[i]] = {{"dtype", enum_names(tensor.dtype())[static_cast<std::size_t>(tensor.dtype())]},
                         {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                         {"bytes", bytes}};
  }
  return tensors;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 1;
  const std::filesystem::path folder = argv[1];
  using jagrec::DataType;
  const Mixed<Cpu> model{.recent{{"a", 2, jagrec::Keep::last}},
                         .bags = jagrec::EmbeddingBagCollection<>(
                             {{.name = "a", .num_embeddings = 12, .embedding_dim = 4, .data_type = DataType::fp16},
                              {.name = "b",
                               .num_embeddings = 9,
                               .embedding_dim = 8,
                               .data_type = DataType::int8,
                               .bad_ids = jagrec::BadIds::skip}},
                             {.is_weighted = true}),
                         .regroup{{"left", {"b"}}, {"right", {"b", "a"}}},
                         .sequences{{.name = "a", .num_embeddings = 12, .embedding_dim = 3}},
                         .weight = waves(8).reshape({2, 4})};

  const auto [x, fixed, variable] = make_arguments(3);
  const jagrec::DynamicSize batch{"batch"};
  jagrec::save(jagrec::trace(model, mark_dynamic(x, 0, batch), mark_dynamic(fixed, {.samples = batch}),
                             mark_dynamic(variable, {.samples = batch, .values{"ids"}})),
               folder / "mixed.safetensors");
  jagrec::save(jagrec::trace(Permuting<Cpu>{}, fixed), folder / "permuting.safetensors");

  for (const Index samples : {0, 1, 2, 29}) {
    const auto arguments = make_arguments(samples);
    std::cout << nlohmann::json{to_json(arguments, "args"), to_json(std::apply(model, arguments), "result")} << '\n';
  }
}
