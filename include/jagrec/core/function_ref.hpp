#pragma once

#include <concepts>

namespace jagrec::detail {

template <class Signature>
class FunctionRef;

/// C++26's std::function_ref: calls a function object that it does not own. Code that takes one is compiled once for
/// all its callers, and allocates nothing.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Function>
    requires(!std::same_as<Function, FunctionRef>)
  FunctionRef(const Function& function)
      : function_(&function), invoke_([](const void* erased, Arguments... arguments) -> Result {
          return (*static_cast<const Function*>(erased))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return invoke_(function_, arguments...); }

 private:
  const void* function_;
  Result (*invoke_)(const void*, Arguments...);
};

}  // namespace jagrec::detail
