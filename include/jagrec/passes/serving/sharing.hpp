#pragma once

#include <cstdint>

namespace jagrec::detail {

/// What a request's candidates share of a key or a tensor. A plan for one of these also serves those after it.
enum class Shared : std::uint8_t {
  none,
  by_user,
  one_id_by_user  ///< Each bag has one id too, so the key's values are a row for each sample.
};

}  // namespace jagrec::detail
