// Trains, saves and serves DLRM on Criteo click logs. This file is the command line; commands.cc does the work.

#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>

#include "examples/dlrm_cli/commands.hpp"

namespace {

void add_threads(CLI::App& command, int& threads) {
  command.add_option("--threads", threads, "Threads to compute with; results do not depend on it")
      ->check(CLI::Range(1, 1024));
}

void add_train(CLI::App& app, dlrm::TrainOptions& options) {
  CLI::App& command = *app.add_subcommand("train", "Train on a click log and save the model");
  command.add_option("--data", options.data, "Labelled click log, or - for standard input")
      ->required()
      ->type_name("FILE");
  command.add_option("--test", options.test, "Labelled click log on which to print auc=... logloss=...")
      ->type_name("FILE");
  command.add_option("--out", options.out, "Model file to write")->required()->type_name("MODEL");
  command.add_option("--epochs", options.epochs, "Passes over the data")->check(CLI::Range(1, 1'000'000));
  command.add_option("--batch", options.batch, "Rows in a training step")->check(CLI::Range(1, 1'000'000'000));
  command
      .add_option("--optimizer", options.optimizer, "Update rule; with rowwise-adagrad the dense layers use adagrad")
      ->check(CLI::IsMember({"sgd", "adagrad", "rowwise-adagrad", "adam"}));
  command.add_option("--lr,--learning-rate", options.learning_rate, "Learning rate");
  command.add_option("--rows", options.rows, "Rows in each of the 26 tables")
      ->check(CLI::Range(std::int64_t{1}, std::int64_t{1} << 40));
  command.add_option("--width", options.width, "Columns in each table")->check(CLI::Range(1, 65'536));
  command.add_option("--seed", options.seed, "Seed of the initial weights");
  add_threads(command, options.threads);
  command.callback([&] { dlrm::train(options); });
}

void add_predict(CLI::App& app, dlrm::PredictOptions& options) {
  CLI::App& command = *app.add_subcommand("predict", "Print the probability of a click for each row of a log");
  command.add_option("--model", options.model, "Model file")->required()->type_name("MODEL");
  command.add_option("--data", options.data, "Click log, with or without labels, or - for standard input")
      ->required()
      ->type_name("FILE");
  add_threads(command, options.threads);
  command.callback([&] { dlrm::predict(options); });
}

void add_graph(CLI::App& app, dlrm::GraphOptions& options) {
  CLI::App& command = *app.add_subcommand("graph", "Print a model's graph");
  command.add_option("--model", options.model, "Model file")->required()->type_name("MODEL");
  command.add_flag("--dot", options.dot, "Print it for Graphviz, and not as a table");
  command.callback([&] { dlrm::print_graph(options); });
}

int run(int argc, char** argv) {
  // `bazel run` starts programs elsewhere, and says here where the user was.
  if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) std::filesystem::current_path(folder);

  CLI::App app("DLRM on Criteo click logs. With no command, runs the whole job on synthetic data.", "dlrm");
  app.option_defaults()->always_capture_default();
  app.require_subcommand(0, 1);
  dlrm::TrainOptions train;
  dlrm::PredictOptions predict;
  dlrm::GraphOptions graph;
  add_train(app, train);
  add_predict(app, predict);
  add_graph(app, graph);
  CLI11_PARSE(app, argc, argv);
  if (app.get_subcommands().empty()) dlrm::run_demo();

  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw std::runtime_error("cannot write to standard output");
  return EXIT_SUCCESS;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "dlrm: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
