#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/core/plan_cache.hpp"
#include "jagrec/graph/leaf.hpp"
#include "jagrec/sparse/keyed_tensor.hpp"

namespace jagrec {
namespace detail {

struct RegroupConfig {
  std::vector<KeyGroup> groups{};
  std::optional<DType> emb_dtype{};
  JAGREC_FIELDS(groups, emb_dtype)
};

/// As TorchRec's JsonSerializer writes it.
struct TorchRecRegroup {
  std::vector<Keys> groups{};
  std::vector<std::string> keys{};
  std::optional<std::string> emb_dtype{};
  JAGREC_FIELDS(groups, keys, emb_dtype)
};

/// For each floating DType, from float32 on. TorchRec lacks float64, whose name is jagrec's.
inline Keys torchrec_floating_types() { return {"FP32", "FP64", "FP16", "BF16"}; }

inline Attribute to_torchrec(const RegroupConfig& config) {
  TorchRecRegroup fields;
  for (const KeyGroup& group : config.groups) {
    fields.groups.push_back(group.keys);
    fields.keys.push_back(group.name);
  }
  if (config.emb_dtype) fields.emb_dtype = torchrec_floating_types()[static_cast<Index>(*config.emb_dtype) - 1];
  return to_attribute(fields);
}

inline RegroupConfig regroup_from_torchrec(const Attribute& attribute) {
  const auto [groups, names, emb_dtype] = from_attribute<TorchRecRegroup>(attribute);
  if (groups.size() != names.size())
    fail("keys", "expected one for each of ", groups.size(), " groups, got ", names.size());
  RegroupConfig config;
  for (std::size_t i = 0; i < groups.size(); ++i) config.groups.push_back({names[i], groups[i]});
  if (!emb_dtype) return config;
  if (!torchrec_floating_types().contains(*emb_dtype)) {
    fail("emb_dtype", "jagrec's regroup does not convert to ", *emb_dtype, ": expected FP32, FP16, BF16 or null");
  }
  config.emb_dtype = static_cast<DType>(torchrec_floating_types().index_of(*emb_dtype) + 1);
  return config;
}

}  // namespace detail

/// Gathers the columns of KeyedTensors into named groups. It is one node in a graph.
///
///     KTRegroupAsDict<> towers{{"query", {"user", "city"}}, {"candidate", {"item"}}};
///     towers(pooled, dense)["query"]
///
/// Keys are found by name in every batch. One may appear in several groups, or in none.
template <Backend B = Cpu>
class KTRegroupAsDict {
 public:
  static constexpr std::string_view leaf_name = "torchrec.modules.regroup.KTRegroupAsDict";
  template <IdType>
  using LeafArguments = std::tuple<std::vector<KeyedTensor<float, B>>>;

  KTRegroupAsDict(std::initializer_list<KeyGroup> groups) : KTRegroupAsDict(std::vector<KeyGroup>(groups)) {}

  /// Throws if two groups share a name. With an `emb_dtype`, every call must give that floating type: see `as`.
  explicit KTRegroupAsDict(std::vector<KeyGroup> groups, std::optional<DType> emb_dtype = {})
      : groups_(std::move(groups), "KTRegroupAsDict"), emb_dtype_(emb_dtype) {
    if (emb_dtype && !detail::is_floating(*emb_dtype)) {
      detail::fail("KTRegroupAsDict", "expected a floating emb_dtype, got ", *emb_dtype);
    }
  }

  const std::vector<KeyGroup>& groups() const { return groups_.attributes(); }
  std::optional<DType> emb_dtype() const { return emb_dtype_; }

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
  friend detail::LeafTraits<KTRegroupAsDict>;

  template <Element To, Element T>
  Dict<Tensor<To, B>> regroup(std::span<const KeyedTensor<T, B>> inputs) const {
    if (emb_dtype_ && *emb_dtype_ != dtype_of<To>) {
      detail::fail("KTRegroupAsDict", "expected a call that gives its emb_dtype of ", *emb_dtype_,
                   ", got one that gives ", dtype_of<To>, "; use as<T>");
    }
    const std::optional<DType> converted = std::same_as<To, T> ? emb_dtype_ : dtype_of<To>;
    return groups_.name<To>(gather<T>(inputs, converted).values());
  }

  template <Element T>
  Dict<AnyTensor<B>> gather(std::span<const KeyedTensor<T, B>> inputs, std::optional<DType> converted) const {
    std::vector<detail::ColumnLayout> layouts;
    std::vector<Tensor<T, B>> values;
    for (const KeyedTensor<T, B>& input : inputs) {
      layouts.push_back(pytree::traits<KeyedTensor<T, B>>::context(input));
      values.push_back(input.values());
    }
    const DType dtype = converted.value_or(dtype_of<T>);
    const auto op = plan_.get(
        [&](const detail::Regroup& plan) {
          return plan.attributes().inputs == layouts && plan.attributes().dtype == dtype;
        },
        [&] { return detail::Regroup({layouts, groups(), dtype}); });
    const auto body = [&] { return Dict<AnyTensor<B>>(groups_.names(), call(*op, values)); };
    if constexpr (Eager<B>) {
      return body();
    } else {
      // However it was called, the leaf takes one list, as in TorchRec, and its metadata has the type that it gave.
      return detail::record_leaf(*this, detail::make_metadata(leaf_name, detail::to_torchrec({groups(), converted})),
                                 std::make_tuple(std::vector(inputs.begin(), inputs.end())), body);
    }
  }

  detail::KeyGroups groups_;
  std::optional<DType> emb_dtype_;
  detail::PlanCache<detail::Regroup> plan_;
};

template <Backend B>
struct pytree::traits<KTRegroupAsDict<B>> {
  using Module = KTRegroupAsDict<B>;

  static constexpr std::string_view name = "KTRegroupAsDict";
  static detail::RegroupConfig context(const Module& module) { return {module.groups(), module.emb_dtype()}; }
  static std::tuple<> children(const Module& /*module*/) { return {}; }
  static Module assemble(const detail::RegroupConfig& config) { return Module(config.groups, config.emb_dtype); }
};

template <Backend B>
struct detail::LeafTraits<KTRegroupAsDict<B>> {
  using Module = KTRegroupAsDict<B>;
  using Tree = pytree::traits<Module>;

  static Attribute describe(const Module& module) {
    return make_metadata(Module::leaf_name, to_torchrec(Tree::context(module)));
  }

  static Module rebuild(const Attribute& metadata, const B& /*backend*/) {
    return Tree::assemble(regroup_from_torchrec(metadata_fields(Module::leaf_name, metadata)));
  }

  static Dict<AnyTensor<B>> call(const Module& module, const std::vector<KeyedTensor<float, B>>& inputs) {
    return module.template gather<float>(inputs, module.emb_dtype());
  }
};

}  // namespace jagrec
