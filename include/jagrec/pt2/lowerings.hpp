#pragma once

#include <string_view>

#include "jagrec/pt2/aten/elementwise.hpp"
#include "jagrec/pt2/aten/embeddings.hpp"
#include "jagrec/pt2/aten/indexing.hpp"
#include "jagrec/pt2/aten/layers.hpp"
#include "jagrec/pt2/aten/numbers.hpp"
#include "jagrec/pt2/aten/products.hpp"
#include "jagrec/pt2/aten/recurrent.hpp"
#include "jagrec/pt2/aten/reductions.hpp"
#include "jagrec/pt2/aten/shapes.hpp"
#include "jagrec/pt2/aten/windows.hpp"
#include "jagrec/pt2/fbgemm.hpp"
#include "jagrec/pt2/modules.hpp"

namespace jagrec::detail::pt2 {

/// Some of the table, under its heading in the manual.
struct LoweringGroup {
  std::string_view title;
  void (*add)(Lowerings&);
};

inline constexpr LoweringGroup lowering_groups[] = {
    {"Arithmetic and casts", add_arithmetic},
    {"Functions of floats", add_functions_of_floats},
    {"Activations", add_activations},
    {"Comparisons, logic and bits", add_logic},
    {"Factories", add_factories},
    {"Views", add_views},
    {"Joining, repeating and padding", add_copies},
    {"Indexing and scattering", add_indexing},
    {"Reductions and scans", add_reductions},
    {"Sorting and searching", add_ordering},
    {"Products and distances", add_products},
    {"Norms and attention", add_norms},
    {"Embeddings", add_embeddings},
    {"Convolutions and pooling", add_windows},
    {"Recurrent layers", add_recurrent},
    {"Losses", add_losses},
    {"Sizes and Python's numbers", add_numbers},
    {"FBGEMM", add_fbgemm},
    {"Sparse modules", add_modules},
};

inline Lowerings builtin_lowerings() {
  Lowerings table;
  for (const LoweringGroup& group : lowering_groups) group.add(table);
  return table;
}

}  // namespace jagrec::detail::pt2
