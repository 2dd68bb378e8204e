#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <jagrec/datasets/criteo.hpp>
#include <jagrec/jagrec.hpp>
#include <optional>
#include <random>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "benchmarks/workloads.hpp"

namespace benchmarks {

using Batch = jagrec::CriteoBatch<>;
using Seconds = std::chrono::duration<double>;

/// A sleep that can be changed between steps, and counts how often it was taken.
struct Delay {
  std::atomic<double> seconds{0};
  std::atomic<Index> taken{0};

  void take() {
    if (seconds == 0) return;
    ++taken;
    std::this_thread::sleep_for(Seconds(seconds));
  }
};

inline Delay preproc_delay;

/// A user's preprocessing, which passes ids on after `preproc_delay`.
struct SlowPreproc {
  static constexpr std::string_view name = "benchmarks.slow_preproc";
  static void infer(const jagrec::Signature& types) { types.add_output(types[0]); }
};

inline void kernel(const SlowPreproc& /*op*/, const jagrec::Cpu& /*cpu*/, const jagrec::KernelCall& call) {
  preproc_delay.take();
  std::copy_n(call.operands[0].data<const std::int64_t>(), call.operands[0].shape.numel(),
              call.outputs[0].data<std::int64_t>());
}

template <class B>
struct Loss {
  jagrec::HashIds<B> hash;
  jagrec::DLRM<B> dlrm;
  JAGREC_FIELDS(hash, dlrm)

  jagrec::Tensor<float, B> operator()(const jagrec::CriteoBatch<B>& batch) const {
    const auto ids =
        batch.ids.with_values(jagrec::call(SlowPreproc{}, batch.ids.values()).front().template as<std::int64_t>());
    return jagrec::binary_cross_entropy_with_logits(dlrm(jagrec::log(jagrec::maximum(batch.dense, 1)), hash(ids)),
                                                    batch.labels);
  }
};

using Model = Loss<jagrec::Cpu>;

/// DLRM with a deferred table for each of 26 features of one width, which take Criteo's keys. `bottom` and `top` are
/// the hidden layers.
inline Model make_model(const Workload& workload, std::vector<Index> bottom, std::vector<Index> top) {
  std::vector<jagrec::EmbeddingBagConfig> tables = table_configs(workload);
  std::vector<jagrec::HashRule> hashes;
  hashes.reserve(tables.size());
  for (jagrec::EmbeddingBagConfig& table : tables) {
    table.feature_names = {jagrec::criteo_keys()[std::ssize(hashes)]};
    hashes.push_back({table.feature_names.front(), table.num_embeddings});
  }
  bottom.push_back(workload.features.front().width);
  top.push_back(1);
  return {jagrec::HashIds<>(std::move(hashes)),
          {jagrec::EmbeddingBagCollection<>::deferred(std::move(tables)),
           {jagrec::criteo_dense_features, std::move(bottom), std::move(top)}}};
}

/// Uniform ids, counts and labels.
inline Batch random_batch(const Workload& workload, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto below = [&](std::uint64_t limit, Index count) {
    std::vector<float> numbers(count);
    for (float& number : numbers) number = static_cast<float>(random() % limit);
    return jagrec::Tensor<float>(std::move(numbers));
  };
  const Index samples = workload.batch_size;
  return {below(100, samples * jagrec::criteo_dense_features).reshape({samples, jagrec::dynamic}),
          make_batch(workload, jagrec::criteo_keys(), /*zipf=*/false, random), below(2, samples)};
}

/// One type for every source, so that each pipeline is compiled once.
struct Source {
  std::function<std::optional<Batch>()> next;
};

inline Source repeat(const Batch& batch) {
  return {[batch] { return std::optional(batch); }};
}

}  // namespace benchmarks
