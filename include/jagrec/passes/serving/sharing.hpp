#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "jagrec/ops/jagged.hpp"

namespace jagrec::detail {

/// What a request's candidates share of a key or a tensor. A plan for one of these also serves those after it.
enum class Shared : std::uint8_t {
  none,
  by_user,
  one_id_by_user  ///< Each bag has one id too, so the key's values are a row for each sample.
};

/// An input of which a request's candidates share all or some.
struct SharedInput {
  /// Its leaf among the graph's inputs for each slot, or -1.
  std::array<Index, JaggedSlot::count> leaves{};
  /// For each key of a batch. It is empty for a tensor.
  std::vector<Shared> keys{};
};

}  // namespace jagrec::detail
