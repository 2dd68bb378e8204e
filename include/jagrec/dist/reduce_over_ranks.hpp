#pragma once

#include <algorithm>
#include <numeric>
#include <string_view>
#include <vector>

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
    if (types[0].dtype != DType::int64) types.expect(0, "a sum", DType::float32);
    types.add_output(types[0]);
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
  KernelCall sum_alone = call;
  sum_alone.operands = call.operands.first(1);
  run_on_host(backend, sum_alone, [&](const KernelCall& on_host) {
    const Communicator& communicator = communicator_of(ReduceOverRanks::name, call, op.rank, op.ranks);
    // Each rank sends every other its sums, and then how many terms each has. A double holds any real count exactly.
    const TensorRef& own = on_host.operands[0];
    const Index count = own.shape.numel();
    std::vector<double> part(count + 1);
    for (Index i = 0; i < count; ++i) part[i] = load_double(own.address, i, own.dtype);
    const Index terms = call.operands[1].shape.numel() / std::max<Index>(count, 1);
    part.back() = static_cast<double>(terms);
    const Index bytes = std::ssize(part) * Index{sizeof(double)};
    std::vector<double> parts(part.size() * op.ranks);
    std::vector<Message> incoming(op.ranks);
    for (int rank = 0; rank < op.ranks; ++rank) incoming[rank] = {&parts[rank * part.size()], bytes};
    communicator.all_to_all(std::vector<Message>(op.ranks, {part.data(), bytes}), incoming);

    std::vector<double> totals(part.size());
    for (std::size_t i = 0; i < parts.size(); ++i) totals[i % totals.size()] += parts[i];
    const double divisor = call.operands[1].present() ? std::max(totals.back(), 1.0) : 1;
    for (Index i = 0; i < count; ++i) {
      totals[i] /= divisor;
      convert_element(totals.data(), i, DType::float64, on_host.outputs[0].address, i, own.dtype);
    }
    *on_host.outputs[1].data<float>() = static_cast<float>(1 / divisor);
  });
}

/// How many rows of its operand the lower ranks have, as a scalar. Only the operand's shape is read.
struct RowsOfLowerRanks {
  static constexpr std::string_view name = "rows_of_lower_ranks";
  int rank = 0;
  int ranks = 1;
  JAGREC_FIELDS(rank, ranks)

  static void infer(const Signature& types) { types.add_output({DType::int64, {}}); }
};

template <Eager B>
void kernel(const RowsOfLowerRanks& op, const B& backend, const KernelCall& call) {
  const Communicator& communicator = communicator_of(op.name, call, op.rank, op.ranks);
  const std::vector<Index> rows = communicator.all_gather(call.operands[0].shape[0]);
  const Index before = std::accumulate(rows.begin(), rows.begin() + op.rank, Index{0});
  for_each_item(backend, 1, 1, CountFrom<Index>{before, call.outputs[0].data<Index>()});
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
