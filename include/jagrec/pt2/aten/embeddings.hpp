#pragma once

#include <string>

#include "jagrec/ops/embedding.hpp"
#include "jagrec/pt2/bags.hpp"
#include "jagrec/pt2/call.hpp"

// torch.nn's own tables. They become the lookup op, and so get its kernels, and can be quantized.
namespace jagrec::detail::pt2 {

/// The sum or the mean of the rows of each bag. `offsets` ends with the number of ids.
inline Value pool(Value table, Value ids, Value offsets, Value id_weights, Pooling pooling) {
  const std::string path = table.draft().path_of(table);
  if (table.dtype() == DType::float64) table = floats(table);
  if (table.type().shape.numel() != dynamic && table.type().shape.numel() > 0) {
    const auto op = plain_lookup(path.empty() ? "weight" : path, table.type(), pooling);
    return table.draft().apply(op, {as_indices(ids), floats(id_weights), offsets, Value(), Value(), table});
  }
  const Value rows = index_select(table, 0, ids);
  const Value total =
      reduce_bags(id_weights.present() ? rows * unsqueeze(id_weights, 1) : rows, offsets, 0, ScatterReduce::sum);
  return pooling == Pooling::sum ? total : total / unsqueeze(maximum(lengths_of(offsets), 1), 1);
}

inline Results embedding(Call& c) {
  c.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});
  const Value table = c.tensor("weight");
  const Value ids = c.tensor("indices");
  if (c.draft().path_of(table).empty() || !is_floating(table.dtype())) return index_select(table, 0, ids);
  const Value rows = pool(table, flatten(ids), arange(c.draft(), ids.sizes().numel() + 1), {}, Pooling::sum);
  return respliced(rows, 0, 1, ids.sizes());
}

inline Results embedding_bag(Call& c) {
  c.ignore({"scale_grad_by_freq", "sparse"});
  constexpr int mean_mode = 1;
  constexpr int max_mode = 2;
  const int mode = c.integer("mode");
  const Value table = c.tensor("weight");
  const Value ids = flatten(c.tensor("indices"));
  Value offsets = wide(c.tensor("offsets"));
  if (!c.flag("include_last_offset")) offsets = pad(offsets, 0, 0, 1, scalar_of(c.draft(), ids.size(0)));
  Value weights = c.has("per_sample_weights") ? flatten(c.tensor("per_sample_weights")) : Value();
  // It counts from the end, but the internal ops take -1 for none.
  Dim padding = c.has("padding_idx") ? c.size("padding_idx") : Dim(-1);
  if (function_of(c) == "embedding_bag" && c.has("padding_idx") && padding.known() < 0)
    padding = padding + table.size(0);
  if (padding.known() == -1 && mode != max_mode) {
    return pool(table, ids, offsets, weights, mode == mean_mode ? Pooling::mean : Pooling::sum);
  }

  const Value counts = ne(ids, scalar_of(c.draft(), padding));
  const Value sizes = unsqueeze(reduce_bags(counts, offsets, 0, ScatterReduce::sum), 1);
  if (mode == max_mode) {
    const Value rows = where(unsqueeze(counts, 1), index_select(table, 0, ids), -infinity);
    return where(sizes > 0, reduce_bags(rows, offsets, -infinity, ScatterReduce::max), 0);
  }
  weights = weights.present() ? weights * counts : counts;
  const Value total = pool(table, ids, offsets, weights, Pooling::sum);
  return mode == mean_mode ? total / maximum(sizes, 1) : total;
}

inline void add_embeddings(Lowerings& table) {
  table.add("embedding", embedding);
  table.add("embedding_bag _embedding_bag _embedding_bag_forward_only", embedding_bag);
}

}  // namespace jagrec::detail::pt2
