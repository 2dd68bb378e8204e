#pragma once

#include <functional>

namespace test {

/// How many times any thread calls malloc or its like, `new` included, while `action` runs.
long count_allocations(const std::function<void()>& action);

/// Runs `action` while the heap refuses aligned memory, which is what tensors are in. Under a sanitizer, whose heap
/// cannot be made to, it does nothing.
void without_tensor_memory(const std::function<void()>& action);

}  // namespace test
