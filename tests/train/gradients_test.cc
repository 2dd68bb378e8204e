#include <jagrec/graph/trace.hpp>
#include <jagrec/models/dlrm.hpp>
#include <jagrec/ops/loss.hpp>
#include <jagrec/train/gradients.hpp>

#include "tests/support/batches.hpp"
#include "tests/support/probe.hpp"
#include "tests/support/user_op.hpp"

using namespace jagrec;
using namespace test;

namespace {

struct WrongSquare : acme::ScaledSquare {
  static constexpr std::string_view name = "acme.wrong_square";

  template <class B>
  static void gradient(Backward<B>& step) {
    step.add(0, step.output_gradient() * step.operand(0));
  }
};

/// The largest distance, over every parameter, between its gradient and central differences of the program's loss.
template <class... Arguments>
double gradient_error(const Exported<>& model, const Arguments&... arguments) {
  constexpr float step = 1.0F / 256;
  const Program<> program = compile(model);
  const auto loss = [&] { return program.run<Tensor<float>>(arguments...).item(); };
  const auto outcome = differentiate(model, builtin_gradient_rules().add<acme::ScaledSquare, WrongSquare>())
                           .run<Tensor<float>>(arguments...);
  REQUIRE(outcome.result.item() == loss());
  for (const auto& [path, parameter] : model.parameters()) {
    REQUIRE(outcome.gradients.contains(path) == (parameter.dtype() == DType::float32));
  }
  double worst = 0;
  for (const Gradient<>& gradient : outcome.gradients.values()) {
    Floats differences;
    for (float& weight :
         std::span(gradient.parameter().template as<float>().mutable_data(), gradient.parameter().numel())) {
      const float original = std::exchange(weight, weight + step);
      const float above = loss();
      weight = original - step;
      differences.push_back((above - loss()) / (2 * step));
      weight = original;
    }
    worst = std::max(worst, distance(gradient.to_dense().to_vector(), differences));
  }
  return worst;
}

/// Float rounding over the step, with room to spare; a wrong rule is off by tenths.
constexpr double tolerance = 1e-3;

EmbeddingBagCollection<> no_tables() { return EmbeddingBagCollection<>(std::vector<EmbeddingBagConfig>()); }

/// Checks a function of dense parameters. The tanh gives each element of its result a different gradient.
template <class Function>
double dense_error(const std::vector<Shape>& shapes, Function function) {
  std::vector<Tensor<float>> parameters;
  parameters.reserve(shapes.size());
  for (const Shape& shape : shapes)
    parameters.push_back(random_tensor(shape, static_cast<unsigned>(parameters.size()) + 1));
  const auto loss = [function](const auto& p) { return sum(tanh(function(p))); };
  return gradient_error(trace_function(parameters, loss));
}

template <class Function>
Exported<> trace_sparse(std::vector<Tensor<float>> parameters, const EmbeddingBagCollection<>& bags, const Ids& ids,
                        Function function) {
  const auto loss = [function](const auto& p, const auto& batch) { return function(p.first, p.second, batch); };
  return trace_function(std::pair(std::move(parameters), bags), loss, ids);
}

template <class B>
struct DlrmLoss {
  DLRM<B> model;
  JAGREC_FIELDS(model)

  FloatsOn<B> operator()(const FloatsOn<B>& dense, const IdsOn<B>& ids, const FloatsOn<B>& labels) const {
    return binary_cross_entropy_with_logits(model(dense, ids) * 10, labels);
  }
};

}  // namespace

TEST_CASE("elementwise gradients match finite differences") {
  CHECK(dense_error({{2, 5}}, [](const auto& p) { return relu(p[0]) + abs(p[0] - 0.3) * sigmoid(-p[0]); }) < tolerance);
  CHECK(dense_error({{7}}, [](const auto& p) { return log(p[0] + 2) * sqrt(exp(p[0])); }) < tolerance);
  // Shifted so that no pair lies within a step of the kink.
  CHECK(dense_error({{6}, {6}}, [](const auto& p) {
          return maximum(p[0], p[1] + 0.1) - 2 * minimum(p[0], p[1] + 0.1);
        }) < tolerance);
  CHECK(dense_error({{4}}, [](const auto& p) { return maximum(p[0], p[0]); }) < tolerance);
}

TEST_CASE("broadcast gradients match finite differences") {
  for (const auto& shapes : std::vector<std::vector<Shape>>{
           {{3, 4}, {3, 4}}, {{3, 4}, {4}}, {{3, 1}, {3, 4}}, {{}, {5}}, {{2, 1, 3}, {2, 1}}}) {
    CHECK(dense_error(shapes, [](const auto& p) { return p[0] * p[1] - p[0] / (p[1] + 3) + p[1]; }) < tolerance);
  }
}

TEST_CASE("matrix gradients match finite differences") {
  CHECK(dense_error({{5, 3}, {4, 3}, {4}}, [](const auto& p) { return linear(p[0], p[1], p[2]); }) < tolerance);
  CHECK(dense_error({{1, 3}, {1, 3}}, [](const auto& p) { return linear(p[0], p[1]); }) < tolerance);
  CHECK(dense_error({{3, 4}, {3, 4}}, [](const auto& p) { return dot(p[0], p[1]); }) < tolerance);
  CHECK(dense_error({{3, 2}, {3, 6}}, [](const auto& p) { return pairwise_interaction(p[0], p[1]); }) < tolerance);
  CHECK(dense_error({{2, 3}, {4}}, [](const auto& p) {
          return concat({p[0].columns(1, 2), p[1].reshape({2, 2}), p[0] * 2});
        }) < tolerance);
}

TEST_CASE("loss gradients match finite differences") {
  CHECK(dense_error({{6}, {6}}, [](const auto& p) { return mse_loss(p[0], p[1]) - mean(p[0]); }) < tolerance);
  CHECK(dense_error({{6}, {6}}, [](const auto& p) {
          return binary_cross_entropy_with_logits(p[0] * 3, sigmoid(p[1]));
        }) < tolerance);
}

TEST_CASE("a user's rule is used, and the check can tell a wrong gradient") {
  CHECK(dense_error({{4}}, [](const auto& p) { return acme::scaled_square(p[0], 2); }) < tolerance);
  CHECK(dense_error({{4}}, [](const auto& p) { return call(WrongSquare{}, p[0]).front().template as<float>(); }) > 0.1);
}

TEST_CASE("table gradients match finite differences, for every kind of batch") {
  const auto loss = [](const auto&, const auto& bags, const auto& ids) { return sum(tanh(bags(ids).values())); };
  for (const bool weighted : {false, true}) {
    for (const bool deduplicated : {false, true}) {
      const EmbeddingBagCollection<> bags({{"t", 5, 3, {"a", "b"}}, {"u", 5, 2, {"b"}, Pooling::mean}}, {weighted});
      const Ids ids = random_batch({"b", "x", "a"}, {4, 5, 3, weighted, deduplicated});
      CHECK(gradient_error(trace_sparse({}, bags, ids, loss), ids) < tolerance);
    }
  }
}

TEST_CASE("the gradient of ids' weights matches finite differences") {
  const auto loss = [](const auto& p, const auto& bags, const auto& ids) {
    return sum(tanh(bags(ids.with_weights(ids.weights() * p[0])).values()));
  };
  const EmbeddingBagCollection<> bags({{"t", 5, 3, {"a", "b"}}, {"u", 5, 2, {"b"}, Pooling::mean}},
                                      {.is_weighted = true});
  for (const bool deduplicated : {false, true}) {
    const Ids ids = random_batch({"b", "x", "a"}, {.weighted = true, .deduplicated = deduplicated});
    CHECK(gradient_error(trace_sparse({random_tensor(ids.weights().shape(), 1)}, bags, ids, loss), ids) < tolerance);
  }
}

TEST_CASE("gradients pass through every rearrangement of values and weights") {
  const auto loss = []<class B>(const std::vector<FloatsOn<B>>& p, const IdsOn<B>& ids) {
    using Rows = KeyedJaggedTensor<float, B>;
    using Bags = JaggedTensor<float, B>;
    const Rows rows = ids.with_values(p[0]).with_weights(p[1]);
    const Rows wider = Rows::concat({rows.permute({1, 1}), SelectKeys<B>{renamed("a", "c")}(rows)});
    const Rows longer = TruncateBags<B>{{"c", 2, Keep::last}}(Rows::join({wider, wider.slice(1, 2)})).expand();
    const Bags bags = longer["c"];
    const Bags again =
        Bags::from_dense_lengths(bags.to_padded_dense(), bags.lengths(), bags.to_padded_dense_weights(3));
    const Bags one = Bags::from_dense({p[0], again.values()});
    return sum(tanh(longer.values())) + sum(tanh(longer.weights() + 1.0F)) +
           sum(tanh(again.to_padded_dense(1, 0.5F) * 2.0F)) + sum(exp(again.weights())) +
           sum(sigmoid(one.slice(1, 1).values()));
  };
  for (const bool deduplicated : {false, true}) {
    const Ids ids = random_batch({"a", "b"}, {.samples = 3, .longest = 3, .deduplicated = deduplicated, .seed = 3});
    const Index count = ids.values().numel();
    const std::vector parameters{random_tensor({count, 2}, 1), random_tensor({count}, 2)};
    CHECK(gradient_error(trace_function(parameters, loss, ids), ids) < tolerance);
  }
}

TEST_CASE("position weights train through the input modules, a variable batch and lenient tables") {
  const auto loss = []<class B>(const auto& p, const IdsOn<B>& ids) {
    const auto& [positions, bags, processed, sequences] = p;
    const IdsOn<B> crossed =
        CrossFeatures<B>{{"x", "a", "b", 5}}(FilterIds<B>{{"a", 1}}(HashIds<B>{{"b", 7}}(positions(ids))));
    return sum(tanh(bags(crossed).values())) + sum(tanh(processed(ids).values())) +
           sum(tanh(sequences(ids)["a"].values()));
  };
  for (const BadIds policy : {BadIds::skip, BadIds::row_zero}) {
    const auto table = [&](const Strings& features) {
      return EmbeddingBagCollection<>({{"t", 5, 3, features, Pooling::mean, DataType::fp32, policy}},
                                      {.is_weighted = true});
    };
    const std::tuple parameters(PositionWeightedModuleCollection<>{{"a", 4}, {"b", 4}}, table({"x", "a"}),
                                FeatureProcessedEmbeddingBagCollection<>(table({"a", "b"}), {{"b", 4}}),
                                EmbeddingCollection<>{{"a", 5, 2, {}, DataType::fp32, policy}});
    const Ids ids = random_batch({"a", "b"}, {.samples = 6, .rows = 8, .deduplicated = true, .seed = 1});
    CHECK(gradient_error(trace_function(parameters, loss, ids), ids) < tolerance);
  }
}

TEST_CASE("a quantized table is not trained, but the weights of its ids are") {
  const auto loss = [](const auto& p, const auto& bags, const auto& ids) {
    return sum(tanh(bags(ids.with_weights(p[0])).values()));
  };
  const Ids ids = random_batch({"a"}, {.seed = 1});
  const auto bags = quantize(EmbeddingBagCollection<>({{"a", 5, 3}}, {.is_weighted = true}), DataType::int4);
  CHECK(gradient_error(trace_sparse({random_tensor(ids.values().shape(), 1)}, bags, ids, loss), ids) < tolerance);
}

TEST_CASE("a table that is also used densely gets both gradients") {
  const auto loss = [](const auto&, const auto& bags, const auto& ids) {
    return sum(tanh(linear(bags(ids).values(), bags.weight("t").template as<float>())));
  };
  const Ids ids = random_batch({"t"}, {});
  CHECK(gradient_error(trace_sparse({}, {{"t", 5, 3}}, ids, loss), ids) < tolerance);
}

TEST_CASE("a regroup sums the gradients of repeated keys, and gives zeros to skipped ones") {
  const auto loss = [](const auto& p, const auto&, const auto&) {
    using B = typename std::remove_cvref_t<decltype(p[0])>::BackendType;
    const KTRegroupAsDict<B> regroup{{"x", {"a", "b"}}, {"y", {"a"}}, {"unused", {"c"}}};
    const auto groups = regroup(KeyedTensor<float, B>({"a", "b", "c", "d"}, {1, 1, 1, 1}, p[0]));
    return sum(groups["x"] * p[1]) + 30 * sum(groups["y"]);
  };
  const Exported<> model =
      trace_sparse({matrix(1, {1, 2, 3, 4}), freeze(Tensor<float>{10, 20})}, no_tables(), Ids(), loss);
  const Gradients<> gradients = differentiate(model).run<Tensor<float>>(Ids()).gradients;
  CHECK(gradients.keys() == Keys{"parameters.0.0"});
  CHECK(gradients["parameters.0.0"].to_dense().to_vector() == Floats{40, 20, 0, 0});
}

TEST_CASE("DLRM's gradients match finite differences, and its tables' stay sparse") {
  const DlrmLoss<Cpu> model{{EmbeddingBagCollection<>{{"a", 5, 3}, {"b", 5, 3}}, {2, {4, 3}, {5, 1}}}};
  const Tensor<float> dense = random_tensor({3, 2}, 1);
  const Tensor<float> labels{1, 0, 1};
  const Ids ids = random_batch({"a", "b"}, {});
  const Exported<> exported = trace(model, dense, ids, labels);
  CHECK(gradient_error(exported, dense, ids, labels) < tolerance);
  const Gradients<> gradients = differentiate(exported).run<Tensor<float>>(dense, ids, labels).gradients;
  CHECK(gradients.values().front().is_sparse());
  CHECK_FALSE(gradients.values().back().is_sparse());
}

TEST_CASE("what cannot be differentiated is refused") {
  const auto merged = [](const auto& weights, const auto& ids) {
    return sum(ids.with_weights(weights).deduplicate().weights());
  };
  CHECK_ERROR("apply trainable values and weights after it",
              differentiate(trace_function(Tensor<float>{1}, merged, Ids::from_lengths({"a"}, {0}, {1}))));
  const auto not_scalar = [](const auto& p, const auto&, const auto&) { return p[0]; };
  CHECK_ERROR("a loss of float32[], got float32[2]",
              differentiate(trace_sparse({{1, 2}}, no_tables(), Ids(), not_scalar)));
  const auto custom = [](const auto& p, const auto&, const auto&) { return sum(acme::scaled_square(p[0], 1)); };
  CHECK_ERROR("op \"acme.scaled_square\"", differentiate(trace_sparse({{1, 2}}, no_tables(), Ids(), custom)));
}
