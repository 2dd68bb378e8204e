#include "benchmarks/side_by_side/contenders.hpp"
#include "benchmarks/side_by_side/served.hpp"
#include "examples/next_item_cli/training.hpp"

namespace benchmarks {
namespace {

template <class Visit>
auto with_model(const SequenceWorkload& workload, const Visit& visit) {
  const jagrec::SequenceModelConfig config{
      .num_items = workload.item_count, .max_length = workload.max_length, .dropout = workload.dropout};
  return workload.architecture == "hstu" ? visit(jagrec::HSTU<>(config)) : visit(jagrec::SASRec<>(config));
}

jagrec::ItemSequences<> history_of(const SequenceWorkload& workload, const Cpu& cpu) {
  const auto items = jagrec::JaggedTensor<Index>::from_lengths(workload.items, workload.lengths);
  return to(jagrec::ItemSequences<>{items, items.with_values(jagrec::Tensor(workload.times))}, cpu);
}

}  // namespace

jagrec::Dict<jagrec::AnyTensor<>> sequence_weights(const SequenceWorkload& workload) {
  return with_model(workload, [](const auto& model) { return jagrec::state_dict(model); });
}

Contender sequence_serve(const SequenceWorkload& workload, const Cpu& cpu) {
  const jagrec::ItemSequences<> history = history_of(workload, cpu);
  return with_model(workload, [&](const auto& model) -> Contender {
    const auto served = serve<jagrec::JaggedTensor<float>>(model, history);
    return {.run = [=](Index /*turn*/) { served->run(history); },
            .unread = [served] { return Outputs{served->result.values()}; }};
  });
}

Contender sequence_train(const SequenceWorkload& workload, const std::vector<Index>& targets,
                         const std::vector<Index>& negatives, float learning_rate, const Cpu& cpu) {
  next_item::Batch<Cpu> batch{history_of(workload, cpu), targets, std::nullopt};
  if (!negatives.empty())
    batch.negatives = jagrec::JaggedTensor<Index>::from_lengths(negatives, {std::ssize(negatives)});
  batch = to(batch, cpu);
  return with_model(workload, [&]<class Model>(const Model& model) -> Contender {
    using Loss = next_item::NextItemLoss<Model, Cpu>;
    const jagrec::Adam adam{learning_rate};
    const auto pipeline = std::make_shared<jagrec::TrainPipeline<Loss>>(
        Loss{to(model, cpu)}, jagrec::Optimizer<>(adam, adam, {.max_gradient_norm = 1}));
    const auto loss = std::make_shared<jagrec::Tensor<float>>();
    return {.run = [=](Index /*turn*/) { *loss = pipeline->step(batch); }, .unread = [loss] { return Outputs{*loss}; }};
  });
}

}  // namespace benchmarks
