#pragma once

#include "jagrec/ops/elementwise_op.hpp"

namespace jagrec::detail {

/// Checks the operands of one function, and returns the type that it gives.
inline DType expect_elementwise(const ElementwiseRow& row, const Signature& types) {
  types.expect_operands(row.operand_count);
  const bool selects = row.types == ElementwiseTypes::selection;
  if (selects) types.expect(0, "a condition", DType::boolean);
  const TensorType& first = types[selects ? 1 : 0];
  const bool is_taken = (first.dtype == DType::float32 && takes_floats(row.types)) ||
                        (is_integer(first.dtype) && takes_integers(row.types)) ||
                        (first.dtype == DType::boolean && takes_bools(row.types));
  if (!is_taken && !takes_floats(row.types)) types.fail("expected operands of an integer type or bool, got ", first);
  if (!is_taken) {
    types.fail("expected operands of float32", takes_integers(row.types) ? " or an integer type" : "", ", got ", first);
  }
  for (Index i = selects ? 2 : 1; i < row.operand_count; ++i) types.expect(i, "operands", first.dtype);
  if (row.types == ElementwiseTypes::loss) types.expect(1, "targets", DType::float32, first.shape);
  return row.types == ElementwiseTypes::comparison ? DType::boolean : first.dtype;
}

JAGREC_INLINE void Elementwise::infer(const Signature& types) const {
  // The links of a longer chain were checked when they were nodes.
  DType dtype = last_row().types == ElementwiseTypes::comparison ? DType::boolean : DType::float32;
  if (link_count == 1) dtype = expect_elementwise(last_row(), types);
  Dims sizes = types.sizes(0);
  for (Index i = 1; i < types.operand_count(); ++i) {
    if (types[i].shape.rank() > 0) sizes = broadcast_sizes(types, sizes, types.sizes(i));
  }
  types.add_output(dtype, sizes);
}

JAGREC_INLINE void* create_elementwise(std::string_view name, const Attribute& attributes) {
  if (!attributes.is_null()) fail("Attribute", "expected null, got ", attributes);
  std::size_t row = 0;
  while (elementwise_rows[row].name != name) ++row;
  return new Elementwise(static_cast<ElementwiseFunction>(row));
}

}  // namespace jagrec::detail
