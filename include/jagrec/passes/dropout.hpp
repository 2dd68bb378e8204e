#pragma once

#include <utility>

#include "jagrec/graph/exported.hpp"
#include "jagrec/ops/dropout.hpp"

namespace jagrec::detail {

/// The model as it trains. Each dropout is numbered in the graph's order, so two with one seed drop other elements.
template <Eager B>
Exported<B> with_dropout_on(const Exported<B>& model) {
  Recording recording{data_of(model.graph()), ops_of(model.ops())};
  for (Index sites = 0; Node& node : recording.graph.nodes) {
    if (node.op != DropoutOp::name) continue;
    auto op = from_attribute<DropoutOp>(node.attributes);
    if (op.p > 0) op.site = ++sites;
    node.attributes = to_attribute(op);
  }
  return {std::move(recording), model.parameters().values()};
}

}  // namespace jagrec::detail
