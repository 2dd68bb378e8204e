#pragma once

#include <cstdint>
#include <string>

namespace dlrm {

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
};

struct PredictOptions {
  std::string model{};
  std::string data{};
  int threads = 1;
};

struct GraphOptions {
  std::string model{};
  bool dot = false;
};

/// Each throws an exception whose message is meant for the user.
void train(const TrainOptions& options);
void predict(const PredictOptions& options);
void print_graph(const GraphOptions& options);
void run_demo();

}  // namespace dlrm
