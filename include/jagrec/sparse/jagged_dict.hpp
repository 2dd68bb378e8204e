#pragma once

#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "jagrec/core/dict.hpp"
#include "jagrec/pytree/containers.hpp"
#include "jagrec/sparse/jagged_tensor.hpp"

namespace jagrec {

/// What KeyedJaggedTensor::to_dict gives: each key's stored bags. It also remembers the strides and the inverse indices
/// of a variable batch, for which a JaggedTensor has no place, so that `from_jt_dict` gives that batch back.
template <Element T, Backend B = Cpu>
class JaggedDict : public Dict<JaggedTensor<T, B>> {
 private:
  using Features = Dict<JaggedTensor<T, B>>;
  using Sizes = std::optional<Tensor<Index, B>>;
  template <Element, Backend>
  friend class KeyedJaggedTensor;
  friend pytree::traits<JaggedDict>;

  JaggedDict(Features features, Sizes strides, Sizes inverse)
      : Features(std::move(features)), strides_(std::move(strides)), inverse_(std::move(inverse)) {
    detail::free_second_axis(strides_);
    detail::free_second_axis(inverse_);
  }

  Sizes strides_;
  Sizes inverse_;
};

template <Element T, Backend B>
struct pytree::traits<JaggedDict<T, B>> {
  using Features = typename JaggedDict<T, B>::Features;
  using Sizes = typename JaggedDict<T, B>::Sizes;

  static constexpr std::string_view name = "JaggedDict";
  // The rows of the sizes follow the keys, so a program must not reorder the features alone.
  static const Keys& context(const JaggedDict<T, B>& dict) { return dict.keys(); }
  static Keys child_names(const Keys& /*keys*/) { return {"features", "stride_per_key_per_rank", "inverse_indices"}; }

  static std::tuple<const Features&, const Sizes&, const Sizes&> children(const JaggedDict<T, B>& dict) {
    return {dict, dict.strides_, dict.inverse_};
  }

  static JaggedDict<T, B> assemble(const Keys& /*keys*/, Features features, Sizes strides, Sizes inverse) {
    return {std::move(features), std::move(strides), std::move(inverse)};
  }
};

}  // namespace jagrec
