// A program of release 1 may have written for itself what the library has gained since.

#include <doctest/doctest.h>

#include <jagrec/jagrec.hpp>

namespace own_names {

auto leaky_relu(const auto& x) { return maximum(x, x * 0.5F); }
auto softmax(const auto& x, int /*axis*/) { return x; }
auto pow(const auto& x, const auto& /*exponent*/) { return x; }

struct Gate {
  static constexpr std::string_view name = "gate";
  static void infer(const jagrec::Signature& types) { types.add_output(types[0]); }
};

inline void kernel(const Gate& /*op*/, const jagrec::Cpu& /*cpu*/, const jagrec::KernelCall& /*call*/) {}

TEST_CASE("a program's own functions and ops keep their names") {
  const jagrec::Tensor<float> x{-2, 4};
  CHECK(leaky_relu(x) == jagrec::Tensor<float>{-1, 4});
  CHECK(softmax(x, 0) == x);
  CHECK(pow(x, 2) == x);
  CHECK(jagrec::pow(x, 2) == jagrec::Tensor<float>{4, 16});
  CHECK_NOTHROW(jagrec::builtin_ops().add<Gate>());
}

}  // namespace own_names
