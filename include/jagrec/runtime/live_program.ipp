#pragma once

#include <algorithm>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/ops/jagged.hpp"
#include "jagrec/passes/input_needs.hpp"
#include "jagrec/passes/request_limits.hpp"
#include "jagrec/runtime/live_program.hpp"

namespace jagrec::detail {

/// Compares what two graphs take and give.
class InterfaceChecker {
 public:
  static void check(const Graph& present, const Graph& next) {
    compare(present.input_spec(), next.input_spec(), {.root = input_root}, /*is_input=*/true);
    compare(present.output_spec(), next.output_spec(), {.root = output_root}, /*is_input=*/false);
    const auto input_type = [](const Graph& graph, Index i) {
      return graph.types()[graph.parameter_paths().size() + i];
    };
    const std::vector<Keys> sent = traced_keys(present);
    const std::vector<InputNeed> wanted = input_needs(next);
    const std::vector<Index> counterparts = counterparts_of(present.input_spec(), next.input_spec());
    Index next_input = 0;
    for_each_slot(next.input_spec(), {.root = input_root}, [&](const Path& path, const auto& slot, const auto& parent) {
      if (slot.type != tensor_type) return;
      const Index input = next_input++;
      const Index own = counterparts[input];
      if (own == no_counterpart) return;
      if (!std::ranges::all_of(wanted[input].keys, [&](const auto& key) { return sent[own].contains(key); })) {
        differ(*path.parent, text("keys among ", sent[own]), wanted[input].keys);
      }
      const TensorType before = input_type(present, own);
      const TensorType after = input_type(next, input);
      // A keyed batch's sizes go with its keys, of which a program takes those that it needs.
      const bool goes_with_keys =
          (parent.type == keyed_jagged_type && path.position > 0) || parent.type == "KeyedTensor";
      const auto admits = [](Index given, Index taken) { return taken == given || taken == dynamic; };
      if (before.dtype != after.dtype || !(goes_with_keys || std::ranges::equal(before.shape, after.shape, admits)))
        differ(path, before, after);
    });
    for (const SizeHint& hint : next.hints()) compare_bounds(present, counterparts[hint.input], next, hint);
    Index output = 0;
    for_each_slot(next.output_spec(), {.root = output_root}, [&](const Path& path, const auto& slot, const auto&) {
      if (slot.type != tensor_type) return;
      const TensorType& before = present.types()[present.outputs()[output]];
      const TensorType& after = next.types()[next.outputs()[output++]];
      if (before.dtype != after.dtype || !may_equal(before.shape, after.shape)) differ(path, before, after);
    });
    const RequestLimits before(present);
    const RequestLimits after(next);
    compare_limits("ids below ", before.rows, after.rows);
    compare_limits("ids below ", before.accepted_ids, after.accepted_ids);
    compare_limits("bags of up to ", before.positions, after.positions);
  }

 private:
  static constexpr Index no_counterpart = -1;

  /// For each of the leaves of `after`, which has the structure of `before`, its place among those. Only one may have a
  /// keyed batch's strides or inverse indices.
  static std::vector<Index> counterparts_of(const pytree::Spec& before, const pytree::Spec& after) {
    const std::vector<bool> had = slots_of(before);
    std::vector<Index> places;
    Index slot = 0;
    Index place = 0;
    for (const bool has : slots_of(after)) {
      if (has) places.push_back(had[slot] ? place : no_counterpart);
      if (had[slot++]) ++place;
    }
    return places;
  }

  /// For each input, the keys of the keyed batch or tensor that it is a part of.
  static std::vector<Keys> traced_keys(const Graph& graph) {
    std::vector<Keys> keys;
    for_each_slot(graph.input_spec(), {.root = input_root}, [&](const Path&, const auto& slot, const auto& parent) {
      if (slot.type != tensor_type) return;
      if (parent.type == keyed_jagged_type) {
        keys.push_back(parent.context.keys());
      } else {
        keys.push_back(parent.type == "KeyedTensor" ? from_attribute<ColumnLayout>(parent.context).keys() : Keys());
      }
    });
    return keys;
  }

  static void compare_limits(std::string_view what, const RequestLimits::ByKey& before,
                             const RequestLimits::ByKey& after) {
    for (const auto& [key, limit] : after) {
      const auto given = before.find(key);
      if (given == before.end() || given->second <= limit) continue;
      const std::string allowed = given->second == RequestLimits::unbounded ? "no limit" : text(what, given->second);
      differ({.root = text("key \"", key, '"')}, allowed, text(what, limit));
    }
  }

  static void compare_bounds(const Graph& present, Index input, const Graph& next, const SizeHint& wanted) {
    SizeHint given;
    const Index fixed = input == no_counterpart
                            ? dynamic
                            : present.types()[present.parameter_paths().size() + input].shape[wanted.axis];
    if (fixed != dynamic && wanted.scale == 1)
      given.size = DynamicSize{"", fixed - wanted.offset, fixed - wanted.offset};
    for (const SizeHint& hint : present.hints()) {
      if (hint.input == input && hint.axis == wanted.axis) given = hint;
    }
    constexpr Index unbounded = std::numeric_limits<Index>::max();
    if (wanted.size.min <= given.size.min && wanted.size.max.value_or(unbounded) >= given.size.max.value_or(unbounded))
      return;
    const std::string path = next.input_spec().leaf_paths(input_root)[wanted.input];
    differ({.root = text(path, ", dimension ", wanted.axis)}, describe_size(given), describe_size(wanted));
  }

  static void compare(const pytree::Spec& before, const pytree::Spec& after, const Path& path, bool is_input) {
    if (before.type != after.type || before.children.size() != after.children.size()) differ(path, before, after);
    if (is_input && before.type == "KeyedTensor") {
      compare_widths(from_attribute<ColumnLayout>(before.context), from_attribute<ColumnLayout>(after.context), path);
    } else if (before.context != after.context && !(is_input && before.type == keyed_jagged_type)) {
      differ(path, before.context, after.context);
    }
    for (Index i = 0; i < std::ssize(before.children); ++i) {
      // A program takes fixed and variable batches alike.
      if (is_input && i >= jagged_slot_names().size() && port_kind(before) && port_kind(after)) break;
      compare(before.children[i], after.children[i], path.child(before.names, i), is_input);
    }
  }

  static void compare_widths(const ColumnLayout& before, const ColumnLayout& after, const Path& path) {
    if (before.key_dim() != after.key_dim()) differ(path, text("a key_dim of ", before.key_dim()), after.key_dim());
    for (Index i = 0; i < after.keys().size(); ++i) {
      const std::string& key = after.keys()[i];
      const Index width =
          before.keys().contains(key) ? before.widths()[before.keys().index_of(key)] : after.widths()[i];
      if (width != after.widths()[i]) differ(path, text("a width of ", width, " for \"", key, '"'), after.widths()[i]);
    }
  }

  [[noreturn]] static void differ(const Path& path, const Printable& before, const Printable& after) {
    fail("publish", "at ", path.str(), ", expected ", before, " as in the first program, got ", after);
  }
};

JAGREC_INLINE void check_interface(const Graph& present, const Graph& next) { InterfaceChecker::check(present, next); }

}  // namespace jagrec::detail
