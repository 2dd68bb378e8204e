#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "jagrec/ops/broadcast.hpp"
#include "jagrec/ops/integer.hpp"

// The one op type behind every row of elementwise_table.inc.
namespace jagrec::detail {

enum class ElementwiseFunction : std::uint8_t {
#define JAGREC_ROW(function, ...) function,
#include "jagrec/ops/elementwise_table.inc"
};

/// The element types that a function takes and gives. Its operands have one type, but for a selection's first.
enum class ElementwiseTypes : std::uint8_t {
  floats,      ///< float32.
  numbers,     ///< float32 or integers.
  integers,    ///< Integers or bool.
  comparison,  ///< Any of those, and it gives bool.
  selection,   ///< A bool, and then two of any of those.
  loss         ///< float32, without broadcasting: [B, 1] against [B] would silently compare every pair of samples.
};

constexpr bool takes_floats(ElementwiseTypes types) { return types != ElementwiseTypes::integers; }

constexpr bool takes_integers(ElementwiseTypes types) {
  return types != ElementwiseTypes::floats && types != ElementwiseTypes::loss;
}

constexpr bool takes_bools(ElementwiseTypes types) {
  return takes_integers(types) && types != ElementwiseTypes::numbers;
}

struct ElementwiseRow {
  std::string_view name;
  int operand_count;
  ElementwiseTypes types;
  std::string_view formula;
};

inline constexpr ElementwiseRow elementwise_rows[] = {
#define JAGREC_ROW(function, name, operands, types, formula, ...) {name, operands, ElementwiseTypes::types, #formula},
#include "jagrec/ops/elementwise_table.inc"
};

constexpr const ElementwiseRow& row_of(ElementwiseFunction function) {
  return elementwise_rows[static_cast<std::size_t>(function)];
}

/// A chain of functions, which a kernel applies to a few elements at a time, so that only the last one's result goes to
/// memory. A graph's node has one link. A plan joins those on floats into longer chains, in which a bool is 0 or 1.
struct Elementwise {
  static constexpr int most_operands = 8;
  static constexpr int most_links = 16;
  /// The operands have the first registers, and then each link has one for its result.
  static constexpr int register_count = most_operands + most_links;

  struct Link {
    ElementwiseFunction function;
    std::uint8_t registers[3];  // A function of fewer operands repeats one.
  };

  Link links[most_links]{};
  int link_count = 1;

  explicit constexpr Elementwise(ElementwiseFunction function) {
    links[0].function = function;
    for (int i = 0; i < row_of(function).operand_count; ++i) links[0].registers[i] = static_cast<std::uint8_t>(i);
  }

  const ElementwiseRow& last_row() const { return row_of(links[link_count - 1].function); }

  /// Whether a call computes in floats, and not in Integers.
  bool is_on_floats(const KernelCall& call) const {
    return link_count > 1 || call.operands.back().dtype == DType::float32;
  }

  JAGREC_INLINE void infer(const Signature& types) const;
};

JAGREC_INLINE void kernel(const Elementwise& op, const Cpu& cpu, const KernelCall& call);

/// The `create` of every elementwise op's definition.
JAGREC_INLINE void* create_elementwise(std::string_view name, const Attribute& attributes);

/// The definition of each row's op.
template <Eager B>
inline constexpr auto elementwise_definitions = [] {
  std::array<OpDefinition, std::size(elementwise_rows)> definitions{};
  for (std::size_t i = 0; i < definitions.size(); ++i) {
    const ElementwiseRow& row = elementwise_rows[i];
    OpDefinition& definition = definitions[i];
    definition.name = row.name;
    definition.summary = row.formula;
    definition.traits.is_pure = true;
    definition.has_gradient = takes_floats(row.types) && row.types != ElementwiseTypes::comparison;
    definition.infer = &call_infer<Elementwise>;
    definition.kernel = &call_kernel<Elementwise, B>;
    definition.create = &create_elementwise;
    definition.destroy = &destroy_op<Elementwise>;
  }
  return definitions;
}();

/// Null unless it is one of these ops.
inline const Elementwise* as_elementwise(const AnyOp& op) {
  return op.definition->create == &create_elementwise ? static_cast<const Elementwise*>(op.op.get()) : nullptr;
}

/// Runs or records a function. Its operands must have the types that it takes.
template <Backend B>
[[gnu::noinline]] AnyTensor<B> call_elementwise(ElementwiseFunction function, const OperandList<B>& operands) {
  const Elementwise op(function);
  const OpDefinition& definition =
      elementwise_definitions<typename B::EagerBackend>[static_cast<std::size_t>(function)];
  const B& backend = first_backend(definition.name, operands);
  if constexpr (Eager<B>) {
    return call_eagerly(definition, &op, backend, operands).front();
  } else {
    return record_call(definition, &op, {}, backend, operands).front();
  }
}

}  // namespace jagrec::detail

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/ops/elementwise_op.ipp"
#endif
