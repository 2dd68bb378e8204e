#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <list>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/cuda/graph.cuh"
#include "jagrec/runtime/request_padding.hpp"

namespace jagrec {

/// Serves requests of any size from the host, each with one launch of a CUDA graph.
///
///     CapturedProgram served(load<Cuda>(path, {.backend = cuda}), cuda);
///     const auto scores = served.run<Tensor<float>>(dense, ids);
///
/// It has a stream and memory of its own, and shares the model's weights. One thread uses it at a time.
///
/// A graph is captured for each power of two of samples that comes, and again if a request's ids outgrow its room. A
/// model that mixes samples gets a graph for each number of them. The 32 that were used last are kept.
template <std::same_as<Cuda> B>
class CapturedProgram {
 public:
  /// It takes the device and the options of `cuda`. Throws if a result is jagged, or anything but pooled lookups,
  /// HashIds, MapIds and position weights reads a jagged input's values.
  CapturedProgram(const Exported<B>& model, const B& cuda)
      : cuda_(with_own_stream(cuda)),
        program_(compile(without_hints(model))),
        padding_("CapturedProgram", program_.graph(), model.graph().hints()),
        owners_(detail::backends_of(program_.parameters().values())) {}

  const std::vector<Port>& inputs() const { return program_.inputs(); }
  const std::vector<Port>& outputs() const { return program_.outputs(); }

  /// As Program's, with arguments and results on the CPU. It waits, and throws this request's errors.
  Dict<AnyValue<Cpu>> run(const Dict<AnyValue<Cpu>>& given) {
    std::vector<AnyValue<Cpu>> request(inputs().size());
    const detail::Plan& plan = detail::ProgramAccess::plan(program_);
    for (const auto& [name, value] : given) request[plan.inputs.names.index_of(name, "run")] = value;
    return {plan.outputs.names, serve(std::move(request))};
  }

  template <class Result, class... Arguments>
  Result run(const Arguments&... arguments) {
    using Interface = std::tuple<Result, Arguments...>;
    static_assert(std::same_as<detail::Rebound<Interface, Cpu>, Interface>,
                  "a CapturedProgram's arguments and result are on the CPU");
    const Graph& graph = program_.graph();
    const detail::SpecMatcher matcher{"run", &layouts_};
    std::vector<AnyValue<Cpu>> request;
    detail::FlattenLike<detail::ArgumentSink<Cpu>>{matcher, {request, inputs()}}.walk(
        graph.input_spec(), std::tie(arguments...), {.root = detail::input_root});
    std::vector<AnyTensor<Cpu>> leaves;
    for (const AnyValue<Cpu>& result : serve(std::move(request))) leaves.push_back(result.values());
    return detail::Unflatten<Cpu>{matcher, leaves}.template build<Result>(graph.output_spec(),
                                                                          {.root = detail::output_root});
  }

  /// How many graphs it has captured. Each took about two runs' time.
  Index captures() const { return captures_; }

 private:
  // Cpu, under a name that depends on B, so that only a program that uses this class compiles what that needs.
  using Host = std::conditional_t<Eager<B>, Cpu, B>;
  using JaggedSlot = detail::JaggedSlot;
  using Request = std::vector<AnyValue<Host>>;

  static constexpr std::size_t most_graphs = 32;

  struct Capture {
    std::vector<TensorType> types;  // Of each slot of each input, with no number of values.
    std::vector<AnyValue<B>> inputs{};
    std::vector<AnyValue<B>> outputs{};
    Workspace<B> workspace{};
    std::optional<CudaGraph> graph{};
  };

  static auto& slots_of(auto& value) { return detail::ValueAccess::parts(value).slots; }

  /// A padded request might break them.
  static Exported<B> without_hints(const Exported<B>& model) {
    detail::Rewrite<B> rewrite(model);
    rewrite.graph().hints.clear();
    return std::move(rewrite).finish();
  }

  bool holds_values(std::size_t port, Index slot) const {
    return detail::is_jagged(inputs()[port]) && slot < JaggedSlot::offsets && !inputs()[port].sizes[0].known();
  }

  Request serve(Request request) {
    const auto samples = padding_.pad(request);
    Capture& capture = capture_for(request);
    for (std::size_t port = 0; port < request.size(); ++port) {
      for (Index slot = 0; slot < JaggedSlot::count; ++slot)
        detail::copy_to_start(slots_of(capture.inputs[port])[slot], slots_of(request[port])[slot]);
    }
    try {
      launch(capture);
    } catch (...) {
      captures_by_use_.pop_front();
      cuda_.synchronize();  // Or what it has queued might fail the next request.
      throw;
    }

    Request results(outputs().size());
    bool has_waited = false;
    for (std::size_t port = 0; port < results.size(); ++port) {
      const detail::ValueParts<B>& output = detail::ValueAccess::parts(capture.outputs[port]);
      AnyTensor<B> tensor = output.slots[JaggedSlot::values];
      detail::state_of(tensor).type.shape = padding_.own_shape(port, tensor.shape(), samples);
      detail::ValueAccess::parts(results[port]) = {
          output.kind, {detail::transfer(tensor, Cpu{})}, output.keys, output.layout};
      has_waited = has_waited || tensor.backend() == cuda_;
    }
    if (!has_waited) cuda_.synchronize();
    return results;
  }

  /// The first request of a size runs as usual, which sizes the workspace.
  void launch(Capture& capture) {
    if (capture.graph) {
      for (const B& owner : owners_) cuda_.wait_for(owner);
      return capture.graph->replay();
    }
    const auto run_program = [&] { program_.run(capture.workspace, capture.inputs, capture.outputs); };
    run_program();
    capture.graph.emplace(cuda_, run_program, detail::EmptyGraph::allowed);  // As for a request of no samples.
    ++captures_;
  }

  /// Puts first one whose inputs have room for the request, which may be new.
  Capture& capture_for(const Request& request) {
    std::vector<TensorType> types;
    for (std::size_t port = 0; port < request.size(); ++port) {
      for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
        TensorType& type = types.emplace_back(slots_of(request[port])[slot].type());
        if (type.present() && holds_values(port, slot)) type.shape = type.shape.with_size(0, 0);
      }
    }
    const auto known = std::ranges::find(captures_by_use_, types, &Capture::types);
    const bool is_known = known != captures_by_use_.end();
    const auto has_room = [](const AnyValue<B>& buffer, const AnyValue<Host>& value) {
      return buffer.values().type().bytes() >= value.values().type().bytes();
    };
    if (is_known && std::ranges::equal(known->inputs, request, has_room)) {
      captures_by_use_.splice(captures_by_use_.begin(), captures_by_use_, known);
      return *known;
    }
    Capture capture{std::move(types), {}, std::vector<AnyValue<B>>(outputs().size())};
    for (std::size_t port = 0; port < request.size(); ++port)
      capture.inputs.push_back(buffer_for(port, request[port], is_known ? known->inputs[port] : AnyValue<B>()));
    if (is_known) captures_by_use_.erase(known);
    if (captures_by_use_.size() == most_graphs) captures_by_use_.pop_back();
    return captures_by_use_.emplace_front(std::move(capture));
  }

  /// Jagged values get room for one in each bag, which is what a lookup's fastest path looks for, or for as many as
  /// `before`. That is doubled until they fit.
  AnyValue<B> buffer_for(std::size_t port, const AnyValue<Host>& value, const AnyValue<B>& before) const {
    const detail::ValueParts<Host>& parts = detail::ValueAccess::parts(value);
    AnyValue<B> buffer;
    detail::ValueAccess::parts(buffer) = {parts.kind, {}, parts.keys, parts.layout};
    for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
      TensorType type = parts.slots[slot].type();
      if (!type.present()) continue;
      if (holds_values(port, slot)) {
        Index room = before.values().rank() > 0 ? before.values().size(0)
                                                : std::max<Index>(parts.slots[JaggedSlot::offsets].size(0) - 1, 1);
        while (room < type.shape[0]) room *= 2;
        type.shape = type.shape.with_size(0, room);
      }
      const AnyTensor<B>& tensor = slots_of(buffer)[slot] = AnyTensor<B>::empty(type, cuda_);
      cuda_.fill_zero(detail::ref_of(tensor).address, type.bytes());
    }
    return buffer;
  }

  B cuda_;
  Program<B> program_;
  detail::RequestPadding<Host> padding_;
  std::vector<B> owners_;  // Of the weights.
  detail::LayoutCache layouts_;
  std::list<Capture> captures_by_use_;  // The latest first.
  Index captures_ = 0;
};

}  // namespace jagrec
