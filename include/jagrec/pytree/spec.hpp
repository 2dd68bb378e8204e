#pragma once

#include <cstddef>
#include <functional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/pytree/attribute.hpp"
#include "jagrec/pytree/fields.hpp"

namespace jagrec {
namespace detail {

inline constexpr std::string_view tensor_type = "tensor";
inline constexpr std::string_view none_type = "none";
inline constexpr std::string_view constant_type = "constant";

inline std::string join_path(std::string_view prefix, const Printable& name) {
  return text(prefix, prefix.empty() ? "" : ".", name);
}

/// A place in a tree: a chain of stack frames, spelt out only when someone asks.
struct Path {
  const Path* parent = nullptr;
  const Keys* names = nullptr;  // Those of the parent's children; empty if they go by position.
  Index position = 0;
  std::string_view root{};

  Path child(const Keys& child_names, Index child_position) const { return {this, &child_names, child_position}; }

  std::string str() const {
    if (parent == nullptr) return std::string(root);
    return position < names->size() ? join_path(parent->str(), (*names)[position]) : join_path(parent->str(), position);
  }
};

}  // namespace detail

namespace pytree {

/// The structure of a tree without its tensors.
struct Spec {
  /// A `traits<T>::name`, or "tensor" for a leaf, "none" for an empty optional, "constant" for any other value.
  std::string type{};
  /// What it takes, beside the children, to rebuild the node: keys, or a constant's value.
  Attribute context{};
  /// The children's names, or none if they go by position.
  Keys names{};
  std::vector<Spec> children{};
  JAGREC_FIELDS(type, context, names, children)

  Index leaf_count() const {
    Index count = type == detail::tensor_type ? 1 : 0;
    for (const Spec& child : children) count += child.leaf_count();
    return count;
  }

  /// The path of each leaf, in order, such as `root.ids.values`.
  std::vector<std::string> leaf_paths(std::string_view root = {}) const {
    std::vector<std::string> paths;
    const auto collect = [&](const auto& self, const Spec& spec, const detail::Path& path) -> void {
      if (spec.type == detail::tensor_type) paths.push_back(path.str());
      for (Index i = 0; i < std::ssize(spec.children); ++i) self(self, spec.children[i], path.child(spec.names, i));
    };
    collect(collect, *this, {.root = root});
    return paths;
  }

  std::size_t hash() const {
    std::size_t seed = detail::combine_hashes(std::hash<std::string>{}(type), context.hash());
    for (const Spec& child : children) seed = detail::combine_hashes(seed, child.hash());
    return seed;
  }

  bool operator==(const Spec& other) const {
    return type == other.type && context == other.context && names == other.names && children == other.children;
  }

  /// Prints `struct(dense: *, scale: 2)`, with a star for each leaf.
  friend std::ostream& operator<<(std::ostream& out, const Spec& spec) {
    if (spec.type == detail::tensor_type) return out << '*';
    if (spec.type == detail::constant_type) return out << spec.context;
    out << spec.type;
    if (spec.type == detail::none_type) return out;
    if (!spec.context.is_null() && spec.context != Attribute(spec.names)) out << spec.context;
    out << '(';
    for (Index i = 0; i < std::ssize(spec.children); ++i) {
      if (i > 0) out << ", ";
      if (i < spec.names.size()) out << spec.names[i] << ": ";
      out << spec.children[i];
    }
    return out << ')';
  }
};

}  // namespace pytree

namespace detail {

/// Calls `visit(path, slot, parent)` for each slot, in order. A slot is a leaf, or an empty optional, which torch also
/// counts as a leaf.
template <class Visit>
void for_each_slot(const pytree::Spec& spec, const Path& path, const Visit& visit, const pytree::Spec& parent = {}) {
  if (spec.type == tensor_type || spec.type == none_type) visit(path, spec, parent);
  for (Index i = 0; i < std::ssize(spec.children); ++i) {
    for_each_slot(spec.children[i], path.child(spec.names, i), visit, spec);
  }
}

/// Whether each slot holds a tensor.
inline std::vector<bool> slots_of(const pytree::Spec& spec) {
  std::vector<bool> slots;
  for_each_slot(spec, {}, [&](const Path&, const pytree::Spec& slot, const pytree::Spec&) {
    slots.push_back(slot.type == tensor_type);
  });
  return slots;
}

}  // namespace detail
}  // namespace jagrec

template <>
struct std::hash<jagrec::pytree::Spec> {
  std::size_t operator()(const jagrec::pytree::Spec& spec) const { return spec.hash(); }
};
