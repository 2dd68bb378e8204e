#include <fstream>
#include <jagrec/jagrec.hpp>
#include <jagrec/pt2.hpp>

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/zip.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// What tests/torchrec/record_archives.py wrote, through TorchRec's own IR flow.
std::filesystem::path recorded_archive(const std::string& name) { return "tests/torchrec/archives/" + name + ".pt2"; }

ZipParts parts_of_archive(const std::string& name) { return ZipParts(read_file(recorded_archive(name))); }

Exported<> load_bytes(const std::string& bytes, const Pt2Options& options = {}) {
  const std::filesystem::path path = fresh_folder() / "changed.pt2";
  write_file(path, bytes);
  return load_pt2(path, options);
}

void check_recorded_answers(const Exported<>& model, const std::string& name) {
  const auto recorded = read_state_dict("tests/torchrec/archives/" + name + ".safetensors");
  const Program<> program = compile(model);
  for (const int samples : {1, 6}) {
    const auto part = [&](const char* key) { return recorded[text(samples, '.', key)]; };
    const auto ids = KeyedJaggedTensor<Index>::from_lengths({"user", "item", "history", "tags"},
                                                            part("values").as<Index>(), part("lengths").as<Index>());
    const auto scores = program.run<Tensor<float>>(part("dense").as<float>(), ids);
    CHECK(allclose(scores, part("result").as<float>(), {.relative = 1e-6, .absolute = 1e-6}));
  }
}

Strings paths_of_leaves(const Exported<>& model) {
  Strings paths;
  for (const LeafCall& leaf : model.graph().leaves()) paths.push_back(leaf.path);
  return paths;
}

}  // namespace

TEST_CASE("the modules that TorchRec's IR made opaque come back as leaves, with their weights") {
  const Exported<> model = load_pt2(recorded_archive("ranker"));
  CHECK(paths_of_leaves(model) == Strings{"means", "history", "positions", "weighted", "towers"});
  CHECK(model.graph().leaves()[1].name() == FeatureProcessedEmbeddingBagCollection<>::leaf_name);
  CHECK(model.parameters()["means.embedding_bags.t_user.weight"].dtype() == DType::float16);
  check_recorded_answers(model, "ranker");

  const std::filesystem::path path = fresh_folder() / "ranker.safetensors";
  save(model, path);
  CHECK(load(path).graph() == model.graph());
  check_recorded_answers(load(path), "ranker");
}

TEST_CASE("an archive without its modules' signatures takes their keys from the arguments") {
  const Exported<> model = load_pt2(recorded_archive("dlrm"));
  CHECK(paths_of_leaves(model) == Strings{"sparse_arch.embedding_bag_collection"});
  check_recorded_answers(model, "dlrm");
  const Program<> program = compile(model);
  CHECK(program.inputs()[1].name == "args.sparse_features");
  CHECK(program.inputs()[1].required_keys == Keys{"user", "item"});
}

TEST_CASE("the models that the CUDA suite runs are what the archives import as") {
  INFO("if not, write them again with save(load_pt2(archive), path)");
  for (const std::string name : {"dlrm", "ranker"}) {
    CHECK(load("tests/torchrec/archives/" + name + "_imported.safetensors").graph() ==
          load_pt2(recorded_archive(name)).graph());
  }
}

TEST_CASE("a guard about one size bounds it around the example's") {
  const Attribute size = detail::parse_json(R"j({"as_expr": {"expr_str": "Symbol('s0')", "hint": {"as_int": 9}}})j");
  const auto bounds_of = [&](const std::string& guard) {
    const std::string program = R"({"range_constraints": {}, "guards_code": [")" + guard + R"("]})";
    return detail::pt2::Guards(detail::parse_json(program)).bounds({"x", 0, size});
  };
  CHECK(bounds_of("L['x'].size()[0] <= 50") == DynamicSize{.max = 50});
  CHECK(bounds_of("4 < L['x'].size()[0]") == DynamicSize{.min = 5});
  CHECK(bounds_of("(L['x'].size()[0] + 127) // 128 == 1") == DynamicSize{.max = 128});
  CHECK(bounds_of("L['x'].size()[0] != 4096") == DynamicSize{.max = 4095});
  for (const char* dropped : {"L['x'].size()[0] != 1", "L['x'].size()[0] >= 2", "L['x'].size()[1] < 10",
                              "L['x'].size()[0] < L['y'].size()[0]", "L['x'].stride()[0] < 10", "((("}) {
    CHECK(bounds_of(dropped) == DynamicSize{});
  }
}

TEST_CASE("an archive's weights are mapped, unless they are to be copied") {
  const auto storage_of = [](const Pt2Options& options) {
    return detail::state_of(load_pt2(recorded_archive("dlrm"), options).parameters().values().front()).storage;
  };
  CHECK(storage_of({}) == detail::Storage::private_mapping);
  CHECK(storage_of({.copy_weights = true}) == detail::Storage::allocated);
}

TEST_CASE("an archive from the meta device takes its weights from a state dict") {
  CHECK_ERROR("as from a model on the meta device", load_pt2(recorded_archive("dlrm_on_meta")));
  const auto weights = read_state_dict("tests/torchrec/archives/dlrm_weights.safetensors");
  check_recorded_answers(load_pt2(recorded_archive("dlrm_on_meta"), {.weights = weights}), "dlrm");
  CHECK_ERROR("over_arch.model.1.bias: expected float32[1] in its place, got float32[2]",
              load_pt2(recorded_archive("dlrm"), {.weights = {{"over_arch.model.1.bias", Tensor<float>{1, 2}}}}));
}

TEST_CASE("ops with no lowering are reported at once, each with its module and its line") {
  const std::string report = error_of([] { load_pt2(recorded_archive("custom")); }).c_str();
  CHECK(doctest::String(report.c_str()) == doctest::Contains("2 ops cannot be imported"));
  CHECK(report.find("acme.clip.default: jagrec has no lowering for it\n    in the model's own forward, at "
                    "tests/torchrec/record_archives.py:") != std::string::npos);
  CHECK(report.find("run_decompositions() may replace it\n    in tower.0, at ") != std::string::npos);
  CHECK(report.ends_with("return torch.lgamma(x.abs() + 1)"));

  const std::string unknown_option =
      parts_of_archive("dlrm").replace("models/model.json", R"("name": "bias")", R"("name": "gain")").bytes();
  CHECK_ERROR("aten.linear.default: jagrec has no lowering for its arguments [gain]", load_bytes(unknown_option));
}

TEST_CASE("a user's lowerings take the place of those that are missing") {
  const Lowering clip = [](const TorchCall& call) {
    return std::vector<TorchCall::Value>{
        clamp(call.tensor("x").as<float>(), -call.number("limit"), call.number("limit"))};
  };
  // Its Taylor series about 1.25, which is exact enough from 1 to 1.5.
  const Lowering log_gamma = [](const TorchCall& call) {
    const auto x = call.tensor("self").as<float>() - 1.25F;
    auto sum = x * 0.0F;
    for (const float term :
         {0.0211733F, -0.0304936F, 0.045158F, -0.0697949F, 0.1159227F, -0.2212900F, 0.5986646F, -0.2274535F}) {
      sum = (sum + term) * x;
    }
    return std::vector<TorchCall::Value>{sum - 0.0982718F};
  };
  CHECK_ERROR("1 op cannot be imported", load_pt2(recorded_archive("custom"), {.lowerings = {{"acme.clip", clip}}}));
  check_recorded_answers(
      load_pt2(recorded_archive("custom"), {.lowerings = {{"acme.clip", clip}, {"aten.lgamma.default", log_gamma}}}),
      "custom");

  const Lowering wrong = [](const TorchCall& call) {
    return std::vector<TorchCall::Value>{sum(call.tensor("x").as<float>(), 1)};
  };
  CHECK_ERROR("acme.clip.default: expected a result of float32[?, 3], got float32[?]",
              load_pt2(recorded_archive("custom"), {.lowerings = {{"acme.clip", wrong}}}));
}

TEST_CASE("an archive's entries may lie beyond 4 GB, and need not be aligned") {
  constexpr std::uint64_t start = std::uint64_t{5} << 30U;
  const std::filesystem::path path = fresh_folder() / "far.pt2";
  std::ofstream file(path, std::ios::binary);
  file << "PK\3\4";
  file.seekp(start) << parts_of_archive("dlrm").bytes(start) << std::flush;  // What lies between takes no space.
  check_recorded_answers(load_pt2(path), "dlrm");
  std::filesystem::remove(path);
}

TEST_CASE("an archive of another kind or version says so") {
  const auto changed = [](const char* entry, const char* old, const char* with) {
    return parts_of_archive("dlrm").replace(entry, old, with).bytes();
  };
  CHECK_ERROR("expected 8.x, got 9.20", load_bytes(changed("models/model.json", R"("major": 8)", R"("major": 9)")));
  check_recorded_answers(load_bytes(changed("models/model.json", R"("minor": 20)", R"("minor": 21)")), "dlrm");
  CHECK_ERROR("a newer jagrec may read it", load_bytes(changed("archive_version", "0", "1")));
  CHECK_ERROR("little-endian", load_bytes(changed("byteorder", "little", "big")));
  CHECK_ERROR("only pickle can read", load_bytes(changed("data/weights/model_weights_config.json",
                                                         R"("use_pickle": false)", R"("use_pickle": true)")));
  CHECK_ERROR("got a compressed or encrypted one", load_bytes(parts_of_archive("dlrm").bytes(0, /*method=*/8)));
  ZipParts pickled = parts_of_archive("dlrm");
  pickled.entries = {{"data.pkl", ""}};
  CHECK_ERROR("got what torch.save or torch.jit.save does", load_bytes(pickled.bytes()));
  CHECK_ERROR("expected a .pt2 archive, got something else", load_pt2("tests/torchrec/archives/dlrm.safetensors"));
  CHECK_ERROR("load_pt2", load(recorded_archive("dlrm")));
}

TEST_CASE("a damaged or oversized archive is refused") {
  const std::string whole = read_file(recorded_archive("dlrm"));
  for (std::size_t kept = 4; kept < whole.size(); kept += 997)
    CHECK_ERROR("cut short", load_bytes(whole.substr(0, kept)));

  ZipParts parts(whole);
  for (const char* entry : {"data/weights/weight_0", "models/model.json"}) {
    std::string flipped = whole;
    flipped[whole.find(parts.entries.at(entry)) + 9] ^= 1;
    CHECK_ERROR("the file is damaged", load_bytes(flipped));
  }

  const std::string none_for_tensor =
      ZipParts(whole)
          .replace("models/model.json", R"({"as_tensor": {"name": "dense_features"}}, "kind")",
                   R"({"as_none": true}, "kind")")
          .bytes();
  CHECK_ERROR("cannot be imported", load_bytes(none_for_tensor));

  constexpr const char* config = "data/weights/model_weights_config.json";
  CHECK_ERROR("expected the 176 bytes of float32[11, 4], got 160",
              load_bytes(ZipParts(whole).replace(config, R"("as_int": 10)", R"("as_int": 11)").bytes()));
  ZipParts repeated(whole);
  repeated.replace(config, R"("as_int": 10)", R"("as_int": 1000000000000)");
  repeated.replace(config, R"("strides": [{"as_int": 4})", R"("strides": [{"as_int": 0})");
  CHECK_ERROR("bytes in its tensors", load_bytes(repeated.bytes()));
  parts.entries.at("models/model.json").append(detail::max_json_bytes, ' ');
  CHECK_ERROR("models/model.json: expected at most 33554432 bytes", load_bytes(parts.bytes()));
}
