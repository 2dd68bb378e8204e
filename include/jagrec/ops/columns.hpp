#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/formats/convert.hpp"
#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"

namespace jagrec {
namespace detail {

/// A run of columns that goes from one matrix to another.
struct ColumnBlock {
  Index input = 0;
  Index input_column = 0;
  Index output = 0;
  Index output_column = 0;
  Index width = 0;
  JAGREC_FIELDS(input, input_column, output, output_column, width)
};

/// Makes matrices out of the columns of others. Concatenating, slicing and regrouping are all this.
struct ColumnPlan {
  std::vector<Index> input_widths{};
  std::vector<Index> output_widths{};
  std::vector<ColumnBlock> blocks{};
  int axis = 1;  // With 0, read rows for columns throughout.
  JAGREC_FIELDS(input_widths, output_widths, blocks, axis)

  void start_output() { output_widths.push_back(0); }

  /// Extends the last output. Neighbours in the input become one block.
  void append(Index input, Index column, Index width) {
    const Index output = std::ssize(output_widths) - 1;
    ColumnBlock* last = blocks.empty() ? nullptr : &blocks.back();
    if (last != nullptr && last->output == output && last->input == input &&
        last->input_column + last->width == column) {
      last->width += width;
    } else {
      blocks.push_back({input, column, output, output_widths.back(), width});
    }
    output_widths.back() = checked_add(output_widths.back(), width);
  }
};

/// Checks that the operands, but for absent ones, are matrices with these widths along `axis`, and one dtype and
/// height. Adds outputs like them, with other widths, and of `output_dtype` if there is one.
inline void infer_columns(const Signature& types, int axis, std::span<const Index> widths,
                          std::span<const Index> output_widths, std::optional<DType> output_dtype = {}) {
  types.expect_operands(std::ssize(widths));
  if (axis != 0 && axis != 1) types.fail("expected an axis of 0 or 1, got ", axis);
  DType dtype = DType::none;
  Index rows = dynamic;
  const auto shape_of = [&](Index width) { return axis == 1 ? Shape{rows, width} : Shape{width, rows}; };
  for (Index i = 0; i < types.operand_count(); ++i) {
    if (!types[i].present()) continue;
    if (dtype == DType::none) dtype = types[i].dtype;
    const Index own = types.expect(i, "an operand", dtype, shape_of(widths[i]))[1 - axis];
    if (own != dynamic) rows = own;
  }
  if (dtype == DType::none) types.fail("expected at least one tensor, got none");
  if (!is_convertible(dtype, output_dtype.value_or(dtype))) {
    types.fail("expected to convert between floating types or from int32 to int64, got ", dtype, " to ", *output_dtype);
  }
  Index first = 0;
  while (!types[first].present()) ++first;
  const Dim height = types.size(first, 1 - axis);
  for (const Index width : output_widths) {
    types.add_output({output_dtype.value_or(dtype), shape_of(width)});
    types.set_size(1 - axis, height);
  }
}

/// Runs a plan backwards: sums the gradients of repeated columns, and gives zeros to those that were left out.
struct ScatterColumns {
  static constexpr std::string_view name = "scatter_columns";
  ColumnPlan plan{};
  JAGREC_FIELDS(plan)

  void infer(const Signature& types) const { infer_columns(types, plan.axis, plan.output_widths, plan.input_widths); }
};

/// The shape rule, gradient rule and kernel of every op that is a ColumnPlan.
class GatherColumns {
 public:
  const ColumnPlan& plan() const { return plan_; }

  /// If it converts its outputs, which only a regroup does, a name for each.
  const Keys& group_names() const { return group_names_; }

  void infer(const Signature& types) const {
    for (Index i = 0; i < types.operand_count(); ++i) {
      if (!types[i].present()) types.fail("expected a matrix as operand ", i, ", got none");
    }
    infer_columns(types, plan_.axis, plan_.input_widths, plan_.output_widths, output_dtype_);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    const auto gradients = call(ScatterColumns{plan_}, step.output_gradients());
    for (Index i = 0; i < std::ssize(gradients); ++i) step.add(i, gradients[i]);
  }

 protected:
  ColumnPlan plan_;
  std::optional<DType> output_dtype_;
  Keys group_names_;
};

/// Any ColumnPlan as an op, for passes.
struct JoinColumns : GatherColumns {
  static constexpr std::string_view name = "jagrec.join_columns";
  static constexpr OpTraits traits{.is_pure = true};
  using Attributes = ColumnPlan;

  explicit JoinColumns(ColumnPlan plan) { plan_ = std::move(plan); }
  const ColumnPlan& attributes() const { return plan_; }
};

class Concat : public GatherColumns {
 public:
  static constexpr std::string_view name = "concat";
  static constexpr std::string_view summary = "Matrices of these `widths` along `axis`, side by side.";
  static constexpr OpTraits traits{.is_pure = true};

  struct Attributes {
    std::vector<Index> widths{};
    int axis = 1;
    JAGREC_FIELDS(widths, axis)
  };

  explicit Concat(Attributes attributes) {
    plan_.input_widths = std::move(attributes.widths);
    plan_.axis = attributes.axis;
    plan_.start_output();
    for (Index i = 0; i < std::ssize(plan_.input_widths); ++i) {
      if (plan_.input_widths[i] < 0) fail(name, "expected operands of known width, got ", plan_.input_widths[i]);
      plan_.append(i, 0, plan_.input_widths[i]);
    }
  }

  Attributes attributes() const { return {plan_.input_widths, plan_.axis}; }
};

class SliceColumns : public GatherColumns {
 public:
  static constexpr std::string_view name = "columns";
  static constexpr std::string_view summary = "`count` columns of a matrix, from `first` on. It has `of` columns.";
  static constexpr OpTraits traits{.is_pure = true};

  struct Attributes {
    Index first = 0;
    Index count = 0;
    Index of = 0;
    JAGREC_FIELDS(first, count, of)
  };

  explicit SliceColumns(const Attributes& attributes) {
    const auto [first, count, of] = attributes;
    if (first < 0 || count < 0 || of < first || count > of - first) {
      fail(name, "cannot take ", count, " from position ", first, " of ", of, " columns");
    }
    plan_.input_widths = {of};
    plan_.start_output();
    plan_.append(0, first, count);
  }

  Attributes attributes() const { return {plan_.blocks[0].input_column, plan_.blocks[0].width, plan_.input_widths[0]}; }
};

/// What Tensor::columns does under a trace.
template <Eager B>
AnyTensor<Traced<B>> record_columns(RecordedView /*tag*/, const AnyTensor<Traced<B>>& x, Index first, Index count) {
  return call(SliceColumns({first, count, x.type().shape[1]}), x).front();
}

template <Element T, Backend B>
Concat::Attributes concat_attributes(const std::vector<Tensor<T, B>>& matrices, int axis) {
  Concat::Attributes attributes{.axis = axis};
  for (const Tensor<T, B>& matrix : matrices) {
    if (matrix.rank() != 2) fail(Concat::name, "expected matrices, got ", matrix.type());
    attributes.widths.push_back(matrix.type().shape[axis]);
  }
  return attributes;
}

JAGREC_INLINE void kernel(const GatherColumns& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const ScatterColumns& op, const Cpu& cpu, const KernelCall& call);

}  // namespace detail

/// Matrices of one height, side by side.
template <Element T, Backend B>
Tensor<T, B> concat(const std::vector<Tensor<T, B>>& matrices) {
  return Tensor<T, B>(call(detail::Concat(detail::concat_attributes(matrices, 1)), matrices).front());
}

template <Element T, Backend B>
Tensor<T, B> concat(std::initializer_list<Tensor<T, B>> matrices) {
  return concat(std::vector(matrices));
}

}  // namespace jagrec
