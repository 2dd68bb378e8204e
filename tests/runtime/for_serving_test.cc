// What `for_serving` does to a program: what it computes once, what it prepares, and that the answers stay the same.

#include <thread>

#include "examples/models/target_attention.hpp"
#include "tests/support/allocations.hpp"
#include "tests/support/probe.hpp"
#include "tests/support/ranking.hpp"

using namespace jagrec;
using namespace test;

namespace {

const Keys rank_keys{"user", "item", "history", "shop"};

template <class B>
struct Rank {
  EmbeddingBagCollection<B> bags{
      {"users", 20, 16, {"user"}}, {"items", 20, 16, {"item", "history"}}, {"shops", 20, 16, {"shop"}}};
  MLP<B> tower{4, {16}};
  MLP<B> head{80, {200, 200, 8}};
  JAGREC_FIELDS(bags, tower, head)

  FloatsOn<B> operator()(const FloatsOn<B>& dense, const IdsOn<B>& ids) const {
    return head(concat({tower(dense), bags(ids).values()}));
  }
};

Ids rank_request(const Ints& users, const Keys& keys = rank_keys) {
  return ranking_request(keys, {.users = users, .shared = {"user", "history"}});
}

Program<> rank_program(const Rank<Cpu>& model) {
  return compile(trace(model, random_tensor({2, 4}, 0), rank_request({0, 0}).expand()), for_serving);
}

/// Each product, as its weight, how many of its inputs it reads, and whether it runs once.
Strings products_of(const Program<>& program, const Strings& shared = {}) {
  Strings products;
  for (const detail::StepSummary& step : steps_of(program, shared)) {
    if (!step.weight.empty())
      products.push_back(text(step.weight, ' ', step.inputs_read, step.runs_once ? " once" : ""));
  }
  std::ranges::sort(products);
  return products;
}

Strings ops_of_plan(const Program<>& program) {
  Strings ops;
  for (const detail::StepSummary& step : steps_of(program)) ops.push_back(step.op);
  return ops;
}

double error_of_run(const Program<>& program, const Tensor<float>& expected, const auto&... arguments) {
  const auto actual = program.run<Tensor<float>>(arguments...);
  return actual.shape() == expected.shape() ? distance(actual.to_vector(), expected.to_vector()) : infinity;
}

/// How many rows each product has in a request, in rising order.
Ints rows_of_products(const Program<>& program, const auto&... arguments) {
  Workspace workspace;
  std::vector<detail::StepTime> times;
  detail::WorkspaceAccess::executor(workspace).time_steps(&times);
  program.run<Tensor<float>>(workspace, arguments...);
  Ints rows;
  for (const detail::StepTime& step : times) {
    if (step.op == "jagrec.packed_linear") rows.push_back(step.first_output.shape[0]);
  }
  std::ranges::sort(rows);
  return rows;
}

}  // namespace

TEST_CASE("a layer over both sides is split, and what follows from the user alone runs once") {
  const Program program = rank_program({});
  CHECK(products_of(program, {"user", "history", "args.0"}) ==
        Strings{"head._mlp.0._linear.weight 32", "head._mlp.0._linear.weight 48 once", "head._mlp.1._linear.weight 200",
                "head._mlp.2._linear.weight 200", "tower._mlp.0._linear.weight 4 once"});
  CHECK(std::ranges::count(ops_of_plan(program), "concat") == 0);
  CHECK_ERROR("got \"nobody\"", steps_of(program, {"nobody"}));
}

TEST_CASE("a request takes the plan for what it shares") {
  const Program program = rank_program({});
  const Ints users = mixed_users(900, 3);
  const Ids ids = rank_request(users);
  CHECK(rows_of_products(program, random_tensor({900, 4}, 1), ids.expand()) == Ints{900, 900, 900, 900});
  CHECK(rows_of_products(program, random_tensor({900, 4}, 1), ids) == Ints{3, 900, 900, 900, 900});
  CHECK(rows_of_products(program, random_tensor({3, 4}, 1), ids) == Ints{3, 3, 900, 900, 900});
  CHECK(rows_of_products(program, for_each_sample(random_tensor({3, 4}, 1), users), ids) == Ints{3, 3, 900, 900, 900});
  // Deduplicating finds the users too, though candidates now share some bags by chance.
  const Ids repeated = ranking_request(rank_keys, {.users = users, .shared = {"user", "history"}, .one_hot = {"user"}});
  CHECK(rows_of_products(program, random_tensor({1, 4}, 1), repeated.expand().deduplicate()) ==
        Ints{3, 3, 900, 900, 900});
}

TEST_CASE("sharing holds for any users, key order and form of the dense input") {
  const Rank<Cpu> model;
  const Program program = rank_program(model);
  for (const Ints& users : {Ints{}, Ints{0}, Ints(70), mixed_users(65, 4), Ints{2, 2, 0, 0, 0, 2}}) {
    CAPTURE(users);
    const Ids ids = rank_request(users, {"shop", "other", "history", "item", "user"});
    const Tensor<float> of_users = random_tensor({users.empty() ? 1 : std::ranges::max(users) + 1, 4}, 2);
    const Tensor<float> dense = for_each_sample(of_users, users);
    const Tensor<float> expected = model(dense, ids.expand());
    CHECK(error_of_run(program, expected, dense, ids) < 1e-5);
    CHECK(error_of_run(program, expected, of_users, ids) < 1e-5);
    CHECK(error_of_run(program, expected, dense, ids.expand()) < 1e-5);
    const Tensor<float> for_all = model(for_each_sample(of_users, Ints(users.size())), ids.expand());
    CHECK(error_of_run(program, for_all, of_users.rows(0, 1), ids) < 1e-5);
    CHECK(error_of_run(program, for_all, of_users.rows(0, 1), ids.expand()) < 1e-5);
  }
}

TEST_CASE("a dense input whose rows fit neither the samples nor the users is refused by name") {
  const Program program = rank_program({});
  const Ids ids = rank_request(mixed_users(12, 2));
  CHECK_ERROR("at args.0, expected a row for each of the 12 samples, or for each of the 2 bags of a shared key,",
              program.run<Tensor<float>>(random_tensor({3, 4}, 1), ids));
  CHECK_ERROR("12 samples, or one row for all, got 3",
              program.run<Tensor<float>>(random_tensor({3, 4}, 1), ids.expand()));
  const Tensor<Index> inverse = ids.inverse_indices()->clone();
  for (Index i = 0; i < 12; ++i) inverse.mutable_data()[i] = 1 - inverse.data()[i];
  CHECK_ERROR("at args.0, cannot tell whose its 2 rows are",
              program.run<Tensor<float>>(random_tensor({2, 4}, 1), ids.with_inverse_indices(inverse)));

  // Two users against the same two items: more keys agree with the items, but that does not say whose the rows are.
  const Ids crossed =
      Ids::from_variable_batch(rank_keys, Ints(8), Ints(8, 1), Ints(4, 2))
          .with_inverse_indices(Tensor(Ints{0, 0, 1, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1}).reshape({4, 4}));
  CHECK_ERROR("cannot tell whose", program.run<Tensor<float>>(random_tensor({2, 4}, 1), crossed));
}

TEST_CASE("a model without a keyed batch takes one row for all of its samples, however few") {
  const std::tuple weights(Linear<>(6, 20));
  const auto model = [](const auto& own, const auto& user, const auto& items) {
    return std::get<0>(own)(concat({user, items}));
  };
  const Program program =
      compile(trace_function(weights, model, random_tensor({5, 3}, 0), random_tensor({5, 3}, 1)), for_serving);
  const Tensor<float> user = random_tensor({1, 3}, 2);
  for (const Index samples : {0, 1, 7}) {
    const Tensor<float> items = random_tensor({samples, 3}, 3);
    CHECK(error_of_run(program, model(weights, for_each_sample(user, Ints(samples)), items), user, items) < 1e-5);
  }
}

TEST_CASE("the difference of a user's and a candidate's raw numbers is taken before its product") {
  const std::tuple weights(Linear<>(32, 20));
  const auto model = [](const auto& own, const auto& now, const auto& published) {
    return std::get<0>(own)((now - published) / 86400.0F);
  };
  const auto times = [](Index samples, unsigned seed) {
    return random_tensor({samples, 32}, seed) * 86400.0F + 1.7e9F;
  };
  const Program program = compile(trace_function(weights, model, times(5, 0), times(5, 1)), for_serving);
  const Tensor<float> expected = model(weights, for_each_sample(times(1, 2), Ints(50)), times(50, 3));
  CHECK(error_of_run(program, expected, times(1, 2), times(50, 3)) < 1e-5);
}

TEST_CASE("a model that spreads its users' rows by itself gets its inputs as they are") {
  const std::tuple tables(EmbeddingCollection<>({{"t", 20, 4, {"history"}}}));
  const auto model = [](const auto& own, const auto& profiles, const auto& user_of_sample, const auto& ids) {
    const auto of_users = concat({profiles, sum(std::get<0>(own)(ids)["history"].to_padded_dense(3), 1)});
    return index_select(of_users, 0, user_of_sample);
  };
  const Ints users = mixed_users(12, 2);
  const Ids ids = rank_request(users);
  const Tensor<float> profiles = random_tensor({2, 4}, 1);
  const Program program = compile(trace_function(tables, model, profiles, Tensor(users), ids), for_serving);
  CHECK(error_of_run(program, model(tables, profiles, Tensor(users), ids), profiles, Tensor(users), ids) < 1e-6);
}

TEST_CASE("a shared request meets the model's bounds as if it were expanded, and its bad ids are reported") {
  const Rank<Cpu> model;
  const DynamicSize batch{"batch", 1, 10};
  const Program program = compile(trace(model, mark_dynamic(random_tensor({2, 4}, 0), 0, batch),
                                        mark_dynamic(rank_request({0, 0}).expand(), {.samples = batch})),
                                  for_serving);
  CHECK(program.run<Tensor<float>>(random_tensor({1, 4}, 1), rank_request(Ints(10))).size(0) == 10);
  CHECK_ERROR("expected batch of 1 to 10, got 11",
              program.run<Tensor<float>>(random_tensor({1, 4}, 1), rank_request(Ints(11))));
  const Ids beyond =
      ranking_request(rank_keys, {.users = Ints(4), .shared = {"user"}, .one_hot = {"user"}, .rows = 1000});
  CHECK_ERROR("key \"user\"", program.run<Tensor<float>>(random_tensor({1, 4}, 1), beyond));
}

TEST_CASE("requests of ever new patterns get their answers, on many threads at once") {
  Strings keys;
  for (int i = 0; i < 6; ++i) keys.push_back(text("k", i));
  const std::tuple weights(EmbeddingBagCollection<>({{"t", 20, 4, keys}}), Linear<>(26, 20));
  const auto model = [](const auto& own, const auto& dense, const auto& ids) {
    return std::get<1>(own)(concat({dense, std::get<0>(own)(ids).values()}));
  };
  const Ints users = mixed_users(6, 2);
  const Tensor<float> dense = random_tensor({6, 2}, 1);
  const Program program =
      compile(trace_function(weights, model, dense, ranking_request(keys, {users}).expand()), for_serving);
  std::array<double, 2> errors{};
  const auto serve = [&](unsigned thread) {
    for (unsigned pattern = 1 + thread; pattern < 64; pattern += 2) {
      Strings shared;
      for (unsigned i = 0; i < 6; ++i) {
        if (((64 - pattern) >> i) % 2 == 1) shared.push_back(keys[i]);
      }
      const Ids ids = ranking_request(keys, {.users = users, .shared = shared, .seed = pattern});
      const Tensor<float> expected = model(weights, for_each_sample(dense, users), ids.expand());
      errors[thread] = std::max(errors[thread], error_of_run(program, expected, dense.rows(0, 2), ids));
    }
  };
  std::thread other(serve, 1);
  serve(0);
  other.join();
  CHECK(std::ranges::max(errors) < 1e-5);

  // However many plans there are by now, a large request still shares its user.
  for (const std::string& key : keys) {
    const Ids ids = ranking_request(keys, {.users = Ints(300), .shared = {key}});
    CHECK(rows_of_products(program, random_tensor({300, 2}, 1), ids) == Ints{1, 300});
  }
}

TEST_CASE("the dot interaction and target attention do the user's part once") {
  const Ints users = mixed_users(40, 2);
  SUBCASE("DLRM") {
    const DLRM<> model(Rank<Cpu>().bags, {4, {16}, {32, 1}});
    const Tensor<float> dense = for_each_sample(random_tensor({2, 4}, 1), users);
    const Ids ids = rank_request(users);
    const Program program = compile(trace(model, dense, ids), for_serving);
    CHECK(error_of_run(program, model(dense, ids), dense, ids) < 1e-5);
    // The bottom layer's 16 outputs, and the 3 pairs among it, the user and the history.
    CHECK(std::ranges::count(products_of(program, {"user", "history", "args.0"}),
                             "over_arch.model.0._mlp.0._linear.weight 19 once") == 1);
  }
  SUBCASE("DIN") {
    const examples::TargetAttention<Cpu> model{.tables{{"item", 20, 16, {"target", "history"}}},
                                               .attention{{64, 12}, {}, {12, 1}},
                                               .head{{32, 12}, {}, {12, 1}}};
    const Ids ids = ranking_request({"history", "target"},
                                    {.users = users, .shared = {"history"}, .one_hot = {"target"}, .longest = 30});
    const Program program = compile(trace(model, ids.expand()), for_serving);
    CHECK(error_of_run(program, model(ids.expand()), ids) < 1e-5);
    // Of the four parts, only query * history is left for each pair of a candidate and an item.
    for (const detail::StepSummary& step : steps_of(program, {"history"})) {
      const bool is_by_pairs = step.weight == "attention.0.weight" && !step.runs_once && step.output.shape[1] != 1;
      if (is_by_pairs) CHECK(step.inputs_read == 16);
    }
    CHECK(std::ranges::count(products_of(program, {"history"}), "attention.0.weight 32 once") == 1);
  }
}

TEST_CASE("batch norms, activations, gates and residuals go into the products, and experts into one") {
  const auto norm = [](unsigned seed, float mean) {
    return std::tuple(random_tensor({24}, seed) + mean, random_tensor({24}, seed + 1, 0.5F, 2),
                      random_tensor({24}, seed + 2));
  };
  const auto model = [](const auto& own, const auto& x) {
    const auto& [layers, norms] = own;
    const auto normalize = [&](int i, const auto& y) {
      const auto& [mean, variance, scale] = norms[i];
      return (y - mean) * rsqrt(variance + 1e-5F) * scale + 0.5F;
    };
    const auto hidden = gelu(normalize(1, layers[0](normalize(0, x))));
    const auto crossed = hidden * layers[1](hidden) + hidden;
    return layers[5](concat({relu(layers[2](crossed)), relu(layers[3](crossed)), layers[4](crossed)}));
  };
  std::vector<Linear<>> layers;
  layers.reserve(6);
  for (std::uint64_t i = 0; i < 6; ++i) layers.emplace_back(i < 5 ? 24 : 72, 24, LinearOptions{.seed = i});
  for (const float mean : {0.0F, 1000.0F}) {
    const std::tuple weights(layers, std::vector{norm(1, mean), norm(5, 0)});
    const Tensor<float> x = random_tensor({9, 24}, 3) + mean;
    const Program program = compile(trace_function(weights, model, x), for_serving);
    CHECK(error_of_run(program, model(weights, x), x) < 1e-5);
    // A mean that would cancel in the product is still subtracted first.
    Strings expected(4, "jagrec.packed_linear");
    if (mean > 0) expected.insert(expected.begin(), "subtract");
    CHECK(ops_of_plan(program) == expected);
  }
}

TEST_CASE("a batch norm goes into all the layers that read it, and an elementwise chain is listed as one step") {
  const auto model = [](const auto& own, const auto& x) {
    const auto& [first, second, last, mean, scale] = own;
    const auto normalized = (tanh(x) * x - mean) * scale + 0.5F;
    return last(concat({relu(first(normalized)), second(normalized)}));
  };
  const std::tuple weights(Linear<>(24, 16), Linear<>(24, 32, {.seed = 1}), Linear<>(48, 4), random_tensor({24}, 1),
                           random_tensor({24}, 2));
  const Tensor<float> x = random_tensor({9, 24}, 3);
  const Program program = compile(trace_function(weights, model, x), for_serving);
  CHECK(error_of_run(program, model(weights, x), x) < 1e-5);
  CHECK(ops_of_plan(program) == Strings{"tanh + multiply", "jagrec.packed_linear", "jagrec.packed_linear"});
}

TEST_CASE("a program for serving has its own dense weights, and one that is not finite acts as in the model") {
  const MLP<> tower(3, {4, 1}, {.seed = 3});
  const Tensor<float> rows = random_tensor({50, 3}, 1);
  const Program of_tower = compile(trace(tower, rows), for_serving);
  const Tensor<float> scores = tower(rows);
  tower.layers().back().bias()->mutable_data()[0] += 5;
  CHECK(error_of_run(of_tower, scores, rows) < 1e-6);
  CHECK(error_of_run(of_tower, tower(rows), rows) > 0.1);

  const Linear<> layer(3, 2);
  const Tensor<float> x = matrix(1, {0, 1, 2});
  const Program serving = compile(trace(layer, x), for_serving);
  const Program plain = compile(trace(layer, x));
  const Tensor<float> before = layer(x);
  layer.weight().mutable_data()[0] = infinity;
  CHECK(error_of_run(serving, before, x) < 1e-6);
  CHECK(std::isnan(plain.run<Tensor<float>>(x).data()[0]));
  CHECK(std::isnan(compile(trace(layer, x), for_serving).run<Tensor<float>>(x).data()[0]));
}

TEST_CASE("tiles bound a large request's memory, threads change no bit, and a warm request allocates nothing") {
  const Rank<Cpu> model;
  const Program program = rank_program(model);
  const Ints users = mixed_users(2000, 2);
  const Tensor<float> dense = random_tensor({2000, 4}, 1);
  for (const Ids& ids :
       {rank_request(users), rank_request(users).expand(), rank_request(users, {"shop", "history", "item", "user"})}) {
    const auto expected = program.run<Tensor<float>>(dense, ids);
    CHECK(distance(expected.to_vector(), model(dense, ids).to_vector()) < 1e-5);
    for (const int threads : {1, 3}) {
      const Tensor<float> own = to(dense, Cpu({.threads = threads}));
      Workspace workspace;
      CHECK((program.run<Tensor<float>>(workspace, own, ids) == expected));
      CHECK(count_allocations([&] { program.run<Tensor<float>>(workspace, own, ids); }) == 0);
      // Less than the two hidden layers' outputs.
      if (threads == 1 && ids.keys() == rank_keys) CHECK(workspace.bytes() < 2 * 2000 * 200 * 4);
    }
  }
}

TEST_CASE("a lookup of short bags gives its reader a tile at a time, with the same results and errors") {
  constexpr Index samples = 1100;
  constexpr Index width = 512;
  const EmbeddingBagCollection<> bags(
      {{.name = "a", .num_embeddings = 9, .embedding_dim = width, .pooling = Pooling::mean},
       {.name = "b", .num_embeddings = 9, .embedding_dim = width}});
  const auto model = [](const auto& tables, const auto& ids) { return sum(tanh(tables(ids).values()), {1}); };
  const Program program = compile(trace_function(bags, model, random_batch({"a", "b"}, {})), for_serving);
  for (const auto& [longest, deduplicated] : {std::pair<Index, bool>{2, false}, {8, false}, {2, true}}) {
    const Ids ids = random_batch(
        {"a", "b"}, {.samples = samples, .rows = 9, .longest = longest, .deduplicated = deduplicated, .seed = 3});
    const Tensor<float> expected = model(bags, ids);
    for (const int threads : {1, 3}) {
      Workspace workspace;
      CHECK((program.run<Tensor<float>>(workspace, to(ids, Cpu({.threads = threads}))) == expected));
      if (!deduplicated) CHECK((workspace.bytes() < samples * 2 * width * 4) == (longest == 2));
    }
    if (deduplicated) continue;
    ids.values().mutable_data()[ids.offsets().data()[samples] - 1] = 9;
    CHECK_ERROR("key \"a\", sample 109", program.run<Tensor<float>>(ids));
  }

  const EmbeddingBagCollection<> counting(
      {{"a", 9, width}, {.name = "b", .num_embeddings = 7, .embedding_dim = width, .bad_ids = BadIds::skip}});
  const Ids ids = random_batch({"a", "b"}, {.samples = samples, .rows = 9, .longest = 2, .seed = 3});
  const Program failing = compile(trace_function(counting, model, ids), for_serving);
  ids.values().mutable_data()[ids.offsets().data()[samples] - 1] = 9;
  CHECK_ERROR("key \"a\"", failing.run<Tensor<float>>(ids));
  CHECK(counting.bad_id_count("b") == 0);
}

TEST_CASE("a workspace that serves several programs and plans in turn reads each one's own tables and layers") {
  const std::array<Rank<Cpu>, 2> models;
  const Tensor<float> rows = models[1].bags.weight("items").as<float>();
  std::fill_n(rows.mutable_data(), rows.numel(), 0.5F);
  models[1].head.layers()[1].weight().mutable_data()[0] = 3;
  const std::array programs{rank_program(models[0]), rank_program(models[1])};
  const Ids shared = rank_request(mixed_users(1000, 2));
  const Tensor<float> dense = to(random_tensor({1000, 4}, 1), Cpu({.threads = 2}));
  CHECK(distance(models[0](dense, shared).to_vector(), models[1](dense, shared).to_vector()) > 1e-3);
  Workspace workspace;
  for (const int turn : {0, 1, 3, 2, 0, 3}) {
    const Ids ids = turn < 2 ? shared : shared.expand();
    const auto scores = programs[turn % 2].run<Tensor<float>>(workspace, dense, ids);
    CHECK(distance(scores.to_vector(), models[turn % 2](dense, ids).to_vector()) < 1e-5);
  }
}
