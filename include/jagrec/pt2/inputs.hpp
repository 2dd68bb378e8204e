#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/pt2/trees.hpp"

namespace jagrec::detail::pt2 {

/// Makes the model's arguments the graph's inputs. A size is free where the archive has a symbol for it.
///
/// Of the archive's guards it keeps the bounds of sizes, and that two are equal. PyTorch also assumes that a free size
/// is at least 2, which its graphs almost never need, so that is left out.
class InputBuilder {
 public:
  explicit InputBuilder(Import& import) : import_(import) {}

  /// `items` are the leaves of the arguments.
  void add(const Attribute::List& items) {
    for (const Attribute& item : items) {
      const Attribute meta = import_.graph.tensor_meta(name_in(item));
      for (const Attribute& size : meta.is_null() ? Attribute::List() : meta["sizes"].list()) ++uses_[formula_of(size)];
    }
    const Attribute signature = import_.archive.signature();
    const TreespecReader reader(field_or_null(import_.archive.program()["graph_module"], "treespec_namedtuple_fields"));
    pytree::Spec spec = arguments_of(reader.read_root(signature["in_spec"]));
    if (const Attribute names = field_or_null(signature, "forward_arg_names"); !names.is_null()) {
      names.keys().expect_unique("forward_arg_names", "names");
      if (names.keys().size() == std::ssize(spec.children)) spec.names = names.keys();
    }
    const auto tensor = [&](const Attribute& item) { return add_tensor(name_in(item)); };
    const auto batch = [&](const pytree::Spec& type, const Attribute::List& slots) { return add_batch(type, slots); };
    import_.draft.graph().input_spec = TreeBuilder(items, tensor, batch).build(spec).spec;
  }

 private:
  Attribute meta_of(const std::string& name) const {
    const Attribute meta = import_.graph.tensor_meta(name);
    if (meta.is_null()) fail(name, "expected a tensor or a constant as an argument, got a symbolic number");
    return meta;
  }

  Value add_tensor(const std::string& name) {
    const Attribute meta = meta_of(name);
    const Attribute::List sizes = meta["sizes"].list();
    std::vector<SizeHint> hints;
    for (int axis = 0; axis < std::ssize(sizes); ++axis) {
      const DynamicSize size = constraints_of(formula_of(sizes[axis]));
      if (size != DynamicSize{}) hints.push_back({.axis = axis, .size = size});
    }
    const Value input = import_.draft.add_input(type_of(meta), hints);
    import_.bind(name, input);
    return input;
  }

  /// Only a size that is a symbol by itself has any.
  DynamicSize constraints_of(const std::string& formula) {
    constexpr std::string_view opening = "Symbol('";
    if (!formula.starts_with(opening)) return {};
    const std::string symbol = formula.substr(opening.size(), formula.find('\'', opening.size()) - opening.size());
    DynamicSize size;
    if (uses_[formula] > 1) {
      size.name = names_.try_emplace(symbol, names_.empty() ? "batch" : text("size", names_.size())).first->second;
    }
    const Attribute range = field_or_null(import_.archive.program()["range_constraints"], symbol);
    const Attribute least = field_or_null(range, "min_val");
    const Attribute most = field_or_null(range, "max_val");
    if (!least.is_null() && least.integer() > 2) size.min = least.integer();
    if (!most.is_null() && most.integer() < max_elements) size.max = most.integer();
    return size;
  }

  /// The number of values is always free. The number of bags is if it was in the archive, whose graph may rely on it.
  Tree add_batch(const pytree::Spec& spec, const Attribute::List& items) {
    Draft& draft = import_.draft;
    const auto type_at = [&](std::size_t child) {
      return name_in(items[child]).empty() ? TensorType{} : type_of(meta_of(name_in(items[child])));
    };
    const TensorType lengths = type_at(BatchChild::lengths);
    Values slots(items.size());
    for (std::size_t child = 0; child < items.size(); ++child) {
      TensorType type = type_at(child);
      std::vector<SizeHint> hints;
      if (child == BatchChild::offsets) {
        const Index count = type.present() ? type.shape.numel() : offset_size(lengths.shape.numel(), 1);
        if (count != dynamic) hints.push_back({.kind = SizeKind::static_size, .size{"", count, count}});
        type = {DType::int64, {count}};
      }
      if (child == BatchChild::lengths || !type.present()) continue;
      if (child < BatchChild::lengths) type.shape = type.shape.with_size(0, dynamic);
      if (child != BatchChild::values) type.dtype = child == BatchChild::weights ? DType::float32 : DType::int64;
      slots[child] = draft.add_input(type, hints);
    }
    if (!lengths.present() && !type_at(BatchChild::offsets).present()) fail(spec.type, "expected lengths or offsets");

    for (std::size_t child = 0; child < items.size(); ++child) {
      const DType dtype = type_at(child).dtype;
      if (dtype == DType::none) continue;
      Value& named = import_.lowered[name_in(items[child])].tensor;
      if (child == BatchChild::lengths) {
        named = lengths_of(slots[BatchChild::offsets], dtype);
        if (lengths.shape.rank() != 1) named = reshape(named, lengths.shape);
      } else {
        named = child < BatchChild::lengths ? slots[child] : narrow(slots[child], dtype);
      }
    }
    const Tree batch = batch_of(spec, slots);
    return import_.keyed_by_values[batch.leaves.front().id] = batch;
  }

  Import& import_;
  std::map<std::string, Index> uses_;  // How many axes of the inputs have each formula.
  std::map<std::string, std::string> names_;
};

}  // namespace jagrec::detail::pt2
