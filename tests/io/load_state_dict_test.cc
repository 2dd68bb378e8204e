#include "tests/support/ranker.hpp"
#include "tests/support/safetensors.hpp"

using namespace jagrec;
using namespace test;

namespace {

using LossOfBags = PooledSum<Cpu>;
constexpr const char* loss_table = "bags.embedding_bags.t.weight";

LossOfBags deferred_loss(Index rows = 5, DataType format = DataType::fp32) {
  return {EmbeddingBagCollection<>::deferred({{"t", rows, 2, {"a"}, Pooling::sum, format}})};
}

Ids only_id(Index id) { return Ids::from_lengths({"a"}, {id}, {1}); }
Floats row_of(const LossOfBags& model, Index id) { return model.bags(only_id(id)).values().to_vector(); }

}  // namespace

TEST_CASE("a load reaches a pipeline, a program and a copy that were made before it") {
  LossOfBags model = deferred_loss();
  model.bags.set_weight("t", Tensor<float>::zeros({5, 2}));
  const LossOfBags copy = model;
  const Program<> program = compile(trace(model, only_id(1)));
  TrainPipeline pipeline(model, Sgd{0.5F});
  const Dict<AnyTensor<>> tensors{{loss_table, table_t()}};
  load_state_dict(model, tensors);
  CHECK(program.run<Tensor<float>>(only_id(1)).item() == 22);
  CHECK(pipeline.step(only_id(1)).item() == 22);
  CHECK(row_of(model, 1) == Floats{1.5, 19.5});
  CHECK(row_of(copy, 1) == Floats{1.5, 19.5});

  load_state_dict(model, tensors);
  CHECK(pipeline.step(only_id(1)).item() == 22);
}

TEST_CASE("a load ties the model to neither the dict, nor its file, nor another model") {
  const auto path = fresh_folder() / "weights.safetensors";
  for (const bool is_deferred : {true, false}) {
    write_state_dict(Dict<AnyTensor<>>{{loss_table, table_t()}}, path);
    const Dict<AnyTensor<>> tensors = read_state_dict(path);
    std::vector<LossOfBags> models(3, deferred_loss());
    for (LossOfBags& model : models) model = is_deferred ? model : materialize(model);
    load_state_dict(models[0], tensors);
    load_state_dict(models[1], state_dict(models[0]));
    load_state_dict(models[2], read_state_dict(path));

    TrainPipeline(models[0], Sgd{0.5F}).step(only_id(1));
    CHECK(tensors[loss_table].as<float>() == table_t());
    tensors[loss_table].as<float>().mutable_data()[0] = 99;
    overwrite_file(path, "");
    CHECK(row_of(models[0], 0) == Floats{1, 10});
    CHECK(row_of(models[1], 1) == Floats{2, 20});
    CHECK(row_of(models[2], 1) == Floats{2, 20});
  }
}

TEST_CASE("a table of many pieces loads from a file, and what was written to the dict stays written") {
  const auto path = fresh_folder() / "weights.safetensors";
  const LossOfBags source = materialize(deferred_loss(300'000));
  write_state_dict(state_dict(source), path);
  const Dict<AnyTensor<>> tensors = read_state_dict(path);
  for (const auto& table : {source.bags.weight("t"), tensors[loss_table]}) table.as<float>().mutable_data()[5000] = 7;
  for (int again = 0; again < 2; ++again) {
    LossOfBags model = deferred_loss(300'000);
    load_state_dict(model, tensors);
    CHECK(std::memcmp(model.bags.weight("t").as<float>().data(), source.bags.weight("t").as<float>().data(),
                      size_in_bytes(source)) == 0);
  }
}

TEST_CASE("a deferred table takes a tensor without a copy if asked to, or if nothing else holds it") {
  LossOfBags model = deferred_loss();
  const Tensor<float> table = table_t();
  load_state_dict(model, {{loss_table, table}}, {.assign = true});
  CHECK(model.bags.weight("t").as<float>().data() == table.data());

  model = deferred_loss();
  Dict<AnyTensor<>> temporary{{loss_table, table.clone()}};
  const float* const address = temporary[loss_table].as<float>().data();
  load_state_dict(model, std::move(temporary));
  CHECK(model.bags.weight("t").as<float>().data() == address);
}

TEST_CASE("a load may swap two of the model's own weights, and never writes a borrowed one") {
  std::pair model(Tensor<float>{1, 2}, Tensor<float>{3, 4});
  load_state_dict(model, {{"0", model.second}, {"1", model.first}});
  CHECK(model == std::pair(Tensor<float>{3, 4}, Tensor<float>{1, 2}));
  load_state_dict(model, state_dict(model));
  CHECK(model.first == Tensor<float>{3, 4});

  const Floats lent{5, 6};
  model.first = Tensor<float>::borrow(lent);
  load_state_dict(model, {{"0", Tensor<float>{7, 8}}}, {.strict = false});
  CHECK(model.first == Tensor<float>{7, 8});
  CHECK(lent == Floats{5, 6});
}

TEST_CASE("a load that is not strict reports the names that did not match") {
  LossOfBags model = materialize(deferred_loss());
  const auto [missing, unexpected] = load_state_dict(model, {{"module.t", table_t()}}, {.strict = false});
  CHECK(missing == Keys{loss_table});
  CHECK(unexpected == Keys{"module.t"});
  const UnmatchedKeys none = load_state_dict(model, {{loss_table, table_t()}}, {.strict = false});
  CHECK((none.missing_keys.empty() && none.unexpected_keys.empty()));
}

TEST_CASE("a number that the model's type cannot hold is refused before anything is written") {
  std::pair model(Tensor<float>{1}, materialize(deferred_loss(5, DataType::fp16)));
  const auto before = clone(model);
  CHECK_ERROR("1.bags.embedding_bags.t.weight: ",
              load_state_dict(model, {{"0", Tensor<float>{2}}, {text("1.", loss_table), table_t() * 2000}}));
  CHECK(allclose(model, before, {0, 0}));
}

TEST_CASE("on request, a table that has grown takes the old rows from a state dict, and keeps its new ones") {
  for (const DataType format : {DataType::fp32, DataType::bf16, DataType::int8}) {
    const LossOfBags old = quantize(LossOfBags{collection_t({"a"})}, format);
    const LossOfBags fresh = materialize(deferred_loss(7, format));
    for (LossOfBags model : {deferred_loss(7, format), clone(fresh)}) {
      CHECK_ERROR("its last row shard is missing, or else it has grown", load_state_dict(model, state_dict(old)));
      load_state_dict(model, state_dict(old), {.grow_tables = true});
      for (Index id = 0; id < 7; ++id) CHECK(row_of(model, id) == row_of(id < 5 ? old : fresh, id));
    }
  }
  LossOfBags shrunk = deferred_loss(4);
  CHECK_ERROR("got float32[5, 2]", load_state_dict(shrunk, {{loss_table, table_t()}}, {.grow_tables = true}));
  Linear<> layer(2, 7, {.bias = false});
  CHECK_ERROR("got float32[5, 2]", load_state_dict(layer, {{"weight", table_t()}}, {.grow_tables = true}));
}

TEST_CASE("on request, a table that has grown takes the old rows and their state from a checkpoint") {
  for (const UpdateRule& rule : {UpdateRule(Adagrad{0.1F}), UpdateRule(RowWiseAdagrad{0.1F})}) {
    const auto folder = fresh_folder();
    const LossOfBags old{collection_t({"a"})};
    TrainPipeline first(old, Optimizer<>(rule));
    first.step(only_id(4));
    first.save_checkpoint(folder);

    const LossOfBags grown = materialize(deferred_loss(7));
    TrainPipeline second(grown, Optimizer<>(rule));
    second.step(only_id(6));  // State that the load must clear.
    const float new_row = row_of(grown, 6)[0];
    CHECK_ERROR("expected 7 rows, got 5; if the table has grown since, set grow_tables",
                second.load_checkpoint(folder));
    second.load_checkpoint(folder, {.grow_tables = true});
    first.step(only_id(4));
    second.step(Ids::from_lengths({"a"}, {4, 6}, {2}));
    for (Index id = 0; id < 5; ++id) CHECK(row_of(grown, id) == row_of(old, id));
    CHECK(row_of(grown, 6)[0] == doctest::Approx(new_row - 0.1));  // Adagrad's first step is its rate.
  }
}
