#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/ops/input_rules.hpp"
#include "jagrec/ops/map_ids.hpp"
#include "jagrec/ops/padding.hpp"
#include "jagrec/ops/samples.hpp"
#include "jagrec/passes/fuse.hpp"
#include "jagrec/passes/serving/column_pieces.hpp"
#include "jagrec/passes/serving/sharing.hpp"

namespace jagrec::detail {

/// The inputs that say who the users are.
struct UserValues {
  ValueId user_of_sample = no_value;
  /// A sample of each user.
  ValueId sample_of_user = no_value;
};

/// Runs the ops on a keyed batch twice: on its shared keys for each user, and on its other keys for each sample. What
/// they make of the first is spread to the samples.
class BatchSides {
 public:
  using Slots = std::array<ValueId, JaggedSlot::count>;

  BatchSides(GraphEditor& editor, ColumnTracer& columns, const UserValues& users)
      : editor_(editor), columns_(columns), users_(users) {}

  /// `read` is the batch that the model reads, and `given` the one that a request has.
  [[gnu::cold]] void split(const Slots& read, const Slots& given, const std::vector<Shared>& shared) {
    const auto side = [&](bool of_users) {
      SideOfBatch op{std::ssize(shared)};
      for (Index key = 0; key < op.key_count; ++key) {
        if ((shared[key] != Shared::none) == of_users) op.kept.push_back(key);
      }
      std::vector<ValueId> operands(given.begin(), given.end());
      if (of_users) operands.push_back(users_.sample_of_user);
      return editor_.add(editor_.node_of(op, std::move(operands))).outputs;
    };
    const std::vector<ValueId> of_users = side(true);
    note(read, of_users, side(false), shared, read[JaggedSlot::inverse]);
  }

  /// A value with the sizes of `value` that costs less.
  ValueId for_sizes(ValueId value) const {
    const auto found = sides_.find(value);
    const bool is_offsets =
        found != sides_.end() && found->second.is_fixed() && found->second.slot == JaggedSlot::offsets;
    return is_offsets ? found->second.of_samples : value;
  }

  [[gnu::cold]] bool apply(const OpCall& call) {
    if (sides_.empty() || call.operands.empty() || editor_.is_new(call.outputs.at(0))) return false;
    if (const std::optional<LookupNode> lookup = as_lookup(call)) return split_lookup(call, *lookup);
    if (call.as<LengthsToOffsets>() != nullptr) return sum_users_lengths(call);
    if (call.as<ExpandSamples>() != nullptr && keep_sides(call)) return true;
    return split_by_keys(call) || run_on_users_bags(call);
  }

 private:
  /// Of one of a batch's values, weights and offsets.
  struct Sides {
    ValueId of_users;
    ValueId of_samples;
    Index slot;
    std::shared_ptr<const std::vector<Shared>> shared;  // For each key.
    /// The inverse indices with which the model reads the stored bags, or no_value if it reads a bag for each sample.
    ValueId inverse;

    bool is_fixed() const { return inverse == no_value; }
  };

  /// Values that stand for each sample's bag of a shared key.
  struct UsersBags {
    ValueId values;
    ValueId offsets;
  };

  bool is_present(ValueId value) const { return editor_.type(value).present(); }

  void note(std::span<const ValueId> batch, std::span<const ValueId> of_users, std::span<const ValueId> of_samples,
            const std::vector<Shared>& shared, ValueId inverse, Index first_slot = 0) {
    const auto keys = std::make_shared<const std::vector<Shared>>(shared);
    for (Index i = 0; i < std::ssize(batch) && first_slot + i <= JaggedSlot::offsets; ++i) {
      if (is_present(batch[i]))
        sides_.emplace(batch[i], Sides{of_users[i], of_samples[i], first_slot + i, keys, inverse});
    }
  }

  /// Null unless the batch from operand `first` on has sides, and has each of them from one place.
  const Sides* sides_at(const std::vector<ValueId>& operands, Index first) const {
    const auto offsets = sides_.find(operands[first + JaggedSlot::offsets]);
    if (offsets == sides_.end()) return nullptr;
    for (const Index slot : {JaggedSlot::values, JaggedSlot::weights}) {
      const auto own = sides_.find(operands[first + slot]);
      if (is_present(operands[first + slot]) &&
          (own == sides_.end() || *own->second.shared != *offsets->second.shared)) {
        return nullptr;
      }
    }
    const Sides& sides = offsets->second;
    const bool has_their_samples = sides.is_fixed() ? !is_present(operands[first + JaggedSlot::strides])
                                                    : operands[first + JaggedSlot::inverse] == sides.inverse;
    return has_their_samples ? &sides : nullptr;
  }

  /// The operands, with one side in place of each of the first so many batches.
  std::vector<ValueId> on_side(std::vector<ValueId> operands, Index batches, bool of_users) const {
    for (Index i = 0; i < batches * JaggedSlot::count; ++i) {
      const bool has_sides = i % JaggedSlot::count <= JaggedSlot::offsets && is_present(operands[i]);
      operands[i] = !has_sides ? no_value
                    : of_users ? sides_.at(operands[i]).of_users
                               : sides_.at(operands[i]).of_samples;
    }
    return operands;
  }

  /// For an op whose every key follows from some keys of its batches.
  [[gnu::cold]] bool split_by_keys(const OpCall& call) {
    const PermuteKeys* permutation = call.as<PermuteKeys>();
    if (const auto* const selection = call.as<SelectKeysOp>()) permutation = &selection->permutation();
    const auto* const crossing = call.as<CrossFeaturesOp>();
    const bool keeps_keys = call.as<ModuloIdsOp>() || call.as<MapIdsOp>() || call.as<TruncateBagsOp>() ||
                            call.as<FilterIdsOp>() || call.as<PositionWeights>();
    if (!keeps_keys && crossing == nullptr && (permutation == nullptr || permutation->adds_strides)) return false;
    const Index batches = permutation != nullptr ? std::ssize(permutation->key_counts) : 1;
    std::vector<Shared> given;
    for (Index i = 0; i < batches; ++i) {
      const Sides* const sides = sides_at(call.operands, i * JaggedSlot::count);
      if (sides == nullptr) return false;
      given.insert(given.end(), sides->shared->begin(), sides->shared->end());
    }
    std::vector<Shared> shared = permutation != nullptr ? std::vector<Shared>() : given;
    for (Index i = 0; permutation != nullptr && i < std::ssize(permutation->indices); ++i)
      shared.push_back(given[permutation->indices[i]]);
    for (Index i = 0; crossing != nullptr && i < std::ssize(crossing->crosses()); ++i) {
      const CrossFeaturesOp::Cross& cross = crossing->crosses()[i];
      if ((given[cross.first] == Shared::none) != (given[cross.second] == Shared::none)) return false;
      shared.push_back(std::min(given[cross.first], given[cross.second]));
    }
    if (call.as<TruncateBagsOp>() || call.as<FilterIdsOp>()) {
      std::ranges::replace(shared, Shared::one_id_by_user, Shared::by_user);
    }

    const auto run_on = [&](bool of_users) {
      return editor_.add({call.op, call.attributes, on_side(call.operands, batches, of_users)}).outputs;
    };
    const std::vector<ValueId> of_users = run_on(true);
    const std::vector<ValueId> of_samples = run_on(false);
    const bool is_fixed = sides_at(call.operands, 0)->is_fixed();
    std::vector<ValueId> outputs = call.outputs;
    if (is_fixed && permutation != nullptr && std::ranges::count(shared, Shared::none) == std::ssize(shared)) {
      for (Index slot = 0; slot <= JaggedSlot::offsets; ++slot)
        editor_.replace(std::exchange(outputs[slot], of_samples[slot]), of_samples[slot]);
    } else if (is_fixed && permutation != nullptr && shared.size() == 1) {
      if (shared[0] == Shared::one_id_by_user) outputs[0] = spread_values(outputs[0], of_users[0]);
      for (Index slot = 0; slot <= JaggedSlot::offsets; ++slot)
        users_bags_.emplace(outputs[slot], UsersBags{of_users[slot], of_users[JaggedSlot::offsets]});
    }
    const bool moves_keys = permutation != nullptr || crossing != nullptr;
    const ValueId inverse = is_fixed ? no_value : (moves_keys ? outputs : call.operands).at(JaggedSlot::inverse);
    note(outputs, of_users, of_samples, shared, inverse, call.as<PositionWeights>() ? JaggedSlot::weights : 0);
    return true;
  }

  /// The sides are fixed batches already, so they are those of the expanded batch too.
  [[gnu::cold]] bool keep_sides(const OpCall& expansion) {
    const Sides* const sides = sides_at(expansion.operands, 0);
    if (sides == nullptr) return false;
    note(expansion.outputs, on_side(expansion.operands, 1, true), on_side(expansion.operands, 1, false), *sides->shared,
         no_value);
    return true;
  }

  [[gnu::cold]] bool split_lookup(const OpCall& call, const LookupNode& lookup) {
    const LookupPlan& plan = lookup.plan;
    const Index batches = std::ssize(plan.inputs());
    for (Index i = 0; i < batches; ++i) {
      const Sides* const sides = sides_at(call.operands, i * JaggedSlot::count);
      if (sides == nullptr || (!plan.is_pooled() && !sides->is_fixed())) return false;
    }
    std::vector<Shared> shared;
    for (const LookupFeature& feature : plan.features()) {
      shared.push_back((*sides_at(call.operands, feature.input * JaggedSlot::count)->shared)[feature.key]);
    }
    if (plan.is_pooled()) return split_pooled(call, lookup, shared);

    const auto run_on = [&](bool of_users) {
      return editor_.add({call.op, call.attributes, on_side(call.operands, batches, of_users)}).outputs;
    };
    const std::vector<ValueId> of_users = run_on(true);
    const std::vector<ValueId> of_samples = run_on(false);
    for (std::size_t rows = 0, offsets = shared.size(); rows < shared.size(); ++rows, ++offsets) {
      if (shared[rows] != Shared::none) {
        const std::vector<ValueId> expanded = expand({of_users[rows], of_users[offsets]});
        if (shared[rows] == Shared::one_id_by_user) {
          users_bags_.emplace(spread_values(call.outputs[rows], of_users[rows]),
                              UsersBags{of_users[rows], of_users[offsets]});
        } else {
          editor_.replace(call.outputs[rows], expanded[JaggedSlot::values]);
        }
        editor_.replace(call.outputs[offsets], expanded[JaggedSlot::offsets]);
      } else {
        editor_.replace(call.outputs[rows], of_samples[rows]);
        editor_.replace(call.outputs[offsets], of_samples[offsets]);
      }
    }
    return true;
  }

  /// Each side pools its own features into one matrix.
  [[gnu::cold]] bool split_pooled(const OpCall& call, const LookupNode& lookup, const std::vector<Shared>& shared) {
    const ColumnLayout& layout = lookup.plan.tables().output_layout();
    const std::vector<std::vector<Index>> features = features_by_output(lookup.plan);
    if (std::ranges::any_of(features, [](const std::vector<Index>& own) { return own.empty(); })) return false;
    std::vector<std::vector<Piece>> pieces(features.size());
    for (const bool of_users : {true, false}) {
      std::vector<std::string> names;
      std::vector<Piece*> placed;
      Index width = 0;
      for (std::size_t output = 0, number = 0; output < features.size(); ++output) {
        pieces[output].resize(features[output].size());
        for (std::size_t i = 0; i < features[output].size(); ++i) {
          if ((shared[number++] != Shared::none) != of_users) continue;
          names.push_back(layout.keys()[features[output][i]]);
          *placed.emplace_back(&pieces[output][i]) = {no_value, width, layout.widths()[features[output][i]]};
          width += placed.back()->count;
        }
      }
      if (names.empty()) continue;
      LookupPlan::Attributes attributes = lookup.plan.attributes();
      attributes.groups = std::vector<KeyGroup>{{.keys = std::move(names)}};
      const Attribute own = lookup.weighted_features ? with_field(call.attributes, "lookup", to_attribute(attributes))
                                                     : to_attribute(attributes);
      const Index batches = std::ssize(attributes.inputs);
      ValueId pooled = editor_.add({call.op, own, on_side(call.operands, batches, of_users)}).outputs[0];
      if (of_users) pooled = editor_.add(Spread{}, {pooled, users_.user_of_sample});
      for (Piece* const piece : placed) piece->source = pooled;
    }
    for (std::size_t output = 0; output < pieces.size(); ++output)
      editor_.replace(call.outputs[output], columns_.join(pieces[output]));
    return true;
  }

  /// Replaces the values of bags of one id.
  ValueId spread_values(ValueId values, ValueId of_users) {
    editor_.replace(values, editor_.add(Spread{}, {of_users, users_.user_of_sample}));
    return editor_.current(values);
  }

  /// The values and offsets of each sample's copy of its user's bag, should anything come to need those.
  [[gnu::cold]] std::vector<ValueId> expand(const UsersBags& bags) {
    const ValueId count = editor_.add(SizeScalar{size_of_value(0, 0)}, {users_.sample_of_user});
    const ValueId strides = editor_.add(Reshape{{1, 1}}, {count});
    const ValueId inverse = editor_.add(Reshape{{1, size_of_value(0, 0)}}, {users_.user_of_sample});
    const Node node = editor_.node_of(ExpandSamples{1}, {bags.values, no_value, bags.offsets, strides, inverse});
    const std::vector<ValueId>& outputs = editor_.add(node).outputs;
    users_bags_.emplace(outputs[JaggedSlot::values], bags);
    users_bags_.emplace(outputs[JaggedSlot::offsets], UsersBags{bags.offsets, bags.offsets});
    return outputs;
  }

  bool sum_users_lengths(const OpCall& call) {
    const OpCall& spread = editor_.producer(call.operands[0]);
    if (spread.as<Spread>() == nullptr || spread.as<Spread>()->span != 1) return false;
    if (spread.operands != std::vector{spread.operands[0], users_.user_of_sample}) return false;
    const ValueId offsets = editor_.add(LengthsToOffsets{}, {spread.operands[0]});
    return users_bags_.emplace(call.outputs[0], UsersBags{offsets, offsets}).second;
  }

  /// For an op on the bags of one shared key: padding them, their lengths, or anything on each of their values.
  [[gnu::cold]] bool run_on_users_bags(const OpCall& call) {
    std::vector<ValueId> operands = call.operands;
    std::vector<MaybeSamples> given(operands.size());
    ValueId offsets = no_value;
    bool reads_offsets = false;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const auto found = users_bags_.find(operands[i]);
      if (found == users_bags_.end()) continue;
      // The bags of one key are alike, whichever op gave their offsets. Those of two keys are not.
      if (offsets != no_value && offsets != found->second.offsets && call.as<PadBags>() == nullptr) return false;
      offsets = found->second.offsets;
      operands[i] = found->second.values;
      given[i] = SampleAxis{};
      reads_offsets = reads_offsets || operands[i] == offsets;
    }
    if (offsets == no_value || call.outputs.size() != 1) return false;
    const bool pads = call.as<PadBags>() != nullptr && given[0] && operands[1] == offsets && !is_present(operands[2]);
    if (pads || (call.as<OffsetsToLengths>() != nullptr && reads_offsets)) {
      const ValueId own = editor_.add({call.op, call.attributes, std::move(operands)}).outputs[0];
      editor_.replace(call.outputs[0], editor_.add(Spread{}, {own, users_.user_of_sample}));
      return true;
    }
    if (reads_offsets && call.as<Cast>() != nullptr) {
      const ValueId own = editor_.add({call.op, call.attributes, std::move(operands)}).outputs[0];
      return users_bags_.emplace(call.outputs[0], UsersBags{own, own}).second;
    }
    // Values that are spread go through the rules for any other rows.
    const auto is_spread = [&](ValueId operand) { return editor_.producer(operand).as<Spread>() != nullptr; };
    if (std::ranges::any_of(call.operands, is_spread)) return false;
    if (reads_offsets || first_size_operand(call.instance) || editor_.rank(call.outputs[0]) > 2 ||
        SampleFollower(editor_.graph(), call.instance, call.operands, call.outputs[0], given).follow() !=
            SampleAxis{}) {
      return false;
    }
    const ValueId own = editor_.emit({call.op, call.attributes, std::move(operands)}).front();
    editor_.replace(call.outputs[0], expand({own, offsets})[JaggedSlot::values]);
    return true;
  }

  GraphEditor& editor_;
  ColumnTracer& columns_;
  const UserValues& users_;
  std::map<ValueId, Sides> sides_;
  std::map<ValueId, UsersBags> users_bags_;
};

}  // namespace jagrec::detail
