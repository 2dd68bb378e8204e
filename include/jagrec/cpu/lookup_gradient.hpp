#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>

#include "jagrec/cpu/lookup.hpp"

namespace jagrec::detail {

/// Calls `visit(output_row, i, table_row, scale)` for each id that went into each of a feature's `output_rows`. `i` is
/// its place among the values, and `scale` is what pooling multiplied it by, its own weight aside. The offsets must
/// have been checked.
template <class Visit>
void for_each_occurrence(const IdView& batch, const FeaturePlacement& feature, Index table_rows, Index output_rows,
                         const Visit& visit) {
  const Index* const ids = batch.ids();
  const Index* const offsets = batch.offsets(feature.key);
  const auto is_good = [table_rows](Index id) { return is_row(id, table_rows); };
  for (Index row = 0; row < output_rows; ++row) {
    const bool pooled = feature.reduction != Reduction::none;
    const Index bag = pooled ? batch.bag_of(feature.key, row) : 0;
    const Index begin = pooled ? offsets[bag] : offsets[0] + row;
    const Index end = pooled ? offsets[bag + 1] : begin + 1;
    float scale = 1;
    if (feature.reduction == Reduction::mean) {
      const Index length =
          feature.bad_ids == BadIds::skip ? std::count_if(ids + begin, ids + end, is_good) : end - begin;
      scale /= static_cast<float>(std::max<Index>(length, 1));
    }
    for (Index i = begin; i < end; ++i) {
      if (!is_good(ids[i]) && feature.bad_ids == BadIds::throw_error) {
        fail("backward", "expected an id among ", table_rows, " rows, got ", ids[i]);
      }
      if (is_good(ids[i]) || feature.bad_ids == BadIds::row_zero) visit(row, i, is_good(ids[i]) ? ids[i] : 0, scale);
    }
  }
}

inline void kernel(const LookupWeightGradient& op, const Cpu& cpu, const KernelCall& call) {
  const std::span<const IdView> batches = batches_of(op, call);
  for (const IdView& batch : batches) batch.check_offsets();
  for (const TensorRef& output : call.outputs) cpu.fill_zero(output.address, output.bytes());
  for (const LookupFeature& feature : op.features()) {
    const TensorRef& incoming = call.operands[op.operand_count() + feature.output];
    if (!incoming.present() || !call.outputs[feature.input].present()) continue;
    const EmbeddingBagConfig& table = op.tables()[feature.table];
    const auto* const rows = call.operands[op.table_operand(feature.table)].data<const std::byte>();
    const std::span<float> numbers = call.scratch.take<float>(table.embedding_dim);
    const auto add = [&](Index sample, Index i, Index row, float scale) {
      decode_row(table.data_type, rows + row * row_bytes(table.data_type, table.embedding_dim), table.embedding_dim,
                 numbers.data());
      const float* const gradient = incoming.data<const float>() + sample * incoming.shape[1] + feature.column;
      call.outputs[feature.input].data<float>()[i] +=
          scale * std::inner_product(numbers.begin(), numbers.end(), gradient, 0.0F);
    };
    for_each_occurrence(batches[feature.input], feature, table.num_embeddings, incoming.shape[0], add);
  }
}

}  // namespace jagrec::detail
