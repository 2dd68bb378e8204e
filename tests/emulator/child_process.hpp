#pragma once

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>

namespace fixtures {

struct Outcome {
  bool passed = false;
  std::string errors;
};

/// Runs `program` in a forked child. It passes if it returns true; otherwise `errors` says what happened.
inline Outcome run_in_child(const std::function<bool()>& program) {
  int pipe_ends[2];
  if (pipe(pipe_ends) != 0) throw std::runtime_error("cannot make a pipe");
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child < 0) throw std::runtime_error("cannot fork");
  if (child == 0) {
    dup2(pipe_ends[1], STDERR_FILENO);
    // An abort is expected here: it needs neither doctest's report nor a core file.
    std::signal(SIGABRT, SIG_DFL);
    const rlimit no_core{0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    try {
      if (program()) _exit(0);
      std::fputs("wrong result\n", stderr);
    } catch (const std::exception& error) {
      std::fputs(error.what(), stderr);
    }
    _exit(1);
  }

  close(pipe_ends[1]);
  Outcome outcome;
  char buffer[4096];
  for (ssize_t count = 0; (count = read(pipe_ends[0], buffer, sizeof buffer)) > 0;)
    outcome.errors.append(buffer, count);
  close(pipe_ends[0]);
  int status = 0;
  outcome.passed = waitpid(child, &status, 0) == child && status == 0;
  return outcome;
}

}  // namespace fixtures
