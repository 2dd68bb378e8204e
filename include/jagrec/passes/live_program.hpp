#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/jagged.hpp"
#include "jagrec/passes/compile.hpp"
#include "jagrec/passes/request_limits.hpp"

namespace jagrec {

struct PublishOptions {
  /// Whether to refuse a program that could not serve the requests that the first one did. If false, later programs
  /// are compared with this one.
  bool check_interface = true;
};

namespace detail {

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
    Index input = 0;
    for_each_slot(next.input_spec(), {.root = input_root}, [&](const Path& path, const auto& slot, const auto& parent) {
      if (slot.type != leaf_type) return;
      if (!std::ranges::all_of(wanted[input].keys, [&](const auto& key) { return sent[input].contains(key); })) {
        differ(*path.parent, text("keys among ", sent[input]), wanted[input].keys);
      }
      const TensorType before = input_type(present, input);
      const TensorType after = input_type(next, input++);
      // A keyed batch's sizes go with its keys, of which a program takes those that it needs.
      const bool goes_with_keys =
          (parent.type == keyed_jagged_type && path.position > 0) || parent.type == "KeyedTensor";
      const auto admits = [](Index given, Index taken) { return taken == given || taken == dynamic; };
      if (before.dtype != after.dtype || !(goes_with_keys || std::ranges::equal(before.shape, after.shape, admits)))
        differ(path, before, after);
    });
    for (const SizeHint& hint : next.hints()) compare_bounds(present, hint);
    Index output = 0;
    for_each_slot(next.output_spec(), {.root = output_root}, [&](const Path& path, const auto& slot, const auto&) {
      if (slot.type != leaf_type) return;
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
  /// For each input, the keys of the keyed batch or tensor that it is a part of.
  static std::vector<Keys> traced_keys(const Graph& graph) {
    std::vector<Keys> keys;
    for_each_slot(graph.input_spec(), {.root = input_root}, [&](const Path&, const auto& slot, const auto& parent) {
      if (slot.type != leaf_type) return;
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

  static void compare_bounds(const Graph& present, const SizeHint& wanted) {
    SizeHint given;
    const Index fixed = present.types()[present.parameter_paths().size() + wanted.input].shape[wanted.axis];
    if (fixed != dynamic && wanted.scale == 1)
      given.size = DynamicSize{"", fixed - wanted.offset, fixed - wanted.offset};
    for (const SizeHint& hint : present.hints()) {
      if (hint.input == wanted.input && hint.axis == wanted.axis) given = hint;
    }
    constexpr Index unbounded = std::numeric_limits<Index>::max();
    if (wanted.size.min <= given.size.min && wanted.size.max.value_or(unbounded) >= given.size.max.value_or(unbounded))
      return;
    const std::string input = present.input_spec().leaf_paths(input_root)[wanted.input];
    differ({.root = text(input, ", dimension ", wanted.axis)}, describe_size(given), describe_size(wanted));
  }

  static void compare(const pytree::Spec& before, const pytree::Spec& after, const Path& path, bool is_input) {
    if (before.type != after.type || before.children.size() != after.children.size()) differ(path, before, after);
    if (is_input && before.type == "KeyedTensor") {
      compare_widths(from_attribute<ColumnLayout>(before.context), from_attribute<ColumnLayout>(after.context), path);
    } else if (before.context != after.context && !(is_input && before.type == keyed_jagged_type)) {
      differ(path, before.context, after.context);
    }
    for (Index i = 0; i < std::ssize(before.children); ++i) {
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

}  // namespace detail

/// A program that can be replaced while any number of threads run it. A request sees one program, with all of its
/// weights, from start to end.
///
///     LiveProgram live(compile(load(path)));
///     live.run<Tensor<float>>(workspace, dense, ids);   // on any thread
///     live.publish(compile(load(path)));                // if anything throws, the old one goes on serving
template <Eager B = Cpu>
class LiveProgram {
 public:
  explicit LiveProgram(Program<B> program)
      : interface_(program.graph()), current_(std::make_shared<const Program<B>>(std::move(program))) {}

  /// The program that is serving. Keep it to make several runs on one version.
  std::shared_ptr<const Program<B>> current() const {
    const std::scoped_lock lock(mutex_);
    return current_;
  }

  /// As Program's. A workspace serves one version after another.
  template <class Result, class... Arguments>
  Result run(Arguments&&... arguments) const {
    return current()->template run<Result>(std::forward<Arguments>(arguments)...);
  }

  /// Serves later requests with `program`, and returns the one before it. That is freed by whoever lets go of it last,
  /// so keep it for a moment if no request should pay for unmapping its weights. Throws, with nothing changed, if the
  /// new one takes or gives other types than the first, allows fewer sizes or ids, or needs a key that the first
  /// was not traced with.
  std::shared_ptr<const Program<B>> publish(Program<B> program, const PublishOptions& options = {}) {
    auto next = std::make_shared<const Program<B>>(std::move(program));
    const std::scoped_lock publishing(interface_mutex_);
    if (options.check_interface) {
      detail::InterfaceChecker::check(interface_, next->graph());
    } else {
      interface_ = next->graph();
    }
    const std::scoped_lock lock(mutex_);
    return std::exchange(current_, std::move(next));
  }

 private:
  std::mutex interface_mutex_;
  Graph interface_;  // What requests are known to fit. It is not the latest graph, so that a swap can be undone.
  mutable std::mutex mutex_;  // Held only to copy the pointer. std::atomic<std::shared_ptr> locks too.
  std::shared_ptr<const Program<B>> current_;
};

}  // namespace jagrec
