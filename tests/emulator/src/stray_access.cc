#include "tests/emulator/src/stray_access.hpp"

#include <csignal>
#include <cstdlib>

#include "tests/emulator/src/address_sanitizer.hpp"
#include "tests/emulator/src/checker.hpp"
#include "tests/emulator/src/fault.hpp"
#include "tests/emulator/src/memory.hpp"

namespace emulator::detail {
namespace {

struct sigaction previous_action;

/// Reports an invalid access if it was to device memory, and says whether it was.
bool report_if_on_device(const void* address) {
  checker::watching = false;
  if (!is_device_address(address)) return false;
  if (running_kernel == nullptr) {
    report("host code touched device memory at %p", address);
  } else {
    report("an access at %p is out of bounds or freed", address);
  }
  return true;
}

void on_segmentation_fault(int /*signal*/, siginfo_t* details, void* /*context*/) {
  if (report_if_on_device(details->si_addr)) std::abort();
  // The access is tried again on return, and then goes to the earlier handler.
  sigaction(SIGSEGV, &previous_action, nullptr);
}

}  // namespace

void catch_stray_accesses() {
  struct sigaction action = {}, replaced = {};
  action.sa_sigaction = on_segmentation_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &replaced);
  if (replaced.sa_sigaction != on_segmentation_fault) previous_action = replaced;
}

}  // namespace emulator::detail

/// ASan calls this before it prints a report, in which device memory is only "poisoned".
extern "C" void __asan_on_error() {  // NOLINT(bugprone-reserved-identifier)
  emulator::detail::report_if_on_device(__asan_get_report_address());
}
