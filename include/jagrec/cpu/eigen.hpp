#pragma once

// g++ 12 warns of its own AVX-512 intrinsics once Eigen's code is inlined (GCC bug 105593).
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <Eigen/Core>
#pragma GCC diagnostic pop

#include "jagrec/core/any_tensor.hpp"

// Kernels use Eigen through maps alone. An owning matrix that passed between files built with different -m flags
// would be freed with the wrong alignment.
namespace jagrec::detail {

using ArrayMap = Eigen::Map<Eigen::ArrayXf>;
using ConstArrayMap = Eigen::Map<const Eigen::ArrayXf>;

inline float dot_product(const float* a, const float* b, Index size) {
  return (ConstArrayMap(a, size) * ConstArrayMap(b, size)).sum();
}

}  // namespace jagrec::detail
