#pragma once

#include <algorithm>
#include <string_view>

#include "jagrec/dist/staging.hpp"
#include "jagrec/graph/backward.hpp"
#include "jagrec/ops/elementwise.hpp"

namespace jagrec::detail {

/// Makes a `sum` or a `mean` over one rank's samples one over all ranks', so that uneven batches weigh what they would
/// in one process. The operands are this rank's sum and, for a mean, the tensor that was summed, which is not read. The
/// outputs are the result, the same on every rank, and what the total was multiplied by.
struct ReduceOverRanks {
  static constexpr std::string_view name = "reduce_over_ranks";
  int rank = 0;
  int ranks = 1;
  JAGREC_FIELDS(rank, ranks)

  static void infer(const Signature& types) {
    types.expect_operands(2);
    types.expect(0, "a sum", DType::float32, {});
    types.add_output({DType::float32, {}});
    types.add_output({DType::float32, {}});
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    const auto total = call_float(*this, step.output_gradient(), AnyTensor<Traced<B>>());
    keep<B>(total);
    step.add(0, total * step.output(1));
  }
};

template <Eager B>
void kernel(const ReduceOverRanks& op, const B& backend, const KernelCall& call) {
  struct Part {
    double sum;
    Index count;
  };
  KernelCall sum_alone = call;
  sum_alone.operands = call.operands.first(1);
  run_on_host(backend, sum_alone, [&](const KernelCall& on_host) {
    const Communicator& communicator = communicator_of(ReduceOverRanks::name, call, op.rank, op.ranks);
    Part total{0, 0};
    for (const Part& part :
         communicator.all_gather(Part{*on_host.operands[0].data<const float>(), call.operands[1].shape.numel()})) {
      total = {total.sum + part.sum, total.count + part.count};
    }
    const double divisor = call.operands[1].present() ? static_cast<double>(std::max<Index>(total.count, 1)) : 1;
    *on_host.outputs[0].data<float>() = static_cast<float>(total.sum / divisor);
    *on_host.outputs[1].data<float>() = static_cast<float>(1 / divisor);
  });
}

/// Passes on a loss that every rank has. Only the first rank's counts, since gradients are summed over the ranks.
struct CommonLoss {
  static constexpr std::string_view name = "common_loss";
  bool is_common = true;
  bool is_first_rank = true;
  JAGREC_FIELDS(is_common, is_first_rank)

  static void infer(const Signature& types) { types.add_output(types[0]); }

  template <class B>
  void gradient(Backward<B>& step) const {
    if (!is_common)
      fail("Sharding", "expected a loss that reduces the samples with sum or mean, got one that differs by rank");
    step.add(0, step.output_gradient() * (is_first_rank ? 1 : 0));
  }
};

template <Eager B>
void kernel(const CommonLoss& /*op*/, const B& backend, const KernelCall& call) {
  backend.copy_rows(call.outputs[0].address, call.operands[0].address, 1, call.outputs[0].bytes(), 0);
}

}  // namespace jagrec::detail
