#pragma once

#include <cstdlib>
#include <iostream>
#include <jagrec/core/error.hpp>
#include <jagrec/core/function_ref.hpp>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace fuzz {

using Random = std::minstd_rand;

struct Target {
  std::string_view name;
  std::vector<std::string> (*seeds)();
  /// May throw jagrec::Error, to refuse its input. Any other exception is a finding.
  void (*run)(std::string_view input);
  /// A change that keeps most of the input's structure. Null if changing bytes will do.
  std::string (*mutate)(std::string input, Random& random) = nullptr;
};

/// Ends the run with a finding unless `law` holds.
inline void require(bool holds, std::string_view law) {
  if (holds) return;
  std::cerr << "expected that " << law << '\n';
  std::abort();
}

/// False if the library refused.
inline bool attempt(jagrec::detail::FunctionRef<void()> action) {
  try {
    action();
    return true;
  } catch (const jagrec::Error&) {
    return false;
  }
}

/// For what the library has no cause to refuse, but the size of a result.
inline void must_succeed(jagrec::detail::FunctionRef<void()> action) {
  try {
    action();
  } catch (const jagrec::Error& error) {
    const std::string message = error.what();
    const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
    require(says("cannot allocate") || says("at most 2^56 elements"), "it would not throw: " + message);
  }
}

}  // namespace fuzz
