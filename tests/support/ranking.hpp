#pragma once

// Ranking requests, whose candidates share some keys.

#include <algorithm>
#include <jagrec/jagrec.hpp>
#include <random>

#include "tests/support/batches.hpp"

namespace test {

inline constexpr jagrec::CompileOptions for_serving{.for_serving = true};

struct RequestOptions {
  /// The user of each sample.
  Ints users{};
  /// The keys that store a bag for each user.
  Strings shared{};
  /// The keys with one id in each bag. The others have up to `longest`.
  Strings one_hot{};
  std::int64_t rows = 20;
  std::int64_t longest = 5;
  unsigned seed = 0;
};

/// The samples of `count` users, in a random order.
inline Ints mixed_users(std::int64_t samples, std::int64_t count, unsigned seed = 0) {
  Ints users(samples);
  for (std::int64_t i = 0; i < samples; ++i) users[i] = i % count;
  std::ranges::shuffle(users, std::mt19937(seed));
  return users;
}

inline Ids ranking_request(const jagrec::Keys& keys, const RequestOptions& options) {
  std::mt19937 random(options.seed);
  const std::int64_t samples = std::ssize(options.users);
  Ints values;
  Ints lengths;
  Ints bags_per_key;
  Ints inverse;
  for (const std::string& key : keys) {
    const bool is_shared = std::ranges::count(options.shared, key) > 0;
    bags_per_key.push_back(!is_shared ? samples : samples == 0 ? 1 : std::ranges::max(options.users) + 1);
    for (std::int64_t i = 0; i < samples; ++i) inverse.push_back(is_shared ? options.users[i] : i);
    for (std::int64_t bag = 0; bag < bags_per_key.back(); ++bag) {
      const auto length = static_cast<std::int64_t>(random() % (options.longest + 1));
      lengths.push_back(std::ranges::count(options.one_hot, key) > 0 ? 1 : length);
      for (std::int64_t i = 0; i < lengths.back(); ++i)
        values.push_back(static_cast<std::int64_t>(random() % options.rows));
    }
  }
  return Ids::from_variable_batch(keys, values, lengths, bags_per_key)
      .with_inverse_indices(jagrec::Tensor(inverse).reshape({keys.size(), samples}));
}

/// Each sample's copy of its user's row.
inline jagrec::Tensor<float> for_each_sample(const jagrec::Tensor<float>& of_users, const Ints& users) {
  return jagrec::index_select(of_users, 0, jagrec::Tensor(users));
}

/// The steps that a program takes for a request that shares these keys and tensors.
inline std::vector<jagrec::detail::StepSummary> steps_of(const jagrec::Program<>& program, const Strings& shared = {}) {
  return jagrec::detail::ProgramAccess::serving_plans(program)->describe(shared);
}

}  // namespace test
