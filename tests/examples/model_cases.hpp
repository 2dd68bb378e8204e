#pragma once

// The models of examples/models against their twins in PyTorch, as tests/torchrec/record_models.py has recorded them.

#include "examples/models/multi_task.hpp"
#include "examples/models/target_attention.hpp"
#include "examples/models/transformer.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"

namespace test::models {

using jagrec::Index;
using jagrec::Tensor;

template <class Model>
struct WithLoss {
  Model model;
  JAGREC_FIELDS(model)

  auto operator()(const auto& labels, const auto&... arguments) const {
    return binary_cross_entropy_with_logits(model(arguments...), labels);
  }
};

class Recorded {
 public:
  static constexpr int batch_count = 4;

  explicit Recorded(const std::string& name)
      : tensors(jagrec::read_state_dict("tests/torchrec/models/" + name + ".safetensors")) {}

  template <class T>
  Tensor<T> part(int batch, const char* name) const {
    return tensors[text("batch", batch, '.', name)].template as<T>();
  }

  jagrec::KeyedJaggedTensor<Index> ids(int batch, const jagrec::Keys& keys) const {
    return jagrec::KeyedJaggedTensor<Index>::from_lengths(keys, part<Index>(batch, "values"),
                                                          part<Index>(batch, "lengths"));
  }

  jagrec::Dict<jagrec::AnyTensor<>> tensors;
};

template <template <class> class Model>
Model<jagrec::Cpu> initial() {
  return {};
}

/// The model is traced on the CPU, once, and everything else runs from its file, on `B`.
template <class B, class Model, class Arguments>
void check_model(const Recorded& recorded, Model model, const Arguments& arguments_of) {
  load_state_dict(model, recorded.tensors, {.prefix = "initial."});
  const auto labels_of = [&](int batch) { return recorded.part<float>(batch, "labels"); };
  const std::filesystem::path folder = fresh_folder();
  std::apply(
      [&](const auto&... example) {
        save(jagrec::trace(model, example...), folder / "model");
        save(jagrec::trace(WithLoss<Model>{model}, labels_of(1), example...), folder / "loss");
      },
      arguments_of(1));

  const jagrec::Program<B> program = compile(jagrec::load<B>(folder / "model"));
  jagrec::Workspace<B> workspace;
  for (int batch = 0; batch < Recorded::batch_count; ++batch) {
    CAPTURE(batch);
    const Tensor<float> eager = std::apply(model, arguments_of(batch));
    const Tensor<float> compiled =
        jagrec::to(std::apply(
                       [&](const auto&... each) {
                         return program.template run<Tensor<float, B>>(workspace, jagrec::to(each, B{})...);
                       },
                       arguments_of(batch)),
                   jagrec::Cpu{});
    const Tensor<float> expected = recorded.part<float>(batch, "logits");
    CHECK(compiled.shape() == expected.shape());
    CHECK(distance(compiled.to_vector(), expected.to_vector()) < 1e-5);
    if (std::same_as<B, jagrec::Cpu>) CHECK(compiled == eager);
  }

  const jagrec::Exported<B> loss = jagrec::load<B>(folder / "loss");
  const jagrec::Differentiated<B> step = differentiate(loss);
  jagrec::Optimizer<B> optimizer(jagrec::Sgd{0.1F});
  for (int batch = 0; batch < Recorded::batch_count; ++batch) {
    std::apply(
        [&](const auto&... each) {
          optimizer.step(
              step.template run<Tensor<float, B>>(jagrec::to(labels_of(batch), B{}), jagrec::to(each, B{})...)
                  .gradients);
        },
        arguments_of(batch));
  }
  double greatest_change = 0;
  for (const auto& [path, weight] : loss.parameters()) {
    if (weight.dtype() != jagrec::DType::float32) continue;
    const std::string& shown = path;
    CAPTURE(shown);
    const std::string name = path.substr(std::string_view("model.").size());
    const Floats trained = recorded.tensors["trained." + name].template as<float>().to_vector();
    CHECK(distance(weight.template as<float>().to_vector(), trained) < 1e-5);
    greatest_change = std::max(greatest_change,
                               distance(recorded.tensors["initial." + name].template as<float>().to_vector(), trained));
  }
  CHECK(greatest_change > 1e-2);
}

template <class B>
void check_multi_task() {
  const Recorded recorded("multi_task");
  check_model<B>(recorded, initial<examples::MultiTask>(), [&](int batch) {
    return std::tuple(recorded.part<float>(batch, "dense"), recorded.ids(batch, {"user", "tags"}));
  });
}

template <class B>
void check_target_attention() {
  const Recorded recorded("target_attention");
  check_model<B>(recorded, initial<examples::TargetAttention>(),
                 [&](int batch) { return std::tuple(recorded.ids(batch, {"target", "history"})); });
}

template <class B>
void check_transformer() {
  const Recorded recorded("transformer");
  check_model<B>(recorded, initial<examples::Transformer>(), [&](int batch) {
    return std::tuple(mark_dynamic(recorded.part<Index>(batch, "history"), 1), recorded.part<Index>(batch, "target"));
  });
}

}  // namespace test::models
