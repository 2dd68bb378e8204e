#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/builtin_ops.hpp"
#include "jagrec/runtime/compile.hpp"
#include "jagrec/runtime/padding_rules.hpp"

namespace jagrec::detail {

/// A contiguous tensor with its last row repeated, so that it has `rows`. Zeros might divide by zero.
inline AnyTensor<Cpu> with_more_rows(const AnyTensor<Cpu>& tensor, Index rows) {
  AnyTensor<Cpu> padded = AnyTensor<Cpu>::empty({tensor.dtype(), tensor.shape().with_size(0, rows)});
  auto* const first = ref_of(padded).data<std::byte>();
  const Index bytes = tensor.type().bytes() / tensor.size(0);
  tensor.copy_to(first);
  for (Index row = tensor.size(0); row < rows && bytes > 0; ++row)
    std::memcpy(first + row * bytes, first + (row - 1) * bytes, bytes);
  return padded;
}

/// The offsets of a fixed batch, with empty bags after each key's own, so that it has `samples`.
inline Tensor<Index> with_more_bags(const AnyTensor<Cpu>& offsets, Index keys, Index samples) {
  const Index own = (offsets.size(0) - 1) / keys;
  const Integers given(ref_of(offsets));
  std::vector<Index> padded(keys * samples + 1, given[keys * own]);
  for (Index key = 0; key < keys; ++key) {
    for (Index bag = 0; bag < samples; ++bag) padded[key * samples + bag] = given[key * own + std::min(bag, own)];
  }
  return {std::move(padded)};
}

/// Brings a model's requests, on the host, to a power of two of samples, if that leaves their results as they are.
template <std::same_as<Cpu> B>
class RequestPadding {
 public:
  /// Both are 0 if the request keeps its size.
  struct Samples {
    Index own = 0;
    Index padded = 0;
  };

  /// `hints` are checked on a request's own sizes. Throws as PaddingRules does.
  RequestPadding(std::string_view operation, Graph graph, std::vector<SizeHint> hints)
      : graph_(std::move(graph)),
        hints_(std::move(hints)),
        first_hint_with_name_(first_hint_with_name(hints_)),
        inputs_(input_ports(graph_)),
        copies_(inputs_.ports.size()) {
    const PaddingRules rules(operation, graph_, ops_of(builtin_ops<B>()));
    may_add_samples_ = rules.may_add_samples();
    result_has_rows_ = rules.result_has_rows();
  }

  /// It also leaves each input contiguous and with the traced keys, and a keyed batch fixed.
  Samples pad(std::span<AnyValue<B>> request) {
    check_and_conform(request);
    const Index own = may_add_samples_ ? count_samples(request) : 0;
    const auto padded = static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(own)));
    if (own == 0 || own == padded) return {};
    for (std::size_t port = 0; port < request.size(); ++port) {
      if (samples_of(request[port], port) != own) continue;
      auto& slots = ValueAccess::parts(request[port]).slots;
      if (is_jagged(inputs_.ports[port])) {
        slots[JaggedSlot::offsets] = with_more_bags(slots[JaggedSlot::offsets], key_count(port), padded);
      } else {
        slots[JaggedSlot::values] = with_more_rows(slots[JaggedSlot::values], padded);
      }
    }
    return {own, padded};
  }

  /// That of the part of a result that is the request's own.
  Shape own_shape(std::size_t result, const Shape& shape, const Samples& samples) const {
    const bool is_padded = samples.padded > 0 && result_has_rows_[result] && shape[0] == samples.padded;
    return is_padded ? shape.with_size(0, samples.own) : shape;
  }

 private:
  void check_and_conform(std::span<AnyValue<B>> request) {
    std::vector<TensorRef> leaves(inputs_.place_of_leaf.size());
    for (std::size_t i = 0; i < request.size(); ++i) {
      const Port& port = inputs_.ports[i];
      ValueParts<B>& value = ValueAccess::parts(request[i]);
      if (!value.slots[JaggedSlot::values].type().present()) continue;
      conform(value, port, inputs_.leaves[i], copies_[i]);
      conform_to_plan(value, port, inputs_.leaves[i], copies_[i]);
      for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
        const Index leaf = inputs_.leaves[i].of_slot[slot];
        if (leaf == PortLeaves::absent) continue;
        AnyTensor<B>& tensor = value.slots[slot];
        expect_input(graph_, leaf, tensor.type(), tensor.is_deferred());
        tensor = tensor.contiguous();
        leaves[leaf] = ref_of(tensor);
      }
      if (port.kind == ValueKind::keyed_jagged_tensor) conform_form(value, PortLeaves{});
    }
    HintChecker("run", graph_.input_spec(), leaves).check(hints_, first_hint_with_name_);
  }

  Index key_count(std::size_t port) const {
    return inputs_.ports[port].kind == ValueKind::keyed_jagged_tensor ? inputs_.ports[port].keys.size() : 1;
  }

  /// 1 for an input that has no rows of samples.
  Index samples_of(const AnyValue<B>& value, std::size_t port) const {
    if (!value.values().type().present() || key_count(port) == 0) return 1;
    if (is_jagged(inputs_.ports[port]))
      return (ValueAccess::parts(value).slots[JaggedSlot::offsets].size(0) - 1) / key_count(port);
    const Dims& sizes = inputs_.ports[port].sizes;
    return sizes.rank() > 0 && !sizes[0].known() ? value.values().size(0) : 1;
  }

  /// 0 if the inputs disagree. One with a single row may be broadcast.
  Index count_samples(std::span<const AnyValue<B>> request) const {
    Index samples = 1;
    for (std::size_t port = 0; port < request.size(); ++port) {
      const Index own = samples_of(request[port], port);
      if (own != 1 && samples != 1 && own != samples) return 0;
      if (own != 1) samples = own;
    }
    return samples;
  }

  Graph graph_;
  std::vector<SizeHint> hints_;
  std::vector<Index> first_hint_with_name_;
  Ports inputs_;
  std::vector<BatchCopies> copies_;
  bool may_add_samples_ = false;
  std::vector<bool> result_has_rows_;
};

}  // namespace jagrec::detail
