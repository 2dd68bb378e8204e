// Training on a deduplicated batch, beside the same samples as a fixed batch.

#include <jagrec/jagrec.hpp>

#include "tests/dist/zoo.hpp"
#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

namespace {

constexpr Index row_width = 8;
constexpr Index table_rows = 50;

template <class B>
struct Candidates {
  Tensor<float, B> context;
  KeyedJaggedTensor<std::int64_t, B> ids;
  Tensor<float, B> labels;
  JAGREC_FIELDS(context, ids, labels)
};

enum class Head : std::uint8_t { joined, towers, dropped, normalised, products, history, items_alone };

[[maybe_unused]] constexpr auto enum_names(Head /*tag*/) {
  return std::to_array<std::string_view>(
      {"joined", "towers", "dropped", "normalised", "products", "history", "items_alone"});
}

template <class B>
struct Ranker {
  EmbeddingBagCollection<B> bags;
  EmbeddingCollection<B> rows;
  Linear<B> all, user, item, last;
  Head head;
  JAGREC_FIELDS(bags, rows, all, user, item, last, head)

  Tensor<float, B> operator()(const Candidates<B>& batch) const {
    return binary_cross_entropy_with_logits(last(hidden(batch)).reshape({dynamic}), batch.labels);
  }

  Tensor<float, B> hidden(const Candidates<B>& batch) const {
    const auto pooled = bags(batch.ids);
    const auto joined = concat({pooled.values(), batch.context});
    if (head == Head::joined) return relu(all(joined));
    // Each sample drops its own elements, and each column's mean is over the samples, however many a user has.
    if (head == Head::dropped) return relu(all(jagrec::dropout(joined, 0.25F)));
    if (head == Head::normalised) return relu(all(joined - mean(joined, 0)));
    if (head == Head::items_alone) return item(pooled["item"]);
    if (head == Head::history) {
      const auto history = rows(batch.ids.expand())["history"].to_padded_dense(3);
      return user(history.reshape({dynamic, 3 * row_width})) * all(joined);
    }
    const auto of_user = sigmoid(user(concat({pooled["history"], pooled["user"], batch.context})));
    if (head == Head::towers) return of_user * item(pooled["item"]);
    const auto split = jagrec::transpose(of_user.reshape({dynamic, 2, row_width / 2}), 0, 1);
    return jagrec::transpose(sigmoid(split), 0, 1).reshape({dynamic, row_width}) + item(pooled["item"]);
  }
};

/// The history and the item share a table.
Ranker<Cpu> make_ranker(Head head) {
  return {EmbeddingBagCollection<>({{"users", table_rows, row_width, {"user"}},
                                    {"items", table_rows, row_width, {"item", "history"}, Pooling::mean}}),
          EmbeddingCollection<>({{"history", table_rows, row_width}}),
          Linear<>(4 * row_width, row_width, {.seed = 1}),
          Linear<>(3 * row_width, row_width, {.seed = 2}),
          Linear<>(row_width, row_width, {.seed = 3}),
          Linear<>(row_width, 1, {.seed = 4}),
          head};
}

/// A fixed batch, whose users' samples are not together, and are not equally many.
Candidates<Cpu> draw(Index samples, Index users, unsigned seed) {
  std::mt19937 random(seed);
  Ints user_of(samples);
  for (Index& user : user_of) user = static_cast<Index>(random() % users);
  Ints ids = user_of;
  Ints lengths(2 * samples, 1);
  for (Index i = 0; i < samples; ++i) ids.push_back(static_cast<Index>(random() % table_rows));
  for (const Index user : user_of) {
    lengths.push_back(user % 4);
    for (Index i = 0; i < lengths.back(); ++i) ids.push_back((7 * user + i) % table_rows);
  }
  return {index_select(random_tensor({users, row_width}, seed), 0, Tensor<Index>(user_of)),
          Ids::from_lengths({"user", "item", "history"}, ids, lengths), random_tensor({samples}, seed + 1, 0, 1)};
}

Candidates<Cpu> deduplicated(Candidates<Cpu> batch) {
  batch.ids = batch.ids.deduplicate();
  return batch;
}

}  // namespace

TEST_CASE("a deduplicated batch has the loss and the gradients of the fixed one, and its users' layers run once") {
  for (const Head head : {Head::joined, Head::towers, Head::dropped, Head::normalised, Head::products, Head::history,
                          Head::items_alone}) {
    const Candidates<Cpu> fixed = draw(120, 7, 1);
    const Candidates<Cpu> shared = deduplicated(fixed);
    for (const Candidates<Cpu>& example : {fixed, shared}) {
      INFO(head, " traced on a variable batch: ", example.ids.variable_stride_per_key());
      const Differentiated<> program = differentiate(trace(make_ranker(head), example));
      Workspace<> plain;
      Workspace<> workspace;
      plain.set_step(3);
      workspace.set_step(3);
      std::vector<detail::StepTime> steps;
      detail::WorkspaceAccess::executor(workspace).time_steps(&steps);
      const auto expected = program.run<Tensor<float>>(plain, fixed);
      const auto got = program.run<Tensor<float>>(workspace, shared);

      CHECK(distance(got.result.to_vector(), expected.result.to_vector()) < 1e-6);
      REQUIRE(got.gradients.keys() == expected.gradients.keys());
      for (const auto& [path, gradient] : got.gradients) {
        CAPTURE(path);
        CHECK(gradient.is_sparse() == expected.gradients[path].is_sparse());
        CHECK(distance(gradient.to_dense().to_vector(), expected.gradients[path].to_dense().to_vector()) < 1e-6);
      }
      const bool has_users_layer = std::ranges::any_of(steps, [](const detail::StepTime& step) {
        return step.op.starts_with("linear") && step.first_output.shape == Shape{7, row_width};
      });
      const auto pads_users = [](const detail::StepTime& step) {
        return step.first_output.shape == Shape{7, 3, row_width};
      };
      CHECK(std::ranges::any_of(steps, pads_users) == (head == Head::history));
      CHECK(has_users_layer == (head != Head::dropped && head != Head::normalised && head != Head::items_alone));
    }
  }
}

TEST_CASE("pipelines train the same weights from deduplicated batches, on any number of threads") {
  const auto train = [](auto pipeline, bool deduplicates, int threads) {
    std::vector<Candidates<Cpu>> batches;
    // The third shares too little to be worth it.
    for (const Index users : {5, 1, 45, 9}) {
      const Candidates<Cpu> batch = draw(64, users, static_cast<unsigned>(users));
      batches.push_back(to(deduplicates ? deduplicated(batch) : batch, Cpu({.threads = threads})));
    }
    ListSource<Candidates<Cpu>> source{batches};
    while (pipeline.progress(source)) {
    }
    Floats weights;
    for (const auto& [path, weight] : state_dict(pipeline.model()))
      std::ranges::copy(weight.template as<float>().to_vector(), std::back_inserter(weights));
    return weights;
  };
  const auto plain = [] { return TrainPipeline(make_ranker(Head::joined), RowWiseAdagrad{0.1F}); };
  const Floats expected = train(plain(), false, 1);
  const Floats got = train(plain(), true, 1);
  CHECK(distance(got, expected) < 1e-5);
  CHECK(got != expected);
  CHECK(train(plain(), true, 3) == got);
  CHECK(train(SparseDistPipeline(make_ranker(Head::joined), RowWiseAdagrad{0.1F}), true, 1) == got);
}

TEST_CASE("a model that gives a batch other inverse indices reads the samples that those name") {
  const EmbeddingBagCollection<> bags = make_ranker(Head::joined).bags;
  const auto model = [](const auto& tables, const auto& ids, const auto& inverse) {
    return mean(square(tables(ids.with_inverse_indices(inverse)).values()));
  };
  const Ids ids = deduplicated(draw(100, 4, 2)).ids;
  const auto firsts = Tensor<Index>::zeros({3, 100});
  const auto got = differentiate(trace_function(bags, model, ids, firsts)).run<Tensor<float>>(ids, firsts);
  CHECK(got.result == model(bags, ids, firsts));
}

TEST_CASE("a bad id or too few labels in a deduplicated batch is refused, and changes nothing") {
  TrainPipeline pipeline(make_ranker(Head::joined), Sgd{0.1F});
  const Candidates<Cpu> good = deduplicated(draw(100, 4, 2));
  pipeline.step(good);
  const auto before = clone(state_dict(pipeline.model()));
  Candidates<Cpu> bad = clone(good);
  bad.ids.values().mutable_data()[0] = table_rows;
  CHECK_ERROR("key \"user\"", pipeline.step(bad));
  CHECK_THROWS_AS(pipeline.step(Candidates<Cpu>{good.context, good.ids, good.labels.rows(0, 4)}), Error);
  // Serving would advise a row for each user.
  CHECK_ERROR("concat", pipeline.step(Candidates<Cpu>{good.context.rows(0, 3), good.ids, good.labels}));
  for (const auto& [path, weight] : state_dict(pipeline.model())) CHECK(weight.as<float>() == before[path].as<float>());
}
