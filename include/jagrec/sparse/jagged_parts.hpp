#pragma once

#include <array>
#include <concepts>
#include <optional>
#include <ostream>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/tensor.hpp"
#include "jagrec/graph/call.hpp"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/permute.hpp"
#include "jagrec/ops/samples.hpp"
#include "jagrec/sparse/bag.hpp"
#include "jagrec/sparse/stored_offsets.hpp"

namespace jagrec::detail {

/// Checks the shapes and any contents of a batch's contiguous tensors, on behalf of `operation`. A slot that is left
/// out is null. It allocates nothing, so neither does a request over borrowed memory.
template <Backend B>
void check_batch(std::string_view operation, const std::array<const AnyTensor<B>*, JaggedSlot::count>& slots,
                 Index key_count) {
  std::array<TensorRef, JaggedSlot::count> refs{};
  for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
    if (slots[slot] == nullptr) continue;
    if (slots[slot]->is_deferred()) fail(operation, "expected elements, got a deferred tensor");
    refs[slot] = ref_of(*slots[slot]);
  }
  std::vector<TensorRef> no_outputs;
  expect_jagged(Signature(operation, refs, no_outputs, !Eager<B>), key_count, 0, OffsetWidth::either);
  if constexpr (Eager<B>) {
    const B& backend = slots[JaggedSlot::values]->backend();
    QueueOrder<B> order(backend);
    for (const AnyTensor<B>* slot : slots) {
      if (slot != nullptr) order.add(*slot);
    }
    order.start();
    check_jagged(backend, operation, refs, key_count, state_of(*slots[JaggedSlot::offsets]).offsets_checked);
    order.finish();
  }
}

JAGREC_PRECOMPILED(void check_batch<Cpu>(std::string_view, const std::array<const AnyTensor<Cpu>*, JaggedSlot::count>&,
                                         Index));

/// The tensors of a JaggedTensor or a KeyedJaggedTensor, in the order of JaggedSlot.
template <Element T, Backend B>
struct JaggedParts {
  Tensor<T, B> values{};
  std::optional<Tensor<float, B>> weights{};
  StoredOffsets<B> offsets{};
  std::optional<Tensor<Index, B>> strides{};
  std::optional<Tensor<Index, B>> inverse{};

  /// No bags.
  static JaggedParts none() {
    static_assert(Eager<B>, "a trace cannot make a batch from nothing: use empty_like");
    return {.offsets = Tensor<Index, B>::zeros({1})};
  }

  /// The result of an op on several batches, which has all five slots. Errors name `operation`.
  template <class Op>
  static JaggedParts combine(std::string_view operation, const Op& op, const std::vector<JaggedParts>& inputs) {
    std::vector<decltype(inputs.front().slots_for(op))> operands;
    operands.reserve(inputs.size());
    for (const JaggedParts& input : inputs) operands.push_back(input.slots_for(op));
    return JaggedParts().with_slots(on_behalf_of(operation, [&] { return call(op, operands); }));
  }

  /// The result of an op on this batch. Its outputs replace as many slots as there are.
  template <class Op>
  JaggedParts apply(const Op& op) const {
    return with_slots(call(op, slots_for(op)));
  }

  /// The five operands of an op.
  auto slots() const { return std::tie(values, weights, offsets.wide(), strides, inverse); }
  auto slots_for(const auto& /*op*/) const { return slots(); }
  auto slots_for(const PermuteKeys& /*op*/) const {
    return std::tie(values, weights, offsets.stored(), strides, inverse);
  }

  JaggedParts without_weights() const { return {values, std::nullopt, offsets, strides, inverse}; }

  /// These parts, contiguous, once their shapes and any contents have been checked on behalf of `operation`.
  JaggedParts checked(std::string_view operation, Index key_count) && {
    const auto pack = [](auto& slot) {
      if (slot) slot = slot->contiguous();
    };
    values = values.contiguous();
    pack(weights);
    pack(strides);
    pack(inverse);

    const auto if_any = [](const auto& slot) -> const AnyTensor<B>* { return slot ? &*slot : nullptr; };
    check_batch<B>(operation, {&values, if_any(weights), &offsets.stored(), if_any(strides), if_any(inverse)},
                   key_count);
    offsets.mark_checked();
    return std::move(*this);
  }

  const Tensor<float, B>& required_weights(std::string_view operation) const {
    if (!weights) fail(operation, "expected a weight for each value, got none");
    return *weights;
  }

  /// Stored bag `bag`, counted across the keys.
  BagIterator<T> iterator_at(Index bag) const {
    static_assert(std::same_as<B, Cpu>, "bags can be read only on the Cpu: compute with ops, or use to(batch, Cpu{})");
    return {values.data(), weights ? weights->data() : nullptr, offsets.wide().data() + bag, values.shape().numel(1),
            weights ? weights->shape().numel(1) : 0};
  }

  bool operator==(const JaggedParts& other) const { return slots() == other.slots(); }

  /// Bags [first, first + count). Their values and weights are views; their offsets restart at 0.
  JaggedParts view_bags(Index first, Index count) const {
    if constexpr (std::same_as<B, Cpu>) {
      if (offsets.stored().dtype() == DType::int32)
        return view_bags(offsets.stored().template as<std::int32_t>().rows(first, count + 1));
    }
    return view_bags(on_host(offsets.wide().rows(first, count + 1)));
  }

  template <class Offset>
  JaggedParts view_bags(Tensor<Offset> ends) const {
    const B& backend = offsets.stored().backend();
    const Index start = ends.data()[0];
    const Index total = ends.data()[ends.size(0) - 1] - start;
    if (start != 0) {
      const auto restarted = Tensor<Offset>::empty(ends.shape(), host_of(backend));
      copy_shifted(ends.data(), ends.size(0), -start, restarted.mutable_data());
      ends = restarted;
    }
    return {values.rows(start, total), weights ? std::optional(weights->rows(start, total)) : std::nullopt,
            Tensor<Offset, B>(transfer(ends, backend))};
  }

  static Cpu host_of([[maybe_unused]] const B& backend) {
    if constexpr (std::same_as<B, Cpu>) return backend;
    return {};
  }

  JaggedParts with_slots(const std::vector<AnyTensor<B>>& slots) const {
    JaggedParts parts = *this;
    parts.values = slots[JaggedSlot::values].template as<T>();
    if (std::ssize(slots) > JaggedSlot::offsets) {
      parts.weights = if_present<float>(slots[JaggedSlot::weights]);
      parts.offsets = StoredOffsets<B>::of(slots[JaggedSlot::offsets]);
    }
    if (std::ssize(slots) > JaggedSlot::inverse) {
      parts.strides = if_present<Index>(slots[JaggedSlot::strides]);
      parts.inverse = if_present<Index>(slots[JaggedSlot::inverse]);
    }
    return parts;
  }
};

/// Prints bags [first, first + count) of `items`, which are a batch's values or weights, as a list of lists.
template <Element T, Eager B>
void print_bags(std::ostream& out, const Tensor<T, B>& items, const std::vector<Index>& offsets, Index first,
                Index count) {
  print_list(out, count, [&](Index bag) {
    const Tensor<T, B> rows = items.rows(offsets[first + bag], offsets[first + bag + 1] - offsets[first + bag]);
    print_elements(out, rows.to_vector(), rows.shape());
  });
}

/// Has a trace leave free the columns of strides or inverse indices: their rows are the keys, which it fixes.
template <Backend B>
void free_second_axis(std::optional<Tensor<Index, B>>& matrix) {
  if (matrix) state_of(*matrix).trace.batch_axis = 1;
}

/// What JaggedTensor and KeyedJaggedTensor share. The accessors of a temporary return copies, which cannot dangle.
template <Element T, Backend B>
class JaggedBase {
 public:
  const Tensor<T, B>& values() const& { return parts_.values; }
  Tensor<T, B> values() const&& { return values(); }

  /// Offsets that are stored in 32 bits are widened on the first call.
  const Tensor<Index, B>& offsets() const& { return parts_.offsets.wide(); }
  Tensor<Index, B> offsets() const&& { return offsets(); }

  /// The offsets as they are stored: int32 in a batch on the CPU that was made from those, and otherwise int64.
  const AnyTensor<B>& stored_offsets() const& { return parts_.offsets.stored(); }
  AnyTensor<B> stored_offsets() const&& { return stored_offsets(); }

  /// Computed on each call.
  Tensor<Index, B> lengths() const { return Tensor<Index, B>(call(OffsetsToLengths{}, offsets()).front()); }

  /// Throws if there are none.
  const Tensor<float, B>& weights() const& { return parts_.required_weights("weights"); }
  Tensor<float, B> weights() const&& { return weights(); }

  const std::optional<Tensor<float, B>>& weights_or_none() const& { return parts_.weights; }
  std::optional<Tensor<float, B>> weights_or_none() const&& { return weights_or_none(); }

 protected:
  explicit JaggedBase(JaggedParts<T, B> parts) : parts_(std::move(parts)) {}

  JaggedParts<T, B> parts_;
};

/// The library's way in to the parts of a jagged type, and to building one from parts that are known to be valid.
struct JaggedAccess {
  template <class Jagged>
  static const auto& parts(const Jagged& jagged) {
    return jagged.parts_;
  }

  template <class Jagged, class... Arguments>
  static Jagged make(Arguments&&... arguments) {
    return Jagged(std::forward<Arguments>(arguments)...);
  }
};

}  // namespace jagrec::detail
