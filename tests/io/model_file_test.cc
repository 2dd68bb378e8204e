#include <sys/resource.h>

#include <csignal>
#include <jagrec/jagrec.hpp>
#include <nlohmann/json.hpp>

#include "tests/support/batches.hpp"
#include "tests/support/files.hpp"
#include "tests/support/probe.hpp"
#include "tests/support/user_op.hpp"

using namespace jagrec;
using namespace test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

/// With SparseEverything, uses every op that the library records.
template <class B>
struct Everything {
  HashIds<B> hash;
  DLRM<B> dlrm;
  KTRegroupAsDict<B> regroup;
  FloatsOn<B> scale;
  JAGREC_FIELDS(hash, dlrm, regroup, scale)

  auto operator()(const FloatsOn<B>& dense, const IdsOn<B>& raw) const {
    const IdsOn<B> ids = hash(raw.permute({1, 0}));
    const KeyedTensor<float, B> pooled = dlrm.embedding_bag_collection()(ids);
    const FloatsOn<B> x = dlrm(dense, ids);
    const FloatsOn<B> y = dot(regroup(pooled)["g"], concat({pooled["a"], dense.columns(0, 1), dense}));
    const FloatsOn<B> z =
        minimum(maximum(tanh(x) * scale - sigmoid(y), -infinity), sqrt(abs(x)) / exp(-y)) + log(relu(x) + 1);
    const auto again = JaggedTensor<Index, B>::from_lengths(ids.values(), ids.lengths());
    return std::tuple(z, sum(z) + mse_loss(x, y) + binary_cross_entropy_with_logits(x, y), again);
  }
};

Everything<Cpu> everything() {
  return {{{"a", 5}, {"b", 7}},
          {EmbeddingBagCollection<>({{"t", 5, 3, {"a"}}, {"u", 7, 3, {"b"}, Pooling::mean}}, {.is_weighted = true}),
           {2, {3}, {4, 1}}},
          {{"g", {"b", "a"}}},
          freeze(Tensor<float>{0.1F})};
}

template <class B>
struct SparseEverything {
  SelectKeys<B> select;
  FilterIds<B> filter;
  TruncateBags<B> truncate;
  CrossFeatures<B> cross;
  PositionWeightedModuleCollection<B> positions;
  PooledEmbeddingArch<B> arch;
  FeatureProcessedEmbeddingBagCollection<B> processed;
  EmbeddingCollection<B> sequences;
  KTRegroupAsDict<B> regroup;
  JAGREC_FIELDS(select, filter, truncate, cross, positions, arch, processed, sequences, regroup)

  auto modules(const IdsOn<B>& raw) const {
    const IdsOn<B> ids = cross(truncate(filter(select(raw))));
    return std::tuple(arch(ids, positions(ids)), regroup.template as<BFloat16>(processed(ids)), sequences(ids));
  }

  auto operator()(const IdsOn<B>& raw) const {
    using Rows = JaggedTensor<float, B>;
    const auto outputs = modules(raw);
    const Rows rows = std::get<2>(outputs)["x"];
    const FloatsOn<B> pooled = std::get<0>(outputs)["g"];
    const auto keyed =
        KeyedTensor<float, B>::from_tensor_list({"p", "q"}, {pooled, cast<float>(cast<Float16>(pooled))});
    const IdsOn<B> twice = IdsOn<B>::join({raw, raw.slice(0, 0), raw.permute({1, 0})});
    return std::tuple(
        outputs, KeyedTensor<float, B>::regroup({keyed}, {{"q", "p"}}),
        IdsOn<B>::concat(twice.expand().deduplicate().split({1, 1})), IdsOn<B>::from_jt_dict(raw.to_dict()),
        Rows::from_dense_lengths(rows.to_padded_dense({}, -1), rows.lengths()), Rows::from_dense({pooled, pooled}));
  }
};

SparseEverything<Cpu> sparse_everything() {
  const auto table = [](const char* name, DataType format) {
    return EmbeddingBagConfig{name, 600, 3, {}, Pooling::mean, format, BadIds::skip};
  };
  return {{renamed("a", "x"), "b"},
          {{.key = "x", .max = 900, .excluded = {3}}},
          {{"x", 2, Keep::last}},
          {{"c", "x", "b", 600}},
          PositionWeightedModuleCollection<>(Dict<Tensor<float>>({"x"}, {{2, 3}})),
          PooledEmbeddingArch<>({{table("b", DataType::int4), table("c", DataType::fp16)},
                                 {table("x", DataType::int8)},
                                 {{"g", {"x", "b", "c"}}}}),
          {EmbeddingBagCollection<>({table("x", DataType::bf16)}, {.is_weighted = true}), {{"x", 2}}},
          {{"x", 600, 2, {}, DataType::int8_fp32_scale, BadIds::row_zero}},
          {{"g", {"x"}}}};
}

using SparseOutputs = decltype(sparse_everything()(Ids()));
using Outputs = std::tuple<Tensor<float>, Tensor<float>, JaggedTensor<Index>>;

Ids raw_ids(Index samples) {
  return random_batch({"a", "b"}, {.samples = samples, .rows = 1000, .weighted = true, .deduplicated = true});
}
Exported<> traced_everything() { return trace(everything(), random_tensor({3, 2}, 0), raw_ids(3)); }
Exported<> traced_table() { return trace(collection_t({"a", "b"}), Ids::from_lengths({"a", "b"}, {}, {})); }

/// A saved file, taken apart so that a test can damage it.
struct SavedFile {
  explicit SavedFile(const Exported<>& model) {
    save(model, path);
    bytes = read_file(path);
    std::memcpy(&header_size, bytes.data(), 8);
    header = json::parse(bytes.substr(8, header_size));
    graph = json::parse(header["__metadata__"]["jagrec.graph"].get<std::string>());
  }

  Exported<> load_with_header(const std::string& new_header) const {
    const std::uint64_t size = new_header.size();
    write_file(path, std::string(reinterpret_cast<const char*>(&size), 8) + new_header + bytes.substr(8 + header_size));
    return load(path);
  }

  Exported<> load_with(const std::string& pointer, const json& value) const {
    json changed = header;
    changed[json::json_pointer(pointer)] = value;
    return load_with_header(changed.dump());
  }

  Exported<> load_with_graph(const std::string& pointer, const json& value) const {
    json changed = graph;
    changed[json::json_pointer(pointer)] = value;
    return load_with("/__metadata__/jagrec.graph", changed.dump());
  }

  fs::path path = fresh_folder() / "model.safetensors";
  std::string bytes;
  std::uint64_t header_size = 0;
  json header;
  json graph;
};

/// Leaves make a large graph several times slower to read, and so are kept only if asked for.
void change_each_field(const Exported<>& model, bool with_leaves, detail::FunctionRef<void(const Exported<>&)> run) {
  SavedFile file(model);
  if (!with_leaves) file.graph["leaves"] = json::array();
  const std::vector<json> values{
      -1, 0, 1, 2, 13, 14, 15, 16, Index{1} << 56, std::numeric_limits<Index>::max(), nullptr, "none"};
  const json fields = file.graph.flatten();
  std::mt19937 random(0);
  int refused = 0;
  int ran = 0;
  for (const auto& field : fields.items()) {
    try {
      run(file.load_with_graph(field.key(), values[random() % values.size()]));
      ++ran;
    } catch (const Error&) {
      ++refused;
    }
  }
  CHECK(refused > ran);
  CHECK(ran > 0);
}

}  // namespace

TEST_CASE("a reloaded model has the same graph, and equals eager execution at any batch size and key order") {
  const SavedFile file(traced_everything());
  for (const bool copy_weights : {false, true}) {
    const Exported<> loaded = load(file.path, {.copy_weights = copy_weights});
    CHECK(loaded.graph() == traced_everything().graph());
    CHECK(loaded.parameters()["scale"].is_frozen());
    for (const Index samples : {0, 1, 17}) {
      const Tensor<float> dense = random_tensor({samples, 2}, 1);
      const Outputs expected = everything()(dense, raw_ids(samples));
      const auto actual = compile(loaded).run<Outputs>(dense, raw_ids(samples).permute({1, 0}));
      CHECK(std::get<0>(actual).to_vector() == std::get<0>(expected).to_vector());
      CHECK(std::get<1>(actual).item() == std::get<1>(expected).item());
      CHECK(text(std::get<2>(actual)) == text(std::get<2>(expected)));
    }
  }
}

TEST_CASE("each sparse module is one node") {
  const auto modules = [](const auto& model, const auto& ids) { return model.modules(ids); };
  CHECK(ops_of(trace_function(sparse_everything(), modules, raw_ids(3))) ==
        Strings{"select_keys", "filter_ids", "truncate_bags", "cross_features", "position_weights",
                "pooled_embedding_arch", "feature_processed_embedding_bag_collection", "regroup",
                "embedding_collection"});
}

TEST_CASE("one reloaded graph of every sparse op and format serves variable batches of any sizes, and counts bad ids") {
  const SparseEverything<Cpu> model = sparse_everything();
  const SavedFile file(trace(model, raw_ids(3)));
  const Exported<> loaded = load(file.path);
  const Program<> program = compile(loaded);
  Workspace<> workspace;
  for (const Index samples : {5, 0, 1, 40, 2}) {
    CHECK(allclose(program.run<SparseOutputs>(workspace, raw_ids(samples).permute({1, 0})), model(raw_ids(samples)),
                   {0, 0}));
  }
  const Ids two_ranks =
      Ids::from_variable_batch({"a", "b"}, {1, 2, 3}, {1, 1, 1}, Tensor<Index>{1, 1, 0, 1}.reshape({2, 2}))
          .with_inverse_indices(Tensor<Index>{1, 0, 0, 0}.reshape({2, 2}))
          .with_weights({1, 2, 3});
  CHECK(allclose(program.run<SparseOutputs>(two_ranks), model(two_ranks), {0, 0}));
  CHECK(bad_id_counts(loaded.parameters()).values() == bad_id_counts(state_dict(model)).values());
  CHECK(bad_id_counts(loaded.parameters())["arch.embedding_modules.b"] > 0);
  CHECK(read_file(file.path) == file.bytes);
}

TEST_CASE("another process runs the file without the model's source") {
  const SavedFile file(traced_table());
  const Outcome outcome = run_command("tests/serve_file " + file.path.string());
  CHECK(outcome.status == 0);
  CHECK(outcome.out == "{a: float32[2, 2] [[3, 30], [0, 0]], b: float32[2, 2] [[5, 50], [0, 0]]}");
}

TEST_CASE("the file is safetensors: string metadata, and aligned tensors that leave no gaps") {
  const SavedFile file(traced_everything());
  CHECK(file.header["__metadata__"]["jagrec.format_version"] == "1");
  std::map<std::size_t, std::size_t> ranges;
  for (const auto& entry : file.header.items()) {
    if (entry.key() == "__metadata__") continue;
    const std::size_t begin = entry.value()["data_offsets"][0];
    ranges[begin] = entry.value()["data_offsets"][1];
    if (!entry.key().starts_with("__padding__")) CHECK((8 + file.header_size + begin) % 64 == 0);
  }
  std::size_t covered = 0;
  for (const auto& [begin, end] : ranges) CHECK(std::exchange(covered, end) == std::size_t{begin});
  CHECK(8 + file.header_size + covered == file.bytes.size());
  CHECK(file.header["scale"]["dtype"] == "F32");
}

TEST_CASE("mapped weights are private, and outlive the file's replacement") {
  const SavedFile file(traced_table());
  const Exported<> loaded = load(file.path);
  const Tensor<float> table = loaded.parameters().values().front().as<float>();
  table.mutable_data()[0] = 99;
  CHECK(read_file(file.path) == file.bytes);
  save(loaded, file.path);
  CHECK(load(file.path).parameters().values().front().as<float>().to_vector() == table.to_vector());
}

TEST_CASE("a file whose tensors are not aligned loads too") {
  const SavedFile file(traced_table());
  for (const char* padding : {"", " ", "  ", "   "}) {
    CHECK(file.load_with_header(file.header.dump() + padding).parameters().values().front().as<float>().to_vector() ==
          table_t().to_vector());
  }
}

TEST_CASE("an op that is not in the table fails by name") {
  const SavedFile file(trace([](const auto& x) { return acme::scaled_square(x, 0.1F); }, Tensor<float>()));
  CHECK_ERROR("unknown op \"acme.scaled_square\"", load(file.path));
  const Exported<> loaded = load(file.path, {.ops = builtin_ops().add<acme::ScaledSquare>()});
  CHECK(compile(loaded).run<Tensor<float>>(Tensor<float>{3}).item() == 0.1F * 3 * 3);
}

TEST_CASE("a failed save leaves the old file whole, and nothing else") {
  const SavedFile file(traced_table());
  const Ids ids = Ids::from_lengths({"a"}, {}, {});
  CHECK_ERROR("deferred", save(trace(EmbeddingBagCollection<>::deferred({{"a", 1, 1}}), ids), file.path));
  CHECK_ERROR("UTF-8", save(trace(EmbeddingBagCollection<>{{"\xFF", 1, 1, {"a"}}}, ids), file.path));
  CHECK_ERROR("No such file or directory", save(traced_table(), file.path.parent_path() / "missing" / "model"));
  CHECK_ERROR("not a regular file", save(traced_table(), file.path.parent_path()));

  const Exported<> large = trace(EmbeddingBagCollection<>{{"a", 1 << 16, 16}}, ids);
  rlimit original{};
  getrlimit(RLIMIT_FSIZE, &original);
  const rlimit full_disk{1 << 20, original.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full_disk);
  const doctest::String error = error_of([&] { save(large, file.path); });
  setrlimit(RLIMIT_FSIZE, &original);
  CHECK(error == doctest::Contains("cannot write it"));

  CHECK(read_file(file.path) == file.bytes);
  CHECK(count_files(file.path.parent_path()) == 1);
}

TEST_CASE("a damaged file is refused, with its name and the cause") {
  const SavedFile file(traced_table());
  CHECK_ERROR("absent: cannot open it: No such file", load(file.path.parent_path() / "absent"));
  CHECK_ERROR("not a regular file", load(file.path.parent_path()));
  for (std::size_t size = 0; size < file.bytes.size(); size += 7) {
    write_file(file.path, file.bytes.substr(0, size));
    CHECK_ERROR("model.safetensors: ", load(file.path));
  }
  const std::string table = "/embedding_bags.t.weight";
  CHECK_ERROR("expected format version 1, got 2", file.load_with("/__metadata__/jagrec.format_version", "2"));
  CHECK_ERROR("without a graph", file.load_with("/__metadata__", json::object()));
  CHECK_ERROR("levels of nesting",
              file.load_with("/__metadata__/jagrec.graph", std::string(100'000, '[') + std::string(100'000, ']')));
  CHECK_ERROR("\"F8\" not found", file.load_with(table + "/dtype", "F8"));
  CHECK_ERROR("2^56", file.load_with(table + "/shape", {Index{1} << 62, 4}));
  CHECK_ERROR("gap or an overlap", file.load_with(table + "/data_offsets", {4, 44}));
  CHECK_ERROR("table \"t\": expected a weight of float32[5, 2], got float32[2, 5]",
              file.load_with(table + "/shape", {2, 5}));
  CHECK_ERROR("earlier values, got %3", file.load_with_graph("/nodes/0/operands/0", 3));
  const json& slots = file.graph["input_spec"]["treespec"][1]["children_spec"][0]["children_spec"];
  CHECK_ERROR("no children under a none",
              file.load_with_graph("/input_spec/treespec/1/children_spec/0/children_spec/1/children_spec/0", slots[0]));
  CHECK_ERROR("expected nodes of its own, got 2 from node 0", file.load_with_graph("/leaves/0/node_count", 2));
  CHECK_ERROR("expected a parameter as operand 6, got %1", file.load_with_graph("/leaves/0/operands/6", 1));
  CHECK_ERROR("expected its own values, got %1", file.load_with_graph("/leaves/0/operands/0", 2));
  CHECK_ERROR("not inside a leaf, got %3", file.load_with_graph("/leaves/0/outputs/0", 1));
  CHECK_ERROR("got %9", file.load_with_graph("/outputs/0", 9));
  CHECK_ERROR("bad attributes", file.load_with_graph("/nodes/0/attributes/keys", 1));
}

TEST_CASE("whatever one field of a graph is changed to, it is refused or runs safely") {
  const Tensor<float> dense = random_tensor({3, 2}, 0);
  const Ids ids = raw_ids(3);
  change_each_field(traced_everything(), false,
                    [&](const Exported<>& model) { compile(model).run<Outputs>(dense, ids); });
  change_each_field(trace(sparse_everything(), ids), false,
                    [&](const Exported<>& model) { compile(model).run<SparseOutputs>(ids); });
}

TEST_CASE("whatever one field of a leaf or a hint is changed to, it is refused or prints, swaps and fuses safely") {
  const Ids ids = mark_dynamic(random_batch({"a", "b"}, {}), {.samples{"batch"}});
  const auto parts = std::pair(collection_t({"a", "b"}), KTRegroupAsDict<>{{"x", {"b"}}});
  const auto chained = [](const auto& model, const auto& batch) { return model.second(model.first(batch)); };
  change_each_field(trace_function(parts, chained, ids), true, [&](const Exported<>& model) {
    CHECK(text(model.graph()) != to_dot(model.graph()));
    const auto bags = rebuild_leaf<EmbeddingBagCollection<>>(model, "parameters.0");
    compile(replace_leaf(model, "parameters.0", bags)).run<Dict<Tensor<float>>>(ids);
  });
}
