// Models with a node for each of many keys.

#include "tests/support/probe.hpp"
#include "tests/support/ranker.hpp"

using namespace jagrec;
using namespace test;

namespace {

Keys numbered_keys(Index count) {
  Strings names;
  for (Index i = 0; i < count; ++i) names.push_back(text("feature_", i));
  return names;
}

/// Collections of one table each, of three kinds, which all look up in one batch.
template <class B>
struct ManyCollections {
  std::vector<EmbeddingBagCollection<B>> pooled;
  std::vector<FeatureProcessedEmbeddingBagCollection<B>> positional;
  std::vector<EmbeddingCollection<B>> unpooled;
  JAGREC_FIELDS(pooled, positional, unpooled)

  auto operator()(const IdsOn<B>& ids) const {
    std::vector<FloatsOn<B>> rows;
    rows.reserve(pooled.size() + positional.size());
    for (const auto& bags : pooled) rows.push_back(bags(ids).values());
    for (const auto& bags : positional) rows.push_back(bags(ids).values());
    FloatsOn<B> loss = sum(concat(rows));
    for (const auto& tables : unpooled) loss = loss + sum(tables(ids).values().front().values());
    return std::pair(loss, concat(rows));
  }
};

ManyCollections<Cpu> many_collections(const Keys& keys) {
  ManyCollections<Cpu> model;
  for (Index i = 0; const std::string& key : keys) {
    const EmbeddingBagCollection<> bags({{key, 5, 2}}, {.is_weighted = i % 2 == 0});
    if (i % 10 == 0) {
      model.positional.push_back({bags, PositionWeightedModuleCollection<>{{key, 4}}});
    } else if (i % 10 == 1) {
      model.unpooled.push_back({{key, 5, 2}});
    } else {
      model.pooled.push_back(bags);
    }
    ++i;
  }
  return model;
}

/// The most nodes that read one input or one node's output.
Index most_readers_in(const Graph& graph) {
  Ints readers(graph.types().size());
  for (const Node& node : graph.nodes()) {
    for (const ValueId operand : node.operands) {
      if (operand != no_value) ++readers[operand];
    }
  }
  return std::ranges::max(readers);
}

}  // namespace

TEST_CASE("many collections on one batch compute and train as they do untraced, and share no batch among many") {
  const Keys keys = numbered_keys(70);
  const ManyCollections<Cpu> model = many_collections(keys);
  using Result = std::pair<Tensor<float>, Tensor<float>>;
  const Ids ids = random_batch(keys, {.weighted = true, .deduplicated = true, .seed = 1});
  const Exported<> traced = trace(model, ids);
  const Program<> program = compile(traced);
  CHECK(most_readers_in(traced.graph()) == 70);
  CHECK(most_readers_in(program.graph()) <= detail::most_readers);
  CHECK(program.run<Result>(ids) == model(ids));

  const Gradients<> gradients = differentiate(traced).run<Result>(ids).gradients;
  Floats uses(10);
  for (const Index id : ids.expand()["feature_3"].values().to_vector()) uses[2 * id + 1] = ++uses[2 * id];
  CHECK(gradients["pooled.1.embedding_bags.feature_3.weight"].to_dense() == matrix(5, uses));
}

TEST_CASE("a file of many collections grows with their number, and loads as the graph that was saved") {
  const std::filesystem::path path = fresh_folder() / "model.safetensors";
  const auto saved_bytes = [&](Index count, bool deduplicated) {
    const Keys keys = numbered_keys(count);
    const Exported<> traced =
        trace(many_collections(keys), random_batch(keys, {.weighted = true, .deduplicated = deduplicated}));
    save(traced, path);
    CHECK(load(path).graph() == traced.graph());
    return std::filesystem::file_size(path);
  };
  CHECK(saved_bytes(200, false) < 6 * saved_bytes(40, true));
}

TEST_CASE("a reader that does not know the list of cuts gets the same results, and a wrong list is refused") {
  const Keys keys = numbered_keys(40);
  const ManyCollections<Cpu> model = many_collections(keys);
  const Ids ids = random_batch(keys, {.weighted = true});
  const Exported<> traced = trace(model, ids);
  detail::StoredGraph stored = detail::store_graph(traced);
  const std::vector<detail::StoredCuts> cuts = detail::CutEditor(stored).insert();
  const auto& weights = traced.parameters().values();
  const Exported<> as_stored(detail::record_again(stored, weights, detail::ops_of(builtin_ops())), weights);
  CHECK(std::ranges::count(ops_of(as_stored), "permute") == 40);
  CHECK(compile(as_stored).run<std::pair<Tensor<float>, Tensor<float>>>(ids) == model(ids));

  const auto remove = [stored](const detail::StoredCuts& wrong) {
    detail::StoredGraph copy = stored;
    detail::CutEditor(copy).remove({wrong});
  };
  for (const Ints& nodes : {Ints{-1}, Ints{1}, Ints{0, 0}, Ints{std::ssize(stored.nodes) - 1}}) {
    CHECK_ERROR("expected a cut of the keys", remove({keys, nodes}));
  }
  CHECK_ERROR("expected a cut of the keys", remove({numbered_keys(41), cuts.front().nodes}));
}

TEST_CASE("a traced to_dict of many keys gives each key's part and its gradient") {
  const Keys keys = numbered_keys(1100);
  const Ids ids = random_batch(keys, {.samples = 2, .weighted = true, .deduplicated = true});
  const auto parts = [](const auto& weights, const auto& batch) {
    const auto dict = batch.with_weights(weights).to_dict();
    auto loss = sum(dict["feature_0"].weights());
    for (const auto& [key, bags] : dict) loss = loss + sum(bags.weights() * bags.weights());
    return std::pair(loss, dict.values());
  };
  using Result = decltype(parts(ids.weights(), ids));
  const Exported<> traced = trace_function(ids.weights(), parts, ids);
  CHECK(most_readers_in(compile(traced).graph()) <= detail::most_readers);
  const auto [result, gradients] = differentiate(traced).run<Result>(ids);
  CHECK(result == parts(ids.weights(), ids));
  Floats expected = (ids.weights() * 2).to_vector();
  for (Index i = 0; i < ids.length_per_key().front(); ++i) expected[i] += 1;
  CHECK(distance(gradients["parameters"].to_dense().to_vector(), expected) < 1e-6);
}

TEST_CASE("so does that of a KeyedTensor whose keys divide its rows") {
  const KeyedTensor<float> keyed(numbered_keys(40), Ints(40, 2), random_tensor({80, 3}, 1), 0);
  const auto parts = [](const auto& input) { return input.to_dict(); };
  const Program<> program = compile(trace(parts, keyed));
  CHECK(ops_of(program) == Strings{"regroup"});
  CHECK(program.run<Dict<Tensor<float>>>(keyed) == keyed.to_dict());
}

TEST_CASE("many slices of a matrix, which may overlap or be empty, are taken at once") {
  const auto slices = [](const auto& scale, const auto& x) {
    const auto scaled = x * scale;
    std::vector parts{scaled.columns(7, 0)};
    for (Index first = 1; first < 40; ++first) parts.push_back(scaled.columns(first, 2));
    return std::pair(sum(concat(parts)), parts);
  };
  const Tensor<float> x = matrix(2, Floats(100, 1));
  const Tensor<float> scale = random_tensor({50}, 1);
  const Exported<> traced = trace_function(scale, slices, x);
  CHECK(std::ranges::count(ops_of(compile(traced)), "columns") == 0);
  const auto [result, gradients] = differentiate(traced).run<decltype(slices(scale, x))>(x);
  CHECK(result == slices(scale, x));
  Floats expected(50);
  for (Index column = 1; column <= 40; ++column) expected[column] = column == 1 || column == 40 ? 2 : 4;
  CHECK(gradients["parameters"].to_dense().to_vector() == expected);
}
