#pragma once

#include <iostream>
#include <jagrec/jagrec.hpp>
#include <optional>
#include <utility>

#include "examples/dlrm_cli/backend.hpp"
#include "examples/dlrm_cli/commands.hpp"

namespace dlrm {

/// Writes the versions that --deltas asks for, if it is given. Every call is collective.
class Publisher {
 public:
  Publisher(jagrec::Exported<Backend> model, jagrec::Sharding<Backend> sharding, const TrainOptions& options)
      : model_(std::move(model)), sharding_(std::move(sharding)), options_(options) {
    if (!options.deltas.empty()) writer_.emplace(options.deltas, sharding_.communicator());
  }

  /// Servers can start from an untrained base, but those that already have a version should not be given one.
  void start(jagrec::Index steps) {
    if (writer_ && !writer_->newest_version()) write(steps);
  }

  void after_step(jagrec::Index steps) {
    if (writer_ && steps % options_.delta_every == 0) write(steps);
  }

  void finish(jagrec::Index steps) {
    if (!writer_) return;
    if (steps != written_steps_) write(steps);
    if (sharding_.communicator().rank() == 0)
      std::cerr << "saved version " << version_ << " in " << options_.deltas << '\n';
  }

 private:
  void write(jagrec::Index steps) {
    version_ = writer_->write(model_, sharding_);
    written_steps_ = steps;
  }

  jagrec::Exported<Backend> model_;
  jagrec::Sharding<Backend> sharding_;
  const TrainOptions& options_;
  std::optional<jagrec::DeltaWriter> writer_;
  jagrec::Index version_ = 0;
  jagrec::Index written_steps_ = -1;
};

}  // namespace dlrm
