#pragma once

#include <filesystem>

#include "tests/support/files.hpp"
#include "tests/support/raw_ids.hpp"

namespace test {

inline std::filesystem::path delta_in(const std::filesystem::path& folder, int number) {
  return jagrec::detail::VersionFolder(folder).delta(number);
}

/// On ids of every step that the tests train on.
inline std::vector<RawResult> answers_of(const jagrec::Program<>& program) {
  std::vector<RawResult> answers;
  for (unsigned step = 0; step < 12; step += 2) answers.push_back(program.run<RawResult>(raw_batch(step, 20)));
  return answers;
}

/// Trains a RawModel, and publishes it.
struct Trainer {
  RawModel<jagrec::Cpu> model = materialize(raw_model({.time_to_live = 3}));
  jagrec::Exported<> traced = trace(model, raw_batch(0));
  jagrec::TrainPipeline<RawModel<jagrec::Cpu>> pipeline{model, jagrec::Adagrad{0.1F}};
  std::filesystem::path folder = fresh_folder();
  std::optional<jagrec::DeltaWriter> writer{folder};

  void step() { pipeline.step(raw_batch(static_cast<unsigned>(pipeline.optimizer().steps()), 2)); }

  /// Each after a step.
  void publish(int versions) {
    for (int i = 0; i < versions; ++i) {
      step();
      writer->write(traced);
    }
  }

  /// Those of a full save.
  std::vector<RawResult> answers(std::optional<jagrec::DataType> format = {}) const {
    const auto path = fresh_folder() / "model.safetensors";
    save(format ? quantize(traced, *format) : traced, path);
    return answers_of(compile(jagrec::load(path), {.for_serving = true}));
  }
};

inline std::vector<RawResult> answers_in(const std::filesystem::path& folder) {
  return answers_of(compile(jagrec::load(folder), {.for_serving = true}));
}

}  // namespace test
