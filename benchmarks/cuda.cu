// Lookups, regrouping and updates on a GPU, beside the bandwidth of a copy. See docs/cuda.md.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <jagrec/graph/trace.hpp>
#include <jagrec/runtime/compile.hpp>
#include <jagrec/sparse.cuh>
#include <jagrec/train/optimizer.hpp>
#include <map>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "benchmarks/cuda_meter.cuh"
#include "benchmarks/workloads.hpp"

namespace benchmarks {
namespace {

using jagrec::Cpu;
using jagrec::Cuda;
using jagrec::DataType;
using jagrec::detail::text;
template <class B>
using Tables = jagrec::EmbeddingBagCollection<B>;
template <class B>
using IdsOn = jagrec::KeyedJaggedTensor<std::int64_t, B>;
template <class B>
using Floats = jagrec::Tensor<float, B>;
template <class B>
using Keyed = jagrec::KeyedTensor<float, B>;

// Percentages of the copy bandwidth. Those of the lookup and the update are for uniform ids.
constexpr int lookup_goal = 85;
constexpr int regroup_goal = 90;
constexpr int update_goal = 50;

constexpr const char* usage = R"(usage: cuda [--tiny] [--batch N]... [--shapes] [lookup] [regroup] [update]
  --tiny    small tables and batches, which only show that it works
  --batch   a batch size to use in place of 2048 and 65536
  --shapes  print the lookups' shapes, for cuda_peers, and stop; it needs no GPU
)";

constexpr const char* legend =
    R"(Bytes are those that the work asks for. A cache may serve them, so a share can pass 100%.
  copy, regroup  each byte read and each byte written
  lookup         ids and offsets, a stored row for each id, and the output
  update         ids and offsets, a gradient row for each id, and a read and a write of each distinct row and its state
An update is all of Optimizer::step: the gradient's check, its one wait, the sort, the sums and the writes.
)";

struct Options {
  bool is_tiny = false;
  bool prints_shapes = false;
  std::vector<Index> batch_sizes;
  std::vector<std::string_view> parts;

  bool has(std::string_view part) const { return parts.empty() || std::ranges::count(parts, part) > 0; }
};

Options parse(const std::vector<std::string_view>& words) {
  Options options;
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == "--tiny") {
      options.is_tiny = true;
    } else if (*word == "--shapes") {
      options.prints_shapes = true;
    } else if (*word == "--batch") {
      const std::string digits(++word == words.end() ? "" : *word);
      char* end = nullptr;
      const Index size = std::strtoll(digits.c_str(), &end, 10);
      if (size < 1 || *end != '\0') throw std::runtime_error("expected a number above 0 after --batch");
      options.batch_sizes.push_back(size);
    } else if (*word == "lookup" || *word == "regroup" || *word == "update") {
      options.parts.push_back(*word);
    } else {
      throw std::runtime_error(text("unknown argument ", *word, '\n', usage));
    }
  }
  if (options.batch_sizes.empty()) {
    options.batch_sizes = options.is_tiny ? std::vector<Index>{4} : std::vector<Index>{2048, 65'536};
  }
  return options;
}

/// Tables, and the formats to time them in.
struct Subject {
  Workload workload;
  std::vector<DataType> formats;
  bool is_updated;
};

/// The CPU's workloads, and one with a few very long bags. The batch size is set later, so serve1 and serve32 are one.
std::vector<Subject> subjects(const Options& options) {
  using enum DataType;
  const std::map<std::string, std::vector<DataType>> formats{{"mlperf", {fp32, fp16, int8, int4}},
                                                             {"onehot16", {fp32}},
                                                             {"onehot64", {fp32}},
                                                             {"serve32", {fp32, int8}},
                                                             {"cached", {fp32, int4}},
                                                             {"skewed", {fp32}}};
  std::vector<Workload> workloads = lookup_workloads();
  workloads.push_back({"skewed", std::vector<Feature>(8, {1'000'000, 64, 2, 10'000, true}), 0});
  std::vector<Subject> all;
  for (Workload& workload : workloads) {
    const auto found = formats.find(workload.name);
    if (found == formats.end()) continue;
    if (workload.name == "serve32") workload.name = "serve";
    for (Feature& feature : workload.features) {
      if (options.is_tiny) feature.rows = std::min<Index>(feature.rows, 50);
    }
    const bool is_updated = workload.name == "mlperf" || workload.name == "onehot16";
    all.push_back({std::move(workload), found->second, is_updated});
  }
  return all;
}

/// A line for each lookup: its name, batch size and formats, whether it is updated, and each table's Feature.
void print_shapes(const Options& options) {
  for (const Subject& subject : subjects(options)) {
    for (const Index batch_size : options.batch_sizes) {
      std::string line = text(subject.workload.name, ' ', batch_size);
      for (const DataType format : subject.formats) line += text(format == subject.formats.front() ? ' ' : ',', format);
      line += subject.is_updated ? " 1" : " 0";
      for (const auto& [rows, width, shortest, longest, is_skewed] : subject.workload.features) {
        line += text(' ', rows, ',', width, ',', shortest, ',', longest, is_skewed ? ",1" : ",0");
      }
      std::puts(line.c_str());
    }
  }
}

/// Batches on the GPU, taken in turn so that no run finds the last one's cold rows in cache, and their mean traffic.
class Rotation {
 public:
  Rotation(const Workload& workload, const jagrec::Keys& keys, bool zipf, Index least_ids, const Cuda& cuda)
      : workload_(workload), zipf_(zipf), ids_(workload.features.size()), distinct_(workload.features.size()) {
    std::mt19937_64 random(1);
    for (Index ids = 0; size() < 2 || (ids < least_ids && size() < 256); ids += batches_.back().values().numel()) {
      const Ids batch = make_batch(workload, keys, zipf, random);
      count(batch);
      batches_.push_back(to(batch, cuda));
    }
  }

  Index size() const { return std::ssize(batches_); }
  const IdsOn<Cuda>& next() { return batches_[turn_++ % batches_.size()]; }

  std::string name(std::string_view part, const std::string& variant) const {
    return text(part, '/', workload_.name, '/', variant, zipf_ ? "/zipf/" : "/uniform/", workload_.batch_size);
  }

  /// Goals are for rows that come from memory.
  std::optional<int> goal(int percent) const {
    return zipf_ || workload_.name == "cached" ? std::nullopt : std::optional(percent);
  }

  Index batch_size() const { return workload_.batch_size; }

  double lookup_bytes(DataType format) const {
    return mean_bytes([&](Index width, Index ids, Index /*distinct*/) {
      return ids * jagrec::detail::row_bytes(format, width) + size() * workload_.batch_size * width * float_bytes;
    });
  }

  double update_bytes(Index state_per_row) const {
    return mean_bytes([&](Index width, Index ids, Index distinct) {
      return (ids * width + 2 * distinct * (width + state_per_row)) * float_bytes;
    });
  }

 private:
  static constexpr Index float_bytes = sizeof(float);

  void count(const Ids& batch) {
    const Index* offsets = batch.offsets().data();
    const std::int64_t* const values = batch.values().data();
    for (std::size_t table = 0; table < ids_.size(); ++table, offsets += workload_.batch_size) {
      std::vector<bool> is_used(workload_.features[table].rows);
      for (Index i = offsets[0]; i < offsets[workload_.batch_size]; ++i) {
        ids_[table] += 1;
        distinct_[table] += is_used[values[i]] ? 0 : 1;
        is_used[values[i]] = true;
      }
    }
  }

  /// A batch's ids and offsets, and its share of `table_bytes(width, ids, distinct)`, which is for all the batches.
  template <class TableBytes>
  double mean_bytes(const TableBytes& table_bytes) const {
    Index bytes = 0;
    for (std::size_t table = 0; table < ids_.size(); ++table) {
      bytes += (ids_[table] + size() * workload_.batch_size) * Index{sizeof(Index)} +
               table_bytes(workload_.features[table].width, ids_[table], distinct_[table]);
    }
    return static_cast<double>(bytes) / static_cast<double>(size());
  }

  Workload workload_;
  bool zipf_;
  std::vector<Index> ids_;       // Of each table, summed over the batches.
  std::vector<Index> distinct_;  // Likewise.
  std::vector<IdsOn<Cuda>> batches_;
  std::size_t turn_ = 0;
};

/// A loss whose gradient by the pooled rows is `gradient`.
template <class B>
struct Projected {
  Tables<B> tables;
  JAGREC_FIELDS(tables)

  Floats<B> operator()(const IdsOn<B>& ids, const Floats<B>& gradient) const {
    return jagrec::sum(jagrec::dot(tables(ids).values(), gradient));
  }
};

template <class B>
jagrec::Differentiated<B> differentiate_projected(const Tables<B>& tables, const IdsOn<B>& ids,
                                                  const Floats<B>& gradient) {
  using namespace jagrec::detail;
  const auto rules = jagrec::GradientRules<B>().template add<EmbeddingBagLookup, Dot, Reduce<Reducer::sum>>();
  return jagrec::differentiate(jagrec::trace(Projected<B>{tables}, ids, gradient), rules);
}

template <class B>
struct RegroupForward {
  jagrec::KTRegroupAsDict<B> regroup;
  std::vector<Keyed<B>> inputs;
  JAGREC_FIELDS(regroup, inputs)

  jagrec::Dict<Floats<B>> operator()() const { return regroup(inputs); }
};

/// The node that `differentiate` adds for a regroup, without the loss that it would need around it.
template <class B>
struct RegroupBackward {
  jagrec::detail::ColumnPlan plan;
  std::vector<Floats<B>> gradients;
  JAGREC_FIELDS(plan, gradients)

  std::vector<Floats<B>> operator()() const {
    return jagrec::detail::typed<float>(call(jagrec::detail::ScatterColumns{plan}, gradients));
  }
};

/// 2 inputs of 128 keys, with widths from 16 to 128, shuffled into 2 groups.
jagrec::detail::Regroup::Attributes regroup_workload() {
  std::mt19937_64 random(0);
  jagrec::detail::Regroup::Attributes workload;
  std::vector<std::string> keys;
  for (int input = 0; input < 2; ++input) {
    std::vector<Index> widths(128);
    for (Index& width : widths) {
      width = 16 * static_cast<Index>(1 + random() % 8);
      keys.push_back(std::to_string(keys.size()));
    }
    workload.inputs.push_back(jagrec::detail::ColumnLayout({std::vector(keys.end() - 128, keys.end()), widths, 1}));
  }
  std::shuffle(keys.begin(), keys.end(), random);
  workload.groups = {{"first", std::vector(keys.begin(), keys.begin() + 128)},
                     {"second", std::vector(keys.begin() + 128, keys.end())}};
  return workload;
}

class Suite {
 public:
  explicit Suite(Options options)
      : options_(std::move(options)), meter_(cuda_, options_.is_tiny ? 1 << 16 : 1 << 30, options_.is_tiny ? 1 : 15) {}

  void run() const {
    for (const Subject& subject : subjects(options_)) {
      const bool updates = options_.has("update") && subject.is_updated;
      if (options_.has("lookup") || updates) time_tables(subject, updates);
    }
    for (const Index batch_size : options_.batch_sizes) {
      if (options_.has("regroup")) time_regroup(batch_size);
    }
  }

 private:
  void time_tables(const Subject& subject, bool updates) const {
    const auto make = [&](DataType format) {
      return jagrec::materialize(Tables<Cuda>::deferred(table_configs(subject.workload, format)), cuda_);
    };
    const Tables<Cuda> fp32_tables = make(DataType::fp32);
    std::vector<Rotation> rotations;
    for (const Index batch_size : options_.batch_sizes) {
      const Workload sized{subject.workload.name, subject.workload.features, batch_size};
      for (const bool zipf : {true, false}) {
        rotations.emplace_back(sized, fp32_tables.output_keys(), zipf, options_.is_tiny ? 0 : 8'000'000, cuda_);
      }
    }
    for (const DataType format : subject.formats) {
      if (options_.has("lookup")) time_lookups(format == DataType::fp32 ? fp32_tables : make(format), rotations);
    }
    if (updates) {
      time_updates(fp32_tables, "sgd", jagrec::Sgd{}, 0, rotations);
      time_updates(fp32_tables, "rowwise_adagrad", jagrec::RowWiseAdagrad{}, 1, rotations);
    }
  }

  void time_lookups(const Tables<Cuda>& tables, std::vector<Rotation>& rotations) const {
    const DataType format = tables.embedding_bag_configs().front().data_type;
    const jagrec::Program<Cuda> program = jagrec::compile(jagrec::trace(tables, rotations.front().next()));
    const Tables<Cpu> reference = to(tables, Cpu{});
    for (Rotation& rotation : rotations) {
      const IdsOn<Cuda>& example = rotation.next();
      expect_agreement(rotation.name("lookup", text(format)), program.run<Keyed<Cuda>>(example),
                       reference(to(example, Cpu{})));
      jagrec::Workspace<Cuda> workspace;
      const double time =
          meter_.seconds(calls_for(rotation.size()), [&] { program.run<Keyed<Cuda>>(workspace, rotation.next()); });
      meter_.report(rotation.name("lookup", text(format)), time, rotation.lookup_bytes(format),
                    rotation.goal(lookup_goal));
    }
  }

  /// A table's gradient only refers to the batch and to the output's gradient, so the step is all of its backward pass.
  void time_updates(const Tables<Cuda>& tables, const std::string& name, const jagrec::UpdateRule& rule,
                    Index state_per_row, std::vector<Rotation>& rotations) const {
    const Index width = tables(rotations.front().next()).values().size(1);
    for (Rotation& rotation : rotations) {
      const Floats<Cuda> gradient = to(random_floats({rotation.batch_size(), width}), cuda_);
      const auto program = differentiate_projected(tables, rotation.next(), gradient);
      if (&rotation == &rotations.end()[-2]) {
        check_update(rotation.name("update", name), tables, program, rule, rotation.next(), gradient);
      }
      jagrec::Optimizer<Cuda> optimizer(rule, rule);
      jagrec::Workspace<Cuda> workspace;
      jagrec::Gradients<Cuda> gradients;
      const double time = meter_.seconds(
          1, [&] { optimizer.step(gradients); },
          [&] { gradients = program.run<Floats<Cuda>>(workspace, rotation.next(), gradient).gradients; });
      meter_.report(rotation.name("update", name), time, rotation.update_bytes(state_per_row),
                    rotation.goal(update_goal));
    }
  }

  /// It copies the tables to the host twice, so only the last batch size's Zipf ids are checked.
  static void check_update(const std::string& name, const Tables<Cuda>& tables,
                           const jagrec::Differentiated<Cuda>& program, const jagrec::UpdateRule& rule,
                           const IdsOn<Cuda>& ids, const Floats<Cuda>& gradient) {
    const auto [host_tables, host_ids, host_gradient] = jagrec::to(std::tuple(tables, ids, gradient), Cpu{});
    const auto reference = differentiate_projected(host_tables, host_ids, host_gradient);
    jagrec::Optimizer<>(rule, rule).step(reference.run<Floats<Cpu>>(host_ids, host_gradient).gradients);
    jagrec::Optimizer<Cuda>(rule, rule).step(program.run<Floats<Cuda>>(ids, gradient).gradients);
    expect_agreement(name, tables, host_tables);
  }

  void time_regroup(Index batch_size) const {
    const jagrec::detail::Regroup op(regroup_workload());
    std::vector<Keyed<Cuda>> inputs;
    std::vector<Floats<Cuda>> gradients;
    double bytes = 0;
    for (const jagrec::detail::ColumnLayout& layout : op.attributes().inputs) {
      const auto values = to(random_floats({batch_size, layout.total_width()}), cuda_);
      inputs.emplace_back(layout.keys(), layout.widths(), values);
      bytes += 2 * static_cast<double>(values.type().bytes());
    }
    for (const Index width : op.plan().output_widths)
      gradients.push_back(to(random_floats({batch_size, width}), cuda_));

    jagrec::Workspace<Cuda> workspace;
    const auto time = [&](const char* direction, const auto& model) {
      const std::string name = text("regroup/", direction, '/', batch_size);
      const auto program = jagrec::compile(jagrec::trace(model));
      const auto run = [&] { return program.template run<decltype(model())>(workspace); };
      expect_agreement(name, run(), jagrec::to(model, Cpu{})());
      meter_.report(name, meter_.seconds(calls_for(1), [&] { run(); }), bytes, regroup_goal);
    };
    time("forward", RegroupForward<Cuda>{jagrec::KTRegroupAsDict<Cuda>(op.attributes().groups), inputs});
    time("backward", RegroupBackward<Cuda>{op.plan(), gradients});
  }

  /// Whole turns of a rotation, and enough calls to hide the latency of the first.
  Index calls_for(Index batches) const { return options_.is_tiny ? 1 : (20 + batches - 1) / batches * batches; }

  Options options_;
  Cuda cuda_{jagrec::CudaOptions{}};
  Meter meter_;
};

void run(const Options& options) {
  if (options.prints_shapes) return print_shapes(options);
  print_card();
  std::puts(legend);
  Suite(options).run();
}

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  try {
    benchmarks::run(benchmarks::parse({argv + 1, argv + argc}));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
