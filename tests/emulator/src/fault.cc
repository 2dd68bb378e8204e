#include "tests/emulator/src/fault.hpp"

#include <cxxabi.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "tests/emulator/include/device_functions.h"
#include "tests/emulator/src/checker.hpp"

namespace emulator::detail {
namespace {

void print_line(const char* format, va_list arguments) {
  checker::watching = false;
  char message[512];
  std::vsnprintf(message, sizeof message, format, arguments);
  if (running_kernel == nullptr) {
    std::fprintf(stderr, "emulator: %s\n", message);
    return;
  }
  char* const type = abi::__cxa_demangle(running_kernel, nullptr, nullptr, nullptr);
  std::fprintf(stderr, "emulator: %s; in thread (%u, %u, %u) of block (%u, %u, %u) of %s\n", message, threadIdx.x,
               threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z, type != nullptr ? type : running_kernel);
  std::free(type);
}

}  // namespace

constinit thread_local const char* running_kernel = nullptr;

void report(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  print_line(format, arguments);
  va_end(arguments);
}

void fault(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  print_line(format, arguments);
  va_end(arguments);
  std::abort();
}

void fault_misaligned(const void* address, size_t alignment) {
  fault("an access at %p is misaligned: it needs a multiple of %zu", address, alignment);
}

}  // namespace emulator::detail
