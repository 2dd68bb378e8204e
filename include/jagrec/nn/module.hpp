#pragma once

#include <concepts>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/pytree/containers.hpp"

namespace jagrec {
namespace detail {

/// The base of a module that has a constructor, and so cannot list its members with JAGREC_FIELDS itself. `Fields`
/// does.
template <class FieldsType>
class ModuleOf {
 public:
  using Fields = FieldsType;

  /// A module that shares these tensors.
  explicit ModuleOf(Fields fields) : fields_(std::move(fields)) {}

  /// Its weights and submodules, under PyTorch's names.
  const Fields& fields() const { return fields_; }

 protected:
  Fields fields_;
};

/// A tensor of floats that are all `value`.
template <Backend B>
Tensor<float, B> filled(std::string_view module, const Shape& shape, float value, const B& backend) {
  if (shape.numel() < 1) fail(module, "expected sizes of 1 or more, got ", shape);
  return Tensor<float, B>(std::vector<float>(shape.numel(), value), backend).reshape(shape);
}

}  // namespace detail

template <class Module>
  requires std::derived_from<Module, detail::ModuleOf<typename Module::Fields>> && requires { Module::pytree_name; }
struct pytree::traits<Module> {
  using OfFields = traits<typename Module::Fields>;

  static constexpr std::string_view name = Module::pytree_name;
  static const Keys& context(const Module& module) { return OfFields::context(module.fields()); }
  static Keys child_names(const Keys& names) { return names; }
  static auto children(const Module& module) { return OfFields::children(module.fields()); }

  template <class... Children>
  static Module assemble(const Keys& names, Children... children) {
    return Module(OfFields::assemble(names, std::move(children)...));
  }
};

}  // namespace jagrec
