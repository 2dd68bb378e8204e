// How the time and memory of each step grow with a model or a batch, and what a 3 GB model costs to save, map and
// quantize.
//
// usage: scaling tenfold|hundredfold|large FOLDER_FOR_A_MODEL_FILE

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <jagrec/jagrec.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace {

using namespace jagrec;
using detail::text;

/// A field of /proc/self/status.
double megabytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stod(line.substr(field.size() + 1)) * 1024 / 1e6;
  }
  detail::fail("scaling", "found no ", field, " in /proc/self/status");
}

/// Prints the least CPU and wall time of `runs` calls, and how far the first raised the peak resident memory.
void measure(const std::string& name, int runs, detail::FunctionRef<void()> step) {
  ::malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << '5';  // Resets the peak.
  const double resident = megabytes("VmRSS");
  double peak = 0;
  std::vector<double> cpu;
  std::vector<double> wall;
  for (int run = 0; run < runs; ++run) {
    const auto wall_start = std::chrono::steady_clock::now();
    const std::clock_t cpu_start = std::clock();
    step();
    cpu.push_back(1e3 * static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC);
    wall.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - wall_start).count());
    if (run == 0) peak = megabytes("VmHWM") - resident;
  }
  std::printf("%-44s cpu %10.3f ms   wall %10.3f ms   peak %8.1f MB\n", name.c_str(), std::ranges::min(cpu),
              std::ranges::min(wall), peak);
}

double header_megabytes(const std::filesystem::path& file) {
  std::uint64_t bytes = 0;
  std::ifstream(file, std::ios::binary).read(reinterpret_cast<char*>(&bytes), sizeof bytes);
  return static_cast<double>(bytes) / 1e6;
}

template <class B>
using Batches = std::vector<KeyedJaggedTensor<Index, B>>;

/// Collections with a batch each or one for all, one regroup of all their features, and a chain of layers.
template <class B>
struct Model {
  std::vector<EmbeddingBagCollection<B>> collections;
  KTRegroupAsDict<B> regroup;
  MLP<B> layers;
  JAGREC_FIELDS(collections, regroup, layers)

  Tensor<float, B> operator()(const Batches<B>& batches) const {
    std::vector<KeyedTensor<float, B>> pooled;
    pooled.reserve(collections.size());
    for (const auto& bags : collections) pooled.push_back(bags(batches[pooled.size() % batches.size()]));
    return mean(layers(regroup(pooled)["all"]));
  }
};

struct Sizes {
  Index collections = 1;
  Index tables = 26;  // In each collection, and each with a key of its own.
  Index rows = 100;
  Index width = 16;
  Index layers = 2;  // Of two nodes each.
  Index samples = 8;
  bool shares_batch = false;
  bool is_variable = false;
};

std::string key_of(Index collection, Index table) { return text("feature_", collection, '_', table); }

Model<Cpu> make_model(const Sizes& sizes) {
  std::vector<EmbeddingBagCollection<>> collections;
  std::vector<std::string> keys;
  for (Index collection = 0; collection < sizes.collections; ++collection) {
    std::vector<EmbeddingBagConfig> tables;
    for (Index table = 0; table < sizes.tables; ++table) {
      keys.push_back(key_of(collection, table));
      tables.push_back({text("table_", table), sizes.rows, sizes.width, {keys.back()}});
    }
    collections.emplace_back(std::move(tables));
  }
  std::ranges::reverse(keys);
  return {std::move(collections),
          {{"all", keys}},
          MLP<>(std::ssize(keys) * sizes.width, std::vector<Index>(sizes.layers, 16))};
}

/// Four ids in each bag, and hints with names of their own for each batch.
Batches<Cpu> make_batches(const Sizes& sizes) {
  const std::vector<Index> lengths(sizes.tables * sizes.samples, 4);
  std::vector<Index> ids(4 * lengths.size());
  for (Index i = 0; i < std::ssize(ids); ++i) ids[i] = i * 7919 % sizes.rows;
  Batches<Cpu> batches;
  for (Index collection = 0; collection < sizes.collections; ++collection) {
    std::vector<std::string> keys(sizes.tables);
    for (Index table = 0; table < sizes.tables; ++table) keys[table] = key_of(collection, table);
    batches.push_back(mark_dynamic(KeyedJaggedTensor<Index>::from_lengths(keys, ids, lengths),
                                   {.samples{"batch"}, .values{text("ids_", collection)}}));
  }
  if (!sizes.shares_batch) return batches;
  const auto shared = KeyedJaggedTensor<Index>::concat(batches);
  return {sizes.is_variable ? shared.deduplicate() : shared};
}

void measure_steps(const std::string& name, const Sizes& sizes, const std::filesystem::path& file) {
  const auto step = [&](std::string_view what, detail::FunctionRef<void()> action) {
    measure(text(name, ' ', what), 3, action);
  };
  std::optional<Model<Cpu>> model;
  std::optional<Exported<>> traced;
  std::optional<Exported<>> loaded;
  std::optional<Program<>> program;
  std::optional<Differentiated<>> backward;
  Batches<Cpu> batches;
  Workspace<> workspace;
  step("construct", [&] {
    model.emplace(make_model(sizes));
    batches = make_batches(sizes);
  });
  step("untraced", [&] { (*model)(batches); });
  step("trace", [&] { traced.emplace(trace(*model, batches)); });
  step("save", [&] { save(*traced, file); });
  std::printf("%-44s %.3f MB\n", text(name, " header").c_str(), header_megabytes(file));
  step("load", [&] { loaded.emplace(load(file)); });
  step("compile", [&] { program.emplace(compile(*loaded)); });
  step("differentiate", [&] { backward.emplace(differentiate(*loaded)); });
  step("run", [&] { program->run<Tensor<float>>(workspace, batches); });
  step("gradients", [&] { backward->run<Tensor<float>>(workspace, batches); });
}

/// A loss that reads each entry of `to_dict()`, of a batch or a KeyedTensor with trained weights.
template <class B>
struct EachKey {
  Tensor<float, B> scale{1};
  JAGREC_FIELDS(scale)

  Tensor<float, B> operator()(const KeyedJaggedTensor<Index, B>& ids) const {
    const auto features = ids.with_weights(ids.weights() * scale).to_dict();
    Tensor<float, B> loss = sum(scale);
    for (const auto& bags : features.values()) loss = loss + sum(bags.weights());
    return loss;
  }

  Tensor<float, B> operator()(const KeyedTensor<float, B>& keyed) const {
    const KeyedTensor<float, B> scaled(keyed.keys(), keyed.length_per_key(), keyed.values() * scale, keyed.key_dim());
    Tensor<float, B> loss = sum(scale);
    for (const auto& matrix : scaled.to_dict().values()) loss = loss + sum(matrix);
    return loss;
  }
};

template <class Keyed>
void measure_each_key(const std::string& name, const Keyed& keyed) {
  measure(name + " operator[]", 3, [&] {
    for (const std::string& key : keyed.keys()) keyed[key];
  });
  std::optional<Exported<>> traced;
  std::optional<Program<>> program;
  std::optional<Differentiated<>> backward;
  Workspace<> workspace;
  measure(name + " trace to_dict", 3, [&] { traced.emplace(trace(EachKey<Cpu>{}, keyed)); });
  measure(name + " compile", 3, [&] { program.emplace(compile(*traced)); });
  measure(name + " differentiate", 3, [&] { backward.emplace(differentiate(*traced)); });
  measure(name + " run", 3, [&] { program->run<Tensor<float>>(workspace, keyed); });
  measure(name + " gradients", 3, [&] { backward->run<Tensor<float>>(workspace, keyed); });
}

void measure_keys(Index keys) {
  const auto plain = make_batches({.tables = keys}).front();
  const auto ids = plain.with_weights(Tensor<float>::zeros(plain.values().shape()));
  measure_each_key(text("fixed keys=", keys), ids);
  measure_each_key(text("variable keys=", keys), ids.deduplicate());
  const std::vector<Index> widths(keys, 4);
  measure_each_key(text("column keys=", keys),
                   KeyedTensor<float>(ids.keys(), widths, Tensor<float>::zeros({8, 4 * keys})));
  measure_each_key(text("row keys=", keys),
                   KeyedTensor<float>(ids.keys(), widths, Tensor<float>::zeros({4 * keys, 8}), 0));
}

/// Cuts a batch into minibatches of 100.
void measure_slices(Index samples) {
  const auto fixed = make_batches({.tables = 4, .rows = samples, .samples = samples}).front();
  for (const auto& ids : {fixed, fixed.deduplicate()}) {
    measure(text(ids.variable_stride_per_key() ? "variable" : "fixed", " samples=", samples, " slice"), 3, [&] {
      for (Index first = 0; first < samples; first += 100) ids.slice(first, 100);
    });
  }
}

void measure_growth(const std::vector<Index>& scales, const std::filesystem::path& file) {
  for (const Index scale : scales) measure_steps(text("tables=", 200 * scale), {.tables = 200 * scale}, file);
  for (const Index scale : scales) {
    measure_steps(text("collections=", 50 * scale), {.collections = 50 * scale, .tables = 1}, file);
  }
  for (const bool is_variable : {false, true}) {
    for (const Index scale : scales) {
      measure_steps(text("on one ", is_variable ? "variable" : "fixed", " batch=", 100 * scale),
                    {.collections = 100 * scale, .tables = 1, .shares_batch = true, .is_variable = is_variable}, file);
    }
  }
  for (const Index scale : scales) measure_steps(text("nodes=", 500 * scale), {.layers = 250 * scale}, file);
  for (const Index scale : scales) measure_steps(text("batch=", 512 * scale), {.samples = 512 * scale}, file);
  for (const Index scale : scales) measure_keys(100 * scale);
  for (const Index scale : scales) measure_slices(10'000 * scale);
}

void measure_large(const std::filesystem::path& file) {
  const Sizes sizes{.rows = 226'000, .width = 128};
  const Batches<Cpu> batches = make_batches(sizes);
  std::optional<Model<Cpu>> model;
  measure("construct", 1, [&] { model.emplace(make_model(sizes)); });
  measure("trace and save", 1, [&] { save(trace(*model, batches), file); });
  measure("quantize to int8", 1, [&] { quantize(*model, DataType::int8); });
  const std::filesystem::path weights = text(file.string(), ".weights");
  write_state_dict(state_dict(*model), weights);
  model = pytree::map(*model, [](const AnyTensor<>& weight) {
    return detail::deferred_tensor<Cpu>(weight.type(), detail::zero_initializer());
  });
  measure("load a state dict into deferred tables", 1, [&] { load_state_dict(*model, read_state_dict(weights)); });
  model.reset();
  std::filesystem::remove(weights);

  std::printf("the file has %.1f MB\n", static_cast<double>(std::filesystem::file_size(file)) / 1e6);
  measure("only read the file", 3, [&] {
    std::vector<char> buffer(256 << 10);
    for (std::ifstream in(file, std::ios::binary); in.read(buffer.data(), std::ssize(buffer));) continue;
  });
  measure("load and compile", 3, [&] { compile(load(file)); });
  measure("load with copy_weights and compile", 3, [&] { compile(load(file, {.copy_weights = true})); });
  measure("load without verify_weights and compile", 3, [&] { compile(load(file, {.verify_weights = false})); });
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view mode = argc == 3 ? argv[1] : "";
  if (mode != "tenfold" && mode != "hundredfold" && mode != "large") {
    std::fputs("usage: scaling tenfold|hundredfold|large FOLDER_FOR_A_MODEL_FILE\n", stderr);
    return 2;
  }
  const std::filesystem::path file = std::filesystem::path(argv[2]) / "jagrec-scaling.safetensors";
  if (mode == "tenfold") measure_growth({1, 10}, file);
  if (mode == "hundredfold") measure_growth({1, 10, 100}, file);
  if (mode == "large") measure_large(file);
  std::filesystem::remove(file);
}
