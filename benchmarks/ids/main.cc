// usage: ids lookups|memory|deltas [DIVISOR]
// What raw ids and deltas cost. DIVISOR makes the tables smaller, for a trial. The files, of up to 4 GB, are written
// under TMPDIR. See docs/performance.md.

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "benchmarks/ids/deltas.hpp"
#include "benchmarks/ids/lookups.hpp"
#include "benchmarks/ids/memory.hpp"

namespace benchmarks {
namespace {

/// A new folder, which is removed with all that is in it.
class ScratchFolder {
 public:
  ScratchFolder() : path_((std::filesystem::temp_directory_path() / "jagrec-ids-XXXXXX").string()) {
    if (::mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make a folder at " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::filesystem::path path() const { return path_; }

 private:
  std::string path_;
};

Workload with_fewer_rows(const std::string& name, Index divisor) {
  Workload workload = workload_named(name);
  for (Feature& feature : workload.features) feature.rows = std::max<Index>(feature.rows / divisor, 1);
  return workload;
}

void measure_section(const std::vector<std::string>& words) {
  const std::string section = words.size() == 1 || words.size() == 2 ? words[0] : "";
  const Index divisor = words.size() == 2 ? std::strtol(words[1].c_str(), nullptr, 10) : 1;
  if (divisor < 1 || divisor > 10'000) throw std::runtime_error("expected a divisor of 1 to 10000, got " + words[1]);
  if (section == "lookups") {
    for (const char* name : {"mlperf", "serve32"}) measure_raw_lookups(with_fewer_rows(name, divisor));
  } else if (section == "memory") {
    measure_map_memory(50'000'000 / divisor, ScratchFolder().path());
  } else if (section == "deltas") {
    const Workload narrow{"narrow", std::vector(26, Feature{1'800'000 / divisor, 16, 1, 1}), 1};
    for (const Workload& workload : {with_fewer_rows("mlperf", divisor), narrow}) {
      for (const bool has_raw_ids : {false, true}) measure_deltas(workload, has_raw_ids, ScratchFolder().path());
    }
  } else {
    throw std::runtime_error("expected lookups, memory or deltas, and then a divisor or nothing");
  }
}

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) try {
  benchmarks::measure_section({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::cerr << "ids: " << error.what() << '\n';
  return EXIT_FAILURE;
}
