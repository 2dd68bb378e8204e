#pragma once

#include <numeric>
#include <vector>

#include "jagrec/core/shape.hpp"

namespace jagrec::detail {

/// Sets of numbers, which can be joined.
class DisjointSets {
 public:
  explicit DisjointSets(Index count) : parents_(count) { std::iota(parents_.begin(), parents_.end(), 0); }

  /// One member that stands for the whole set.
  Index find(Index member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }

  void join(Index a, Index b) { parents_[find(a)] = find(b); }

 private:
  std::vector<Index> parents_;
};

}  // namespace jagrec::detail
