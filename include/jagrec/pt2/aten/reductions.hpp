#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/pt2/aten/numbers.hpp"
#include "jagrec/pt2/bags.hpp"

// Reductions, scans, sorts and searches.
namespace jagrec::detail::pt2 {

/// The arguments that most reductions have. No axes means all.
struct Reducing {
  explicit Reducing(Call& c) : x(c.self()), axes(c.integers("dim")), keepdim(c.flag("keepdim")) {
    if (x.rank() == 0) axes.clear();
    if (c.has("dtype")) x = cast(x, c.result_dtype());
    for (int& axis : axes) axis = x.axis(axis);
    if (axes.empty()) axes = axes_between(0, x.rank());
    std::ranges::sort(axes);
  }

  Value sum(Value terms) const { return pt2::sum(terms, axes, keepdim); }

  /// How many elements go into each result, as a scalar.
  Value terms() const {
    Dim count = 1;
    for (const int axis : axes) count = count * x.size(axis);
    return scalar_of(x.draft(), count);
  }

  /// `x` with the reduced axes as one, and last.
  Value lines() const {
    Value moved = x;
    for (int done = 0; const int axis : axes) moved = move_axis(moved, axis - done++, -1);
    return merge_axes(moved, x.rank() - static_cast<int>(axes.size()), x.rank());
  }

  /// From one element for each line.
  Value shaped(Value results) const {
    return reshape(results, ReduceAxes{axes, keepdim}.reduced("", x.sizes(), keepdim));
  }

  /// Each line's element at a position in it, and that position.
  Results picked(Value positions) const { return {shaped(gather(lines(), -1, positions)), shaped(positions)}; }

  Value x;
  std::vector<int> axes;
  bool keepdim;
};

inline Value product_of_lines(Value lines) {
  const Value ones =
      full(lines.draft(), spliced(lines.sizes(), lines.rank() - 1, 1, Dims{1}), 1, widened(lines).dtype());
  return scatter(ones, -1, full(lines.draft(), lines.sizes(), 0, DType::int64), lines, ScatterReduce::product);
}

/// Of the first such element in each line. NaN counts as the extreme either way.
inline Value position_of_extreme(Value lines, bool is_largest) {
  const bool negates = !is_largest && is_floating(lines.dtype());
  return top_positions(negates ? -lines : lines, 1, -1, is_largest || negates);
}

inline Value vector_norm(Value x, double order, const std::vector<int>& axes, bool keepdim) {
  x = floats(x);
  if (order == 0) return sum(ne(x, 0), axes, keepdim);
  if (order == 1) return sum(abs(x), axes, keepdim);
  if (order == 2) return sqrt(sum(square(x), axes, keepdim));
  if (std::isinf(order)) return extreme(abs(x), order > 0, axes, keepdim);
  return power(sum(power(abs(x), order), axes, keepdim), 1 / order);
}

inline Value logsumexp(Value x, const std::vector<int>& axes, bool keepdim) {
  const Value greatest = extreme(floats(x), true, axes, /*keepdim=*/true);
  const Value shift = where(abs(greatest) < infinity, greatest, 0);
  const Value shifted = log(sum(exp(x - shift), axes, keepdim));
  return shifted + reshape(shift, shifted.sizes());
}

inline Results variance(Call& c) {
  const Reducing r(c);
  const Value center = mean(r.x, r.axes, /*keepdim=*/true);
  const double correction = c.number("correction", c.flag("unbiased", true) ? 1 : 0);
  Value spread = r.sum(square(r.x - center)) / maximum(r.terms() - correction, 0);
  if (function_of(c).starts_with("std")) spread = sqrt(spread);
  return {spread, r.shaped(center)};
}

/// `max` and `min`: of two tensors, of all the elements of one, or along an axis with their positions.
inline Results max_or_min(Call& c) {
  const bool is_largest = function_of(c) == "max";
  if (c.has("other")) return elementwise(is_largest ? "maximum" : "minimum", {c.self(), c.tensor("other")});
  const Reducing r(c);
  return {extreme(r.x, is_largest, r.axes, r.keepdim), r.shaped(position_of_extreme(r.lines(), is_largest))};
}

/// A scan by doubling: at each step an element takes in the one that is `distance` before it. For an axis of free size
/// it takes as many steps as 2^24 elements need.
inline Value scan(Value x, int axis, const std::function<Value(Value earlier, Value later)>& combine) {
  constexpr Index longest_free_axis = Index{1} << 24;
  const Value positions = arange(x.draft(), x.size(axis));
  for (Index distance = 1; distance < x.size(axis).known().value_or(longest_free_axis); distance *= 2) {
    const Value earlier = index_select(x, axis, maximum(positions - distance, 0));
    x = where(aligned_to(positions >= distance, x.axis(axis), x.rank()), combine(earlier, x), x);
  }
  return x;
}

/// One result for each run of rows. An empty run gives `initial`, or else what its reduction starts from.
inline Results segment_reduce(Call& c) {
  using enum ScatterReduce;
  c.ignore({"unsafe"});
  const Value bounds = c.tensor(c.has("lengths") ? "lengths" : "offsets");
  if (bounds.rank() != 1 || c.integer("axis") != 0) fail("", "expected segments along the first axis");
  const Value offsets = c.has("lengths") ? offsets_of(bounds) : wide(bounds);
  const Value lengths = lengths_of(offsets);
  const Value rows = index_select(c.self(), 0, values_of_bags(offsets, arange(c.draft(), lengths.size(0))));

  static const Dict<std::pair<ScatterReduce, double>> reductions{{"sum", {sum, 0}},
                                                                 {"mean", {sum, 0}},
                                                                 {"prod", {product, 1}},
                                                                 {"max", {max, -infinity}},
                                                                 {"min", {min, infinity}}};
  const auto [how, neutral] = reductions[c.string("reduce")];
  const Value total = reduce_bags(rows, offsets - slice(offsets, 0, 0, 1), c.number("initial", neutral), how);
  if (c.string("reduce") != "mean") return total;
  return total / aligned_to(c.has("initial") ? maximum(lengths, 1) : lengths, 0, total.rank());
}

inline void add_reductions(Lowerings& table) {
  table.add("segment_reduce", segment_reduce);
  table.add("sum", [](Call& c) -> Results { return Reducing(c).sum(Reducing(c).x); });
  table.add("mean", [](Call& c) -> Results {
    const Reducing r(c);
    const Value average = mean(r.x, r.axes, r.keepdim);
    // jagrec's mean of nothing is 0, and PyTorch's NaN.
    const bool may_be_empty =
        std::ranges::any_of(r.axes, [&](int axis) { return r.x.size(axis).known().value_or(0) == 0; });
    return may_be_empty ? where(r.terms() > 0, average, std::numeric_limits<double>::quiet_NaN()) : average;
  });
  table.add("nansum nanmean", [](Call& c) -> Results {
    const Reducing r(c);
    const Value total = r.sum(where(is_nan(r.x), 0, r.x));
    return function_of(c) == "nansum" ? total : total / r.sum(eq(r.x, r.x));
  });
  table.add("prod", [](Call& c) -> Results { return Reducing(c).shaped(product_of_lines(Reducing(c).lines())); });
  table.add("amax amin", [](Call& c) -> Results {
    const Reducing r(c);
    return extreme(r.x, function_of(c) == "amax", r.axes, r.keepdim);
  });
  table.add("aminmax", [](Call& c) -> Results {
    const Reducing r(c);
    return {extreme(r.x, false, r.axes, r.keepdim), extreme(r.x, true, r.axes, r.keepdim)};
  });
  table.add("max min", max_or_min);
  table.add("argmax argmin", [](Call& c) -> Results {
    const Reducing r(c);
    return r.shaped(position_of_extreme(r.lines(), function_of(c) == "argmax"));
  });
  table.add("any count_nonzero", [](Call& c) -> Results {
    const Value count = Reducing(c).sum(truth(c.self()));
    return function_of(c) == "any" ? count > 0 : count;
  });
  table.add("all", [](Call& c) -> Results { return eq(Reducing(c).sum(logical_not(c.self())), 0); });
  table.add("var std var_mean std_mean", variance);
  table.add("norm linalg_vector_norm linalg_norm frobenius_norm", [](Call& c) -> Results {
    const Reducing r(c);
    if (function_of(c) == "linalg_norm" && c.has("ord") && r.axes.size() > 1) fail("", "expected the norm of vectors");
    return vector_norm(r.x, c.number("ord", c.number("p", 2)), r.axes, r.keepdim);
  });
  table.add("logsumexp", [](Call& c) -> Results {
    const Reducing r(c);
    return logsumexp(r.x, r.axes, r.keepdim);
  });

  table.add("cumsum", [](Call& c) -> Results {
    return c.self().rank() == 0 ? Reducing(c).x : cumsum(Reducing(c).x, c.integer("dim"));
  });
  table.add("cumprod", [](Call& c) -> Results {
    return scan(widened(Reducing(c).x), c.integer("dim"), [](Value a, Value b) { return a * b; });
  });
  table.add("logcumsumexp", [](Call& c) -> Results { return scan(floats(c.self()), c.integer("dim"), logaddexp); });
  table.add("cummax cummin", [](Call& c) -> Results {
    const int axis = c.integer("dim");
    const char* const function = function_of(c) == "cummax" ? "maximum" : "minimum";
    const Value best = scan(c.self(), axis, [&](Value a, Value b) { return elementwise(function, {a, b}); });
    const Value places = where(eq(best, c.self()) | is_nan(c.self()), positions_along(best, axis), 0);
    return {best, scan(places, axis, [](Value a, Value b) { return maximum(a, b); })};
  });
  table.add("diff", [](Call& c) -> Results {
    const int axis = c.integer("dim", -1);
    Values pieces{c.optional_tensor("prepend"), c.self(), c.optional_tensor("append")};
    std::erase_if(pieces, [](Value piece) { return !piece.present(); });
    Value x = concat(pieces, axis);
    for (int i = 0; i < c.integer("n", 1); ++i) {
      x = elementwise(x.dtype() == DType::boolean ? "ne" : "subtract", {slice(x, axis, 1), slice(x, axis, 0, -1)});
    }
    return x;
  });
}

/// The distinct elements in order, each element's place among them, and how often each occurs.
inline Results unique(Call& c) {
  c.ignore({"sorted", "return_inverse", "return_counts"});
  const Value x = flatten(c.self());
  const Value sorted = gather(x, 0, top_positions(x, x.size(0), 0, /*is_largest=*/false));
  const Value starts = nonzero(eq(searchsorted(sorted, sorted, false), arange(c.draft(), x.size(0)))).front();
  const Value distinct = index_select(sorted, 0, starts);
  return Values{distinct, searchsorted(distinct, c.self(), false), searchsorted(sorted, distinct, true) - starts};
}

/// As `unique`, for runs of equal elements.
inline Results unique_consecutive(Call& c) {
  c.ignore({"return_inverse", "return_counts"});
  const Value x = flatten(c.self());
  const Value places = arange(c.draft(), x.size(0));
  const Value is_first = eq(places, 0) | ne(x, index_select(x, 0, maximum(places - 1, 0)));
  const Value starts = nonzero(is_first).front();
  const Value runs = searchsorted(starts, places, /*right=*/true) - 1;
  const Value counts = searchsorted(runs, arange(c.draft(), starts.size(0)), /*right=*/true) - starts;
  return Values{index_select(x, 0, starts), reshape(runs, c.self().sizes()), counts};
}

inline void add_ordering(Lowerings& table) {
  table.add("sort argsort", [](Call& c) -> Results {
    c.ignore({"stable"});
    const int axis = c.integer("dim", -1);
    const Value order = top_positions(c.self(), c.self().size(axis), axis, c.flag("descending"));
    return function_of(c) == "argsort" ? Results(order) : Results(gather(c.self(), axis, order), order);
  });
  table.add("topk", [](Call& c) -> Results {
    c.ignore({"sorted"});
    const Value best = top_positions(c.self(), c.size("k"), c.integer("dim", -1), c.flag("largest", true));
    return {gather(c.self(), c.integer("dim", -1), best), best};
  });
  table.add("kthvalue median", [](Call& c) -> Results {
    Reducing r(c);
    if (function_of(c) == "kthvalue" && !c.has("dim")) r.axes = {r.x.axis(-1)};
    const Dim k = c.has("k") ? c.size("k") : (r.lines().size(-1) + 1) / 2;
    return r.picked(slice(top_positions(r.lines(), k, -1, /*is_largest=*/false), -1, -1));
  });
  table.add("searchsorted bucketize", [](Call& c) -> Results {
    c.ignore({"out_int32"});
    Value boundaries = c.tensor(c.has("boundaries") ? "boundaries" : "sorted_sequence");
    if (c.has("sorter")) boundaries = gather(boundaries, -1, c.tensor("sorter"));
    const bool is_right = c.string("side") == "right";
    return searchsorted(boundaries, c.operand("self"), c.flag("right") || is_right);
  });
  table.add("isin", [](Call& c) -> Results {
    c.ignore({"assume_unique"});
    const Value members = flatten(c.tensor(c.name_at(1)));
    const Value sorted = gather(members, 0, top_positions(members, members.size(0), 0, /*is_largest=*/false));
    const Value x = c.self();
    const Value is_member = (searchsorted(sorted, x, true) > searchsorted(sorted, x, false)) & eq(x, x);
    return c.flag("invert") ? logical_not(is_member) : is_member;
  });
  table.add("_unique _unique2", unique);
  table.add("unique_consecutive", unique_consecutive);
}

}  // namespace jagrec::detail::pt2
