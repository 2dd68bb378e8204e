#pragma once

#include <numeric>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/dist/copy_runs.hpp"
#include "jagrec/dist/distribute_ids.hpp"
#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"

namespace jagrec::detail {

/// Output distribution. An owner has pooled a matrix for each of its batches, with the bags of one rank after another.
/// A sender gets a matrix from each owner with its samples of batch 0, and then, if there are listed features, one with
/// those side by side. The gradient goes the other way. A GPU's rows stay on GPUs if the communicator has a device
/// transport.
///
/// The operands are the sizes and the lists of DistributeIds, then the matrices of the side that sends now, and then
/// the tables.
struct ExchangePooled {
  static constexpr std::string_view name = "exchange_pooled";
  static constexpr Index sizes = 0;
  static constexpr Index lists = 1;
  static constexpr Index first_matrix = 4;

  /// Of the matrices that this rank has as a sender, and as an owner.
  std::vector<Index> sender_widths{};
  std::vector<Index> owner_widths{};
  bool to_owners = false;
  int rank = 0;
  int ranks = 1;
  JAGREC_FIELDS(sender_widths, owner_widths, to_owners, rank, ranks)

  void infer(const Signature& types) const {
    types.expect(sizes, "sizes", DType::int64, {ranks, DistributeIds::Size::bags(std::ssize(owner_widths))});
    for (Index operand = first_matrix; const Index width : to_owners ? sender_widths : owner_widths) {
      // Nothing reads a matrix without columns, so it has no gradient.
      if (width > 0) types.expect(operand, "pooled rows", DType::float32, {dynamic, width});
      ++operand;
    }
    for (const Index width : to_owners ? owner_widths : sender_widths)
      types.add_kernel_sized_output({DType::float32, {dynamic, width}});
  }

  /// The tables are operands, though unread, so that this runs on every rank if any rank has a shard to train.
  template <class B>
  void gradient(Backward<B>& step) const {
    auto routing = step.operands();
    routing.resize(first_matrix);
    const auto gradients =
        call(ExchangePooled{sender_widths, owner_widths, true, rank, ranks}, routing, step.output_gradients());
    keep(gradients.front());
    for (Index i = 0; i < std::ssize(gradients); ++i) step.add(first_matrix + i, gradients[i]);
  }
};

/// One call of ExchangePooled. It waits for a GPU once, to read the sizes.
template <Eager B>
class PooledExchange {
 public:
  PooledExchange(const ExchangePooled& op, const B& backend, const KernelCall& call)
      : op_(op),
        backend_(backend),
        call_(call),
        communicator_(communicator_of(ExchangePooled::name, call, op.rank, op.ranks)),
        sizes_(host_ref(backend, call.operands[ExchangePooled::sizes], call.scratch)),
        senders_(op.to_owners ? call.operands.subspan(ExchangePooled::first_matrix) : call.outputs),
        owners_(op.to_owners ? call.outputs : call.operands.subspan(ExchangePooled::first_matrix)) {}

  void run() const {
    allocate_outputs();
    const std::span<const Index> widths = op_.sender_widths;
    if (std::reduce(widths.begin(), widths.begin() + op_.ranks) > 0) exchange_samples();
    if (std::ssize(widths) > op_.ranks) exchange_listed_bags();
  }

 private:
  using Size = DistributeIds::Size;
  static constexpr Index float_bytes = sizeof(float);

  static float* floats_of(const TensorRef& tensor) { return tensor.data<float>(); }
  Index size(int rank, Index column) const { return sizes_.data<const Index>()[rank * sizes_.shape[1] + column]; }
  Index batch_count() const { return std::ssize(op_.owner_widths); }

  /// How many of the floats of one of this owner's matrices are that rank's.
  Index share(int rank, Index batch) const { return size(rank, Size::bags(batch)) * op_.owner_widths[batch]; }

  void allocate_outputs() const {
    for (Index i = 0; !op_.to_owners && i < std::ssize(op_.sender_widths); ++i)
      call_.allocate(i, {size(op_.rank, Size::bags(0)), op_.sender_widths[i]});
    for (Index batch = 0; op_.to_owners && batch < batch_count(); ++batch) {
      const Index width = op_.owner_widths[batch];
      Index rows = 0;
      // A lookup of no keys has no samples.
      for (int rank = 0; width > 0 && rank < op_.ranks; ++rank) rows += size(rank, Size::bags(batch));
      call_.allocate(batch, {rows, width});
    }
  }

  void exchange(std::span<const Message> of_sender, std::span<const Message> of_owner) const {
    all_to_all(backend_, communicator_, op_.to_owners ? of_sender : of_owner, op_.to_owners ? of_owner : of_sender,
               call_.scratch);
  }

  /// Batch 0 travels from where it lies to where it is wanted.
  void exchange_samples() const {
    const std::span<Message> of_sender = call_.scratch.take<Message>(op_.ranks);
    const std::span<Message> of_owner = call_.scratch.take<Message>(op_.ranks);
    float* next = floats_of(owners_[0]);
    for (int rank = 0; rank < op_.ranks; ++rank) {
      of_owner[rank] = {std::exchange(next, next + share(rank, 0)), share(rank, 0) * float_bytes};
      of_sender[rank] = {senders_[rank].address, size(op_.rank, Size::bags(0)) * op_.sender_widths[rank] * float_bytes};
    }
    exchange(of_sender, of_owner);
  }

  void exchange_listed_bags() const {
    const std::span<const Message> of_sender = take_messages([&](int rank) { return size(rank, Size::returned); });
    const std::span<const Message> of_owner = take_messages([&](int rank) {
      Index floats = 0;
      for (Index batch = 1; batch < batch_count(); ++batch) floats += share(rank, batch);
      return floats;
    });
    const std::span<const TensorRef> lists = call_.operands.subspan(ExchangePooled::lists);
    auto* const rows = static_cast<float*>(of_sender.front().data);
    float* const samples = floats_of(senders_[op_.ranks]);
    if (op_.to_owners) {
      sum_listed_bags(backend_, lists, /*to_samples=*/false, samples, rows);
      exchange(of_sender, of_owner);
      copy_listed_batches(of_owner);
    } else {
      copy_listed_batches(of_owner);
      exchange(of_sender, of_owner);
      sum_listed_bags(backend_, lists, /*to_samples=*/true, rows, samples);
    }
  }

  /// A message of `floats(rank)` for each rank, end to end in the backend's memory.
  template <class Floats>
  std::span<const Message> take_messages(const Floats& floats) const {
    const std::span<Message> messages = call_.scratch.take<Message>(op_.ranks);
    Index total = 0;
    for (int rank = 0; rank < op_.ranks; ++rank) total += floats(rank);
    auto* next = call_.scratch.take<float>(total, backend_);
    for (int rank = 0; rank < op_.ranks; ++rank)
      messages[rank] = {std::exchange(next, next + floats(rank)), floats(rank) * float_bytes};
    return messages;
  }

  /// Between the owner's matrices and its messages, each of which has a rank's share of one matrix after another.
  void copy_listed_batches(std::span<const Message> messages) const {
    const std::span<float*> in_matrices = call_.scratch.take<float*>(batch_count());
    for (Index batch = 1; batch < batch_count(); ++batch) in_matrices[batch] = floats_of(owners_[batch]);
    const std::span<FloatRun> runs = call_.scratch.take<FloatRun>(op_.ranks * (batch_count() - 1));
    FloatRun* run = runs.data();
    for (int rank = 0; rank < op_.ranks; ++rank) {
      auto* in_message = static_cast<float*>(messages[rank].data);
      for (Index batch = 1; batch < batch_count(); ++batch) {
        const Index count = share(rank, batch);
        float*& in_matrix = in_matrices[batch];
        *run++ = op_.to_owners ? FloatRun{in_message, in_matrix, count} : FloatRun{in_matrix, in_message, count};
        in_message += count;
        in_matrix += count;
      }
    }
    copy_runs(backend_, runs, call_.scratch);
  }

  const ExchangePooled& op_;
  const B& backend_;
  const KernelCall& call_;
  const Communicator& communicator_;
  TensorRef sizes_;  // On the host.
  std::span<const TensorRef> senders_;
  std::span<const TensorRef> owners_;
};

template <Eager B>
void kernel(const ExchangePooled& op, const B& backend, const KernelCall& call) {
  PooledExchange<B>(op, backend, call).run();
}

}  // namespace jagrec::detail
