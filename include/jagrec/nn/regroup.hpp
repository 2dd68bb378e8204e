#pragma once

#include <array>
#include <concepts>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/core/plan_cache.hpp"
#include "jagrec/pytree/containers.hpp"
#include "jagrec/sparse/keyed_tensor.hpp"

namespace jagrec {

/// Gathers the columns of KeyedTensors into named groups. It is one node in a graph.
///
///     KTRegroupAsDict<> towers{{"query", {"user", "city"}}, {"candidate", {"item"}}};
///     towers(pooled, dense)["query"]
///
/// Keys are found by name in every batch. One may appear in several groups, or in none.
template <Backend B = Cpu>
class KTRegroupAsDict {
 public:
  KTRegroupAsDict(std::initializer_list<KeyGroup> groups) : KTRegroupAsDict(std::vector<KeyGroup>(groups)) {}

  /// Throws if two groups share a name.
  explicit KTRegroupAsDict(std::vector<KeyGroup> groups) : groups_(std::move(groups), "KTRegroupAsDict") {}

  const std::vector<KeyGroup>& groups() const { return groups_.attributes(); }

  /// A matrix for each group. Throws if a group's key is missing, two inputs share a key, or their heights differ.
  template <Element T, std::same_as<KeyedTensor<T, B>>... Rest>
  Dict<Tensor<T, B>> operator()(const KeyedTensor<T, B>& first, const Rest&... rest) const {
    return regroup<T, T>(std::array{first, rest...});
  }

  template <Element T>
  Dict<Tensor<T, B>> operator()(const std::vector<KeyedTensor<T, B>>& inputs) const {
    return regroup<T, T>(inputs);
  }

  template <Element T>
  Dict<Tensor<T, B>> operator()(std::initializer_list<KeyedTensor<T, B>> inputs) const {
    return regroup<T, T>(inputs);
  }

  /// As above, converting to another floating type in the same pass: `regroup.as<Float16>(pooled)`.
  template <Floating To, Floating T, std::same_as<KeyedTensor<T, B>>... Rest>
  Dict<Tensor<To, B>> as(const KeyedTensor<T, B>& first, const Rest&... rest) const {
    return regroup<To, T>(std::array{first, rest...});
  }

  template <Floating To, Floating T>
  Dict<Tensor<To, B>> as(const std::vector<KeyedTensor<T, B>>& inputs) const {
    return regroup<To, T>(inputs);
  }

 private:
  template <Element To, Element T>
  Dict<Tensor<To, B>> regroup(std::span<const KeyedTensor<T, B>> inputs) const {
    std::vector<detail::ColumnLayout> layouts;
    std::vector<Tensor<T, B>> values;
    for (const KeyedTensor<T, B>& input : inputs) {
      layouts.push_back(pytree::traits<KeyedTensor<T, B>>::context(input));
      values.push_back(input.values());
    }
    const auto op = plan_.get(
        [&](const detail::Regroup& plan) {
          return plan.attributes().inputs == layouts && plan.attributes().dtype == dtype_of<To>;
        },
        [&] { return detail::Regroup({layouts, groups(), dtype_of<To>}); });
    return groups_.name<To>(call(*op, values));
  }

  detail::KeyGroups groups_;
  detail::PlanCache<detail::Regroup> plan_;
};

template <Backend B>
struct pytree::traits<KTRegroupAsDict<B>> {
  static constexpr std::string_view name = "KTRegroupAsDict";
  static const std::vector<KeyGroup>& context(const KTRegroupAsDict<B>& regroup) { return regroup.groups(); }
  static std::tuple<> children(const KTRegroupAsDict<B>& /*regroup*/) { return {}; }
  static KTRegroupAsDict<B> assemble(const std::vector<KeyGroup>& groups) { return KTRegroupAsDict<B>(groups); }
};

}  // namespace jagrec
