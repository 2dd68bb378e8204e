#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/cpu.hpp"
#include "jagrec/dist/staging.hpp"
#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"

namespace jagrec::detail {

/// Which of the sender's numbers go with each id of one route.
struct ShuffledColumns {
  int owner = 0;
  Index tensor = 0;
  Index column = 0;
  Index width = 1;
  JAGREC_FIELDS(owner, tensor, column, width)
};

/// Moves some floats for each id along the routes that DistributeIds took, or back: weights to the shards, unpooled
/// rows from them, and the gradients of both.
///
/// The sender of the ids has a matrix for each feature, with a row for each id, and an owner a matrix for each of its
/// routes. For weights, the sender has one vector, and an owner one for each of its batches. The operands are the
/// positions, sent, received and id_counts of DistributeIds, then the tensors of the side that sends now, of which an
/// absent one is zeros, and then the tables. The outputs are the tensors of the other side, and then an empty one,
/// since an owner of nothing must still take part.
struct ShuffleRows {
  static constexpr std::string_view name = "shuffle_rows";
  static constexpr Index positions = 0;
  static constexpr Index sent = 1;
  static constexpr Index received = 2;
  static constexpr Index id_counts = 3;
  static constexpr Index first_tensor = 4;

  std::vector<ShuffledColumns> routes{};
  /// Of the sender's matrices. Empty for weights.
  std::vector<Index> widths{};
  /// For each of this owner's tensors, how many of its routes lie there, one after another.
  std::vector<Index> route_counts{};
  bool to_owners = true;
  int rank = 0;
  int ranks = 1;
  JAGREC_FIELDS(routes, widths, route_counts, to_owners, rank, ranks)

  bool moves_weights() const { return widths.empty(); }

  /// Those that end here.
  std::span<const ShuffledColumns> own_routes() const {
    const auto own = std::ranges::equal_range(routes, rank, {}, &ShuffledColumns::owner);
    return {own.begin(), own.end()};
  }

  Index tensor_count(bool of_owner) const {
    return of_owner ? std::ssize(route_counts) : moves_weights() ? 1 : std::ssize(widths);
  }

  Shape shape_of(bool of_owner, Index tensor, Index rows) const {
    return moves_weights() ? Shape{rows} : Shape{rows, of_owner ? own_routes()[tensor].width : widths[tensor]};
  }

  void infer(const Signature& types) const {
    for (Index i = 0; i < tensor_count(!to_owners); ++i) {
      if (!types[first_tensor + i].present()) continue;
      types.expect(first_tensor + i, "numbers for each id", DType::float32, shape_of(!to_owners, i, dynamic));
    }
    for (Index i = 0; i < tensor_count(to_owners); ++i) {
      types.add_kernel_sized_output({DType::float32, shape_of(to_owners, i, dynamic)});
    }
    types.add_output({DType::float32, {0}});
  }

  /// The tables are operands, though unread, so that this runs on every rank if any rank has a shard to train.
  template <class B>
  void gradient(Backward<B>& step) const {
    auto routing = step.operands();
    routing.resize(first_tensor);
    const auto gradients =
        call(ShuffleRows{routes, widths, route_counts, !to_owners, rank, ranks}, routing, step.output_gradients());
    keep(gradients.back());
    for (Index i = 0; i < tensor_count(!to_owners); ++i) step.add(first_tensor + i, gradients[i]);
  }
};

/// One call of ShuffleRows, on the host. A message holds the numbers of each id of each route, in order.
class RowShuffle {
 public:
  RowShuffle(const ShuffleRows& op, const KernelCall& call)
      : op_(op),
        call_(call),
        own_routes_(op.own_routes()),
        senders_(op.to_owners ? call.operands.subspan(ShuffleRows::first_tensor) : call.outputs),
        owners_(op.to_owners ? call.outputs : call.operands.subspan(ShuffleRows::first_tensor)) {}

  void run() const {
    allocate_outputs();
    const std::span<Message> of_sender = call_.scratch.take<Message>(op_.ranks);
    const std::span<Message> of_owner = call_.scratch.take<Message>(op_.ranks);
    std::ranges::fill(of_sender, Message{});
    std::ranges::fill(of_owner, Message{});
    for (Index route = 0; route < std::ssize(op_.routes); ++route) {
      of_sender[op_.routes[route].owner].bytes +=
          numbers(ShuffleRows::sent)[route] * op_.routes[route].width * float_bytes;
    }
    for_each_block([&](int rank, float* /*block*/, Index count) { of_owner[rank].bytes += count * float_bytes; });
    float* const sender_buffer = place(of_sender);
    place(of_owner);

    const Communicator& communicator = communicator_of(ShuffleRows::name, call_, op_.rank, op_.ranks);
    if (op_.to_owners) {
      gather(sender_buffer);
      communicator.all_to_all(of_sender, of_owner);
      for_each_block(
          [&](int rank, float* block, Index count) { std::copy_n(advance(of_owner[rank], count), count, block); });
    } else {
      const std::span<Message> cursors = call_.scratch.take<Message>(op_.ranks);
      std::ranges::copy(of_owner, cursors.begin());
      for_each_block([&](int rank, const float* block, Index count) {
        copy_or_zero(block, count, advance(cursors[rank], count));
      });
      communicator.all_to_all(of_owner, of_sender);
      scatter(sender_buffer);
    }
  }

 private:
  static constexpr Index float_bytes = sizeof(float);

  const Index* numbers(Index operand) const { return call_.operands[operand].data<const Index>(); }
  Index received(int rank, Index route) const {
    return numbers(ShuffleRows::received)[rank * std::ssize(own_routes_) + route];
  }

  static float* advance(Message& cursor, Index count) {
    return static_cast<float*>(std::exchange(cursor.data, static_cast<float*>(cursor.data) + count));
  }

  static void copy_or_zero(const float* from, Index count, float* to) {
    from != nullptr ? std::copy_n(from, count, to) : std::fill_n(to, count, 0.0F);
  }

  void allocate_outputs() const {
    for (Index tensor = 0, route = 0; tensor < op_.tensor_count(op_.to_owners); ++tensor) {
      Index rows = op_.to_owners ? 0 : numbers(ShuffleRows::id_counts)[tensor];
      for (Index i = 0; op_.to_owners && i < op_.route_counts[tensor]; ++i, ++route) {
        for (int rank = 0; rank < op_.ranks; ++rank) rows += received(rank, route);
      }
      call_.allocate(tensor, op_.shape_of(op_.to_owners, tensor, rows));
    }
  }

  /// Gives messages of known sizes their memory, end to end.
  float* place(std::span<Message> messages) const {
    Index bytes = 0;
    for (const Message& message : messages) bytes += message.bytes;
    float* const buffer = call_.scratch.take<float>(bytes / float_bytes).data();
    for (float* next = buffer; Message& message : messages)
      message.data = std::exchange(next, next + message.bytes / float_bytes);
    return buffer;
  }

  /// Calls `visit(rank, block, count)` for the owner's numbers of each route and rank. A block of an absent tensor is
  /// null.
  template <class Visit>
  void for_each_block(const Visit& visit) const {
    for (Index tensor = 0, route = 0; tensor < std::ssize(op_.route_counts); ++tensor) {
      auto* block = owners_[tensor].data<float>();
      for (Index i = 0; i < op_.route_counts[tensor]; ++i, ++route) {
        for (int rank = 0; rank < op_.ranks; ++rank) {
          const Index count = received(rank, route) * own_routes_[route].width;
          visit(rank, block, count);
          if (block != nullptr) block += count;
        }
      }
    }
  }

  /// Calls `visit(numbers, count)` for the sender's numbers of each id sent. Those of an absent tensor are null.
  template <class Visit>
  void for_each_id(const Visit& visit) const {
    const Index* position = numbers(ShuffleRows::positions);
    for (const Index* sent = numbers(ShuffleRows::sent); const ShuffledColumns& route : op_.routes) {
      auto* const tensor = senders_[route.tensor].data<float>();
      const Index stride = op_.moves_weights() ? 1 : op_.widths[route.tensor];
      for (const Index* const end = position + *sent++; position != end; ++position) {
        visit(tensor != nullptr ? tensor + *position * stride + route.column : nullptr, route.width);
      }
    }
  }

  void gather(float* to) const {
    for_each_id([&](const float* from, Index count) { copy_or_zero(from, count, std::exchange(to, to + count)); });
  }

  /// It sums, since one weight goes to every block of columns. An id that was skipped gets zeros.
  void scatter(const float* from) const {
    for (const TensorRef& output : call_.outputs) Cpu().fill_zero(output.address, output.bytes());
    for_each_id([&](float* to, Index count) {
      for (Index i = 0; i < count; ++i) to[i] += *from++;
    });
  }

  const ShuffleRows& op_;
  const KernelCall& call_;
  std::span<const ShuffledColumns> own_routes_;
  std::span<const TensorRef> senders_;
  std::span<const TensorRef> owners_;
};

template <Eager B>
void kernel(const ShuffleRows& op, const B& backend, const KernelCall& call) {
  KernelCall without_tables = call;
  without_tables.operands = call.operands.first(ShuffleRows::first_tensor + op.tensor_count(!op.to_owners));
  run_on_host(backend, without_tables, [&](const KernelCall& on_host) { RowShuffle(op, on_host).run(); });
}

}  // namespace jagrec::detail
