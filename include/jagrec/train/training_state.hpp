#pragma once

#include <algorithm>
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
    bool is_table = false;
    LocalWeight<B> local;
  };

  /// Every rank has the same `host_state`.
  TrainingState(const Communicator& communicator, std::vector<Weight> weights, Optimizer<B>& optimizer,
                std::vector<std::pair<std::string, AnyTensor<Cpu>>> host_state)
      : communicator_(communicator),
        weights_(std::move(weights)),
        optimizer_(optimizer),
        host_state_(std::move(host_state)) {
    // Each rank counts the bad ids of its own samples, which is no part of what is trained.
    std::erase_if(weights_, [](const Weight& weight) { return is_counter(weight.path); });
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
    for (const auto& [name, tensor] : host_state_) {
      if (communicator_.rank() == 0) blocks.push_back({{name, tensor.shape()}, tensor});
    }
    Attribute::List numbers;
    for (const Index number : position.values()) numbers.emplace_back(number);
    Manifest manifest;
    manifest.steps = optimizer_.steps();
    manifest.rules = rule_names();
    manifest.learning_rates = optimizer_.set_rates_;
    manifest.position = Attribute(Attribute::Record(position.keys(), std::move(numbers)));
    write_checkpoint(communicator_, folder, std::move(manifest), blocks);
  }

  /// All that can fail comes before the first write. The optimizer's state is written in place too, where it exists.
  std::optional<Dict<Index>> load(const std::filesystem::path& folder, bool grow_tables) {
    const std::string json = read_manifest_text(communicator_, folder);
    if (json.empty()) {
      expect_no_checkpoint(folder);
      return std::nullopt;
    }
    const Manifest manifest = parse_manifest(json);
    const BlockSet reader = read_blocks(folder, manifest, json);
    if (manifest.rules != rule_names())
      fail("optimizer", "expected the rules ", rule_names(), ", got ", manifest.rules);
    const Attribute::Record& numbers = manifest.position.record();
    Dict<Index> position(numbers.keys(), from_attribute<std::vector<Index>>(Attribute(numbers.values())));

    std::set<std::string> unclaimed = reader.names();
    std::map<std::string, std::vector<Tensor<float, B>>> states;
    std::vector<Target> targets;
    for (const Weight& weight : weights_) {
      const AnyTensor<B>& tensor = weight.local.tensor;
      if (tensor.is_deferred())
        fail(weight.path, "expected elements, got a deferred tensor; materialize the model first");
      const Index rows = stored_rows(reader, weight, grow_tables);
      if (!state_of(tensor).read_only) targets.push_back(checked_target(reader, place_of(weight), tensor, rows));
      const std::vector<Shape> shapes = stored_state_shapes(reader, weight);
      unclaimed.erase(weight.path);
      for (std::size_t i = 0; i < shapes.size(); ++i) {
        unclaimed.erase(state_name(weight, i));
        const Tensor<float, B>& state = states[weight.path].emplace_back(state_to_fill(weight, i, shapes[i]));
        targets.push_back(checked_target(reader, place_of_state(weight, i, shapes[i]), state, rows));
        targets.back().clears_new_rows = true;
      }
    }
    for (const auto& [name, tensor] : host_state_) {
      if (!reader.contains(name) || reader.whole_of(name) != tensor.shape()) {
        fail(name,
             "expected the checkpoint of a map with these rows and unknown_ids, and an admit_after that is above 1 ",
             "if this one's is");
      }
      reader.expect({name, tensor.shape()}, tensor.type());
      unclaimed.erase(name);
    }
    if (!unclaimed.empty()) fail(*unclaimed.begin(), "the checkpoint has this tensor, and the model does not");
    communicator_.barrier();

    for (const Target& target : targets) write(reader, target);
    for (const auto& [name, tensor] : host_state_) reader.read({name, tensor.shape()}, tensor, tensor.size(0));
    // A captured graph goes on using the state that it had, so what the checkpoint lacks starts again in place.
    for (const auto& [path, state] : optimizer_.state_) {
      if (!optimizer_.on_device_ || !states.try_emplace(path, state).second) continue;
      for (const Tensor<float, B>& part : state) part.backend().fill_zero(part.mutable_data(), part.type().bytes());
    }
    optimizer_.state_ = std::move(states);
    optimizer_.set_steps(manifest.steps);
    optimizer_.set_rates_ = manifest.learning_rates;
    optimizer_.send_rates();
    return position;
  }

 private:
  /// A tensor that a load will write.
  struct Target {
    BlockPlace place;
    AnyTensor<B> tensor;
    /// Fewer than it has, if its table has grown.
    Index stored_rows = 0;
    bool clears_new_rows = false;
  };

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

  /// How many rows the checkpoint is to have for the whole weight.
  static Index stored_rows(const BlockSet& reader, const Weight& weight, bool grow_tables) {
    if (!weight.is_table || !reader.contains(weight.path)) return rows_of(weight.whole);
    const Shape& stored = reader.whole_of(weight.path);
    if (stored.rank() != 2 || stored[0] >= weight.whole[0] || stored[1] != weight.whole[1]) return weight.whole[0];
    if (!grow_tables) {
      fail(weight.path, "expected ", weight.whole[0], " rows, got ", stored[0],
           "; if the table has grown since, set grow_tables");
    }
    return stored[0];
  }

  static Target checked_target(const BlockSet& reader, BlockPlace place, const AnyTensor<B>& tensor, Index whole_rows) {
    TensorType stored = tensor.type();
    if (whole_rows != rows_of(place.whole)) {
      place.whole = place.whole.with_size(0, whole_rows);
      stored.shape = stored.shape.with_size(0, std::clamp<Index>(whole_rows - place.first_row, 0, stored.shape[0]));
    }
    reader.expect(place, stored);
    return {std::move(place), tensor, rows_of(stored.shape)};
  }

  Tensor<float, B> state_to_fill(const Weight& weight, std::size_t i, const Shape& shape) const {
    const auto state = optimizer_.state_.find(weight.path);
    const bool exists =
        state != optimizer_.state_.end() && i < state->second.size() && state->second[i].shape() == shape;
    return exists ? state->second[i] : Tensor<float, B>::empty(shape, weight.local.tensor.backend());
  }

  static void write(const BlockSet& reader, const Target& target) {
    const AnyTensor<B>& tensor = target.tensor;
    reader.read(target.place, tensor, target.stored_rows);
    if (!target.clears_new_rows) return;
    const Index written = target.stored_rows * bytes_per_row(tensor.type());
    tensor.backend().fill_zero(ref_of(tensor).template data<std::byte>() + written, tensor.type().bytes() - written);
  }

  const Communicator& communicator_;
  std::vector<Weight> weights_;
  Optimizer<B>& optimizer_;
  std::vector<std::pair<std::string, AnyTensor<Cpu>>> host_state_;
};

}  // namespace jagrec::detail
