#pragma once

// jagrec against the answers that ./record took from the real TorchRec, on the backend `test::Tested`.

#include <jagrec/ops/loss.hpp>
#include <jagrec/train/pipeline.hpp>

#include "tests/support/probe.hpp"
#include "tests/torchrec/answers.hpp"

using namespace jagrec;
using namespace test;

namespace {

using TestedIds = IdsOn<Tested>;

/// TorchRec's leaves, of which we leave out the lengths: they follow from the offsets.
template <class Tree>
void check_flatten_order(const Tree& tree, const Json& slots) {
  const auto [leaves, spec] = pytree::flatten(tree);
  REQUIRE(spec.children.size() == slots.size());
  auto leaf = leaves.begin();
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    CAPTURE(slot);
    const bool filled = slot != 2 && !slots[slot].is_null();
    REQUIRE(spec.children[slot].leaf_count() == Index{filled});
    if (filled && leaf->dtype() == DType::float32) CHECK(leaf->template as<float>() == tensor_of(slots[slot]));
    if (filled && leaf->dtype() != DType::float32) CHECK(leaf->template as<Index>() == tensor_of<Index>(slots[slot]));
    leaf += filled;
  }
}

/// What a quantized table's bytes stand for. As floats they would be rounded, and a long bag repeats that error.
std::vector<double> exact_rows(const std::vector<std::uint8_t>& bytes, DataType format, Index width) {
  std::vector<double> numbers;
  for (Index row = 0; row < std::ssize(bytes); row += detail::row_bytes(format, width)) {
    const auto* const tail = reinterpret_cast<const std::byte*>(&bytes[row + detail::number_bytes(format, width)]);
    const auto [scale, bias] = format == DataType::int8_fp32_scale ? detail::load_scale_and_bias<float>(tail)
                                                                   : detail::load_scale_and_bias<Float16>(tail);
    for (Index i = 0; i < width; ++i) {
      const int code = format == DataType::int4 ? bytes[row + i / 2] >> (i % 2 * 4) & 15 : bytes[row + i];
      numbers.push_back(code * double{scale} + bias);
    }
  }
  return numbers;
}

/// For the operations in which TorchRec drops inverse indices, and we keep them.
TestedIds without_inverse(const TestedIds& batch) {
  auto [leaves, spec] = pytree::flatten(batch);
  if (!batch.inverse_indices()) return batch;
  spec.children[5] = spec.children[2];
  leaves.pop_back();
  return pytree::unflatten<TestedIds>(spec, leaves);
}

std::vector<EmbeddingBagConfig> tables_of(const Json& json) {
  std::vector<EmbeddingBagConfig> tables;
  for (const Json& table : json) {
    tables.push_back({table["name"], table["rows"], table["width"], table["features"],
                      table["mean"] ? Pooling::mean : Pooling::sum});
  }
  return tables;
}

std::vector<KeyGroup> groups_of(const Json& json) {
  std::vector<KeyGroup> groups;
  for (const Json& keys : json) groups.push_back({text('g', groups.size()), keys_of(keys)});
  return groups;
}

/// The module with TorchRec's state_dict, whose names must be its own, in the same order.
template <class Module>
Module with_state(const Module& module, const Json& state) {
  Strings names;
  for (const auto& entry : state.items()) names.push_back(entry.key());
  REQUIRE(state_dict(module).keys() == Keys(names));
  return pytree::map(module, [&](const std::string& path, const AnyTensor<Tested>&) { return tensor_of(state[path]); });
}

/// The gradient of each parameter, in order, of the sum of `outputs(parameters, arguments...)` times `incoming`.
template <class Parameters, class Outputs, class... Arguments>
std::vector<On<float>> gradients_of(const Parameters& parameters, const Outputs& outputs, const Json& incoming,
                                    const Arguments&... arguments) {
  const auto loss = [outputs](const auto& traced, const auto& factors, const auto&... inputs) {
    const auto results = outputs(traced, inputs...);
    auto total = sum(results[0] * factors[0]);
    for (std::size_t i = 1; i < results.size(); ++i) total = total + sum(results[i] * factors[i]);
    return total;
  };
  const Exported<Tested> model = trace_function(parameters, loss, tensors_of(incoming), arguments...);
  const Gradients<Tested> found = differentiate(model).run<On<float>>(tensors_of(incoming), arguments...).gradients;
  std::vector<On<float>> gradients;
  for (const auto& [path, parameter] : model.parameters()) {
    gradients.push_back(found.contains(path) ? found[path].to_dense() : On<float>::zeros(parameter.shape()));
  }
  return gradients;
}

/// The recorded gradients of the module's parameters, and then that of the batch's weights if there is one.
Json recorded_gradients(const Json& recorded) {
  Json all = Json::array();
  for (const Json& gradient : recorded["gradients"]) all.push_back(gradient);
  if (!recorded.value("weight_gradient", Json()).is_null()) all.push_back(recorded["weight_gradient"]);
  return all;
}

void check_pooled(const KeyedTensor<float, Tested>& actual, const Json& recorded) {
  CHECK(actual.keys() == keys_of(recorded["keys"]));
  CHECK(actual.length_per_key() == recorded["widths"].get<Ints>());
  check_tensor(actual.values(), recorded["values"], arithmetic_tolerance);
}

/// A table named t that the features share.
EmbeddingBagCollection<Tested> collection_of(const Json& recorded, const TestedIds& batch,
                                             BadIds bad_ids = BadIds::throw_error) {
  const On<float> rows = tensor_of(recorded["rows"]);
  const Pooling pooling = recorded.value("mean", false) ? Pooling::mean : Pooling::sum;
  auto bags = EmbeddingBagCollection<Tested>::deferred(
      {{"t", rows.size(0), rows.size(1), {batch.keys().begin(), batch.keys().end()}, pooling, DataType::fp32, bad_ids}},
      {.is_weighted = batch.weights_or_none().has_value()});
  bags.set_weight("t", rows);
  return bags;
}

constexpr std::array narrow_formats{DataType::fp16, DataType::bf16, DataType::int8, DataType::int8_fp32_scale,
                                    DataType::int4};

}  // namespace

TEST_CASE("JaggedTensor") {
  for_each_case("jagged", 36, [](const Json& recorded) {
    const JaggedTensor<float, Tested> bags = jagged_of(recorded["input"]);
    const auto length =
        recorded["length"].is_null() ? std::nullopt : std::optional<Index>(recorded["length"].get<Index>());
    CHECK(bags.offsets() == tensor_of<Index>(recorded["offsets"]));
    check_tensors(bags.to_dense(), recorded["dense"], exactly);
    check_tensor(bags.to_padded_dense(length, recorded["padding"]), recorded["padded"], exactly);
    if (bags.weights_or_none()) {
      check_tensors(bags.to_dense_weights(), recorded["dense_weights"], exactly);
      check_tensor(bags.to_padded_dense_weights(length, recorded["padding"]), recorded["padded_weights"], exactly);
    }
    CHECK(
        JaggedTensor<float, Tested>::from_dense(tensors_of(recorded["dense"]), tensors_of(recorded["dense_weights"])) ==
        jagged_of(recorded["from_dense"]));
    CHECK(allclose(bags, jagged_of(recorded["nudged"])) == recorded["is_close"].get<bool>());
    check_flatten_order(bags, recorded["slots"]);
  });
  for_each_case("from_dense_lengths", 12, [](const Json& recorded) {
    const auto weights = recorded["weights"].is_null() ? std::nullopt : std::optional(tensor_of(recorded["weights"]));
    CHECK(JaggedTensor<float, Tested>::from_dense_lengths(tensor_of(recorded["dense"]),
                                                          tensor_of<Index>(recorded["lengths"]),
                                                          weights) == jagged_of(recorded["result"]));
  });
}

TEST_CASE("KeyedJaggedTensor") {
  for_each_case("keyed_jagged", 60, [](const Json& recorded) {
    const TestedIds batch = batch_of(recorded["input"]);
    CHECK(batch.stride() == recorded["stride"].get<Index>());
    CHECK(batch.stride_per_key() == recorded["stride_per_key"].get<Ints>());
    CHECK(batch.length_per_key() == recorded["length_per_key"].get<Ints>());
    CHECK(batch.offset_per_key() == recorded["offset_per_key"].get<Ints>());
    CHECK(batch.lengths_offset_per_key() == recorded["lengths_offset_per_key"].get<Ints>());
    for (Index key = 0; key < batch.keys().size(); ++key) {
      CHECK(batch[batch.keys()[key]] == jagged_of<Index>(recorded["by_key"][key]));
      CHECK(batch.to_dict().values().at(key) == jagged_of<Index>(recorded["to_dict"][key]));
    }

    const TestedIds permuted = batch.permute(recorded["order"]);
    CHECK(without_inverse(permuted) == without_inverse(batch_of(recorded["permuted"])));
    CHECK(allclose(batch, permuted) == recorded["equals_permuted"].get<bool>());
    const std::vector<TestedIds> pieces = batch.split(recorded["segments"]);
    REQUIRE(pieces.size() == recorded["split"].size());
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      const TestedIds expected = batch_of(recorded["split"][i]);
      CHECK(pieces[i].keys() == expected.keys());
      if (!expected.keys().empty()) CHECK(without_inverse(pieces[i]) == without_inverse(expected));
    }
    CHECK(TestedIds::concat({batch, batch_of(recorded["other"])}) == batch_of(recorded["concat"]));
    check_flatten_order(batch, recorded["slots"]);
  });
  for_each_case("from_jt_dict", 16, [](const Json& recorded) {
    std::vector<JaggedTensor<float, Tested>> features;
    for (const Json& feature : recorded["features"]) features.push_back(jagged_of(feature));
    CHECK(KeyedJaggedTensor<float, Tested>::from_jt_dict({keys_of(recorded["keys"]), features},
                                                         {recorded["force"].get<bool>()}) ==
          batch_of<float>(recorded["result"]));
  });
}

TEST_CASE("KeyedTensor") {
  for_each_case("keyed", 12, [](const Json& recorded) {
    const KeyedTensor<float, Tested> keyed = keyed_of(recorded["result"]);
    CHECK(KeyedTensor<float, Tested>::from_tensor_list(keyed.keys(), tensors_of(recorded["matrices"]),
                                                       keyed.key_dim()) == keyed);
    CHECK(keyed.offset_per_key() == recorded["offset_per_key"].get<Ints>());
    check_tensors(keyed.to_dict().values(), recorded["to_dict"], exactly);
    check_tensors(detail::typed<float>(pytree::flatten(keyed).leaves), recorded["leaves"], exactly);
  });
}

TEST_CASE("regroup") {
  for_each_case("regroup", 32, [](const Json& recorded) {
    std::vector<KeyedTensor<float, Tested>> inputs;
    for (const Json& input : recorded["inputs"]) inputs.push_back(keyed_of(input));
    std::vector<Keys> groups;
    for (const Json& group : recorded["groups"]) groups.push_back(keys_of(group));
    const KTRegroupAsDict<Tested> module(groups_of(recorded["groups"]));
    const auto widened = [](const auto& outputs) {
      std::vector<On<float>> floats;
      for (const auto& [name, output] : outputs) floats.push_back(cast<float>(output));
      return floats;
    };
    check_tensors(KeyedTensor<float, Tested>::regroup(inputs, groups), recorded["outputs"], exactly);
    check_tensors(KeyedTensor<float, Tested>::regroup_as_dict(inputs, groups, keys_of(recorded["names"])).values(),
                  recorded["as_dict"], exactly);
    check_tensors(module(inputs).values(), recorded["module"], exactly);
    check_tensors(widened(module.as<Float16>(inputs)), recorded["fp16"], exactly);
    check_tensors(widened(module.as<BFloat16>(inputs)), recorded["bf16"], exactly);
    const auto outputs = [](const auto& p) { return p.first(p.second).values(); };
    check_tensors(gradients_of(std::pair(module, inputs), outputs, recorded["incoming"]), recorded["gradients"],
                  arithmetic_tolerance);
  });
}

TEST_CASE("EmbeddingBagCollection") {
  for_each_case("embedding_bags", 48, [](const Json& recorded) {
    const TestedIds batch = batch_of(recorded["input"]);
    const auto bags = with_state(
        EmbeddingBagCollection<Tested>::deferred(tables_of(recorded["tables"]), {batch.weights_or_none().has_value()}),
        recorded["state"]);
    check_pooled(bags(batch), recorded["output"]);
    check_pooled(bags(batch_of<std::int32_t>(recorded["input"])), recorded["output"]);
    const auto outputs = [](const auto& p, const auto& ids) {
      return std::vector{p.first(p.second ? ids.with_weights(*p.second) : ids).values()};
    };
    check_tensors(gradients_of(std::pair(bags, batch.weights_or_none()), outputs, recorded["incoming"], batch),
                  recorded_gradients(recorded), arithmetic_tolerance);
  });
}

TEST_CASE("EmbeddingCollection") {
  for_each_case("embeddings", 20, [](const Json& recorded) {
    std::vector<EmbeddingConfig> tables;
    for (const Json& table : recorded["tables"])
      tables.push_back({table["name"], table["rows"], table["width"], table["features"]});
    const auto module = with_state(EmbeddingCollection<Tested>::deferred(tables), recorded["state"]);
    const TestedIds batch = batch_of(recorded["input"]);
    const Dict<JaggedTensor<float, Tested>> output = module(batch);
    REQUIRE(output.keys() == keys_of(recorded["keys"]));
    for (Index i = 0; i < output.size(); ++i) CHECK(output.values()[i] == jagged_of(recorded["output"][i]));
    const auto outputs = []<class B>(const EmbeddingCollection<B>& traced, const auto& ids) {
      std::vector<FloatsOn<B>> rows;
      for (const auto& [key, feature] : traced(ids)) rows.push_back(feature.values());
      return rows;
    };
    check_tensors(gradients_of(module, outputs, recorded["incoming"], batch), recorded_gradients(recorded),
                  arithmetic_tolerance);
  });
}

TEST_CASE("PooledEmbeddingArch") {
  for_each_case("pooled_arch", 16, [](const Json& recorded) {
    const auto arch = with_state(
        PooledEmbeddingArch<Tested>::deferred(
            {tables_of(recorded["tables"]), tables_of(recorded["weighted_tables"]), groups_of(recorded["groups"])}),
        recorded["state"]);
    const TestedIds ids = batch_of(recorded["input"]);
    const TestedIds weighted = batch_of(recorded["weighted_input"]);
    check_tensors(arch(ids, weighted).values(), recorded["outputs"], arithmetic_tolerance);
    const auto outputs = [](const auto& p, const auto& first, const auto& second) {
      return p.first(first, second.with_weights(p.second)).values();
    };
    check_tensors(gradients_of(std::pair(arch, weighted.weights()), outputs, recorded["incoming"], ids, weighted),
                  recorded_gradients(recorded), arithmetic_tolerance);
  });
}

TEST_CASE("position weighting") {
  const auto weights = [](const auto& module, const auto& input) { return std::vector{module(input).weights()}; };
  for_each_case("position_weights", 8, [&](const Json& recorded) {
    const PositionWeightedModule<Tested> fresh(tensor_of(recorded["initial"]).size(0));
    check_tensor(fresh.position_weight(), recorded["initial"], exactly);
    const auto module = with_state(fresh, recorded["state"]);
    const JaggedTensor<float, Tested> bags = jagged_of(recorded["input"]);
    CHECK(jagged_of(recorded["output"]) == module(bags));
    check_tensors(gradients_of(module, weights, recorded["incoming"], bags), recorded_gradients(recorded),
                  arithmetic_tolerance);
  });
  for_each_case("position_collection", 12, [&](const Json& recorded) {
    using Positions = PositionWeightedModuleCollection<Tested>;
    const auto module = with_state(Positions(recorded["lengths"].get<Positions::Lengths>()), recorded["state"]);
    const TestedIds batch = batch_of(recorded["input"]);
    CHECK(batch_of(recorded["output"]) == module(batch));
    check_tensors(gradients_of(module, weights, recorded["incoming"], batch), recorded_gradients(recorded),
                  arithmetic_tolerance);
  });
}

TEST_CASE("FeatureProcessedEmbeddingBagCollection") {
  for_each_case("feature_processed", 16, [](const Json& recorded) {
    using Module = FeatureProcessedEmbeddingBagCollection<Tested>;
    const auto bags = EmbeddingBagCollection<Tested>::deferred(tables_of(recorded["tables"]), {.is_weighted = true});
    const PositionWeightedModuleCollection<Tested> collection(
        recorded["lengths"].get<PositionWeightedModuleCollection<Tested>::Lengths>());
    std::vector<PositionWeightedModule<Tested>> each;
    for (const auto& [feature, vector] : collection.position_weights()) each.emplace_back(vector);
    const Module module =
        with_state(recorded["is_collection"] ? Module(bags, collection)
                                             : Module(bags, Dict(collection.position_weights().keys(), each)),
                   recorded["state"]);
    const TestedIds batch = batch_of(recorded["input"]);
    check_pooled(module(batch), recorded["output"]);
    const auto outputs = [](const auto& traced, const auto& ids) { return std::vector{traced(ids).values()}; };
    check_tensors(gradients_of(module, outputs, recorded["incoming"], batch), recorded_gradients(recorded),
                  arithmetic_tolerance);
  });
}

TEST_CASE("quantized bytes") {
  for_each_case("table_bytes", 24, [](const Json& recorded) {
    for (const DataType format : narrow_formats) {
      CAPTURE(format);
      const AnyTensor<Tested> weight = quantize(collection_of(recorded, TestedIds()), format).weight("t");
      const auto bytes = On<std::uint8_t>::empty({weight.size(0), weight.type().bytes() / weight.size(0)});
      weight.copy_to(bytes.mutable_data());
      CHECK(bytes == tensor_of<std::uint8_t>(recorded[text(format)]));
    }
  });
}

TEST_CASE("quantized lookups") {
  for_each_case("quantized_lookup", 16, [](const Json& recorded) {
    const TestedIds batch = batch_of(recorded["input"]);
    for (const DataType format : narrow_formats) {
      CAPTURE(format);
      check_tensor(quantize(collection_of(recorded, batch), format)(batch).values(), recorded[text(format)],
                   arithmetic_tolerance);
    }
  });
}

TEST_CASE("long quantized bags are as near their exact sums as FBGEMM's are") {
  for_each_case("long_bag", 6, [](const Json& recorded) {
    const bool weighted = recorded["weighted"];
    const Index length = recorded["length"];
    Ints ids(length);
    Floats weights(length, 1);
    for (Index i = 0; i < length; ++i) {
      ids[i] = i * i % 1009 % 31;
      if (weighted) weights[i] = static_cast<float>(1 + i % 7) / 8;
    }
    EmbeddingBagCollection<Tested> floats({{"t", 31, 8}}, {weighted});
    floats.set_weight("t", tensor_of(recorded["rows"]));
    const TestedIds batch = TestedIds::from_lengths({"t"}, ids, {length}).with_weights(weights);
    for (const DataType format : {DataType::int8, DataType::int8_fp32_scale, DataType::int4}) {
      CAPTURE(format);
      const auto bags = quantize(floats, format);
      const std::vector<double> rows = exact_rows(bags.weight("t").as<std::uint8_t>().to_vector(), format, 8);
      std::vector<double> exact(8);
      for (Index i = 0; i < 8 * length; ++i) exact[i % 8] += double{weights[i / 8]} * rows[ids[i / 8] * 8 + i % 8];
      const double theirs = distance(tensor_of(recorded[text(format)]).to_vector(), exact);
      const double ours = distance(bags(batch).values().to_vector(), exact);
      CHECK(ours <= std::max(theirs, arithmetic_tolerance));
    }
  });
}

TEST_CASE("bad ids read and train row 0 on request") {
  for_each_case("bad_ids", 8, [](const Json& recorded) {
    const TestedIds batch = batch_of(recorded["input"]);
    const auto bags = collection_of(recorded, batch, BadIds::row_zero);
    check_tensor(bags(batch).values(), recorded["output"], arithmetic_tolerance);
    const auto outputs = [](const auto& traced, const auto& ids) { return std::vector{traced(ids).values()}; };
    const On<float> gradient = gradients_of(bags, outputs, Json::array({recorded["incoming"]}), batch).front();
    check_tensor(bags.weight("t").as<float>() - gradient, recorded["after_a_step"], arithmetic_tolerance);
  });
}

TEST_CASE("ten steps of each optimizer") {
  const auto loss = [](const auto& bags, const auto& batch) {
    return mse_loss(bags(batch.first).values(), batch.second);
  };
  const std::vector<std::pair<std::string, UpdateRule>> rules{
      {"sgd", Sgd{0.05F}},
      {"adagrad", Adagrad{0.05F}},
      {"row_wise", RowWiseAdagrad{0.05F}},
      {"row_wise_l2", RowWiseAdagrad{0.05F, 1e-8F, 0.1F, WeightDecay::l2}},
      {"row_wise_decoupled", RowWiseAdagrad{0.05F, 1e-8F, 0.1F, WeightDecay::decoupled}},
      {"adam", Adam{.learning_rate = 0.05F, .epsilon = 1e-15F}}};
  for_each_case("optimizer_steps", 12, [&](const Json& recorded) {
    for (const auto& rule : rules) {
      CAPTURE(rule.first);
      const auto bags = collection_of(recorded, batch_of(recorded["steps"][0]["input"]));
      TrainPipeline pipeline(Probe<EmbeddingBagCollection<Tested>, decltype(loss)>{bags, loss},
                             Optimizer<Tested>(rule.second));
      for (const Json& step : recorded["steps"])
        pipeline.step(std::pair(batch_of(step["input"]), tensor_of(step["target"])));
      check_tensor(bags.weight("t").as<float>(), recorded[rule.first], arithmetic_tolerance);
    }
  });
}

TEST_CASE("learning rates that change at every step") {
  const auto loss = [](const auto& model, const auto& batch) {
    return mse_loss(model.first(batch.first).values() * model.second, batch.second);
  };
  const Dict<UpdateRule> rules{{"SGD", Sgd{}}, {"Adagrad", Adagrad{}}, {"Adam", Adam{}}};
  for_each_case("scheduled_steps", 3, [&](const Json& recorded) {
    EmbeddingBagCollection<Tested> bags{{"t", 3, 4}};
    bags.set_weight("t", tensor_of(recorded["rows"]));
    const std::pair model(bags, tensor_of(recorded["scale"]));
    TrainPipeline pipeline(Probe<std::remove_const_t<decltype(model)>, decltype(loss)>{model, loss},
                           Optimizer<Tested>(rules[recorded["rule"].get<std::string>()]));
    for (const Json& step : recorded["steps"]) {
      pipeline.set_learning_rate(step["rates"][0], step["rates"][1]);
      pipeline.step(std::pair(TestedIds::from_lengths({"t"}, {0, 1, 2}, {1, 1, 1}), tensor_of(step["target"])));
    }
    check_tensors({model.second, bags.weight("t").as<float>()}, recorded["trained"], arithmetic_tolerance);
  });
}
