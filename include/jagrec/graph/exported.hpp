#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/graph/graph.hpp"
#include "jagrec/graph/op_table.hpp"
#include "jagrec/graph/print.hpp"
#include "jagrec/graph/traced.hpp"

namespace jagrec {

/// A model without its source: a graph, its weights and the ops it uses. It comes from `trace` or `load`, and goes to
/// `compile`, `differentiate` or `save`. Copies are cheap, and share their weights with the model.
template <Eager B = Cpu>
class Exported {
 public:
  Exported(detail::Recording&& recording, std::vector<AnyTensor<B>> parameters)
      : parts_(std::make_shared<const Parts>(std::move(recording), std::move(parameters))) {}

  const Graph& graph() const& { return parts_->graph; }
  Graph graph() const&& { return parts_->graph; }

  /// The weights under their paths, in the graph's order.
  const Dict<AnyTensor<B>>& parameters() const { return parts_->parameters; }

  const OpTable<B>& ops() const { return parts_->ops; }

 private:
  struct Parts {
    Parts(detail::Recording&& recording, std::vector<AnyTensor<B>>&& weights)
        : graph(std::move(recording.graph)),
          parameters(graph.parameter_paths(), std::move(weights)),
          ops(std::move(recording.ops)) {}

    Graph graph;
    Dict<AnyTensor<B>> parameters;
    OpTable<B> ops;
  };

  std::shared_ptr<const Parts> parts_;
};

}  // namespace jagrec
