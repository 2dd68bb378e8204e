// Runs a model file whose source it has never seen, and prints the result.

#include <cstdint>
#include <iostream>
#include <jagrec/serve.hpp>

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  const auto ids = jagrec::KeyedJaggedTensor<std::int64_t>::from_lengths({"b", "a"}, {4, 0, 1}, {1, 0, 2, 0});
  std::cout << jagrec::compile(jagrec::load(argv[1])).run<jagrec::KeyedTensor<float>>(ids);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
