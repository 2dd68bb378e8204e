#pragma once

#include <doctest/doctest.h>

#include <filesystem>
#include <string>

#include "examples/dlrm_cli/synthetic_log.hpp"
#include "tests/support/files.hpp"

namespace test {

/// A folder with two small logs, in which commands run as they do under `bazel run`.
struct Sandbox {
  Sandbox() {
    dlrm::write_synthetic_log(folder / "train.tsv", 3000, 1);
    dlrm::write_synthetic_log(folder / "test.tsv", 500, 2);
  }

  Outcome run(const std::string& command, const std::string& input = "/dev/null") const {
    return run_command("cat " + (folder / input).string() + " | BUILD_WORKING_DIRECTORY=" + folder.string() + ' ' +
                       command);
  }

  Outcome dlrm(const std::string& arguments, const std::string& input = "/dev/null") const {
    return run("examples/dlrm " + arguments, input);
  }

  Outcome train(const std::string& arguments, const std::string& input = "/dev/null") const {
    return dlrm("train --rows 1009 " + arguments, input);
  }

  std::filesystem::path folder = fresh_folder();
};

inline void check_refused(const Outcome& outcome, const std::string& words) {
  CHECK(outcome.status > 0);
  CHECK(outcome.out.empty());
  CHECK_MESSAGE(outcome.err.find(words) != std::string::npos, outcome.err);
}

}  // namespace test
