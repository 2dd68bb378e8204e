// Trains, imports and serves DLRM on Criteo click logs. This file is the command line; commands.cc does the work.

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
#include "examples/dlrm_cli/rank.hpp"

namespace {

void add_threads(CLI::App& command, int& threads) {
  command.add_option("--threads", threads, "Threads to compute with; results do not depend on it")
      ->check(CLI::Range(1, 1024));
}

void add_log_format(CLI::App& command, dlrm::LogFormat& format) {
  command
      .add_option("--id-base", format.id_base, "How ids are written; by default hexadecimal, unless they look decimal")
      ->check(CLI::IsMember({"hexadecimal", "decimal"}));
  command.add_option("--decimal-mark", format.decimal_mark, "With point 1.000 is one, and with comma a thousand")
      ->check(CLI::IsMember({"point", "comma"}));
}

void add_id_options(CLI::App& command, dlrm::IdOptions& ids) {
  constexpr std::int64_t most = std::int64_t{1} << 40;
  command.add_option("--ids", ids.kind, "Whether ids are taken modulo --rows, or each gets a row of its own")
      ->check(CLI::IsMember({"hashed", "raw"}));
  const CLI::Validator needs_raw_ids([&ids](const std::string&) { return ids.kind == "raw" ? "" : "needs --ids raw"; },
                                     "");
  command.add_option("--admit-after", ids.admit_after, "The sighting at which a raw id gets its row")
      ->check(CLI::Range(std::int64_t{1}, most))
      ->check(needs_raw_ids);
  command.add_option("--eviction", ids.eviction, "Which raw id gives up its row when a table is full")
      ->check(CLI::IsMember({"least-frequent", "least-recent", "oldest", "none"}))
      ->check(needs_raw_ids);
  command.add_option("--time-to-live", ids.time_to_live, "Steps that a raw id keeps its row unseen; 0 is for ever")
      ->check(CLI::Range(std::int64_t{0}, most))
      ->check(needs_raw_ids);
  command.add_option("--unknown-ids", ids.unknown, "What a raw id without a row gets")
      ->check(CLI::IsMember({"shared-row", "zeros"}))
      ->check(needs_raw_ids);
}

CLI::App& add_train(CLI::App& app, dlrm::TrainOptions& options) {
  CLI::App& command = *app.add_subcommand("train", "Train on a click log and save the model");
  command.add_option("--data", options.data, "Labelled click log, or - for standard input")
      ->required()
      ->type_name("FILE");
  command.add_option("--test", options.test, "Labelled click log on which to print auc=... logloss=...")
      ->type_name("FILE");
  add_log_format(command, options.format);
  command.add_option("--out", options.out, "Model file to write; required without --deltas")->type_name("MODEL");
  CLI::Option* const deltas =
      command.add_option("--deltas", options.deltas, "Folder to write a base and deltas to, while it trains")
          ->type_name("FOLDER");
  command.add_option("--delta-every", options.delta_every, "Steps between deltas; the last step has one too")
      ->check(CLI::Range(std::int64_t{1}, std::int64_t{1} << 40))
      ->needs(deltas);
  command.callback([&options] {
    if (options.out.empty() && options.deltas.empty()) throw CLI::RequiredError("--out");
  });
  add_id_options(command, options.ids);
  command.add_option("--epochs", options.epochs, "Passes over the data")->check(CLI::Range(1, 1'000'000));
  command.add_option("--batch", options.batch, "Rows in a training step, over all ranks")
      ->check(CLI::Range(1, 1'000'000'000));
  command
      .add_option("--optimizer", options.optimizer, "Update rule; with rowwise-adagrad the dense layers use adagrad")
      ->check(CLI::IsMember({"sgd", "adagrad", "rowwise-adagrad", "adam"}));
  command.add_option("--lr,--learning-rate", options.learning_rate, "Learning rate");
  command.add_option("--rows", options.rows, "Rows in each of the 26 tables")
      ->check(CLI::Range(std::int64_t{1}, std::int64_t{1} << 40));
  command.add_option("--width", options.width, "Columns in each table")->check(CLI::Range(1, 65'536));
  command.add_option("--seed", options.seed, "Seed of the initial weights");
  add_threads(command, options.threads);
  command.add_option("--pipeline", options.pipeline, "How steps are run; results do not depend on it")
      ->check(CLI::IsMember({"base", "sparse-dist", "compiled"}));
  command.add_option("--sharding", options.sharding, "How each table is laid over the ranks of dlrm_mpi")
      ->check(CLI::IsMember({"auto", "table", "row", "column", "replicate"}));
  command
      .add_option("--memory-per-rank", options.memory_per_rank,
                  "Most bytes of weights and optimizer state on a rank, such as 4GB or 512MiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE")
      ->default_str("");
  command
      .add_option("--timeout", options.timeout,
                  "Longest wait for another rank, after which the job ends; 0 is for ever")
      ->check(CLI::NonNegativeNumber)
      ->type_name("SECONDS");
  CLI::Option* const checkpoint = command
                                      .add_option("--checkpoint", options.checkpoint,
                                                  "Folder to keep a checkpoint in, and to resume from if it has one")
                                      ->type_name("FOLDER");
  command
      .add_option("--checkpoint-every", options.checkpoint_every,
                  "Steps between checkpoints; the last step has one too")
      ->check(CLI::Range(std::int64_t{1}, std::int64_t{1} << 40))
      ->needs(checkpoint);
  return command;
}

CLI::App& add_import(CLI::App& app, dlrm::ImportOptions& options) {
  CLI::App& command = *app.add_subcommand("import", "Make a model file of a DLRM or DLRM_DCN that TorchRec trained");
  command
      .add_option("--checkpoint", options.checkpoint,
                  "Its state dict: a safetensors file, several, or a folder of them")
      ->required()
      ->type_name("FILE")
      ->default_str("");
  command.add_option("--out", options.out, "Model file to write")->required()->type_name("MODEL");
  command
      .add_option("--dtype", options.dtype,
                  "How to store the tables, by default as the checkpoint does; for quantized ones, their format")
      ->check(CLI::IsMember({"fp32", "fp16", "bf16", "int8", "int4"}));
  command.add_option("--dense-dtype", options.dense_dtype, "How to store the linear layers, all but the last")
      ->check(CLI::IsMember({"fp32", "bf16", "int8"}));
  command.add_option("--layout", options.layout, "Who quantized the tables, if their bytes do not show it")
      ->check(CLI::IsMember({"torchrec", "jagrec"}));
  command.add_option("--dense-shift", options.dense_shift, "The model was trained on ln(max(count + N, 1))")
      ->type_name("N");
  return command;
}

CLI::App& add_predict(CLI::App& app, dlrm::PredictOptions& options) {
  CLI::App& command = *app.add_subcommand("predict", "Print the probability of a click for each row of a log");
  command.add_option("--model", options.model, "Model file, or a folder of deltas for its newest version")
      ->required()
      ->type_name("MODEL");
  command.add_option("--data", options.data, "Click log, with or without labels, or - for standard input")
      ->required()
      ->type_name("FILE");
  add_log_format(command, options.format);
  add_threads(command, options.threads);
  return command;
}

CLI::App& add_graph(CLI::App& app, dlrm::GraphOptions& options) {
  CLI::App& command = *app.add_subcommand("graph", "Print a model's graph");
  command.add_option("--model", options.model, "Model file, or a folder of deltas for its newest version")
      ->required()
      ->type_name("MODEL");
  command.add_flag("--dot", options.dot, "Print it for Graphviz, and not as a table");
  return command;
}

CLI::App& add_compact(CLI::App& app, std::string& folder) {
  CLI::App& command =
      *app.add_subcommand("compact", "Replace a base and its deltas with one base of the newest version");
  command.add_option("folder", folder, "What train was given as --deltas")->required();
  return command;
}

int run(int argc, char** argv, const dlrm::Rank& rank) {
  // `bazel run` starts programs elsewhere, and says here where the user was.
  if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) std::filesystem::current_path(folder);

  CLI::App app("DLRM on Criteo click logs. With no command, runs the whole job on synthetic data.", "dlrm");
  app.option_defaults()->always_capture_default();
  app.require_subcommand(0, 1);
  dlrm::TrainOptions train;
  dlrm::ImportOptions imported;
  dlrm::PredictOptions predict;
  dlrm::GraphOptions graph;
  std::string compacted;
  dlrm::DemoOptions demo;
  app.add_flag("--graph", demo.graph, "With no command, also print the trained model's graph");
  const CLI::App& trains = add_train(app, train);
  const CLI::App& imports = add_import(app, imported);
  const CLI::App& predicts = add_predict(app, predict);
  const CLI::App& prints_graph = add_graph(app, graph);
  const CLI::App& compacts = add_compact(app, compacted);
  const bool is_first = rank.world.rank() == 0;
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return is_first ? app.exit(error) : EXIT_SUCCESS;
  }

  if (trains.parsed()) dlrm::train(train, rank);
  if (is_first && imports.parsed()) dlrm::import_checkpoint(imported, rank.gpu);
  if (is_first && predicts.parsed()) dlrm::predict(predict, rank.gpu);
  if (is_first && prints_graph.parsed()) dlrm::print_graph(graph, rank.gpu);
  if (is_first && compacts.parsed()) dlrm::compact(compacted);
  if (is_first && app.get_subcommands().empty()) dlrm::run_demo(demo, rank.gpu);

  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw std::runtime_error("cannot write to standard output");
  return EXIT_SUCCESS;
}

/// Every rank reports, each in one write: the launcher kills the rest when the first one exits.
int report(const std::exception& error) {
  std::cerr << "dlrm: " + std::string(error.what()) + '\n';
  return EXIT_FAILURE;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return dlrm::run_as_rank([&](const dlrm::Rank& rank) {
      try {
        return run(argc, argv, rank);
      } catch (const std::exception& error) {
        rank.world.abort(error.what());
        return report(error);
      }
    });
  } catch (const std::exception& error) {
    return report(error);
  }
}
