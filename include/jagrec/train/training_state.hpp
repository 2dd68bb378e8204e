#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/dist/shard_pass.hpp"
#include "jagrec/nn/table_module.hpp"
#include "jagrec/train/checkpoint.hpp"
#include "jagrec/train/optimizer.hpp"

namespace jagrec::detail {

/// A model's weights as one rank holds them, and the optimizer's state for those, to and from a checkpoint.
template <Eager B>
class TrainingState {
 public:
  struct Weight {
    std::string path;
    Shape whole;
    LocalWeight<B> local;
  };

  TrainingState(const Communicator& communicator, std::vector<Weight> weights, Optimizer<B>& optimizer)
      : communicator_(communicator), weights_(std::move(weights)), optimizer_(optimizer) {
    // Each rank counts the bad ids of its own samples, which is no part of what is trained.
    std::erase_if(weights_, [](const Weight& weight) { return weight.path.ends_with(counter_suffix); });
  }

  void save(const std::filesystem::path& folder, const Dict<Index>& position) const {
    std::vector<Block> blocks;
    for (const Weight& weight : weights_) {
      if (weight.local.placement != nullptr ? weight.local.tensor.numel() == 0 : communicator_.rank() > 0) continue;
      blocks.push_back({place_of(weight), transfer(weight.local.tensor, Cpu{})});
      const auto state = optimizer_.state_.find(weight.path);
      for (std::size_t i = 0; state != optimizer_.state_.end() && i < state->second.size(); ++i) {
        blocks.push_back({place_of_state(weight, i, state->second[i].shape()), transfer(state->second[i], Cpu{})});
      }
    }
    Attribute::List numbers;
    for (const Index number : position.values()) numbers.emplace_back(number);
    Manifest manifest;
    manifest.steps = optimizer_.steps_;
    manifest.rules = rule_names();
    manifest.learning_rates = optimizer_.set_rates_;
    manifest.position = Attribute(Attribute::Record(position.keys(), std::move(numbers)));
    write_checkpoint(communicator_, folder, std::move(manifest), blocks);
  }

  /// All that can fail comes before the first write.
  std::optional<Dict<Index>> load(const std::filesystem::path& folder) {
    const std::optional<Manifest> manifest = read_manifest(communicator_, folder);
    if (!manifest) return std::nullopt;
    if (manifest->rules != rule_names())
      fail("optimizer", "expected the rules ", rule_names(), ", got ", manifest->rules);
    const Attribute::Record& numbers = manifest->position.record();
    Dict<Index> position(numbers.keys(), from_attribute<std::vector<Index>>(Attribute(numbers.values())));

    const BlockSet reader = read_blocks(folder, *manifest);
    std::set<std::string> unclaimed = reader.names();
    std::map<std::string, std::vector<Tensor<float, B>>> states;
    std::vector<std::pair<BlockPlace, AnyTensor<B>>> targets;
    for (const Weight& weight : weights_) {
      const AnyTensor<B>& tensor = weight.local.tensor;
      if (tensor.is_deferred())
        fail(weight.path, "expected elements, got a deferred tensor; materialize the model first");
      if (!state_of(tensor).read_only) targets.emplace_back(place_of(weight), tensor);
      const std::vector<Shape> shapes = stored_state_shapes(reader, weight);
      unclaimed.erase(weight.path);
      for (std::size_t i = 0; i < shapes.size(); ++i) {
        unclaimed.erase(state_name(weight, i));
        states[weight.path].push_back(Tensor<float, B>::empty(shapes[i], tensor.backend()));
        targets.emplace_back(place_of_state(weight, i, shapes[i]), states[weight.path].back());
      }
    }
    for (const auto& [place, tensor] : targets) reader.expect(place, tensor.type());
    if (!unclaimed.empty()) fail(*unclaimed.begin(), "the checkpoint has this tensor, and the model does not");
    communicator_.barrier();

    for (const auto& [place, tensor] : targets) read(reader, place, tensor);
    optimizer_.state_ = std::move(states);
    optimizer_.steps_ = manifest->steps;
    optimizer_.set_rates_ = manifest->learning_rates;
    return position;
  }

 private:
  Keys rule_names() const { return {name_of(optimizer_.dense_rule_), name_of(optimizer_.table_rule_)}; }

  static std::string state_name(const Weight& weight, std::size_t i) {
    return text(weight.path, ".optimizer_state.", i);
  }

  /// Those of whichever rule the stored state is of. Which one trains a weight depends on how the graph reads it.
  std::vector<Shape> stored_state_shapes(const BlockSet& reader, const Weight& weight) const {
    if (!reader.contains(state_name(weight, 0))) return {};
    const int rank = reader.whole_of(state_name(weight, 0)).rank();
    const std::size_t count = reader.contains(state_name(weight, 1)) ? 2 : 1;
    const std::vector<Shape> of_table = state_shapes(optimizer_.table_rule_, weight.local.tensor.shape());
    const bool is_table = of_table.size() == count && of_table.front().rank() == rank;
    return is_table ? of_table : state_shapes(optimizer_.dense_rule_, weight.local.tensor.shape());
  }

  BlockPlace place_of(const Weight& weight) const {
    const Shard shard =
        weight.local.placement != nullptr ? weight.local.placement->shard_of(communicator_.rank()) : Shard{};
    return {weight.path, weight.whole, shard.first_row, shard.first_column};
  }

  /// State has its weight's shape, or a number for each row.
  BlockPlace place_of_state(const Weight& weight, std::size_t i, const Shape& shape) const {
    BlockPlace place = place_of(weight);
    place.name = state_name(weight, i);
    if (shape.rank() != weight.whole.rank()) place.whole = Shape{row_count(weight.whole)};
    return place;
  }

  static void read(const BlockSet& reader, const BlockPlace& place, const AnyTensor<B>& tensor) {
    if constexpr (Queued<B>) {
      const AnyTensor<Cpu> on_host = AnyTensor<Cpu>::empty(tensor.type());
      reader.read(place, ref_of(on_host));
      tensor.backend().copy_from_host(ref_of(tensor).address, ref_of(on_host).address, tensor.type().bytes());
      tensor.backend().synchronize();
    } else {
      reader.read(place, ref_of(tensor));
    }
  }

  const Communicator& communicator_;
  std::vector<Weight> weights_;
  Optimizer<B>& optimizer_;
};

}  // namespace jagrec::detail
