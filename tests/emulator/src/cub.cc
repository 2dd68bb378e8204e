#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "tests/emulator/include/cub/device/device_radix_sort.cuh"
#include "tests/emulator/include/cub/device/device_scan.cuh"
#include "tests/emulator/src/library_call.hpp"

namespace emulator::detail {
namespace {

/// It grows with the count, so that scratch sized for a smaller call is refused.
size_t scratch_needed(int64_t count) { return 511 + static_cast<size_t>(count) / 4; }

/// Queues `work` on operands that may overlap neither each other nor the scratch, which it overwrites.
cudaError_t queue_with_scratch(void* scratch, size_t scratch_bytes, int64_t count, std::vector<Operand> operands,
                               cudaStream_t stream, Work work) {
  // The real one returns any error that the thread has had and has not read.
  if (const cudaError_t earlier = cudaGetLastError(); earlier != cudaSuccess) return earlier;
  const ApiLock lock;
  if (count < 0 || scratch_bytes < scratch_needed(count)) return failed(cudaErrorInvalidValue);
  operands.push_back({"CUB's scratch", scratch, scratch_bytes});
  for (size_t i = 0; i < operands.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      if (operands[i].overlaps(operands[j])) fault("%s overlaps %s", operands[i].name, operands[j].name);
    }
  }
  return queue_library_call(stream, std::move(operands), [scratch, count, work = std::move(work)] {
    std::memset(scratch, 0xFF, scratch_needed(count));
    work();
  });
}

/// For each pair in sorted order, its digits and the position that it came from.
using Ranking = std::vector<std::pair<uint64_t, size_t>>;

Ranking rank(const Sort& sort) {
  const size_t key_bytes = sort.keys.element_bytes;
  const uint64_t sign = sort.signed_keys ? uint64_t{1} << (8 * key_bytes - 1) : 0;
  Ranking ranking(sort.count);
  for (size_t i = 0; i < ranking.size(); ++i) {
    uint64_t key = 0;
    std::memcpy(&key, static_cast<const char*>(sort.keys.current) + i * key_bytes, key_bytes);
    ranking[i] = {(key ^ sign) << (64 - sort.end_bit) >> (64 - sort.end_bit + sort.begin_bit), i};
  }
  std::ranges::sort(ranking);
  return ranking;
}

/// Leaves the column in order in one of its buffers, and 0xFF in the other.
void reorder(const SortColumn& column, const Ranking& ranking, bool swapped) {
  const size_t size = column.element_bytes, bytes = ranking.size() * size;
  for (size_t i = 0; i < ranking.size(); ++i) {
    std::memcpy(static_cast<char*>(column.alternate) + i * size,
                static_cast<const char*>(column.current) + ranking[i].second * size, size);
  }
  if (!swapped) std::memcpy(column.current, column.alternate, bytes);
  std::memset(swapped ? column.current : column.alternate, 0xFF, bytes);
}

}  // namespace

cudaError_t queue_scan(void* scratch, size_t& scratch_bytes, const Scan& scan, cudaStream_t stream) {
  if (scratch == nullptr) {
    scratch_bytes = scratch_needed(scan.count);
    return cudaSuccess;
  }
  std::vector<Operand> operands{{"a scan's output", scan.out, scan.count * scan.out_element_bytes}};
  const bool in_place = scan.in == scan.out && scan.in_element_bytes == scan.out_element_bytes;
  if (!in_place) operands.push_back({"a scan's input", scan.in, scan.count * scan.in_element_bytes});
  return queue_with_scratch(scratch, scratch_bytes, scan.count, std::move(operands), stream,
                            [scan] { scan.run(scan); });
}

cudaError_t queue_sort(void* scratch, size_t& scratch_bytes, const Sort& sort, cudaStream_t stream, bool& swapped) {
  if (sort.begin_bit < 0 || sort.begin_bit > sort.end_bit ||
      std::cmp_greater(sort.end_bit, 8 * sort.keys.element_bytes)) {
    fault("a sort's bits [%d, %d) are not within its keys", sort.begin_bit, sort.end_bit);
  }
  if (scratch == nullptr) {
    scratch_bytes = scratch_needed(sort.count);
    return cudaSuccess;
  }
  if (sort.count == 0 || sort.begin_bit == sort.end_bit) return cudaSuccess;

  // Two in three, so that a loop with two sorts in it still sees both outcomes for each.
  thread_local unsigned sorts = 0;
  const bool swap = ++sorts % 3 != 0;
  const size_t key_bytes = sort.count * sort.keys.element_bytes, value_bytes = sort.count * sort.values.element_bytes;
  std::vector<Operand> operands{{"a sort's key buffer", sort.keys.current, key_bytes},
                                {"a sort's alternate key buffer", sort.keys.alternate, key_bytes},
                                {"a sort's value buffer", sort.values.current, value_bytes},
                                {"a sort's alternate value buffer", sort.values.alternate, value_bytes}};
  const cudaError_t status = queue_with_scratch(scratch, scratch_bytes, sort.count, std::move(operands), stream, [=] {
    const Ranking ranking = rank(sort);
    reorder(sort.keys, ranking, swap);
    reorder(sort.values, ranking, swap);
  });
  swapped = swap && status == cudaSuccess;
  return status;
}

}  // namespace emulator::detail
