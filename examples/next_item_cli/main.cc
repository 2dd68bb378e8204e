// Trains HSTU or SASRec on MovieLens, measures it on each user's last rating, and serves one user. See
// docs/sequences.md.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <iomanip>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "examples/next_item_cli/training.hpp"

namespace next_item {
namespace {

constexpr Index top = 10;

struct Options {
  std::optional<std::string> data;
  std::string architecture = "hstu";
  std::filesystem::path file = "next_item.safetensors";
  std::optional<std::int64_t> user;
  int threads = static_cast<int>(std::clamp(std::thread::hardware_concurrency(), 1U, 8U));
  jagrec::SequenceModelConfig model;
  TrainingOptions training;
};

using Best = jagrec::TopK<float>;
using Ids = jagrec::JaggedTensor<Index>;

/// What the saved file computes.
template <class Model, class B>
struct TopTen {
  Model model;
  JAGREC_FIELDS(model)

  auto operator()(const jagrec::ItemSequences<B>& history, const jagrec::JaggedTensor<Index, B>& exclude) const {
    return model.retrieve(history, top, exclude);
  }
};

/// Prints how a recommender ranks each user's last film among those that the user had not rated.
void evaluate(const std::string& name, const std::vector<Ratings>& users,
              const std::function<Best(const jagrec::ItemSequences<>&, const Ids&)>& recommend) {
  constexpr std::size_t users_at_a_time = 256;
  std::vector<jagrec::Tensor<Index>> ranked;
  std::vector<Index> held_out;
  for (std::size_t first = 0; first < users.size(); first += users_at_a_time) {
    std::vector<Ratings> histories;
    std::vector<Index> rated;
    for (const Ratings user : std::span(users).subspan(first, std::min(users_at_a_time, users.size() - first))) {
      held_out.push_back(user.back().movie);
      // A film that was rated twice stays in the running. No film has the number −1.
      for (const Rating& rating : histories.emplace_back(without_last(user)))
        rated.push_back(rating.movie != held_out.back() ? rating.movie : -1);
    }
    const jagrec::ItemSequences<> sequences = as_sequences(histories);
    ranked.push_back(recommend(sequences, sequences.items.with_values(jagrec::Tensor(std::move(rated)))).indices);
  }
  const jagrec::Tensor<Index> lists = jagrec::concat(ranked, 0);
  const jagrec::Tensor<Index> wanted(std::move(held_out));
  std::cout << name << ": hr@10=" << jagrec::hit_rate(lists, wanted) << " ndcg@10=" << jagrec::ndcg(lists, wanted)
            << '\n';
}

void evaluate_most_popular(const std::vector<Ratings>& users, Index movie_count) {
  std::vector<float> counts(movie_count);
  for (const Ratings user : users) {
    for (const Rating& rating : without_last(user)) ++counts[rating.movie];
  }
  const jagrec::Tensor<float> table = jagrec::Tensor(std::move(counts)).reshape({movie_count, 1});
  evaluate("most_popular", users, [&](const jagrec::ItemSequences<>& /*history*/, const Ids& rated) {
    return jagrec::top_items(jagrec::full({rated.bag_count(), 1}, 1.0F), table, top, {rated});
  });
}

template <class Model>
jagrec::Exported<> trained(const Options& options, const std::vector<Ratings>& users, const jagrec::Cpu& cpu) {
  const Model model(options.model);
  train(model, training_pieces(users, options.model.max_length), options.training, cpu);
  const jagrec::ItemSequences<> example = as_sequences(std::span(users).first(1));
  return jagrec::trace(TopTen<Model, jagrec::Cpu>{model}, example, example.items);
}

void serve(const std::filesystem::path& file, const jagrec::MovieLens& data, Ratings user) {
  const jagrec::Program<> program = jagrec::compile(jagrec::load(file), {.for_serving = true});
  const jagrec::ItemSequences<> history = as_sequences({&user, 1});
  std::cout << "top ten for user " << user.front().user << ", from " << file.string() << ":\n";
  for (const Index place : program.run<Best>(history, history.items).indices.to_vector()) {
    if (place < 0) break;
    const jagrec::MovieLens::Movie& movie = data.movies[place];
    std::cout << "  - " << (movie.title.empty() ? "film " + std::to_string(movie.id) : movie.title) << '\n';
  }
}

void run(Options options) {
  if (std::filesystem::is_directory(options.file) ||
      !std::filesystem::is_directory(absolute(options.file).parent_path())) {
    throw std::runtime_error("--save: expected a file in a folder that exists, got " + options.file.string());
  }
  jagrec::MovieLens data = options.data ? jagrec::read_movielens(*options.data) : synthetic_ratings();
  const std::vector<Ratings> users = sort_by_user(data.ratings);
  if (std::ranges::none_of(users, [](Ratings user) { return user.size() >= 3; })) {
    throw std::runtime_error("expected a user with at least 3 ratings, got none");
  }
  const std::int64_t served_id = options.user.value_or(users.front().front().user);
  const auto served = std::ranges::find(users, served_id, [](Ratings user) { return user.front().user; });
  if (served == users.end()) throw std::runtime_error("--user: no rating is by user " + std::to_string(served_id));
  std::cout << (options.data ? "MovieLens: " : "synthetic data (pass --data for MovieLens): ") << data.ratings.size()
            << " ratings of " << data.movies.size() << " films by " << users.size() << " users"
            << std::endl;  // NOLINT(performance-avoid-endl)

  options.model.num_items = std::ssize(data.movies);
  options.model.seed = options.training.seed;
  const jagrec::Cpu cpu({.threads = options.threads});
  const jagrec::Exported<> model = options.architecture == "hstu" ? trained<jagrec::HSTU<>>(options, users, cpu)
                                                                  : trained<jagrec::SASRec<>>(options, users, cpu);
  const jagrec::Program<> program = jagrec::compile(model);
  std::cout << std::fixed << std::setprecision(4);
  evaluate(options.architecture, users, [&](const jagrec::ItemSequences<>& history, const Ids& rated) {
    return program.run<Best>(to(history, cpu), rated);
  });
  evaluate_most_popular(users, options.model.num_items);
  jagrec::save(model, options.file);
  serve(options.file, data, *served);
}

}  // namespace
}  // namespace next_item

int main(int argc, char** argv) try {
  // `bazel run` starts programs elsewhere, and says here where the user was.
  if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) std::filesystem::current_path(folder);
  next_item::Options options;
  CLI::App app("Predicts the next film that a user of MovieLens rates.", "next_item");
  app.option_defaults()->always_capture_default();
  const CLI::Range count(1, 1'000'000);
  app.add_option("--data", options.data,
                 "MovieLens folder as unpacked, or a file of ratings; without it the data is synthetic")
      ->type_name("PATH");
  app.add_option("--model", options.architecture, "The architecture")
      ->transform(CLI::IsMember({"hstu", "sasrec"}, CLI::ignore_case));
  app.add_option("--save", options.file, "Where the trained model is written")->type_name("FILE");
  app.add_option("--user", options.user, "Whose top ten to show; by default the first user's");
  app.add_option("--epochs", options.training.epochs, "Passes over the ratings")->check(CLI::Range(0, 1'000'000));
  app.add_option("--batch-size", options.training.batch_size, "Histories in a step")->check(count);
  app.add_option("--learning-rate", options.training.learning_rate, "Adam's, at its peak")->check(CLI::Range(0.0, 1.0));
  app.add_option("--negatives", options.training.negatives, "Films drawn for the sampled softmax; 0 takes the full one")
      ->check(CLI::Range(0, 1'000'000));
  app.add_option("--max-length", options.model.max_length, "The most ratings that the model reads at once")
      ->check(count);
  app.add_option("--dropout", options.model.dropout, "Its probability")->check(CLI::Range(0.0, 1.0));
  app.add_option("--seed", options.training.seed, "Seed of the initial weights, the dropout and the sampling");
  app.add_option("--threads", options.threads, "Results do not depend on it")->check(CLI::Range(1, 1024));
  CLI11_PARSE(app, argc, argv);
  next_item::run(options);
} catch (const std::exception& error) {
  std::cerr << "next_item: " << error.what() << '\n';
  return EXIT_FAILURE;
}
