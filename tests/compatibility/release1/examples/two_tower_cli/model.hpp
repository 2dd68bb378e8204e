#pragma once

// The model, and the batches that it takes.

#include <algorithm>
#include <cstdint>
#include <jagrec/jagrec.hpp>
#include <numeric>
#include <span>
#include <vector>

#include "examples/two_tower_cli/histories.hpp"

namespace two_tower {

template <class B>
using Ids = jagrec::KeyedJaggedTensor<Index, B>;
template <class B>
using Floats = jagrec::Tensor<float, B>;

/// Scores a user against a movie by the dot product of two towers. Each sample has these keys:
///
///     history          the movies that the user saw last
///     history_genres   their genres
///     movie            the candidate
///     genres           its genres
template <class B>
struct TwoTower {
  jagrec::EmbeddingBagCollection<B> bags;
  jagrec::KTRegroupAsDict<B> sides;
  jagrec::Linear<B> user_tower;
  jagrec::Linear<B> movie_tower;
  JAGREC_FIELDS(bags, sides, user_tower, movie_tower)

  Floats<B> operator()(const Ids<B>& ids) const {
    const auto groups = sides(bags(ids));
    return jagrec::dot(user_tower(groups["user"]), movie_tower(groups["movie"]));
  }
};

template <class B>
struct ViewingLoss {
  TwoTower<B> model;
  JAGREC_FIELDS(model)

  Floats<B> operator()(const Ids<B>& ids, const Floats<B>& was_seen) const {
    return jagrec::binary_cross_entropy_with_logits(model(ids), was_seen);
  }
};

inline TwoTower<jagrec::Cpu> make_model(const Catalogue& catalogue, std::uint64_t seed) {
  constexpr Index movie_width = 32;
  constexpr Index genre_width = 16;
  constexpr Index tower_width = 32;
  const auto table = [](const char* name, Index rows, Index width) {
    return jagrec::EmbeddingBagConfig{
        .name = name, .num_embeddings = rows, .embedding_dim = width, .pooling = jagrec::Pooling::mean};
  };
  return {.bags = jagrec::EmbeddingBagCollection<>({table("history", catalogue.movie_count(), movie_width),
                                                    table("history_genres", catalogue.genre_count, genre_width),
                                                    table("movie", catalogue.movie_count(), movie_width),
                                                    table("genres", catalogue.genre_count, genre_width)},
                                                   {.seed = seed}),
          .sides{{"user", {"history", "history_genres"}}, {"movie", {"movie", "genres"}}},
          .user_tower{movie_width + genre_width, tower_width, {.seed = 2 * seed}},
          .movie_tower{movie_width + genre_width, tower_width, {.seed = 2 * seed + 1}}};
}

/// Makes variable batches, in which a user's bags are stored and pooled once however many candidates they meet.
class BatchMaker {
 public:
  explicit BatchMaker(const Catalogue& catalogue) : catalogue_(catalogue) {}

  /// Adds a sample for each candidate.
  void add(std::span<const Index> seen, std::span<const Index> candidates) {
    constexpr std::size_t longest_history = 20;
    for (const Index movie : seen.last(std::min(seen.size(), longest_history))) {
      users_.add("history", {movie}).add("history_genres", catalogue_.genres_of[movie]);
    }
    for (const Index movie : candidates) {
      movies_.add("movie", {movie}).add("genres", catalogue_.genres_of[movie]).end_sample();
      user_of_sample_.push_back(users_.sample_count());
    }
    users_.end_sample();
  }

  Ids<jagrec::Cpu> build() {
    std::vector<Index> own_bags(user_of_sample_.size());
    std::iota(own_bags.begin(), own_bags.end(), 0);
    const auto batch = Ids<jagrec::Cpu>::concat(
        {with_samples(users_.build(), user_of_sample_), with_samples(movies_.build(), own_bags)});
    user_of_sample_.clear();
    return batch;
  }

 private:
  /// The bags of two keys, of which sample s has those numbered `bag_of_sample[s]`.
  static Ids<jagrec::Cpu> with_samples(const Ids<jagrec::Cpu>& bags, const std::vector<Index>& bag_of_sample) {
    const auto row = jagrec::Tensor(bag_of_sample).reshape({1, jagrec::dynamic});
    return Ids<jagrec::Cpu>::from_variable_batch(bags.keys(), bags.values(), bags.lengths(), bags.stride_per_key())
        .with_inverse_indices(jagrec::concat({row, row}).reshape({2, jagrec::dynamic}));
  }

  const Catalogue& catalogue_;
  jagrec::KeyedJaggedTensorBuilder<Index> users_{{"history", "history_genres"}};
  jagrec::KeyedJaggedTensorBuilder<Index> movies_{{"movie", "genres"}};
  std::vector<Index> user_of_sample_;
};

}  // namespace two_tower
