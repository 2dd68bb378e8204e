#include <jagrec/jagrec.hpp>

#include "tests/support/files.hpp"
#include "tests/support/raw_ids.hpp"
#include "tests/support/thread_ranks.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Renames the key between the map and the table. A weight of NaN makes the step fail.
template <class B>
struct Renaming {
  MapIds<B> map;
  SelectKeys<B> select{renamed("a", "t")};
  EmbeddingBagCollection<B> bags;
  JAGREC_FIELDS(map, select, bags)

  FloatsOn<B> operator()(const IdsOn<B>& ids) const { return sum(bags(select(map(ids))).values()); }
};

Renaming<Cpu> renaming(const IdPolicy& policy = {}) {
  return {.map{{"a", 3, {}, policy}}, .bags = EmbeddingBagCollection<>({{"t", 3, 2}}, {.is_weighted = true})};
}

Ids weighted_bag(const Ints& ids, float weight = 1) {
  return Ids::from_lengths({"other", "a"}, ids, Ints{0, std::ssize(ids)}).with_weights(Floats(ids.size(), weight));
}

Floats weights_of_id(const Renaming<Cpu>& model, Index id) {
  const Index row = model.map(weighted_bag({id})).values().item();
  return model.bags.weight("t").as<float>().rows(row, 1).to_vector();
}

/// Without the counts of unknown ids.
template <class Model>
std::vector<AnyTensor<Cpu>> trained_state(const Model& model) {
  std::vector<AnyTensor<Cpu>> tensors;
  for (const auto& [path, tensor] : state_dict(model)) {
    if (!detail::is_counter(path)) tensors.push_back(tensor.clone());
  }
  return tensors;
}

void train_on_all(auto& pipeline, RawSource source) {
  while (pipeline.progress(source)) continue;
}

/// Looks the rows of its two maps up in some roundabout way.
template <class B>
struct Roundabout {
  MapIds<B> map{{"a", 3}, {"b", 3}};
  FloatsOn<B> first = FloatsOn<B>::zeros({3, 2});
  FloatsOn<B> second = FloatsOn<B>::zeros({3, 2});
  std::string way{};
  JAGREC_FIELDS(map, first, second, way)

  FloatsOn<B> operator()(const IdsOn<B>& ids) const {
    const IdsOn<B> rows = map(ids);
    const auto a = rows["a"].values();
    const auto b = rows["b"].values();
    const auto both = [&](const auto& x, const auto& y) {
      return sum(jagrec::embedding(x, first)) + sum(jagrec::embedding(y, second));
    };
    if (way == "where") return both(jagrec::where(a >= 0, a, jagrec::arange(a.size(0), a.backend())), b);
    if (way == "positions") return both(a, jagrec::arange(a.size(0), a.backend()));
    if (way == "arithmetic") return both(a * 0, b);
    if (way == "index_select") return sum(jagrec::index_select(first, 0, a));
    if (way == "two maps") return both(a, a) + both(b, b);
    return both(jagrec::select(jagrec::stack({a, b}, 1), 1, 0), b);
  }
};

const IdPolicy choosy{.admit_after = 2, .time_to_live = 5};

}  // namespace

TEST_CASE("a reused row gets fresh weights and a cleared optimizer state") {
  for (const UpdateRule& rule : std::vector<UpdateRule>{Adagrad{0.5F}, RowWiseAdagrad{0.5F}}) {
    const Renaming<Cpu> used = renaming();
    TrainPipeline on_used(used, Optimizer<>(rule, rule));
    for (int step = 0; step < 3; ++step) on_used.step(weighted_bag({10, 20}));
    on_used.step(weighted_bag({20, 30}));
    CHECK(used.map.ids("a") == std::vector<std::optional<Index>>{30, 20, {}});

    const Renaming<Cpu> unused = renaming();
    TrainPipeline on_unused(unused, Optimizer<>(rule, rule));
    on_unused.step(weighted_bag({5, 30}));
    CHECK(weights_of_id(used, 30) == weights_of_id(unused, 30));
    CHECK(weights_of_id(unused, 5) != weights_of_id(unused, 30));
  }
}

TEST_CASE("an id trains its own row in the step that admits it, and the shared row until then") {
  const Renaming<Cpu> model = renaming({.admit_after = 2});
  TrainPipeline pipeline(model, Sgd{100});
  pipeline.step(weighted_bag({10}));
  CHECK(model.map.size("a") == 0);
  const Floats shared = weights_of_id(model, 99);
  CHECK(shared[0] < -99);
  pipeline.step(weighted_bag({10}));
  CHECK(weights_of_id(model, 99) == shared);
  CHECK(weights_of_id(model, 10)[0] == doctest::Approx(-100).epsilon(0.01));
}

TEST_CASE("a step that fails admits nothing and evicts nothing") {
  const auto run = [](bool fails) {
    const Renaming<Cpu> model = renaming();
    TrainPipeline pipeline(model, Adam{0.1F});
    pipeline.step(weighted_bag({10, 20, 20}));
    const auto before = trained_state(model);
    if (fails) CHECK_ERROR("finite loss", pipeline.step(weighted_bag({30, 40}, test::nan)));
    CHECK(trained_state(model) == before);
    pipeline.step(weighted_bag({20, 50}));
    return trained_state(model);
  };
  CHECK(run(true) == run(false));
}

TEST_CASE("evaluation, a frozen map and frozen tables admit nothing") {
  RawModel<Cpu> model = materialize(raw_model());
  TrainPipeline evaluating(model, Sgd{});
  evaluating.eval();
  evaluating.step(raw_batch(0));
  TrainPipeline(RawModel<Cpu>{freeze(model.map), model.bags, model.sequences, model.head}, Sgd{}).step(raw_batch(0));
  TrainPipeline(RawModel<Cpu>{model.map, freeze(model.bags), freeze(model.sequences), model.head}, Sgd{})
      .step(raw_batch(0));
  CHECK(model.map.size("user") + model.map.size("items") == 0);

  model.sequences = freeze(model.sequences);
  CHECK_ERROR("tables of map.items.id_table to be trained, or none", TrainPipeline(model, Sgd{}).step(raw_batch(0)));
}

TEST_CASE("rows are followed through ops that move them, and a model in which they cannot be is refused") {
  const auto step = [](const std::string& way) {
    const Roundabout<Cpu> model{.way = way};
    TrainPipeline(model, Sgd{0}).step(Ids::from_lengths({"a", "b"}, Ints{10, 20}, Ints{1, 1}));
    const auto is_reset = [](const Tensor<float>& table) { return table.data()[0] != 0; };
    return std::pair(is_reset(model.first), is_reset(model.second));
  };
  CHECK(step("where") == std::pair(true, true));
  CHECK(step("positions") == std::pair(true, false));
  for (const char* way : {"arithmetic", "index_select", "two maps", "stack"})
    CHECK_ERROR("cannot tell which rows", step(way));
}

TEST_CASE("a table that does not fit its map is refused at the first step") {
  Renaming<Cpu> model = renaming({.unknown_ids = UnknownIds::zeros});
  CHECK_ERROR("expected BadIds::skip", TrainPipeline(model, Sgd{}).step(weighted_bag({1})));
  model.map = MapIds<>{{"a", 4}};
  CHECK_ERROR("expected the 4 rows of map", TrainPipeline(model, Sgd{}).step(weighted_bag({1})));
}

TEST_CASE("every sample of a variable batch is a sighting") {
  const Renaming<Cpu> model = renaming({.admit_after = 3});
  const Ids batch = Ids::from_variable_batch({"a"}, Ints{10, 20}, Ints{1, 1}, Ints{2})
                        .with_inverse_indices(Tensor<Index>{1, 0, 1, 1}.reshape({1, 4}))
                        .with_weights(Floats{1, 1});
  TrainPipeline(model, Sgd{}).step(batch);
  CHECK(model.map.ids("a") == std::vector<std::optional<Index>>{20, {}, {}});
}

TEST_CASE("the pipelines, threads and a checkpoint in between all give the same ids and weights") {
  for (const IdPolicy& policy : {choosy, IdPolicy{.unknown_ids = UnknownIds::zeros, .eviction = Eviction::oldest}}) {
    const auto fresh = [&] { return materialize(raw_model(policy)); };
    TrainPipeline plain(fresh(), Adagrad{0.1F});
    train_on_all(plain, {0, 12});
    const auto expected = trained_state(plain.model());
    CHECK(plain.model().map.size("items") > 10);

    CompiledPipeline compiled(to(fresh(), Cpu({.threads = 2})), Adagrad{0.1F});
    train_on_all(compiled, {0, 12});
    CHECK(trained_state(compiled.model()) == expected);

    const auto folder = fresh_folder();
    SparseDistPipeline ahead(fresh(), Adagrad{0.1F});
    RawSource source{0, 12};
    for (int step = 0; step < 7; ++step) ahead.progress(source);
    ahead.save_checkpoint(folder);
    while (ahead.progress(source)) continue;
    CHECK(trained_state(ahead.model()) == expected);
    CHECK(ahead.explain().steps.front().reason == "it depends on map.user.id_table, which is trained");

    TrainPipeline resumed(fresh(), Adagrad{0.1F});
    for (auto* const pipeline : {&resumed, &plain}) {
      pipeline->load_checkpoint(folder);
      train_on_all(*pipeline, {7, 12});
      CHECK(trained_state(pipeline->model()) == expected);
    }
  }
}

TEST_CASE("any number of ranks gives the ids of one process, under any sharding") {
  TrainPipeline alone(materialize(raw_model(choosy)), Adagrad{0.1F});
  const auto folder = fresh_folder();
  train_on_all(alone, {0, 4});
  alone.save_checkpoint(folder);
  train_on_all(alone, {4, 12});
  alone.eval();

  int ranks = 1;
  for (const ShardingType type :
       {ShardingType::row_wise, ShardingType::column_wise, ShardingType::table_wise, ShardingType::replicated}) {
    const Floats expected = std::get<1>(alone.step(raw_batch(11))).to_vector();
    const auto errors = on_threads(ranks = ranks % 3 + 2, [&](const Communicator& world) {
      const RawModel<Cpu> model = raw_model(choosy);
      SparseDistPipeline pipeline(model, Adagrad{0.1F}, {.sharding = Sharding(model, world, {.type = type})});
      pipeline.load_checkpoint(folder);
      train_on_all(pipeline, {4, 12, world.rank(), world.size()});
      for (const char* map : {"user", "items"}) CHECK(model.map.id_table(map) == alone.model().map.id_table(map));
      pipeline.eval();
      RawSource whole{11, 12};
      CHECK(distance(std::get<1>(pipeline.progress(whole).value()).to_vector(), expected) < 1e-5);
    });
    CHECK(errors == Strings(ranks));
  }
}
