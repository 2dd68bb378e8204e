#pragma once

#include <cstddef>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>

#include "jagrec/pytree/containers.hpp"

namespace jagrec {

/// Modules that are called one after another. Their weights are named by position, as in PyTorch: `0.weight`, `2.bias`.
///
///     Sequential<Linear<B>, ReLU, Linear<B>> tower{{64, 32}, {}, {32, 1}};
template <class... Modules>
class Sequential {
 public:
  Sequential(Modules... modules) : modules_(std::move(modules)...) {}

  template <class Input>
  auto operator()(const Input& input) const {
    return call_from<0>(input);
  }

  const std::tuple<Modules...>& modules() const { return modules_; }

 private:
  template <std::size_t Position, class Input>
  auto call_from(const Input& input) const {
    if constexpr (Position == sizeof...(Modules)) {
      return input;
    } else {
      return call_from<Position + 1>(std::get<Position>(modules_)(input));
    }
  }

  std::tuple<Modules...> modules_;
};

template <class... Modules>
struct pytree::traits<Sequential<Modules...>> {
  static constexpr std::string_view name = "Sequential";
  static std::monostate context(const Sequential<Modules...>& /*sequence*/) { return {}; }

  static auto children(const Sequential<Modules...>& sequence) {
    return traits<std::tuple<Modules...>>::children(sequence.modules());
  }

  static Sequential<Modules...> assemble(std::monostate /*context*/, Modules... modules) {
    return {std::move(modules)...};
  }
};

}  // namespace jagrec
