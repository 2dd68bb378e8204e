#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/pt2/call.hpp"

// Views, and copies that rearrange.
namespace jagrec::detail::pt2 {

/// `sizes`, with those that PyTorch found to be fixed as numbers. A -1 among them then needs no inferring, which an
/// empty batch would not allow.
inline Dims settled(Call& c, Dims sizes) {
  const Shape found = c.result_type().shape;
  for (int axis = 0; axis < sizes.rank(); ++axis) {
    if (found[axis] != dynamic) sizes[axis] = found[axis];
  }
  return sizes;
}

/// Consecutive parts of these sizes.
inline Values split(Value x, int axis, const std::vector<Dim>& sizes) {
  Values parts;
  Dim start = 0;
  for (const Dim& size : sizes) {
    const Dim end = start + size;
    parts.push_back(slice(x, axis, start, end));
    // As a size of one term, since a long sum of symbols cannot be stored.
    start = end.known() ? end : size_from(scalar_of(x.draft(), end));
  }
  return parts;
}

/// As many parts of one size as the call has results. The last may be smaller.
inline Values split_evenly(Call& c, const Dim& size) {
  Values parts;
  for (Index i = 0; i < std::ssize(c.node().results); ++i) {
    parts.push_back(slice(c.self(), c.integer("dim"), size * i, size * (i + 1)));
  }
  return parts;
}

/// `counts` copies of `x` along each axis, aligned at the last.
inline Value tile(Value x, const Dims& counts) {
  while (x.rank() < counts.rank()) x = unsqueeze(x, 0);
  for (int axis = x.rank() - counts.rank(); const Dim& count : counts) {
    if (count.known() != 1) {
      x = merge_axes(expand(unsqueeze(x, axis), spliced(x.sizes(), axis, 0, Dims{count})), axis, axis + 2);
    }
    ++axis;
  }
  return x;
}

inline Results repeat_interleave(Call& c) {
  const std::optional<Dim> total = c.has("output_size") ? std::optional(c.size("output_size")) : std::nullopt;
  if (!c.has("self")) return repeat_positions(c.tensor("repeats"), total);
  const Value x = c.has("dim") ? c.self() : flatten(c.self());
  const int axis = x.axis(c.integer("dim"));
  if (c.node().overload == "self_Tensor") {
    return index_select(x, axis, repeat_positions(expand(c.tensor("repeats"), Dims{x.size(axis)}), total));
  }
  const Value copies = expand(unsqueeze(x, axis + 1), spliced(x.sizes(), axis + 1, 0, Dims{c.size("repeats")}));
  return merge_axes(copies, axis, axis + 2);
}

inline Results roll(Call& c) {
  const std::vector<Dim> shifts = c.size_list("shifts");
  std::vector<int> axes = c.integers("dims");
  Value x = axes.empty() ? flatten(c.self()) : c.self();
  axes.resize(shifts.size());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Value sources = arange(c.draft(), x.size(axes[i])) - scalar_of(c.draft(), shifts[i]);
    x = index_select(x, axes[i], remainder(sources, maximum(scalar_of(c.draft(), x.size(axes[i])), 1)));
  }
  return reshape(x, c.self().sizes());
}

/// `widths` has two counts for each axis, from the last backwards.
inline Value pad_axes(Value x, const std::vector<Dim>& widths, const std::string& mode, const Operand& value) {
  for (int i = 0; i + 1 < std::ssize(widths); i += 2) {
    const int axis = x.axis(-1 - i / 2);
    const Dim& before = widths[i];
    const Dim& after = widths[i + 1];
    if (mode == "constant") {
      x = pad(x, axis, before, after, value);
      continue;
    }
    const Value last = scalar_of(x.draft(), x.size(axis) - 1);
    const Value at = arange(x.draft(), x.size(axis) + before + after) - scalar_of(x.draft(), before);
    const Value sources = mode == "reflect"    ? last - abs(last - abs(at))
                          : mode == "circular" ? remainder(at, last + 1)
                                               : clamp(at, 0, last);
    x = index_select(x, axis, sources);
  }
  return x;
}

/// The positions in row-major order that `as_strided` reads. They are PyTorch's only if it too has `self` in that
/// order.
inline Value strided_positions(Call& c) {
  const Attribute meta = c.import().graph.tensor_meta(c.node().scope + name_in(c.argument("self")));
  const Attribute::List strides = meta["strides"].list();
  const Shape shape = type_of(meta).shape;
  bool is_in_order = fixed_size(meta["storage_offset"]) == 0;
  for (int axis = 0; axis < std::ssize(strides); ++axis) {
    is_in_order &= shape[axis] == 1 || fixed_size(strides[axis]).value_or(dynamic) == shape.numel(axis + 1);
  }
  if (!is_in_order) fail("", "expected a contiguous tensor that begins its storage");
  const Dims sizes = c.sizes("size");
  Value positions = c.operand("storage_offset", 0).as(DType::int64, c.draft());
  for (int axis = 0; const Dim& stride : c.sizes("stride")) {
    positions = unsqueeze(positions, axis) + arange(c.draft(), sizes[axis]) * scalar_of(c.draft(), stride);
    ++axis;
  }
  return positions;
}

inline Value slice_of(Call& c, Value x, int axis) {
  const std::optional<Dim> end = c.has("end") ? std::optional(c.position("end")) : std::nullopt;
  return slice(x, axis, c.has("start") ? c.position("start") : Dim(0), end, c.integer("step", 1));
}

inline Value diagonal_of(Call& c, Value x) {
  return diagonal(x, c.integer("offset"), c.integer("dim1", 0), c.integer("dim2", 1));
}

/// Each element's position in row-major order.
inline Value numbered(Value x) { return reshape(arange(x.draft(), x.sizes().numel()), x.sizes()); }

/// `x` with `values` at these positions in row-major order.
inline Value put(Value x, Value positions, Value values) {
  const Value flat = flatten(expand(values, positions.sizes()));
  return reshape(scatter(flatten(x), 0, flatten(positions), flat, ScatterReduce::replace), x.sizes());
}

inline void add_views(Lowerings& table) {
  table.add("alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg",
            [](Call& c) -> Results { return c.self(); });
  table.add("view _unsafe_view view_copy",
            [](Call& c) -> Results { return reshape(c.self(), settled(c, c.sizes("size"))); });
  table.add("reshape", [](Call& c) -> Results { return reshape(c.self(), settled(c, c.sizes("shape"))); });
  table.add("view_as reshape_as", [](Call& c) -> Results { return reshape(c.self(), c.tensor("other").sizes()); });
  table.add("flatten ravel", [](Call& c) -> Results {
    const Value x = c.self().rank() == 0 ? flatten(c.self()) : c.self();
    return merge_axes(x, x.axis(c.integer("start_dim")), x.axis(c.integer("end_dim", -1)) + 1);
  });
  table.add("unflatten", [](Call& c) -> Results {
    const int axis = c.self().axis(c.integer("dim"));
    return reshape(c.self(), settled(c, spliced(c.self().sizes(), axis, 1, c.sizes("sizes"))));
  });
  table.add("unsqueeze", [](Call& c) -> Results { return unsqueeze(c.self(), c.integer("dim")); });
  // A free axis stays, even in a run in which its size is 1.
  table.add("squeeze", [](Call& c) -> Results {
    Value x = c.self();
    std::vector<int> axes = c.has("dim") ? c.integers("dim") : axes_between(0, x.rank());
    if (x.rank() == 0) return x;
    for (int& axis : axes) axis = x.axis(axis);
    std::ranges::sort(axes, std::greater());
    for (const int axis : axes) {
      if (x.size(axis).known() == 1) x = squeeze(x, axis);
    }
    return x;
  });
  table.add("permute", [](Call& c) -> Results { return permute(c.self(), c.integers("dims")); });
  table.add("transpose swapaxes swapdims",
            [](Call& c) -> Results { return transpose(c.self(), c.integer(c.name_at(1)), c.integer(c.name_at(2))); });
  table.add("t numpy_T", [](Call& c) -> Results {
    std::vector<int> axes = axes_between(0, c.self().rank());
    std::ranges::reverse(axes);
    return permute(c.self(), axes);
  });
  table.add("mT mH matrix_H", [](Call& c) -> Results { return transpose(c.self(), -2, -1); });
  table.add("movedim moveaxis",
            [](Call& c) -> Results { return move_axis(c.self(), c.integer("source"), c.integer("destination")); });
  table.add("expand broadcast_to", [](Call& c) -> Results {
    c.ignore({"implicit"});
    return expand(c.self(), settled(c, c.sizes("size")));
  });
  table.add("expand_as", [](Call& c) -> Results { return expand(c.self(), c.tensor("other").sizes()); });
  table.add("broadcast_tensors", [](Call& c) -> Results { return broadcast(c.tensors("tensors")); });
  table.add("slice", [](Call& c) -> Results { return slice_of(c, c.self(), c.integer("dim")); });
  table.add("select", [](Call& c) -> Results { return select(c.self(), c.integer("dim"), c.position("index")); });
  table.add("narrow narrow_copy", [](Call& c) -> Results {
    const int axis = c.integer("dim");
    const Dim start = c.size("start").known().value_or(0) < 0 ? c.self().size(axis) + c.size("start") : c.size("start");
    return slice(c.self(), axis, start, start + c.size("length"));
  });
  table.add("split split_with_sizes split_with_sizes_copy unsafe_split", [](Call& c) -> Results {
    if (c.node().overload == "Tensor") return split_evenly(c, c.size("split_size"));
    return split(c.self(), c.integer("dim"), c.size_list(c.name_at(1)));
  });
  table.add("chunk unsafe_chunk", [](Call& c) -> Results {
    const Index chunks = c.integer("chunks");
    return split_evenly(c, (c.self().size(c.integer("dim")) + (chunks - 1)) / chunks);
  });
  table.add("unbind", [](Call& c) -> Results {
    Values parts;
    for (Index i = 0; i < std::ssize(c.node().results); ++i) parts.push_back(select(c.self(), c.integer("dim"), i));
    return parts;
  });
  table.add("diagonal", [](Call& c) -> Results { return diagonal_of(c, c.self()); });
  table.add("unfold", [](Call& c) -> Results {
    const int axis = c.self().axis(c.integer("dimension"));
    const int step = c.integer("step");
    const Dim count = (c.self().size(axis) - c.size("size")) / step + 1;
    return move_axis(windows(c.self(), axis, count, c.size("size"), step), axis + 1, -1);
  });
  table.add("as_strided", [](Call& c) -> Results { return index_select(flatten(c.self()), 0, strided_positions(c)); });
}

inline void add_copies(Lowerings& table) {
  table.add("cat concat concatenate", [](Call& c) -> Results {
    // A vector of no elements may be joined to a tensor of any rank.
    Values pieces = c.tensors("tensors");
    if (c.result_type().shape.rank() > 1) std::erase_if(pieces, [](Value piece) { return piece.rank() == 1; });
    return concat(pieces, c.integer("dim"));
  });
  table.add("stack", [](Call& c) -> Results { return stack(c.tensors("tensors"), c.integer("dim")); });
  table.add("hstack vstack column_stack", [](Call& c) -> Results {
    const bool is_vertical = function_of(c) == "vstack";
    const int rank = c.result_type().shape.rank();
    Values pieces = c.tensors("tensors");
    for (Value& piece : pieces) {
      while (piece.rank() < rank) piece = unsqueeze(piece, is_vertical ? 0 : -1);
    }
    return concat(pieces, is_vertical || rank == 1 ? 0 : 1);
  });
  table.add("repeat tile", [](Call& c) -> Results { return tile(c.self(), c.sizes(c.name_at(1))); });
  table.add("repeat_interleave", repeat_interleave);
  table.add("flip", [](Call& c) -> Results {
    Value x = c.self();
    for (const int axis : c.integers("dims")) {
      x = index_select(x, axis, scalar_of(c.draft(), x.size(axis) - 1) - arange(c.draft(), x.size(axis)));
    }
    return x;
  });
  table.add("roll", roll);
  table.add("pad constant_pad_nd", [](Call& c) -> Results {
    return pad_axes(c.self(), c.size_list("pad"), c.string("mode", "constant"), c.operand("value", 0));
  });
  table.add("reflection_pad1d reflection_pad2d",
            [](Call& c) -> Results { return pad_axes(c.self(), c.size_list("padding"), "reflect", 0); });
  table.add("replication_pad1d replication_pad2d",
            [](Call& c) -> Results { return pad_axes(c.self(), c.size_list("padding"), "replicate", 0); });

  // What an assignment to a view becomes in a functional graph.
  table.add("slice_scatter", [](Call& c) -> Results {
    const int axis = c.integer("dim");
    const Value places = slice_of(c, arange(c.draft(), c.self().size(axis)), 0);
    return scatter_slices(c.self(), axis, places, c.tensor("src"), ScatterReduce::replace);
  });
  table.add("select_scatter", [](Call& c) -> Results {
    const int axis = c.self().axis(c.integer("dim"));
    const Value place = select(arange(c.draft(), c.self().size(axis)), 0, c.position("index"));
    return scatter_slices(c.self(), axis, flatten(place), unsqueeze(c.tensor("src"), axis), ScatterReduce::replace);
  });
  table.add("diagonal_scatter",
            [](Call& c) -> Results { return put(c.self(), diagonal_of(c, numbered(c.self())), c.tensor("src")); });
  table.add("as_strided_scatter",
            [](Call& c) -> Results { return put(c.self(), strided_positions(c), c.tensor("src")); });
  table.add("fill_diagonal", [](Call& c) -> Results {
    if (c.flag("wrap") || c.self().rank() != 2) fail("", "expected a matrix, and no wrap");
    return put(c.self(), diagonal(numbered(c.self()), 0, 0, 1), c.tensor("fill_value"));
  });
}

}  // namespace jagrec::detail::pt2
