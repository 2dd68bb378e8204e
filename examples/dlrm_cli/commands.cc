#include "examples/dlrm_cli/commands.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <jagrec/jagrec.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "examples/dlrm_cli/backend.hpp"
#include "examples/dlrm_cli/click_model.hpp"
#include "examples/dlrm_cli/epochs.hpp"
#include "examples/dlrm_cli/log.hpp"
#include "examples/dlrm_cli/scoring.hpp"
#include "examples/dlrm_cli/synthetic_log.hpp"
#include "examples/dlrm_cli/torchrec_checkpoint.hpp"

namespace dlrm {
namespace {

namespace fs = std::filesystem;
using jagrec::Cpu;
using Model = jagrec::Exported<Backend>;

/// Makes it if it is missing.
void expect_writable_folder(const fs::path& folder, const std::string& flag) {
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  if (::access((folder / "").c_str(), W_OK) != 0) {
    throw std::runtime_error(folder.string() + ": expected " + flag + " to name a folder that can be written in");
  }
}

/// Throws unless a file can be written at `out` without harming `inputs`, which are `what`.
void check_out(const std::string& out, const std::vector<std::string>& inputs, const std::string& what) {
  if (fs::is_directory(out) || fs::is_other(out))
    throw std::runtime_error(out + ": expected --out to name a regular file");
  const fs::path folder = fs::absolute(out).parent_path();
  if (::access((folder / "").c_str(), W_OK) != 0)
    throw std::runtime_error(out + ": cannot write in " + folder.string());
  const auto is_harmed = [&](const std::string& input) {
    std::error_code missing;
    return fs::equivalent(input, out, missing) || fs::equivalent(input, folder, missing);
  };
  if (std::any_of(inputs.begin(), inputs.end(), is_harmed))
    throw std::runtime_error(out + ": --out would overwrite " + what);
}

/// Finds now what would otherwise spoil the run after all its training.
void check_before_training(const TrainOptions& options) {
  if (options.epochs > 1 && !can_be_read_twice(options.data)) {
    throw std::runtime_error(name_of(options.data) + " can be read only once: use --epochs 1, or a file");
  }
  if (options.data == "-" && options.test == "-")
    throw std::runtime_error("--data and --test cannot both be standard input");
  if (!options.deltas.empty()) expect_writable_folder(options.deltas, "--deltas");
  if (!options.out.empty()) check_out(options.out, {options.data, options.test}, "the data");
  if (!options.checkpoint.empty()) expect_writable_folder(options.checkpoint, "--checkpoint");
  if (!options.test.empty() && can_be_read_twice(options.test)) {
    DealtLog test(options.test, options.format, {}, {});
    while (test.next()) continue;
  }
}

jagrec::UpdateRule table_rule(const TrainOptions& options) {
  const float rate = options.learning_rate;
  if (options.optimizer == "sgd") return jagrec::Sgd{rate};
  if (options.optimizer == "adam") return jagrec::Adam{rate};
  if (options.optimizer == "rowwise-adagrad") return jagrec::RowWiseAdagrad{rate};
  return jagrec::Adagrad{rate};
}

jagrec::Optimizer<Backend> make_optimizer(const TrainOptions& options) {
  if (options.optimizer != "rowwise-adagrad") return table_rule(options);
  return {jagrec::Adagrad{options.learning_rate}, table_rule(options)};
}

std::optional<jagrec::IdPolicy> id_policy(const TrainOptions& options) {
  const IdOptions& ids = options.ids;
  if (ids.kind != "raw") return std::nullopt;
  jagrec::IdPolicy policy{.admit_after = ids.admit_after, .time_to_live = ids.time_to_live, .seed = options.seed};
  if (ids.unknown == "zeros") policy.unknown_ids = jagrec::UnknownIds::zeros;
  if (ids.eviction == "least-recent") policy.eviction = jagrec::Eviction::least_recent;
  if (ids.eviction == "oldest") policy.eviction = jagrec::Eviction::oldest;
  if (ids.eviction == "none") policy.eviction = jagrec::Eviction::none;
  return policy;
}

jagrec::PlannerOptions planner_options(const TrainOptions& options, int ranks) {
  jagrec::PlannerOptions planner{.memory_per_rank = options.memory_per_rank,
                                 .rule = table_rule(options),
                                 .batch_size = (options.batch + ranks - 1) / ranks};
  if (options.sharding == "table") planner.type = jagrec::ShardingType::table_wise;
  if (options.sharding == "row") planner.type = jagrec::ShardingType::row_wise;
  if (options.sharding == "column") planner.type = jagrec::ShardingType::column_wise;
  if (options.sharding == "replicate") planner.type = jagrec::ShardingType::replicated;
  return planner;
}

template <class Net>
Model trace_model(const ClickModel<Backend, Net>& model, const Backend& backend) {
  const Batch example = make_batch({}, {}, {}, {});
  return jagrec::trace(model, to(example.dense, backend), to(example.ids, backend));
}

struct Trained {
  /// Its tables are deferred: the sharding holds the weights.
  Model model;
  jagrec::Sharding<Backend> sharding;
};

/// Collective. Trains a new model. One process is a job of one rank.
Trained fit(const TrainOptions& options, const Cpu& cpu, const Backend& backend, const jagrec::Communicator& world) {
  const ClickLoss<Backend> loss{
      make_click_model({options.rows, options.width, options.seed, id_policy(options)}, backend)};
  const jagrec::Sharding<Backend> sharding(loss.model, world, planner_options(options, world.size()), backend);
  if (world.size() > 1 && world.rank() == 0) std::cerr << sharding.plan() << '\n';

  const Model traced = trace_model(loss.model, backend);
  Publisher publisher(traced, sharding, options);
  const jagrec::PipelineOptions<Backend> sharded{.sharding = sharding};
  if (options.pipeline == "sparse-dist") {
    run_epochs(jagrec::SparseDistPipeline(loss, make_optimizer(options), sharded), publisher, options, cpu, world);
  } else if (options.pipeline == "compiled") {
    run_epochs(jagrec::CompiledPipeline(loss, make_optimizer(options), sharded), publisher, options, cpu, world);
  } else {
    run_epochs(jagrec::TrainPipeline(loss, make_optimizer(options), sharded), publisher, options, cpu, world);
  }
  return {traced, sharding};
}

jagrec::DataType format_named(const std::string& name) {
  if (name == "fp16") return jagrec::DataType::fp16;
  if (name == "bf16") return jagrec::DataType::bf16;
  if (name == "int8") return jagrec::DataType::int8;
  return name == "int4" ? jagrec::DataType::int4 : jagrec::DataType::fp32;
}

std::optional<jagrec::RowLayout> layout_named(std::string_view name) {
  if (name.empty()) return std::nullopt;
  return name == "torchrec" ? jagrec::RowLayout::torchrec : jagrec::RowLayout::jagrec;
}

Model model_of(const TorchRecCheckpoint& checkpoint, const ImportOptions& options, const Backend& backend) {
  const auto format = options.dtype.empty() ? std::nullopt : std::optional(format_named(options.dtype));
  const auto bags = checkpoint.tables(format, backend);
  const auto fill = [&]<class Net>(Net net) {
    checkpoint.load_into(net, backend, layout_named(options.layout));
    if (format) net = jagrec::quantize(net, *format);
    // Shards do not say how many rows the whole had, so only the user can notice that the last is missing.
    std::cerr << "rows of the tables:";
    for (const jagrec::EmbeddingBagConfig& table : bags.embedding_bag_configs())
      std::cerr << ' ' << table.num_embeddings;
    std::cerr << '\n';
    return trace_model(ClickModel<Backend, Net>{hash_into(bags), std::nullopt, net, options.dense_shift}, backend);
  };
  if (!checkpoint.has_cross_net()) return fill(jagrec::DLRM<Backend>(bags, checkpoint.config(), backend));
  return fill(jagrec::DLRM_DCN<Backend>(bags, checkpoint.config(), checkpoint.cross_net(), backend));
}

template <class B>
jagrec::Exported<B> with_dense_format(const jagrec::Exported<B>& model, const std::string& name) {
  if (name == "fp32") return model;
  if constexpr (std::same_as<B, jagrec::Cpu>) {
    return jagrec::quantize_dense(model, format_named(name));
  } else {
    throw std::runtime_error("--dense-dtype " + name + " is for serving on a CPU: import with //examples:dlrm");
  }
}

/// The weights are copied, so that a file that is overwritten while a log is being scored changes nothing.
Model load(const std::string& path, const Backend& backend) {
  return jagrec::load<Backend>(path, {.copy_weights = true, .backend = backend});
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

void train(const TrainOptions& options, const Rank& rank) {
  const jagrec::Communicator& world = rank.world;
  if (options.timeout != 0) world.set_timeout(std::chrono::duration<double>(options.timeout));
  const Cpu cpu({.threads = options.threads});
  const Backend backend = make_backend(cpu, rank.gpu);
  if (world.rank() == 0) check_before_training(options);
  const auto [model, sharding] = fit(options, cpu, backend, world);
  if (!options.out.empty()) jagrec::save(model, sharding, options.out);
  if (!options.out.empty() && world.rank() == 0) std::cerr << "saved " << options.out << '\n';
  if (!options.test.empty())
    evaluate(Scorer(sharding.apply(model), backend, world), options.test, options.format, cpu, world);
}

void import_checkpoint(const ImportOptions& options, int gpu) {
  if (!std::isfinite(options.dense_shift)) throw std::runtime_error("expected --dense-shift to be a finite number");
  check_out(options.out, options.checkpoint, "or join the checkpoint's files");
  const std::vector<fs::path> files(options.checkpoint.begin(), options.checkpoint.end());
  const auto tensors = jagrec::read_state_dict(files);
  const Backend backend = make_backend({}, gpu);
  const Model model = [&] {
    try {
      return with_dense_format(model_of(TorchRecCheckpoint(tensors), options, backend), options.dense_dtype);
    } catch (const std::exception& error) {
      throw std::runtime_error(options.checkpoint.front() + ": " +
                               with_flag(error.what(), "StateDictOptions::layout", "--layout"));
    }
  }();
  jagrec::save(model, options.out);
  std::cerr << "saved " << options.out << '\n';
}

void predict(const PredictOptions& options, int gpu) {
  const Cpu cpu({.threads = options.threads});
  const Backend backend = make_backend(cpu, gpu);
  Scorer score(load(options.model, backend), backend);
  Log log(options.data, options.format, {.labels = false, .backend = cpu});
  bool has_rows = false;
  while (const auto batch = log.next()) {
    has_rows = true;
    for (const float probability : score(*batch)) std::printf("%.9g\n", probability);  // Every digit of a float.
  }
  if (!has_rows) std::cerr << name_of(options.data) << ": no rows to score\n";
}

void print_graph(const GraphOptions& options, int gpu) {
  const jagrec::Graph graph = jagrec::load<Backend>(options.model, {.backend = make_backend({}, gpu)}).graph();
  options.dot ? std::cout << jagrec::to_dot(graph) : std::cout << graph << '\n';
}

void compact(const std::string& folder) {
  const jagrec::Index version = jagrec::compact(folder);
  std::cerr << folder << " now has one base, of version " << version << '\n';
}

void run_demo(const DemoOptions& demo, int gpu) {
  constexpr int training_rows = 100'000;
  constexpr int test_rows = 10'000;
  const Backend backend = make_backend({}, gpu);
  const TemporaryFolder folder;
  const TrainOptions options{
      .data = folder.file("train.tsv"), .test = folder.file("test.tsv"), .out = folder.file("dlrm.safetensors")};
  std::cout << "Training DLRM on a synthetic click log: " << training_rows << " made-up rows with a planted signal.\n"
            << "For real data, see dlrm train --help.\n"
            << std::flush;
  write_synthetic_log(options.data, training_rows, 1);
  write_synthetic_log(options.test, test_rows, 2);
  const auto [model, sharding] = fit(options, {}, backend, {});
  const Model trained = sharding.apply(model);

  std::cout << "\nThe model has " << options.rows << " rows of " << options.width
            << " numbers in each of its 26 tables. Its graph has " << trained.graph().nodes().size() << " ops";
  if (demo.graph) {
    std::cout << ":\n" << trained.graph() << '\n';
  } else {
    std::cout << ", which --graph prints.\n";
  }
  std::cout << "\nOn " << test_rows << " other synthetic rows:\n";
  const std::vector<float> scores = evaluate(Scorer(trained, backend), options.test, {}, {});
  jagrec::save(trained, options.out);
  std::cout << "Saved (" << fs::file_size(options.out) / 1'000'000 << " MB) and reloaded:\n";
  if (evaluate(Scorer(load(options.out, backend), backend), options.test, {}, {}) != scores) {
    throw std::runtime_error("the reloaded model gives other scores");
  }
  std::cout << "The reloaded model gives the same scores.\n";
}

}  // namespace dlrm
