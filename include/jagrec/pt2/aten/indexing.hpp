#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "jagrec/pt2/aten/shapes.hpp"

// Reading and writing through tensors of indices.
namespace jagrec::detail::pt2 {

/// A negative index counts from the end.
inline Value wrapped(Value indices, const Dim& size) {
  indices = widened(indices);
  return where(indices < 0, indices + scalar_of(indices.draft(), size), indices);
}

/// NumPy's advanced indexing, as one index along one axis.
struct Addressing {
  /// The tensor with its indexed axes side by side: where they were if no other lay between them, and otherwise first.
  Value arranged;
  std::vector<int> order{};
  int first = 0;
  int count = 0;
  /// Into those axes, as if they were one.
  Value positions{};

  /// `indices` has None for an axis that is taken whole, and a mask covers as many axes as it has.
  Addressing(Value x, const Values& indices) : arranged(x) {
    std::vector<int> axes;
    Values parts;
    for (int axis = 0; const Value& index : indices) {
      if (!index.present()) ++axis;
      for (const Value& part : index.present() ? positions_in(index, x, axis) : Values()) {
        axes.push_back(axis++);
        parts.push_back(part);
      }
    }
    if (axes.empty()) fail("", "expected an index, got none");
    count = static_cast<int>(axes.size());
    first = axes.back() - axes.front() + 1 == count ? axes.front() : 0;
    order = axes_between(0, x.rank());
    std::erase_if(order, [&](int axis) { return std::ranges::count(axes, axis) > 0; });
    order.insert(order.begin() + first, axes.begin(), axes.end());
    arranged = permute(x, order);

    positions = parts.front();
    for (int i = 1; i < count; ++i) {
      // Looking an index up checks it, or one that is too large would name an element of the next row.
      const Dim size = x.size(axes[i]);
      positions = positions * scalar_of(x.draft(), size) + index_select(arange(x.draft(), size), 0, parts[i]);
    }
  }

  Value merged() const { return merge_axes(arranged, first, first + count); }

  static Values positions_in(Value index, Value x, int axis) {
    if (index.dtype() != DType::boolean && index.dtype() != DType::uint8) return {wrapped(index, x.size(axis))};
    if (index.rank() == 0) fail("", "expected a mask with an axis, got a scalar");
    return nonzero(reshape(index, sizes_between(x, axis, axis + index.rank())));
  }
};

inline Results index_put(Call& c) {
  c.ignore({"unsafe"});
  const Value x = c.self();
  const Values indices = c.tensors("indices");
  Value values = cast(c.tensor("values"), x.dtype());
  const bool accumulates = c.flag("accumulate");
  const bool is_one_mask = indices.size() == 1 && indices.front().dtype() == DType::boolean;
  if (is_one_mask && !accumulates && values.rank() <= x.rank() - indices.front().rank()) {
    return where(aligned_to(indices.front(), 0, x.rank()), values, x);
  }

  const Addressing at(x, indices);
  const Dims picked = spliced(at.merged().sizes(), at.first, 1, at.positions.sizes());
  while (values.rank() > picked.rank()) values = squeeze(values, 0);
  values = merge_axes(expand(values, picked), at.first, at.first + at.positions.rank());
  const Value written = scatter_slices(at.merged(), at.first, flatten(at.positions), values,
                                       accumulates ? ScatterReduce::sum : ScatterReduce::replace);
  std::vector<int> back(at.order.size());
  for (int axis = 0; axis < std::ssize(back); ++axis) back[at.order[axis]] = axis;
  return permute(reshape(written, at.arranged.sizes()), back);
}

/// `x` cut to the sizes of `like`, but along `spared_axis`: PyTorch lets indices be smaller than what they index.
inline Value cut_to(Value x, Value like, int spared_axis = -1) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto size_in_graph = [&](Value value) { return value.draft().graph().sizes_of(value.id)[axis]; };
    if (axis != spared_axis && !is_same_size(size_in_graph(x), size_in_graph(like))) {
      x = slice(x, axis, 0, like.size(axis));
    }
  }
  return x;
}

/// PyTorch's `scatter_reduce`, with `indices` and `values` that broadcast to `x` along its other axes.
inline Value scatter_and_reduce(Value x, int axis, Value indices, const Operand& values, const std::string& reduction,
                                bool includes_self) {
  using enum ScatterReduce;
  static const Dict<ScatterReduce> reductions{{"", replace},     {"sum", sum},          {"add", sum},  {"mean", sum},
                                              {"prod", product}, {"multiply", product}, {"amax", max}, {"amin", min}};
  const ScatterReduce how = reductions[reduction];
  Value start = x;
  if (!includes_self) {
    const Operand neutral = how == sum ? Operand(0) : how == product ? Operand(1) : values;
    start = scatter(x, axis, indices, neutral, replace);
  }
  const Value result = scatter(start, axis, indices, values, how);
  if (reduction != "mean") return result;
  const Value terms = maximum(scatter(full_like(widened(x), includes_self ? 1 : 0), axis, indices, 1, sum), 1);
  return is_floating(x.dtype()) ? result / terms : floor_divide(result, terms);
}

inline Results scatter_elements(Call& c) {
  const Value x = c.self();
  const int axis = x.axis(c.integer("dim"));
  const Value indices = c.tensor("index");
  const Operand values = c.has("src") ? cut_to(c.tensor("src"), indices) : c.operand("value");
  const std::string reduction = function_of(c) == "scatter_add" ? "sum" : c.string("reduce");
  const Value part = cut_to(x, indices, axis);
  const Value result = scatter_and_reduce(part, axis, indices, values, reduction, c.flag("include_self", true));
  return part.id == x.id ? result : put(x, cut_to(numbered(x), indices, axis), result);
}

inline Results scatter_rows(Call& c) {
  const Value x = c.self();
  const int axis = x.axis(c.integer("dim"));
  const Value rows = wrapped(flatten(c.tensor("index")), x.size(axis));
  const Value indices = expand(aligned_to(rows, axis, x.rank()), spliced(x.sizes(), axis, 1, Dims{rows.size(0)}));
  const Operand values = c.has("source") ? scaled(c.tensor("source"), c.operand("alpha", 1)) : c.operand("value");
  const std::string reduction = function_of(c) == "index_add" ? "sum" : c.string("reduce");
  return scatter_and_reduce(x, axis, indices, values, reduction, c.flag("include_self", true));
}

inline void add_indexing(Lowerings& table) {
  table.add("index _unsafe_index", [](Call& c) -> Results {
    const Addressing at(c.self(), c.tensors("indices"));
    return index_select(at.merged(), at.first, at.positions);
  });
  table.add("index_select",
            [](Call& c) -> Results { return index_select(c.self(), c.integer("dim"), flatten(c.tensor("index"))); });
  table.add("gather", [](Call& c) -> Results {
    c.ignore({"sparse_grad"});
    const int axis = c.self().axis(c.integer("dim"));
    return gather(cut_to(c.self(), c.tensor("index"), axis), axis, c.tensor("index"));
  });
  table.add("take", [](Call& c) -> Results {
    return index_select(flatten(c.self()), 0, wrapped(c.tensor("index"), c.self().sizes().numel()));
  });
  table.add("take_along_dim", [](Call& c) -> Results {
    const Value x = c.has("dim") ? c.self() : flatten(c.self());
    const Value indices = c.has("dim") ? c.tensor("indices") : flatten(c.tensor("indices"));
    const int axis = x.axis(c.integer("dim"));
    Dims sizes = indices.sizes();
    for (int other = 0; other < sizes.rank(); ++other) {
      if (other != axis && sizes[other].known() == 1) sizes[other] = x.size(other);
    }
    return gather(expand(x, spliced(sizes, axis, 1, Dims{x.size(axis)})), axis,
                  expand(wrapped(indices, x.size(axis)), sizes));
  });
  table.add("one_hot", [](Call& c) -> Results {
    const bool is_inferred = !c.has("num_classes") || c.size("num_classes").known() == -1;
    const Value classes =
        arange(c.draft(), is_inferred ? size_from(extreme(c.self(), true, {}) + 1) : c.size("num_classes"));
    return eq(unsqueeze(index_select(classes, 0, c.self()), -1), classes);  // The lookup refuses a class out of range.
  });
  table.add("nonzero argwhere", [](Call& c) -> Results { return stack(nonzero(c.self()), 1); });
  table.add("nonzero_numpy", [](Call& c) -> Results { return nonzero(c.self()); });
  table.add("masked_select", [](Call& c) -> Results {
    const Values both = broadcast({c.self(), c.tensor("mask")});
    return index_select(flatten(both[0]), 0, nonzero(flatten(both[1])).front());
  });

  table.add("index_put _unsafe_index_put _index_put_impl", index_put);
  table.add("scatter scatter_add scatter_reduce", scatter_elements);
  table.add("index_add index_copy index_fill index_reduce", scatter_rows);
  table.add("masked_scatter", [](Call& c) -> Results {
    const Value places = nonzero(flatten(expand(c.tensor("mask"), c.self().sizes()))).front();
    return put(c.self(), places, slice(flatten(c.tensor("source")), 0, 0, places.size(0)));
  });
  table.add("bincount", [](Call& c) -> Results {
    const Value bins = extreme(pad(widened(c.self()) + 1, 0, 1, 0, c.operand("minlength", 0)), true, {});
    const Value zeros = full(c.draft(), Dims{size_from(bins)}, 0, c.result_dtype());
    return scatter(zeros, 0, c.self(), c.operand("weights", 1), ScatterReduce::sum);
  });
}

}  // namespace jagrec::detail::pt2
