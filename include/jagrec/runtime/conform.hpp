#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/permute.hpp"
#include "jagrec/ops/regroup.hpp"
#include "jagrec/ops/samples.hpp"
#include "jagrec/runtime/batch_copies.hpp"

// Brings a keyed input into the key order and the form that were traced. One that has them costs nothing.
namespace jagrec::detail {

/// Whether a backend has the kernels that this takes. One without them can still run graphs of plain tensors.
template <class B>
concept RunsBatches = HasKernel<PermuteKeys, B> && HasKernel<ExpandSamples, B> && HasKernel<Regroup, B>;

template <Eager B>
using Slots = std::array<AnyTensor<B>, JaggedSlot::count>;

template <Eager B, class... Operands>
void replace_slots(Slots<B>& slots, const auto& op, const Operands&... more) {
  std::vector<AnyTensor<B>> outputs = call(op, slots, more...);
  std::move(outputs.begin(), outputs.end(), slots.begin());
}

/// A batch of one key with empty bags. It has the strides and inverse indices of the key `like`, so that an op which
/// needs equal bag counts still has them.
template <Eager B>
Slots<B> empty_key_like(const ValueParts<B>& batch, Index like) {
  const Slots<B>& slots = batch.slots;
  const B& backend = slots[JaggedSlot::values].backend();
  Slots<B> empty;
  for (const Index slot : {JaggedSlot::values, JaggedSlot::weights}) {
    const TensorType& type = slots[slot].type();
    if (type.present()) empty[slot] = AnyTensor<B>::empty({type.dtype, type.shape.with_size(0, 0)}, backend);
  }
  Index bags = batch.keys.empty() ? 0 : (slots[JaggedSlot::offsets].size(0) - 1) / batch.keys.size();
  if (slots[JaggedSlot::strides].type().present()) {
    const Tensor<Index, B> strides = slots[JaggedSlot::strides].template as<Index>().rows(like, 1);
    const std::vector<Index> per_rank = strides.to_vector();
    bags = std::accumulate(per_rank.begin(), per_rank.end(), Index{0});
    empty[JaggedSlot::strides] = strides;
  }
  if (slots[JaggedSlot::inverse].type().present()) {
    empty[JaggedSlot::inverse] = slots[JaggedSlot::inverse].template as<Index>().rows(like, 1);
  }
  empty[JaggedSlot::offsets] = Tensor<Index, B>::zeros({bags + 1}, backend);
  return empty;
}

/// Gives a keyed batch the port's keys. One that is not required may be missing, and then has empty bags.
template <Eager B>
void conform_keys(ValueParts<B>& batch, const Port& port, [[maybe_unused]] BatchCopies& copies) {
  if constexpr (std::same_as<B, Cpu>) {
    if (copies.reorder_keys(batch, port.keys)) return;
  }
  const Index count = batch.keys.size();
  const bool has_no_key_to_copy = count == 0 && batch.slots[JaggedSlot::strides].type().present();
  std::vector<Index> indices;
  for (const std::string& key : port.keys) {
    const bool is_taken = port.required_keys.contains(key) || batch.keys.count(key) == 1 || has_no_key_to_copy;
    indices.push_back(is_taken ? batch.keys.index_of(key, keyed_jagged_type) : count);
  }
  if (std::ranges::count(indices, count) == 0) {
    replace_slots<B>(batch.slots, PermuteKeys{{count}, std::move(indices)});
  } else {
    const Index first_taken = std::ranges::min(indices);
    const Slots<B> empty = empty_key_like(batch, first_taken < count ? first_taken : 0);
    replace_slots<B>(batch.slots, PermuteKeys{{count, 1}, std::move(indices)}, empty);
  }
  batch.keys = port.keys;
}

/// Makes a keyed batch fixed, variable, or variable with inverse indices, as the port's was. Its samples stay the same.
template <Eager B>
void conform_form(ValueParts<B>& batch, const PortLeaves& port) {
  const auto differs = [&](Index slot) {
    return batch.slots[slot].type().present() != (port.of_slot[slot] != PortLeaves::absent);
  };
  if (!differs(JaggedSlot::strides) && !differs(JaggedSlot::inverse)) return;
  const Index keys = batch.keys.size();
  if (batch.slots[JaggedSlot::strides].type().present()) replace_slots<B>(batch.slots, ExpandSamples{keys});
  const B& backend = batch.slots[JaggedSlot::values].backend();
  const Index samples = keys == 0 ? 0 : (batch.slots[JaggedSlot::offsets].size(0) - 1) / keys;
  if (differs(JaggedSlot::strides)) {
    batch.slots[JaggedSlot::strides] = Tensor<Index, B>(std::vector<Index>(keys, samples), backend).reshape({keys, 1});
  }
  if (differs(JaggedSlot::inverse)) {
    std::vector<Index> own_bags(keys * samples);
    for (Index i = 0; i < std::ssize(own_bags); ++i) own_bags[i] = i % samples;
    batch.slots[JaggedSlot::inverse] = Tensor<Index, B>(std::move(own_bags), backend).reshape({keys, samples});
  }
}

/// Gives a KeyedTensor the port's keys. One that is not required gets zeros if it is missing, or of another width.
template <Eager B>
void conform_columns(ValueParts<B>& keyed, const Port& port, const ColumnLayout& wanted) {
  constexpr std::string_view operation = "KeyedTensor";
  const ColumnLayout& given = *keyed.layout;
  const int key_dim = wanted.key_dim();
  if (given.key_dim() != key_dim) fail(operation, "expected a key_dim of ", key_dim, ", got ", given.key_dim());
  std::vector<std::string> group;
  std::vector<std::string> missing;
  std::vector<Index> missing_widths;
  for (Index i = 0; i < wanted.keys().size(); ++i) {
    const std::string& key = group.emplace_back(wanted.keys()[i]);
    const bool is_required = port.required_keys.contains(key);
    if (is_required || given.keys().contains(key)) {
      const Index width = given.widths()[given.keys().index_of(key, operation)];
      if (width == wanted.widths()[i]) continue;
      if (is_required) fail(operation, "expected a width of ", wanted.widths()[i], " for \"", key, "\", got ", width);
    }
    // Under a name of its own, since the request may have that key at another width.
    group.back() = missing.emplace_back(text("missing key ", i));
    missing_widths.push_back(wanted.widths()[i]);
  }
  Regroup::Attributes regroup{{given}, {{.keys = std::move(group)}}};
  std::vector<AnyTensor<B>> operands{keyed.slots[0]};
  if (!missing.empty()) {
    const ColumnLayout& zeros =
        regroup.inputs.emplace_back(ColumnLayout({std::move(missing), missing_widths, key_dim}));
    const AnyTensor<B>& values = keyed.slots[0];
    const TensorType type{values.dtype(), values.shape().with_size(key_dim, zeros.total_width())};
    operands.push_back(AnyTensor<B>::empty(type, values.backend()));
    values.backend().fill_zero(state_of(operands.back()).address, type.bytes());
  }
  keyed.slots[0] = call(Regroup(std::move(regroup)), operands).front();
}

/// Gives an input its port's keys. Throws, naming the input, if it cannot be made to fit.
template <Eager B>
void conform(ValueParts<B>& value, const Port& port, const PortLeaves& leaves, BatchCopies& copies) {
  if (value.kind != port.kind) fail("run", "at ", port.name, ", expected ", port.kind, ", got ", value.kind);
  if (value.slots[JaggedSlot::weights].type().present() != port.is_weighted) {
    fail("run", "at ", port.name, ".weights, expected ", port.is_weighted ? "tensor, got none" : "none, got tensor");
  }
  if (port.kind != ValueKind::keyed_jagged_tensor && port.kind != ValueKind::keyed_tensor) return;
  try {
    if constexpr (!RunsBatches<B>) {
      fail("Program", "this backend has no kernels for keyed inputs");
    } else if (port.kind == ValueKind::keyed_tensor) {
      if (*value.layout != *leaves.layout) conform_columns(value, port, *leaves.layout);
    } else if (value.keys != port.keys) {
      conform_keys(value, port, copies);
    }
  } catch (const Error& error) {
    fail(error.kind(), "run", "at ", port.name, ", ", error.what());
  }
}

/// As `conform`, which comes first, for the form that a plan needs.
template <Eager B>
void conform_to_plan(ValueParts<B>& value, const Port& port, const PortLeaves& leaves,
                     [[maybe_unused]] BatchCopies& copies) try {
  if constexpr (std::same_as<B, Cpu>) {
    if (value.slots[JaggedSlot::offsets].dtype() == DType::int32 && !leaves.takes_narrow_offsets)
      copies.widen_offsets(value);
  }
  if constexpr (RunsBatches<B>) {
    if (port.kind == ValueKind::keyed_jagged_tensor && !leaves.takes_any_form) conform_form(value, leaves);
  }
} catch (const Error& error) {
  fail(error.kind(), "run", "at ", port.name, ", ", error.what());
}

}  // namespace jagrec::detail
