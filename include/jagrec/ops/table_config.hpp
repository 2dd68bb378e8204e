#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/table_format.hpp"
#include "jagrec/graph/feature_placement.hpp"
#include "jagrec/pytree/traits.hpp"

namespace jagrec {

/// How the rows of a bag become one. The mean divides by the bag's length, weighted or not. An empty bag gives zeros.
enum class Pooling : std::uint8_t { sum, mean };

/// The name of each Pooling, in order.
constexpr auto enum_names(Pooling /*tag*/) { return std::to_array<std::string_view>({"sum", "mean"}); }

/// One table of an EmbeddingBagCollection.
struct EmbeddingBagConfig {
  std::string name{};
  Index num_embeddings = 0;
  Index embedding_dim = 0;
  /// The keys that look rows up in this table. None means the table's name.
  std::vector<std::string> feature_names{};
  Pooling pooling = Pooling::sum;
  /// How rows are stored. Training updates the floating formats, and leaves the quantized ones alone.
  DataType data_type = DataType::fp32;
  BadIds bad_ids = BadIds::throw_error;
  /// Initial weights are uniform between these, by default ±√(1 / num_embeddings).
  std::optional<float> weight_init_min{};
  std::optional<float> weight_init_max{};
  /// Only for TorchRec, whose row-wise sharding reads it. It changes nothing here.
  bool need_pos = false;
  /// The bf16, int8 or int4 that TorchRec calls a table which it stores as fp16. `deserialize` sets it and `serialize`
  /// writes it. A module drops it unless `data_type` is fp16.
  std::optional<DataType> torchrec_data_type{};
  JAGREC_FIELDS(name, num_embeddings, embedding_dim, feature_names, pooling, data_type, bad_ids, weight_init_min,
                weight_init_max, need_pos, torchrec_data_type)
};

namespace detail {

/// The fields that a stored table may lack, and their values then. A table that has these values is stored without.
inline const Attribute& optional_table_fields() {
  static const Attribute defaults = make_record({"need_pos", "torchrec_data_type"}, {Attribute(false), Attribute()});
  return defaults;
}

template <>
struct Codec<EmbeddingBagConfig> {
  using AllFields = FieldsCodec<EmbeddingBagConfig>;

  static Attribute encode(const EmbeddingBagConfig& table) {
    return without_defaults(AllFields::encode(table), optional_table_fields());
  }
  static EmbeddingBagConfig decode(const Attribute& attribute) {
    return AllFields::decode(with_defaults(attribute, optional_table_fields()));
  }
};

}  // namespace detail

/// A user's module may hold a config, and the children in its stored spec must match. So the optional fields are not
/// children: a table that uses one has them for its context, in place of the children's names.
template <>
struct pytree::traits<EmbeddingBagConfig> {
  static constexpr std::string_view name = "struct";

  static Attribute context(const EmbeddingBagConfig& table) {
    const Attribute optional =
        detail::make_record(detail::optional_table_fields().record().keys(),
                            {Attribute(table.need_pos), detail::to_attribute(table.torchrec_data_type)});
    return optional == detail::optional_table_fields() ? Attribute(child_names({})) : optional;
  }

  static Keys child_names(const Attribute& /*context*/) {
    static const Keys names = detail::to_attribute(EmbeddingBagConfig{}).record().keys();
    return names;
  }

  static auto children(const EmbeddingBagConfig& table) {
    return std::tie(table.name, table.num_embeddings, table.embedding_dim, table.feature_names, table.pooling,
                    table.data_type, table.bad_ids, table.weight_init_min, table.weight_init_max);
  }

  template <class... Children>
  static EmbeddingBagConfig assemble(const Attribute& context, Children... children) {
    const Attribute& optional = context == Attribute(child_names({})) ? detail::optional_table_fields() : context;
    return {std::move(children)..., optional["need_pos"].boolean(),
            detail::from_attribute<std::optional<DataType>>(optional["torchrec_data_type"])};
  }
};

}  // namespace jagrec
