#pragma once

#include <jagrec/jagrec.hpp>
#include <memory>

namespace benchmarks {

/// A compiled model with its workspace, as one thread of a server has it.
template <class Result>
struct Served {
  jagrec::Program<> program;
  jagrec::Workspace<> workspace{};
  Result result{};

  void run(const auto&... arguments) { result = program.run<Result>(workspace, arguments...); }
};

template <class Result>
std::shared_ptr<Served<Result>> serve(const auto& model, const auto&... examples) {
  return std::make_shared<Served<Result>>(
      Served<Result>{jagrec::compile(jagrec::trace(model, examples...), {.for_serving = true})});
}

}  // namespace benchmarks
