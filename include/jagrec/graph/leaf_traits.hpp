#pragma once

#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/pytree/flatten.hpp"
#include "jagrec/pytree/map.hpp"

namespace jagrec {

/// A module that tracers take as one opaque op, as they do each of the library's sparse modules. It is a pytree with:
///
///     static constexpr std::string_view leaf_name = "acme.Decay";   // unique and stable: files store it
///     auto operator()(const Ids<B>& ids) const;                     // computes inside `as_leaf`
///
/// If that operator is a template or is overloaded, the module also says what it takes, for ids of either width:
///
///     template <IdType Id> using LeafArguments = std::tuple<KeyedJaggedTensor<Id, B>>;
template <class Module>
concept LeafModule = requires { Module::leaf_name; };

namespace detail {

/// TorchRec's envelope.
inline Attribute make_metadata(std::string_view name, const Attribute& fields) {
  return make_record({"typename", "metadata_dict"}, {Attribute(std::string(name)), fields});
}

/// The inverse of `make_metadata`. Throws if the metadata is another module's.
inline const Attribute& metadata_fields(std::string_view name, const Attribute& metadata) {
  if (metadata["typename"].string() != name) fail("metadata", "expected a ", name, ", got a ", metadata["typename"]);
  return metadata["metadata_dict"];
}

struct StoredType {
  DType dtype = DType::none;
  Shape shape{};
  JAGREC_FIELDS(dtype, shape)
};

/// All that there is to know of any pytree but its elements.
struct TreeMetadata {
  pytree::Spec spec{};
  std::vector<StoredType> tensors{};
  JAGREC_FIELDS(spec, tensors)
};

/// Writes a leaf's metadata, and rebuilds the module from it with deferred weights. A module with a schema of its own
/// specialises this, and may add `call(module, arguments...)` for `apply_module` to use.
template <class Module>
struct LeafTraits {
  static_assert(Branch<Module>, "a leaf module must be a pytree: list its members with JAGREC_FIELDS");

  static Attribute describe(const Module& module) {
    const auto flat = pytree::flatten(module);
    TreeMetadata tree{flat.spec};
    for (const auto& tensor : flat.leaves) tree.tensors.push_back({tensor.dtype(), tensor.type().shape});
    return make_metadata(Module::leaf_name, to_attribute(tree));
  }

  template <Eager B>
  static Module rebuild(const Attribute& metadata, const B& /*backend*/) {
    const auto tree = from_attribute<TreeMetadata>(metadata_fields(Module::leaf_name, metadata));
    std::vector<AnyTensor<BackendOf<Module>>> tensors;
    for (const StoredType& type : tree.tensors) {
      if (type.shape.numel() == dynamic) fail("metadata", "expected tensors of known size, got ", type.shape);
      tensors.push_back(deferred_tensor<BackendOf<Module>>({type.dtype, type.shape}, zero_initializer()));
    }
    return pytree::unflatten<Module>(tree.spec, tensors);
  }
};

/// `module` on backend `To`, with `tensors`, in order, in place of its own. Throws unless they have the same types.
template <class To, class Module>
Rebound<Module, To> with_parameters(std::string_view operation, const Module& module,
                                    std::span<const AnyTensor<To>> tensors) {
  const auto take = [&](const Path& path, const auto& own) {
    const AnyTensor<To> tensor = tensors.empty() ? AnyTensor<To>() : tensors.front();
    if (tensor.type() != own.type())
      fail(operation, "at ", path.str(), ", expected ", own.type(), ", got ", tensor.type());
    tensors = tensors.subspan(1);
    return tensor.contiguous();
  };
  Rebound<Module, To> result = map_leaves<To>(module, take, {});
  if (!tensors.empty()) fail(operation, "expected ", tensors.size(), " parameters fewer");
  return result;
}

template <class Result, class Module, class... Parameters>
std::tuple<std::remove_cvref_t<Parameters>...> parameters_of(Result (Module::*call)(Parameters...) const);

/// Calls `body(std::type_identity<Arguments>{})` with the tuple of arguments that `Module` takes. One that takes ids of
/// either width gets those of `first_input`.
template <class Module, class Body>
auto with_argument_types(DType first_input, const Body& body) {
  if constexpr (requires { typename Module::template LeafArguments<Index>; }) {
    return with_id_type(first_input, [&]<class Id>(Id /*tag*/) {
      return body(std::type_identity<typename Module::template LeafArguments<Id>>{});
    });
  } else {
    static_assert(
        requires { parameters_of(&Module::operator()); },
        "cannot tell what this module takes: give it one const operator() that is not a template, or LeafArguments");
    return body(std::type_identity<decltype(parameters_of(&Module::operator()))>{});
  }
}

/// Calls a module on a tuple of arguments, for a caller that takes its result apart and so need not know its type.
template <class Module, class Arguments>
auto apply_module(const Module& module, const Arguments& arguments) {
  if constexpr (LeafModule<Module> && requires { &LeafTraits<Module>::call; }) {
    return std::apply([&](const auto&... each) { return LeafTraits<Module>::call(module, each...); }, arguments);
  } else {
    return std::apply(module, arguments);
  }
}

}  // namespace detail
}  // namespace jagrec
