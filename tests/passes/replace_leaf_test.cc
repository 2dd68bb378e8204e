#include "tests/support/probe.hpp"
#include "tests/support/ranker.hpp"
#include "tests/support/user_leaf.hpp"

using namespace jagrec;
using namespace test;

namespace {

template <class B>
struct Stage {
  EmbeddingBagCollection<B> bags;
  KTRegroupAsDict<B> regroup;
  JAGREC_FIELDS(bags, regroup)

  auto operator()(const IdsOn<B>& ids) const { return regroup(bags(ids))["x"]; }
};

template <class B>
struct Verdict {
  std::vector<FloatsOn<B>> stages;
  KeyedTensor<float, B> again;
  JAGREC_FIELDS(stages, again)
};

/// Nested modules in a list, alike in all but their paths, of which the first is called twice.
template <class B>
struct Cascade {
  std::vector<Stage<B>> stages;
  JAGREC_FIELDS(stages)

  Verdict<B> operator()(const IdsOn<B>& ids, const IdsOn<B>& others) const {
    return {{stages[0](ids), stages[1](ids)}, stages[0].bags(others)};
  }
};

/// Not a leaf, but it takes and gives what a collection does.
template <class B>
struct TwoHalves {
  EmbeddingBagCollection<B> first;
  EmbeddingBagCollection<B> second;
  JAGREC_FIELDS(first, second)

  KeyedTensor<float, B> operator()(const IdsOn<B>& ids) const {
    return KeyedTensor<float, B>::from_tensor_list({"b", "a"}, {second(ids).values(), first(ids).values()});
  }
};

Cascade<Cpu> cascade() {
  const Stage<Cpu> stage{collection_t({"a", "b"}), {{"x", {"b", "a"}}}};
  return {{stage, stage}};
}

void check_same(const Exported<>& exported, const Cascade<Cpu>& model) {
  const Ids ids = random_batch({"a", "b"}, {.samples = 4, .seed = 1});
  const Ids others = random_batch({"a", "b"}, {.samples = 2, .seed = 2});
  CHECK(allclose(compile(through_a_file(exported)).run<Verdict<Cpu>>(ids, others), model(ids, others), {0, 0}));
}

Exported<> traced_cascade() { return trace(cascade(), random_batch({"a", "b"}, {}), random_batch({"a", "b"}, {})); }

}  // namespace

TEST_CASE("each call of a leaf has its module's path, in nests and lists, and after loading") {
  const Exported<> traced = traced_cascade();
  CHECK(leaf_paths_of(traced) ==
        Strings{"stages.0.bags", "stages.0.regroup", "stages.1.bags", "stages.1.regroup", "stages.0.bags"});
  CHECK(traced.parameters().keys() == Keys{"stages.0.bags.embedding_bags.t.weight"});
  CHECK(through_a_file(traced).graph() == traced.graph());
  check_same(traced, cascade());

  const LeafCall leaf = traced.graph().leaves()[2];
  CHECK(leaf.name() == "torchrec.modules.embedding_modules.EmbeddingBagCollection");
  CHECK(leaf.operands == Ints{1, -1, -1, 2, -1, -1, 0});
  CHECK(leaf.parameter_names == Keys{"embedding_bags.t.weight"});
}

TEST_CASE("a loaded leaf becomes a module again, on the file's weights") {
  const Ranker<Cpu> model = ranker();
  const RankerBatch batch;
  const Exported<> loaded = through_a_file(batch.trace(model));
  const Ranker<Cpu> rebuilt{rebuild_leaf<EmbeddingBagCollection<>>(loaded, "plain"),
                            rebuild_leaf<EmbeddingBagCollection<>>(loaded, "weighted"),
                            rebuild_leaf<FeatureProcessedEmbeddingBagCollection<>>(loaded, "positional"),
                            rebuild_leaf<KTRegroupAsDict<>>(loaded, "regroup")};
  CHECK(allclose(rebuilt, model, {0, 0}));
  CHECK(batch.through(rebuilt) == batch.through(model));
  CHECK(rebuilt.plain.weight("u").as<float>().data() ==
        loaded.parameters()["plain.embedding_bags.u.weight"].as<float>().data());

  CHECK_ERROR("no leaf at \"bags\"; have [plain, weighted, positional, regroup]",
              rebuild_leaf<KTRegroupAsDict<>>(loaded, "bags"));
  CHECK_ERROR("plain: expected a torchrec.modules.regroup.KTRegroupAsDict, got a torchrec.modules.embedding_modules",
              rebuild_leaf<KTRegroupAsDict<>>(loaded, "plain"));
}

TEST_CASE("a loaded leaf can be swapped for a quantized one") {
  Ranker<Cpu> model = ranker();
  const RankerBatch batch;
  const auto before = batch.through(model);
  const Exported<> loaded = through_a_file(batch.trace(model));
  const Exported<> swapped =
      replace_leaf(loaded, "plain", quantize(rebuild_leaf<EmbeddingBagCollection<>>(loaded, "plain"), DataType::int4));
  model.plain = quantize(model.plain, DataType::int4);
  CHECK(batch.through(compile(through_a_file(swapped))) == batch.through(model));
  CHECK(batch.through(model) != before);
  CHECK(batch.through(compile(loaded)) == before);
  CHECK(swapped.parameters().size() == loaded.parameters().size());
  CHECK(swapped.parameters()["plain.embedding_bags.u.weight"].dtype() == DType::uint8);
  CHECK(leaf_paths_of(swapped) == leaf_paths_of(loaded));
}

TEST_CASE("consumers get the right columns from a module with other keys in another order, at no cost once fused") {
  const Ranker<Cpu> model = ranker();
  const RankerBatch batch;
  EmbeddingBagCollection<> reordered{
      {"u", 5, 2, {"c"}}, {"extra", 5, 7, {"p"}}, {"t", 5, 3, {"b", "a"}, Pooling::mean}};
  reordered.set_weight("t", model.plain.weight("t"));
  reordered.set_weight("u", model.plain.weight("u"));
  const Exported<> swapped = replace_leaf(batch.trace(model), "plain", reordered);
  CHECK(batch.through(compile(swapped, {.fuse = false})) == batch.through(model));
  const Program<> fused = compile(swapped);
  CHECK(batch.through(fused) == batch.through(model));
  CHECK(std::ranges::count(ops_of(fused), "regroup") <= 1);

  const KTRegroupAsDict<> regroup{{"y", {"c", "a"}}, {"z", {"d"}}, {"x", {"w", "b", "p"}}};
  CHECK(batch.through(compile(replace_leaf(swapped, "regroup", regroup))) == batch.through(model));
}

TEST_CASE("a swap reaches every call of its leaf, and leaves a table that was shared to its other users") {
  Cascade<Cpu> model = cascade();
  model.stages[0].bags.set_weight("t", random_tensor({5, 2}, 1));
  const Exported<> swapped = replace_leaf(traced_cascade(), "stages.0.bags", model.stages[0].bags);
  check_same(swapped, model);
  CHECK(swapped.parameters()["stages.1.bags.embedding_bags.t.weight"] == table_t());
  CHECK(swapped.parameters()["stages.0.bags.embedding_bags.t.weight"] == random_tensor({5, 2}, 1));

  model.stages[1].regroup = {{"x", {"a", "a"}}};
  check_same(replace_leaf(swapped, "stages.1.regroup", model.stages[1].regroup), model);
}

TEST_CASE("a table that is also read outside its leaf survives the swap") {
  const auto tied = [](const auto& bags, const auto& ids) {
    return linear(bags(ids).values(), bags.weight("t").template as<float>());
  };
  const Ids ids = Ids::from_lengths({"a"}, {0}, {1});
  EmbeddingBagCollection<> other = collection_t({"a"});
  other.set_weight("t", matrix(5, {1, 0, 0, 0, 0, 0, 0, 0, 0, 0}));
  const Exported<> swapped = replace_leaf(trace_function(collection_t({"a"}), tied, ids), "parameters", other);
  CHECK(compile(through_a_file(swapped)).run<Tensor<float>>(ids).to_vector() == Floats{1, 2, 3, 4, 5});
}

TEST_CASE("a leaf can be swapped for a module that is made of leaves") {
  const TwoHalves<Cpu> halves{collection_t({"a"}), collection_t({"b"})};
  const Exported<> swapped = replace_leaf(traced_cascade(), "stages.1.bags", halves);
  check_same(swapped, cascade());
  CHECK(std::ranges::count(leaf_paths_of(swapped), "stages.1.bags.second") == 1);
}

TEST_CASE("a new module may read weights that the old one ignored") {
  const Ids ids = random_batch({"a"}, {.weighted = true});
  const auto parts =
      std::pair(PositionWeightedModuleCollection<>(Dict<Tensor<float>>{{"a", {4, 3, 2, 1}}}), collection_t({"a"}));
  const auto chained = [](const auto& model, const auto& batch) { return model.second(model.first(batch)).values(); };
  const Exported<> traced = trace_function(parts, chained, ids);
  CHECK(ops_of(compile(traced)) == Strings{"embedding_bag_collection"});
  const auto weighted = collection_t({"a"}, Pooling::sum, /*is_weighted=*/true);
  CHECK(compile(replace_leaf(traced, "parameters.1", weighted)).run<Tensor<float>>(ids) ==
        weighted(parts.first(ids)).values());
  CHECK_ERROR("at result.values, expected the tensor that the old module passed on",
              replace_leaf(traced, "parameters.0", HashIds<>{{"a", 3}}));
}

TEST_CASE("a module that does not fit is refused, with the place") {
  const Exported<> traced = traced_cascade();
  CHECK_ERROR("have [stages.0.bags, stages.0.regroup, stages.1.bags, stages.1.regroup]",
              replace_leaf(traced, "bags", collection_t({"a"})));
  CHECK_ERROR("replace_leaf: at result, KeyedTensor: key \"b\" not found",
              replace_leaf(traced, "stages.0.bags", collection_t({"a"})));
  CHECK_ERROR("expected a width of 2 for \"a\", got 3",
              replace_leaf(traced, "stages.0.bags", EmbeddingBagCollection<>{{"t", 5, 3, {"a", "b"}}}));
  CHECK_ERROR("at result.x, expected float32[?, 4], got float32[?, 2]",
              replace_leaf(traced, "stages.0.regroup", KTRegroupAsDict<>{{"x", {"a"}}}));
  CHECK_ERROR("at args.0, expected list, got KeyedJaggedTensor",
              replace_leaf(traced, "stages.0.regroup", collection_t({"a"})));
}

TEST_CASE("a user's leaf is traced, trained, saved, rebuilt and swapped like the library's") {
  const Ids ids = Ids::from_lengths({"a"}, {0, 1}, {2}).with_weights({0, 2});
  const auto parts =
      std::pair(acme::Decay<Cpu>{Tensor<float>{0.5F}.reshape({})}, collection_t({"a"}, Pooling::sum, true));
  const auto loss = [](const auto& model, const auto& batch) { return sum(model.second(model.first(batch)).values()); };
  const Exported<> loaded = through_a_file(trace_function(parts, loss, ids), builtin_ops().add<acme::DecayOp>());
  CHECK(loaded.graph().leaves().front().name() == "acme.Decay");

  // The loss is 11 + 22 exp(-2 rate).
  const auto step = differentiate(loaded, builtin_gradient_rules().add<acme::DecayOp>()).run<Tensor<float>>(ids);
  CHECK(step.result.item() == doctest::Approx(11 + 22 * std::exp(-1.0)));
  CHECK(step.gradients["parameters.0.rate"].to_dense().item() == doctest::Approx(-44 * std::exp(-1.0)));

  CHECK(rebuild_leaf<acme::Decay<Cpu>>(loaded, "parameters.0").rate.item() == 0.5F);
  const acme::Decay<Cpu> none{Tensor<float>::zeros({})};
  CHECK(compile(replace_leaf(loaded, "parameters.0", none)).run<Tensor<float>>(ids).item() == 33);
}
