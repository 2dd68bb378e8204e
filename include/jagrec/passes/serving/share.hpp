#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/passes/serving/batch_sides.hpp"
#include "jagrec/passes/serving/split_products.hpp"

namespace jagrec::detail {

/// Rewrites a model so that what samples share is computed once: what the model itself expands, and what follows from
/// the shared inputs.
///
/// With any of those, the result takes a plain list of tensors. After the model's own come the user of each sample, and
/// a sample of each user. Then, for each shared input in turn: a tensor's row for each user; or a fixed batch's strides
/// and inverse indices, which a run may leave absent.
class SharedWork {
 public:
  /// For training it copies no weight into the graph, and leaves what the model expands as it is.
  enum class Purpose : std::uint8_t { serving, training };

  SharedWork(const Exported<Cpu>& model, Purpose purpose)
      : editor_(model), is_for_serving_(purpose == Purpose::serving) {}

  [[gnu::cold]] Exported<Cpu> run(const std::vector<SharedInput>& shared) && {
    for (const ValueId input : editor_.rewrite().inputs()) note_sizes(input);
    if (!shared.empty()) take_inputs(shared);
    return std::move(editor_).apply([&](const OpCall& call) {
      const bool is_old = !call.outputs.empty() && !editor_.is_new(call.outputs[0]);
      if (!call.outputs.empty()) rewrite(is_old && first_size_operand(call.instance) ? with_early_sizes(call) : call);
      for (std::size_t i = 0; is_old && i < call.outputs.size(); ++i) note_sizes(call.outputs[i]);
    });
  }

 private:
  /// The first value to have a size.
  struct SizeHolder {
    Dim size;
    ValueId value;
    int axis;
  };

  ValueId add_input(const TensorType& type) { return editor_.rewrite().inputs().emplace_back(editor_.add_value(type)); }

  [[gnu::cold]] void take_inputs(const std::vector<SharedInput>& shared) {
    std::vector<ValueId>& inputs = editor_.rewrite().inputs();
    const TensorType indices{DType::int64, {dynamic}};
    users_.user_of_sample = add_input(indices);
    users_.sample_of_user = add_input(indices);
    for (const SharedInput& input : shared) {
      BatchSides::Slots read{};
      for (Index slot = 0; slot < JaggedSlot::count; ++slot)
        read[slot] = input.leaves[slot] < 0 ? no_value : inputs[input.leaves[slot]];
      if (read[JaggedSlot::inverse] != no_value) {
        sides_.split(read, read, input.keys);
        continue;
      }
      // The model's value is now computed from the request's.
      BatchSides::Slots given = read;
      for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
        if (read[slot] != no_value)
          given[slot] = inputs[input.leaves[slot]] = editor_.add_value(editor_.type(read[slot]));
      }
      if (input.keys.empty()) {
        const ValueId of_users = editor_.add(Gather<true>{0}, {given[0], add_input(indices)});
        editor_.replace(read[0], editor_.add(Spread{}, {of_users, users_.user_of_sample}));
        continue;
      }
      const Index keys = std::ssize(input.keys);
      for (const Index slot : {JaggedSlot::strides, JaggedSlot::inverse})
        given[slot] = add_input({DType::int64, {keys, dynamic}});
      const OpCall& fixed = editor_.add(editor_.node_of(ExpandSamples{keys}, {given.begin(), given.end()}));
      for (Index slot = 0; slot <= JaggedSlot::offsets; ++slot) {
        if (read[slot] != no_value)
          editor_.replace(std::exchange(read[slot], fixed.outputs[slot]), fixed.outputs[slot]);
      }
      sides_.split(read, given, input.keys);
    }
    const pytree::Spec leaf{std::string(tensor_type)};
    editor_.graph().input_spec = {.type = "tuple", .children = std::vector(inputs.size(), leaf)};
    editor_.graph().hints.clear();
    editor_.graph().input_needs.clear();
  }

  void note_sizes(ValueId value) {
    constexpr std::size_t most_holders = 64;
    const Dims sizes = editor_.sizes(value);
    for (int axis = 0; axis < sizes.rank() && holders_.size() < most_holders; ++axis) {
      if (!sizes[axis].known() && holder_of(sizes[axis]) == nullptr) holders_.push_back({sizes[axis], value, axis});
    }
  }

  const SizeHolder* holder_of(const Dim& size) const {
    const auto found =
        std::ranges::find_if(holders_, [&](const SizeHolder& own) { return is_same_size(own.size, size); });
    return found != holders_.end() ? &*found : nullptr;
  }

  /// Has an op take its sizes from the first values to have them, so that nothing is computed just for its shape.
  [[gnu::cold]] const OpCall& with_early_sizes(const OpCall& call) {
    std::vector<ValueId> operands(call.operands.begin(), call.operands.begin() + *first_size_operand(call.instance));
    const auto early = [&](const Dim& size) {
      const auto own = [&](const Symbol& symbol) { return editor_.sizes(call.operands[symbol.source])[symbol.axis]; };
      const auto cheap = [&](ValueId value, int axis) {
        return spreads_.size_without_spreads(sides_.for_sizes(editor_.current(value)), axis);
      };
      if (const SizeHolder* const holder = holder_of(substitute(size, own))) {
        return bind_size(cheap(holder->value, holder->axis), operands);
      }
      const auto each = [&](const Symbol& symbol) {
        const SizeHolder* const holder = holder_of(own(symbol));
        return holder != nullptr ? cheap(holder->value, holder->axis)
                                 : cheap(call.operands[symbol.source], symbol.axis);
      };
      return bind_size(substitute(size, each), operands);
    };
    Attribute attributes = call.attributes;
    for (const auto& [field, value] : call.attributes.record()) {
      if (field == "shape") {
        auto sizes = from_attribute<Dims>(value);
        for (int axis = 0; axis < sizes.rank(); ++axis) sizes[axis] = early(sizes[axis]);
        attributes = with_field(attributes, field, to_attribute(sizes));
      } else if (value.is<Attribute::List>()) {
        attributes = with_field(attributes, field, to_attribute(early(from_attribute<Dim>(value))));
      }
    }
    if (operands == call.operands && attributes == call.attributes) return editor_.producer(call.outputs[0]);
    const OpCall& own = editor_.add({call.op, attributes, std::move(operands)});
    editor_.replace(call.outputs[0], own.outputs[0]);
    return own;
  }

  [[gnu::cold]] void rewrite(const OpCall& call) {
    if (sides_.apply(call) || (is_for_serving_ && spreads_.split_expand(call)) || spreads_.run_before_spread(call))
      return;
    if (call.as<EmbeddingBagLookup>() != nullptr) return spreads_.look_up_before_spread(call);
    if (const auto* const layer = call.as<PackedLinear>()) return products_.split_layer(call, *layer);
    if (const auto* const dots = call.as<PairDots>()) return products_.split_dots(call, dots->attributes());
    if (call.function() && run_on_each_side(call)) return;
    const bool broadcasts = call.function() || call.as<MatMul>() != nullptr || is_dense_attention(call);
    if (broadcasts && is_for_serving_) return broadcast_operands(call);
    if (call.as<LinearOp>() != nullptr && !is_for_serving_) return split_linear(call);
    if (call.as<Regroup>() || call.as<SliceColumns>() || call.as<SliceAxis>() || call.as<SelectPosition>()) {
      take_from_sources(call);
    }
  }

  static bool is_dense_attention(const OpCall& call) {
    return call.as<Attention>() != nullptr && call.operands[AttentionSlot::query_offsets] == no_value;
  }

  bool is_spread(const Piece& piece) const {
    const std::optional<SpreadValue> spread = spreads_.spread_of(piece.source);
    return spread && spread->op.axis == 0;
  }

  /// The pieces of a value's rows, if some are spread and some are not.
  std::vector<Piece> mixed_pieces(ValueId value) {
    const Index width = columns_.width(value, 1);
    if (editor_.rank(value) < 2 || width < 2) return {};
    std::vector<Piece> pieces = columns_.trace({value, 0, width}, 1);
    const auto spread = std::ranges::count_if(pieces, [&](const Piece& piece) { return is_spread(piece); });
    return spread > 0 && spread < std::ssize(pieces) ? pieces : std::vector<Piece>();
  }

  /// A layer over a matrix that has both sides becomes one for each. Its weight changes in each step, so each step cuts
  /// it in two, which is worth it only if the users have a fair share of it.
  [[gnu::cold]] void split_linear(const OpCall& call) {
    const ValueId x = call.operands[0];
    if (editor_.rank(x) != 2 || editor_.weight(call.operands[1]) == nullptr) return;
    const std::vector<Piece> pieces = mixed_pieces(x);
    ColumnPlan halves{.input_widths = {editor_.shape(x)[1]}};
    std::array<std::vector<Piece>, 2> sides;
    for (const bool of_users : {false, true}) {
      halves.start_output();
      for (Index column = 0; const Piece& piece : pieces) {
        if (is_spread(piece) == of_users) {
          halves.append(0, column, piece.count);
          sides[of_users ? 1 : 0].push_back(piece);
        }
        column += piece.count;
      }
    }
    if (pieces.empty() || 8 * halves.output_widths[1] < halves.input_widths[0]) return;
    const std::vector<ValueId> weights = editor_.add(editor_.node_of(JoinColumns(halves), {call.operands[1]})).outputs;
    const ValueId of_samples = editor_.add(LinearOp{}, {columns_.join(sides[0]), weights[0], no_value});
    const OpCall& of_users =
        editor_.add(editor_.node_of(LinearOp{}, {columns_.join(sides[1]), weights[1], call.operands[2]}));
    spreads_.run_before_spread(of_users);
    editor_.replace(call.outputs[0],
                    editor_.emit(ElementwiseFunction::add, {of_samples, editor_.current(of_users.outputs[0])}));
  }

  /// Columns of a value that has both sides come straight from those, and so are spread if they are all the user's.
  [[gnu::cold]] void take_from_sources(const OpCall& call) {
    const std::size_t data = first_size_operand(call.instance).value_or(call.operands.size());
    const auto is_mixed = [&](ValueId value) {
      if (!is_mixed_.contains(value))
        is_mixed_.emplace(value, spreads_.spread_of(value) || !mixed_pieces(value).empty());
      return is_mixed_.at(value);
    };
    if (std::ranges::none_of(std::span(call.operands).first(data), is_mixed)) return;
    for (const ValueId output : call.outputs) {
      const Index width = columns_.width(output, 1);
      if (editor_.rank(output) < 2 || width < 1 || !columns_.is_moved(output)) continue;
      editor_.replace(output, columns_.shaped_like(columns_.join(columns_.trace({output, 0, width}, 1)), output));
    }
  }

  /// An elementwise op on a matrix that has both sides, and otherwise on weights, as a batch norm of all features is.
  [[gnu::cold]] bool run_on_each_side(const OpCall& call) {
    const Shape shape = editor_.shape(call.outputs[0]);
    ValueId x = no_value;
    for (const ValueId operand : call.operands) {
      const Shape own = editor_.shape(operand);
      const bool is_by_column = own.rank() == 1 && editor_.weight(operand) != nullptr;
      if (own.rank() == 0 || is_by_column) continue;
      if (own != shape || shape.rank() != 2 || x != no_value) return false;
      x = operand;
    }
    std::vector<Piece> pieces = x == no_value ? std::vector<Piece>() : mixed_pieces(x);
    if (pieces.empty()) return false;
    // A side is computed a source at a time, since two may be spread in different ways.
    std::vector<ValueId> sources;
    for (const Piece& piece : pieces) ColumnTracer::place_among(sources, is_spread(piece) ? piece.source : no_value);
    std::vector<Piece> results(pieces.size());
    for (const ValueId source : sources) {
      std::vector<Piece> own;
      std::vector<Piece> places;  // In `x`.
      std::vector<std::size_t> numbers;
      for (Index i = 0, column = 0, width = 0; i < std::ssize(pieces); column += pieces[i++].count) {
        if ((is_spread(pieces[i]) ? pieces[i].source : no_value) != source) continue;
        own.push_back(pieces[i]);
        places.push_back({no_value, column, pieces[i].count});
        numbers.push_back(i);
        results[i] = {no_value, width, pieces[i].count};
        width += pieces[i].count;
      }
      std::vector<ValueId> operands = call.operands;
      for (ValueId& operand : operands) {
        if (operand == x) {
          operand = columns_.join(own);
        } else if (editor_.shape(operand).numel() > 1) {
          const ValueId row = editor_.add(Reshape{{1, shape[1]}}, {operand});
          for (Piece& place : places) place.source = row;
          operand = columns_.join(places);
        }
      }
      const ValueId result = editor_.emit(*call.function(), std::move(operands));
      for (const std::size_t i : numbers) results[i].source = result;
    }
    editor_.replace(call.outputs[0], columns_.join(results));
    return true;
  }

  [[gnu::cold]] void broadcast_operands(const OpCall& call) {
    const std::optional<ElementwiseFunction> function = call.function();
    if (function && row_of(*function).types == ElementwiseTypes::loss) return;
    std::vector<ValueId> operands = call.operands;
    for (ValueId& operand : operands) operand = spreads_.for_broadcast(operand, call.operands, function ? 0 : 2);
    ValueId result = call.outputs[0];
    if (operands != call.operands) {
      result = editor_.add({call.op, call.attributes, std::move(operands)}).outputs[0];
      editor_.replace(call.outputs[0], result);
    }
    if (function == ElementwiseFunction::add || function == ElementwiseFunction::subtract) {
      products_.note_sum(result, call.operands[0], call.operands[1], function == ElementwiseFunction::subtract);
    }
  }

  GraphEditor editor_;
  bool is_for_serving_;
  UserValues users_;
  ColumnTracer columns_{editor_};
  SpreadRules spreads_{editor_};
  BatchSides sides_{editor_, columns_, users_};
  ProductSplitting products_{editor_, columns_, spreads_};
  std::vector<SizeHolder> holders_;
  std::map<ValueId, bool> is_mixed_;
};

}  // namespace jagrec::detail
