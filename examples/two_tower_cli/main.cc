// Trains a two-tower model on MovieLens, measures its recall, and serves one user. See docs/two-tower.md.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "examples/two_tower_cli/experiment.hpp"
#include "examples/two_tower_cli/synthetic.hpp"

namespace two_tower {
namespace {

constexpr Index held_out_per_user = 5;
constexpr Index served_candidates = 1000;

struct Options {
  std::optional<std::string> data;
  int epochs = 5;
  Index top = 50;
  std::uint64_t seed = 0;
};

double median_microseconds(const jagrec::Program<>& program, const Ids<jagrec::Cpu>& batch) {
  jagrec::Workspace<> workspace;
  std::vector<double> times(201);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    program.run<Floats<jagrec::Cpu>>(workspace, batch);
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// Ranks the candidates for one user as a variable batch, and as the fixed batch that it stands for.
void serve(const TwoTower<jagrec::Cpu>& model, const jagrec::MovieLens& data, const History& history,
           const Movies& candidates, BatchMaker& maker) {
  maker.add(history.seen, candidates);
  const Ids<jagrec::Cpu> variable = maker.build();
  const Ids<jagrec::Cpu> fixed = variable.expand();
  const jagrec::Program<> program = jagrec::compile(jagrec::trace(model, variable), {.for_serving = true});
  const auto scores = program.run<Floats<jagrec::Cpu>>(variable);
  const auto is_close = [](float a, float b) { return std::abs(a - b) <= 1e-5F * (1 + std::abs(b)); };
  if (!std::ranges::equal(scores.to_vector(), model(fixed).to_vector(), is_close)) {
    throw std::logic_error("the variable batch and the fixed one gave different scores");
  }

  std::cout << std::setprecision(0) << "user " << history.user << " against " << variable.stride() << " candidates:\n"
            << "  variable batch: " << variable.values().numel() << " ids, " << median_microseconds(program, variable)
            << " us\n"
            << "  fixed batch: " << fixed.values().numel() << " ids, "
            << median_microseconds(jagrec::compile(jagrec::trace(model, fixed), {.for_serving = true}), fixed)
            << " us, the same scores\n";
  for (const Index place : best_of(candidates, scores.to_vector(), 5)) {
    const jagrec::MovieLens::Movie& movie = data.movies[place];
    std::cout << "  - " << (movie.title.empty() ? "movie " + std::to_string(movie.id) : movie.title) << '\n';
  }
}

void run(const Options& options) {
  const jagrec::MovieLens data = options.data ? jagrec::read_movielens(*options.data) : synthetic_ratings();
  const Catalogue catalogue = catalogue_of(data);
  const std::vector<History> histories = split_histories(data, held_out_per_user);
  if (std::ranges::all_of(histories, [](const History& history) { return history.held_out.empty(); })) {
    throw std::runtime_error("expected a user who rated at least " + std::to_string(2 * held_out_per_user) +
                             " movies, got none");
  }
  std::cout << (options.data ? "MovieLens: " : "synthetic data (pass --data for MovieLens): ") << data.ratings.size()
            << " ratings of " << data.movies.size() << " movies by " << histories.size() << " users"
            << std::endl;  // NOLINT(performance-avoid-endl)

  const TwoTower<jagrec::Cpu> model = make_model(catalogue, options.seed);
  train(model, catalogue, histories, options.epochs, options.seed);

  BatchMaker maker(catalogue);
  const auto scorer_of = [&maker](const TwoTower<jagrec::Cpu>& scoring) -> Scorer {
    return [&maker, scoring](const History& history, const Movies& movies) {
      maker.add(history.seen, movies);
      return scoring(maker.build()).to_vector();
    };
  };
  const Index movies = catalogue.movie_count();
  const Scorer popularity = most_popular(histories, movies);
  const auto recall_of = [&](const Scorer& scorer) { return recall(scorer, histories, movies, options.top); };
  std::cout << std::fixed << std::setprecision(4) << "recall@" << options.top
            << ": two_tower=" << recall_of(scorer_of(model))
            << " with_int8_tables=" << recall_of(scorer_of(jagrec::quantize(model, jagrec::DataType::int8)))
            << " most_popular=" << recall_of(popularity) << '\n';

  const History& user = histories.front();
  const Movies unseen = unseen_by(user, movies);
  serve(model, data, user, best_of(unseen, popularity(user, unseen), served_candidates), maker);
}

}  // namespace
}  // namespace two_tower

int main(int argc, char** argv) try {
  // `bazel run` starts programs elsewhere, and says here where the user was.
  if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) std::filesystem::current_path(folder);

  two_tower::Options options;
  CLI::App app("A two-tower recommender on MovieLens.", "two_tower");
  app.option_defaults()->always_capture_default();
  app.add_option("--data", options.data,
                 "MovieLens folder as unpacked, or a file of ratings; without it the data is synthetic")
      ->type_name("PATH");
  app.add_option("--epochs", options.epochs, "Passes over the ratings")->check(CLI::Range(0, 1'000'000));
  app.add_option("--top", options.top, "How many recommendations recall counts")->check(CLI::Range(1, 1'000'000'000));
  app.add_option("--seed", options.seed, "Seed of the initial weights and of the sampling");
  CLI11_PARSE(app, argc, argv);
  two_tower::run(options);
} catch (const std::exception& error) {
  std::cerr << "two_tower: " << error.what() << '\n';
  return EXIT_FAILURE;
}
