// Random models, compiled for serving and plainly, on random requests.

#include <cstdlib>
#include <functional>
#include <jagrec/runtime/request_padding.hpp>

#include "tests/support/ranking.hpp"

using namespace jagrec;
using namespace test;

namespace {

const Keys random_model_keys{"a", "b", "c", "history", "target"};

/// Grows a graph by ops on the values that it has so far. Some treat each sample by itself, and some do not.
class RandomModel {
 public:
  using Value = Tensor<float, Traced<Cpu>>;
  static constexpr Index width = 16;

  RandomModel(unsigned seed, const Ids& example, bool has_sequences = true) : random_(seed) {
    const auto bags =
        builder_.parameters("bags", EmbeddingBagCollection<>({{"ab", 20, width, {"a", "b"}}, {"c", 20, width, {"c"}}}));
    const auto rows = builder_.parameters("rows", EmbeddingCollection<>({{"item", 20, width, {"history", "target"}}}));
    const Value dense = builder_.input("", Tensor<float>::zeros({example.stride(), width}));
    const auto ids = builder_.input("", example);
    const Value pooled = bags(ids).values();
    values_ = {concat({dense, pooled}), dense, pooled, pooled.columns(width, width)};
    if (example.inverse_indices() || !has_sequences) return;
    const auto looked_up = rows(ids);
    const Value history =
        below(2) == 0 ? looked_up["history"].to_padded_dense() : looked_up["history"].to_padded_dense(4);
    const auto is_item = arange(history.size(1), history.backend()) < unsqueeze(looked_up["history"].lengths(), 1);
    const Value target = looked_up["target"].values();
    values_.insert(values_.end(), {target, history, unsqueeze(cast<float>(is_item), 2),
                                   expand(unsqueeze(target, 1), history.shape())});
  }

  Exported<> grow(int ops) {
    // The first result ties the dense input to the batch.
    std::vector<Value> results{linear_of(values_.front(), 3)};
    for (int i = 0; i < ops; ++i) {
      try {
        Value value = apply(pick());
        // A chain has values with one reader, which can be fused.
        for (Index more = below(3); more > 0; --more) value = apply(value);
        if (value.rank() > 0 && value.rank() <= 4) values_.push_back(value);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the shapes did not fit.
      }
    }
    results.insert(results.end(), values_.end() - 3, values_.end());
    return builder_.finish(results);
  }

 private:
  Index below(Index limit) { return static_cast<Index>(random_() % limit); }
  Value pick() { return values_[std::max(below(std::ssize(values_)), below(2) * below(std::ssize(values_)))]; }

  Value pick_like(const Value& x) {
    for (int tries = 0; tries < 8; ++tries) {
      Value other = pick();
      // Most other pairs would not fit in a run.
      const auto is_alike = [](Index a, Index b) { return (a == dynamic) == (b == dynamic) || a == 1 || b == 1; };
      if (std::ranges::equal(other.type().shape, x.type().shape, is_alike)) return other;
    }
    return x;
  }

  Value weight(const Shape& shape, float bound = 1) {
    return builder_.parameters(text("w", ++weights_),
                               random_tensor(shape, static_cast<unsigned>(random_()), -bound, bound));
  }

  static Index columns_of(const Value& x) {
    if (x.rank() == 0 || x.type().shape[x.rank() - 1] < 1) detail::fail("test", "expected a known width");
    return x.type().shape[x.rank() - 1];
  }

  Value linear_of(const Value& x, Index columns) {
    const Value matrix = weight({columns, columns_of(x)}, 1 / std::sqrt(static_cast<float>(columns_of(x))));
    return linear(x, matrix, weight({columns}));
  }

  Value apply(const Value& x) {
    const Value y = pick_like(x);
    const int axis = static_cast<int>(below(std::max(x.rank(), 1)));
    const std::vector<std::function<Value()>> ops{
        [&] { return linear_of(x, width); },
        [&] { return linear_of(x, 1 + below(70)); },
        [&] { return linear_of(concat({x, y, pick_like(x)}, -1), width); },
        [&] { return linear_of(concat({x, y, x - y, x * y}, -1), width); },
        [&] { return linear_of(x + y, width); },
        [&] { return matmul(x, weight({columns_of(x), width}, 0.2F)); },
        [&] { return relu(x); },
        [&] { return tanh(x); },
        [&] { return x + y; },
        [&] { return x * tanh(y); },
        [&] { return tanh(x) * tanh(below(4) == 0 ? pick() : unsqueeze(y, 1)); },
        [&] { return x * weight({columns_of(x)}) - weight({columns_of(x)}); },
        [&] { return concat({x, y}, below(4) == 0 ? axis : -1); },
        [&] { return stack({x, y}, axis); },
        [&] { return slice(x, axis, below(3), below(2) == 0 ? 100 : 18); },
        [&] { return select(x, axis, 0); },
        [&] { return transpose(x, axis, -1); },
        [&] { return transpose(tanh(transpose(x, 1, -1)), 1, -1); },
        [&] { return softmax(x, axis); },
        [&] { return tanh(sum(x, axis, {.keepdim = below(2) == 0}) * 0.1F); },
        [&] { return unsqueeze(x, axis); },
        [&] { return flatten(x, axis, std::min(axis + 1, x.rank() - 1)); },
        [&] { return unflatten(x, -1, {columns_of(x) / 4, 4}); },
        [&] { return expand(unsqueeze(x, 1), {y.size(0), 3, x.size(-1)}); },
        [&] { return expand(weight({1, width}), {x.size(0), width}); },
        [&] { return x.reshape({y.size(0), columns_of(x)}); },
        [&] { return tanh(matmul(x, transpose(y, -1, -2)) * 0.1F); },
        [&] { return tanh(pairwise_interaction(linear_of(x, width), y) * 0.1F); },
    };
    return ops[below(std::ssize(ops))]();
  }

  std::mt19937 random_;
  GraphBuilder<Cpu> builder_{OpTable<Cpu>()};
  std::vector<Value> values_;
  int weights_ = 0;
};

}  // namespace

TEST_CASE("random models give the same answers for serving, whatever a request shares") {
  using Results = std::vector<Tensor<float>>;
  const char* const asked = std::getenv("JAGREC_RANDOM_MODELS");  // NOLINT(concurrency-mt-unsafe)
  const auto models = static_cast<unsigned>(asked != nullptr ? std::stoi(asked) : 40);
  const Cpu threads({.threads = 3});
  unsigned compared = 0;
  // About a third of the models fit no request, so more are drawn in their place.
  for (unsigned seed = 0; compared < 3 * models && seed < 3 * models; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const Ids example = ranking_request(random_model_keys, {.users = {0, 0, 0}, .one_hot = {"target"}});
    const Exported<> model = RandomModel(seed, seed % 5 == 0 ? example : example.expand()).grow(14);
    const Program plain = compile(model);
    const Program serving = compile(model, for_serving);
    Workspace workspace;
    for (const Index samples : {2, 9, seed % 10 == 1 ? 700 : 1}) {
      const Index users = 1 + random() % std::clamp<Index>(samples / 2, 1, 3);
      RequestOptions options{
          .users = mixed_users(samples, users, seed), .shared = {"a"}, .one_hot = {"target"}, .seed = seed};
      for (const char* key : {"b", "c", "history", "target"}) {
        if (random() % 2 == 0) options.shared.emplace_back(key);
      }
      const Ids ids = ranking_request(random_model_keys, options);
      const auto form = random() % 3;
      const Tensor<float> of_users = random_tensor({form == 0 ? samples : users, RandomModel::width}, seed);
      const Tensor<float> dense = form == 0 ? of_users : for_each_sample(of_users, options.users);
      Results expected;
      try {
        expected = plain.run<Results>(dense, ids.expand());
      } catch (const Error&) {
        continue;  // Sizes that were free in the trace do not fit.
      }
      CAPTURE(samples);
      const Results fixed = serving.run<Results>(dense, ids.expand());
      const Results shared = serving.run<Results>(workspace, form == 1 ? of_users : dense, ids);
      const Results threaded = serving.run<Results>(to(form == 1 ? of_users : dense, threads), ids);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        CHECK((shared[i].shape() == expected[i].shape() && fixed[i].shape() == expected[i].shape()));
        CHECK(distance(fixed[i].to_vector(), expected[i].to_vector()) < 1e-5);
        CHECK(distance(shared[i].to_vector(), expected[i].to_vector()) < 1e-5);
        CHECK((threaded[i] == shared[i]));
      }
      ++compared;
    }
  }
  CHECK(compared >= 3 * models);
}

TEST_CASE("a request is padded for a CUDA graph only where that leaves its results as they are") {
  int padded = 0;
  int left_alone = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    const auto ids_of = [seed](Index samples) {
      return random_batch(random_model_keys, {.samples = samples, .rows = 20, .seed = seed});
    };
    const Program program = compile(RandomModel(seed, ids_of(3), /*has_sequences=*/false).grow(1 + seed % 5));
    detail::RequestPadding<Cpu> padding("a test", program.graph(), {});
    std::vector<AnyValue<>> request{random_tensor({5, RandomModel::width}, seed), ids_of(5)};
    std::vector<AnyValue<>> expected(program.outputs().size());
    std::vector<AnyValue<>> found(expected.size());
    std::array<Workspace<>, 2> workspaces;
    try {
      program.run(workspaces[0], request, expected);
    } catch (const Error&) {
      continue;  // Sizes that were free in the trace do not fit.
    }
    const auto samples = padding.pad(request);
    ++(samples.padded == 8 ? padded : left_alone);
    program.run(workspaces[1], request, found);
    for (std::size_t i = 0; i < found.size(); ++i) {
      REQUIRE(padding.own_shape(i, found[i].values().shape(), samples) == expected[i].values().shape());
      Floats own = found[i].as<Tensor<float>>().to_vector();
      own.resize(expected[i].values().numel());
      CHECK(distance(own, expected[i].as<Tensor<float>>().to_vector()) < 1e-5);
    }
  }
  CHECK(padded > 20);
  CHECK(left_alone > 20);
}
