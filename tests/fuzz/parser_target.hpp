#pragma once

// Reads JSON as a pytree spec and as each module's metadata. What is accepted must write and read back the same.

#include "tests/fuzz/json_mutator.hpp"
#include "tests/fuzz/model_target.hpp"
#include "tests/fuzz/target.hpp"

namespace fuzz::parsers {

using namespace jagrec;

inline std::vector<std::string> seeds() {
  std::set<std::string> texts{serialize(PositionWeightedModule<>(3))};
  for (const Exported<>& model : model::seed_models()) {
    texts.insert(serialize(model.graph().output_spec()));
    for (const LeafCall& leaf : model.graph().leaves()) {
      texts.insert({serialize(leaf), serialize(leaf.input_spec), serialize(leaf.output_spec)});
    }
  }
  return {texts.begin(), texts.end()};
}

inline void read_spec(std::string_view json) {
  const auto spec = deserialize<pytree::Spec>(json);
  require(std::ssize(spec.leaf_paths()) == spec.leaf_count() && !detail::text(spec, ' ').empty(),
          "each leaf has a path");
  std::string written;
  if (!attempt([&] { written = serialize(spec); })) return;
  must_succeed([&] {
    const auto again = deserialize<pytree::Spec>(written);
    require(again == spec && again.hash() == spec.hash(), "a spec reads back as it was written");
  });
}

template <class Module>
void read_module(std::string_view json, std::string_view name) {
  if (name != Module::leaf_name) return;
  const auto rewrite = [](std::string_view text) {
    return serialize(deserialize<Module>(text), {.for_torchrec = false});
  };
  const std::string written = rewrite(json);
  must_succeed([&] { require(rewrite(written) == written, "metadata reads back the same"); });
  attempt([&] { serialize_by_path(deserialize<Module>(json)); });
}

template <template <class> class... Modules>
void read_modules(std::string_view json, std::string_view name) {
  (read_module<Modules<Cpu>>(json, name), ...);
}

inline void run(std::string_view json) {
  const Attribute parsed = detail::parse_json(json);
  must_succeed([&] { require(detail::parse_json(detail::write_json(parsed)) == parsed, "JSON reads back the same"); });
  if (!parsed.is<Attribute::Record>() || !parsed.record().contains("typename")) return read_spec(json);
  read_modules<EmbeddingBagCollection, EmbeddingCollection, PooledEmbeddingArch, FeatureProcessedEmbeddingBagCollection,
               PositionWeightedModule, PositionWeightedModuleCollection, KTRegroupAsDict, HashIds, TruncateBags,
               FilterIds, SelectKeys, CrossFeatures, MapIds>(json, parsed["typename"].string());
}

inline constexpr Target target{"parsers", seeds, run, mutate_json};

}  // namespace fuzz::parsers
