#pragma once

#include <array>
#include <optional>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/graph/graph.hpp"
#include "jagrec/runtime/any_value.hpp"

namespace jagrec {

/// One input or output of a program.
struct Port {
  /// Its path among the model's arguments or in its result: `args.0`, `args.1.dense`, `result`, `result.click`.
  std::string name{};
  ValueKind kind = ValueKind::tensor;
  /// Of the tensor, or of the other kinds' values.
  DType dtype = DType::none;
  Dims sizes{};
  /// Whether the values of a jagged kind have weights.
  bool is_weighted = false;
  /// Of a keyed kind, as it was traced.
  Keys keys{};
  /// Of a KeyedTensor: each key's width, and the axis that the keys divide.
  std::vector<Index> widths{};
  int key_dim = 1;
  /// Those of an input's keys that a request must have.
  Keys required_keys{};
  /// Whether a request may leave this input out, as it may an entry of a Dict that nothing reads.
  bool is_optional = false;
};

/// Prints `args.1: KeyedJaggedTensor of int64[?] with keys [user, item]`.
JAGREC_INLINE std::ostream& operator<<(std::ostream& out, const Port& port);

namespace detail {

/// Which of a graph's inputs, or of its outputs, make up a port.
struct PortLeaves {
  static constexpr Index absent = -1;

  std::array<Index, JaggedSlot::count> of_slot{absent, absent, absent, absent, absent};
  std::optional<ColumnLayout> layout{};
  /// Whether the plan reads a keyed batch as it comes, fixed or variable. It then has leaves for every slot but
  /// weights.
  bool takes_any_form = false;
  /// Whether every step that reads the batch takes 32-bit offsets, so that they need not be widened.
  bool takes_narrow_offsets = false;
};

struct Ports {
  std::vector<Port> ports{};
  std::vector<PortLeaves> leaves{};  // For each port.
  Keys names{};
  std::vector<std::pair<Index, Index>> place_of_leaf{};  // Its port, and its slot there.
};

/// The kind of port that this part of a spec is. Nothing if it is a container of ports, or holds none.
JAGREC_INLINE std::optional<ValueKind> port_kind(const pytree::Spec& spec);

JAGREC_INLINE Index count_ports(const pytree::Spec& spec);

JAGREC_INLINE Ports input_ports(const Graph& graph);
JAGREC_INLINE Ports output_ports(const Graph& graph);

}  // namespace detail
}  // namespace jagrec

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/runtime/ports.ipp"
#endif
