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

  auto operator()(const jagrec::KeyedJaggedTensor<std::int64_t, B>& ids) const { return regroup(tables(ids)); }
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
  const auto served = serve<jagrec::Dict<jagrec::Tensor<float>>>(model, batches.front());
  const auto run = [served, keys = batches.front().keys(), inputs = raw(batches, cpu)](Index turn) {
    const auto& [values, lengths] = at_turn(inputs, turn);
    served->run(Ids::from_lengths(keys, values, lengths));
  };
  return {run, [served] { return leaves_of(served->result); }};
}

}  // namespace benchmarks
