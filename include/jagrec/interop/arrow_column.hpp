#pragma once

#include <algorithm>
#include <bit>
#include <charconv>
#include <concepts>
#include <cstdint>
#include <optional>
#include <string_view>
#include <system_error>
#include <utility>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"
#include "jagrec/core/offsets.hpp"
#include "jagrec/interop/arrow_format.hpp"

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

/// An array of numbers: items [first, first + count) of its buffers.
struct ArrowNumbers {
  char format = 'n';  // That of the null type, which has no buffers.
  const void* items = nullptr;
  ArrowValidity valid{};
  Index first = 0;
  Index count = 0;
};

struct ArrowAccess;

}  // namespace detail

/// A view of an Arrow array as a bag for each row: a list, a large list or a fixed-size list of numbers, or numbers, of
/// which each is a bag of one. The numbers may be of any width or sign, or dictionary-encoded. A null row is an empty
/// bag, and a null number is left out, so the null type gives only empty bags. The array may be a slice. The caller
/// keeps it, and releases it after the last use of this view and of what borrows from it.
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
      read_values(schema, array, "");
      // The rows are the values, so a null number is a null row.
      valid_rows_ = std::exchange(values_.valid, {});
      values_.count += std::exchange(values_.first, 0);
      return;
    }
    expect_layout(schema, array, has_offsets ? 2 : 1, 1);
    valid_rows_ = detail::ArrowValidity::of(array);
    if (format == "+l") narrow_offsets_ = static_cast<const std::int32_t*>(aligned(array.buffers[1], 4));
    if (format == "+L") wide_offsets_ = static_cast<const Index*>(aligned(array.buffers[1], 8));
    if (has_offsets ? rows_ > 0 && array.buffers[1] == nullptr : !read_width(format.substr(3))) {
      fail("expected a list's offsets or width, got none");
    }
    expect_live(*schema.children[0], *array.children[0]);
    read_values(*schema.children[0], *array.children[0], "lists of ");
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
  }

  void expect_layout(const auto& schema, const auto& array, Index buffers, Index children) const {
    if (array.n_buffers == buffers && array.n_children == children && schema.n_children == children) return;
    fail("expected an array of ", detail::describe_arrow_format(schema.format), ", got one with ", array.n_buffers,
         " buffers and ", array.n_children, " children");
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

  /// `within` says what holds the array, for a message.
  void read_values(const auto& schema, const auto& array, std::string_view within) {
    if (std::string_view(schema.format) == "n") {
      narrow_offsets_ = nullptr;
      wide_offsets_ = nullptr;
      width_ = 0;
      return;
    }
    values_ = read_numbers(schema, array, within);
    if (schema.dictionary == nullptr) return;
    if (array.dictionary == nullptr) fail("expected a dictionary, got none");
    expect_live(*schema.dictionary, *array.dictionary);
    if (schema.dictionary->dictionary != nullptr)
      fail("expected a dictionary of numbers, got one of another dictionary");
    dictionary_ = read_numbers(*schema.dictionary, *array.dictionary,
                               within.empty() ? "a dictionary of " : "lists with a dictionary of ");
  }

  detail::ArrowNumbers read_numbers(const auto& schema, const auto& array, std::string_view within) const {
    if (!detail::is_arrow_number(schema.format)) {
      fail("expected numbers or lists of numbers, got ", within, detail::describe_arrow_format(schema.format));
    }
    expect_layout(schema, array, 2, 0);
    if (array.length > 0 && array.buffers[1] == nullptr) fail("expected a buffer of values, got none");
    const Index bytes = detail::with_arrow_number(*schema.format, [](auto number) -> Index { return sizeof number; });
    return {*schema.format, aligned(array.buffers[1], bytes), detail::ArrowValidity::of(array), array.offset,
            array.length};
  }

  /// Where in the dictionary's buffers value `i` is.
  Index entry_of(const detail::ArrowNumbers& dictionary, Index i) const {
    return detail::with_arrow_number(values_.format, [&]<class Code>(Code /*tag*/) -> Index {
      if constexpr (std::integral<Code>) {
        const Code code = static_cast<const Code*>(values_.items)[i];
        if (std::cmp_greater_equal(code, 0) && std::cmp_less(code, dictionary.count))
          return dictionary.first + static_cast<Index>(code);
        fail("expected indices among the dictionary's ", dictionary.count, " numbers, got ", +code);
      } else {
        fail("expected integers as a dictionary's indices, got floats");
      }
    });
  }

  bool is_null(Index i) const {
    return !values_.valid[i] || (dictionary_ && !dictionary_->valid[entry_of(*dictionary_, i)]);
  }

  /// Where a row's values lie in the buffer, whether or not it is null.
  detail::ArrowRange range_of(Index row) const {
    const auto offset = [&](Index i) -> Index {
      return wide_offsets_ != nullptr ? wide_offsets_[i] : narrow_offsets_ != nullptr ? narrow_offsets_[i] : i * width_;
    };
    const Index begin = offset(first_ + row);
    const Index end = offset(first_ + row + 1);
    if (begin < 0 || end < begin || end > values_.count) {
      fail("row ", row, ": expected offsets within ", values_.count, " values, got ", begin, " and ", end);
    }
    return {values_.first + begin, values_.first + end};
  }

  std::string_view name_;
  Index first_;
  Index rows_;
  detail::ArrowValidity valid_rows_;
  const std::int32_t* narrow_offsets_ = nullptr;
  const Index* wide_offsets_ = nullptr;
  Index width_ = 1;  // Of a bag, if there are no offsets.
  detail::ArrowNumbers values_;
  std::optional<detail::ArrowNumbers> dictionary_;  // If there is one, the values are its indices.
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

  /// The values, if they are stored as `T`. Otherwise null.
  template <Element T>
  const T* values_as() const {
    if (column.dictionary_ || column.values_.format == 'n') return nullptr;
    const bool is_same =
        with_arrow_number(column.values_.format, []<class From>(From /*tag*/) { return std::same_as<From, T>; });
    return is_same ? static_cast<const T*>(column.values_.items) : nullptr;
  }

  /// Converts a run of values. Throws unless both types are integers or both are floating, and each value fits.
  template <Element T>
  void copy(const ArrowRange& run, T* to) const {
    const ArrowNumbers& numbers = column.dictionary_ ? *column.dictionary_ : column.values_;
    if (numbers.format == 'n') return;
    with_arrow_number(numbers.format, [&]<class From>(From /*tag*/) {
      if constexpr (std::integral<From> == std::integral<T>) {
        const auto* const from = static_cast<const From*>(numbers.items);
        if (column.dictionary_) {
          for (Index i = run.begin; i < run.end; ++i) *to++ = converted<T>(from[column.entry_of(numbers, i)]);
        } else if constexpr (std::same_as<From, T>) {
          std::copy(from + run.begin, from + run.end, to);
        } else {
          for (Index i = run.begin; i < run.end; ++i) *to++ = converted<T>(from[i]);
        }
      } else {
        fail("expected ", dtype_of<T>, ", got ", describe_arrow_format({&numbers.format, 1}));
      }
    });
  }

  template <Element T, class From>
  T converted(From value) const {
    if constexpr (std::same_as<From, T>) {
      return value;
    } else if constexpr (std::integral<T>) {
      if (!std::in_range<T>(value)) fail("expected numbers that ", dtype_of<T>, " can hold, got ", +value);
      return static_cast<T>(value);
    } else {
      if (overflows(value, dtype_of<T>))
        fail("expected numbers that ", dtype_of<T>, " can hold, got ", static_cast<double>(value));
      return static_cast<T>(static_cast<float>(value));
    }
  }

  /// The first of its own offsets, if those are a JaggedTensor's but for where they start.
  Integers offsets() const {
    if (column.narrow_offsets_ != nullptr) return column.narrow_offsets_ + column.first_;
    return column.wide_offsets_ != nullptr ? column.wide_offsets_ + column.first_ : Integers();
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
    const bool may_have_nulls =
        column.values_.valid.bits != nullptr || (column.dictionary_ && column.dictionary_->valid.bits != nullptr);
    for (Index row = 0; row < column.rows_; ++row) {
      auto [begin, end] = column.range_of(row);
      if (end > last) column.fail("row ", row, ": expected offsets that rise, got one above the last");
      if (!column.valid_rows_[column.first_ + row]) end = begin;
      for (Index i = begin; may_have_nulls && i < end; ++i) {
        if (column.is_null(i)) visit(row, ArrowRange{std::exchange(begin, i + 1), i});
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
