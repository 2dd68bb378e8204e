#include "tests/emulator/src/fiber.hpp"

#include <sys/mman.h>

#include "tests/emulator/src/address_sanitizer.hpp"
#include "tests/emulator/src/fault.hpp"

/// Saves the registers that the x86-64 ABI preserves, and the stack pointer in `*save`, then resumes at `load`.
/// swapcontext would make a system call each time.
extern "C" void jagrec_switch_stack(void** save, void* load);

asm(R"(
  .pushsection .text
  .globl jagrec_switch_stack
  .hidden jagrec_switch_stack
  .type jagrec_switch_stack, @function
jagrec_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .size jagrec_switch_stack, . - jagrec_switch_stack
  .popsection
)");

namespace emulator::detail {
namespace {

constexpr int saved_registers = 6;
// Room for several copies of the largest parameters.
constexpr size_t usable_bytes = size_t{512} << 10;
constexpr size_t guard_bytes = size_t{64} << 10;

Fiber* departed = nullptr;
Fiber* arriving = nullptr;

}  // namespace

void Fiber::restart(void (*entry)()) {
  if (top_ == nullptr) {
    void* const mapping =
        mmap(nullptr, guard_bytes + usable_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) fault("cannot map a thread's stack");
    char* const bottom = static_cast<char*>(mapping) + guard_bytes;
    if (mprotect(bottom, usable_bytes, PROT_READ | PROT_WRITE) != 0) fault("cannot map a thread's stack");
    // Staggered, or the tops of all stacks would compete for the same cache sets.
    static size_t stacks = 0;
    stack_ = bottom;
    stack_bytes_ = usable_bytes;
    top_ = reinterpret_cast<void**>(bottom + usable_bytes - stacks++ % 64 * 320);
  }
  entry_ = entry;
  top_[-1] = nullptr;  // start's return address, which ends backtraces.
  top_[-2] = reinterpret_cast<void*>(&start);
  stack_pointer_ = static_cast<void*>(top_ - 2 - saved_registers);
}

void Fiber::switch_to(Fiber& next) {
  departed = this;
  arriving = &next;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_bytes_);
  }
  jagrec_switch_stack(&stack_pointer_, next.stack_pointer_);
  arrive();
}

void Fiber::start() {
  arriving->arrive();
  arriving->entry_();
}

void Fiber::arrive() {
  // This is also how the bounds of a host thread's stack are learnt.
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(fake_stack_, &departed->stack_, &departed->stack_bytes_);
  }
}

}  // namespace emulator::detail
