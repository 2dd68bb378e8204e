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
  explicit KTRegroupAsDict(std::vector<KeyGroup> groups) : groups_(std::move(groups)) {
    std::vector<std::string> names;
    names.reserve(groups_.size());
    for (const KeyGroup& group : groups_) names.push_back(group.name);
    names_ = std::move(names);
    names_.expect_unique("KTRegroupAsDict", "group names");
  }

  const std::vector<KeyGroup>& groups() const { return groups_; }

  /// A matrix for each group. Throws if a group's key is missing, two inputs share a key, or their heights differ.
  template <Element T, std::same_as<KeyedTensor<T, B>>... Rest>
  Dict<Tensor<T, B>> operator()(const KeyedTensor<T, B>& first, const Rest&... rest) const {
    return regroup<T>(std::array{first, rest...});
  }

  template <Element T>
  Dict<Tensor<T, B>> operator()(const std::vector<KeyedTensor<T, B>>& inputs) const {
    return regroup<T>(inputs);
  }

 private:
  template <Element T>
  Dict<Tensor<T, B>> regroup(std::span<const KeyedTensor<T, B>> inputs) const {
    std::vector<detail::ColumnLayout> layouts;
    std::vector<Tensor<T, B>> values;
    for (const KeyedTensor<T, B>& input : inputs) {
      layouts.push_back(pytree::traits<KeyedTensor<T, B>>::context(input));
      values.push_back(input.values());
    }
    const auto op = plan_.get([&](const detail::Regroup& plan) { return plan.attributes().inputs == layouts; },
                              [&] { return detail::Regroup({layouts, groups_}); });
    std::vector<Tensor<T, B>> outputs;
    for (AnyTensor<B>& output : call(*op, values)) outputs.emplace_back(std::move(output));
    return {names_, std::move(outputs)};
  }

  std::vector<KeyGroup> groups_;
  Keys names_;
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
