#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <ostream>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/core/any_tensor.hpp"

namespace jagrec {
namespace detail {

/// Under a trace, a view is an op. This tag lets Tensor find the functions that record one, in a later layer.
struct RecordedView {};

}  // namespace detail

/// A row-major array of up to eight dimensions. It is a cheap handle: copies and views share their elements, and keep
/// them alive unless they are borrowed.
///
///     Tensor<float>{1, 2, 3, 4, 5, 6}.reshape({2, 3})   // [[1, 2, 3], [4, 5, 6]]
template <Element T, Backend B = Cpu>
class Tensor : public AnyTensor<B> {
 public:
  using value_type = T;

  /// A vector of no elements.
  Tensor() : AnyTensor<B>({.type = {dtype_of<T>, Shape::empty_vector()}}, B{}) {}

  Tensor(std::initializer_list<T> elements) : Tensor(std::vector<T>(elements)) {}

  /// A vector of `elements`. The CPU takes them over without a copy. Under a trace they become a constant of the graph.
  Tensor(std::vector<T> elements, const B& backend = {}) : AnyTensor<B>(adopt(std::move(elements), backend)) {}

  /// Throws if `tensor` does not hold `T`.
  explicit Tensor(AnyTensor<B> tensor) : AnyTensor<B>(std::move(tensor)) {
    if (this->dtype() != dtype_of<T>) detail::fail("Tensor", "expected ", dtype_of<T>, ", got ", this->type());
  }

  /// Fails to compile: only `to` moves data between backends.
  template <Backend Other>
  Tensor(const Tensor<T, Other>& other) : Tensor(detail::require_backend<Tensor>(other)) {}

  /// A tensor with uninitialised elements.
  static Tensor empty(const Shape& shape, const B& backend = {}) {
    return Tensor(AnyTensor<B>::empty({dtype_of<T>, shape}, backend));
  }

  /// Under a trace, a constant of the graph. `full` takes symbolic sizes.
  static Tensor zeros(const Shape& shape, const B& backend = {}) {
    if constexpr (Eager<B>) {
      Tensor tensor = empty(shape, backend);
      backend.fill_zero(tensor.mutable_data(), tensor.type().bytes());
      return tensor;
    } else {
      const Tensor<T> elements = Tensor<T>::zeros(shape);
      return Tensor(AnyTensor<B>(detail::state_of(elements), backend));
    }
  }

  /// A read-only vector over the caller's memory, which must be the backend's, and outlive it and its views.
  static Tensor borrow(std::span<const T> elements, const B& backend = {}) {
    detail::require_data<B>();
    return Tensor(AnyTensor<B>(
        {.type = {dtype_of<T>, {std::ssize(elements)}}, .address = const_cast<T*>(elements.data()), .read_only = true},
        backend));
  }

  /// A temporary would be gone before the tensor is used. The constructor takes one over.
  template <std::same_as<std::vector<T>> Temporary>
  static Tensor borrow(Temporary&& elements, const B& backend = {}) = delete;

  /// The first element, in the backend's memory. Rows lie `row_stride()` elements apart.
  const T* data() const {
    this->expect_elements("Tensor::data");
    return static_cast<const T*>(state().address);
  }

  /// As `data`, for writing. Every handle on these elements sees the change. Throws if they are borrowed.
  T* mutable_data() const {
    if (state().read_only) detail::fail("Tensor::mutable_data", "a borrowed tensor is read-only; clone it first");
    return const_cast<T*>(data());
  }

  Index row_stride() const { return this->is_contiguous() ? this->type().shape.numel(1) : state().row_stride; }

  /// The elements in row-major order. Like `item`, it waits for a GPU.
  std::vector<T> to_vector() const {
    this->expect_elements("Tensor::to_vector");
    std::vector<Stored> elements(this->numel());
    detail::copy_to_host(*this, elements.data());
    if constexpr (std::same_as<T, bool>) {
      return {elements.begin(), elements.end()};
    } else {
      return elements;
    }
  }

  /// The only element. Throws if there are more or none.
  T item() const {
    if (this->type().shape.numel() != 1) detail::fail("Tensor::item", "expected one element, got ", this->type());
    this->expect_elements("Tensor::item");
    Stored element{};
    detail::copy_to_host(*this, &element);
    return static_cast<T>(element);
  }

  Tensor clone() const { return Tensor(AnyTensor<B>::clone()); }
  Tensor contiguous() const { return Tensor(AnyTensor<B>::contiguous()); }

  /// The same elements in another shape, where one size may be `dynamic` (-1) to be inferred. A view if contiguous.
  Tensor reshape(const std::conditional_t<Eager<B>, Shape, Dims>& shape) const {
    if constexpr (Eager<B>) {
      Tensor view = contiguous();
      detail::state_of(view).type.shape = detail::resolve_reshape(this->shape(), shape);
      detail::state_of(view).trace.batch_axis = 0;
      detail::state_of(view).trace.hints.reset();
      return view;
    } else {
      return Tensor(record_reshape(detail::RecordedView{}, *this, shape));  // ops/reshape.hpp
    }
  }

  /// A view of `count` rows, from row `first` on.
  Tensor rows(Index first, Index count) const {
    Tensor view = narrowed("Tensor::rows", 0, first, count);
    detail::state_of(view).address = const_cast<T*>(data()) + (view.numel() > 0 ? first * row_stride() : 0);
    return view;
  }

  /// A view of `count` columns of a matrix, from column `first` on.
  Tensor columns(Index first, Index count) const {
    if (this->rank() != 2) detail::fail("Tensor::columns", "expected a matrix, got ", this->type());
    if constexpr (Eager<B>) {
      Tensor view = narrowed("Tensor::columns", 1, first, count);
      detail::state_of(view).address = const_cast<T*>(data()) + (view.numel() > 0 ? first : 0);
      detail::state_of(view).row_stride = count == row_stride() || view.numel() == 0 ? 0 : row_stride();
      return view;
    } else {
      return Tensor(record_columns(detail::RecordedView{}, *this, first, count));  // ops/columns.hpp
    }
  }

  /// Whether the shapes and the elements are equal. As for floats, NaN equals nothing.
  friend bool operator==(const Tensor& a, const Tensor& b) {
    return a.type() == b.type() && a.to_vector() == b.to_vector();
  }

 private:
  /// std::vector<bool> packs its bits, and a tensor has a byte for each.
  using Stored = std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>;

  static AnyTensor<B> adopt(std::vector<T> elements, const B& backend) {
    std::shared_ptr<std::vector<Stored>> owner;
    if constexpr (std::same_as<T, bool>) {
      owner = std::make_shared<std::vector<Stored>>(elements.begin(), elements.end());
    } else {
      owner = std::make_shared<std::vector<Stored>>(std::move(elements));
    }
    detail::TensorState state{.type = {dtype_of<T>, {std::ssize(*owner)}}, .address = owner->data(), .owner = owner};
    if constexpr (Eager<B>) {
      return detail::transfer(AnyTensor<Cpu>(std::move(state), {}), backend);
    } else {
      return {std::move(state), backend};
    }
  }

  const detail::TensorState& state() const { return detail::state_of(*this); }

  Tensor narrowed(std::string_view operation, int axis, Index first, Index count) const {
    detail::require_data<B>();
    if (this->rank() == 0 || first < 0 || count < 0 || count > this->size(axis) - first) {
      detail::fail(operation, "cannot take ", count, " from position ", first, " of ", this->type());
    }
    Tensor view = *this;
    detail::state_of(view).type.shape = this->shape().with_size(axis, count);
    detail::state_of(view).trace.hints.reset();
    return view;
  }
};

namespace detail {

/// `tensor` where the host can read it.
template <Element T, Eager B>
Tensor<T> on_host(const Tensor<T, B>& tensor) {
  return Tensor<T>(transfer(tensor, Cpu{}));
}

/// Prints `[a, b, c]`, calling `print_item(i)` for each item, or for the two ends of a long list.
template <class PrintItem>
void print_list(std::ostream& out, Index count, const PrintItem& print_item) {
  constexpr Index shown_at_each_end = 8;
  out << '[';
  for (Index i = 0; i < count; ++i) {
    if (i > 0) out << ", ";
    if (i == shown_at_each_end && count > 2 * shown_at_each_end) {
      out << "..., ";
      i = count - shown_at_each_end;
    }
    print_item(i);
  }
  out << ']';
}

template <class Elements>
void print_elements(std::ostream& out, const Elements& elements, const Shape& shape, int axis = 0, Index first = 0) {
  if (axis == shape.rank()) {
    out << +elements[first];
    return;
  }
  print_list(out, shape[axis],
             [&](Index i) { print_elements(out, elements, shape, axis + 1, first + i * shape.numel(axis + 1)); });
}

}  // namespace detail

/// Prints `float32[2, 2] [[1, 2], [3, 4]]`, or the type alone if there are no elements to read.
template <Element T, Backend B>
std::ostream& operator<<(std::ostream& out, const Tensor<T, B>& tensor) {
  out << tensor.type();
  if constexpr (Eager<B>) {
    if (!tensor.is_deferred()) detail::print_elements(out << ' ', tensor.to_vector(), tensor.shape());
  }
  return out;
}

/// As for Tensor, and the element types must be the same.
template <Backend B>
bool operator==(const AnyTensor<B>& a, const AnyTensor<B>& b) {
  if (a.type() != b.type() || !a.type().present()) return a.type() == b.type();
  return detail::with_element_type(a.dtype(),
                                   [&]<class T>(T /*tag*/) { return a.template as<T>() == b.template as<T>(); });
}

template <Backend B>
std::ostream& operator<<(std::ostream& out, const AnyTensor<B>& tensor) {
  if (!tensor.type().present()) return out << tensor.type();
  detail::with_element_type(tensor.dtype(), [&]<class T>(T /*tag*/) { out << tensor.template as<T>(); });
  return out;
}

}  // namespace jagrec
