#include <cstdint>
#include <memory>
#include <stdexcept>
#include <utility>

#include "benchmarks/side_by_side/contenders.hpp"
#include "benchmarks/side_by_side/served.hpp"

namespace benchmarks {
namespace {

const auto& each_of(const std::vector<Ids>& batches) { return batches; }
const auto& each_of(const jagrec::JaggedDict<std::int64_t>& features) { return features.values(); }
auto each_of(const Ids& batch) { return std::vector{batch}; }

/// For an operation that gives one batch, or a list or a dict of them. It always writes their offsets.
template <class Operation>
Contender on_batches(const Operation& operation, bool writes_values) {
  const auto result = std::make_shared<decltype(operation(0))>(operation(0));
  const auto parts = [result](bool values, bool offsets) {
    Outputs chosen;
    for (const auto& bags : each_of(*result)) {
      if (values) chosen.push_back(bags.values());
      if (offsets) chosen.push_back(bags.stored_offsets());
    }
    return chosen;
  };
  return {[=](Index turn) { *result = operation(turn); }, [=] { return parts(writes_values, true); },
          [=] { return parts(!writes_values, false); }};
}

template <class Length>
Contender build(const Batches& batches, const Cpu& cpu) {
  const auto operation = [keys = batches.front().keys(), buffers = raw<std::int64_t, Length>(batches, cpu)](
                             Index turn) { return at_turn(buffers, turn).build(keys); };
  return on_batches(operation, /*writes_values=*/false);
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
  if (name == "build") return build<std::int32_t>(batches, cpu);
  if (name == "build from int64") return build<std::int64_t>(batches, cpu);
  Batches inputs;
  for (const RawBatch<>& buffers : raw(batches, cpu)) inputs.push_back(buffers.build(batches.front().keys()));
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
  // Flattening gives 64-bit offsets, so it starts from those.
  const auto round_trip = [=](Index turn) {
    const auto flat = jagrec::pytree::flatten(at_turn(batches, turn));
    *result = jagrec::pytree::unflatten<Ids>(flat.spec, flat.leaves);
  };
  return {.run = round_trip, .unread = [result] { return leaves_of(*result); }};
}

}  // namespace benchmarks
