#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <jagrec/jagrec.hpp>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "examples/dlrm_cli/backend.hpp"
#include "examples/dlrm_cli/click_model.hpp"
#include "examples/dlrm_cli/log.hpp"

namespace dlrm {

/// Gives the probability of a click for each row of a batch.
class Scorer {
 public:
  /// The model is a whole one, or this rank's part of one that is sharded over `world`.
  Scorer(const jagrec::Exported<Backend>& model, Backend backend, const jagrec::Communicator& world = {})
      : program_(jagrec::compile(model, {.for_serving = true})), backend_(std::move(backend)), workspace_(world) {}

  std::vector<float> operator()(const Batch& batch) {
    std::vector<float> probabilities =
        program_.run<Floats<Backend>>(workspace_, to(batch.dense, backend_), to(batch.ids, backend_)).to_vector();
    if (std::ranges::any_of(probabilities, [](float probability) { return std::isnan(probability); })) {
      throw std::runtime_error(
          "the model gives NaN: its weights are not finite, or too large; if `train` made it, try a lower --lr");
    }
    return probabilities;
  }

 private:
  jagrec::Program<Backend> program_;
  Backend backend_;
  jagrec::Workspace<Backend> workspace_;
};

/// Collective. Appends each rank's numbers, in order, to rank 0's `all`.
inline void collect(std::vector<float> own, std::vector<float>& all, const jagrec::Communicator& world) {
  const std::vector<Index> counts = world.all_gather(Index{std::ssize(own)});
  std::vector<jagrec::Message> send(world.size());
  std::vector<jagrec::Message> receive(world.size());
  send[0] = {own.data(), std::ssize(own) * Index{sizeof(float)}};
  if (world.rank() == 0) {
    Index first = std::ssize(all);
    all.resize(std::accumulate(counts.begin(), counts.end(), first));
    for (int rank = 0; rank < world.size(); first += counts[rank++])
      receive[rank] = {all.data() + first, counts[rank] * Index{sizeof(float)}};
  }
  world.all_to_all(send, receive);
}

/// Collective. Rank 0 prints the metrics of a labelled log, and returns its scores.
inline std::vector<float> evaluate(Scorer score, const std::string& data, const LogFormat& format,
                                   const jagrec::Cpu& cpu, const jagrec::Communicator& world = {}) {
  std::vector<float> scores;
  std::vector<float> labels;
  DealtLog log(data, format, {.backend = cpu}, world);
  while (const auto batch = log.next()) {
    collect(score(*batch), scores, world);
    collect(batch->labels.to_vector(), labels, world);
  }
  if (world.rank() > 0) return scores;
  const bool has_both_labels = std::ranges::min(labels) != std::ranges::max(labels);
  if (!has_both_labels) std::cerr << name_of(data) << ": every row has the same label, so there is no AUC\n";
  std::printf("auc=%.4f logloss=%.4f\n",
              has_both_labels ? jagrec::auc(scores, labels) : std::numeric_limits<double>::quiet_NaN(),
              jagrec::log_loss(scores, labels));
  return scores;
}

}  // namespace dlrm
