#include "tests/emulator/src/segments.hpp"

#include <link.h>

#include <span>

namespace emulator::detail::checker {
namespace {

/// The main program, as the calling thread sees it.
const dl_phdr_info& program() {
  thread_local const dl_phdr_info description = [] {
    dl_phdr_info first = {};
    const auto keep_and_stop = [](dl_phdr_info* object, size_t /*size*/, void* result) {
      *static_cast<dl_phdr_info*>(result) = *object;
      return 1;
    };
    dl_iterate_phdr(keep_and_stop, &first);
    return first;
  }();
  return description;
}

std::span<const Elf64_Phdr> segments() { return {program().dlpi_phdr, program().dlpi_phnum}; }

}  // namespace

Range shared_memory() {
  for (const Elf64_Phdr& segment : segments()) {
    if (segment.p_type == PT_TLS) return {program().dlpi_tls_data, segment.p_memsz};
  }
  return {};
}

bool is_read_only(const void* address) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - program().dlpi_addr;
  for (const Elf64_Phdr& segment : segments()) {
    const bool constant =
        segment.p_type == PT_GNU_RELRO || (segment.p_type == PT_LOAD && (segment.p_flags & PF_W) == 0);
    if (constant && offset - segment.p_vaddr < segment.p_memsz) return true;
  }
  return false;
}

}  // namespace emulator::detail::checker
