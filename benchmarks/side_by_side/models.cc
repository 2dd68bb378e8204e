#include <memory>
#include <optional>
#include <utility>

#include "benchmarks/click_loss.hpp"
#include "benchmarks/side_by_side/contenders.hpp"
#include "benchmarks/side_by_side/served.hpp"

namespace benchmarks {
namespace {

template <class B>
using Floats = jagrec::Tensor<float, B>;
template <class B>
using IdsOn = jagrec::KeyedJaggedTensor<std::int64_t, B>;

/// A loss whose gradient by the pooled rows is `gradient`.
template <class B>
struct Projected {
  jagrec::EmbeddingBagCollection<B> tables;
  JAGREC_FIELDS(tables)

  Floats<B> operator()(const IdsOn<B>& ids, const Floats<B>& gradient) const {
    return sum(tables(ids).values() * gradient);
  }
};

jagrec::DLRM<> make_dlrm(const Tables& tables, const Dense& dense) {
  return {tables, {dense.features.size(1), dense.bottom, dense.top}};
}

}  // namespace

Contender update(const Tables& tables, const Batches& batches, const jagrec::Tensor<float>& gradient,
                 const std::string& optimizer, float learning_rate, const Cpu& cpu) {
  struct State {
    jagrec::Differentiated<> program;
    jagrec::Optimizer<> optimizer;
    jagrec::Workspace<> workspace{};
    jagrec::Gradients<> gradients{};
  };
  const auto rule = optimizer == "sgd" ? jagrec::UpdateRule(jagrec::Sgd{learning_rate})
                                       : jagrec::UpdateRule(jagrec::RowWiseAdagrad{learning_rate});
  const auto state = std::make_shared<State>(
      State{differentiate(jagrec::trace(Projected<Cpu>{tables}, batches.front(), gradient)), {rule, rule}});
  // A table's gradient only refers to the ids and to `gradient`, so all of its work is in the step.
  const auto forward = [=, inputs = to(batches, cpu)](Index turn) {
    state->gradients = state->program.run<Floats<Cpu>>(state->workspace, at_turn(inputs, turn), gradient).gradients;
  };
  return {.run = [state](Index /*turn*/) { state->optimizer.step(state->gradients); },
          .unread = [tables] { return leaves_of(tables); },
          .prepare = forward};
}

jagrec::Dict<jagrec::AnyTensor<>> dlrm_weights(const Tables& tables, const Dense& dense) {
  return jagrec::state_dict(make_dlrm(tables, dense));
}

Contender dlrm_train(const Tables& tables, const Batches& batches, const Dense& dense, float learning_rate,
                     const Cpu& cpu) {
  using Pipeline = jagrec::TrainPipeline<ClickLoss<Cpu>>;
  const auto pipeline =
      std::make_shared<Pipeline>(ClickLoss<Cpu>{make_dlrm(tables, dense)}, jagrec::Sgd{learning_rate});
  const auto loss = std::make_shared<Floats<Cpu>>();
  const auto step = [=, features = to(dense.features, cpu), keys = batches.front().keys(),
                     inputs = raw(batches, cpu)](Index turn) {
    *loss = pipeline->step(Samples<Cpu>{features, at_turn(inputs, turn).build(keys), dense.labels});
  };
  return {step, [loss] { return Outputs{*loss}; }};
}

Contender dlrm_serve(const Tables& tables, const Batches& batches, const Dense& dense, const Cpu& cpu) {
  const jagrec::Keys keys = batches.front().keys();
  const auto inputs = raw<std::int32_t>(batches, cpu);
  const auto served = serve<Floats<Cpu>>(make_dlrm(tables, dense), dense.features, inputs.front().build(keys));
  const auto run = [=, features = to(dense.features, cpu)](Index turn) {
    served->run(features, at_turn(inputs, turn).build(keys));
  };
  return {run, [served] { return Outputs{served->result}; }};
}

}  // namespace benchmarks
