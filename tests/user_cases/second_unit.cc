// A second translation unit that uses the same templates as the first.

#include <jagrec/jagrec.hpp>

std::vector<float> serve_elsewhere(const std::filesystem::path& model) {
  const auto ids = jagrec::KeyedJaggedTensor<std::int64_t>::from_lengths({"a"}, {0, 1}, {2});
  return jagrec::compile(jagrec::load(model)).run<jagrec::KeyedTensor<float>>(ids).values().to_vector();
}
