#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/nn/attention.hpp"
#include "jagrec/nn/embedding_collection.hpp"
#include "jagrec/nn/hstu.hpp"
#include "jagrec/ops/embedding.hpp"
#include "jagrec/sparse/retrieval.hpp"

namespace jagrec {

/// A bag of item ids for each user, oldest first, and optionally a time for each item.
template <Backend B = Cpu>
struct ItemSequences {
  JaggedTensor<Index, B> items;
  std::optional<JaggedTensor<Index, B>> times{};
  JAGREC_FIELDS(items, times)
};

struct SequenceModelConfig {
  Index num_items = 0;
  Index embedding_dim = 64;
  Index num_layers = 2;
  Index num_heads = 2;
  /// How many positions have an embedding. Later ones share the last.
  Index max_length = 200;
  /// An item then attends only to so many, itself included, so time is linear in a history's length.
  std::optional<Index> window{};
  float dropout = 0.2F;
  /// For HSTU, as in HSTULayerOptions. SASRec reads no times.
  Index time_buckets = 128;
  /// For the initial values, and for dropout.
  std::uint64_t seed = 0;
};

namespace detail {

template <class Layer, Backend B>
struct SequenceModelFields {
  static constexpr bool is_hstu = std::same_as<Layer, HSTULayer<B>>;

  EmbeddingCollection<B> items;
  Tensor<float, B> positions;
  std::vector<Layer> layers;
  LayerNorm<B> norm;
  std::optional<Index> window;
  float dropout;
  std::uint64_t seed;
  JAGREC_FIELDS(items, positions, layers, norm, window, dropout, seed)

  static SequenceModelFields initial(const SequenceModelConfig& config, const B& backend) {
    const Index width = config.embedding_dim;
    if (config.num_items < 1 || width < 1 || config.max_length < 1 || config.num_layers < 0) {
      fail(is_hstu ? "HSTU" : "SASRec", "expected at least 1 item, column and position, and 0 layers or more, got ",
           config.num_items, ", ", width, ", ", config.max_length, " and ", config.num_layers);
    }
    DropoutOp::check_probability(config.dropout);
    const RandomStream seeds(config.seed);
    std::vector<Layer> layers;
    for (Index i = 0; i < config.num_layers; ++i) {
      if constexpr (is_hstu) {
        layers.emplace_back(width, config.num_heads,
                            HSTULayerOptions{.max_length = config.max_length,
                                             .time_buckets = config.time_buckets,
                                             .dropout = config.dropout,
                                             .seed = seeds.bits(i)},
                            backend);
      } else {
        layers.emplace_back(
            width, config.num_heads,
            TransformerLayerOptions{
                .dim_feedforward = width, .norm_first = true, .seed = seeds.bits(i), .dropout = config.dropout},
            backend);
      }
    }
    constexpr float bound = 0.035F;  // A standard deviation of 0.02.
    const EmbeddingConfig table{.name = "item",
                                .num_embeddings = config.num_items,
                                .embedding_dim = width,
                                .weight_init_min = -bound,
                                .weight_init_max = bound};
    const Initializer initializer{seeds.fork("positions"), -bound, bound, width};
    return {EmbeddingCollection<B>({table}, {config.seed}, backend),
            Tensor<float, B>(initialized_tensor(backend, {DType::float32, {config.max_length, width}}, initializer)),
            std::move(layers),
            {width, {}, backend},
            config.window,
            config.dropout,
            config.seed};
  }
};

}  // namespace detail

/// A causal encoder of item histories, whose table also scores the next item: use it as SASRec or HSTU. Its table is an
/// EmbeddingCollection, so it is a leaf of a trace, and can be sharded and quantized. The rest is traced through.
///
///     items · √D + positions ── dropout ── layers ── LayerNorm ── a state for each item
template <class Layer, Backend B>
class SequenceModel : public detail::ModuleOf<detail::SequenceModelFields<Layer, B>> {
  using Parts = detail::SequenceModelFields<Layer, B>;

 public:
  static constexpr std::string_view pytree_name = Parts::is_hstu ? "HSTU" : "SASRec";
  using detail::ModuleOf<Parts>::ModuleOf;

  explicit SequenceModel(const SequenceModelConfig& config, const B& backend = {})
      : SequenceModel(Parts::initial(config, backend)) {}

  /// The state after each item, of [N, D]. Its dot product with a row of `table()` is that item's score to come next.
  JaggedTensor<float, B> operator()(const ItemSequences<B>& history) const {
    return encode(history, bag_positions(history.items).values(), std::nullopt);
  }

  /// For ranking: what `user_vectors` would give if each candidate alone came next. Each history is encoded once,
  /// however many candidates it has. Their times are those of the request.
  JaggedTensor<float, B> encode_candidates(const ItemSequences<B>& whole_history,
                                           const ItemSequences<B>& candidates) const {
    const ItemSequences<B> history = latest(whole_history, max_length() - 1);
    ItemSequences<B> both{concat_bags({history.items, candidates.items})};
    if (history.times && candidates.times) both.times = concat_bags({times_of(history), times_of(candidates)});
    const Tensor<Index, B> lengths = history.items.lengths();
    const auto positions = minimum(bag_positions(both.items), broadcast_to_bags(lengths, both.items)).values();
    return detail::side_of_cut(pytree_name, encode(both, positions, candidates.items.lengths()), lengths,
                               /*takes_rest=*/true);
  }

  /// The state after each history, of [B, D], from its last `max_length` items. An empty history gives zeros.
  Tensor<float, B> user_vectors(const ItemSequences<B>& history) const {
    return bag_sum(last_n((*this)(latest(history, max_length())), 1));
  }

  /// For retrieval: `top_items` of those vectors, such as `retrieve(history, 10, history.items)`.
  TopK<float, B> retrieve(const ItemSequences<B>& history, Index k,
                          const std::optional<JaggedTensor<Index, B>>& exclude = std::nullopt) const {
    const EmbeddingCollection<B>& items = this->fields().items;
    return top_items(user_vectors(history), items.weight("item"), k,
                     {exclude, items.embedding_configs().front().data_type});
  }

  /// The table's row for each id, by a lookup, whose gradient is sparse.
  JaggedTensor<float, B> embed(const JaggedTensor<Index, B>& ids) const {
    const auto keyed = KeyedJaggedTensor<Index, B>::from_offsets({"item"}, ids.values(), ids.offsets());
    return ids.with_values(this->fields().items(keyed)["item"].values());
  }

  /// Of [num_items, D]. Throws if it has been quantized.
  Tensor<float, B> table() const { return this->fields().items.weight("item").template as<float>(); }

 private:
  Index max_length() const { return this->fields().positions.type().shape[0]; }

  static ItemSequences<B> latest(const ItemSequences<B>& history, Index count) {
    return {last_n(history.items, count),
            history.times ? std::optional(last_n(times_of(history), count)) : std::nullopt};
  }

  /// With the items' offsets, once their own are known to be the same.
  static JaggedTensor<Index, B> times_of(const ItemSequences<B>& sequences) {
    const auto offsets = detail::common_offsets(pytree_name, sequences.items.offsets(), sequences.times->offsets());
    return JaggedTensor<Index, B>::from_offsets(sequences.times->values(), offsets);
  }

  JaggedTensor<float, B> encode(const ItemSequences<B>& sequences, const Tensor<Index, B>& positions,
                                const std::optional<Tensor<Index, B>>& candidates) const {
    const auto& own = this->fields();
    const Shape& shape = own.positions.type().shape;
    const bool reads_times = Parts::is_hstu && sequences.times;
    const auto rows = embed(sequences.items).values() * std::sqrt(static_cast<float>(shape[1])) +
                      embedding(minimum(positions, shape[0] - 1), own.positions);
    auto x = (reads_times ? times_of(sequences) : sequences.items).with_values(dropout(rows, own.dropout, own.seed));
    for (const Layer& layer : own.layers) {
      if constexpr (Parts::is_hstu) {
        x = layer(x, {reads_times ? std::optional(sequences.times->values()) : std::nullopt, own.window, candidates});
      } else {
        x = layer(x, {.is_causal = true, .window = own.window, .candidates = candidates});
      }
    }
    return own.norm(x);
  }
};

/// SASRec (Kang and McAuley, 2018), with PyTorch's transformer layers, norm first.
template <Backend B = Cpu>
using SASRec = SequenceModel<TransformerEncoderLayer<B>, B>;

/// HSTU (Zhai et al., 2024). Unless `time_buckets` is 0, its sequences need times.
template <Backend B = Cpu>
using HSTU = SequenceModel<HSTULayer<B>, B>;

}  // namespace jagrec
