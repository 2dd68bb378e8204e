#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/pt2/torch_graph.hpp"

namespace jagrec::detail::pt2 {

/// Whether the op's results may share memory with its first argument.
inline bool may_alias(const FxNode& node) {
  static const Keys views{"alias",
                          "detach",
                          "contiguous",
                          "to",
                          "type_as",
                          "dropout",
                          "lift_fresh",
                          "view",
                          "view_as",
                          "reshape",
                          "reshape_as",
                          "flatten",
                          "ravel",
                          "unflatten",
                          "squeeze",
                          "unsqueeze",
                          "permute",
                          "transpose",
                          "swapaxes",
                          "swapdims",
                          "t",
                          "numpy_T",
                          "mT",
                          "mH",
                          "matrix_H",
                          "movedim",
                          "moveaxis",
                          "expand",
                          "expand_as",
                          "broadcast_to",
                          "slice",
                          "select",
                          "narrow",
                          "split",
                          "split_with_sizes",
                          "chunk",
                          "unbind",
                          "diagonal",
                          "unfold",
                          "as_strided",
                          "positive",
                          "feature_dropout",
                          "alpha_dropout",
                          "feature_alpha_dropout",
                          "resolve_conj",
                          "resolve_neg",
                          "tensor_split",
                          "hsplit",
                          "vsplit",
                          "dsplit",
                          "atleast_1d",
                          "atleast_2d",
                          "atleast_3d"};
  return node.is_in_place || (node.op.starts_with("aten.") && views.contains(node.op.substr(node.op.find('.') + 1)));
}

/// An op that works in place is lowered as the op that does not, since PyTorch makes later nodes read its result. That
/// is wrong where a later node reads the same memory under an earlier name, as after `x[:, 0] = 1`, or where the
/// memory is a weight's, which the next call would find changed. This finds those writes, and says why.
inline std::map<std::size_t, std::string> find_lost_writes(const std::vector<FxNode>& nodes,
                                                           const std::vector<bool>& is_needed,
                                                           const std::set<std::string>& outputs,
                                                           const std::map<std::string, std::string>& needed_weights) {
  struct Alias {
    std::string memory;
    std::size_t writes_seen = 0;
  };
  std::map<std::string, Alias> aliases;
  std::map<std::string, std::vector<std::size_t>> writes;  // The nodes, by the memory that they write.
  std::map<std::size_t, std::string> lost;
  const auto alias_of = [&](const std::string& name) {
    return aliases.contains(name) ? aliases.at(name) : Alias{name};
  };
  const auto read = [&](const std::string& name) {
    const auto [memory, writes_seen] = alias_of(name);
    if (writes_seen == writes[memory].size()) return;
    lost.emplace(writes[memory][writes_seen],
                 "it writes through a view; call run_decompositions({}) on the program before saving it");
  };

  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const FxNode& node = nodes[i];
    const std::vector<std::string> reads = node.reads();
    if (is_needed[i] && node.op != "aten.sym_size" && node.op != "aten.sym_numel") {
      for (const std::string& name : reads) read(name);
    }
    if (reads.empty() || !may_alias(node)) continue;
    const std::string memory = alias_of(reads.front()).memory;
    if (node.is_in_place && node.op != "aten.detach" && node.op != "aten.requires_grad") {
      writes[memory].push_back(i);
      if (needed_weights.contains(memory)) {
        lost.emplace(i, text("it changes ", needed_weights.at(memory), ", and a program keeps no state"));
      }
    }
    for (const std::string& result : node.results) aliases[result] = {memory, writes[memory].size()};
  }
  for (const std::string& output : outputs) read(output);
  return lost;
}

}  // namespace jagrec::detail::pt2
