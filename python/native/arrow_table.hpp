#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "arrays.hpp"
#include "arrow_abi.hpp"
#include "jagrec/interop/arrow.hpp"

namespace jagrec::python {

/// The columns of any object with Arrow's PyCapsule interface. An array that is not of records is one column.
class ArrowTable {
 public:
  ArrowTable(const ArrowTable&) = delete;
  ArrowTable& operator=(const ArrowTable&) = delete;

  explicit ArrowTable(nb::handle source) {
    if (nb::hasattr(source, "__arrow_c_array__")) {
      const auto capsules = nb::cast<nb::tuple>(source.attr("__arrow_c_array__")());
      *schema_ = take<ArrowSchema>(capsules[0], "arrow_schema");
      chunks_.push_back(own(take<ArrowArray>(capsules[1], "arrow_array")));
    } else {
      read_stream(*own(take<ArrowArrayStream>(source.attr("__arrow_c_stream__")(), "arrow_array_stream")));
    }
    if (schema_->release == nullptr) detail::fail("Arrow", "expected a schema, got one that was released");
    for (const Owned<ArrowArray>& chunk : chunks_) {
      if (has_records()) expect_records(*chunk, rows_);
      rows_ += chunk->length;
    }
  }

  bool has_records() const { return std::string_view(schema_->format) == "+s"; }
  Index rows() const { return rows_; }

  std::vector<std::string> names() const {
    std::vector<std::string> names;
    names.reserve(column_count());
    for (Index i = 0; i < column_count(); ++i) names.emplace_back(field(i).name == nullptr ? "" : field(i).name);
    return names;
  }

  /// Arrow's format of the numbers in a column, within any list or dictionary.
  std::string number_format(Index column) const {
    const ArrowSchema* schema = &field(column);
    if (schema->n_children == 1) schema = schema->children[0];
    return schema->dictionary != nullptr ? schema->dictionary->format : schema->format;
  }

  /// The values and offsets of these columns' bags, one column after another. One column of one chunk is borrowed from
  /// `self` where it can be. Unless `skips_nulls`, a null among a bag's numbers is an error.
  nb::tuple bags(nb::handle self, const std::vector<Index>& columns, DType dtype, bool skips_nulls) const {
    std::vector<ArrowColumn> pieces;
    for (const Index column : columns) {
      Index first_row = 0;
      for (const Owned<ArrowArray>& chunk : chunks_) {
        pieces.push_back(piece_of(column, *chunk));
        if (!skips_nulls) expect_no_null_numbers(pieces.back(), first_row);
        first_row += chunk->length;
      }
    }
    if (dtype == DType::int32) return join<std::int32_t>(self, pieces);
    if (dtype == DType::int64) return join<std::int64_t>(self, pieces);
    return dtype == DType::float32 ? join<float>(self, pieces) : join<double>(self, pieces);
  }

 private:
  struct Release {
    template <class T>
    void operator()(T* object) const {
      if (object->release != nullptr) object->release(object);
      delete object;
    }
  };

  template <class T>
  using Owned = std::unique_ptr<T, Release>;

  template <class T>
  static Owned<T> own(const T& object) {
    return Owned<T>(new T(object));
  }

  /// Moves a struct out of its capsule, which then releases nothing.
  template <class T>
  static T take(nb::handle capsule, const char* name) {
    auto* const object = static_cast<T*>(PyCapsule_GetPointer(capsule.ptr(), name));
    if (object == nullptr) throw nb::python_error();
    const T taken = *object;
    object->release = nullptr;
    return taken;
  }

  void read_stream(ArrowArrayStream& stream) {
    if (stream.release == nullptr) detail::fail("Arrow", "expected a stream, got one that was released");
    const auto check = [&](int status) {
      if (status == 0) return;
      const char* const cause = stream.get_last_error(&stream);
      detail::fail("Arrow", "cannot read the stream: ", cause != nullptr ? cause : "it gave no cause");
    };
    check(stream.get_schema(&stream, schema_.get()));
    while (true) {
      Owned<ArrowArray> chunk = own(ArrowArray{});
      check(stream.get_next(&stream, chunk.get()));
      if (chunk->release == nullptr) return;
      chunks_.push_back(std::move(chunk));
    }
  }

  void expect_records(const ArrowArray& chunk, Index first_row) const {
    if (chunk.n_children != schema_->n_children || chunk.n_buffers != 1) {
      detail::fail("Arrow", "expected ", schema_->n_children, " columns, got ", chunk.n_children);
    }
    const auto valid = detail::ArrowValidity::of(chunk);
    for (Index row = 0; valid.bits != nullptr && row < chunk.length; ++row) {
      if (!valid[chunk.offset + row]) detail::fail("Arrow", "row ", first_row + row, ": expected a record, got a null");
    }
  }

  /// A null number cuts its row into two runs.
  static void expect_no_null_numbers(const ArrowColumn& piece, Index first_row) {
    const detail::ArrowAccess bags{piece};
    Index previous = -1;
    bags.for_each_run([&](Index row, const detail::ArrowRange& /*run*/) {
      if (std::exchange(previous, row) == row) bags.fail("row ", first_row + row, ": expected numbers, got a null");
    });
  }

  Index column_count() const { return has_records() ? schema_->n_children : 1; }

  const ArrowSchema& field(Index column) const {
    if (column < 0 || column >= column_count()) detail::fail("Arrow", "expected a column, got the number ", column);
    return has_records() ? *schema_->children[column] : *schema_;
  }

  ArrowColumn piece_of(Index column, const ArrowArray& chunk) const {
    const ArrowSchema& schema = field(column);
    if (!has_records()) return {schema, chunk};
    const ArrowColumn whole(schema, *chunk.children[column]);
    return detail::ArrowAccess{whole}.rows(chunk.offset, chunk.length);
  }

  template <Element T>
  static nb::tuple join(nb::handle self, const std::vector<ArrowColumn>& pieces) {
    if (pieces.size() == 1) {
      const JaggedTensor<T> bags = borrow_arrow<T>(pieces.front());
      return nb::make_tuple(to_numpy(bags.values(), self), to_numpy(bags.offsets(), self));
    }
    Index rows = 0;
    Index most = 0;
    for (const ArrowColumn& piece : pieces) {
      const detail::ArrowRange span = detail::ArrowAccess{piece}.span();
      rows += piece.rows();
      most += span.end - span.begin;
    }
    const auto values = Tensor<T>::empty({most});
    const auto offsets = Tensor<Index>::zeros({rows + 1});
    Index* ends = offsets.mutable_data() + 1;
    for (const ArrowColumn& piece : pieces) {
      detail::copy_bags({piece}, values.mutable_data(), ends);
      ends += piece.rows();
    }
    return nb::make_tuple(to_numpy(values.rows(0, ends[-1])), to_numpy(offsets));
  }

  Owned<ArrowSchema> schema_ = own(ArrowSchema{});
  std::vector<Owned<ArrowArray>> chunks_;
  Index rows_ = 0;
};

}  // namespace jagrec::python
