#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/graph/leaf.hpp"
#include "jagrec/io/serialize.hpp"
#include "jagrec/ops/cast.hpp"

namespace jagrec {
namespace detail {

/// One place in a LeafOp's flat list of inputs.
struct InputSlot {
  std::string path;
  bool is_present;
  bool holds_sizes;  // A jagged type's lengths, offsets, strides or inverse indices.
};

inline std::vector<InputSlot> input_slots(const pytree::Spec& spec) {
  constexpr Index first_sizes = 2;  // After values and weights.
  std::vector<InputSlot> slots;
  for_each_slot(spec, {.root = input_root},
                [&](const Path& path, const pytree::Spec& slot, const pytree::Spec& parent) {
                  const bool is_jagged = parent.type == jagged_type || parent.type == keyed_jagged_type;
                  slots.push_back({path.str(), slot.type == tensor_type, is_jagged && path.position >= first_sizes});
                });
  return slots;
}

/// Calls a module on the leaves of its arguments, with other parameters, or its own if it is eager and there are none.
template <class Module, class Arguments, Backend On>
pytree::Flattened<On> call_on_leaves(const Module& module, const pytree::Spec& spec,
                                     const std::vector<AnyTensor<On>>& leaves,
                                     std::span<const AnyTensor<On>> parameters) {
  const auto arguments =
      Unflatten<On>{{Module::leaf_name}, leaves}.template build<Rebound<Arguments, On>>(spec, {.root = input_root});
  if constexpr (Eager<On>) {
    if (parameters.empty()) return pytree::flatten(apply_module(module, arguments));
  }
  return pytree::flatten(apply_module(with_parameters<On>(Module::leaf_name, module, parameters), arguments));
}

struct LeafOpAccess;

}  // namespace detail

/// A module as one opaque op, for a host framework that traces its own model: a flat list of optional tensors in, and a
/// list of tensors out. Copies are cheap, and any number of threads may use one at once.
///
/// The inputs are the slots of `input_spec()`, depth first, with an absent tensor in each that the spec leaves empty. A
/// KeyedJaggedTensor has TorchRec's six. Its lengths, offsets, strides and inverse indices may be int32. The host may
/// append a tensor for each of `parameters()`, and then holds the weights itself. A lenient table's count of bad ids is
/// among them, and must be writable, so not made by `Tensor::borrow`.
template <Eager B = Cpu>
class LeafOp {
 public:
  /// The op that calls `module` on arguments with the structure of `examples`. It shares the module's weights.
  template <LeafModule Module, class... Arguments>
  explicit LeafOp(const Module& module, const Arguments&... examples) {
    const auto flat = pytree::flatten(std::tie(examples...));
    std::vector<TensorType> types;
    auto leaf = flat.leaves.begin();
    for (const bool is_present : detail::slots_of(flat.spec))
      types.push_back(is_present ? leaf++->type() : TensorType{});
    bind<std::tuple<Arguments...>>(module, flat.spec, types);
  }

  /// The stable name of the module's type.
  std::string_view name() const { return parts_->name; }

  /// As `serialize(module, {.for_torchrec = false})`.
  const std::string& metadata() const { return parts_->metadata; }

  /// The structure of the arguments, as a tuple, and of the result. The outputs are the leaves of the latter.
  const pytree::Spec& input_spec() const { return parts_->input_spec; }
  const pytree::Spec& output_spec() const { return parts_->output_spec; }

  /// The module's tensors, under their paths within it.
  const Dict<AnyTensor<B>>& parameters() const { return parts_->parameters; }

  /// The types of the outputs, from those of the inputs alone. A size may be `dynamic`, and is in the result if it
  /// follows from one that is, or from the data. Throws for types that `run` would refuse.
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const {
    std::vector<TensorType> types;
    for (const auto& output : record(*parts_, inputs).leaves) types.push_back(output.type());
    return types;
  }

  /// Runs the module, on the backend value of the first input. No input is copied, but for sizes that are int32, and
  /// an output that the module passes on unchanged is that input. Throws, as the jagged types' factories do, if the
  /// inputs do not make valid arguments.
  std::vector<AnyTensor<B>> run(const std::vector<AnyTensor<B>>& inputs) const {
    const std::vector<AnyTensor<B>> leaves = argument_leaves(*parts_, inputs);
    return parts_->run(parts_->input_spec, leaves, std::span(inputs).subspan(parts_->slots.size())).leaves;
  }

 private:
  friend detail::LeafOpAccess;

  template <Backend On>
  using Call = std::function<pytree::Flattened<On>(const pytree::Spec&, const std::vector<AnyTensor<On>>&,
                                                   std::span<const AnyTensor<On>>)>;

  struct Parts {
    std::string_view name;
    std::string metadata;
    pytree::Spec input_spec;
    std::vector<detail::InputSlot> slots;
    Dict<AnyTensor<B>> parameters;
    Call<B> run;
    Call<Traced<B>> record;
    pytree::Spec output_spec{};
  };

  LeafOp() = default;

  template <class Arguments, class Module>
  void bind(const Module& module, const pytree::Spec& spec, const std::vector<TensorType>& types) {
    const auto call = [module](const pytree::Spec& input_spec, const auto& leaves, auto parameters) {
      return detail::call_on_leaves<Module, Arguments>(module, input_spec, leaves, parameters);
    };
    std::vector<AnyTensor<B>> tensors;
    const pytree::Spec module_spec = detail::flatten_into(module, tensors);
    Parts parts{Module::leaf_name,
                serialize(module, {.for_torchrec = false}),
                spec,
                detail::input_slots(spec),
                Dict<AnyTensor<B>>(module_spec.leaf_paths(), std::move(tensors)),
                call,
                call};
    parts.output_spec = record(parts, types).spec;
    parts_ = std::make_shared<const Parts>(std::move(parts));
  }

  static pytree::Flattened<Traced<B>> record(const Parts& parts, std::vector<TensorType> types) {
    if (types.size() == parts.slots.size()) {
      for (const AnyTensor<B>& parameter : parts.parameters.values()) types.push_back(parameter.type());
    }
    const Traced<B> backend{std::make_shared<detail::Recording>()};
    std::vector<AnyTensor<Traced<B>>> inputs;
    inputs.reserve(types.size());
    for (const TensorType& type : types)
      inputs.push_back(detail::traced_tensor(backend, backend.recording->add_value(type)));
    const auto leaves = argument_leaves(parts, inputs);
    return parts.record(parts.input_spec, leaves, std::span(inputs).subspan(parts.slots.size()));
  }

  /// The tensors among the slots, with their sizes widened.
  template <Backend On>
  static std::vector<AnyTensor<On>> argument_leaves(const Parts& parts, const std::vector<AnyTensor<On>>& inputs) {
    const std::size_t slots = parts.slots.size();
    if (inputs.size() != slots && inputs.size() != slots + parts.parameters.size()) {
      detail::fail(parts.name, "expected ", slots, " slots, then ", parts.parameters.size(),
                   " parameters or none, got ", inputs.size(), " inputs");
    }
    std::vector<AnyTensor<On>> leaves;
    for (std::size_t i = 0; i < slots; ++i) {
      const auto& [path, is_present, holds_sizes] = parts.slots[i];
      if (inputs[i].type().present() != is_present) {
        detail::fail(parts.name, "at ", path, ", expected ", is_present ? "a tensor" : "none", ", got ",
                     inputs[i].type());
      }
      if (!is_present) continue;
      const bool is_narrow = holds_sizes && inputs[i].dtype() == DType::int32;
      leaves.push_back(is_narrow ? call(detail::Cast{DType::int64}, inputs[i]).front() : inputs[i]);
    }
    return leaves;
  }

  std::shared_ptr<const Parts> parts_;
};

template <LeafModule Module, class... Arguments>
LeafOp(const Module&, const Arguments&...) -> LeafOp<detail::BackendOf<std::tuple<Module, Arguments...>>>;

namespace detail {

struct LeafOpAccess {
  /// Adds the module's nodes to the recording of `leaves`, which are those of its arguments, and returns its result.
  template <Eager B>
  static pytree::Flattened<Traced<B>> record(const LeafOp<B>& op, const std::vector<AnyTensor<Traced<B>>>& leaves,
                                             const std::vector<AnyTensor<Traced<B>>>& parameters) {
    return op.parts_->record(op.input_spec(), leaves, parameters);
  }

  template <LeafModule Module, Eager B>
  static LeafOp<B> rebuild(const Attribute& metadata, const pytree::Spec& spec, const std::vector<TensorType>& types,
                           const B& backend) {
    const Module module = LeafTraits<Module>::rebuild(metadata, backend);
    LeafOp<B> op;
    with_argument_types<Module>(
        types.empty() ? DType::none : types.front().dtype,
        [&]<class Arguments>(std::type_identity<Arguments>) { op.template bind<Arguments>(module, spec, types); });
    return op;
  }
};

}  // namespace detail
}  // namespace jagrec
