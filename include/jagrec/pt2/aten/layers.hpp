#pragma once

#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "jagrec/ops/attention_op.hpp"
#include "jagrec/ops/normalize.hpp"
#include "jagrec/pt2/aten/numbers.hpp"

// Norms, attention and losses.
namespace jagrec::detail::pt2 {

inline Value softmax(Value x, int axis) { return x.draft().apply(SoftmaxOp<false>{axis}, {floats(x)}); }

/// Zeros where `sees` is false, even in a line that sees nothing. Hence not −∞, with which that would be NaN.
inline Value softmax_where(Value sees, Value x, int axis) {
  return where(sees, softmax(where(sees, x, double{std::numeric_limits<float>::lowest()}), axis), 0.0);
}

/// Times the optional `weight` and plus the optional `bias`, which have an element for each channel, in axis 1.
inline Value per_channel_affine(Call& c, Value x) {
  if (c.has("weight")) x = x * aligned_to(c.tensor("weight"), 1, x.rank());
  return c.has("bias") ? x + aligned_to(c.tensor("bias"), 1, x.rank()) : x;
}

inline Value standardize(Value x, int first_axis, double eps, Value weight = {}, Value bias = {}) {
  return x.draft().apply(Norm<true>{first_axis, static_cast<float>(eps)}, {floats(x), floats(weight), floats(bias)});
}

/// `batch_norm` and `instance_norm`. Without running statistics they take those of the batch, or of each sample.
inline Results normalize_channels(Call& c) {
  c.ignore({"momentum", "cudnn_enabled"});
  const Value x = c.self();
  const double eps = c.number("eps", 1e-5);
  const bool is_of_instances = function_of(c) == "instance_norm";
  const bool uses_input = c.flag(is_of_instances ? "use_input_stats" : "training");
  if (uses_input && c.has("running_mean")) fail("", "expected a model in eval mode, got a norm that is training");
  if (uses_input) {
    const Value normal =
        is_of_instances ? standardize(x, 2, eps) : transpose(standardize(transpose(x, 0, 1), 1, eps), 0, 1);
    return per_channel_affine(c, normal);
  }
  const auto statistic = [&](const char* name) { return aligned_to(c.tensor(name), 1, x.rank()); };
  return per_channel_affine(c, (x - statistic("running_mean")) * rsqrt(statistic("running_var") + eps));
}

inline Results attention(Call& c) {
  if (c.number("dropout_p", 0) > 0) fail("", "expected a model in eval mode, got dropout that is on");
  const Value query = floats(c.tensor("query"));
  Value key = floats(c.tensor("key"));
  Value value = c.tensor("value");
  if (c.flag("enable_gqa")) {
    const Value heads = arange(c.draft(), query.size(-3));
    const auto shared = [&](Value x) {
      return index_select(x, -3, floor_divide(heads, scalar_of(c.draft(), query.size(-3) / x.size(-3))));
    };
    key = shared(key);
    value = shared(value);
  }
  Attention op{.is_causal = c.flag("is_causal")};
  const Operand scale = c.operand("scale", 1);
  if (c.has("scale")) op.scale = scale.tensor.present() ? 1 : static_cast<float>(scale.number);
  Values operands{scale.tensor.present() ? query * scale : query, key, floats(value)};
  operands.resize(AttentionSlot::count);
  const Value mask = c.optional_tensor("attn_mask");
  operands[AttentionSlot::first_mask] = mask.present() && mask.dtype() != DType::boolean ? floats(mask) : mask;
  return c.draft().apply(op, operands);
}

inline void add_norms(Lowerings& table) {
  table.add("softmax _softmax log_softmax _log_softmax", [](Call& c) -> Results {
    c.ignore({"half_to_float"});
    const Value x = floats(c.self().rank() == 0 ? flatten(c.self()) : c.self());
    const int axis = c.integer("dim");
    const bool takes_log = function_of(c).ends_with("log_softmax");
    return reshape(takes_log ? c.draft().apply(SoftmaxOp<true>{axis}, {x}) : softmax(x, axis), c.self().sizes());
  });
  table.add("_safe_softmax",
            [](Call& c) -> Results { return softmax_where(ne(c.self(), -infinity), c.self(), c.integer("dim")); });
  table.add("layer_norm native_layer_norm", [](Call& c) -> Results {
    c.ignore({"cudnn_enable"});
    const int first = -c.sizes("normalized_shape").rank();
    return standardize(c.self(), first, c.number("eps", 1e-5), c.optional_tensor("weight"), c.optional_tensor("bias"));
  });
  table.add("rms_norm _fused_rms_norm", [](Call& c) -> Results {
    const Norm<false> op{-c.sizes("normalized_shape").rank(), static_cast<float>(c.number("eps", Norm<false>{}.eps))};
    return c.draft().apply(op, {floats(c.self()), floats(c.optional_tensor("weight")), Value()});
  });
  table.add("group_norm native_group_norm", [](Call& c) -> Results {
    c.ignore({"cudnn_enabled", "N", "C", "HxW"});
    const Value x = c.self();
    const Index groups = c.integer(c.has("group") ? "group" : "num_groups");
    const Value grouped = respliced(x, 1, 1, {groups, x.size(1) / groups});
    return per_channel_affine(c, reshape(standardize(grouped, 2, c.number("eps", 1e-5)), x.sizes()));
  });
  table.add("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training instance_norm",
            normalize_channels);
  table.add("scaled_dot_product_attention", attention);
}

/// By the call's `reduction`: 0 is none, 1 the mean and 2 the sum.
inline Results reduce_loss(Call& c, Value losses) {
  if (c.has("weight")) losses = losses * c.tensor("weight");
  const int reduction = c.integer("reduction", 1);
  if (reduction == 0) return losses;
  return reduction == 2 ? sum(losses, {}) : sum(losses, {}) / scalar_of(c.draft(), losses.sizes().numel());
}

/// Those that a model is likely to return beside its scores. PyTorch can decompose the others.
inline void add_losses(Lowerings& table) {
  table.add("mse_loss", [](Call& c) { return reduce_loss(c, square(c.self() - c.tensor("target"))); });
  table.add("l1_loss", [](Call& c) { return reduce_loss(c, abs(c.self() - c.tensor("target"))); });
  table.add("binary_cross_entropy", [](Call& c) {
    constexpr double least_log = -100;
    const Value y = c.tensor("target");
    return reduce_loss(c, (y - 1) * maximum(log1p(-c.self()), least_log) - y * maximum(log(c.self()), least_log));
  });
  table.add("binary_cross_entropy_with_logits", [](Call& c) {
    const Value y = c.tensor("target");
    const Value positive = scaled(y * softplus(-c.self()), c.operand("pos_weight", 1));
    return reduce_loss(c, positive + (1 - y) * softplus(c.self()));
  });
}

}  // namespace jagrec::detail::pt2
