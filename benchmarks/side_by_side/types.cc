#include <memory>
#include <stdexcept>
#include <utility>

#include "benchmarks/side_by_side/contenders.hpp"
#include "benchmarks/side_by_side/served.hpp"

namespace benchmarks {
namespace {

/// For an operation that gives a list or a dict of jagged tensors. It always writes their offsets.
template <class Operation>
Contender on_batches(const Operation& operation, bool writes_values) {
  const auto result = std::make_shared<decltype(operation(0))>(operation(0));
  const auto every_other = [result](std::size_t first) {
    Outputs chosen;
    const Outputs leaves = leaves_of(*result);
    for (std::size_t i = first; i < leaves.size(); i += 2) chosen.push_back(leaves[i]);
    return chosen;
  };
  Contender contender{[=](Index turn) { *result = operation(turn); }, [=] { return every_other(1); },
                      [=] { return every_other(0); }};
  if (writes_values) contender = {contender.run, [result] { return leaves_of(*result); }};
  return contender;
}

}  // namespace

Contender regroup(const std::vector<Matrices>& inputs, const std::vector<std::vector<std::string>>& keys,
                  const std::vector<std::vector<Index>>& widths, const Groups& groups, const Cpu& cpu) {
  const std::vector<jagrec::Keys> shared_keys(keys.begin(), keys.end());
  std::vector<std::vector<jagrec::KeyedTensor<float>>> keyed(inputs.size());
  for (std::size_t turn = 0; turn < inputs.size(); ++turn) {
    for (std::size_t i = 0; i < keys.size(); ++i)
      keyed[turn].emplace_back(shared_keys[i], widths[i], to(inputs[turn][i], cpu));
  }
  const auto served = serve<jagrec::Dict<jagrec::Tensor<float>>>(jagrec::KTRegroupAsDict<>(groups), keyed.front());
  return {[=](Index turn) { served->run(at_turn(keyed, turn)); }, [served] { return leaves_of(served->result); }};
}

Contender batch_operation(const std::string& name, const Batches& batches, const std::vector<Index>& order,
                          const std::vector<Index>& segments, const Cpu& cpu) {
  const Batches inputs = to(batches, cpu);
  if (name == "build") {
    const auto build = [keys = inputs.front().keys(), buffers = raw(batches, cpu)](Index turn) {
      return Ids::from_lengths(keys, at_turn(buffers, turn).values, at_turn(buffers, turn).lengths);
    };
    return on_batches(build, /*writes_values=*/false);
  }
  if (name == "permute") return on_batches([=](Index turn) { return at_turn(inputs, turn).permute(order); }, true);
  if (name == "split") return on_batches([=](Index turn) { return at_turn(inputs, turn).split(segments); }, false);
  if (name == "to_dict") return on_batches([=](Index turn) { return at_turn(inputs, turn).to_dict(); }, false);
  if (name == "concat") {
    std::vector<Batches> pieces;
    for (const Ids& batch : inputs) pieces.push_back(batch.split(segments));
    return on_batches([=](Index turn) { return Ids::concat(at_turn(pieces, turn)); }, /*writes_values=*/true);
  }
  if (name != "flatten") throw std::invalid_argument("no such operation: " + name);
  const auto result = std::make_shared<Ids>();
  const auto round_trip = [=](Index turn) {
    const auto flat = jagrec::pytree::flatten(at_turn(inputs, turn));
    *result = jagrec::pytree::unflatten<Ids>(flat.spec, flat.leaves);
  };
  return {.run = round_trip, .unread = [result] { return leaves_of(*result); }};
}

}  // namespace benchmarks
