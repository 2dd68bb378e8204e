// Every libFuzzer target in one program, so that the library is compiled once. JAGREC_FUZZ names the one to run, whose
// seeds it writes to the folder `corpus`. tests/fuzz/run builds and starts it.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <new>

#include "tests/fuzz/criteo_target.hpp"
#include "tests/fuzz/jagged_target.hpp"
#include "tests/fuzz/model_target.hpp"
#include "tests/fuzz/movielens_target.hpp"
#include "tests/fuzz/parser_target.hpp"
#include "tests/fuzz/pt2_target.hpp"

namespace {

const fuzz::Target* chosen = nullptr;

}  // namespace

// Tensors and kernels' scratch are the aligned allocations. A valid graph may ask for any size of those when it runs,
// and ASan would abort where a real heap throws. All other allocations are held to libFuzzer's -malloc_limit_mb.
void* operator new(std::size_t size, std::align_val_t alignment) {
  constexpr std::size_t largest_tensor = std::size_t{1} << 18U;
  void* memory = nullptr;
  if (size > largest_tensor || ::posix_memalign(&memory, static_cast<std::size_t>(alignment), size) != 0) {
    throw std::bad_alloc();
  }
  return memory;
}
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size*/, std::align_val_t /*alignment*/) noexcept { std::free(memory); }

extern "C" {

std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t capacity);

int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* const name = std::getenv("JAGREC_FUZZ");
  for (const auto* target : {&fuzz::model::target, &fuzz::pt2::target, &fuzz::parsers::target, &fuzz::jagged::target,
                             &fuzz::criteo::target, &fuzz::movielens::target}) {
    if (name != nullptr && target->name == name) chosen = target;
  }
  fuzz::require(chosen != nullptr, "JAGREC_FUZZ is model, pt2, parsers, jagged, criteo or movielens");
  std::filesystem::create_directories("corpus");
  for (int number = 0; const std::string& seed : chosen->seeds()) {
    fuzz::must_succeed([&] { chosen->run(seed); });
    test::write_file(test::text("corpus/seed-", number++), seed);
  }
  return 0;
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  fuzz::attempt([&] { chosen->run({reinterpret_cast<const char*>(data), size}); });
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t capacity, unsigned seed) {
  fuzz::Random random(seed);
  if (chosen->mutate == nullptr || random() % 8 == 0) return LLVMFuzzerMutate(data, size, capacity);
  const std::string changed = chosen->mutate({reinterpret_cast<const char*>(data), size}, random);
  return changed.copy(reinterpret_cast<char*>(data), capacity);
}
}
