// Functions of jagged tensors, the sequence models and what trains them, against what
// tests/torchrec/record_sequences.py has recorded.

#include <jagrec/jagrec.hpp>

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"

namespace test::sequences {
namespace {

using namespace jagrec;
using Rows = JaggedTensor<float>;
using Items = JaggedTensor<Index>;

template <class T = float>
Tensor<T> recorded(const std::string& name) {
  static const Dict<AnyTensor<>> all = read_state_dict("tests/torchrec/sequences.safetensors");
  return all[name].as<T>();
}

template <class Module>
Module with_recorded_weights(Module module, const std::string& prefix) {
  load_state_dict(module, read_state_dict("tests/torchrec/sequences.safetensors"), {.prefix = prefix + ".initial."});
  return module;
}

double gap(const Tensor<float>& actual, const Tensor<float>& expected) {
  return distance(actual.to_vector(), expected.to_vector());
}

ItemSequences<> recorded_history() {
  const auto items = Items::from_lengths(recorded<Index>("items"), recorded<Index>("lengths"));
  return {items, items.with_values(recorded<Index>("times"))};
}

TEST_CASE("layers and elementwise maths run on the rows of a jagged tensor of any rank") {
  const Tensor<float> values = random_tensor({4, 2, 3}, 0);
  const Rows x = Rows::from_lengths(values, {3, 0, 1}).with_weights({1, 2, 3, 4});
  const Sequential<Linear<>, GELU, LayerNorm<>, Dropout, ReLU> layers{{3, 5}, {}, {5}, {}, {}};
  CHECK(layers(x) == x.with_values(layers(values)));
  const Tensor<float> bias{1, 2, 3};
  const Rows twin = Rows::from_lengths(values, {3, 0, 1});
  CHECK(where(x > 0, 2 * x + bias, -jagrec::exp(twin)) ==
        x.with_values(where(values > 0, 2 * values + bias, -exp(values))));
  CHECK(masked_fill(detach(x), ~(x > 0), 0) == relu(x));
  CHECK(cast<Index>(x * 9).values() == cast<Index>(values * 9));
  const Embedding<> table(9, 2);
  CHECK(table(bag_positions(x)).values() == table(Tensor<Index>{0, 1, 2, 0}));
  CHECK(Rows::from_dense_lengths(x.to_padded_dense(), x.lengths()) == twin);

  CHECK_ERROR("add: expected jagged tensors with the same lengths, got the offsets 3 and 2 at position 1",
              x + Rows::from_lengths(values, {2, 1, 1}));
  CHECK_ERROR("broadcast_to_bags takes a row for each bag", x * random_tensor({3, 2, 3}, 1));
  CHECK_ERROR("whose values all have 3 axes", x * x.with_values(Tensor<float>{1, 2, 3, 4}));
  CHECK_ERROR("LayerNorm: expected jagged values of [N, ...]",
              LayerNorm<>(4)(x.with_values(Tensor<float>{1, 2, 3, 4})));
}

TEST_CASE("bags are reduced, cut and joined each by itself") {
  const Rows x = Rows::from_lengths({1, 2, 6, -4}, {3, 0, 1});
  CHECK(bag_sum(x).to_vector() == Floats{9, 0, -4});
  CHECK(bag_mean(x).to_vector() == Floats{3, 0, -4});
  CHECK(bag_max(x).to_vector() == Floats{6, 0, -4});
  CHECK(bag_min(x).to_vector() == Floats{1, 0, -4});
  CHECK(gap(bag_softmax(x + 1000).values(), concat({softmax(x.values().rows(0, 3), 0), {1}}, 0)) < 1e-6);
  CHECK(bag_positions(x) == Items::from_lengths({0, 1, 2, 0}, {3, 0, 1}));
  CHECK(broadcast_to_bags(Tensor<Index>{7, 8, 9}, x) == Items::from_lengths({7, 7, 7, 9}, {3, 0, 1}));
  CHECK(last_n(x, 2) == Rows::from_lengths({2, 6, -4}, {2, 0, 1}));
  CHECK(last_n(x, 0).values().numel() == 0);
  const auto [first, rest] = split_bags(x, {1, 0, 1});
  CHECK(rest == Rows::from_lengths({2, 6}, {2, 0, 0}));
  CHECK(concat_bags({first, rest}) == x);
  CHECK(bag_softmax(Rows()).bag_count() == 0);

  CHECK_ERROR("split_bags: expected a count from 0 to the bag's length, got 1 for bag 1, which has 0",
              split_bags(x, {1, 1, 1}));
  CHECK_ERROR("concat_bags: expected inputs with the same number of bags, got 3 and 2",
              concat_bags({x, x.slice(0, 2)}));
  CHECK_ERROR("expected a row for each of 3 bags", broadcast_to_bags(Tensor<float>{1, 2}, x));
}

TEST_CASE("attention says what is wrong with its arguments") {
  const Rows x = Rows::from_lengths(random_tensor({4, 2}, 0), {3, 1});
  CHECK(jagged_attention(x, x, x, {.window = 1}) == x);
  CHECK_ERROR("jagged_attention: expected a window of 1 or more", jagged_attention(x, x, x, {.window = 0}));
  CHECK_ERROR("got 2 for bag 1, which has 1", jagged_attention(x, x, x, {.candidates = Tensor<Index>{0, 2}}));
  CHECK_ERROR("the same lengths", jagged_attention(x, x, Rows::from_lengths(x.values(), {2, 2})));
  CHECK_ERROR("the same number of bags, got 1 and 2", jagged_attention(x.slice(0, 1), x, x));
  CHECK_ERROR("2R + 1 distances, got 2", jagged_attention(x, x, x, {.bias{.by_position = Tensor<float>{1, 2}}}));
  CHECK_ERROR("a time for each query", jagged_attention(x, x, x, {.bias{.by_time = Tensor<float>{1}}}));
  CHECK_ERROR("HSTULayer: expected a time for each row", HSTULayer<>(2, 1)(x));
}

TEST_CASE("target attention is DIN's, for one target or for many") {
  const Rows history = Rows::from_lengths(recorded("din.rows"), recorded<Index>("lengths"));
  const Tensor<float> targets = recorded("din.targets");
  for (const bool uses_softmax : {false, true}) {
    const auto din = with_recorded_weights(TargetAttention<>(8, {{6, 3}, uses_softmax}), "din");
    CHECK(gap(din(targets, history), recorded(uses_softmax ? "din.by_softmax" : "din.by_scores")) < 1e-5);
    const Tensor<Index> users{0, 0, 1, 4, 4};
    const Rows pooled = din(Rows::from_lengths(index_select(targets, 0, users), {2, 1, 0, 0, 2}), history);
    CHECK(gap(pooled.values(), index_select(din(targets, history), 0, users)) < 1e-6);
  }
}

/// Each model's losses, and its top items.
template <class Model, class B>
struct Heads {
  Model model;
  std::string head;
  JAGREC_FIELDS(model, head)

  std::vector<AnyTensor<B>> operator()(const ItemSequences<B>& history, const JaggedTensor<Index, B>& targets,
                                       const JaggedTensor<Index, B>& negatives, const Tensor<float, B>& log_q) const {
    if (head == "top") return {model.retrieve(history, 3, history.items).indices};
    const auto states = model(history).values();
    if (head == "full") return {full_softmax_loss(states, model.table(), targets.values(), {2})};
    return {sampled_softmax_loss<B>(states, model.embed(targets).values(), model.embed(negatives).values(),
                                    {2, targets.values(), negatives.values(), index_select(log_q, 0, targets.values()),
                                     index_select(log_q, 0, negatives.values())})};
  }
};

using Results = std::vector<AnyTensor<>>;

auto arguments_for(const ItemSequences<>& history) {
  const Items targets = history.items.with_values(recorded<Index>("targets").rows(0, history.items.values().size(0)));
  return std::tuple(history, targets, Items::from_lengths(recorded<Index>("negatives"), {7}), recorded("log_q"));
}

void check_training(const std::string& name, const std::function<Exported<>(const char*)>& traced) {
  const auto run = [&](const Differentiated<>& step, const ItemSequences<>& history) {
    return std::apply([&](const auto&... each) { return step.run<Results>(each...); }, arguments_for(history));
  };
  const auto name_of = [&](const char* part, const std::string& path) {
    return text(name, '.', part, path.substr(path.find('.')));
  };
  for (const char* const head : {"full", "sampled"}) {
    const auto [loss, gradients] = run(differentiate(traced(head)), recorded_history());
    CHECK(gap(loss[0].as<float>(), recorded(text(name, '.', head, "_loss"))) < 1e-5);
    CHECK(gradients.size() == traced(head).parameters().size());
    for (const auto& [path, gradient] : gradients)
      CHECK_MESSAGE(gap(gradient.to_dense(), recorded(name_of(head, path))) < 1e-5, name_of(head, path));
    for (const Index bags : {0, 2}) {
      const Items none = Items::from_lengths({}, Ints(bags, 0));
      CHECK(run(differentiate(traced(head)), {none, none}).result[0].as<float>().item() == 0);
    }
  }

  // PyTorch's clip_grad_norm_, LinearLR and CosineAnnealingLR.
  const Exported<> model = traced("sampled");
  const Differentiated<> step = differentiate(model);
  Optimizer<> optimizer(Sgd{0.5F}, Sgd{0.5F}, {.max_gradient_norm = 0.1F, .schedule{2, RateDecay::cosine, 5, 0.1F}});
  while (optimizer.steps() < 5) optimizer.step(run(step, recorded_history()).gradients);
  for (const auto& [path, weight] : model.parameters())
    CHECK_MESSAGE(gap(weight.as<float>(), recorded(name_of("trained", path))) < 1e-5, name_of("trained", path));
}

void check_retrieval(const Exported<>& top, const Tensor<float>& users, const Tensor<float>& table) {
  const ItemSequences<> history = recorded_history();
  const auto serve = [&](const Exported<>& model) {
    const std::filesystem::path file = fresh_folder() / "top.safetensors";
    save(model, file);
    const Program<> program = compile(load(file), {.for_serving = true});
    return std::apply([&](const auto&... each) { return program.run<Results>(each...); }, arguments_for(history))[0];
  };
  CHECK(serve(top) == top_items(users, table, 3, {history.items}).indices);
  const Exported<> narrow = quantize(top, DataType::int8);
  CHECK(narrow.parameters().values()[0].dtype() == DType::uint8);
  CHECK(hit_rate(serve(narrow).as<Index>(), select(serve(top).as<Index>(), 1, 0)) == 1);
}

template <class Model>
void check_sequence_model(const std::string& name) {
  const Model model =
      with_recorded_weights(Model({.num_items = 30, .embedding_dim = 8, .max_length = 24, .dropout = 0}), name);
  const ItemSequences<> history = recorded_history();
  CHECK(gap(model(history).values(), recorded(name + ".states")) < 1e-5);
  const Tensor<float> users = model.user_vectors(history);
  CHECK(gap(users.rows(0, 2), concat({recorded(name + ".states").rows(4, 1), Tensor<float>::zeros({1, 8})}, 0)) < 1e-5);
  CHECK(model.retrieve({Items(), Items()}, 3).indices.shape() == Shape{0, 3});

  // A candidate has the state that it would have alone.
  const auto candidates = [](const Ints& ids) {
    const Items items = Items::from_lengths(ids, Ints(5, std::ssize(ids) / 5));
    return ItemSequences<>{items, items * 1000 + 1'700'100'000};
  };
  const ItemSequences<> second = candidates({1, 3, 5, 7, 9});
  const ItemSequences<> longer{concat_bags({history.items, second.items}),
                               concat_bags({*history.times, *second.times})};
  for (const Model& own : {model, Model({.num_items = 30, .embedding_dim = 8, .max_length = 3})}) {
    const Rows together = own.encode_candidates(history, candidates({0, 1, 2, 3, 4, 5, 6, 7, 8, 9}));
    CHECK(gap(last_n(together, 1).values(), own.user_vectors(longer)) < 1e-5);
  }

  const auto traced = [&](const char* head) {
    return std::apply([&](const auto&... each) { return trace(Heads<Model, Cpu>{model, head}, each...); },
                      arguments_for(history));
  };
  check_retrieval(traced("top"), users, model.table());
  check_training(name, traced);
}

TEST_CASE("SASRec gives PyTorch's states, losses, gradients and steps") { check_sequence_model<SASRec<>>("sasrec"); }
TEST_CASE("HSTU gives PyTorch's states, losses, gradients and steps") { check_sequence_model<HSTU<>>("hstu"); }

TEST_CASE("the full softmax is the cross-entropy of the logits") {
  const Tensor<float> states = recorded("hstu.states");
  const Tensor<float> logits = linear(states, recorded("hstu.initial.items.embeddings.item.weight")) / 2;
  CHECK(gap(jagrec::cross_entropy(logits, recorded<Index>("targets")), recorded("hstu.full_loss")) < 1e-5);
  CHECK_ERROR("cross_entropy: expected indices in [0, 30), got 30",
              jagrec::cross_entropy(logits.rows(0, 1), Tensor<Index>{30}));
  CHECK_ERROR("full_softmax_loss: expected a vector of targets", full_softmax_loss(states, states, Tensor<Index>{1}));
  const Tensor<float> log_q = select(states, 1, 0);
  CHECK_ERROR("expected a vector of positive_log_q",
              sampled_softmax_loss<Cpu>(states, states, states,
                                        {.positive_log_q = unsqueeze(log_q, 1), .negative_log_q = log_q}));
}

TEST_CASE("a schedule warms up and then decays") {
  const auto factors = [](const LearningRateSchedule& schedule) {
    return Floats{schedule.factor(0), schedule.factor(3), schedule.factor(6), schedule.factor(15)};
  };
  CHECK(factors({4}) == Floats{0.25F, 1, 1, 1});
  CHECK(factors({4, RateDecay::linear, 8, 0.5F}) == Floats{0.25F, 1, 0.75F, 0.5F});
  CHECK(factors({4, RateDecay::inverse_sqrt})[3] == 0.5F);
  CHECK(Optimizer<>(Sgd{1}, Sgd{2}, {.schedule{4}}).learning_rates() == LearningRates{1, 2});
  CHECK_ERROR("more total_steps", Optimizer<>(Sgd{}, Sgd{}, {.schedule{.decay = RateDecay::cosine}}));
  CHECK_ERROR("max_gradient_norm above 0", Optimizer<>(Sgd{}, Sgd{}, {.max_gradient_norm = 0}));
}

TEST_CASE("the metrics are torchmetrics's and TorchRec's") {
  const auto is_recorded = [](double value, const char* name) {
    return std::abs(value - recorded(text("metrics.", name)).item()) < 1e-6;
  };
  const Tensor<Index> ranked = recorded<Index>("metrics.ranked");
  const Items relevant =
      Items::from_lengths(recorded<Index>("metrics.relevant"), recorded<Index>("metrics.relevant_lengths"));
  CHECK(is_recorded(hit_rate(ranked, relevant), "hit_rate"));
  CHECK(is_recorded(ndcg(ranked, relevant), "ndcg"));
  CHECK(is_recorded(ndcg(ranked, relevant.with_weights(recorded("metrics.gains"))), "graded_ndcg"));
  const Floats probabilities = recorded("metrics.probabilities").to_vector();
  const Floats labels = recorded("metrics.labels").to_vector();
  CHECK(is_recorded(normalized_entropy(probabilities, labels), "normalized_entropy"));
  CHECK(is_recorded(grouped_auc(probabilities, labels, recorded<Index>("metrics.groups").to_vector()), "grouped_auc"));

  CHECK(hit_rate(Tensor<Index>{3, -1}.reshape({1, 2}), Tensor<Index>{-1}) == 0);
  CHECK_ERROR("ndcg: expected ranked ids of [B, k]", ndcg(ranked, Tensor<Index>{1}));
  CHECK_ERROR("expected a group with both labels", grouped_auc(Floats{1, 2}, Floats{0, 1}, Ints{1, 2}));
  CHECK_ERROR("expected both labels", normalized_entropy(Floats{0.5F}, Floats{1}));
}

}  // namespace
}  // namespace test::sequences
