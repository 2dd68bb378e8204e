#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/pt2/guards.hpp"
#include "jagrec/pt2/trees.hpp"

namespace jagrec::detail::pt2 {

/// Makes the model's arguments the graph's inputs. A size is free where the archive has a symbol for it.
/// It keeps their bounds, and that two sizes of tensors are equal.
class InputBuilder {
 public:
  explicit InputBuilder(Import& import) : import_(import), guards_(import.archive.program()) {}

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
      DynamicSize size = guards_.bounds({name, axis, sizes[axis]});
      if (const std::string formula = formula_of(sizes[axis]); !formula.empty() && uses_[formula] > 1) {
        size.name = names_.try_emplace(formula, names_.empty() ? "batch" : text("size", names_.size())).first->second;
      }
      if (size != DynamicSize{}) hints.push_back({.axis = axis, .size = size});
    }
    const Value input = import_.draft.add_input(type_of(meta), hints);
    import_.bind(name, input);
    return input;
  }

  /// On the offsets, which give the number of samples, or in a variable batch that of bags.
  std::vector<SizeHint> bag_hints(const pytree::Spec& spec, const Attribute::List& items) const {
    const bool is_variable = items.size() > BatchChild::strides && !name_in(items[BatchChild::strides]).empty();
    const Index keys = spec.type == jagged_type || is_variable ? 1 : std::max<Index>(spec.context.keys().size(), 1);
    SizeHint hint{.scale = keys, .offset = 1};
    for (const std::size_t child : {BatchChild::lengths, BatchChild::offsets}) {
      const std::string name = name_in(items[child]);
      if (name.empty()) continue;
      const Attribute::List sizes = meta_of(name)["sizes"].list();
      if (sizes.empty()) fail(name, "expected a vector, got a scalar");
      const Guards::Axis axis{name, static_cast<int>(sizes.size()) - 1, sizes.back(), sizes.size() == 1 ? keys : 1,
                              child == BatchChild::offsets ? 1 : 0};
      if (const std::optional<Index> size = fixed_size(sizes.back())) {
        const Index count = std::max<Index>(*size - axis.offset, 0) / axis.scale;
        return {{.kind = SizeKind::static_size, .size{"", count, count}, .scale = keys, .offset = 1}};
      }
      if (hint.size == DynamicSize{}) hint.size = guards_.bounds(axis);
    }
    return hint.size == DynamicSize{} ? std::vector<SizeHint>() : std::vector{hint};
  }

  /// The number of values is free even where the archive fixed it, since lookups do not care.
  Tree add_batch(const pytree::Spec& spec, const Attribute::List& items) {
    Draft& draft = import_.draft;
    const auto type_at = [&](std::size_t child) {
      return name_in(items[child]).empty() ? TensorType{} : type_of(meta_of(name_in(items[child])));
    };
    const TensorType lengths = type_at(BatchChild::lengths);
    Values slots(items.size());
    for (std::size_t child = 0; child < items.size(); ++child) {
      TensorType type = type_at(child);
      if (child == BatchChild::offsets) type = {DType::int64, {dynamic}};
      if (child == BatchChild::lengths || !type.present()) continue;
      if (child < BatchChild::lengths) type.shape = type.shape.with_size(0, dynamic);
      std::vector<SizeHint> hints = child == BatchChild::offsets ? bag_hints(spec, items) : std::vector<SizeHint>();
      for (int axis = 0; child != BatchChild::offsets && axis < type.shape.rank(); ++axis) {
        const std::string name = name_in(items[child]);
        const DynamicSize size = guards_.bounds({name, axis, meta_of(name)["sizes"].list()[axis]});
        if (size != DynamicSize{}) hints.push_back({.axis = axis, .size = size});
      }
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
  Guards guards_;
  std::map<std::string, Index> uses_;  // How many axes of the inputs have each formula.
  std::map<std::string, std::string> names_;
};

}  // namespace jagrec::detail::pt2
