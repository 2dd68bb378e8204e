#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/core/function_ref.hpp"
#include "jagrec/core/host_memory.hpp"

namespace jagrec {

/// Working memory for one kernel call. A workspace keeps it between calls, so that they stop allocating.
class Scratch {
 public:
  Scratch() = default;
  Scratch(Scratch&&) noexcept = default;
  Scratch& operator=(Scratch&&) noexcept = default;

  /// `count` uninitialised items on the host, valid until `reset`. Take them before going parallel.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  std::span<T> take(Index count) {
    const auto allocate = [](Index bytes) { return detail::allocate_host(bytes, nullptr); };
    return {static_cast<T*>(host_.take(count, sizeof(T), allocate)), static_cast<std::size_t>(count)};
  }

  /// As above, in the memory of `backend`, for the work that it has queued by the next `reset`.
  template <class T, Eager B>
    requires std::is_trivially_copyable_v<T>
  T* take(Index count, const B& backend) {
    const auto allocate = [&](Index bytes) { return detail::on_heap(backend).allocate(bytes); };
    return static_cast<T*>(device_.take(count, sizeof(T), allocate));
  }

  void reset() { host_.taken = device_.taken = 0; }

  /// The memory that it holds.
  Index bytes() const {
    Index total = 0;
    for (const Block& block : host_.blocks) total += block.bytes;
    for (const Block& block : device_.blocks) total += block.bytes;
    return total;
  }

  /// Adds a share in each piece of a backend's memory that it holds.
  void share_memory(detail::HeldMemory& shares) const {
    for (const Block& block : device_.blocks) shares.push_back(block.memory);
  }

 private:
  struct Block {
    std::shared_ptr<void> memory;
    Index bytes = 0;
  };

  struct Blocks {
    std::vector<Block> blocks;
    std::size_t taken = 0;

    [[gnu::noinline]] void* take(Index count, Index item_bytes,
                                 detail::FunctionRef<std::shared_ptr<void>(Index)> allocate) {
      if (taken == blocks.size()) blocks.emplace_back();
      Block& block = blocks[taken++];
      const Index bytes = detail::checked_mul(count, item_bytes);
      if (block.bytes < bytes) {
        const Index capacity = block.bytes == 0 ? bytes : bytes + bytes / 2;
        block = {allocate(capacity), capacity};
      }
      return block.memory.get();
    }
  };

  Blocks host_;
  Blocks device_;
};

class Communicator;  // dist/communicator.hpp

namespace detail {

struct RowOverlays;  // formats/row_overlay.hpp

/// `count` consecutive rows of a batch that has `all`.
struct TileRows {
  Index first;
  Index count;
  Index all;
};

}  // namespace detail

/// What a kernel is given. Operands have passed the op's shape rule and are only read. Outputs have the types that the
/// rule gave, and uninitialised elements.
struct KernelCall {
  std::span<const TensorRef> operands;
  std::span<TensorRef> outputs;
  Scratch& scratch;
  detail::FunctionRef<void*(Index output, const TensorType&)> output_memory;
  /// The workspace's, for an op that involves other ranks. Null if it has none.
  const Communicator* communicator = nullptr;
  /// What the op's `prepare` returned. A program calls that once, when it is made, with its operands' traced types and
  /// the addresses of those that are constants. Null in an eager call, so a kernel must also do without.
  const void* prepared = nullptr;
  /// For lookups and id maps. Null unless a delta is being written into the tables.
  const detail::RowOverlays* overlays = nullptr;
  /// The number of the training step, if the workspace has been given one.
  std::optional<Index> step{};
  /// Null unless a pooled lookup is to give only these rows of its outputs.
  const detail::TileRows* tile = nullptr;
  /// In place of `step`, if a capturable optimizer counts the steps: that number, in the GPU's memory.
  const Index* step_on_device = nullptr;

  /// Gives a kernel-sized output its shape and its memory. Does nothing if that output is absent.
  [[gnu::noinline]] const TensorRef& allocate(Index output, const Shape& shape) const {
    TensorRef& tensor = outputs[output];
    if (!tensor.present()) return tensor;
    if (shape.numel() == dynamic || !detail::may_equal(shape, tensor.shape)) {
      detail::fail("KernelCall::allocate", "expected a shape that fits ", tensor.shape, ", got ", shape);
    }
    tensor.shape = shape;
    tensor.address = output_memory(output, tensor);
    return tensor;
  }
};

}  // namespace jagrec
