#pragma once

#include "jagrec/graph/op_table.hpp"

namespace jagrec::detail {

JAGREC_INLINE void OpSet::add(const OpDefinition& definition) {
  if (definitions_.emplace(definition.name, &definition).first->second != &definition) {
    fail("OpTable", "two ops are named \"", definition.name, '"');
  }
}

JAGREC_INLINE const OpDefinition& OpSet::operator[](std::string_view name) const {
  const auto found = definitions_.find(name);
  if (found != definitions_.end()) return *found->second;
  constexpr std::string_view prefix = "jagrec.";
  const bool is_prefixed = name.starts_with(prefix);
  const std::string other = is_prefixed ? text(name.substr(prefix.size())) : text(prefix, name);
  if (definitions_.contains(other)) fail("OpTable", "unknown op \"", name, "\": did you mean \"", other, "\"?");
  fail("OpTable", "unknown op \"", name, is_prefixed ? "\": a newer jagrec may have it" : "\": add it to the table");
}

JAGREC_INLINE AnyOp OpSet::instantiate(const Node& node) const {
  const OpDefinition& definition = (*this)[node.op];
  try {
    return {&definition, std::shared_ptr<void>(definition.create(node.op, node.attributes), definition.destroy)};
  } catch (const Error& error) {
    fail(error.kind(), definition.name, "bad attributes: ", error.what());
  }
}

JAGREC_INLINE std::vector<OpSchema> OpSet::schemas() const {
  std::vector<OpSchema> all;
  all.reserve(definitions_.size());
  for (const auto& [name, op] : definitions_) {
    all.push_back(
        {name, op->summary, op->traits, op->defaults != nullptr ? op->defaults() : Attribute(), op->has_gradient});
  }
  return all;
}

}  // namespace jagrec::detail
