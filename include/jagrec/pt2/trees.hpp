#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/io/treespec.hpp"
#include "jagrec/pt2/bags.hpp"
#include "jagrec/pt2/call.hpp"

// Between PyTorch's pytrees and jagrec's. A jagged type of TorchRec's may have lengths, offsets or both, in either
// width, where jagrec's has int64 offsets.
namespace jagrec::detail::pt2 {

/// The children of a jagged type, in TorchRec's order.
struct BatchChild {
  static constexpr std::size_t values = 0;
  static constexpr std::size_t weights = 1;
  static constexpr std::size_t lengths = 2;
  static constexpr std::size_t offsets = 3;
  static constexpr std::size_t strides = 4;
};

inline bool is_jagged(const pytree::Spec& spec) { return spec.type == jagged_type || spec.type == keyed_jagged_type; }

inline pytree::Spec slot_spec(bool is_present) { return {.type = std::string(is_present ? tensor_type : none_type)}; }

/// Reads what `treespec_dumps` wrote. Every leaf comes out as a tensor, and a record type as a tuple with names.
class TreespecReader {
 public:
  /// `namedtuples` is the graph's `treespec_namedtuple_fields`, or null.
  explicit TreespecReader(Attribute namedtuples) : namedtuples_(std::move(namedtuples)) {}

  pytree::Spec read_root(const Attribute& dumped) const {
    const Attribute::List parts = parse_json(dumped.string()).list();
    if (parts.size() != 2 || parts[0].integer() != treespec_protocol) fail("treespec", "expected [1, node]");
    pytree::Spec spec = read(from_attribute<TorchNode>(parts[1]));
    check_path_lengths(spec);
    return spec;
  }

 private:
  pytree::Spec read(const TorchNode& node) const {
    if (!node.type) return slot_spec(true);
    pytree::Spec spec = read_type(*node.type, node.context.value_or("null"));
    for (const TorchNode& child : node.children_spec) spec.children.push_back(read(child));
    const bool holds_slots = is_jagged(spec) || spec.type == "KeyedTensor";
    if (holds_slots && std::ranges::count(spec.children, slot_spec(true)) != std::ssize(spec.children)) {
      fail("treespec", "expected only tensors in a ", spec.type);
    }
    // Before it had variable batches, TorchRec wrote four slots.
    const bool is_older = spec.type == keyed_jagged_type && spec.children.size() == BatchChild::offsets + 1;
    if ((spec.type == "dict" || !spec.names.empty()) && spec.names.size() != std::ssize(spec.children) && !is_older) {
      fail("treespec", "expected a ", spec.type, " with the children ", spec.names, ", got ", spec.children.size());
    }
    return spec;
  }

  pytree::Spec read_type(const std::string& type, const std::string& context) const {
    if (type == "collections.namedtuple") {
      const Attribute fields = field_or_null(namedtuples_, context);
      return {.type = "tuple", .names = fields.is_null() ? Keys() : fields["field_names"].keys()};
    }
    const Attribute parsed = parse_json(context);
    if (type == "builtins.dict" || type == "collections.OrderedDict" || type.ends_with(".immutable_dict")) {
      return dict_of(parsed);
    }
    if (type == "collections.defaultdict") return dict_of(parsed["dict_context"]);
    if (type.ends_with(".immutable_list")) return {.type = "list"};
    if (const Keys known(torch_types().values()); known.contains(type)) {
      return node_from_torch(torch_types().keys()[known.index_of(type)], parsed);
    }
    // A dataclass's context is the names of its fields, and then of those that were None.
    const bool is_record = parsed.is<Attribute::List>() && parsed.list().size() == 2 && parsed.list()[0].is<Keys>();
    return {.type = "tuple", .names = is_record ? parsed.list()[0].keys() : Keys()};
  }

  static pytree::Spec dict_of(const Attribute& keys) {
    std::vector<std::string> names;
    for (const Attribute& key : keys.list()) names.push_back(text(key));
    const Keys unique(std::move(names));
    unique.expect_unique("treespec", "keys");
    return {"dict", Attribute(unique), unique};
  }

  Attribute namedtuples_;
};

/// A call's positional and keyword arguments, as one tuple.
inline pytree::Spec arguments_of(const pytree::Spec& both) {
  if (both.children.size() != 2) fail("treespec", "expected arguments and keyword arguments, got ", both);
  pytree::Spec all{.type = "tuple", .children = both.children[0].children};
  all.children.insert(all.children.end(), both.children[1].children.begin(), both.children[1].children.end());
  return all;
}

/// Takes the slots of a jagged type, with None for an empty one, and gives jagrec's form of it.
inline Tree batch_of(pytree::Spec spec, Values slots) {
  slots.resize(spec.names.size());
  Value& offsets = slots[BatchChild::offsets];
  if (!offsets.present() && !slots[BatchChild::lengths].present()) fail(spec.type, "expected lengths or offsets");
  offsets = offsets.present() ? wide(offsets) : offsets_of(slots[BatchChild::lengths]);
  slots[BatchChild::lengths] = {};
  slots[BatchChild::weights] = floats(slots[BatchChild::weights]);
  if (!slots[BatchChild::values].present()) fail(spec.type, "expected values");
  Tree tree{std::move(spec)};
  tree.spec.children.clear();
  for (std::size_t child = 0; child < slots.size(); ++child) {
    tree.spec.children.push_back(slot_spec(slots[child].present()));
    if (slots[child].present()) tree.leaves.push_back(child >= BatchChild::strides ? wide(slots[child]) : slots[child]);
  }
  return tree;
}

/// The inverse of `batch_of`, with no lengths.
inline Values slots_in(const Tree& batch) {
  Values slots;
  auto leaf = batch.leaves.begin();
  for (const bool is_present : slots_of(batch.spec)) slots.push_back(is_present ? *leaf++ : Value());
  return slots;
}

/// Makes a Tree of a spec of PyTorch's, whose leaves are `items`. One that is no tensor becomes None or a constant.
class TreeBuilder {
 public:
  /// `tensor` gives the Value of an item that has a name. If there is a `batch`, it makes the Tree of each jagged type
  /// from its items.
  using MakeTensor = FunctionRef<Value(const Attribute& item)>;
  using MakeBatch = std::function<Tree(const pytree::Spec& spec, const Attribute::List& items)>;

  TreeBuilder(Attribute::List items, MakeTensor tensor, MakeBatch batch = {})
      : items_(std::move(items)), tensor_(tensor), batch_(std::move(batch)) {}

  Tree build(pytree::Spec spec) && {
    if (spec.leaf_count() != std::ssize(items_)) {
      fail("treespec", "expected its ", spec.leaf_count(), " leaves, got ", items_.size());
    }
    fill(spec);
    return {std::move(spec), std::move(leaves_)};
  }

 private:
  void fill(pytree::Spec& spec) {
    if (is_jagged(spec)) return fill_batch(spec);
    if (spec.type != tensor_type) {
      for (pytree::Spec& child : spec.children) fill(child);
      return;
    }
    const Attribute& item = items_[next_++];
    if (!name_in(item).empty()) return leaves_.push_back(tensor_(item));
    spec = tag_of(item) == "as_none" ? slot_spec(false) : pytree::Spec{std::string(constant_type), member_of(item)};
  }

  void fill_batch(pytree::Spec& spec) {
    Attribute::List items;
    while (items.size() < spec.children.size()) items.push_back(items_[next_++]);
    Values slots;
    for (const Attribute& item : batch_ ? Attribute::List() : items) {
      slots.push_back(name_in(item).empty() ? Value() : tensor_(item));
    }
    Tree batch = batch_ ? batch_(spec, items) : batch_of(spec, slots);
    spec = std::move(batch.spec);
    leaves_.insert(leaves_.end(), batch.leaves.begin(), batch.leaves.end());
  }

  Attribute::List items_;
  MakeTensor tensor_;
  MakeBatch batch_;
  std::size_t next_ = 0;
  Values leaves_;
};

}  // namespace jagrec::detail::pt2
