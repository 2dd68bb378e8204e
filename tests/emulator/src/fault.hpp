#pragma once

namespace emulator::detail {

/// Prints one line that begins `emulator: `. Inside a kernel, the line also names the thread and the kernel's type.
[[gnu::format(printf, 1, 2)]] void report(const char* format, ...);

/// Reports, then aborts, so that doctest names the case and a debugger stops there.
[[noreturn, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);

/// The mangled type of the kernel that this host thread is running, or null.
extern constinit thread_local const char* running_kernel;

}  // namespace emulator::detail
