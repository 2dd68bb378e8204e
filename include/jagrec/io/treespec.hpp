#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/io/json.hpp"
#include "jagrec/ops/column_layout.hpp"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/pytree/spec.hpp"

// A pytree spec in the format of torch's treespec_dumps. To torch an empty slot is a leaf like any other, so which
// slots hold tensors is stored beside it:
//
//     {"treespec": [1, {"type": "builtins.tuple", "context": "null", "children_spec": [...]}], "present": [true,
//     false]}
namespace jagrec::detail {

/// A slot has no type and no context. Any other node's context is JSON in a string.
struct TorchNode {
  std::optional<std::string> type{};
  std::optional<std::string> context{};
  std::vector<TorchNode> children_spec{};
  JAGREC_FIELDS(type, context, children_spec)
};

struct TorchSpec {
  Attribute treespec{};
  std::vector<bool> present{};
  JAGREC_FIELDS(treespec, present)
};

/// The context of a node of a type that torch does not have, whose name gets the prefix.
struct OwnContext {
  static constexpr std::string_view prefix = "jagrec.";
  Attribute context{};
  Keys names{};
  JAGREC_FIELDS(context, names)
};

inline constexpr Index treespec_protocol = 1;

/// From the types that both have to torch's names for them.
inline const Dict<std::string>& torch_types() {
  static const Dict<std::string> types(
      {"tuple", "list", "dict", jagged_type, keyed_jagged_type, "KeyedTensor"},
      {"builtins.tuple", "builtins.list", "builtins.dict", "torchrec.sparse.jagged_tensor.JaggedTensor",
       "torchrec.sparse.jagged_tensor.KeyedJaggedTensor", "KeyedTensor"});
  return types;
}

/// A node of one of those types, without its children, from torch's context.
[[gnu::cold]] inline pytree::Spec node_from_torch(const std::string& type, const Attribute& context) {
  if (type == "dict") return {type, context, context.keys()};
  if (type == keyed_jagged_type) return {type, Attribute(context.keys()), keyed_jagged_slot_names()};
  if (type != "KeyedTensor") return {type, {}, type == jagged_type ? jagged_slot_names() : Keys()};
  const Attribute::List parts = context.list();
  if (parts.size() != 2) fail("treespec", "expected a KeyedTensor's keys and widths, got ", context);
  return {
      type, to_attribute(ColumnLayout({parts[0].keys(), from_attribute<std::vector<Index>>(parts[1])})), {"values"}};
}

/// Torch's context for a node, unless that would lose something, such as a KeyedTensor's key_dim of 0.
inline std::optional<Attribute> torch_context(const pytree::Spec& spec) {
  if (!torch_types().contains(spec.type)) return std::nullopt;
  const Attribute context = spec.type == "KeyedTensor"
                                ? Attribute(Attribute::List{spec.context["keys"], spec.context["widths"]})
                                : spec.context;
  const pytree::Spec read_back = node_from_torch(spec.type, context);
  return read_back.context == spec.context && read_back.names == spec.names ? std::optional(context) : std::nullopt;
}

inline TorchNode to_torch(const pytree::Spec& spec) {
  if (spec.type == tensor_type || spec.type == none_type) return {};
  const std::optional<Attribute> context = torch_context(spec);
  TorchNode node{context ? torch_types()[spec.type] : text(OwnContext::prefix, spec.type),
                 write_json(context ? *context : to_attribute(OwnContext{spec.context, spec.names}))};
  for (const pytree::Spec& child : spec.children) node.children_spec.push_back(to_torch(child));
  return node;
}

/// `bytes` is the length of the path to `spec`.
inline void check_path_lengths(const pytree::Spec& spec, Index bytes = 0) {
  expect_at_most("treespec", max_path_bytes, "bytes in a path", bytes);
  for (Index i = 0; i < std::ssize(spec.children); ++i) {
    const Index name = std::ssize(i < spec.names.size() ? spec.names[i] : std::to_string(i));
    check_path_lengths(spec.children[i], bytes + (bytes > 0 ? 1 : 0) + name);
  }
}

class TorchSpecReader {
 public:
  explicit TorchSpecReader(std::vector<bool> present) : present_(std::move(present)) {}

  pytree::Spec read_root(const TorchNode& root) {
    pytree::Spec spec = read(root);
    if (slots_ != present_.size()) {
      fail("treespec", "expected \"present\" to list its ", slots_, " slots, got ", present_.size());
    }
    check_path_lengths(spec);
    return spec;
  }

 private:
  pytree::Spec read(const TorchNode& node) {
    pytree::Spec spec = node.type ? read_type(*node.type, parse_json(node.context.value_or("null"))) : read_slot();
    // A walk over a tree never looks under these, so would miss any leaves that a file put there.
    if (!node.children_spec.empty() && (!node.type || spec.type == constant_type)) {
      fail("treespec", "expected no children under a ", spec.type, ", got ", node.children_spec.size());
    }
    for (const TorchNode& child : node.children_spec) spec.children.push_back(read(child));
    // Before it had variable batches, TorchRec wrote four slots.
    while (spec.type == keyed_jagged_type && std::ssize(spec.children) < spec.names.size()) {
      spec.children.push_back({.type = std::string(none_type)});
    }
    if (has_named_children(spec) && std::ssize(spec.children) != spec.names.size()) {
      fail("treespec", "expected a ", spec.type, " with the children ", spec.names, ", got ", spec.children.size());
    }
    return spec;
  }

  static bool has_named_children(const pytree::Spec& spec) {
    return torch_types().contains(spec.type) && spec.type != "tuple" && spec.type != "list";
  }

  pytree::Spec read_slot() {
    const bool is_present = slots_ < present_.size() && present_[slots_];
    ++slots_;
    return {.type = std::string(is_present ? tensor_type : none_type)};
  }

  static pytree::Spec read_type(const std::string& type, const Attribute& context) {
    if (!type.starts_with(OwnContext::prefix)) {
      return node_from_torch(torch_types().keys()[Keys(torch_types().values()).index_of(type, "treespec")], context);
    }
    const std::string own_type = type.substr(OwnContext::prefix.size());
    if (own_type == tensor_type || own_type == none_type)
      fail("treespec", "expected a slot to have no type, got ", type);
    const auto own = from_attribute<OwnContext>(context);
    return {own_type, own.context, own.names};
  }

  std::vector<bool> present_;
  std::size_t slots_ = 0;
};

inline Attribute encode_spec(const pytree::Spec& spec) {
  check_path_lengths(spec);
  const Attribute treespec(Attribute::List{Attribute(treespec_protocol), to_attribute(to_torch(spec))});
  return to_attribute(TorchSpec{treespec, slots_of(spec)});
}

inline pytree::Spec decode_spec(const Attribute& attribute) {
  auto stored = from_attribute<TorchSpec>(attribute);
  const Attribute::List parts = stored.treespec.list();
  if (parts.size() != 2 || parts[0].integer() != treespec_protocol) {
    fail("treespec", "expected [", treespec_protocol, ", node], got ", text(stored.treespec).substr(0, 40));
  }
  return TorchSpecReader(std::move(stored.present)).read_root(from_attribute<TorchNode>(parts[1]));
}

}  // namespace jagrec::detail
