#pragma once

#include <string>

#include "jagrec/pt2/aten/layers.hpp"
#include "jagrec/pt2/bags.hpp"

// FBGEMM's ops on jagged tensors with one jagged axis.
namespace jagrec::detail::pt2 {

/// An argument that is a tensor of offsets, or a list of one.
inline Value only_offsets(Call& c, const std::string& name) {
  const Values offsets = c.tensors(name);
  if (offsets.size() != 1) fail("", "expected one jagged axis, got ", offsets.size());
  return wide(offsets.front());
}

/// The rows of a padded argument, one for each value.
inline Value as_jagged(Call& c, const std::string& name) {
  return unpad_bags(c.tensor(name), only_offsets(c, "x_offsets"));
}

inline Results permute_sparse_data(Call& c) {
  c.ignore({"permuted_lengths_sum"});
  const Value lengths = c.tensor("lengths");
  const Value bags = reshape(arange(c.draft(), lengths.sizes().numel()), lengths.sizes());
  const Value taken = values_of_bags(offsets_of(lengths), flatten(index_select(bags, 0, c.tensor("permute"))));
  Values results{index_select(lengths, 0, c.tensor("permute")), index_select(c.tensor("values"), 0, taken)};
  if (c.has("weights")) results.push_back(index_select(c.tensor("weights"), 0, taken));
  return results;
}

inline void add_fbgemm(Lowerings& table) {
  table.add("fbgemm.asynchronous_complete_cumsum", [](Call& c) -> Results {
    if (c.self().rank() != 1) return pad(cumsum(c.self(), -1), -1, 1, 0, 0);
    return narrow(offsets_of(c.self()), c.result_dtype());
  });
  table.add("fbgemm.asynchronous_inclusive_cumsum", [](Call& c) -> Results { return cumsum(c.self(), -1); });
  table.add("fbgemm.asynchronous_exclusive_cumsum", [](Call& c) -> Results { return cumsum(c.self(), -1) - c.self(); });
  table.add("fbgemm.offsets_range", [](Call& c) -> Results { return places_in_bags(c.self(), c.size("range_size")); });
  table.add("fbgemm.lengths_range", [](Call& c) -> Results {
    c.ignore({"shape"});
    return places_in_bags(offsets_of(c.self()), size_from(sum(c.self(), {})));
  });
  table.add("fbgemm.segment_sum_csr", [](Call& c) -> Results {
    return reduce_bags(c.tensor("values"), wide(c.tensor("csr_seg")) * c.operand("batch_size"), 0, ScatterReduce::sum);
  });
  table.add("fbgemm.permute_1D_sparse_data fbgemm.permute_2D_sparse_data", permute_sparse_data);
  table.add("fbgemm.jagged_index_select", [](Call& c) -> Results {
    c.ignore({"num_dense_output_rows"});
    const Value lengths = c.tensor("lengths");
    const Value chosen = c.tensor("indices");
    return {index_select(c.self(), 0, values_of_bags(offsets_of(lengths), chosen)), index_select(lengths, 0, chosen)};
  });

  table.add(
      "fbgemm.jagged_to_padded_dense fbgemm.jagged_to_padded_dense_forward fbgemm.jagged_1d_to_dense "
      "fbgemm.jagged_2d_to_dense",
      [](Call& c) -> Results {
        const Dim length = c.sizes(c.name_at(2))[0];
        return pad_bags(c.self(), only_offsets(c, "offsets"), length, c.operand("padding_value", 0));
      });
  table.add("fbgemm.pack_segments", [](Call& c) -> Results {
    return pad_bags(c.self(), offsets_of(c.tensor("lengths")), c.size("max_length"));
  });
  table.add("fbgemm.dense_to_jagged fbgemm.dense_to_jagged_forward", [](Call& c) -> Results {
    c.ignore({"total_L"});
    return {as_jagged(c, "dense"), only_offsets(c, "x_offsets")};
  });

  table.add("fbgemm.jagged_dense_elementwise_add", [](Call& c) -> Results {
    return pad_bags(c.self(), only_offsets(c, "x_offsets"), c.tensor("y").size(1)) + c.tensor("y");
  });
  table.add("fbgemm.jagged_dense_elementwise_add_jagged_output",
            [](Call& c) -> Results { return {c.self() + as_jagged(c, "y"), only_offsets(c, "x_offsets")}; });
  table.add("fbgemm.jagged_dense_dense_elementwise_add_jagged_output", [](Call& c) -> Results {
    return {c.self() + as_jagged(c, "y_0") + as_jagged(c, "y_1"), only_offsets(c, "x_offsets")};
  });
  table.add("fbgemm.jagged_dense_elementwise_mul fbgemm.jagged_dense_elementwise_mul_forward",
            [](Call& c) -> Results { return {c.self() * as_jagged(c, "y"), only_offsets(c, "x_offsets")}; });
  table.add("fbgemm.jagged_softmax fbgemm.jagged_softmax_forward", [](Call& c) -> Results {
    const Value offsets = only_offsets(c, "x_offsets");
    return {unpad_bags(softmax(pad_bags(c.self(), offsets, c.size("max_L"), -infinity), 1), offsets), offsets};
  });
  table.add("fbgemm.jagged_dense_bmm fbgemm.jagged_dense_bmm_forward", [](Call& c) -> Results {
    const Value offsets = only_offsets(c, "x_offsets");
    return {unpad_bags(matmul(pad_bags(c.self(), offsets, c.size("max_L")), c.tensor("y")), offsets), offsets};
  });
  table.add("fbgemm.jagged_jagged_bmm fbgemm.jagged_jagged_bmm_forward", [](Call& c) -> Results {
    const auto padded = [&](const char* name) {
      return pad_bags(c.tensor(name), only_offsets(c, "x_offsets"), c.size("max_L"));
    };
    return matmul(transpose(padded("x_values"), 1, 2), padded("y_values"));
  });
  table.add("fbgemm.batched_dense_vec_jagged_2d_mul fbgemm.batched_dense_vec_jagged_2d_mul_forward",
            [](Call& c) -> Results {
              // [batch · heads, length] times [values, heads · width].
              const Value v = c.self();
              const Value padded = pad_bags(c.tensor("a_values"), only_offsets(c, "a_offsets"), v.size(1));
              const Dim heads = v.size(0) / padded.size(0);
              const Value by_head = transpose(respliced(padded, 2, 1, {heads, padded.size(2) / heads}), 1, 2);
              return squeeze(matmul(unsqueeze(v, 1), merge_axes(by_head, 0, 2)), 1);
            });
}

}  // namespace jagrec::detail::pt2
