#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <set>
#include <string>
#include <vector>

#include "jagrec/pytree/flatten.hpp"
#include "jagrec/pytree/map.hpp"

namespace jagrec {

/// Two numbers are close if |a − b| ≤ absolute + relative · |b|. The defaults are those of torch.allclose.
struct Tolerance {
  double relative = 1e-5;
  double absolute = 1e-8;
};

namespace detail {

template <Eager B>
bool are_close(const AnyTensor<B>& a, const AnyTensor<B>& b, const Tolerance& tolerance) {
  return a.type() == b.type() && with_element_type(a.dtype(), [&]<class T>(T /*tag*/) {
           return std::ranges::equal(a.template as<T>().to_vector(), b.template as<T>().to_vector(), [&](T x, T y) {
             if constexpr (Floating<T>) {
               const double gap = std::abs(static_cast<double>(x) - static_cast<double>(y));
               if (std::isfinite(gap))
                 return gap <= tolerance.absolute + tolerance.relative * std::abs(static_cast<double>(y));
             }
             return x == y;
           });
         });
}

}  // namespace detail

/// Whether two tensors, jagged tensors, models or other pytrees have the same structure, equal integers and close
/// floats. NaN is close to nothing.
template <class T>
bool allclose(const T& a, const T& b, const Tolerance& tolerance = {}) {
  const auto left = pytree::flatten(a);
  const auto right = pytree::flatten(b);
  return left.spec == right.spec && std::ranges::equal(left.leaves, right.leaves, [&](const auto& x, const auto& y) {
           return detail::are_close(x, y, tolerance);
         });
}

/// The size of a pytree's elements. A tensor that it holds twice counts once, and a deferred one as if it were there.
template <class T>
Index size_in_bytes(const T& tree) {
  detail::require_data<detail::BackendOf<T>>();
  std::set<std::string> seen;
  Index bytes = 0;
  for (const auto& leaf : pytree::flatten(tree).leaves) {
    if (seen.insert(detail::identity_of(leaf)).second) bytes += leaf.type().bytes();
  }
  return bytes;
}

}  // namespace jagrec
