#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/io/pieces.hpp"
#include "jagrec/io/safetensors_file.hpp"
#include "jagrec/pytree/fields.hpp"

namespace jagrec::detail {

/// Where some elements lie in a tensor, which is taken as a matrix with a row for each place on its first axis.
struct BlockPlace {
  std::string name{};
  Shape whole{};
  Index first_row = 0;
  Index first_column = 0;
  JAGREC_FIELDS(name, whole, first_row, first_column)
};

struct Block {
  BlockPlace place;
  AnyTensor<Cpu> tensor;
  /// If it is mapped from a file that has checksums.
  std::string file{};
  std::string checksum{};
};

/// Blocks of tensors, from which any other block of them can be read, however they were cut.
class BlockSet {
 public:
  void add(Block block) {
    const auto& [name, whole, first_row, first_column] = block.place;
    const Shape& shape = block.tensor.shape();
    if (whole.numel() == dynamic || whole.rank() != shape.rank() || first_row < 0 ||
        first_row > rows_of(whole) - rows_of(shape) || first_column < 0 ||
        first_column > whole.numel(1) - shape.numel(1)) {
      fail(name, "expected a block within ", whole, ", got ", shape, " at ", first_row, ", ", first_column);
    }
    blocks_[name].push_back(std::move(block));
  }

  bool contains(const std::string& name) const { return blocks_.contains(name); }
  const Shape& whole_of(const std::string& name) const { return blocks_.at(name).front().place.whole; }

  std::set<std::string> names() const {
    std::set<std::string> all;
    for (const auto& entry : blocks_) all.insert(entry.first);
    return all;
  }

  /// Throws unless the set has each element of this block exactly once, in a tensor of that type and size, and the
  /// blocks that hold them match their checksums.
  void expect(const BlockPlace& place, const TensorType& type) const {
    if (!contains(place.name)) fail(place.name, "expected this tensor, got a checkpoint without it");
    const Area wanted = area_of(place, type.shape);
    std::vector<Area> found;
    Index elements = 0;
    for (const auto& [stored, tensor, file, checksum] : blocks_.at(place.name)) {
      if (tensor.dtype() != type.dtype || stored.whole != place.whole) {
        fail(place.name, "expected ", TensorType{type.dtype, place.whole}, ", got ",
             TensorType{tensor.dtype(), stored.whole});
      }
      const Area common = wanted & area_of(stored, tensor.shape());
      if (common.size() == 0) continue;
      if (std::ranges::any_of(found, [&](const Area& other) { return (other & common).size() > 0; })) {
        fail(place.name, "expected each element once, got blocks that overlap at row ", common.first_row);
      }
      if (!checksum.empty()) expect_checksum(text(file, ": ", place.name), checksum, checksum_of_elements(tensor));
      found.push_back(common);
      elements += common.size();
    }
    if (elements != wanted.size())
      fail(place.name, "expected ", wanted.size(), " elements, got blocks with a gap, and only ", elements);
  }

  /// Writes a block that has passed `expect` to the first `rows` of a tensor.
  template <Eager B>
  void read(const BlockPlace& place, const AnyTensor<B>& into, Index rows) const {
    fill_rows(into, rows, [&](Index first, Index count, std::byte* bytes) {
      const Area wanted{place.first_row + first, place.first_row + first + count, place.first_column,
                        place.first_column + into.shape().numel(1)};
      for (const Block& block : blocks_.at(place.name)) copy_overlap(block, wanted, bytes);
    });
  }

 private:
  struct Area {
    Index first_row;
    Index end_row;
    Index first_column;
    Index end_column;

    Index size() const {
      return std::max<Index>(end_row - first_row, 0) * std::max<Index>(end_column - first_column, 0);
    }
    Index offset_of(Index row, Index column) const {
      return (row - first_row) * (end_column - first_column) + column - first_column;
    }

    friend Area operator&(const Area& a, const Area& b) {
      return {std::max(a.first_row, b.first_row), std::min(a.end_row, b.end_row),
              std::max(a.first_column, b.first_column), std::min(a.end_column, b.end_column)};
    }
  };

  static std::string checksum_of_elements(const AnyTensor<Cpu>& tensor) {
    Checksum sum;
    read_rows(tensor, 0, rows_of(tensor.shape()), [&](Index /*first*/, Index count, const std::byte* bytes) {
      sum.add(bytes, count * bytes_per_row(tensor.type()));
    });
    return sum.hex();
  }

  static void copy_overlap(const Block& block, const Area& wanted, std::byte* destination) {
    const Area held = area_of(block.place, block.tensor.shape());
    const Area common = wanted & held;
    if (common.size() == 0) return;
    const Index element = size_of(block.tensor.dtype());
    const auto copy = [&](Index first, Index count, const std::byte* bytes) {
      for (Index i = 0; i < count; ++i) {
        std::copy_n(bytes + held.offset_of(held.first_row + i, common.first_column) * element,
                    (common.end_column - common.first_column) * element,
                    destination + wanted.offset_of(held.first_row + first + i, common.first_column) * element);
      }
    };
    read_rows(block.tensor, common.first_row - held.first_row, common.end_row - common.first_row, copy);
  }

  static Area area_of(const BlockPlace& place, const Shape& shape) {
    return {place.first_row, place.first_row + rows_of(shape), place.first_column, place.first_column + shape.numel(1)};
  }

  std::map<std::string, std::vector<Block>> blocks_;
};

}  // namespace jagrec::detail
