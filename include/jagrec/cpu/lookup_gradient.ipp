#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>

#include "jagrec/cpu/feature_gradient.hpp"
#include "jagrec/cpu/lookup.ipp"

namespace jagrec::detail {

JAGREC_INLINE void kernel(const LookupWeightGradient& op, const Cpu& cpu, const KernelCall& call) {
  const std::span<const JaggedView> batches = batches_of(op, call);
  for (const JaggedView& batch : batches) batch.check();
  for (const TensorRef& output : call.outputs) cpu.fill_zero(output.address, output.bytes());
  for (const LookupFeature& feature : op.features()) {
    const TensorRef& incoming = call.operands[op.operand_count() + feature.output];
    if (!incoming.present() || !call.outputs[feature.input].present()) continue;
    const EmbeddingBagConfig& table = op.tables()[feature.table];
    const Index width = table.embedding_dim;
    const auto* const rows = call.operands[op.table_operand(feature.table)].data<const std::byte>();
    const std::span<float> numbers = call.scratch.take<float>(width);
    const FeatureGradient gradient(batches[feature.input], feature, incoming, width, call.scratch);
    gradient.for_each_use(table.num_embeddings, [&](const IdUse& use) {
      decode_row(table.data_type, rows + use.row * row_bytes(table.data_type, width), width, numbers.data());
      call.outputs[feature.input].data<float>()[use.position] +=
          use.scale * std::inner_product(numbers.begin(), numbers.end(), use.gradient, 0.0F);
    });
  }
}

}  // namespace jagrec::detail
