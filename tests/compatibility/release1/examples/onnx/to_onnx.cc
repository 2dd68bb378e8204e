// Writes a saved jagrec model as an ONNX model. docs/onnx.md describes it.

#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>
#include <jagrec/io/model_file.hpp>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "examples/onnx/convert.hpp"
#include "examples/onnx/save.hpp"

namespace {

namespace fs = std::filesystem;

constexpr const char* usage = R"(usage: to_onnx [--external-data] MODEL OUT.onnx

Writes MODEL, a file from jagrec::save, as an ONNX model. The weights go to OUT.onnx.data if they
exceed 1 GiB, or with --external-data.
)";

void write_onnx(const fs::path& model_path, const fs::path& out, examples::WeightPlace place) {
  for (const fs::path& written : {out, examples::data_path(out)}) {
    if (std::error_code missing; fs::equivalent(model_path, written, missing)) {
      throw std::runtime_error(written.string() + ": the output would overwrite the model");
    }
  }
  const jagrec::Exported<> model = jagrec::load(model_path);
  examples::save(examples::convert(model.graph()), model.parameters(), out, place);
}

int run(std::vector<std::string> arguments) {
  if (std::erase(arguments, "--help") + std::erase(arguments, "-h") > 0) {
    std::cout << usage;
    return EXIT_SUCCESS;
  }
  const bool is_external = std::erase(arguments, "--external-data") > 0;
  if (arguments.size() != 2 || arguments[0].starts_with('-') || arguments[1].starts_with('-')) {
    std::cerr << usage;
    return EXIT_FAILURE;
  }
  // `bazel run` starts programs elsewhere, and says here where the user was.
  if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) fs::current_path(folder);
  using enum examples::WeightPlace;
  write_onnx(arguments[0], arguments[1], is_external ? beside : inside_if_small);
  return EXIT_SUCCESS;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "to_onnx: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
