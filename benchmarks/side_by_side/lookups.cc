#include <jagrec/jagrec.hpp>
#include <memory>

#include "benchmarks/side_by_side/contenders.hpp"
#include "benchmarks/side_by_side/served.hpp"

namespace benchmarks {
namespace {

template <class B>
struct Regrouped {
  jagrec::EmbeddingBagCollection<B> tables;
  jagrec::KTRegroupAsDict<B> regroup;
  JAGREC_FIELDS(tables, regroup)

  auto operator()(const jagrec::KeyedJaggedTensor<std::int32_t, B>& ids) const { return regroup(tables(ids)); }
};

template <class B>
struct Interacted {
  jagrec::EmbeddingBagCollection<B> tables;
  JAGREC_FIELDS(tables)

  auto operator()(const jagrec::Tensor<float, B>& dense, const jagrec::KeyedJaggedTensor<std::int64_t, B>& ids) const {
    return pairwise_interaction(dense, tables(ids).values());
  }
};

}  // namespace

Contender lookup(const Tables& tables, const Batches& batches, const Cpu& cpu) {
  const auto served = serve<jagrec::KeyedTensor<float>>(tables, batches.front());
  return {.run = [served, inputs = to(batches, cpu)](Index turn) { served->run(at_turn(inputs, turn)); },
          .written = [served] { return leaves_of(served->result); },
          .reader = cpu};
}

Contender build_look_up_regroup(const Tables& tables, const Batches& batches, const Groups& groups, const Cpu& cpu) {
  const Regrouped<Cpu> model{tables, jagrec::KTRegroupAsDict<>(groups)};
  const jagrec::Keys keys = batches.front().keys();
  const auto inputs = raw<std::int32_t>(batches, cpu);
  const auto served = serve<jagrec::Dict<jagrec::Tensor<float>>>(model, inputs.front().build(keys));
  return {[=](Index turn) { served->run(at_turn(inputs, turn).build(keys)); },
          [served] { return leaves_of(served->result); }};
}

Contender look_up_and_interact(const Tables& tables, const Batches& batches, const jagrec::Tensor<float>& dense,
                               const Cpu& cpu) {
  const auto served = serve<jagrec::Tensor<float>>(Interacted<Cpu>{tables}, dense, batches.front());
  return {.run = [=, own = to(dense, cpu)](Index turn) { served->run(own, at_turn(batches, turn)); },
          .written = [served] { return Outputs{served->result}; },
          .reader = cpu};
}

}  // namespace benchmarks
