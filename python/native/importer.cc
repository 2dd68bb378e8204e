#include "importer.hpp"

#include <jagrec/pt2.hpp>

#include "leaves.hpp"

namespace jagrec::python {

const LeafTable<>& leaves() {
  static const LeafTable<> table = builtin_leaves();
  return table;
}

Exported<> open_archive(const std::filesystem::path& path, bool copy_weights) {
  return load_pt2(path, {.copy_weights = copy_weights});
}

std::vector<std::pair<std::string, std::vector<std::string>>> covered_ops() {
  std::vector<std::pair<std::string, std::vector<std::string>>> groups;
  for (const detail::pt2::LoweringGroup& group : detail::pt2::lowering_groups) {
    detail::pt2::Lowerings table;
    group.add(table);
    std::vector<std::string>& ops = groups.emplace_back(group.title, std::vector<std::string>()).second;
    for (const auto& [op, rule] : table.rules()) ops.push_back(op);
  }
  return groups;
}

}  // namespace jagrec::python
