#pragma once

#include <string>
#include <string_view>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"
#include "jagrec/formats/convert.hpp"

// The errors that only a tensor's contents can cause. Each backend finds them in its own way, and all say the same.
namespace jagrec::detail {

[[noreturn]] inline void reject_length(std::string_view operation, Index length, Index bag) {
  fail(operation, "expected lengths of 0 or more with a total below 2^63, or 2^31 in int32, got ", length, " for bag ",
       bag);
}

[[noreturn]] inline void reject_first_offset(std::string_view operation, Index offset) {
  fail(operation, "expected offsets that start with 0, got ", offset);
}

[[noreturn]] inline void reject_falling_offset(std::string_view operation, Index offset, Index before, Index position) {
  fail(operation, "expected offsets that never fall, got ", offset, " after ", before, " at position ", position);
}

[[noreturn]] inline void reject_last_offset(std::string_view operation, Index offset, Index values) {
  fail(operation, "expected bags that hold all ", values, " values, got a total length of ", offset);
}

[[noreturn]] inline void reject_stride(std::string_view operation, Index stride, Index total_before, Index bags) {
  fail(operation, "expected bags per key that add up to ", bags, ", got ", stride, " after ", total_before);
}

[[noreturn]] inline void reject_stride_total(std::string_view operation, Index total, Index bags) {
  fail(operation, "expected bags per key that add up to ", bags, ", got ", total);
}

[[noreturn]] inline void reject_uneven_keys(std::string_view operation, Index first_bags, Index other_bags) {
  fail(operation, "expected inverse indices, since the keys of this variable batch have different bag counts (",
       first_bags, " and ", other_bags, "), got none");
}

[[noreturn]] inline void reject_inverse_index(std::string_view operation, Index index, Index key, Index sample,
                                              Index bags) {
  fail(operation, "expected inverse indices among the ", bags, " bags of key ", key, ", got ", index, " for sample ",
       sample);
}

/// The key under which `embedding` and `embedding_bag` look up their plain tensors of ids.
inline constexpr std::string_view plain_ids_key = "(ids)";

/// In a deduplicated batch, `bag` is a stored bag. Otherwise it is a sample.
[[noreturn]] inline void reject_id(std::string_view module, const std::string& key, const std::string& table, Index id,
                                   Index rows, Index bag, bool is_deduplicated) {
  if (key == plain_ids_key) {
    fail("embedding", "expected an id in [0, ", rows, "), got ", id, " at position or bag ", bag,
         table == "weight" ? "" : " of " + table);
  }
  fail(module, "key \"", key, is_deduplicated ? "\", stored bag " : "\", sample ", bag, ": expected an id in [0, ",
       rows, ") for table \"", table, "\", got ", id);
}

[[noreturn]] inline void reject_id_in_gradient(Index id, Index rows) {
  fail("backward", "expected an id among ", rows, " rows, got ", id);
}

[[noreturn]] inline void reject_unweighable_bag(std::string_view operation, const std::string& key, Index bag,
                                                Index length, Index positions) {
  fail(operation, key.empty() ? "" : text("key \"", key, "\", "), "bag ", bag, ": expected at most ", positions,
       " values, got ", length, "; TruncateBags shortens bags");
}

[[noreturn]] inline void reject_unpadded_length(std::string_view operation, Index length, Index bag, Index most) {
  fail(operation, "expected lengths of at most ", most, ", got ", length, " for bag ", bag);
}

[[noreturn]] inline void reject_count(std::string_view operation, Index count, Index bag, Index length) {
  fail(operation, "expected a count from 0 to the bag's length, got ", count, " for bag ", bag, ", which has ", length);
}

[[noreturn]] inline void reject_other_bags(std::string_view operation, Index first, Index second, Index position) {
  fail(operation, "expected jagged tensors with the same lengths, got the offsets ", first, " and ", second,
       " at position ", position);
}

[[noreturn]] inline void reject_index(std::string_view operation, Index index, Index size, Index position) {
  fail(operation, "expected indices in [0, ", size, "), got ", index, " at element ", position);
}

[[noreturn]] inline void reject_division_by_zero(std::string_view operation) {
  fail(operation, "cannot divide an integer by 0");
}

[[noreturn]] inline void reject_loss(float loss) { fail("TrainPipeline", "expected a finite loss, got ", loss); }

/// Far enough inside float's range that the update rules can sum the squares of a gradient below it.
inline constexpr double gradient_limit = 1e15;

[[noreturn]] inline void reject_gradient(std::string_view parameter, double bound) {
  fail("Optimizer", "expected a finite gradient for ", parameter, ", with a norm below ", gradient_limit, ", got ",
       bound);
}

[[noreturn]] inline void reject_overflow_in_group(const std::string& group, DType to, double value, Index position) {
  reject_overflow(text("regroup: group \"", group, '"'), to, value, position);
}

}  // namespace jagrec::detail
