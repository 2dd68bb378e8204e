#pragma once

#include <functional>

namespace test {

/// How many times any thread calls malloc or its like, `new` included, while `action` runs.
long count_allocations(const std::function<void()>& action);

}  // namespace test
