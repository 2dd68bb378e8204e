#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/call.hpp"

namespace jagrec::detail {

/// The vector of a matrix's row that starts at a column.
struct VectorPlace {
  Index operand = 0;
  Index column = 0;
  JAGREC_FIELDS(operand, column)

  auto operator<=>(const VectorPlace&) const = default;
};

struct VectorPair {
  VectorPlace left{};
  VectorPlace right{};
  JAGREC_FIELDS(left, right)
};

/// The dot products of some pairs of each sample's vectors: a dot interaction, in a program that is compiled for
/// serving. The operands are matrices. Where `broadcasts`, one with one row is for all.
class PairDots {
 public:
  static constexpr std::string_view name = "jagrec.pair_dots";
  static constexpr OpTraits traits{.is_pure = true};
  /// The kernel multiplies so many vectors by so many others at once.
  static constexpr Index block_size = 4;

  struct Attributes {
    Index width = 0;
    std::vector<VectorPair> pairs{};
    bool broadcasts = false;
    JAGREC_FIELDS(width, pairs, broadcasts)
  };

  [[gnu::cold]] explicit PairDots(Attributes attributes) : attributes_(std::move(attributes)) {
    std::map<VectorPlace, Index> numbers;
    for (const VectorPair& pair : attributes_.pairs) numbers.insert({{pair.left, 0}, {pair.right, 0}});
    for (auto& [place, number] : numbers) {
      number = std::ssize(vectors_);
      vectors_.push_back(place);
    }
    while (vectors_.size() % block_size != 0) vectors_.push_back(vectors_.back());
    std::map<std::array<Index, 2>, Index> block_numbers;
    for (const VectorPair& pair : attributes_.pairs) {
      const auto [left, right] = std::minmax(numbers[pair.left], numbers[pair.right]);
      const std::array block{left - left % block_size, right - right % block_size};
      const auto [entry, is_new] = block_numbers.try_emplace(block, std::ssize(blocks_));
      if (is_new) blocks_.push_back(block);
      places_.push_back((entry->second * block_size + left % block_size) * block_size + right % block_size);
    }
  }

  const Attributes& attributes() const { return attributes_; }

  /// Those that are in a pair, padded to whole blocks.
  const std::vector<VectorPlace>& vectors() const { return vectors_; }

  /// For each block, its first left and right vectors among those.
  const std::vector<std::array<Index, 2>>& blocks() const { return blocks_; }

  /// Where each pair's product is among those of the blocks.
  const std::vector<Index>& places() const { return places_; }

  void infer(const Signature& types) const {
    const auto is_for_all = [&](Index i) { return attributes_.broadcasts && types[i].shape[0] == 1; };
    Index lead = 0;
    while (lead + 1 < types.operand_count() && is_for_all(lead)) ++lead;
    for (Index i = lead + 1; i < types.operand_count(); ++i) {
      if (!is_for_all(i)) types.expect(i, "features", DType::float32, {types[lead].shape[0], dynamic});
    }
    types.add_output(DType::float32, {types.size(lead, 0), std::ssize(places_)});
  }

 private:
  Attributes attributes_;
  std::vector<VectorPlace> vectors_;
  std::vector<std::array<Index, 2>> blocks_;
  std::vector<Index> places_;
};

JAGREC_INLINE void kernel(const PairDots& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
