#pragma once

#include <jagrec/graph/trace.hpp>
#include <jagrec/pytree/map.hpp>

namespace test {

/// A model that is `function(parameters, arguments...)`, where the parameters are any pytree.
template <class Parameters, class Function>
struct Probe {
  Parameters parameters;
  Function function;
  JAGREC_FIELDS(parameters, function)

  auto operator()(const auto&... arguments) const { return function(parameters, arguments...); }
};

template <class Parameters, class Function, class... Arguments>
auto trace_function(const Parameters& parameters, const Function& function, const Arguments&... arguments) {
  return jagrec::trace(Probe<Parameters, Function>{parameters, function}, arguments...);
}

/// Of a traced model or a program.
std::vector<std::string> ops_of(const auto& model) {
  std::vector<std::string> ops;
  for (const jagrec::Node& node : model.graph().nodes()) ops.push_back(node.op);
  return ops;
}

}  // namespace test
