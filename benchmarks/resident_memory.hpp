#pragma once

#include <malloc.h>

#include <fstream>
#include <stdexcept>
#include <string>

namespace benchmarks {

inline double status_megabytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field + ':')) return std::stod(line.substr(field.size() + 1)) * 1024 / 1e6;
  }
  throw std::runtime_error("memory: expected " + field + " in /proc/self/status");
}

/// The most that this process has had resident.
inline double peak_megabytes() { return status_megabytes("VmHWM"); }

/// What is resident now, once the heap has given back what is free.
inline double held_megabytes() {
  ::malloc_trim(0);
  return status_megabytes("VmRSS");
}

/// Lowers the peak to what is resident now.
inline void reset_peak() {
  if (!(std::ofstream("/proc/self/clear_refs") << '5' << std::flush)) {
    throw std::runtime_error("memory: cannot write /proc/self/clear_refs");
  }
}

}  // namespace benchmarks
