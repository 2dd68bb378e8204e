#pragma once

// Moves large tensors a piece at a time, so that a load never holds one twice.

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/core/function_ref.hpp"

namespace jagrec::detail {

inline constexpr Index piece_bytes = Index{1} << 20;

/// A tensor is taken as a matrix, with a row for each place on its first axis.
inline Index rows_of(const Shape& shape) { return shape.rank() == 0 ? 1 : shape[0]; }
inline Index bytes_per_row(const TensorType& type) { return type.shape.numel(1) * size_of(type.dtype); }

/// Calls `visit(first, count)` for consecutive runs of rows. Rows of no bytes are not visited.
inline void for_each_piece(Index rows, Index row_bytes, FunctionRef<void(Index, Index)> visit) {
  if (row_bytes == 0) return;
  const Index run = std::max<Index>(piece_bytes / row_bytes, 1);
  for (Index first = 0; first < rows; first += run) visit(first, std::min(run, rows - first));
}

/// Says that these bytes of a tensor have been read. If it is in a mapped file, their pages stop counting as this
/// process's memory. Their contents do not change.
inline void release_pages(const TensorState& tensor, const std::byte* bytes, Index size) {
  constexpr Index least_worth_releasing = Index{128} << 10;
  if (size < least_worth_releasing) return;
  // A fault maps the pages around it too, up to a huge page, and so brings back some that were released.
  constexpr auto reach = static_cast<Index>(huge_page_bytes);
  const auto advise = [&](int advice) {
    auto* const file = static_cast<std::byte*>(tensor.owner.get());
    std::byte* const first = file + (bytes - file) / reach * reach;
    ::madvise(first, bytes + size - first, advice);  // Only advice: a load works without it.
  };
  if (tensor.storage == Storage::read_only_mapping) advise(MADV_DONTNEED);
#ifdef MADV_PAGEOUT
  // Slower, but the other would lose what has been written to a page.
  if (tensor.storage == Storage::private_mapping) advise(MADV_PAGEOUT);
#endif
}

/// Calls `read(first, count, bytes)` for runs of the given rows of a contiguous tensor. If that is in a mapped file,
/// the pages that were read do not stay resident.
inline void read_rows(const AnyTensor<Cpu>& tensor, Index first_row, Index rows,
                      FunctionRef<void(Index, Index, const std::byte*)> read) {
  const Index pitch = bytes_per_row(tensor.type());
  for_each_piece(rows, pitch, [&](Index done, Index count) {
    const std::byte* const bytes = ref_of(tensor).data<const std::byte>() + (first_row + done) * pitch;
    read(first_row + done, count, bytes);
    release_pages(state_of(tensor), bytes, count * pitch);
  });
}

/// Writes the first `rows` of a contiguous tensor with what `make(first, count, bytes)` puts in host memory.
template <Eager B>
void fill_rows(const AnyTensor<B>& tensor, Index rows, FunctionRef<void(Index, Index, std::byte*)> make) {
  const Index pitch = bytes_per_row(tensor.type());
  for_each_piece(rows, pitch, [&](Index first, Index count) {
    std::byte* const place = ref_of(tensor).template data<std::byte>() + first * pitch;
    if constexpr (Queued<B>) {
      std::vector<std::byte> on_host(count * pitch);
      make(first, count, on_host.data());
      tensor.backend().copy_from_host(place, on_host.data(), count * pitch);
      tensor.backend().synchronize();  // Or every piece would wait in pinned memory.
    } else {
      make(first, count, place);
    }
  });
}

}  // namespace jagrec::detail
