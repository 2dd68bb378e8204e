#pragma once

// Tensors as Eigen maps, and Eigen's matrices as tensors. Nothing is copied either way.

#include <type_traits>

#include "jagrec/core/tensor.hpp"
#include "jagrec/cpu/eigen.hpp"

namespace jagrec {
namespace detail {

template <class T>
using EigenMatrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <class Matrix, class T, class Pointer>
Eigen::Map<Matrix, Eigen::Unaligned, Eigen::OuterStride<>> eigen_map(const Tensor<T>& tensor, Pointer data) {
  static_assert(std::is_arithmetic_v<T>, "Eigen does not know jagrec's 16-bit floats: cast<float> the tensor first");
  if (tensor.rank() > 2) fail("as_eigen", "expected at most 2 dimensions, got ", tensor.type(), "; reshape it first");
  return {data, tensor.rank() > 0 ? tensor.size(0) : 1, tensor.shape().numel(1),
          Eigen::OuterStride<>(tensor.row_stride())};
}

}  // namespace detail

/// A read-only, row-major map of a tensor's elements, which must outlive it. A vector is one column.
template <Element T>
auto as_eigen(const Tensor<T>& tensor) {
  return detail::eigen_map<const detail::EigenMatrix<T>>(tensor, tensor.data());
}

/// As `as_eigen`, for writing. Throws if the tensor is borrowed.
template <Element T>
auto as_mutable_eigen(const Tensor<T>& tensor) {
  return detail::eigen_map<detail::EigenMatrix<T>>(tensor, tensor.mutable_data());
}

/// A read-only tensor over a row-major matrix or array, a vector, or a map or block of one, which must outlive it. It
/// has one dimension if the type is a vector's. Throws unless the elements of a row or vector are adjacent.
template <class Derived>
Tensor<typename Derived::Scalar> borrow_eigen(const Eigen::DenseBase<Derived>& dense, const Cpu& backend = {}) {
  using T = typename Derived::Scalar;
  static_assert((Derived::Flags & Eigen::DirectAccessBit) != 0,
                "an Eigen expression has no elements to borrow: assign it to a matrix, or to as_mutable_eigen(tensor)");
  static_assert(Derived::IsRowMajor || Derived::IsVectorAtCompileTime,
                "tensors are row-major: use an Eigen::RowMajor matrix, or borrow this one's transpose()");
  const Derived& matrix = dense.derived();
  const Shape shape = Derived::IsVectorAtCompileTime ? Shape{matrix.size()} : Shape{matrix.rows(), matrix.cols()};
  const bool has_gaps =
      shape.rank() == 2 && matrix.rows() > 1 && matrix.size() > 0 && matrix.outerStride() != matrix.cols();
  if ((matrix.innerSize() > 1 && matrix.innerStride() != 1) || (has_gaps && matrix.outerStride() < matrix.cols())) {
    detail::fail("borrow_eigen", "expected adjacent elements in rows that do not overlap, got strides of ",
                 matrix.outerStride(), " and ", matrix.innerStride());
  }
  return Tensor<T>(AnyTensor<Cpu>({.type = {dtype_of<T>, shape},
                                   .address = const_cast<T*>(matrix.data()),
                                   .row_stride = has_gaps ? matrix.outerStride() : 0,
                                   .read_only = true},
                                  backend));
}

/// A temporary matrix would be gone before the tensor is used.
template <class Derived>
void borrow_eigen(Eigen::PlainObjectBase<Derived>&&, const Cpu& = {}) = delete;

}  // namespace jagrec
