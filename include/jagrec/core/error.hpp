#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <locale>
#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "jagrec/core/named_enum.hpp"

namespace jagrec {

/// What an Error is about, so that a server can choose its reply.
enum class ErrorKind : std::uint8_t {
  bad_request,   ///< The arguments of a call: a batch, a model or an option. The same call would fail again.
  bad_file,      ///< A file that cannot be read or written, or is damaged or too new.
  device,        ///< A GPU, or another rank of the job.
  out_of_memory  ///< No room for a tensor, on the host or a GPU.
};

/// The name of each ErrorKind, in order.
constexpr auto enum_names(ErrorKind /*tag*/) {
  return std::to_array<std::string_view>({"bad_request", "bad_file", "device", "out_of_memory"});
}

/// What jagrec throws. `what()` is `operation: reason`, and the reason says what was expected and what came.
class Error : public std::runtime_error {
 public:
  /// A bad request, with no operation.
  using std::runtime_error::runtime_error;

  Error(ErrorKind kind, std::string_view operation, std::string_view reason)
      : std::runtime_error(std::string(operation).append(operation.empty() ? "" : ": ").append(reason)),
        kind_(kind),
        operation_size_(operation.size()) {}

  ErrorKind kind() const { return kind_; }
  std::string_view operation() const { return std::string_view(what()).substr(0, operation_size_); }

  std::string_view reason() const {
    const std::string_view message = what();
    return operation_size_ > 0 ? message.substr(std::min(operation_size_ + 2, message.size())) : message;
  }

 private:
  ErrorKind kind_ = ErrorKind::bad_request;
  std::size_t operation_size_ = 0;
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

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_error(ErrorKind kind, std::string_view operation,
                                                               std::initializer_list<Printable> parts) {
  throw Error(kind, operation, join(parts));
}

/// The parts, streamed one after another.
template <class... Parts>
std::string text(const Parts&... parts) {
  return join({parts...});
}

/// Throws `operation: parts...`.
template <class... Parts>
[[noreturn, gnu::always_inline]] inline void fail(ErrorKind kind, std::string_view operation, const Parts&... parts) {
  throw_error(kind, operation, {parts...});
}

/// As above, for a bad request.
template <class... Parts>
[[noreturn, gnu::always_inline]] inline void fail(std::string_view operation, const Parts&... parts) {
  throw_error(ErrorKind::bad_request, operation, {parts...});
}

/// The kind of an error that came up while a file was read or written: what would be a bad request is the file's fault.
inline ErrorKind kind_in_file(const Error& error) {
  return error.kind() == ErrorKind::bad_request ? ErrorKind::bad_file : error.kind();
}

/// `action()`, with its errors in the name of `operation`: for a public function that is built on other operations.
template <class Action>
auto on_behalf_of(std::string_view operation, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail(error.kind(), operation, error.reason());
  }
}

}  // namespace detail
}  // namespace jagrec
