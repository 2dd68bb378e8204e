#include "tests/support/ranker.hpp"
#include "tests/support/safetensors.hpp"

using namespace jagrec;
using namespace test;

namespace {

DLRM_DCN<> small_dcn(std::uint64_t seed, DataType format = DataType::fp32) {
  const std::vector<EmbeddingBagConfig> tables{{"t", 5, 2, {"a"}, Pooling::sum, format, BadIds::skip}};
  return {EmbeddingBagCollection<>::deferred(tables, {.seed = seed}), {3, {2}, {3, 1}, seed}, {2, 1, seed}};
}

Dict<AnyTensor<>> edited(const Dict<AnyTensor<>>& tensors, const std::string& name, const AnyTensor<>& tensor) {
  Strings names;
  std::vector<AnyTensor<>> values;
  for (const auto& [key, value] : tensors) {
    if (key == name) continue;
    names.push_back(key);
    values.push_back(value);
  }
  if (tensor.type().present()) {
    names.push_back(name);
    values.push_back(tensor);
  }
  return {std::move(names), std::move(values)};
}

}  // namespace

TEST_CASE("a state dict has TorchRec's names and nothing else, and loads into a deferred model") {
  const auto path = fresh_folder() / "weights.safetensors";
  const DLRM_DCN<> trained = materialize(small_dcn(1));
  write_state_dict(state_dict(trained), path);
  CHECK(read_file(path).find("padding") == std::string::npos);
  const Dict<AnyTensor<>> tensors = read_state_dict(path);
  CHECK(tensors.size() == state_dict(trained).size() - 1);
  CHECK(tensors["inter_arch.crossnet.V_kernels.1"].shape() == Shape{1, 4});

  DLRM_DCN<> model = small_dcn(2);
  load_state_dict(model, tensors);
  CHECK(allclose(model, trained, {0, 0}));

  DLRM_DCN<> half = freeze(small_dcn(2, DataType::fp16));
  load_state_dict(half, tensors);
  CHECK(allclose(half, quantize(trained, DataType::fp16), {0, 0}));
  CHECK(half.embedding_bag_collection().weight("t").is_frozen());
}

TEST_CASE("a missing, extra or misshapen tensor is named, and the model is unchanged") {
  const Dict<AnyTensor<>> tensors = state_dict(materialize(small_dcn(1)));
  DLRM_DCN<> model = materialize(small_dcn(2));
  const std::string bias = "over_arch.model.1.bias";
  CHECK_ERROR("over_arch.model.1.bias: expected this tensor", load_state_dict(model, edited(tensors, bias, {})));
  CHECK_ERROR("bias: expected float32[1], got float32[2]",
              load_state_dict(model, edited(tensors, bias, Tensor<float>{1, 2})));
  CHECK_ERROR("bias: expected float32[1], got int64[1]",
              load_state_dict(model, edited(tensors, bias, Tensor<Index>{1})));
  CHECK_ERROR("extra: the model has no such tensor",
              load_state_dict(model, edited(tensors, "extra", Tensor<float>{1})));
  CHECK_ERROR("model.sparse_arch", load_state_dict(model, tensors, {.prefix = "model."}));
  CHECK(allclose(model, materialize(small_dcn(2)), {0, 0}));
  DLRM_DCN<> coded = small_dcn(2, DataType::int8);
  CHECK_ERROR("and then quantize it", load_state_dict(coded, tensors));

  const Dict<AnyTensor<>> partial{{"model." + bias, Tensor<float>{7}}, {"model.extra", Tensor<float>{1}}};
  load_state_dict(model, partial, {.prefix = "model.", .strict = false});
  CHECK(state_dict(model)[bias].as<float>().item() == 7);
}

TEST_CASE("a shared tensor loads from either of its names, and stays shared") {
  auto model = std::pair(collection_t({"a"}), collection_t({"b"}));
  model.second.set_weight("t", model.first.weight("t"));
  const Tensor<float> other = table_t() + 1;
  load_state_dict(model, {{"1.embedding_bags.t.weight", other}});
  CHECK(model.first.weight("t").as<float>() == other);
  CHECK(model.second.weight("t").as<float>().data() == model.first.weight("t").as<float>().data());
  CHECK_ERROR("their values differ",
              load_state_dict(model, {{"0.embedding_bags.t.weight", table_t()}, {"1.embedding_bags.t.weight", other}}));
}

TEST_CASE("shards of rows and columns merge in any order, and a gap or an overlap names the tensor") {
  const Tensor<float> whole = table_t();
  const TensorShard top{whole.rows(0, 2)};
  const TensorShard left{whole.rows(2, 3).columns(0, 1), 2};
  const TensorShard right{whole.rows(2, 3).columns(1, 1), 2, 1};
  CHECK(merge_shards("t", {right, top, {whole.rows(5, 0), 5}, left}).as<float>() == whole);
  CHECK_ERROR("t: expected 10 elements, got blocks with a gap, and only 7", merge_shards("t", {top, right}));
  CHECK_ERROR("t: expected each element once, got blocks that overlap at row 1",
              merge_shards("t", {top, {whole.rows(1, 4), 1}}));
  CHECK_ERROR("t: expected float32[4, 2], got float16[4, 2]",
              merge_shards("t", {top, {cast<Float16>(whole.rows(2, 2)), 2}}));
  CHECK_ERROR("t: expected shards with elements and of one rank", merge_shards("t", {top, {Tensor<float>{1}, 2}}));
  CHECK_ERROR("t: expected a shard within a tensor", merge_shards("t", {{whole, -1}}));
  CHECK_ERROR("t: expected 2199023255562 elements", merge_shards("t", {{whole, Index{1} << 40}}));

  const auto folder = fresh_folder();
  const auto write = [&](const char* file, const TensorShard& shard) {
    const std::string places = text(R"({"t": {"saved_offsets": [)", shard.first_row, ", ", shard.first_column, "]}}");
    detail::write_safetensors(Dict<AnyTensor<>>{{"t", shard.tensor}}, {{"DCP_SHARDING_INFO", places}},
                              detail::Contents::plain, folder / file);
  };
  write("a.safetensors", top);
  write("b.safetensors", right);
  CHECK_ERROR("t: expected 10 elements, got blocks with a gap", read_state_dict(folder));
  write("c.safetensors", left);
  CHECK(read_state_dict(folder)["t"].as<float>() == whole);
  CHECK_ERROR("overlap", read_state_dict({folder, folder / "a.safetensors"}));
  CHECK_ERROR("expected .safetensors files in it", read_state_dict(fresh_folder()));
  CHECK_ERROR("absent: cannot open it", read_state_dict(folder / "absent"));
}

TEST_CASE("a cross layer multiplies the input by a low-rank map of the last layer, and adds that layer") {
  LowRankCrossNet<> net(2, {.num_layers = 2});
  load_state_dict(net, {{"V_kernels.0", matrix(1, {1, 1})},
                        {"W_kernels.0", matrix(2, {1, 2})},
                        {"bias.0", Tensor<float>{0, 1}},
                        {"V_kernels.1", matrix(1, {1, 0})},
                        {"W_kernels.1", matrix(2, {-1, 1})},
                        {"bias.1", Tensor<float>{0, 0}}});
  CHECK(net(matrix(1, {1, 2})).to_vector() == Floats{0, 24});
}

TEST_CASE("what TorchRec saved is saved back with the same names, types and numbers") {
  const Dict<AnyTensor<>> theirs = read_state_dict("tests/torchrec/checkpoints/dlrm.safetensors");
  std::vector<EmbeddingBagConfig> tables(26);
  for (int i = 0; i < 26; ++i) tables[i] = {"t_cat_" + std::to_string(i), 3 + i % 5, 4};
  DLRM<> model(EmbeddingBagCollection<>::deferred(tables), {13, {6, 4}, {8, 6, 1}});
  load_state_dict(model, read_state_dict("tests/torchrec/checkpoints/sharded"));
  const auto path = fresh_folder() / "back.safetensors";
  write_state_dict(state_dict(model), path);
  CHECK(allclose(read_state_dict(path), theirs, {0, 0}));
  // torch_export_test.py loads this one into TorchRec.
  CHECK((read_file(path) == read_file("tests/torchrec/checkpoints/saved_back.safetensors")));
}

TEST_CASE("what a real DistributedModelParallel saved gives its scores, under each plan that its planner made") {
  const std::string folder = "tests/torchrec/distributed/";
  for (const std::string plan : {"free", "mixed"}) {
    // More shards than ranks, which HuggingFaceStorageWriter would lose.
    CHECK(read_file(folder + plan + "_plan.txt").starts_with("wide column_wise [0, 1, 0, 1]"));
    auto bags =
        EmbeddingBagCollection<>::deferred({{"wide", 5, 512}, {"tall", 5, 8}, {"whole", 5, 4}, {"copied", 5, 4}});
    Linear<> head(528, 1);
    const Dict<AnyTensor<>> tensors = read_state_dict(folder + plan + ".safetensors");
    load_state_dict(bags, tensors, {.prefix = "bags."});
    load_state_dict(head, tensors, {.prefix = "head."});
    Ints rows(20);
    for (Index i = 0; i < 20; ++i) rows[i] = i % 5;
    const Tensor<float> scores = head(bags(Ids::from_lengths(bags.output_keys(), rows, Ints(20, 1))).values());
    const auto recorded = read_state_dict(folder + plan + "_scores.safetensors")["scores"].as<float>();
    CHECK(distance(scores.to_vector(), recorded.to_vector()) < 1e-6);
  }
}

TEST_CASE("a tensor of a type that jagrec lacks is left out of a state dict, and named if the model needs it") {
  const auto path = fresh_folder() / "weights.safetensors";
  const auto bytes = Tensor<std::uint8_t>::zeros({5, 2});
  write_state_dict(Dict<AnyTensor<>>{{"mask", bytes}, {"embedding_bags.t.weight", bytes}, {"weight", Tensor<float>{2}}},
                   path);
  SafetensorsParts file(read_file(path));
  file.header["mask"]["shape"] = {1, 1, 1, 1, 1, 1, 1, 5, 2};
  file.header["weight"]["comment"] = "Python passes over a field that it does not know, and a space before the header.";
  for (const std::string dtype : {"F8_E5M2", "F8_E4M3"}) {
    file.header["embedding_bags.t.weight"]["dtype"] = dtype;
    write_file(path, file.with_header(' ' + file.header.dump()));
    const Dict<AnyTensor<>> tensors = read_state_dict(path);
    CHECK(tensors.keys() == Keys{"weight"});
    CHECK(left_out_of(tensors)["mask"] == "U8[1, 1, 1, 1, 1, 1, 1, 5, 2]");
    auto bags = collection_t({"a"});
    CHECK_ERROR(text("t.weight: expected float32[5, 2], got ", dtype, "[5, 2]").c_str(),
                load_state_dict(bags, tensors, {.strict = false}));
  }
}

TEST_CASE("masks and int8 are read, and a strict load passes over those that the model lacks, as release 1 did") {
  const auto path = fresh_folder() / "weights.safetensors";
  const Dict<AnyTensor<>> written{
      {"codes", Tensor<std::int8_t>{-1}}, {"embedding_bags.t.weight", table_t()}, {"mask", Tensor<bool>{true, false}}};
  write_state_dict(written, path);
  CHECK(read_state_dict(path) == written);
  auto bags = collection_t({"a"});
  CHECK(load_state_dict(bags, read_state_dict(path)).unexpected_keys == Keys{"codes", "mask"});
}

TEST_CASE("a folder is read with its index and without hidden files, and a file that is missing from it is named") {
  const auto folder = fresh_folder();
  const auto file = [&](int number) { return folder / text("model-0000", number, "-of-00003.safetensors"); };
  for (const int number : {1, 2, 3}) write_state_dict(Dict<AnyTensor<>>{{text('t', number), table_t()}}, file(number));
  write_file(folder / "._model-00001-of-00003.safetensors", "what macOS keeps beside a file");
  CHECK(read_state_dict(folder).keys() == Keys{"t1", "t2", "t3"});
  for (const int number : {1, 2, 3}) {
    std::filesystem::rename(file(number), folder / "aside");
    CHECK_ERROR(text(file(number).filename().string(), ": expected all 3 files").c_str(), read_state_dict(folder));
    std::filesystem::rename(folder / "aside", file(number));
  }

  const auto index = folder / "model.safetensors.index.json";
  const auto write_index = [&](const std::string& tensor, const std::string& name) {
    write_file(index, nlohmann::json{{"metadata", {{"total_size", 40}}}, {"weight_map", {{tensor, name}}}}.dump());
  };
  write_index("t2", file(2).filename());
  CHECK(read_state_dict(index).keys() == Keys{"t2"});
  CHECK(read_state_dict(folder).size() == 3);
  write_index("t4", "extra.safetensors");
  CHECK_ERROR("t4: expected its file extra.safetensors", read_state_dict(folder));
  write_index("t4", file(2).filename());
  CHECK_ERROR("t4: expected this tensor, which the index lists", read_state_dict(folder));
}
