#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "jagrec/core/tensor.hpp"
#include "jagrec/ops/primitives.hpp"

// Reads and writes chosen rows of a weight, outside any graph. The rows must be distinct and within the weight.
namespace jagrec::detail {

struct RowCopy {
  std::byte* weight;
  std::byte* packed;
  const Index* rows;
  Index row_bytes;
  bool writes_weight;

  JAGREC_HOST_DEVICE void operator()(Index i) const {
    std::byte* const own = weight + rows[i] * row_bytes;
    std::byte* const other = packed + i * row_bytes;
    ::memcpy(writes_weight ? own : other, writes_weight ? other : own, row_bytes);
  }
};

/// Between those rows and the first rows of `packed`, on the weight's backend.
template <Eager B>
void copy_rows_at(const AnyTensor<B>& weight, const Tensor<Index>& rows, const AnyTensor<B>& packed,
                  bool writes_weight) {
  const AnyTensor<B> own_rows = transfer(rows, weight.backend());
  const Index width = weight.shape().numel(1);
  const RowCopy copy{ref_of(weight).template data<std::byte>(), ref_of(packed).template data<std::byte>(),
                     ref_of(own_rows).template data<const Index>(), width * size_of(weight.dtype()), writes_weight};
  if constexpr (Queued<B>) {
    const auto scope = device_scope(weight.backend());
    for_each_item(weight.backend(), rows.numel(), width, copy);
  } else {
    // The rows are far apart, so the processor cannot guess the next.
    constexpr Index lookahead = 8;
    const Index count = rows.numel();
    for (Index i = 0; i < count; ++i) {
      const std::byte* const later = copy.weight + copy.rows[std::min(i + lookahead, count - 1)] * copy.row_bytes;
      for (Index at = 0; at < std::min<Index>(copy.row_bytes, 1024); at += cache_line_bytes)
        __builtin_prefetch(later + at);
      copy(i);
    }
  }
}

template <Eager B>
AnyTensor<B> rows_at(const AnyTensor<B>& weight, const Tensor<Index>& rows) {
  const TensorType type{weight.dtype(), weight.shape().with_size(0, rows.numel())};
  AnyTensor<B> packed = AnyTensor<B>::empty(type, on_heap(weight.backend()));
  copy_rows_at(weight, rows, packed, /*writes_weight=*/false);
  return packed;
}

/// `values` are on the host, or on the weight's backend.
template <Eager B, Eager From>
void set_rows_at(const AnyTensor<B>& weight, const Tensor<Index>& rows, const AnyTensor<From>& values) {
  copy_rows_at(weight, rows, transfer(values, weight.backend()), /*writes_weight=*/true);
}

}  // namespace jagrec::detail
