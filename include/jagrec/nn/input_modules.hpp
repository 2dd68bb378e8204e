#pragma once

#include <initializer_list>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/plan_cache.hpp"
#include "jagrec/graph/leaf.hpp"
#include "jagrec/ops/input_rules.hpp"
#include "jagrec/sparse/keyed_jagged_tensor.hpp"

// Modules that turn one keyed batch into another. Each has no parameters and is one node in a graph, so a saved model
// prepares its input as it did in training. Weights follow their values, and a variable batch stays one.
namespace jagrec {
namespace detail {

/// The base of each such `Module`.
template <class Module, class RuleOp, Backend B>
class InputModule {
 public:
  using Rule = typename RuleOp::Rule;
  static constexpr std::string_view name = RuleOp::module;
  template <IdType Id>
  using LeafArguments = std::tuple<KeyedJaggedTensor<Id, B>>;

  // NOLINTBEGIN(bugprone-crtp-constructor-accessibility): each module inherits these, with their access.
  InputModule(std::initializer_list<Rule> rules) : InputModule(std::vector<Rule>(rules)) {}

  /// Throws if a rule is bad, or two write the same key.
  explicit InputModule(std::vector<Rule> rules) : rules_(std::move(rules)) { checked_keys(name, rules_); }
  // NOLINTEND(bugprone-crtp-constructor-accessibility)

  /// Keys are found by name. Throws if one that a rule reads is missing.
  template <Element T>
  KeyedJaggedTensor<T, B> operator()(const KeyedJaggedTensor<T, B>& batch) const {
    const auto op = plan_.get([&](const RuleOp& plan) { return plan.keys() == batch.keys(); },
                              [&] { return RuleOp({batch.keys(), rules_}); });
    return as_leaf(static_cast<const Module&>(*this), std::tie(batch), [&] {
      return JaggedAccess::make<KeyedJaggedTensor<T, B>>(op->output_keys(), JaggedAccess::parts(batch).apply(*op));
    });
  }

  const std::vector<Rule>& rules() const { return rules_; }

 private:
  std::vector<Rule> rules_;
  PlanCache<RuleOp> plan_;
};

template <class Module>
struct InputModuleTraits {
  using Rules = std::vector<typename Module::Rule>;

  static constexpr std::string_view name = Module::name;
  static const Rules& context(const Module& module) { return module.rules(); }
  static std::tuple<> children(const Module& /*module*/) { return {}; }
  static Module assemble(const Rules& rules) { return Module(rules); }
};

}  // namespace detail

/// Brings raw ids into a table's range: `HashIds<> hash{{"user", 1000}, {"item", 500}}`. Other keys pass unchanged.
template <Backend B = Cpu>
struct HashIds : detail::InputModule<HashIds<B>, detail::ModuloIdsOp, B> {
  static constexpr std::string_view leaf_name = "jagrec.HashIds";
  using detail::InputModule<HashIds, detail::ModuloIdsOp, B>::InputModule;
};

/// HashIds under a name that says what it does: it takes a remainder.
template <Backend B = Cpu>
using ModuloIds = HashIds<B>;

/// Shortens long bags: `TruncateBags<> recent{{"history", 50, Keep::last}}`. Other keys pass unchanged.
template <Backend B = Cpu>
struct TruncateBags : detail::InputModule<TruncateBags<B>, detail::TruncateBagsOp, B> {
  static constexpr std::string_view leaf_name = "jagrec.TruncateBags";
  using detail::InputModule<TruncateBags, detail::TruncateBagsOp, B>::InputModule;
};

/// Drops ids from their bags: `FilterIds<> known{{.key = "item", .min = 0, .max = 999}}`. Other keys pass unchanged.
template <Backend B = Cpu>
struct FilterIds : detail::InputModule<FilterIds<B>, detail::FilterIdsOp, B> {
  static constexpr std::string_view leaf_name = "jagrec.FilterIds";
  using detail::InputModule<FilterIds, detail::FilterIdsOp, B>::InputModule;
};

/// Keeps, orders and renames keys: `SelectKeys<> select{"item", renamed("uid", "user")}`. A key may be kept twice.
template <Backend B = Cpu>
struct SelectKeys : detail::InputModule<SelectKeys<B>, detail::SelectKeysOp, B> {
  static constexpr std::string_view leaf_name = "jagrec.SelectKeys";
  using detail::InputModule<SelectKeys, detail::SelectKeysOp, B>::InputModule;
};

/// Appends keys that hash the pairs of two others: `CrossFeatures<> cross{{"city_genre", "city", "genres", 1000}}`. A
/// pair's weight is the product of its two.
template <Backend B = Cpu>
struct CrossFeatures : detail::InputModule<CrossFeatures<B>, detail::CrossFeaturesOp, B> {
  static constexpr std::string_view leaf_name = "jagrec.CrossFeatures";
  using detail::InputModule<CrossFeatures, detail::CrossFeaturesOp, B>::InputModule;
};

template <Backend B>
struct pytree::traits<HashIds<B>> : detail::InputModuleTraits<HashIds<B>> {};
template <Backend B>
struct pytree::traits<TruncateBags<B>> : detail::InputModuleTraits<TruncateBags<B>> {};
template <Backend B>
struct pytree::traits<FilterIds<B>> : detail::InputModuleTraits<FilterIds<B>> {};
template <Backend B>
struct pytree::traits<SelectKeys<B>> : detail::InputModuleTraits<SelectKeys<B>> {};
template <Backend B>
struct pytree::traits<CrossFeatures<B>> : detail::InputModuleTraits<CrossFeatures<B>> {};

}  // namespace jagrec
