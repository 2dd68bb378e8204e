// Running a program whose C++ types are not known, on batches of either form, and the kinds of its errors.

#include <jagrec/jagrec.hpp>

#include "tests/support/allocations.hpp"
#include "tests/support/batches.hpp"
#include "tests/support/files.hpp"
#include "tests/support/probe.hpp"

using namespace jagrec;
using namespace test;

namespace {

template <class B>
struct FlatRequest {
  FloatsOn<B> dense;
  IdsOn<B> ids;
  Dict<FloatsOn<B>> extras;
  JAGREC_FIELDS(dense, ids, extras)
};

template <class B>
struct FlatModel {
  EmbeddingBagCollection<B> bags = collection_t({"a"});
  JAGREC_FIELDS(bags)

  auto operator()(const FlatRequest<B>& request) const {
    const auto pooled = bags(request.ids);
    return std::tuple(Dict<FloatsOn<B>>{{"score", concat({pooled.values(), request.dense})}}, pooled, request.ids["a"]);
  }
};

FlatRequest<Cpu> flat_request(unsigned seed) {
  return {random_tensor({3, 1}, seed), random_batch({"a", "b"}, {.seed = seed}), {{"unread", Tensor<float>{1}}}};
}

/// The same samples as a fixed batch, a variable one, and one that shares bags.
std::vector<Ids> forms_of(const Ids& shared) {
  const Ids fixed = shared.expand();
  return {fixed, Ids::from_jt_dict(Dict<JaggedTensor<Index>>(fixed.to_dict()), {.force_variable_stride = true}),
          shared};
}

template <class Action>
std::optional<ErrorKind> kind_of_error(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.kind();
  }
  return std::nullopt;
}

}  // namespace

TEST_CASE("a program lists its inputs and outputs") {
  FlatRequest<Cpu> example = flat_request(1);
  example.dense = mark_dynamic(example.dense, 0, {.name = "batch"});
  example.ids = mark_dynamic(example.ids, {.samples = {"batch"}});
  const Program program = compile(trace(FlatModel<Cpu>{}, example));
  Strings ports;
  for (const Port& port : program.inputs()) ports.push_back(text(port));
  for (const Port& port : program.outputs()) ports.push_back(text(port));
  CHECK(ports ==
        Strings{"args.0.dense: float32[batch, 1]", "args.0.ids: KeyedJaggedTensor of int64[?] with keys [a, b]",
                "args.0.extras.unread: float32[?], optional", "result.0.score: float32[batch, 3]",
                "result.1: KeyedTensor of float32[batch, 2] with keys [a]", "result.2: JaggedTensor of int64[?]"});
  CHECK(program.inputs()[1].required_keys == Keys{"a"});
}

TEST_CASE("the flat run gives what the model does") {
  const FlatModel<Cpu> model;
  const LiveProgram program(compile(trace(model, flat_request(1))));
  const FlatRequest<Cpu> request = flat_request(2);
  const auto [scores, pooled, bags] = model(request);
  for (const Ids& ids : {request.ids, request.ids.permute({1, 0}), request.ids.permute({0})}) {
    const auto outputs = program.run({{"args.0.ids", ids}, {"args.0.dense", request.dense}});
    CHECK(outputs["result.0.score"].as<Tensor<float>>() == scores["score"]);
    CHECK(outputs["result.1"].as<KeyedTensor<float>>() == pooled);
    CHECK(outputs["result.2"].as<JaggedTensor<Index>>() == bags);
    CHECK_ERROR("expected a tensor, got a KeyedTensor", outputs["result.1"].as<Tensor<float>>());
  }

  Workspace workspace;
  const std::array<AnyValue<>, 3> inputs{request.dense, request.ids, {}};
  std::array<AnyValue<>, 3> outputs;
  program.run(workspace, inputs, outputs);
  CHECK(count_allocations([&] { program.run(workspace, inputs, outputs); }) == 0);
  CHECK(outputs[0].values() == scores["score"]);

  CHECK_ERROR("key \"dense\" not found; have [args.0.dense,", program.run({{"dense", request.dense}}));
  CHECK_ERROR("at args.0.ids, expected KeyedJaggedTensor, got none", program.run({{"args.0.dense", request.dense}}));
  CHECK_ERROR("at args.0.dense, expected tensor, got KeyedJaggedTensor", program.run({{"args.0.dense", request.ids}}));
  CHECK_ERROR("got 2 values", program.run(workspace, std::span(inputs).first(2), outputs));
  CHECK_ERROR("got room for 1", program.run(workspace, inputs, std::span(outputs).first(1)));
}

TEST_CASE("one file serves fixed and variable batches, whichever it was traced on") {
  const std::filesystem::path path = fresh_folder() / "model";
  const auto check = [&](const auto& module, const auto& function, bool weighted) {
    for (const Ids& example : forms_of(random_batch({"a", "b", "c"}, {.weighted = weighted, .deduplicated = true}))) {
      save(trace_function(module, function, example), path);
      const Program program = compile(load(path));
      for (unsigned seed = 1; seed < 6; ++seed) {
        const Keys keys = seed % 2 == 0 ? Keys{"a", "b", "c"} : Keys{"b", "other", "a"};
        const auto forms = forms_of(
            random_batch(keys, {.samples = seed - 1, .weighted = weighted, .deduplicated = true, .seed = seed}));
        for (const Ids& ids : forms) CHECK(program.run<Tensor<float>>(ids) == function(module, forms[0]));
      }
    }
  };
  for (const bool weighted : {false, true}) {
    const auto bags = collection_t({"a", "b"}, Pooling::mean, weighted);
    check(bags, [](const auto& tables, const auto& ids) { return tables(ids).values(); }, weighted);
    check(
        std::tuple(TruncateBags<>{{"a", 2}}, bags),
        [](const auto& modules, const auto& ids) { return std::get<1>(modules)(std::get<0>(modules)(ids)).values(); },
        weighted);
  }
}

TEST_CASE("a batch that only lookups read is not copied for its form") {
  const auto bags = collection_t({"a", "b"});
  const auto forms = forms_of(random_batch({"a", "b"}, {.deduplicated = true}));
  for (const Ids& example : forms) {
    const Program program = compile(trace(bags, example));
    Workspace workspace;
    for (const Ids& ids : forms) {
      program.run<KeyedTensor<float>>(workspace, ids);
      CHECK(count_allocations([&] { program.run<KeyedTensor<float>>(workspace, ids); }) == 0);
    }
  }
}

TEST_CASE("a program that was traced on one form can take the place of one traced on another") {
  const auto bags = collection_t({"a", "b"});
  const auto forms = forms_of(random_batch({"a", "b"}, {.deduplicated = true}));
  for (const Ids& first : forms) {
    LiveProgram live(compile(trace(bags, first)));
    for (const Ids& next : forms) {
      live.publish(compile(trace(bags, next)));
      CHECK(live.run<KeyedTensor<float>>(first) == bags(first));
    }
  }
}

TEST_CASE("an error says what kind it is") {
  const std::filesystem::path folder = fresh_folder();
  const auto bags = collection_t({"a"});
  const Ids ids = Ids::from_lengths({"a"}, {1}, {1});
  const Exported model = trace(bags, ids);
  const Program program = compile(model);
  save(model, folder / "model");
  write_file(folder / "short", read_file(folder / "model").substr(0, 100));
  const auto run = [&](const auto& batch) { return kind_of_error([&] { program.run<KeyedTensor<float>>(batch); }); };
  CHECK(run(Ids::from_lengths({"a"}, {99}, {1})) == ErrorKind::bad_request);
  CHECK(run(Ids::from_lengths({"b"}, {1}, {1})) == ErrorKind::bad_request);
  CHECK(run(Tensor<float>{1}) == ErrorKind::bad_request);
  CHECK(kind_of_error([&] { load(folder / "missing"); }) == ErrorKind::bad_file);
  CHECK(kind_of_error([&] { load(folder / "short"); }) == ErrorKind::bad_file);
  CHECK(kind_of_error([&] { load(folder / "model", {.ops = {}}); }) == ErrorKind::bad_file);
  CHECK(kind_of_error([&] { save(model, folder / "missing" / "model"); }) == ErrorKind::bad_file);
  CHECK(kind_of_error([&] { read_state_dict(folder / "short"); }) == ErrorKind::bad_file);

  // It stays one through the calls that add their own names to the message.
  const Cpu full({.memory = std::pmr::null_memory_resource()});
  CHECK(kind_of_error([&] { load(folder / "model", {.copy_weights = true, .backend = full}); }) ==
        ErrorKind::out_of_memory);
  CHECK(run(to(Ids::from_lengths({"b", "a"}, {1}, {0, 1}), full)) == ErrorKind::out_of_memory);

  const Error error(ErrorKind::device, "a: b", "c: d");
  CHECK(text(error.what(), '|', error.operation(), '|', error.reason()) == "a: b: c: d|a: b|c: d");
  CHECK(Error("a: b").reason() == "a: b");
}
