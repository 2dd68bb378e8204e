// Modules' metadata against TorchRec's own serializer and deserializer, as record_ir.py recorded them.

#include <jagrec/interop/leaf_table.hpp>
#include <jagrec/jagrec.hpp>

#include "tests/support/batches.hpp"
#include "tests/support/files.hpp"
#include "tests/torchrec/recording.hpp"

namespace ir_test {
namespace {

using namespace jagrec;
using test::Floats;
using test::Ids;
using test::Ints;
using test::Json;
using test::Strings;
using Bags = EmbeddingBagCollection<>;
using Position = PositionWeightedModule<>;
using Positions = PositionWeightedModuleCollection<>;
using Processed = FeatureProcessedEmbeddingBagCollection<>;
using Regroup = KTRegroupAsDict<>;

const std::vector<Json>& cases() {
  static const std::vector<Json> all = test::read_recording("ir.jsonl");
  return all;
}

const Json& recorded(const std::string& name) { return test::case_named(cases(), name); }

Dict<std::string> texts_of(const Json& json, const std::string& prefix = "") {
  Strings paths;
  Strings texts;
  for (const auto& [path, text] : json.items()) {
    paths.push_back(path.empty() ? prefix : detail::join_path(prefix, path));
    texts.push_back(text);
  }
  return {paths, texts};
}

std::string text_of(const std::string& name) { return recorded(name).at("ir_metadata").at(""); }

Tensor<float> floats_of(const Json& json) {
  return Tensor<float>(json.at("data").get<Floats>()).reshape(Shape(json.at("shape").get<Ints>()));
}

Dict<AnyTensor<>> weights_of(const Json& module) {
  Strings paths;
  std::vector<AnyTensor<>> tensors;
  for (const auto& [path, tensor] : module.at("state_dict").items()) {
    paths.push_back(path);
    tensors.push_back(floats_of(tensor));
    if (tensor.at("dtype") == "float16") tensors.back() = cast<Float16>(floats_of(tensor));
  }
  return {paths, tensors};
}

Ids batch_of(const Json& json) {
  return Ids::from_lengths(json.value("keys", Strings{"a"}), json.at("values").at("data").get<Ints>(),
                           json.at("lengths").at("data").get<Ints>())
      .with_weights(floats_of(json.at("weights")));
}

Floats run(const Bags& module, const Json& ids) { return module(batch_of(ids)).values().to_vector(); }
Floats run(const Processed& module, const Json& ids) { return module(batch_of(ids)).values().to_vector(); }
Floats run(const Positions& module, const Json& ids) { return module(batch_of(ids)).weights().to_vector(); }
Floats run(const Position& module, const Json& ids) { return module(batch_of(ids)["a"]).weights().to_vector(); }

Floats run(const Regroup& module, const Json& inputs) {
  const Json& keyed = inputs.at(0);
  const KeyedTensor<float> input(keyed.at("keys").get<Strings>(), keyed.at("widths").get<Ints>(),
                                 floats_of(keyed.at("values")));
  Floats all;
  const auto append = [&](const auto& groups) {
    for (const auto& group : groups.values())
      std::ranges::copy(cast<float>(group).to_vector(), std::back_inserter(all));
  };
  if (module.emb_dtype() == DType::float16) {
    append(module.as<Float16>(input));
  } else if (module.emb_dtype() == DType::bfloat16) {
    append(module.as<BFloat16>(input));
  } else {
    append(module(input));
  }
  return all;
}

template <class Module>
void check_module(const Json& recording) {
  const Dict<std::string> texts = texts_of(recording.at("ir_metadata"));
  const auto deferred = deserialize_by_path<Module>(texts);
  if (texts.size() == 1) CHECK(pytree::spec(deserialize<Module>(texts[""])) == pytree::spec(deferred));

  Module module = deserialize_by_path<Module>(texts);
  const Dict<AnyTensor<>> weights = weights_of(recording);
  load_state_dict(module, weights);
  CHECK(state_dict(module) == weights);
  if (const Json& result = recording.at("result"); !result.is_null()) {
    CHECK(test::distance(run(module, recording.at("argument")), result.at("values").get<Floats>()) <= 1e-6);
  }

  const Dict<std::string> written = serialize_by_path(recording.at("name") == "bags on meta" ? deferred : module);
  CHECK(written.size() == texts.size());
  for (const auto& [path, text] : texts_of(recording.at("read_back"))) CHECK(written[path] == text);
  CHECK(pytree::spec(deserialize_by_path<Module>(written)) == pytree::spec(module));
  CHECK(pytree::spec(deserialize<Module>(serialize(module))) == pytree::spec(module));
}

/// Checks the modules of this type that jagrec has, and returns how many there are.
template <class Module>
int check_modules() {
  int count = 0;
  for (const Json& recording : cases()) {
    const std::string name = recording.at("name");
    if (!recording.contains("result") || Json::parse(text_of(name)).at("typename") != Module::leaf_name) continue;
    CAPTURE(name);
    check_module<Module>(recording);
    ++count;
  }
  return count;
}

TEST_CASE("TorchRec's metadata and weights give its results, and are written as its deserializer read them back") {
  CHECK(check_modules<Bags>() == 19);
  CHECK(check_modules<Position>() == 1);
  CHECK(check_modules<Positions>() == 2);
  CHECK(check_modules<Processed>() == 2);
  CHECK(check_modules<Regroup>() == 4);
}

TEST_CASE("what jagrec lacks is refused by name") {
  for (const std::string type : {"INT64", "INT32", "UINT8", "INT2", "NFP8"}) {
    CHECK_ERROR(test::text("table \"t\": jagrec has no tables of ", type).c_str(),
                deserialize<Bags>(text_of("bags of " + type)));
  }
  for (const std::string type : {"INT64", "INT32", "UINT8", "INT2", "NFP8", "INT8", "INT4"}) {
    CHECK_ERROR(test::text("emb_dtype: jagrec's regroup does not convert to ", type).c_str(),
                deserialize<Regroup>(text_of("regroup to " + type)));
  }
  CHECK_ERROR("table \"t\": expected at least 1 row", deserialize<Bags>(text_of("bags without rows")));
}

TEST_CASE("a module is found among a model's metadata by its path, and a missing part is named") {
  Json texts = recorded("processed by a dict").at("ir_metadata");
  const Dict<std::string> model = texts_of(texts, "sparse.fp");
  CHECK(deserialize_by_path<Processed>(model, "sparse.fp").position_weights().keys() == Keys{"b", "a"});
  CHECK(deserialize_by_path<Bags>(model, "sparse.fp._embedding_bag_collection").is_weighted());
  CHECK_ERROR("expected some at the path \"sparse\"", deserialize_by_path<Processed>(model, "sparse"));
  CHECK_ERROR("give them all to deserialize_by_path", deserialize<Processed>(text_of("processed by a dict")));
  texts["_feature_processors.a"] = "{";
  CHECK_ERROR("_feature_processors.a: JSON", deserialize_by_path<Processed>(texts_of(texts)));
  texts.erase("_feature_processors.a");
  CHECK_ERROR("expected that of _feature_processors.a too", deserialize_by_path<Processed>(texts_of(texts)));
}

DataType first_type(const Bags& bags) { return bags.embedding_bag_configs().front().data_type; }

TEST_CASE("a narrow table is read as whoever wrote it stores it") {
  for (const auto& [name, type] :
       {std::pair{"BF16", DataType::bf16}, {"INT8", DataType::int8}, {"INT4", DataType::int4}}) {
    CAPTURE(type);
    const std::string torchrecs = text_of(test::text("bags of ", name));
    const Bags read = deserialize<Bags>(Json::parse(torchrecs).dump(2));
    CHECK(first_type(read) == DataType::fp16);
    CHECK(read.embedding_bag_configs().front().torchrec_data_type == type);

    // Sorted, it is byte for byte what every release has written for a table that really has the type.
    const Bags own{{"t", 10, 4, {"a"}, Pooling::sum, type}};
    const std::string sorted = nlohmann::json::parse(torchrecs).dump();
    CHECK(serialize(own) == sorted);
    CHECK(pytree::spec(deserialize<Bags>(sorted)) == pytree::spec(own));
    CHECK(pytree::spec(quantize(materialize(read), type)) == pytree::spec(own));
    CHECK(first_type(deserialize<Bags>(sorted, {.written_by = MetadataWriter::torchrec})) == DataType::fp16);
    CHECK(first_type(deserialize<Bags>(torchrecs, {.written_by = MetadataWriter::jagrec})) == type);
  }

  Json shuffled = Json::parse(text_of("bags of BF16"));
  Json& table = shuffled["metadata_dict"]["tables"][0];
  table.erase("name");
  table["name"] = "t";
  CHECK_ERROR("table \"t\": cannot tell whether this BF16 is TorchRec's", deserialize<Bags>(shuffled.dump()));
  CHECK(first_type(deserialize<Bags>(shuffled.dump(), {.written_by = MetadataWriter::jagrec})) == DataType::bf16);

  Json parts = recorded("processed by a dict").at("ir_metadata");
  std::string tables = parts["_embedding_bag_collection"];
  parts["_embedding_bag_collection"] = tables.replace(tables.find("FP32"), 4, "BF16");
  CHECK(first_type(deserialize_by_path<Processed>(texts_of(parts)).embedding_bag_collection()) == DataType::fp16);
}

TEST_CASE("a host's op reads TorchRec's narrow tables as TorchRec stores them") {
  const Ids ids = Ids::from_lengths({"a"}, {1}, {1});
  const LeafOp<> op = LeafTable<>().add<Bags>().make_op(text_of("bags of INT8"), pytree::spec(std::tuple(ids)),
                                                        {ids.values().type(), {}, {}, ids.offsets().type(), {}, {}});
  CHECK(op.parameters().values().front().type() == TensorType{DType::float16, {10, 4}});
}

TEST_CASE("the fields that jagrec adds are those that TorchRec's deserializer passed over") {
  EmbeddingBagConfig table{"t", 10, 4, {"b", "a"}, Pooling::sum, DataType::int8_fp32_scale, BadIds::skip};
  table.need_pos = true;
  const Processed module(Bags({table}, {.is_weighted = true}), Positions{{"b", 4}});
  const Dict<std::string> read_back = texts_of(recorded("added fields").at("read_back"));
  CHECK(serialize(module) == read_back[""]);
  CHECK(serialize_by_path(module)["_embedding_bag_collection"] == read_back["_embedding_bag_collection"]);
  CHECK(pytree::spec(deserialize<Processed>(read_back[""])) == pytree::spec(module));
}

void check_names(const std::string& name, const auto& make) {
  const Json& names = recorded(name);
  REQUIRE(names.at("refused").size() > 100);
  for (const std::string refused : names.at("refused")) {
    const auto module = make(refused);
    CHECK_ERROR(test::text('"', refused, "\": expected a name that PyTorch allows").c_str(), serialize(module));
  }
  for (const std::string harmless : names.at("harmless")) CHECK_NOTHROW(serialize(make(harmless)));
}

TEST_CASE("what TorchRec's deserializer fails on is not written") {
  check_names("names of tables", [](const std::string& name) { return Bags{{name, 1, 1, {"a"}}}; });
  check_names("names in a collection", [](const std::string& name) { return Positions{{name, 2}}; });
  check_names("names in a dict", [](const std::string& name) {
    return Processed(Bags({{"t", 1, 1, {name}}}, {.is_weighted = true}), Dict<Position>{{name, Position(2)}});
  });
  for (const Json& range : recorded("bounds").at("ranges")) {
    const Bags bags{{"t", 1, 1, {}, Pooling::sum, DataType::bf16, {}, range[0].get<float>(), range[1].get<float>()}};
    if (range[2]) {
      CHECK_NOTHROW(serialize(bags));
    } else {
      CHECK_ERROR("table \"t\": expected an initial range that TorchRec can draw", serialize(bags));
    }
  }
  CHECK_ERROR("table \"type\"",
              serialize_by_path(Processed(Bags({{"type", 1, 1}}, {.is_weighted = true}), Positions{{"a", 1}})));
  CHECK_ERROR("feature \"a\"", serialize(Positions(Dict<Tensor<float>>{{"a", Tensor<float>::zeros({0})}})));
  CHECK_ERROR("got FP64", serialize(Regroup({{"x", {"a"}}}, DType::float64)));
}

TEST_CASE("a model that TorchRec cannot read is still saved, served and rebuilt, with all that its tables say") {
  EmbeddingBagConfig table{"items", 5, 2, {"a"}, Pooling::sum, DataType::fp16};
  table.need_pos = true;
  table.torchrec_data_type = DataType::int8;
  const Bags bags{table, {"user.id", 5, 2, {"a"}, Pooling::sum, DataType::bf16}};
  const Ids ids = Ids::from_lengths({"a"}, {1, 4}, {2});
  CHECK_ERROR("pass {.for_torchrec = false}", serialize(bags));
  const std::string text = serialize(bags, {.for_torchrec = false});
  CHECK(pytree::spec(deserialize<Bags>(text)) == pytree::spec(bags));
  CHECK(LeafOp(bags, ids).metadata() == text);

  const std::filesystem::path path = test::fresh_folder() / "bags.safetensors";
  save(trace(bags, ids), path);
  const Exported<> loaded = load(path);
  CHECK(loaded.graph().nodes().front().attributes == trace(bags, ids).graph().nodes().front().attributes);
  CHECK(compile(loaded).run<KeyedTensor<float>>(ids) == bags(ids));
  CHECK(serialize(rebuild_leaf<Bags>(loaded, ""), {.for_torchrec = false}) == text);
}

TEST_CASE("a table that uses no field for TorchRec is stored without them, as an attribute and as a pytree") {
  const Keys fields{"name",      "num_embeddings", "embedding_dim",   "feature_names",  "pooling",
                    "data_type", "bad_ids",        "weight_init_min", "weight_init_max"};
  EmbeddingBagConfig table{"t", 5, 2};
  CHECK(detail::to_attribute(table).record().keys() == fields);
  CHECK(pytree::spec(table).context == Attribute(fields));
  CHECK(pytree::spec(table).names == fields);
  CHECK(!pytree::unflatten<EmbeddingBagConfig>(pytree::spec(table), {}).need_pos);
  table.need_pos = true;
  CHECK(pytree::unflatten<EmbeddingBagConfig>(deserialize<pytree::Spec>(serialize(pytree::spec(table))), {}).need_pos);
}

TEST_CASE("a feature that a table repeats has TorchRec's keys, but for a number on the repeat") {
  CHECK(recorded("bags with a feature twice").at("result").at("keys") == Strings{"a@t", "b", "a@t"});
  CHECK(deserialize<Bags>(text_of("bags with a feature twice")).output_keys() == Keys{"a@t", "b", "a@t@2"});
}

TEST_CASE("a feature-processed collection splits into its position weighting and its tables") {
  // The modules and the batch of TorchRec's own test, in test_fp_embedding_modules.py.
  const Ids ids = Ids::from_offsets({"f1", "f2", "f3"}, {0, 1, 2, 3, 4, 5, 6, 7, 8}, {0, 2, 2, 3, 4, 5, 8, 9, 9, 9});
  const Bags tables({{"t1", 16, 8, {"f1"}}, {"t2", 16, 8, {"f2"}}}, {.is_weighted = true});
  const Tensor<float> first = test::random_tensor({10}, 1);
  const Tensor<float> second = test::random_tensor({5}, 2);
  for (const Processed& module : {Processed(tables, Dict<Position>{{"f1", Position(first)}, {"f2", Position(second)}}),
                                  Processed(tables, Positions(Dict<Tensor<float>>{{"f1", first}, {"f2", second}}))}) {
    const auto [positions, bags] = module.split();
    const KeyedTensor<float> pooled = bags(positions(ids));
    CHECK(pooled.keys() == Keys{"f1", "f2"});
    CHECK(pooled.values().shape() == Shape{3, 16});
    CHECK(pooled.offset_per_key() == Ints{0, 8, 16});
    CHECK(pooled == module(ids));
    CHECK(positions.position_weights()["f2"].data() == second.data());
  }
}

}  // namespace
}  // namespace ir_test
