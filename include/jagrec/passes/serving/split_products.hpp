#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/ops/padding.hpp"
#include "jagrec/ops/samples.hpp"
#include "jagrec/passes/serving/column_pieces.hpp"
#include "jagrec/passes/serving/pack.hpp"
#include "jagrec/passes/serving/spreads.hpp"

namespace jagrec::detail {

/// The rules that make a product read its inputs where they were computed, and do the part that has only spread inputs
/// before they are spread.
class ProductSplitting {
 public:
  ProductSplitting(GraphEditor& editor, ColumnTracer& columns, SpreadRules& spreads)
      : editor_(editor), columns_(columns), spreads_(spreads) {}

  /// Says that `value` is a ± b, so that a layer over it may take them apart.
  void note_sum(ValueId value, ValueId a, ValueId b, bool subtracts) { sums_.emplace(value, Sum{a, b, subtracts}); }

  [[gnu::cold]] void split_layer(const OpCall& call, const PackedLinear& layer) {
    const ValueId first = call.operands[layer.first_source()];
    const int lead = editor_.rank(first) - 1;
    std::vector<Part> parts(1);
    for (const InputRun& run : layer.runs) {
      const Piece whole{call.operands[layer.first_source() + run.source], run.column, run.count};
      Index input = run.input;
      for (const Piece& piece : lead > 0 ? columns_.trace(whole, lead) : std::vector{whole}) {
        if (!distribute(parts, piece, input)) part_for(parts, piece.source, true).add(piece, input);
        input += piece.count;
      }
    }
    std::vector<ValueId> addends;
    for (std::size_t i = 1; i < parts.size(); ++i) addends.push_back(emit_part(call, layer, parts[i]));
    const bool is_whole = addends.empty() && parts[0].sources == std::vector{first} && layer.combiners.empty();
    if (is_whole) return;
    editor_.replace(call.outputs[0], parts[0].runs.empty() ? finish_apart(call, layer, addends)
                                                           : finish_within(call, layer, parts[0], addends));
  }

  [[gnu::cold]] void split_dots(const OpCall& call, const PairDots::Attributes& dots) {
    std::map<VectorPlace, Piece> vectors;
    for (const VectorPair& pair : dots.pairs) {
      for (const VectorPlace& place : {pair.left, pair.right}) {
        if (vectors.contains(place)) continue;
        const std::vector<Piece> pieces = columns_.trace({call.operands[place.operand], place.column, dots.width}, 1);
        vectors.emplace(place, pieces.size() == 1 ? pieces[0] : Piece{columns_.join(pieces), 0, dots.width});
      }
    }
    // Of pairs of one user's vectors, and then of the rest.
    PairDots::Attributes sides[2] = {{dots.width}, {dots.width}};
    std::vector<ValueId> sources[2];
    std::vector<std::pair<int, Index>> places;
    std::optional<SpreadValue> shared;
    for (const VectorPair& pair : dots.pairs) {
      const Piece& left = vectors.at(pair.left);
      const Piece& right = vectors.at(pair.right);
      if (!shared) shared = spread_before(left.source, 1);
      const int side = shared && are_alike(shared, spread_before(left.source, 1)) &&
                               are_alike(shared, spread_before(right.source, 1))
                           ? 0
                           : 1;
      places.emplace_back(side, std::ssize(sides[side].pairs));
      sides[side].pairs.push_back({{ColumnTracer::place_among(sources[side], left.source), left.column},
                                   {ColumnTracer::place_among(sources[side], right.source), right.column}});
    }
    ValueId products[2] = {no_value, no_value};
    if (!sides[0].pairs.empty()) {
      const OpCall& own = editor_.add(editor_.node_of(PairDots(sides[0]), sources[0]));
      spreads_.run_before_spread(own);
      products[0] = editor_.current(own.outputs[0]);
    }
    if (!sides[1].pairs.empty()) {
      std::vector<ValueId> operands = sources[1];
      for (ValueId& operand : operands) operand = spreads_.for_broadcast(operand, sources[1], 1);
      sides[1].broadcasts = dots.broadcasts || operands != sources[1];
      products[1] = editor_.add(PairDots(sides[1]), std::move(operands));
    }
    std::vector<Piece> pieces;
    pieces.reserve(places.size());
    for (const auto& [side, column] : places) pieces.push_back({products[side], column, 1});
    editor_.replace(call.outputs[0], columns_.join(pieces));
  }

 private:
  using Function = ElementwiseFunction;

  struct Sum {
    ValueId a;
    ValueId b;
    bool subtracts;
  };

  /// Inputs that one product can read together. The first part has the output's rows. Others broadcast to those.
  struct Part {
    std::vector<ValueId> sources{};
    std::vector<InputRun> runs{};

    void add(const Piece& piece, Index input) {
      runs.push_back({ColumnTracer::place_among(sources, piece.source), piece.column, input, piece.count});
    }

    bool has(Index input) const { return !runs.empty() && runs.back().input + runs.back().count > input; }
  };

  /// Nothing unless the value is spread along one of its `lead` first axes.
  std::optional<SpreadValue> spread_before(ValueId value, int lead) const {
    const std::optional<SpreadValue> spread = spreads_.spread_of(value);
    return spread && spread->op.axis < lead ? spread : std::nullopt;
  }

  static bool are_alike(const std::optional<SpreadValue>& a, const std::optional<SpreadValue>& b) {
    return a && b && a->index == b->index && a->samples() == b->samples();
  }

  bool have_same_rows(ValueId a, ValueId b) const {
    const int last = editor_.rank(a) - 1;
    return is_same_size(spliced(editor_.sizes(a), last, 1, {}), spliced(editor_.sizes(b), last, 1, {}));
  }

  /// `has_all_rows` says that the source is known to have the rows of the layer's input.
  Part& part_for(std::vector<Part>& parts, ValueId source, bool has_all_rows, Index taken = -1) const {
    const int lead = editor_.rank(source) - 1;
    const std::optional<SpreadValue> spread = spread_before(source, lead);
    if (!spread && has_all_rows && (taken < 0 || !parts[0].has(taken))) return parts[0];
    for (std::size_t i = 1; i < parts.size(); ++i) {
      const ValueId other = parts[i].sources.front();
      const bool is_alike = spread ? are_alike(spread, spread_before(other, lead)) : !spread_before(other, lead);
      const bool is_free = taken < 0 || !parts[i].has(taken);
      if (is_alike && is_free && ((lead == 1 && spread) || have_same_rows(source, other))) return parts[i];
    }
    return parts.emplace_back();
  }

  /// Whether a value is made of tables' rows, or of normalised ones, and so has no large common offset.
  [[gnu::cold]] bool is_embedding(ValueId value, int& steps_left) const {
    const OpCall& call = editor_.producer(value);
    if (editor_.weight(value) != nullptr || call.as<Norm<true>>() || call.as<Norm<false>>() || as_lookup(call))
      return true;
    const bool moves_first = call.as<Spread>() || call.as<PadBags>() || call.as<ExpandSamples>() ||
                             call.as<Reshape>() || call.as<Expand>() || call.as<PermuteAxes>() ||
                             call.as<SliceAxis>() || call.as<SelectPosition>() || call.as<Gather<true>>();
    const bool joins =
        call.as<ConcatAxis>() || as_column_plan(call.instance) != nullptr || call.function() == Function::add;
    if (--steps_left < 0 || (!moves_first && !joins)) return false;
    return std::ranges::all_of(std::span(call.operands).first(joins ? call.operands.size() : 1),
                               [&](ValueId operand) { return is_embedding(operand, steps_left); });
  }

  /// W(a − b) is Wa − Wb, which is less work if a or b has fewer rows. It is done only for embeddings: of raw numbers,
  /// such as times, the difference may be all that matters, and two products would lose it.
  [[gnu::cold]] bool distribute(std::vector<Part>& parts, const Piece& piece, Index input) {
    const auto found = sums_.find(piece.source);
    if (found == sums_.end()) return false;
    const auto [a, b, subtracts] = found->second;
    const Shape shape = editor_.shape(piece.source);
    const int lead = shape.rank() - 1;
    bool gains = true;
    Index small_operands = 0;
    for (const ValueId operand : {a, b}) {
      const Shape own = editor_.shape(operand);
      gains = gains && own.rank() == shape.rank() && own[lead] == shape[lead];
      bool is_small = spread_before(operand, lead).has_value();
      for (int axis = 0; gains && axis < lead; ++axis) is_small = is_small || (own[axis] == 1 && shape[axis] != 1);
      small_operands += is_small ? 1 : 0;
    }
    // With one small operand it is as much work, and saves making the sum.
    int steps_left = 64;
    if (!gains || small_operands == 0 || !is_embedding(a, steps_left) || !is_embedding(b, steps_left)) return false;
    const ValueId second = subtracts ? editor_.emit(Function::negate, {b}) : b;
    for (const ValueId operand : {a, second}) {
      const bool has_all_rows = have_same_rows(operand == a ? a : b, piece.source);
      part_for(parts, operand, has_all_rows, input).add({operand, piece.column, piece.count}, input);
    }
    return true;
  }

  LayerTerms terms_of(const OpCall& call) const { return LayerTerms(editor_.weight(call.operands[1])->tensor); }

  /// A part's product, scaled.
  [[gnu::cold]] ValueId emit_part(const OpCall& call, const PackedLinear& layer, const Part& part) {
    const LayerTerms terms(layer.layout);
    std::ranges::copy(terms_of(call).scales, terms.scales.begin());
    std::vector<ValueId> operands{call.operands[0], editor_.add_weight("terms", terms.tensor)};
    operands.insert(operands.end(), part.sources.begin(), part.sources.end());
    const OpCall& product = editor_.add(editor_.node_of(PackedLinear{layer.layout, part.runs}, std::move(operands)));
    spreads_.run_before_spread(product);
    return editor_.current(product.outputs[0]);
  }

  /// The layer over its first part, which adds the others.
  [[gnu::cold]] ValueId finish_within(const OpCall& call, PackedLinear layer, const Part& part,
                                      const std::vector<ValueId>& addends) {
    std::vector<ValueId> operands(call.operands.begin(), call.operands.begin() + layer.first_source());
    operands.insert(operands.begin() + PackedLinear::first_extra, addends.begin(), addends.end());
    layer.combiners.insert(layer.combiners.begin(), addends.size(), static_cast<Index>(Function::add));
    for (Index i = PackedLinear::first_extra; i < layer.first_source(); ++i) {
      operands[i] = spreads_.for_broadcast(operands[i], std::span(part.sources).first(1), 1);
    }
    operands.insert(operands.end(), part.sources.begin(), part.sources.end());
    layer.runs = part.runs;
    return editor_.add(layer, std::move(operands));
  }

  /// Where no part has the output's rows, elementwise ops do all that follows the products.
  [[gnu::cold]] ValueId finish_apart(const OpCall& call, const PackedLinear& layer,
                                     const std::vector<ValueId>& addends) {
    const auto weight_of = [&](std::span<const float> numbers) {
      const auto tensor = AnyTensor<Cpu>::empty({DType::float32, {layer.layout.columns}});
      std::copy_n(numbers.begin(), layer.layout.columns, ref_of(tensor).data<float>());
      return editor_.add_weight("terms", tensor);
    };
    ValueId sum = weight_of(terms_of(call).biases);
    for (const ValueId addend : addends) sum = editor_.emit(Function::add, {addend, sum});
    for (std::size_t i = 0; i < layer.combiners.size(); ++i) {
      sum =
          editor_.emit(static_cast<Function>(layer.combiners[i]), {sum, call.operands[PackedLinear::first_extra + i]});
    }
    if (layer.has_floors) sum = editor_.emit(Function::maximum, {sum, weight_of(terms_of(call).floors)});
    return layer.activation ? editor_.emit(static_cast<Function>(*layer.activation), {sum}) : sum;
  }

  GraphEditor& editor_;
  ColumnTracer& columns_;
  SpreadRules& spreads_;
  std::map<ValueId, Sum> sums_;
};

}  // namespace jagrec::detail
