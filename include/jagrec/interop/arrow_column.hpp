#pragma once

#include <bit>
#include <charconv>
#include <concepts>
#include <cstdint>
#include <string_view>
#include <system_error>
#include <utility>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"

// Arrow's C data interface. Whoever hands over an array defines these, so jagrec needs no Arrow header.
struct ArrowArray;
struct ArrowSchema;

namespace jagrec {
namespace detail {

/// Which items of an array are not null.
struct ArrowValidity {
  const std::uint8_t* bits = nullptr;  // Null if all are valid.

  template <class Array>
  static ArrowValidity of(const Array& array) {
    return {array.null_count == 0 ? nullptr : static_cast<const std::uint8_t*>(array.buffers[0])};
  }

  bool operator[](Index i) const { return bits == nullptr || ((bits[i / 8] >> (i % 8)) & 1) != 0; }
};

/// The values [begin, end) of a column.
struct ArrowRange {
  Index begin;
  Index end;
};

struct ArrowAccess;

}  // namespace detail

/// A view of an Arrow array as a bag for each row: a list, a large list or a fixed-size list of numbers, or numbers, of
/// which each is a bag of one. A null row is an empty bag, and a null number is left out. The array may be a slice. The
/// caller keeps it, and releases it after the last use of this view and of what borrows from it.
class ArrowColumn {
 public:
  /// Throws if the array is of another type or has been released.
  template <std::same_as<ArrowSchema> Schema, std::same_as<ArrowArray> Array>
  ArrowColumn(const Schema& schema, const Array& array)
      : name_(schema.release != nullptr && schema.name != nullptr ? schema.name : ""),
        first_(array.offset),
        rows_(array.length) {
    expect_live(schema, array);
    const std::string_view format = schema.format;
    const bool has_offsets = format == "+l" || format == "+L";
    if (!has_offsets && !format.starts_with("+w:")) {
      read_values(schema, array);
      // The rows are the values, so a null number is a null row.
      valid_rows_ = std::exchange(valid_values_, {});
      value_count_ += std::exchange(first_value_, 0);
      return;
    }
    expect_layout(schema, array, has_offsets ? 2 : 1, 1);
    valid_rows_ = detail::ArrowValidity::of(array);
    if (format == "+l") narrow_offsets_ = static_cast<const std::int32_t*>(aligned(array.buffers[1], 4));
    if (format == "+L") wide_offsets_ = static_cast<const Index*>(aligned(array.buffers[1], 8));
    if (has_offsets ? rows_ > 0 && array.buffers[1] == nullptr : !read_width(format.substr(3))) {
      fail("expected offsets or a width for the format \"", format, "\", got none");
    }
    expect_live(*schema.children[0], *array.children[0]);
    read_values(*schema.children[0], *array.children[0]);
  }

  Index rows() const { return rows_; }

 private:
  friend detail::ArrowAccess;

  /// Far above any real array, and low enough that two such numbers multiply without overflow.
  static constexpr Index longest = Index{1} << 40;
  static constexpr Index widest = Index{1} << 21;

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    detail::fail("Arrow", "column \"", name_, "\": ", parts...);
  }

  void expect_live(const auto& schema, const auto& array) const {
    if (schema.release == nullptr || array.release == nullptr) fail("expected an array, got one that was released");
    if (array.offset < 0 || array.length < 0 || array.offset > longest || array.length > longest) {
      fail("expected an offset and a length, got ", array.offset, " and ", array.length);
    }
    if (schema.dictionary != nullptr) fail("expected numbers, got a dictionary; decode it first");
  }

  void expect_layout(const auto& schema, const auto& array, Index buffers, Index children) const {
    if (array.n_buffers == buffers && array.n_children == children && schema.n_children == children) return;
    fail("expected an array of the format \"", schema.format, "\", got one with ", array.n_buffers, " buffers and ",
         array.n_children, " children");
  }

  /// Arrow only recommends alignment.
  const void* aligned(const void* buffer, Index bytes) const {
    if (std::bit_cast<std::uintptr_t>(buffer) % bytes != 0) fail("expected a buffer aligned to ", bytes, " bytes");
    return buffer;
  }

  bool read_width(std::string_view digits) {
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), width_);
    return error == std::errc() && end == digits.data() + digits.size() && width_ >= 0 && width_ <= widest;
  }

  void read_values(const auto& schema, const auto& array) {
    constexpr std::string_view formats = "?fge?ilC";  // Of each DType.
    const std::string_view format = schema.format;
    if (format.size() != 1 || format == "?" || formats.find(format) == std::string_view::npos) {
      fail("expected int32, int64, uint8 or floats, or lists of those, got the format \"", format, '"');
    }
    expect_layout(schema, array, 2, 0);
    if (array.length > 0 && array.buffers[1] == nullptr) fail("expected a buffer of values, got none");
    dtype_ = static_cast<DType>(formats.find(format));
    values_ = aligned(array.buffers[1], size_of(dtype_));
    valid_values_ = detail::ArrowValidity::of(array);
    first_value_ = array.offset;
    value_count_ = array.length;
  }

  /// Where a row's values lie in the buffer, whether or not it is null.
  detail::ArrowRange range_of(Index row) const {
    const auto offset = [&](Index i) -> Index {
      return wide_offsets_ != nullptr ? wide_offsets_[i] : narrow_offsets_ != nullptr ? narrow_offsets_[i] : i * width_;
    };
    const Index begin = offset(first_ + row);
    const Index end = offset(first_ + row + 1);
    if (begin < 0 || end < begin || end > value_count_) {
      fail("row ", row, ": expected offsets within ", value_count_, " values, got ", begin, " and ", end);
    }
    return {first_value_ + begin, first_value_ + end};
  }

  std::string_view name_;
  Index first_;
  Index rows_;
  detail::ArrowValidity valid_rows_;
  const std::int32_t* narrow_offsets_ = nullptr;
  const Index* wide_offsets_ = nullptr;
  Index width_ = 1;  // Of a bag, if there are no offsets.
  DType dtype_ = DType::none;
  const void* values_ = nullptr;
  detail::ArrowValidity valid_values_;
  Index first_value_ = 0;
  Index value_count_ = 0;
};

namespace detail {

/// Reads a column's bags.
struct ArrowAccess {
  const ArrowColumn& column;

  /// Rows [first, first + count) of it.
  ArrowColumn rows(Index first, Index count) const {
    if (first > column.rows_ - count) column.fail("expected ", first + count, " rows, got ", column.rows_);
    ArrowColumn part = column;
    part.first_ += first;
    part.rows_ = count;
    return part;
  }

  DType dtype() const { return column.dtype_; }
  const void* values() const { return column.values_; }

  /// The first of its own offsets, if those are a JaggedTensor's but for where they start.
  const Index* wide_offsets() const {
    return column.wide_offsets_ != nullptr ? column.wide_offsets_ + column.first_ : nullptr;
  }

  /// All the values that its rows span.
  ArrowRange span() const {
    if (column.rows_ == 0) return {0, 0};
    const ArrowRange all{column.range_of(0).begin, column.range_of(column.rows_ - 1).end};
    if (all.end < all.begin) column.fail("expected offsets that rise, got a last one below the first");
    return all;
  }

  /// Calls `visit(row, run)` for each run of values that are not null, in order. Every row has at least one, which may
  /// be empty. The runs lie within `span()`, and do not overlap.
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    const Index last = span().end;
    for (Index row = 0; row < column.rows_; ++row) {
      auto [begin, end] = column.range_of(row);
      if (end > last) column.fail("row ", row, ": expected offsets that rise, got one above the last");
      if (!column.valid_rows_[column.first_ + row]) end = begin;
      for (Index i = begin; column.valid_values_.bits != nullptr && i < end; ++i) {
        if (!column.valid_values_[i]) visit(row, ArrowRange{std::exchange(begin, i + 1), i});
      }
      visit(row, ArrowRange{begin, end});
    }
  }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    column.fail(parts...);
  }
};

}  // namespace detail
}  // namespace jagrec
