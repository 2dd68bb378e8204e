#pragma once

#include <optional>
#include <string>

#include "jagrec/pt2/aten/elementwise.hpp"

// Sizes as numbers, Python's arithmetic on them, and tensors that are made of them.
namespace jagrec::detail::pt2 {

/// False only if no values of its symbols, which are sizes, make it negative.
inline bool may_be_negative(const Dim& size) {
  if (size.known()) return *size.known() < 0;
  const DimExpression& expression = *size.expression();
  return expression.op != DimOperator::none && (may_be_negative(expression.left) || may_be_negative(expression.right));
}

/// An operator of Python's on two numbers. The result stays a size where a Dim can say the same, and so costs a run
/// nothing. A Dim's quotient rounds toward zero, and Python's down.
inline Results python_arithmetic(Call& c) {
  const std::string function = function_of(c);
  const std::optional<Dim> a = c.size_if_any(c.name_at(0));
  const std::optional<Dim> b = c.size_if_any(c.name_at(1));
  if (a && b) {
    const bool rounds_alike = !may_be_negative(*a) && !may_be_negative(*b);
    if (function == "add") return *a + *b;
    if (function == "sub") return *a - *b;
    if (function == "mul") return *a * *b;
    if (function == "floordiv" && rounds_alike) return *a / *b;
    if (function == "mod" && rounds_alike) return *a % *b;
  }
  static const Dict<const char*> rows{
      {"add", "add"},         {"sub", "subtract"},    {"mul", "multiply"},     {"floordiv", "floor_divide"},
      {"mod", "remainder"},   {"truediv", "divide"},  {"and_", "bitwise_and"}, {"or_", "bitwise_or"},
      {"xor", "bitwise_xor"}, {"sym_max", "maximum"}, {"sym_min", "minimum"}};
  return elementwise(rows.contains(function) ? rows[function] : function, {c.self(), c.operand(c.name_at(1))});
}

inline void add_numbers(Lowerings& table) {
  table.add("sym_size", [](Call& c) -> Results { return c.self().size(c.integer("dim")); });
  table.add("sym_numel", [](Call& c) -> Results { return c.self().sizes().numel(); });
  table.add("item _local_scalar_dense", [](Call& c) -> Results {
    const Value x = reshape(c.self(), {});
    return x.dtype() == DType::boolean ? x : widened(x);
  });
  table.add(
      "_operator.add _operator.sub _operator.mul _operator.floordiv _operator.mod _operator.truediv "
      "_operator.eq _operator.ne _operator.lt _operator.le _operator.gt _operator.ge _operator.and_ "
      "_operator.or_ _operator.xor torch.sym_max torch.sym_min",
      python_arithmetic);
  table.add("_operator.neg", [](Call& c) -> Results {
    const std::optional<Dim> size = c.size_if_any(c.name_at(0));
    return size ? Results(-*size) : Results(-c.self());
  });
  table.add("_operator.pow", [](Call& c) -> Results { return power(c.self(), c.operand(c.name_at(1))); });
  table.add("_operator.pos", [](Call& c) -> Results { return c.self(); });
  table.add("_operator.abs", [](Call& c) -> Results { return abs(c.self()); });
  table.add("torch.sym_float", [](Call& c) -> Results { return floats(c.self()); });
  table.add("torch.sym_int math.trunc", [](Call& c) -> Results { return cast(c.self(), DType::int64); });
  table.add("math.floor math.ceil",
            [](Call& c) -> Results { return cast(elementwise(function_of(c), {c.self()}), DType::int64); });
  table.add("torch._sym_sqrt torch.sym_sqrt", [](Call& c) -> Results { return sqrt(c.self()); });
  table.add("torch.sym_not", [](Call& c) -> Results { return logical_not(c.self()); });
  table.add("torch.sym_ite",
            [](Call& c) -> Results { return where(c.self(), c.operand(c.name_at(1)), c.operand(c.name_at(2))); });
}

/// A tensor of the `size` that it is given, or else of its first argument's.
inline Value filled(Call& c, const Operand& value) {
  c.ignore({"self"});
  return full(c.draft(), c.has("size") ? c.sizes("size") : c.self().sizes(), value, c.result_dtype());
}

inline Results count_from_start(Call& c) {
  Draft& draft = c.draft();
  const Operand start = c.operand("start", 0);
  const Operand step = c.operand("step", 1);
  const bool is_integral =
      !is_floating(c.operand("end").dtype) && !is_floating(start.dtype) && !is_floating(step.dtype);
  Dim count = c.result_type().shape[0];
  if (count.known() == dynamic && is_integral && start.is(0) && step.is(1)) {
    count = c.size("end");
  } else if (count.known() == dynamic) {
    count = size_from(maximum(-floor_divide(start - c.tensor("end"), step), 0));
  }
  const Value steps = scaled(arange(draft, count), step);
  return start.is(0) ? steps : steps + start;
}

/// True on and below the diagonal at `offset`, or on and above it.
inline Value triangle(Draft& draft, const Dim& rows, const Dim& columns, bool is_lower, const Operand& offset) {
  const Value distance = arange(draft, columns) - unsqueeze(arange(draft, rows), 1);
  return is_lower ? distance <= offset : distance >= offset;
}

inline void add_factories(Lowerings& table) {
  table.add("zeros zeros_like new_zeros zero empty empty_like new_empty",
            [](Call& c) -> Results { return filled(c, 0); });
  table.add("empty_strided new_empty_strided empty_permuted", [](Call& c) -> Results {
    c.ignore({"stride", "physical_layout"});
    return filled(c, 0);
  });
  table.add("ones ones_like new_ones", [](Call& c) -> Results { return filled(c, 1); });
  table.add("full full_like new_full", [](Call& c) -> Results { return filled(c, c.operand("fill_value")); });
  table.add("fill", [](Call& c) -> Results { return filled(c, c.operand("value")); });
  table.add("copy",
            [](Call& c) -> Results { return expand(convert(c.tensor("src"), c.result_dtype()), c.self().sizes()); });
  table.add("scalar_tensor", [](Call& c) -> Results { return c.operand("s").as(c.result_dtype(), c.draft()); });
  table.add("arange", count_from_start);
  table.add("linspace logspace", [](Call& c) -> Results {
    const Value steps = scalar_of(c.draft(), c.size("steps"));
    const Value start = floats(c.tensor("start"));
    const Value line =
        start + (c.operand("end") - start) * (arange(c.draft(), c.size("steps")) / maximum(steps - 1, 1));
    return function_of(c) == "linspace" ? line : elementwise("pow", {c.number("base", 10), line});
  });
  table.add("eye", [](Call& c) -> Results {
    return eq(unsqueeze(arange(c.draft(), c.size("n")), 1), arange(c.draft(), c.size(c.has("m") ? "m" : "n")));
  });
  table.add("tril triu", [](Call& c) -> Results {
    const Value x = c.self();
    const Value keeps = triangle(c.draft(), x.size(-2), x.size(-1), function_of(c) == "tril", c.operand("diagonal", 0));
    return where(keeps, x, false);
  });
  table.add("tril_indices triu_indices", [](Call& c) -> Results {
    const bool is_lower = function_of(c) == "tril_indices";
    const Value keeps = triangle(c.draft(), c.size("row"), c.size("col"), is_lower, c.operand("offset", 0));
    return stack(nonzero(keeps, Dim(c.result_type().shape[1])), 0);
  });
}

}  // namespace jagrec::detail::pt2
