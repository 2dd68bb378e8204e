#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/column_layout.hpp"
#include "jagrec/ops/columns.hpp"

namespace jagrec {

/// One output of a regroup: its name, and the keys whose columns it joins, in order.
struct KeyGroup {
  std::string name{};
  Keys keys{};
  JAGREC_FIELDS(name, keys)
};

namespace detail {

/// Groups with unique names.
class KeyGroups {
 public:
  using Attributes = std::vector<KeyGroup>;

  /// Errors name `operation`.
  explicit KeyGroups(std::vector<KeyGroup> groups, std::string_view operation = "regroup")
      : groups_(std::move(groups)) {
    std::vector<std::string> names;
    names.reserve(groups_.size());
    for (const KeyGroup& group : groups_) names.push_back(group.name);
    names_ = std::move(names);
    names_.expect_unique(operation, "group names");
  }

  const std::vector<KeyGroup>& attributes() const { return groups_; }
  const Keys& names() const { return names_; }

  /// An op's outputs, one for each group, under the groups' names.
  template <Element T, Backend B>
  Dict<Tensor<T, B>> name(std::vector<AnyTensor<B>> outputs) const {
    return {names_, typed<T>(std::move(outputs))};
  }

 private:
  std::vector<KeyGroup> groups_;
  Keys names_;
};

/// From the values of some KeyedTensors, a matrix for each group. Its plan follows from the keys alone.
class Regroup : public GatherColumns {
 public:
  static constexpr std::string_view name = "regroup";
  static constexpr std::string_view summary =
      "From the values of the KeyedTensors `inputs`, a matrix for each of `groups`.";
  static constexpr OpTraits traits{.is_pure = true};

  struct Attributes {
    std::vector<ColumnLayout> inputs{};
    std::vector<KeyGroup> groups{};
    /// Of the outputs, if not that of the inputs.
    std::optional<DType> dtype{};
    JAGREC_FIELDS(inputs, groups, dtype)
  };

  [[gnu::cold]] explicit Regroup(Attributes attributes) : attributes_(std::move(attributes)) {
    output_dtype_ = attributes_.dtype;
    if (!attributes_.inputs.empty()) plan_.axis = attributes_.inputs.front().key_dim();
    std::vector<std::string> names;
    std::vector<ColumnBlock> sources;
    for (const ColumnLayout& layout : attributes_.inputs) {
      if (layout.key_dim() != plan_.axis) fail(name, "expected inputs with one key_dim, got both 0 and 1");
      for (Index i = 0; i < layout.keys().size(); ++i) {
        names.push_back(layout.keys()[i]);
        sources.push_back({.input = std::ssize(plan_.input_widths),
                           .input_column = layout.offsets()[i],
                           .width = layout.widths()[i]});
      }
      plan_.input_widths.push_back(layout.total_width());
    }
    const Keys all_keys(std::move(names));
    all_keys.expect_unique(name, "keys across the inputs");
    std::vector<std::string> group_names;
    for (const KeyGroup& group : attributes_.groups) {
      if (output_dtype_) group_names.push_back(group.name);
      plan_.start_output();
      for (const std::string& key : group.keys) {
        const ColumnBlock& source = sources[all_keys.index_of(key, name)];
        plan_.append(source.input, source.input_column, source.width);
      }
    }
    if (output_dtype_) group_names_ = std::move(group_names);
  }

  const Attributes& attributes() const { return attributes_; }

 private:
  Attributes attributes_;
};

}  // namespace detail
}  // namespace jagrec
