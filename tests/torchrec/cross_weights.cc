// usage: cross_weights FOLDER FORMAT
// jagrec's half of quantized_test.py. It scores FOLDER/ids with TorchRec's quantized weights, and quantizes TorchRec's
// floats for TorchRec to score with.

#include <algorithm>
#include <filesystem>
#include <jagrec/jagrec.hpp>
#include <map>
#include <string>
#include <vector>

namespace cross_weights {

using namespace jagrec;

struct Positional {
  FeatureProcessedEmbeddingBagCollection<> bags;
  JAGREC_FIELDS(bags)
};

struct Model {
  EmbeddingBagCollection<> bags;
  EmbeddingCollection<> sequences;
  Positional positional;
  JAGREC_FIELDS(bags, sequences, positional)
};

/// As in quantized_test.py.
Model deferred_model(const std::vector<Index>& widths, Index rows, DataType format) {
  std::vector<EmbeddingBagConfig> tables;
  for (const Index width : widths) {
    const Pooling pooling = tables.size() % 2 == 0 ? Pooling::sum : Pooling::mean;
    tables.push_back({"t" + std::to_string(width), rows, width, {"a"}, pooling, format});
  }
  const auto weighted =
      EmbeddingBagCollection<>::deferred({{"p", rows, 12, {"a"}, Pooling::sum, format}}, {.is_weighted = true});
  return {EmbeddingBagCollection<>::deferred(tables),
          EmbeddingCollection<>::deferred({{"s", rows, 24, {"a"}, format}}),
          {{weighted, PositionWeightedModuleCollection<>{{"a", 4}}}}};
}

void run(const std::filesystem::path& folder, DataType format) {
  const auto given = read_state_dict(folder / "given.safetensors");
  const auto ids =
      KeyedJaggedTensor<Index>::from_lengths({"a"}, given["values"].as<Index>(), given["lengths"].as<Index>());
  const std::vector<Index> widths = given["widths"].as<Index>().to_vector();
  const Index rows = given["rows"].as<Index>().item();

  Model theirs = group_tables_by_pooling(deferred_model(widths, rows, format));
  load_state_dict(theirs, read_state_dict(folder / "theirs.safetensors"));
  const Dict<AnyTensor<>> outputs{{"bags", theirs.bags(ids).values()},
                                  {"sequences", theirs.sequences(ids)["a"].values()},
                                  {"positional", theirs.positional.bags(ids).values()}};
  write_state_dict(outputs, folder / "outputs.safetensors");

  Model floats = deferred_model(widths, rows, DataType::fp32);
  load_state_dict(floats, read_state_dict(folder / "floats.safetensors"));
  write_state_dict(state_dict(quantize(floats, format)), folder / "ours.safetensors", {.for_quantized_modules = true});
}

}  // namespace cross_weights

int main(int argc, char** argv) {
  using enum jagrec::DataType;
  const std::map<std::string, jagrec::DataType> formats{{"int8", int8}, {"int4", int4}, {"fp16", fp16}, {"fp32", fp32}};
  if (argc != 3) return 2;
  cross_weights::run(argv[1], formats.at(argv[2]));
}
