#pragma once

#include <deque>
#include <iostream>
#include <jagrec/jagrec.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "examples/dlrm_cli/commands.hpp"
#include "examples/dlrm_cli/log.hpp"
#include "examples/dlrm_cli/progress.hpp"
#include "examples/dlrm_cli/publisher.hpp"

namespace dlrm {

/// How far training has come.
struct Position {
  int epoch = 1;
  LogPosition log{};
};

/// As a checkpoint keeps it, with the batch size, since a log is resumed by whole batches.
inline jagrec::Dict<Index> to_saved(const Position& position, const TrainOptions& options) {
  return {{"epoch", position.epoch},
          {"rows", position.log.rows},
          {"checksum", position.log.checksum},
          {"batch", options.batch}};
}

/// Throws unless training with these options passes through it.
inline Position from_saved(const jagrec::Dict<Index>& saved, const TrainOptions& options) {
  const auto reject = [&](const std::string& expected, Index got) {
    throw std::runtime_error(options.checkpoint + ": expected " + expected + " to resume it, got " +
                             std::to_string(got));
  };
  if (saved["batch"] != options.batch) reject("--batch " + std::to_string(saved["batch"]), options.batch);
  if (saved["epoch"] > options.epochs)
    reject("--epochs " + std::to_string(saved["epoch"]) + " or more", options.epochs);
  return {static_cast<int>(saved["epoch"]), {saved["rows"], saved["checksum"]}};
}

/// A pipeline's source for one pass over the log. The pipeline may read ahead, so it notes where each batch ended.
class Epoch {
 public:
  /// Collective. Throws if the log does not lead to `start`.
  Epoch(const Position& start, const TrainOptions& options, const jagrec::Cpu& cpu, const jagrec::Communicator& world)
      : log_(options.data, options.format, {.batch_size = options.batch, .backend = cpu}, world) {
    if (log_.skip_to(start.log)) return;
    throw std::runtime_error(name_of(options.data) + ": expected the log that " + options.checkpoint +
                             " was trained on, got one whose first " + std::to_string(start.log.rows) +
                             " rows differ, or end within a batch");
  }

  std::optional<Batch> next() {
    std::optional<Batch> batch = log_.next();
    if (batch) ends_.push_back(log_.position());
    return batch;
  }

  /// Where the oldest batch that is not yet finished ended.
  LogPosition finish_batch() {
    const LogPosition end = ends_.front();
    ends_.pop_front();
    return end;
  }

 private:
  DealtLog log_;
  std::deque<LogPosition> ends_;
};

/// Collective. Trains through the last epoch, from the checkpoint if there is one.
template <class Pipeline>
void run_epochs(Pipeline pipeline, Publisher& publisher, const TrainOptions& options, const jagrec::Cpu& cpu,
                const jagrec::Communicator& world) {
  const bool keeps_checkpoint = !options.checkpoint.empty();
  Position position;
  if (const auto saved =
          keeps_checkpoint ? pipeline.load_checkpoint(options.checkpoint, {.claim_folder = true}) : std::nullopt) {
    position = from_saved(*saved, options);
    if (world.rank() == 0)
      std::cerr << "resuming epoch " << position.epoch << " after row " << position.log.rows << '\n';
  }
  publisher.start(pipeline.optimizer().steps());
  Index saved_steps = pipeline.optimizer().steps();
  const auto save_after = [&](Index steps) {
    if (!keeps_checkpoint || pipeline.optimizer().steps() - saved_steps < steps) return;
    pipeline.save_checkpoint(options.checkpoint, to_saved(position, options));
    saved_steps = pipeline.optimizer().steps();
  };

  for (; position.epoch <= options.epochs; position = Position{position.epoch + 1}) {
    Epoch epoch(position, options, cpu, world);
    Progress progress(position.epoch);
    while (const auto loss = pipeline.progress(epoch)) {
      const Index rows_before = std::exchange(position.log, epoch.finish_batch()).rows;
      if (world.rank() == 0) progress.add(position.log.rows - rows_before, loss->item());
      publisher.after_step(pipeline.optimizer().steps());
      save_after(options.checkpoint_every);
    }
    progress.finish();
    if (position.epoch == options.epochs) save_after(1);
  }
  publisher.finish(pipeline.optimizer().steps());
}

}  // namespace dlrm
