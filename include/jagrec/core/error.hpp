#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace jagrec {

/// What jagrec throws for bad input. The message names the operation, what it expected and what came.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

/// The parts, streamed one after another.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

/// Throws `operation: parts...`. The parts are taken by value so that all string literals share an instantiation.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view operation,
                                                 Parts... parts) {  // NOLINT(performance-unnecessary-value-param)
  throw Error(text(operation, ": ", parts...));
}

}  // namespace detail
}  // namespace jagrec
