#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "jagrec/core/any_tensor.hpp"

namespace jagrec::detail {

/// Makes each of the tensors a copy in one block, in order. Small ones then get huge pages too.
[[gnu::cold]] inline void move_into_one_block(const std::vector<AnyTensor<Cpu>*>& tensors) {
  Index bytes = 0;
  for (const AnyTensor<Cpu>* const tensor : tensors) bytes += in_whole_lines(tensor->type().bytes());
  const auto page = static_cast<Index>(huge_page_bytes);
  const std::shared_ptr<void> block = Cpu().allocate(bytes < page / 2 ? bytes : (bytes + page - 1) / page * page);
  for (auto* next = static_cast<std::byte*>(block.get()); AnyTensor<Cpu>* const tensor : tensors) {
    tensor->copy_to(next);
    state_of(*tensor).address = next;
    state_of(*tensor).owner = block;
    state_of(*tensor).storage = Storage::other;
    next += in_whole_lines(tensor->type().bytes());
  }
}

}  // namespace jagrec::detail
