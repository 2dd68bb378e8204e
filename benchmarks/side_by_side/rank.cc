#include <cstdint>
#include <jagrec/jagrec.hpp>
#include <memory>

#include "benchmarks/side_by_side/contenders.hpp"

namespace benchmarks {
namespace {

template <class B>
struct RankLoss {
  jagrec::EmbeddingBagCollection<B> tables;
  jagrec::MLP<B> hidden;
  jagrec::Linear<B> last;
  JAGREC_FIELDS(tables, hidden, last)

  jagrec::Tensor<float, B> operator()(const jagrec::KeyedJaggedTensor<std::int64_t, B>& ids,
                                      const jagrec::Tensor<float, B>& labels) const {
    return binary_cross_entropy_with_logits(last(hidden(tables(ids).values())).reshape({jagrec::dynamic}), labels);
  }
};

RankLoss<Cpu> make_model(const Tables& tables, const std::vector<Index>& hidden) {
  Index width = 0;
  for (const jagrec::EmbeddingBagConfig& table : tables.embedding_bag_configs()) width += table.embedding_dim;
  return {tables, jagrec::MLP<>(width, hidden), jagrec::Linear<>(hidden.back(), 1)};
}

}  // namespace

jagrec::Dict<jagrec::AnyTensor<>> rank_weights(const Tables& tables, const std::vector<Index>& hidden) {
  return jagrec::state_dict(make_model(tables, hidden));
}

Contender rank_train(const Tables& tables, const std::vector<Index>& hidden, const std::vector<VariableBatch>& batches,
                     const jagrec::Tensor<float>& labels, float learning_rate, const Cpu& cpu) {
  const auto pipeline =
      std::make_shared<jagrec::TrainPipeline<RankLoss<Cpu>>>(make_model(tables, hidden), jagrec::Sgd{learning_rate});
  const auto loss = std::make_shared<jagrec::Tensor<float>>();
  std::vector<VariableBatch> inputs = batches;
  for (VariableBatch& batch : inputs) batch.values = to(batch.values, cpu);
  const auto step = [=, keys = tables.output_keys()](Index turn) {
    const auto& [values, lengths, bags_per_key, inverse] = at_turn(inputs, turn);
    const Ids ids = Ids::from_variable_batch(keys, values, lengths, bags_per_key).with_inverse_indices(inverse);
    *loss = pipeline->step(ids, labels);
  };
  return {step, [loss] { return Outputs{*loss}; }};
}

}  // namespace benchmarks
