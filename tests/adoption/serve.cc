// Loads what export.cc saves, and fails unless it scores as the model did.

#include <cstdint>
#include <iostream>
#include <jagrec/serve.hpp>
#include <string>

using Batch = jagrec::KeyedJaggedTensor<std::int64_t>;
using Scores = jagrec::KeyedTensor<float>;

Scores export_scorer(const std::string& path, const Batch& ids);

int main() {
  const auto ids = Batch::from_lengths({"user", "films"}, {7, 42, 3, 9}, {1, 1, 2, 0});
  const auto others = Batch::from_lengths({"user", "films"}, {8, 42, 3, 9}, {1, 1, 2, 0});
  const Scores expected = export_scorer("scorer.safetensors", ids);

  const auto program = jagrec::compile(jagrec::load("scorer.safetensors"));
  jagrec::Workspace<> workspace;
  const bool differs = program.run<Scores>(workspace, others) != expected;
  // A second run finds the result's keys in the workspace's cache, which must tell types apart without RTTI.
  const bool matches = program.run<Scores>(workspace, ids) == expected;
  if (differs && matches) return 0;
  std::cerr << "expected the model's scores for its ids, and other scores for other ids\n";
  return 1;
}
