#pragma once

#include <map>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/graph.hpp"
#include "jagrec/graph/op.hpp"

namespace jagrec {

/// What can be said of an op without running it.
struct OpSchema {
  std::string_view name{};
  /// Its operands and outputs, in a sentence.
  std::string_view summary{};
  OpTraits traits{};
  /// A record of its attributes with their defaults. Null if it has no attributes, or they have no defaults.
  Attribute defaults{};
  bool has_gradient = false;
};

namespace detail {

/// An op, with its attributes, whose type is known at run time.
struct AnyOp {
  const OpDefinition* definition = nullptr;
  std::shared_ptr<const void> op{};
};

/// Ops by name, all with kernels for one backend.
class OpSet {
 public:
  /// `definition` must be static. Throws if another op has taken its name.
  JAGREC_INLINE void add(const OpDefinition& definition);

  /// Throws if there is no such op.
  JAGREC_INLINE const OpDefinition& operator[](std::string_view name) const;

  /// The op that `node` calls. Throws if there is none, or the attributes are not that op's.
  JAGREC_INLINE AnyOp instantiate(const Node& node) const;

  JAGREC_INLINE std::vector<OpSchema> schemas() const;

 private:
  std::map<std::string_view, const OpDefinition*> definitions_;
};

struct OpTableAccess {
  static auto& ops(auto& table) { return table.ops_; }
};

}  // namespace detail

/// The ops that a graph may use, by name, with their kernels for `B`. It is a value: there is no global registry.
template <Eager B>
class OpTable {
 public:
  OpTable() = default;
  explicit OpTable(detail::OpSet ops) : ops_(std::move(ops)) {}

  /// Adds each of `Ops`. Throws if another op has taken its name.
  template <Op... Ops>
  OpTable& add() {
    (ops_.add(detail::definition_of<Ops, B>), ...);
    return *this;
  }

  /// One for each op, in the order of their names.
  std::vector<OpSchema> schemas() const { return ops_.schemas(); }

 private:
  friend detail::OpTableAccess;

  detail::OpSet ops_;
};

namespace detail {

template <Eager B>
const OpSet& ops_of(const OpTable<B>& table) {
  return OpTableAccess::ops(table);
}

}  // namespace detail
}  // namespace jagrec

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/graph/op_table.ipp"
#endif
