#pragma once

#include <fstream>
#include <stdexcept>
#include <string>

namespace benchmarks {

/// The most that this process has had resident.
inline double peak_megabytes() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("VmHWM:")) return std::stod(line.substr(line.find(':') + 1)) * 1024 / 1e6;
  }
  throw std::runtime_error("memory: expected VmHWM in /proc/self/status");
}

}  // namespace benchmarks
