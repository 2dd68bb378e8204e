#pragma once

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

/// From the values of some KeyedTensors, a matrix for each group. Its plan follows from the keys alone.
class Regroup : public GatherColumns {
 public:
  static constexpr std::string_view name = "regroup";

  struct Attributes {
    std::vector<ColumnLayout> inputs{};
    std::vector<KeyGroup> groups{};
    JAGREC_FIELDS(inputs, groups)
  };

  explicit Regroup(Attributes attributes) : attributes_(std::move(attributes)) {
    std::vector<std::string> names;
    std::vector<ColumnBlock> sources;
    for (const ColumnLayout& layout : attributes_.inputs) {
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
    for (const KeyGroup& group : attributes_.groups) {
      plan_.start_output();
      for (const std::string& key : group.keys) {
        const ColumnBlock& source = sources[all_keys.index_of(key, name)];
        plan_.append(source.input, source.input_column, source.width);
      }
    }
  }

  const Attributes& attributes() const { return attributes_; }

 private:
  Attributes attributes_;
};

}  // namespace detail
}  // namespace jagrec
