#include "examples/dlrm_cli/commands.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <jagrec/jagrec.hpp>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "examples/dlrm_cli/backend.hpp"
#include "examples/dlrm_cli/click_model.hpp"
#include "examples/dlrm_cli/progress.hpp"
#include "examples/dlrm_cli/synthetic_log.hpp"

namespace dlrm {
namespace {

namespace fs = std::filesystem;
using jagrec::Cpu;
using Model = jagrec::Exported<Backend>;

std::string name_of(const std::string& data) { return data == "-" ? "standard input" : data; }

jagrec::CriteoReader open_log(const std::string& data, const jagrec::CriteoOptions& options) {
  return data == "-" ? jagrec::CriteoReader(std::cin, name_of(data), options) : jagrec::CriteoReader(data, options);
}

/// False for standard input and other pipes.
bool can_be_read_twice(const std::string& data) { return data != "-" && !fs::is_other(data); }

[[noreturn]] void reject_empty(const std::string& data) {
  throw std::runtime_error(name_of(data) + ": expected rows of a click log, got none");
}

/// Finds now what would otherwise spoil the run after all its training.
void check_before_training(const TrainOptions& options) {
  if (options.epochs > 1 && !can_be_read_twice(options.data)) {
    throw std::runtime_error(name_of(options.data) + " can be read only once: use --epochs 1, or a file");
  }
  if (options.data == "-" && options.test == "-")
    throw std::runtime_error("--data and --test cannot both be standard input");
  if (fs::is_directory(options.out) || fs::is_other(options.out)) {
    throw std::runtime_error(options.out + ": expected --out to name a regular file");
  }
  if (const fs::path folder = fs::absolute(options.out).parent_path(); ::access((folder / "").c_str(), W_OK) != 0) {
    throw std::runtime_error(options.out + ": cannot write in " + folder.string());
  }
  for (const std::string& input : {options.data, options.test}) {
    if (std::error_code missing; fs::equivalent(input, options.out, missing)) {
      throw std::runtime_error(options.out + ": --out would overwrite the data");
    }
  }
  if (!options.test.empty() && can_be_read_twice(options.test)) {
    jagrec::CriteoReader test = open_log(options.test, {});
    if (!test.next()) reject_empty(options.test);
    while (test.next()) continue;
  }
}

jagrec::Optimizer<Backend> make_optimizer(const TrainOptions& options) {
  const float rate = options.learning_rate;
  if (options.optimizer == "sgd") return jagrec::Sgd{rate};
  if (options.optimizer == "adam") return jagrec::Adam{rate};
  if (options.optimizer == "rowwise-adagrad") return {jagrec::Adagrad{rate}, jagrec::RowWiseAdagrad{rate}};
  return jagrec::Adagrad{rate};
}

/// Trains a new model, and returns it ready to save.
Model fit(const TrainOptions& options, const Cpu& cpu, const Backend& backend) {
  const ClickModel<Backend> model = make_click_model({options.rows, options.width, options.seed}, backend);
  jagrec::TrainPipeline pipeline(ClickLoss<Backend>{model}, make_optimizer(options));
  std::optional<Model> exported;  // It shares the weights, so follows their training.
  for (int epoch = 1; epoch <= options.epochs; ++epoch) {
    jagrec::CriteoReader log = open_log(options.data, {.batch_size = options.batch, .backend = cpu});
    Progress progress(epoch);
    while (const auto batch = log.next()) {
      if (!exported) exported = jagrec::trace(model, to(batch->dense, backend), to(batch->ids, backend));
      progress.add(batch->labels.numel(), pipeline.step(*batch).item());
    }
    if (!progress.finish()) break;
  }
  if (!exported) reject_empty(options.data);
  return *exported;
}

Model load(const std::string& path, const Backend& backend) {
  return jagrec::load<Backend>(path, {.backend = backend});
}

/// Calls `use(batch, probabilities)` for each batch of a log.
template <class Use>
void score(const Model& model, jagrec::CriteoReader log, const Backend& backend, const Use& use) {
  const jagrec::Program<Backend> program = jagrec::compile(model);
  jagrec::Workspace<Backend> workspace;
  while (const auto batch = log.next()) {
    const std::vector<float> probabilities =
        program.run<Floats<Backend>>(workspace, to(batch->dense, backend), to(batch->ids, backend)).to_vector();
    if (std::ranges::any_of(probabilities, [](float probability) { return std::isnan(probability); })) {
      throw std::runtime_error("the model gives NaN: its training diverged, so train it again with a lower --lr");
    }
    use(*batch, probabilities);
  }
}

/// Prints the metrics of a labelled log, and returns its scores.
std::vector<float> evaluate(const Model& model, const std::string& data, const Cpu& cpu, const Backend& backend) {
  std::vector<float> scores;
  std::vector<float> labels;
  score(model, open_log(data, {.backend = cpu}), backend,
        [&](const jagrec::CriteoBatch<>& batch, const std::vector<float>& probabilities) {
          scores.insert(scores.end(), probabilities.begin(), probabilities.end());
          labels.insert(labels.end(), batch.labels.data(), batch.labels.data() + batch.labels.numel());
        });
  if (labels.empty()) reject_empty(data);
  const bool has_both_labels = std::ranges::min(labels) != std::ranges::max(labels);
  if (!has_both_labels) std::cerr << name_of(data) << ": every row has the same label, so there is no AUC\n";
  std::printf("auc=%.4f logloss=%.4f\n",
              has_both_labels ? jagrec::auc(scores, labels) : std::numeric_limits<double>::quiet_NaN(),
              jagrec::log_loss(scores, labels));
  return scores;
}

class TemporaryFolder {
 public:
  TemporaryFolder() : path_((fs::temp_directory_path() / "dlrm-XXXXXX").string()) {
    if (::mkdtemp(path_.data()) == nullptr) throw std::system_error(errno, std::generic_category(), path_);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  std::string file(const std::string& name) const { return path_ + '/' + name; }

 private:
  std::string path_;
};

}  // namespace

void train(const TrainOptions& options) {
  const Cpu cpu({.threads = options.threads});
  const Backend backend = make_backend(cpu);
  check_before_training(options);
  const Model model = fit(options, cpu, backend);
  jagrec::save(model, options.out);
  std::cerr << "saved " << options.out << '\n';
  if (!options.test.empty()) evaluate(model, options.test, cpu, backend);
}

void predict(const PredictOptions& options) {
  const Cpu cpu({.threads = options.threads});
  const Backend backend = make_backend(cpu);
  bool has_rows = false;
  score(load(options.model, backend), open_log(options.data, {.labels = false, .backend = cpu}), backend,
        [&](const jagrec::CriteoBatch<>& /*batch*/, const std::vector<float>& probabilities) {
          has_rows = true;
          for (const float probability : probabilities) std::printf("%.9g\n", probability);  // Every digit of a float.
        });
  if (!has_rows) std::cerr << name_of(options.data) << ": no rows to score\n";
}

void print_graph(const GraphOptions& options) {
  const jagrec::Graph graph = load(options.model, make_backend({})).graph();
  options.dot ? std::cout << jagrec::to_dot(graph) : std::cout << graph << '\n';
}

void run_demo() {
  constexpr int training_rows = 100'000;
  constexpr int test_rows = 10'000;
  const Backend backend = make_backend({});
  const TemporaryFolder folder;
  const TrainOptions options{
      .data = folder.file("train.tsv"), .test = folder.file("test.tsv"), .out = folder.file("dlrm.safetensors")};
  std::cout << "Training DLRM on a synthetic click log: " << training_rows << " made-up rows with a planted signal.\n"
            << "For real data, see dlrm train --help.\n"
            << std::flush;
  write_synthetic_log(options.data, training_rows, 1);
  write_synthetic_log(options.test, test_rows, 2);
  const Model trained = fit(options, {}, backend);

  std::cout << '\n' << trained.graph() << "\n\nOn " << test_rows << " other synthetic rows:\n";
  const std::vector<float> scores = evaluate(trained, options.test, {}, backend);
  jagrec::save(trained, options.out);
  std::cout << "Saved (" << fs::file_size(options.out) / 1'000'000 << " MB) and reloaded:\n";
  if (evaluate(load(options.out, backend), options.test, {}, backend) != scores) {
    throw std::runtime_error("the reloaded model gives other scores");
  }
  std::cout << "The reloaded model gives the same scores.\n";
}

}  // namespace dlrm
