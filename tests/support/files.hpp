#pragma once

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

namespace test {

/// An empty folder that Bazel removes after the test.
inline std::filesystem::path fresh_folder() {
  static int count = 0;
  const char* const root = std::getenv("TEST_TMPDIR");
  const auto folder =
      (root != nullptr ? root : std::filesystem::temp_directory_path()) / ("jagrec-" + std::to_string(count++));
  std::filesystem::remove_all(folder);
  std::filesystem::create_directories(folder);
  return folder;
}

inline std::string read_file(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

inline void write_file(const std::filesystem::path& path, const std::string& contents) {
  std::filesystem::remove(path);  // It may be mapped.
  std::ofstream(path, std::ios::binary) << contents;
}

inline auto count_files(const std::filesystem::path& folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

/// While it lives, a write that would take a file past `bytes` fails, as on a full disk.
class FullDisk {
 public:
  explicit FullDisk(rlim_t bytes) {
    getrlimit(RLIMIT_FSIZE, &original_);
    const rlimit lower{bytes, original_.rlim_max};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &lower);
  }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;
  ~FullDisk() { setrlimit(RLIMIT_FSIZE, &original_); }

 private:
  rlimit original_{};
};

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

/// Runs a shell command in another process.
inline Outcome run_command(const std::string& command) {
  const std::filesystem::path folder = fresh_folder();
  const int status =
      std::system(("(" + command + ") >" + (folder / "out").string() + " 2>" + (folder / "err").string()).c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder / "out"), read_file(folder / "err")};
}

/// Whether `body` returns true in a forked child, without a crash and within a minute.
template <class Body>
bool succeeds_in_child(const Body& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    try {
      std::_Exit(body() ? 0 : 1);
    } catch (...) {
      std::_Exit(2);
    }
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

/// The number after the last `name=` in a program's output.
inline double figure(const std::string& output, const std::string& name) {
  return std::stod(output.substr(output.rfind(name + '=') + name.size() + 1));
}

}  // namespace test
