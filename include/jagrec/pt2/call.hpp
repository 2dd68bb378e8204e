#pragma once

#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/interop/leaf_table.hpp"
#include "jagrec/pt2/layout.hpp"
#include "jagrec/pt2/torch_graph.hpp"

namespace jagrec::detail::pt2 {

/// What a name in PyTorch's graph has become. A symbolic number is a size if it follows from shapes by integer
/// arithmetic, and otherwise a scalar.
struct Lowered {
  Lowered(Value value = {}) : tensor(value) {}
  Lowered(Dim number) : size(std::move(number)) {}

  Value tensor{};
  std::optional<Dim> size{};
};

/// A pytree of Values, with jagrec's slots for the jagged types.
struct Tree {
  pytree::Spec spec{};
  Values leaves{};
};

/// What the lowerings of one import share.
struct Import {
  Archive& archive;
  const TorchGraph& graph;
  const Dict<std::string>& module_metadata;
  const LeafTable<Cpu>& leaves;
  Draft& draft;
  std::map<std::string, Lowered> lowered{};
  /// The state-dict path of each name that is a weight. A weight is read only once something uses it.
  std::map<std::string, std::string> weight_paths{};
  /// For each formula, the first dense tensor's size that has it. Reading a batch size from there, and not from a
  /// keyed batch's lengths, leaves that batch to its lookups, which can then take it in any form.
  std::map<std::string, Dim> sizes_by_formula{};
  /// The model's keyed batches and the KeyedTensors of its lookups, by their values.
  std::map<ValueId, Tree> keyed_by_values{};

  Value weight(const std::string& path) { return draft.add_weight(path, archive.tensor(path)); }

  void bind(const std::string& name, const Lowered& value) {
    lowered[name] = value;
    const Attribute meta = graph.tensor_meta(name);
    for (int axis = 0; const Attribute& size : meta.is_null() ? Attribute::List() : meta["sizes"].list()) {
      if (!fixed_size(size)) sizes_by_formula.try_emplace(formula_of(size), value.tensor.size(axis));
      ++axis;
    }
  }

  Lowered find(const std::string& name) {
    if (const Attribute meta = graph.size_meta(name); !meta.is_null()) {
      if (tag_of(meta) == "as_int") return Dim(meta["as_int"].integer());
      if (sizes_by_formula.contains(formula_of(meta))) return sizes_by_formula.at(formula_of(meta));
    }
    if (lowered.contains(name)) return lowered.at(name);
    if (!weight_paths.contains(name)) fail("", "expected ", name, " to come from an input or an earlier node");
    return weight(weight_paths.at(name));
  }
};

/// What a lowering gives: a tensor, a size, or a tensor for each of the op's results. It may leave out the last.
struct Results {
  Results(Value value) : items{value} {}
  Results(const Dim& size) : items{size} {}
  Results(Value first, Value second) : items{first, second} {}
  Results(const Values& values) : items(values.begin(), values.end()) {}

  std::vector<Lowered> items;
};

/// The arguments of one node, by their names in the op's schema. It notes which have been read, so that an option which
/// its lowering does not know is refused, and not ignored.
class Call {
 public:
  /// Bounds axes, window sizes and the like, so that a product of two cannot overflow.
  static constexpr Index largest_option = Index{1} << 30;

  Call(Import& import, const FxNode& node) : import_(import), node_(node) {}

  Import& import() const { return import_; }
  Draft& draft() const { return import_.draft; }
  const FxNode& node() const { return node_; }

  /// Whether it is given, and not None.
  bool has(const std::string& name) {
    read_.insert(name);
    return node_.arguments.contains(name) && tag_of(node_.arguments[name]) != "as_none";
  }

  /// For options that change nothing in inference.
  void ignore(std::initializer_list<const char*> names) { read_.insert(names.begin(), names.end()); }

  std::vector<std::string> unread() const {
    std::vector<std::string> names;
    for (const auto& [name, argument] : node_.arguments) {
      if (!read_.contains(name) && tag_of(argument) != "as_none") names.push_back(name);
    }
    return names;
  }

  /// The name of the argument at a position.
  std::string name_at(Index position) const {
    if (position >= node_.arguments.size()) fail("", "expected at least ", position + 1, " arguments");
    return node_.arguments.keys()[position];
  }

  const Attribute& argument(const std::string& name) {
    if (!has(name)) fail("", "expected the argument ", name);
    return node_.arguments[name];
  }

  /// The first argument.
  Value self() { return tensor(name_at(0)); }

  /// A number becomes a scalar.
  Value tensor(const std::string& name) { return tensor_from(argument(name)); }
  Value optional_tensor(const std::string& name) { return has(name) ? tensor(name) : Value(); }

  /// The list may hold Nones.
  Values tensors(const std::string& name) {
    Values values;
    for (const Attribute& item : items_of(argument(name))) values.push_back(tensor_from(item));
    return values;
  }

  Operand operand(const std::string& name) { return operand_from(argument(name)); }
  Operand operand(const std::string& name, const Operand& otherwise) { return has(name) ? operand(name) : otherwise; }

  /// An integer that may be symbolic, and is not negative if it comes from data.
  Dim size(const std::string& name) { return size_from_item(argument(name), /*may_be_negative=*/false); }

  /// As `size`, for one that may count from the end.
  Dim position(const std::string& name) { return size_from_item(argument(name), /*may_be_negative=*/true); }

  std::vector<Dim> size_list(const std::string& name) {
    std::vector<Dim> list;
    for (const Attribute& item : items_of(argument(name))) list.push_back(size_from_item(item, false));
    return list;
  }

  Dims sizes(const std::string& name) {
    Dims list;
    for (const Dim& each : size_list(name)) list.push_back(each);
    return list;
  }

  /// Nothing if the argument is no integer, or is one that comes from data.
  std::optional<Dim> size_if_any(const std::string& name) { return resolve(argument(name)).size; }

  /// A list, or one integer, or none.
  std::vector<int> integers(const std::string& name) {
    std::vector<int> list;
    for (const Dim& each : has(name) ? size_list(name) : std::vector<Dim>()) {
      if (!each.known() || *each.known() < -largest_option || *each.known() > largest_option) {
        fail("", "expected fixed integers below 2^30 as ", name, ", got ", each);
      }
      list.push_back(static_cast<int>(*each.known()));
    }
    return list;
  }

  int integer(const std::string& name, int otherwise = 0) {
    const std::vector<int> list = integers(name);
    if (list.size() > 1) fail("", "expected one integer as ", name, ", got ", list.size());
    return list.empty() ? otherwise : list.front();
  }

  double number(const std::string& name, double otherwise) {
    const Operand given = operand(name, otherwise);
    if (given.tensor.present()) fail("", "expected a fixed number as ", name, ", got a symbolic one");
    return given.number;
  }

  bool flag(const std::string& name, bool otherwise = false) { return number(name, otherwise ? 1 : 0) != 0; }

  std::string string(const std::string& name, const std::string& otherwise = "") {
    return has(name) ? argument(name)["as_string"].string() : otherwise;
  }

  /// What PyTorch found that a result has.
  TensorType result_type(std::size_t result = 0) const {
    const Attribute meta = import_.graph.tensor_meta(result < node_.results.size() ? node_.results[result] : "");
    if (meta.is_null()) fail("", "expected a tensor as result ", result);
    return type_of(meta);
  }

  /// As above, with float32 for float64.
  DType result_dtype() const { return result_type().dtype == DType::float64 ? DType::float32 : result_type().dtype; }

 private:
  /// Nothing for a literal that is no integer.
  Lowered resolve(const Attribute& item) const {
    if (const std::string name = name_in(item); !name.empty()) return import_.find(node_.scope + name);
    const Attribute& literal = tag_of(item) == "as_sym_int" ? member_of(item) : item;
    return tag_of(literal) == "as_int" ? Lowered(Dim(literal["as_int"].integer())) : Lowered();
  }

  Operand operand_from(const Attribute& item) const {
    const Lowered found = resolve(item);
    if (found.tensor.present()) return found.tensor;
    if (found.size && found.size->known()) return *found.size->known();
    if (found.size) return scalar_of(draft(), *found.size);
    const Attribute& literal = member_of(tag_of(item).starts_with("as_sym_") ? member_of(item) : item);
    if (literal.is<bool>()) return literal.boolean();
    if (literal == Attribute("NaN")) return std::numeric_limits<double>::quiet_NaN();
    if (literal == Attribute("Infinity")) return infinity;
    return literal == Attribute("-Infinity") ? -infinity : literal.number();
  }

  Value tensor_from(const Attribute& item) const {
    if (tag_of(item) == "as_none") return {};
    const Operand given = operand_from(item);
    return given.as(given.dtype, draft());
  }

  Dim size_from_item(const Attribute& item, bool may_be_negative) const {
    const Lowered found = resolve(item);
    if (found.size) return *found.size;
    if (!found.tensor.present()) fail("", "expected an integer, got ", tag_of(item));
    if (!may_be_negative) return size_from(found.tensor);
    return size_from(maximum(found.tensor, 0)) - size_from(maximum(-found.tensor, 0));
  }

  Import& import_;
  const FxNode& node_;
  /// The importer gives each result its dtype, and has one device and one layout.
  std::set<std::string> read_{"dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking"};
};

/// A table of lowerings: for each op of PyTorch's, a function that records the same computation in jagrec's ops.
class Lowerings {
 public:
  using Rule = Results (*)(Call&);

  /// Adds a rule for all the overloads of each of `ops`, which spaces separate. A name without a dot is ATen's.
  void add(std::string_view ops, Rule rule) {
    while (!ops.empty()) {
      const std::string_view op = ops.substr(0, ops.find(' '));
      rules_[text(op.find('.') == std::string_view::npos ? "aten." : "", op)] = rule;
      ops.remove_prefix(std::min(ops.size(), op.size() + 1));
    }
  }

  const std::map<std::string, Rule>& rules() const { return rules_; }

 private:
  std::map<std::string, Rule> rules_;
};

/// `add` for `aten.add`, for a rule that serves several ops.
inline std::string function_of(const Call& call) { return call.node().op.substr(call.node().op.rfind('.') + 1); }

}  // namespace jagrec::detail::pt2
