#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "jagrec/core/keys.hpp"
#include "jagrec/cuda/status.cuh"
#include "jagrec/ops/rejections.hpp"

// A kernel cannot throw. It writes the numbers of what it found into its queue's one record, stays in bounds and goes
// on. The next synchronisation adds the names, which stayed on the host, and throws.
namespace jagrec::detail::device {

/// The type that CUDA's 64-bit atomics take.
using Word = unsigned long long;

/// Each but `offsets` is the function of that name in ops/rejections.hpp, and has its numbers, in order.
enum class Fault : std::uint8_t {
  length,
  first_offset,
  falling_offset,
  last_offset,
  offsets,
  stride,
  stride_total,
  uneven_keys,
  inverse_index,
  id,
  id_in_gradient,
  unweighable_bag,
  unpadded_length,
  count,
  other_bags,
  index,
  division_by_zero,
  overflow,
  overflow_in_group,
  loss,
  gradient
};

/// All zeros while there is no fault.
struct FaultRecord {
  static constexpr int most_numbers = 6;

  Word ticket;        // Of the first call that found one.
  Word priority;      // Of the earliest that that call has found.
  Word refuses_step;  // Whether any call has found one since a capturable optimizer's last step.
  Word lock;
  Word site;
  Word kind;
  Word numbers[most_numbers];
};

/// What one call's kernels report through.
struct FaultReporter {
  FaultRecord* record;
  Word ticket;
  Word site;
  /// If not null, any report sets it, even one that an earlier fault hides.
  Word* found = nullptr;

  /// Of all that a call reports, the one with the least `order` is kept, whichever thread comes first.
  template <class... Numbers>
  __device__ void report(Index order, Fault kind, Numbers... numbers) const {
    static_assert(sizeof...(numbers) <= FaultRecord::most_numbers);
    if (found != nullptr) atomicExch(found, Word{1});
    atomicExch(&record->refuses_step, Word{1});
    const Word owner = atomicCAS(&record->ticket, Word{0}, ticket);
    const Word priority = ~static_cast<Word>(order);
    if ((owner != 0 && owner != ticket) || atomicMax(&record->priority, priority) >= priority) return;
    while (atomicCAS(&record->lock, Word{0}, Word{1}) != 0) continue;
    __threadfence();
    if (atomicMax(&record->priority, priority) == priority) {
      atomicExch(&record->site, site);
      atomicExch(&record->kind, static_cast<Word>(kind));
      Word* number = record->numbers;
      (atomicExch(number++, static_cast<Word>(numbers)), ...);
    }
    __threadfence();
    atomicExch(&record->lock, Word{0});
  }
};

/// An order that puts all of one stage before the next. A tensor on a GPU has fewer than 2^40 elements.
constexpr Index in_stage(Index stage, Index position) { return stage << 40 | position; }

/// The names that a call's faults may need.
struct FaultSite {
  std::string operation;
  Keys keys{};
  Keys tables{};

  bool operator==(const FaultSite&) const = default;
};

[[noreturn]] inline void throw_fault(const FaultRecord& record, const FaultSite& site) {
  const std::string& operation = site.operation;
  const auto n = [&](int i) { return static_cast<Index>(record.numbers[i]); };
  switch (static_cast<Fault>(record.kind)) {
    case Fault::length:
      reject_length(operation, n(0), n(1));
    case Fault::first_offset:
      reject_first_offset(operation, n(0));
    case Fault::falling_offset:
      reject_falling_offset(operation, n(0), n(1), n(2));
    case Fault::last_offset:
      reject_last_offset(operation, n(0), n(1));
    case Fault::stride:
      reject_stride(operation, n(0), n(1), n(2));
    case Fault::stride_total:
      reject_stride_total(operation, n(0), n(1));
    case Fault::uneven_keys:
      reject_uneven_keys(operation, n(0), n(1));
    case Fault::inverse_index:
      reject_inverse_index(operation, n(0), n(1), n(2), n(3));
    case Fault::id:
      reject_id(operation, site.keys[n(0)], site.tables[n(1)], n(2), n(3), n(4), n(5) != 0);
    case Fault::id_in_gradient:
      reject_id_in_gradient(n(0), n(1));
    case Fault::unweighable_bag:
      reject_unweighable_bag(operation, site.keys[n(0)], n(1), n(2), n(3));
    case Fault::unpadded_length:
      reject_unpadded_length(operation, n(0), n(1), n(2));
    case Fault::count:
      reject_count(operation, n(0), n(1), n(2));
    case Fault::other_bags:
      reject_other_bags(operation, n(0), n(1), n(2));
    case Fault::index:
      reject_index(operation, n(0), n(1), n(2));
    case Fault::division_by_zero:
      reject_division_by_zero(operation);
    case Fault::overflow:
      reject_overflow(operation, static_cast<DType>(n(0)), std::bit_cast<double>(n(1)), n(2));
    case Fault::overflow_in_group:
      reject_overflow_in_group(site.keys[n(0)], static_cast<DType>(n(1)), std::bit_cast<double>(n(2)), n(3));
    case Fault::loss:
      reject_loss(std::bit_cast<float>(static_cast<std::uint32_t>(n(0))));
    case Fault::gradient:
      reject_gradient(site.keys[n(0)], std::bit_cast<double>(n(1)));
    case Fault::offsets:
      break;
  }
  fail(operation, "expected offsets that rise from 0 to ", n(3), ", got ", n(0), " and ", n(1), " for bag ", n(2));
}

/// Numbers the calls and the sites of one queue. Any number of threads may use it at once.
class FaultSites {
 public:
  FaultReporter reporter(FaultRecord* record, FaultSite site) {
    const std::scoped_lock lock(mutex_);
    const auto known = std::find(sites_.rbegin(), sites_.rend(), site);
    if (known != sites_.rend()) return {record, ++calls_, forgotten_ + (sites_.rend() - known - 1)};
    if (sites_.size() == most_sites) {
      sites_.pop_front();
      ++forgotten_;
    }
    sites_.push_back(std::move(site));
    return {record, ++calls_, forgotten_ + sites_.size() - 1};
  }

  [[noreturn]] void throw_for(const FaultRecord& record) {
    const std::scoped_lock lock(mutex_);
    if (record.site < forgotten_) fail("Cuda", "a kernel found a bad id or a malformed batch");
    throw_fault(record, sites_.at(record.site - forgotten_));
  }

 private:
  /// A captured graph keeps a site's number, so sites stay. This bounds them where each request has other keys.
  static constexpr std::size_t most_sites = 4096;

  std::mutex mutex_;
  std::deque<FaultSite> sites_;
  Word forgotten_ = 0;
  Word calls_ = 0;
};

}  // namespace jagrec::detail::device
