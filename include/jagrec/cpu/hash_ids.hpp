#pragma once

#include <algorithm>
#include <optional>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/ops/hash_ids.hpp"

namespace jagrec::detail {

inline void kernel(const HashIdsOp& op, const Cpu& cpu, const KernelCall& call) {
  const JaggedView batch(op.name, call.operands, std::ssize(op.buckets), call.scratch);
  batch.check_offsets();
  const Index grain = grain_for(batch.value_count() / std::max<Index>(batch.key_count(), 1));
  with_id_type(batch.values().dtype, [&]<class Id>(Id /*tag*/) {
    const Id* const ids = batch.values().data<const Id>();
    Id* const hashed = call.outputs[0].data<Id>();
    cpu.parallel_for(batch.key_count(), grain, [&](Index begin, Index end, int /*worker*/) {
      for (Index key = begin; key < end; ++key) {
        const std::optional<Index> buckets = op.buckets[key];
        for (Index i = *batch.offsets(key), last = *batch.offsets(key + 1); i < last; ++i) {
          const Index remainder = buckets ? ids[i] % *buckets : ids[i];
          hashed[i] = static_cast<Id>(buckets && remainder < 0 ? remainder + *buckets : remainder);
        }
      }
    });
  });
}

}  // namespace jagrec::detail
