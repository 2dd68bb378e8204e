#pragma once

#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/dist/staging.hpp"
#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"

namespace jagrec::detail {

/// Output distribution. Each owner has pooled a matrix with the samples of one rank after another, and each rank gets a
/// matrix from each owner with its own samples. The gradient goes the other way. Nothing is packed, and a GPU's rows
/// stay on GPUs if the communicator has a device transport.
///
/// The operands are the samples of each rank, then the matrices of the side that sends now, of which an absent one is
/// zeros, and then the tables.
struct ExchangePooled {
  static constexpr std::string_view name = "exchange_pooled";
  /// Of each owner's matrix.
  std::vector<Index> widths{};
  bool to_owners = false;
  int rank = 0;
  JAGREC_FIELDS(widths, to_owners, rank)

  void infer(const Signature& types) const {
    types.expect(0, "samples", DType::int64, {std::ssize(widths)});
    if (to_owners) return types.add_kernel_sized_output({DType::float32, {dynamic, widths[rank]}});
    types.expect(1, "pooled rows", DType::float32, {dynamic, widths[rank]});
    for (const Index width : widths) types.add_kernel_sized_output({DType::float32, {dynamic, width}});
  }

  /// The tables are operands, though unread, so that this runs on every rank if any rank has a shard to train.
  template <class B>
  void gradient(Backward<B>& step) const {
    const auto gradients = call(ExchangePooled{widths, true, rank}, step.any_operand(0), step.output_gradients());
    keep(gradients.front());
    step.add(1, gradients.front());
  }
};

template <Eager B>
void kernel(const ExchangePooled& op, const B& backend, const KernelCall& call) {
  const int ranks = static_cast<int>(op.widths.size());
  const Communicator& communicator = communicator_of(ExchangePooled::name, call, op.rank, ranks);
  const Index* const samples = host_ref(backend, call.operands[0], call.scratch).template data<const Index>();
  const Index width = op.widths[op.rank];
  // A lookup of no keys has no samples.
  const Index rows = width > 0 ? std::accumulate(samples, samples + ranks, Index{0}) : 0;
  auto* pooled = (op.to_owners ? call.allocate(0, {rows, width}) : call.operands[1]).template data<float>();

  const std::span<Message> of_owner = call.scratch.take<Message>(ranks);
  const std::span<Message> of_sender = call.scratch.take<Message>(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    of_owner[rank] = {pooled, samples[rank] * width * Index{sizeof(float)}};
    pooled += samples[rank] * width;
    const TensorType type{DType::float32, {samples[op.rank], op.widths[rank]}};
    of_sender[rank] = {(op.to_owners ? call.operands[1 + rank] : call.allocate(rank, type.shape)).address,
                       type.bytes()};
    if (op.to_owners && !call.operands[1 + rank].present()) {
      of_sender[rank].data = call.scratch.take<float>(type.shape.numel(), backend);
      backend.fill_zero(of_sender[rank].data, type.bytes());
    }
  }
  all_to_all(backend, communicator, op.to_owners ? of_sender : of_owner, op.to_owners ? of_owner : of_sender,
             call.scratch);
}

}  // namespace jagrec::detail
