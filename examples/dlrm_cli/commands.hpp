#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "examples/dlrm_cli/rank.hpp"

namespace dlrm {

/// A count x enters the model as ln(max(x + shift, 1)). Criteo's counts start at -2 or so.
inline constexpr float default_dense_shift = 3;

/// What a log may leave in doubt. Empty is unstated.
struct LogFormat {
  std::string id_base{};
  std::string decimal_mark{};
};

/// How ids get their rows. The rest is for raw ones.
struct IdOptions {
  std::string kind = "hashed";
  std::int64_t admit_after = 1;
  std::string eviction = "least-frequent";
  std::int64_t time_to_live = 0;
  std::string unknown = "shared-row";
};

/// A data file of "-" is standard input.
struct TrainOptions {
  std::string data{};
  std::string test{};
  std::string out{};
  std::string optimizer = "adagrad";
  float learning_rate = 0.02F;
  int epochs = 1;
  std::int64_t batch = 64;
  std::int64_t rows = 100'003;
  std::int64_t width = 16;
  std::uint64_t seed = 0;
  int threads = 1;
  std::string pipeline = "base";
  std::string sharding = "auto";
  std::int64_t memory_per_rank = std::numeric_limits<std::int64_t>::max();
  std::string checkpoint{};
  std::int64_t checkpoint_every = 10'000;
  LogFormat format{};
  IdOptions ids{};
  std::string deltas{};
  std::int64_t delta_every = 1000;
  /// In seconds. 0 is for ever.
  double timeout = 0;
};

struct ImportOptions {
  std::vector<std::string> checkpoint{};
  std::string out{};
  /// Empty keeps each table as it is stored.
  std::string dtype{};
  float dense_shift = default_dense_shift;
  /// Of quantized tables. Empty finds it from their bytes.
  std::string layout{};
  std::string dense_dtype = "fp32";
};

struct PredictOptions {
  std::string model{};
  std::string data{};
  int threads = 1;
  LogFormat format{};
};

struct GraphOptions {
  std::string model{};
  bool dot = false;
};

struct DemoOptions {
  bool graph = false;
};

/// Each throws an exception whose message is meant for the user. Every rank calls `train`, and one rank the others.
void train(const TrainOptions& options, const Rank& rank);
void import_checkpoint(const ImportOptions& options, int gpu);
void predict(const PredictOptions& options, int gpu);
void print_graph(const GraphOptions& options, int gpu);
void compact(const std::string& folder);
void run_demo(const DemoOptions& demo, int gpu);

}  // namespace dlrm
