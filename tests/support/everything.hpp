#pragma once

#include <jagrec/jagrec.hpp>

#include "tests/support/batches.hpp"

namespace test::every_op {

using namespace jagrec;

/// With SparseEverything, uses every op that the library records.
template <class B>
struct Everything {
  HashIds<B> hash;
  DLRM<B> dlrm;
  KTRegroupAsDict<B> regroup;
  FloatsOn<B> scale;
  JAGREC_FIELDS(hash, dlrm, regroup, scale)

  auto operator()(const FloatsOn<B>& dense, const IdsOn<B>& raw) const {
    const IdsOn<B> ids = hash(raw.permute({1, 0}));
    const KeyedTensor<float, B> pooled = dlrm.embedding_bag_collection()(ids);
    const FloatsOn<B> x = dlrm(dense, ids);
    const FloatsOn<B> y = dot(regroup(pooled)["g"], concat({pooled["a"], dense.columns(0, 1), dense}));
    const FloatsOn<B> z =
        minimum(maximum(tanh(x) * scale - sigmoid(y), -infinity), sqrt(abs(x)) / exp(-y)) + log(relu(x) + 1);
    const auto again = JaggedTensor<Index, B>::from_lengths(ids.values(), ids.lengths());
    return std::tuple(z, sum(z) + mse_loss(x, y) + binary_cross_entropy_with_logits(x, y), again);
  }
};

inline Everything<Cpu> everything() {
  return {{{"a", 5}, {"b", 7}},
          {EmbeddingBagCollection<>({{"t", 5, 3, {"a"}}, {"u", 7, 3, {"b"}, Pooling::mean}}, {.is_weighted = true}),
           {2, {3}, {4, 1}}},
          {{"g", {"b", "a"}}},
          freeze(Tensor<float>{0.1F})};
}

template <class B>
struct SparseEverything {
  SelectKeys<B> select;
  FilterIds<B> filter;
  TruncateBags<B> truncate;
  CrossFeatures<B> cross;
  PositionWeightedModuleCollection<B> positions;
  PooledEmbeddingArch<B> arch;
  FeatureProcessedEmbeddingBagCollection<B> processed;
  EmbeddingCollection<B> sequences;
  KTRegroupAsDict<B> regroup;
  JAGREC_FIELDS(select, filter, truncate, cross, positions, arch, processed, sequences, regroup)

  auto modules(const IdsOn<B>& raw) const {
    const IdsOn<B> ids = cross(truncate(filter(select(raw))));
    return std::tuple(arch(ids, positions(ids)), regroup.template as<BFloat16>(processed(ids)), sequences(ids));
  }

  auto operator()(const IdsOn<B>& raw) const {
    using Rows = JaggedTensor<float, B>;
    const auto outputs = modules(raw);
    const Rows rows = std::get<2>(outputs)["x"];
    const FloatsOn<B> pooled = std::get<0>(outputs)["g"];
    const auto keyed =
        KeyedTensor<float, B>::from_tensor_list({"p", "q"}, {pooled, cast<float>(cast<Float16>(pooled))});
    const IdsOn<B> twice = IdsOn<B>::join({raw, raw.slice(0, 0), raw.permute({1, 0})});
    return std::tuple(
        outputs, KeyedTensor<float, B>::regroup({keyed}, {{"q", "p"}}),
        IdsOn<B>::concat(twice.expand().deduplicate().split({1, 1})), IdsOn<B>::from_jt_dict(raw.to_dict()),
        Rows::from_dense_lengths(rows.to_padded_dense({}, -1), rows.lengths()), Rows::from_dense({pooled, pooled}));
  }
};

inline SparseEverything<Cpu> sparse_everything() {
  const auto table = [](const char* name, DataType format) {
    return EmbeddingBagConfig{name, 600, 3, {}, Pooling::mean, format, BadIds::skip};
  };
  return {{renamed("a", "x"), "b"},
          {{.key = "x", .max = 900, .excluded = {3}}},
          {{"x", 2, Keep::last}},
          {{"c", "x", "b", 600}},
          PositionWeightedModuleCollection<>(Dict<Tensor<float>>({"x"}, {{2, 3}})),
          PooledEmbeddingArch<>({{table("b", DataType::int4), table("c", DataType::fp16)},
                                 {table("x", DataType::int8)},
                                 {{"g", {"x", "b", "c"}}}}),
          {EmbeddingBagCollection<>({table("x", DataType::bf16)}, {.is_weighted = true}), {{"x", 2}}},
          {{"x", 600, 2, {}, DataType::int8_fp32_scale, BadIds::row_zero}},
          {{"g", {"x"}}}};
}

using SparseOutputs = decltype(sparse_everything()(Ids()));
using Outputs = std::tuple<Tensor<float>, Tensor<float>, JaggedTensor<Index>>;

inline Ids raw_ids(Index samples) {
  return random_batch({"a", "b"}, {.samples = samples, .rows = 1000, .weighted = true, .deduplicated = true});
}
inline Exported<> traced_everything() { return trace(everything(), random_tensor({3, 2}, 0), raw_ids(3)); }

}  // namespace test::every_op
