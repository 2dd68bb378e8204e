#pragma once

// Imports a .pt2 archive, and then compiles and runs what it accepts. More archives may be put in the corpus.

#include <iterator>
#include <jagrec/pt2.hpp>

#include "tests/fuzz/model_target.hpp"
#include "tests/support/zip.hpp"

namespace fuzz::pt2 {

using namespace jagrec;

inline std::vector<std::string> seeds() {
  return {test::read_file("../dlrm.pt2"), test::ZipParts(test::read_file("../ranker.pt2")).bytes()};
}

inline void run(std::string_view input) {
  // Only the modules that the seeds have, which is quicker to compile.
  static const auto leaves = LeafTable<>()
                                 .add<EmbeddingBagCollection<>, FeatureProcessedEmbeddingBagCollection<>,
                                      PositionWeightedModuleCollection<>, KTRegroupAsDict<>>();
  test::write_file("model.pt2", std::string(input));
  const Exported<> imported = load_pt2("model.pt2", {.copy_weights = true, .leaves = leaves});
  if (attempt([&] { save(imported, model::scratch_file()); })) {
    must_succeed([&] { load(model::scratch_file()); });
  }
  model::compile_and_run(imported);
}

/// Changes one entry's JSON, mostly the graph's, and drops the checksums.
inline std::string mutate(std::string file, Random& random) {
  test::ZipParts parts(file);
  if (!parts.entries.contains("models/model.json")) return file;
  auto entry = std::next(parts.entries.begin(), static_cast<Index>(random() % parts.entries.size()));
  if (!entry->second.starts_with('{') || random() % 2 == 0) entry = parts.entries.find("models/model.json");
  entry->second = mutate_json(entry->second, random);
  return parts.bytes();
}

inline constexpr Target target{"pt2", seeds, run, mutate};

}  // namespace fuzz::pt2
