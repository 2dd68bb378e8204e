#pragma once

// Jagged types from Arrow arrays, through Arrow's C data interface. It needs only the standard library.

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/cpu/batch_kernels.hpp"
#include "jagrec/interop/arrow_column.hpp"
#include "jagrec/sparse/keyed_jagged_tensor.hpp"

namespace jagrec {
namespace detail {

/// Copies a column's bags to `values + ends[-1]`, which has room for its span, and writes where each ends to `ends`.
template <Element T>
void copy_bags(const ArrowAccess& column, T* values, Index* ends) {
  Index count = ends[-1];
  ArrowRange pending{0, 0};  // Runs that touch are copied as one.
  const auto flush = [&] { column.copy(pending, values + count - (pending.end - pending.begin)); };
  column.for_each_run([&](Index row, const ArrowRange& run) {
    if (run.begin != pending.end) {
      flush();
      pending.begin = run.begin;
    }
    pending.end = run.end;
    ends[row] = count += run.end - run.begin;
  });
  flush();
}

}  // namespace detail

/// A column's bags. The values are borrowed, unless they must be converted to `T` or nulls lie among them. So are the
/// offsets, if they start at 0. What is copied takes its memory from `backend`. Throws if a value does
/// not fit `T`.
template <Element T>
JaggedTensor<T> borrow_arrow(const ArrowColumn& column, const Cpu& backend = {}) {
  const detail::ArrowAccess bags{column};
  const auto [begin, end] = bags.span();
  const auto offset_count = static_cast<std::size_t>(column.rows() + 1);
  const auto make_offsets = [&] { return Tensor<Index>::zeros({column.rows() + 1}, backend); };
  Index count = 0;
  bags.for_each_run([&](Index /*row*/, const detail::ArrowRange& run) { count += run.end - run.begin; });
  const T* const stored = bags.values_as<T>();
  if (count < end - begin || stored == nullptr) {
    const auto values = Tensor<T>::empty({count}, backend);
    const Tensor<Index> offsets = make_offsets();
    detail::copy_bags(bags, values.mutable_data(), offsets.mutable_data() + 1);
    return JaggedTensor<T>::from_offsets(values, offsets);
  }

  const auto values = Tensor<T>::borrow({stored + begin, static_cast<std::size_t>(count)}, backend);
  if (const detail::Integers own = bags.offsets(); !own.is_null() && column.rows() > 0 && own[0] == 0) {
    return own.visit([&]<class Offset>(const Offset* first) {
      return JaggedTensor<T>::from_offsets(values, Tensor<Offset>::borrow({first, offset_count}, backend));
    });
  }
  const Tensor<Index> offsets = make_offsets();
  Index* const ends = offsets.mutable_data() + 1;
  bags.for_each_run([&, first = begin](Index row, const detail::ArrowRange& run) { ends[row] = run.end - first; });
  return JaggedTensor<T>::from_offsets(values, offsets);
}

/// Copies a column for each key into one batch, in memory that it keeps, so that it soon stops allocating. A batch is
/// valid until the next call. One thread uses it at a time.
///
///     ArrowGatherer<std::int64_t> gatherer({"user", "history"});
///     program.run<Tensor<float>>(workspace, gatherer.gather(schema, record_batch));
template <Element T>
class ArrowGatherer {
 public:
  /// The batches have `backend`. Throws if a key repeats.
  explicit ArrowGatherer(Keys keys, Cpu backend = {}) : keys_(std::move(keys)), backend_(std::move(backend)) {
    keys_.expect_unique(name, "keys");
  }

  /// `columns` has one for each key, in order, and so has `weights` unless it is empty. Throws unless they all have the
  /// same rows, and each bag has a weight for each value, with no null number in either.
  KeyedJaggedTensor<T> gather(std::span<const ArrowColumn> columns, std::span<const ArrowColumn> weights = {}) {
    const Tensor<T> values = copy(columns, values_, offsets_);  // It may move the offsets, so it comes first.
    auto batch = KeyedJaggedTensor<T>::from_offsets(keys_, values, Tensor<Index>::borrow(offsets_, backend_));
    if (weights.empty()) return batch;
    const Tensor<float> copied = copy(weights, weights_, weight_offsets_);
    std::ranges::for_each(columns, expect_no_holes);
    std::ranges::for_each(weights, expect_no_holes);
    const Index rows = columns.front().rows();
    if (weights.front().rows() != rows)
      detail::fail(name, "expected ", rows, " rows of weights, got ", weights.front().rows());
    if (const auto other = std::ranges::mismatch(offsets_, weight_offsets_).in1; other != offsets_.end()) {
      const Index bag = other - offsets_.begin() - 1;
      detail::ArrowAccess{weights[bag / rows]}.fail("row ", bag % rows, ": expected a weight for each of ",
                                                    *other - other[-1], " values");
    }
    return batch.with_weights(copied);
  }

  /// From a record batch or a struct array, whose fields are found by the keys' names. Other fields are not read.
  template <std::same_as<ArrowSchema> Schema, std::same_as<ArrowArray> Array>
  KeyedJaggedTensor<T> gather(const Schema& schema, const Array& batch) {
    if (schema.release == nullptr || batch.release == nullptr)
      detail::fail(name, "expected a batch, got one that was released");
    if (std::string_view(schema.format) != "+s" || batch.n_children != schema.n_children || batch.n_buffers != 1 ||
        batch.offset < 0 || batch.length < 0) {
      detail::fail(name, "expected a record batch, got ", detail::describe_arrow_format(schema.format), " with ",
                   batch.n_children, " children");
    }
    const auto valid = detail::ArrowValidity::of(batch);
    for (Index row = 0; valid.bits != nullptr && row < batch.length; ++row) {
      if (!valid[batch.offset + row]) detail::fail(name, "row ", row, ": expected a record, got a null");
    }
    field_of_key_.assign(keys_.size(), no_field);
    for (Index field = 0; field < schema.n_children; ++field) {
      const char* const key = schema.children[field]->name;
      if (key == nullptr || !keys_.contains(key)) continue;
      if (std::exchange(field_of_key_[keys_.index_of(key)], field) != no_field) {
        detail::fail(name, "expected one column \"", key, "\", got several");
      }
    }
    columns_.clear();
    for (const Index field : field_of_key_) {
      if (field == no_field) detail::fail(name, "expected a column \"", keys_[std::ssize(columns_)], "\", got none");
      const ArrowColumn whole(*schema.children[field], *batch.children[field]);
      columns_.push_back(detail::ArrowAccess{whole}.rows(batch.offset, batch.length));
    }
    return gather(columns_);
  }

 private:
  static constexpr std::string_view name = "ArrowGatherer";
  static constexpr Index no_field = -1;

  template <Element U>
  Tensor<U> copy(std::span<const ArrowColumn> columns, std::vector<U>& values, std::vector<Index>& offsets) const {
    if (std::ssize(columns) != keys_.size()) {
      detail::fail(name, "expected a column for each of ", keys_.size(), " keys, got ", columns.size());
    }
    const Index rows = columns.empty() ? 0 : columns.front().rows();
    std::size_t most = 0;
    for (const ArrowColumn& column : columns) {
      const detail::ArrowAccess bags{column};
      if (column.rows() != rows) bags.fail("expected ", rows, " rows, as in the first column, got ", column.rows());
      most += bags.span().end - bags.span().begin;
    }
    values.resize(std::max(values.size(), most));
    offsets.resize(keys_.size() * rows + 1);
    for (Index key = 0; key < keys_.size(); ++key) {
      detail::copy_bags({columns[key]}, values.data(), offsets.data() + key * rows + 1);
    }
    return Tensor<U>::borrow(std::span(values).first(offsets.back()), backend_);
  }

  /// A null among a bag's values or weights would pair the later ones wrongly.
  static void expect_no_holes(const ArrowColumn& column) {
    const detail::ArrowAccess bags{column};
    Index previous = -1;
    bags.for_each_run([&](Index row, const detail::ArrowRange& /*run*/) {
      if (std::exchange(previous, row) == row)
        bags.fail("row ", row, ": expected no null within a weighted bag, got one");
    });
  }

  Keys keys_;
  Cpu backend_;
  std::vector<T> values_;
  std::vector<Index> offsets_;
  std::vector<float> weights_;
  std::vector<Index> weight_offsets_;
  std::vector<Index> field_of_key_;
  std::vector<ArrowColumn> columns_;
};

}  // namespace jagrec
