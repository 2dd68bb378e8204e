#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "tests/emulator/src/memory.hpp"

namespace emulator::detail::checker {

/// Ticks at each launch, block, barrier and fence. Blocks run one at a time, so a time also tells its block.
using Time = uint32_t;

struct Access {
  Time time = 0;
  uint16_t thread = 0;
  bool atomic = false;
};

/// The accesses to some bytes that a later one could race with. Of two reads by different threads, at least one is
/// not the writer's own.
struct History {
  Access write, read, other_read;
};

/// Four bytes share one history until a launch accesses only some of them.
struct Word {
  static constexpr size_t bytes = 4;

  History whole;
  Time split_in_launch = 0;
  uint32_t split_index = 0;
};

/// The histories of as many bytes as allocations are aligned to, so that a page is part of at most one.
struct Page {
  static constexpr size_t bytes = allocation_alignment;

  uintptr_t allocation_end = 0;
  std::array<Word, bytes / Word::bytes> words;
};

/// The pages that one launch has touched. The next launch reuses them uncleared, since it ignores earlier times.
class Shadow {
 public:
  void begin_launch(Time time) {
    launch_ = time;
    pages_used_ = 0;
    split_words_.clear();
  }

  /// The page of `address`, or null if this launch has not added it.
  Page* find(uintptr_t address) {
    const Slot& slot = slot_for(address / Page::bytes);
    return slot.launch == launch_ ? slot.page : nullptr;
  }

  Page& add(uintptr_t address) {
    if (2 * pages_used_ >= slots_.size()) grow();
    if (pages_used_ == pages_.size()) pages_.emplace_back();
    Page& page = pages_[pages_used_++];
    slot_for(address / Page::bytes) = {address / Page::bytes, &page, launch_};
    return page;
  }

  bool is_split(const Word& word) const { return word.split_in_launch == launch_; }

  /// A history for each byte of `word`.
  std::array<History, Word::bytes>& split(Word& word) {
    if (!is_split(word)) {
      word.split_in_launch = launch_;
      word.split_index = static_cast<uint32_t>(split_words_.size());
      split_words_.emplace_back().fill(word.whole);
    }
    return split_words_[word.split_index];
  }

 private:
  /// Of a hash table with linear probing. It is empty unless it belongs to this launch.
  struct Slot {
    uintptr_t key = 0;
    Page* page = nullptr;
    Time launch = 0;
  };

  Slot& slot_for(uintptr_t key) {
    for (size_t index = key * 0x9E3779B97F4A7C15 >> 32;; ++index) {
      Slot& slot = slots_[index & (slots_.size() - 1)];
      if (slot.launch != launch_ || slot.key == key) return slot;
    }
  }

  void grow() {
    for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (slot.launch == launch_) slot_for(slot.key) = slot;
    }
  }

  Time launch_ = 0;
  std::vector<Slot> slots_ = std::vector<Slot>(1024);
  std::deque<Page> pages_;
  size_t pages_used_ = 0;
  std::vector<std::array<History, Word::bytes>> split_words_;
};

}  // namespace emulator::detail::checker
