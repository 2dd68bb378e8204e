#pragma once

// Modules' metadata where it leaves for TorchRec's JsonSerializer, or comes from it.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/leaf_traits.hpp"
#include "jagrec/io/torch_names.hpp"

namespace jagrec {

/// Who wrote a module's metadata. It matters for a BF16, INT8 or INT4 table, which TorchRec stores as FP16.
enum class MetadataWriter : std::uint8_t { jagrec, torchrec };

namespace detail {

/// Whether this is the metadata of a class of `torchrec.modules`.
inline bool describes(const Attribute& metadata, std::string_view module) {
  return metadata["typename"].string() == text("torchrec.modules.", module);
}

inline constexpr std::string_view torchrec_bags = "embedding_modules.EmbeddingBagCollection";

/// The metadata of a module's parts, by their paths within it.
inline Attribute::Record children_in(const Attribute& metadata) {
  return metadata.record().contains("children") ? metadata["children"].record() : Attribute::Record();
}

inline Attribute with_children(const Attribute& metadata, Keys paths, Attribute::List children) {
  if (children.empty()) return metadata;
  return with_field(metadata, "children", Attribute(Attribute::Record(std::move(paths), std::move(children))));
}

/// TorchRec writes a table's fields in one order, and jagrec sorts them. Any other order says nothing. A quantized
/// table is then taken at its word, since it refuses TorchRec's floats; a BF16 one would round them in silence.
inline MetadataWriter writer_of(const Attribute& table) {
  const Keys& fields = table.record().keys();
  if (fields == Keys{"num_embeddings", "embedding_dim", "name", "data_type", "feature_names", "weight_init_max",
                     "weight_init_min", "need_pos", "pooling"}) {
    return MetadataWriter::torchrec;
  }
  if (table["data_type"].string() == "BF16" && !std::ranges::is_sorted(fields)) {
    fail(text("table \"", table["name"], '"'),
         "cannot tell whether this BF16 is TorchRec's, which is stored as FP16, or jagrec's, since the fields are in "
         "the order of neither; give deserialize the option written_by");
  }
  return MetadataWriter::jagrec;
}

/// `metadata`, and its children's, with a "stored_as" that says how each table is stored, unless it has one.
inline Attribute with_table_storage(const Attribute& metadata, std::optional<MetadataWriter> writer) {
  if (describes(metadata, torchrec_bags) && !metadata.record().contains("stored_as")) {
    Attribute::List types;
    for (const Attribute& table : metadata["metadata_dict"]["tables"].list()) {
      const bool is_torchrecs = (writer ? *writer : writer_of(table)) == MetadataWriter::torchrec;
      types.push_back(is_torchrecs && table["data_type"].string() != "FP32" ? Attribute("FP16") : table["data_type"]);
    }
    return with_field(metadata, "stored_as", Attribute(std::move(types)));
  }
  const Attribute::Record children = children_in(metadata);
  Attribute::List settled;
  for (const Attribute& child : children.values()) settled.push_back(with_table_storage(child, writer));
  return with_children(metadata, children.keys(), std::move(settled));
}

/// TorchRec draws a table's first rows as it builds it, and needs their bounds and the span between to fit its type.
inline void expect_torchrec_initializes(const Attribute& table) {
  if (table["data_type"].string() == "FP32") return;
  const double bound = std::sqrt(1 / table["num_embeddings"].number());
  const double low = from_attribute<std::optional<double>>(table["weight_init_min"]).value_or(-bound);
  const double high = from_attribute<std::optional<double>>(table["weight_init_max"]).value_or(bound);
  if (std::max({-low, high, high - low}) > greatest_float16) {
    fail(text("table \"", table["name"], '"'), "expected an initial range that TorchRec can draw as FP16, got ", low,
         " to ", high);
  }
}

/// Throws, naming the part, if this is one of TorchRec's modules and its deserializer would fail on it.
inline void expect_torchrec_reads(const Attribute& metadata) {
  const Attribute& fields = metadata["metadata_dict"];
  if (describes(metadata, torchrec_bags)) {
    for (const Attribute& table : fields["tables"].list()) {
      expect_module_dict_key("table", table["name"].string());
      expect_torchrec_initializes(table);
    }
  } else if (describes(metadata, "feature_processor_.PositionWeightedModuleCollection")) {
    for (const Attribute& entry : fields["max_feature_lengths"].list()) {
      const std::string feature = entry.list()[0].string();
      expect_parameter_dict_key("feature", feature);
      if (entry.list()[1].integer() == 0) {
        fail(text("feature \"", feature, '"'), "expected the 1 or more position weights that TorchRec needs, got 0");
      }
    }
  } else if (describes(metadata, "fp_embedding_modules.FeatureProcessedEmbeddingBagCollection")) {
    for (const std::string& feature : fields["features"].keys()) expect_module_dict_key("feature", feature);
  } else if (describes(metadata, "regroup.KTRegroupAsDict") && fields["emb_dtype"] == Attribute("FP64")) {
    fail("emb_dtype", "expected one that TorchRec has, got FP64");
  }
  for (const Attribute& child : children_in(metadata).values()) expect_torchrec_reads(child);
}

}  // namespace detail
}  // namespace jagrec
