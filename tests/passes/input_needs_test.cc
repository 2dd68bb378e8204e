// Requests that leave out what a model does not read.

#include "tests/dist/zoo.hpp"
#include "tests/support/probe.hpp"
#include "tests/support/ranker.hpp"
#include "tests/support/thread_ranks.hpp"

using namespace jagrec;
using namespace test;

namespace {

Ids without_key(const Ids& batch, const std::string& key) {
  Ints others;
  for (Index i = batch.keys().size() - 1; i >= 0; --i) {
    if (batch.keys()[i] != key) others.push_back(i);
  }
  return batch.permute(others);
}

/// `function(bags, ids)`, traced with the keys a to d, gives the untraced result without any key but those `needed`.
template <class Function>
void check_needs(const Keys& needed, const Function& function) {
  const Probe<EmbeddingBagCollection<>, Function> model{collection_t({"a"}, Pooling::sum, true), function};
  const Keys keys{"d", "a", "b", "c"};
  for (int form = 0; form < 3; ++form) {
    CAPTURE(form);
    const auto batch = [&](Index samples, unsigned seed) {
      const Ids ids =
          random_batch(keys, {.samples = samples, .weighted = true, .deduplicated = form == 1, .seed = seed});
      return form == 2 ? Ids::from_jt_dict(ids.to_dict(), {.force_variable_stride = true}) : ids;
    };
    const Program<> program = compile(through_a_file(trace(model, batch(3, 1))));
    Ids least = batch(5, 2);
    for (const std::string& key : keys) {
      CAPTURE(key);
      if (needed.contains(key)) {
        CHECK_ERROR(text("key \"", key, "\" not found").c_str(), program.run<Tensor<float>>(without_key(least, key)));
        continue;
      }
      least = without_key(least, key);
      CHECK(program.run<Tensor<float>>(least) == model(least));
    }
  }
}

template <class B>
struct LossOfA {
  EmbeddingBagCollection<B> bags;
  HashIds<B> hash;
  JAGREC_FIELDS(bags, hash)

  FloatsOn<B> operator()(const IdsOn<B>& ids) const { return sum(bags(hash(ids)).values()); }
};

}  // namespace

TEST_CASE("a program needs the keys that its model reads, and no others") {
  check_needs({"a"}, [](const auto& bags, const auto& ids) { return bags(ids).values(); });
  check_needs({"b"}, [](const auto& /*bags*/, const auto& ids) { return ids.to_dict()["b"].weights(); });
  check_needs({"a", "b"}, []<class B>(const auto& bags, const IdsOn<B>& ids) {
    return bags(FilterIds<B>{{"a", 1}}(TruncateBags<B>{{"b", 1}}(HashIds<B>{{"a", 3}}(ids)))).values();
  });
  check_needs({"b", "c"}, []<class B>(const auto& bags, const IdsOn<B>& ids) {
    return bags(SelectKeys<B>{renamed("x", "a")}(CrossFeatures<B>{{"x", "b", "c", 5}}(ids))).values();
  });
  check_needs({"a"}, []<class B>(const auto& bags, const IdsOn<B>& ids) {
    return bags(IdsOn<B>::join({ids.slice(1, 2), ids}).deduplicate().expand()).values();
  });
  check_needs({"a"}, []<class B>(const auto& bags, const IdsOn<B>& ids) {
    const IdsOn<B> fixed = IdsOn<B>::from_jt_dict(ids.to_dict()).expand();
    const IdsOn<B> rebuilt = IdsOn<B>::from_lengths(ids.keys(), fixed.values(), fixed.lengths());
    return bags(rebuilt.with_weights(abs(fixed.weights()) * 2)).values();
  });
  check_needs({"a", "b", "c", "d"},
              [](const auto& bags, const auto& ids) { return bags(ids).values() * sum(ids.weights()); });
}

TEST_CASE("every kind of collection, and a KeyedTensor, lets a request leave out the keys that it ignores") {
  const Ranker<Cpu> model = ranker({{"x", {"d", "w", "b", "p"}}, {"y", {"c", "a"}}});
  RankerBatch example;
  example.ids = random_batch({"a", "b", "unused", "c", "p"}, {});
  example.scored = random_batch({"unused", "w"}, {.weighted = true});
  example.dense = {{"e", "d", "f"}, {3, 2, 1}, random_tensor({3, 6}, 1)};
  RankerBatch request({.samples = 4, .seed = 1});
  for (const bool fuse : {false, true}) {
    CHECK(request.through(compile(example.trace(model), {fuse})) == request.through(model));
  }
  request.dense = {{"e"}, {3}, random_tensor({4, 3}, 1)};
  CHECK_ERROR("at args.2, KeyedTensor: key \"d\" not found", request.through(compile(example.trace(model))));

  for (const int key_dim : {0, 1}) {
    const auto second = [](const auto& keyed) { return keyed["b"] * 2; };
    const Program<> program =
        compile(trace(second, KeyedTensor<float>({"a", "b", "c"}, {1, 2, 1}, random_tensor({4, 4}, 1), key_dim)));
    const KeyedTensor<float> keyed({"b", "a"}, {2, 3}, random_tensor({5, 5}, 2), key_dim);
    CHECK(program.run<Tensor<float>>(keyed) == second(keyed));
    CHECK_ERROR("\"b\" not found", program.run<Tensor<float>>(KeyedTensor<float>({"a"}, {1}, matrix(1, {1}), key_dim)));
  }
}

TEST_CASE("columns that are not read keep their values if they are given, since a gradient may pass through them") {
  const auto first_scaled = [](const auto& weight, const auto& keyed) {
    const std::remove_cvref_t<decltype(keyed)> scaled(keyed.keys(), keyed.length_per_key(), weight / keyed.values());
    return sum(scaled["a"]);
  };
  const Probe<Tensor<float>, decltype(first_scaled)> model{{4}, first_scaled};
  TrainPipeline pipeline(model, Sgd{1});
  CHECK(pipeline.step(KeyedTensor<float>({"a", "b"}, {1, 1}, matrix(1, {1, 2}))).item() == 4);
  CHECK(pipeline.step(KeyedTensor<float>({"b", "a"}, {1, 1}, matrix(1, {2, 1}))).item() == 3);
}

TEST_CASE("a Dict may leave out the entries that are not read") {
  using Entries = Dict<Tensor<float>>;
  const auto scaled = [](const auto& weight, const auto& entries) { return sum(entries["a"] * weight); };
  const Tensor<float> x = mark_dynamic(Tensor<float>{1, 2}, 0, {"batch"});
  const Probe<Tensor<float>, decltype(scaled)> model{{3}, scaled};
  const Program<> program = compile(trace(model, Entries{{"unused", x}, {"a", x}}));
  CHECK(program.run<Tensor<float>>(Entries{{"a", {1, 2, 4}}}).item() == 21);
  CHECK_ERROR("run: at args.0, Dict: key \"a\" not found", program.run<Tensor<float>>(Entries{{"unused", x}}));
  TrainPipeline pipeline(model, Sgd{1});
  CHECK(pipeline.step(Entries{{"unused", x}, {"a", x}}).item() == 9);
  CHECK(pipeline.step(Entries{{"a", {1}}}).item() == 0);
}

TEST_CASE("a std::map may stand for a Dict, and nullopt for what is not read") {
  using Entries = Dict<Tensor<float>>;
  const auto scaled = [](const auto& weight, const auto& entries) { return sum(entries["z"] * weight + entries["a"]); };
  const Probe<Tensor<float>, decltype(scaled)> model{{3}, scaled};
  const Program<> program = compile(trace(model, Entries{{"z", {1}}, {"unused", {1}}, {"a", {1}}}));
  using Map = std::map<std::string, std::optional<Tensor<float>>>;
  const Tensor<float> two{2};
  CHECK(program.run<Tensor<float>>(Map{{"a", Tensor<float>{1}}, {"unused", std::nullopt}, {"z", two}}).item() == 7);
  CHECK_ERROR("at args.0.a", program.run<Tensor<float>>(Map{{"a", std::nullopt}, {"z", two}}));
}

TEST_CASE("training and sharding leave a key that is not read optional") {
  const Ids example = Ids::from_lengths({"unused", "a"}, {3, 0}, {1, 1});
  const Ids request = Ids::from_lengths({"a"}, {6}, {1});
  const auto make = [] { return LossOfA<Cpu>{collection_t({"a"}), {{"a", 5}}}; };
  CHECK(differentiate(trace(make(), example)).run<Tensor<float>>(request).result.item() == 22);
  const auto train = [&](auto&& pipeline) {
    ListSource<Ids> source{{example, request, request}};
    Floats losses;
    while (const auto loss = pipeline.progress(source)) losses.push_back(loss->item());
    return losses;
  };
  CHECK(train(TrainPipeline(make(), Sgd{0.5F})) == Floats{11, 22, 21});
  CHECK(train(SparseDistPipeline(make(), Sgd{0.5F})) == Floats{11, 22, 21});
  const auto on_rank = [&](const Communicator& world) {
    const LossOfA<Cpu> model = make();
    const Sharding sharding(model, world, {.type = ShardingType::row_wise});
    CHECK(train(SparseDistPipeline(model, Sgd{0.5F}, {.sharding = sharding})) == Floats{22, 44, 40});
  };
  CHECK(on_threads(2, on_rank) == Strings{"", ""});
}

TEST_CASE("a module that takes another's place decides which keys are needed") {
  const Exported<> model = trace(LossOfA<Cpu>{collection_t({"a"}), {{"a", 5}}}, random_batch({"a", "b"}, {}));
  const Program<> program = compile(replace_leaf(model, "bags", collection_t({"a", "b"})));
  CHECK_ERROR("key \"b\" not found", program.run<Tensor<float>>(random_batch({"a"}, {})));
}

TEST_CASE("a published program may need any key that the first was traced with") {
  const auto reading = [](const Strings& features, const Keys& traced) {
    return compile(trace(LossOfA<Cpu>{collection_t(features), {{"a", 5}}}, random_batch(traced, {})));
  };
  LiveProgram live(reading({"a"}, {"a", "b"}));
  live.publish(reading({"a"}, {"c", "a"}));
  CHECK(live.run<Tensor<float>>(Ids::from_lengths({"a"}, {1}, {1})).item() == 22);
  CHECK_ERROR("at args.0, expected keys among [a, b] as in the first program, got [a, c]",
              live.publish(reading({"a", "c"}, {"a", "c"})));
  live.publish(reading({"a", "b"}, {"a", "b"}));
  CHECK_ERROR("key \"b\" not found", live.run<Tensor<float>>(Ids::from_lengths({"a"}, {1}, {1})));

  const auto column = [](const std::string& key, const Keys& keys, const Ints& widths) {
    const auto read = [](const std::string& name, const auto& keyed) { return sum(keyed[name]); };
    const KeyedTensor<float> example(keys, widths, random_tensor({1, widths[0] + widths[1]}, 1));
    return compile(trace_function(key, read, example));
  };
  LiveProgram dense(column("a", {"a", "b"}, {1, 2}));
  dense.publish(column("a", {"c", "a"}, {5, 1}));
  dense.publish(column("b", {"a", "b"}, {1, 2}));
  CHECK_ERROR("expected keys among [a, b]", dense.publish(column("c", {"a", "c"}, {1, 2})));
  CHECK_ERROR("expected a width of 1 for \"a\"", dense.publish(column("a", {"a", "b"}, {2, 1})));
}
