#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/core/function_ref.hpp"
#include "jagrec/core/host_memory.hpp"

namespace jagrec {

/// Working memory on the host, for one kernel call. A workspace keeps it between calls, so that they stop allocating.
class Scratch {
 public:
  /// `count` uninitialised items, valid until `reset`. Take them before going parallel.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  std::span<T> take(Index count) {
    return {static_cast<T*>(take_memory(count, sizeof(T))), static_cast<std::size_t>(count)};
  }

  void reset() { taken_ = 0; }

 private:
  struct Block {
    std::shared_ptr<void> memory;
    Index bytes = 0;
  };

  [[gnu::noinline]] void* take_memory(Index count, Index item_bytes) {
    if (taken_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[taken_++];
    const Index bytes = Shape{count, item_bytes}.numel();
    if (block.bytes < bytes) {
      const Index capacity = block.bytes == 0 ? bytes : bytes + bytes / 2;
      block = {detail::allocate_host(capacity, nullptr), capacity};
    }
    return block.memory.get();
  }

  std::vector<Block> blocks_;
  std::size_t taken_ = 0;
};

/// What a kernel is given. Operands have passed the op's shape rule and are only read. Outputs have the types that the
/// rule gave, and uninitialised elements.
struct KernelCall {
  std::span<const TensorRef> operands;
  std::span<TensorRef> outputs;
  Scratch& scratch;
  detail::FunctionRef<void*(Index output, const TensorType&)> output_memory;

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
