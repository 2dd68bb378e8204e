#pragma once

#include <initializer_list>
#include <locale>
#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace jagrec {

/// What jagrec throws for bad input. The message names the operation, what it expected and what came.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

/// Anything that can be streamed. Erasing its type lets every message share the code that builds it, which is seconds
/// of a user's build. Integers are copied, so that a check in a hot loop does not take its counter's address.
class Printable {
 public:
  Printable(const char* literal)
      : object_(literal),
        print_([](std::ostream& out, const Printable& self) { out << static_cast<const char*>(self.object_); }) {}

  template <class T>
  Printable(const T& value) : print_(&print<T>) {
    if constexpr (std::is_integral_v<T>) {
      integer_ = static_cast<long long>(+value);
    } else {
      object_ = static_cast<const void*>(&value);
    }
  }

  friend std::ostream& operator<<(std::ostream& out, const Printable& part) {
    part.print_(out, part);
    return out;
  }

 private:
  template <class T>
  static void print(std::ostream& out, const Printable& self) {
    if constexpr (std::is_integral_v<T>) {
      out << static_cast<T>(self.integer_);
    } else {
      out << *static_cast<const T*>(self.object_);
    }
  }

  union {
    const void* object_;
    long long integer_;
  };
  void (*print_)(std::ostream&, const Printable&);
};

[[gnu::noinline]] inline std::string join(std::initializer_list<Printable> parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  for (const Printable& part : parts) out << part;
  return out.str();
}

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_error(std::string_view operation,
                                                               std::initializer_list<Printable> parts) {
  throw Error(join({operation, ": ", join(parts)}));
}

/// The parts, streamed one after another.
template <class... Parts>
std::string text(const Parts&... parts) {
  return join({parts...});
}

/// Throws `operation: parts...`.
template <class... Parts>
[[noreturn, gnu::always_inline]] inline void fail(std::string_view operation, const Parts&... parts) {
  throw_error(operation, {parts...});
}

/// `action()`, with its errors in the name of `operation`: for a public function that is built on other operations.
template <class Action>
auto on_behalf_of(std::string_view operation, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    fail(operation, message.substr(message.find(": ") + 2));
  }
}

}  // namespace detail
}  // namespace jagrec
