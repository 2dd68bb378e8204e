#pragma once

// Teaches a model each film that a user rated from those before it.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <optional>
#include <random>
#include <vector>

#include "examples/next_item_cli/split.hpp"

namespace next_item {

struct TrainingOptions {
  int epochs = 60;
  Index batch_size = 32;
  float learning_rate = 0.003F;
  /// With 0, the softmax is over all films.
  Index negatives = 512;
  std::uint64_t seed = 0;
};

template <class B>
struct Batch {
  jagrec::ItemSequences<B> history;
  /// The item after each of those.
  jagrec::Tensor<Index, B> targets;
  /// One bag, which all of the batch shares.
  std::optional<jagrec::JaggedTensor<Index, B>> negatives;
  JAGREC_FIELDS(history, targets, negatives)
};

/// The model's own table scores the next item.
template <class Model, class B>
struct NextItemLoss {
  Model model;
  JAGREC_FIELDS(model)

  jagrec::Tensor<float, B> operator()(const Batch<B>& batch) const {
    const auto states = model(batch.history).values();
    if (!batch.negatives) return jagrec::full_softmax_loss(states, model.table(), batch.targets);
    const auto positives = model.embed(batch.history.items.with_values(batch.targets)).values();
    // Unlike `embed`, this makes the table's gradient dense, so Adam moves every row in every step, as PyTorch's does.
    const auto negatives = jagrec::index_select(model.table(), 0, batch.negatives->values());
    return jagrec::sampled_softmax_loss<B>(states, positives, negatives,
                                           {.positive_ids = batch.targets, .negative_ids = batch.negatives->values()});
  }
};

/// Cuts each user's ratings, but for the last, into pieces that give up to `max_length` targets, from the latest back.
inline std::vector<Ratings> training_pieces(const std::vector<Ratings>& users, Index max_length) {
  std::vector<Ratings> pieces;
  for (const Ratings user : users) {
    for (Index end = std::ssize(user) - 1; end > 1; end -= max_length) {
      const Index first = std::max<Index>(end - max_length - 1, 0);
      pieces.push_back(user.subspan(first, end - first));
    }
  }
  return pieces;
}

inline Batch<jagrec::Cpu> make_batch(std::span<const Ratings> pieces, Index movie_count, Index negatives,
                                     std::mt19937_64& random) {
  std::vector<Ratings> histories;
  std::vector<Index> targets;
  for (const Ratings piece : pieces) {
    histories.push_back(without_last(piece));
    for (const Rating& rating : piece.subspan(1)) targets.push_back(rating.movie);
  }
  std::vector<Index> drawn(negatives);
  for (Index& movie : drawn) movie = static_cast<Index>(random() % movie_count);
  return {as_sequences(histories), std::move(targets),
          negatives > 0 ? std::optional(jagrec::JaggedTensor<Index>::from_lengths(std::move(drawn), {negatives}))
                        : std::nullopt};
}

/// Reports its progress to stderr.
template <class Model>
void train(const Model& model, std::vector<Ratings> pieces, const TrainingOptions& options, const jagrec::Cpu& cpu) {
  const Index steps_per_epoch = (std::ssize(pieces) + options.batch_size - 1) / options.batch_size;
  const Index steps = options.epochs * steps_per_epoch;
  const jagrec::Adam adam{.learning_rate = options.learning_rate, .beta2 = 0.98F};
  // Most rows have a gradient in only one step of about 20, and learn too slowly at the layers' rate.
  const jagrec::Adam for_table{.learning_rate = 4 * options.learning_rate, .beta2 = adam.beta2};
  const jagrec::LearningRateSchedule schedule{
      .warmup_steps = steps / 20, .decay = jagrec::RateDecay::cosine, .total_steps = steps + 1};
  jagrec::TrainPipeline pipeline(NextItemLoss<Model, jagrec::Cpu>{model},
                                 jagrec::Optimizer<>(adam, for_table, {.max_gradient_norm = 1, .schedule = schedule}));
  std::mt19937_64 random(options.seed);
  auto last_report = std::chrono::steady_clock::now();
  for (int epoch = 1; epoch <= options.epochs; ++epoch) {
    std::ranges::shuffle(pieces, random);
    double total_loss = 0;
    for (Index step = 1; step <= steps_per_epoch; ++step) {
      const Index first = (step - 1) * options.batch_size;
      const auto own = std::span(pieces).subspan(first, std::min(options.batch_size, std::ssize(pieces) - first));
      total_loss += pipeline.step(to(make_batch(own, model.table().size(0), options.negatives, random), cpu)).item();
      const auto now = std::chrono::steady_clock::now();
      if (step < steps_per_epoch && now - last_report < std::chrono::seconds(10)) continue;
      last_report = now;
      std::cerr << "epoch " << epoch << " of " << options.epochs << ", step " << step << " of " << steps_per_epoch
                << ": loss " << total_loss / static_cast<double>(step) << '\n';
    }
  }
}

}  // namespace next_item
