#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "jagrec/ops/embedding_config.hpp"
#include "jagrec/pytree/attribute_codec.hpp"

// Tables as TorchRec's JsonSerializer writes them.
namespace jagrec::detail {

struct TorchRecTable {
  Index num_embeddings = 0;
  Index embedding_dim = 0;
  std::string name{};
  std::string data_type{};
  std::vector<std::string> feature_names{};
  std::optional<double> weight_init_max{};
  std::optional<double> weight_init_min{};
  bool need_pos = false;
  std::string pooling{};
  JAGREC_FIELDS(num_embeddings, embedding_dim, name, data_type, feature_names, weight_init_max, weight_init_min,
                need_pos, pooling)
};

/// TorchRec's name for each DataType. It lacks int8_fp32_scale, whose name is jagrec's.
inline Keys torchrec_data_types() { return {"FP32", "FP16", "BF16", "INT8", "INT8_FP32_SCALE", "INT4"}; }
inline Keys torchrec_poolings() { return {"SUM", "MEAN"}; }

/// The double that prints as the float does: 0.1 for 0.1F, and not 0.10000000149.
inline std::optional<double> with_same_digits(std::optional<float> number) {
  if (!number) return std::nullopt;
  std::array<char, 32> digits{};
  double wide = 0;
  std::from_chars(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), *number).ptr, wide);
  return wide;
}

inline std::string torchrec_name(DataType type) { return torchrec_data_types()[static_cast<Index>(type)]; }

inline DataType data_type_named(const std::string& name, const std::string& place) {
  const Keys names = torchrec_data_types();
  if (!names.contains(name)) {
    fail(place, "jagrec has no tables of ", name, ": expected a data_type of FP32, FP16, BF16, INT8 or INT4");
  }
  return static_cast<DataType>(names.index_of(name));
}

/// The type that TorchRec is told of, which is always one that it has.
inline DataType declared_type(const EmbeddingBagConfig& table) {
  const DataType type = table.torchrec_data_type.value_or(table.data_type);
  return type == DataType::int8_fp32_scale ? DataType::int8 : type;
}

inline TorchRecTable to_torchrec(const EmbeddingBagConfig& table) {
  return {.num_embeddings = table.num_embeddings,
          .embedding_dim = table.embedding_dim,
          .name = table.name,
          .data_type = torchrec_name(declared_type(table)),
          .feature_names = table.feature_names,
          .weight_init_max = with_same_digits(table.weight_init_max),
          .weight_init_min = with_same_digits(table.weight_init_min),
          .need_pos = table.need_pos,
          .pooling = torchrec_poolings()[static_cast<Index>(table.pooling)]};
}

/// `stored_as` names the type that its rows really have.
inline EmbeddingBagConfig from_torchrec(const TorchRecTable& table, const std::string& stored_as) {
  const std::string place = text("table \"", table.name, '"');
  const DataType declared = data_type_named(table.data_type, place);
  return {.name = table.name,
          .num_embeddings = table.num_embeddings,
          .embedding_dim = table.embedding_dim,
          .feature_names = table.feature_names,
          .pooling = static_cast<Pooling>(torchrec_poolings().index_of(table.pooling, place + ": pooling")),
          .data_type = data_type_named(stored_as, place),
          .weight_init_min = from_attribute<std::optional<float>>(to_attribute(table.weight_init_min)),
          .weight_init_max = from_attribute<std::optional<float>>(to_attribute(table.weight_init_max)),
          .need_pos = table.need_pos,
          .torchrec_data_type = declared};
}

}  // namespace jagrec::detail
