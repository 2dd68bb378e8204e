// What pipelining hides, and what sharding holds and sends. See docs/performance.md.

#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>
#include <jagrec/dist/mpi.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "benchmarks/sharding/memory.hpp"
#include "benchmarks/sharding/overlap.hpp"
#include "benchmarks/sharding/traffic.hpp"

namespace benchmarks {
namespace {

void run(const std::vector<std::string>& words, const jagrec::Communicator& world) {
  const auto is = [&](const char* mode, std::size_t arguments) {
    return words.size() == arguments + 1 && words[0] == mode;
  };
  if (is("overlap", 0)) return measure_overlap(world);
  if (is("parsing", 1)) return measure_parsing(words[1]);
  if (is("traffic", 0)) return measure_traffic(world);
  if (is("predict", 0)) return predict_traffic();
  for (const auto type : every_sharding) {
    if (type && is("memory", 2) && words[1] == name_of(type)) return measure_memory(world, *type, words[2]);
  }
  throw std::runtime_error("expected overlap, parsing LOG, memory SHARDING_TYPE FOLDER, traffic or predict");
}

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) std::filesystem::current_path(folder);
  const jagrec::MpiSession mpi;
  try {
    benchmarks::run({argv + 1, argv + argc}, mpi.world());
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "sharding: " + std::string(error.what()) + '\n';
    mpi.world().abort(error.what());
    return EXIT_FAILURE;
  }
}
