#include "examples/leaves.hpp"

const jagrec::LeafTable<>& examples::leaves() {
  static const jagrec::LeafTable<> table = jagrec::builtin_leaves();
  return table;
}
