#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <jagrec/jagrec.hpp>
#include <nlohmann/json.hpp>
#include <set>

#include "tests/support/allocations.hpp"
#include "tests/support/batches.hpp"
#include "tests/support/everything.hpp"
#include "tests/support/files.hpp"
#include "tests/support/probe.hpp"
#include "tests/support/safetensors.hpp"
#include "tests/support/user_op.hpp"

using namespace jagrec;
using namespace test;
using namespace test::every_op;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

Exported<> traced_table() { return trace(collection_t({"a", "b"}), Ids::from_lengths({"a", "b"}, {}, {})); }

/// A saved file, taken apart so that a test can damage it in ways that its checksums would otherwise catch first.
struct SavedFile {
  explicit SavedFile(const Exported<>& model) {
    save(model, path);
    bytes = read_file(path);
    std::memcpy(&header_size, bytes.data(), 8);
    header = SafetensorsParts(bytes).drop_checksums().header;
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
  CHECK_ERROR("cannot write it", (FullDisk(1 << 20), save(large, file.path)));

  CHECK(read_file(file.path) == file.bytes);
  CHECK(count_files(file.path.parent_path()) == 1);
}

TEST_CASE("a process that is killed while it saves leaves the old file whole") {
  const SavedFile file(traced_table());
  const Exported<> large = trace(EmbeddingBagCollection<>{{"a", 1 << 10, 16}}, Ids::from_lengths({"a"}, {}, {}));
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    const FullDisk limit(1 << 15);  // Its signal comes in the middle of the table.
    std::signal(SIGXFSZ, [](int /*signal*/) { std::raise(SIGKILL); });
    error_of([&] { save(large, file.path); });
    std::_Exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
  CHECK(read_file(file.path) == file.bytes);
  CHECK(fs::file_size(file.path.parent_path() / text(".jagrec-", child, "-0.partial")) == 1 << 15);
  save(large, file.path);
  CHECK(load(file.path).graph() == large.graph());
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
  CHECK_ERROR("expected format version 1 or 2, got 3", file.load_with("/__metadata__/jagrec.format_version", "3"));
  CHECK_ERROR("without a graph", file.load_with("/__metadata__", json::object()));
  CHECK_ERROR("levels of nesting",
              file.load_with("/__metadata__/jagrec.graph", std::string(100'000, '[') + std::string(100'000, ']')));
  CHECK_ERROR("t.weight: expected floats, I32, I64, I8, U8 or BOOL in up to 8 dimensions, got F8[5, 2]",
              file.load_with(table + "/dtype", "F8"));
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
  CHECK_ERROR("expected an integer, got the string 1", file.load_with_graph("/input_spec/treespec/0", "1"));
  CHECK_ERROR("got %9", file.load_with_graph("/outputs/0", 9));
  CHECK_ERROR("bad attributes", file.load_with_graph("/nodes/0/attributes/keys", 1));
}

TEST_CASE("a file of another format is told apart, and what other writers of safetensors do is accepted") {
  const SavedFile file(traced_table());
  const auto load_bytes = [&](const std::string& bytes) {
    write_file(file.path, bytes);
    load(file.path);
  };
  CHECK_ERROR("got an empty file", load_bytes(""));
  CHECK_ERROR("got a zip file, as torch.save writes", load_bytes("PK\3\4" + file.bytes));
  CHECK_ERROR("got a Git LFS pointer", load_bytes("version https://git-lfs.github.com/spec/v1\n"));
  CHECK_ERROR("without a graph", file.load_with("/__metadata__", nullptr));
  CHECK(read_state_dict(file.path)["embedding_bags.t.weight"].as<float>() == table_t());
}

TEST_CASE("a cycle, and a name that is given twice, are refused") {
  const SavedFile chain(trace([](const auto& x) { return exp(abs(x)); }, Tensor<float>()));
  CHECK_ERROR("earlier values, got %2", chain.load_with_graph("/nodes/0/operands/0", 2));

  const SavedFile file(traced_table());
  CHECK_ERROR("expected unique parameters", file.load_with_graph("/parameters/1", file.graph["parameters"][0]));
  CHECK_ERROR("expected unique fields, got \"__metadata__\"",
              file.load_with_header(R"({"__metadata__":{},)" + file.header.dump().substr(1)));
}

TEST_CASE("a file beyond a limit is refused, and a model beyond one is not saved") {
  const SavedFile file(traced_table());
  // The header's length alone is enough: the rest of the file is never read.
  write_file(file.path, std::string("\1\0\0\2\0\0\0\0{", 9));
  CHECK_ERROR("model.safetensors: header: expected at most 33554432 bytes, got 33554433", load(file.path));

  std::string lists = R"({"a":[)";
  for (int i = 0; i < 1'499'999; ++i) lists += "[0],";
  CHECK_ERROR("expected at most 3000000 items, got 3000001", file.load_with_header(lists + "0]}"));
  CHECK(count_allocations([&] { error_of([&] { load(file.path); }); }) < 1000);  // Each list would take one.

  const auto nested = [](std::size_t levels) { return std::string(levels, '[') + std::string(levels, ']'); };
  CHECK(detail::write_json(detail::parse_json(nested(128))) == nested(128));
  CHECK_ERROR("expected at most 128 levels of nesting, got 129", detail::parse_json(nested(129)));

  const Attribute nodes(Attribute::List(100'001));
  CHECK_ERROR("expected at most 100000 nodes, got 100001",
              detail::decode_graph(Attribute(Attribute::Record({"nodes"}, {nodes}))));

  CHECK_ERROR("expected at most 256 bytes in a table's name, got 257",
              EmbeddingBagCollection<>{{std::string(257, 't'), 1, 1}});

  const auto spec_with_key = [](std::size_t bytes) {
    return pytree::flatten(Dict<Tensor<float>>({std::string(bytes, 'k')}, {Tensor<float>{1}})).spec;
  };
  std::string longest = serialize(spec_with_key(1024));
  CHECK(deserialize<pytree::Spec>(longest) == spec_with_key(1024));
  CHECK_ERROR("expected at most 1024 bytes in a path, got 1025", serialize(spec_with_key(1025)));
  CHECK_ERROR("expected at most 1024 bytes in a path, got 1025",
              deserialize<pytree::Spec>(longest.insert(longest.find("kk"), "k")));
}

TEST_CASE("a small file gets neither a long error nor a copy of its data for each name") {
  const SavedFile file(traced_table());
  CHECK(error_of([&] { file.load_with_graph("/nodes/0/op", std::string(10'000, 'x')); }).size() < 3000);

  // Only unaligned tensors are copied, and these all overlap.
  json header = file.header;
  for (int i = 0; i < 100; ++i) header[text(i)] = header["embedding_bags.t.weight"];
  const auto allocations = [&](std::size_t misalignment) {
    std::string padded = header.dump();
    padded.resize((padded.size() / 4 + 1) * 4 + misalignment, ' ');
    CHECK_ERROR("gap or an overlap", file.load_with_header(padded));
    return count_allocations([&] { error_of([&] { load(file.path); }); });
  };
  CHECK(allocations(1) == allocations(0));
}

TEST_CASE("rows without columns, of which a file may have any number, take no time and overflow no count") {
  constexpr Index rows = Index{1} << 56;
  const Tensor<float> tall = Tensor<float>::zeros({rows, 0});
  CHECK(concat({tall, tall}).shape() == tall.shape());
  CHECK(linear(tall, Tensor<float>::zeros({0, 0})).shape() == tall.shape());
  const auto batch = KeyedJaggedTensor<Index>::from_lengths({"a"}, Tensor<Index>::zeros({rows, 0}), {rows});
  CHECK_ERROR("2^56", batch.permute(Ints(256, 0)));
}

TEST_CASE("the model file of format version 1 opens, and gives what it gave when it was written") {
  const Exported<> model = load("tests/compatibility/release1/files/model.safetensors");
  const Strings ops = ops_of(model);
  CHECK(std::set(ops.begin(), ops.end()).size() == 47);
  CHECK(model.graph().leaves().size() == 13);
  CHECK(model.parameters()["dense.scale"].is_frozen());

  const Dict<AnyTensor<>> inputs = read_state_dict("tests/compatibility/release1/files/model_inputs.safetensors");
  const Dict<AnyTensor<>> recorded = read_state_dict("tests/compatibility/release1/files/model_outputs.safetensors");
  const Tensor<float> dense = inputs["dense"].as<float>();
  const Ids ids = Ids::from_variable_batch({"a", "b"}, inputs["values"].as<Index>(), inputs["lengths"].as<Index>(),
                                           inputs["strides"].as<Index>())
                      .with_inverse_indices(inputs["inverse_indices"].as<Index>())
                      .with_weights(inputs["weights"].as<float>());
  const auto differing = [&](const Tensor<float>& features) {
    const auto outputs = state_dict(compile(model).run<std::tuple<Outputs, SparseOutputs>>(features, ids));
    REQUIRE(outputs.size() == recorded.size());
    Strings paths;
    for (const auto& [path, tensor] : outputs) {
      if (!allclose(tensor, recorded[path], {1e-6, 1e-6})) paths.push_back(path);
    }
    return paths;
  };
  CHECK(differing(dense) == Strings());
  CHECK(!differing(dense + 1).empty());
  CHECK_ERROR("batch of 0 to 8", differing(Tensor<float>::zeros({9, 2})));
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
