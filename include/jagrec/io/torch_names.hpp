#pragma once

// The names that PyTorch refuses for a module or a parameter. TorchRec uses the names of tables and features as those.

#include <string>
#include <string_view>

#include "jagrec/core/error.hpp"

namespace jagrec::detail {

/// `dir(nn.ModuleDict())` in PyTorch 2.14.
inline constexpr std::string_view module_dict_attributes =
    " T_destination __annotations__ __call__ __class__ __contains__ __delattr__ __delitem__ __dict__ __dir__ __doc__ "
    "__eq__ __firstlineno__ __format__ __ge__ __getattr__ __getattribute__ __getitem__ __getstate__ __gt__ __hash__ "
    "__init__ __init_subclass__ __iter__ __le__ __len__ __lt__ __module__ __ne__ __new__ __reduce__ __reduce_ex__ "
    "__repr__ __setattr__ __setitem__ __setstate__ __sizeof__ __static_attributes__ __str__ __subclasshook__ "
    "__weakref__ _apply _backward_hooks _backward_pre_hooks _buffers _call_impl _compiled_call_impl _forward_hooks "
    "_forward_hooks_always_called _forward_hooks_with_kwargs _forward_pre_hooks _forward_pre_hooks_with_kwargs "
    "_get_backward_hooks _get_backward_pre_hooks _get_name _is_full_backward_hook _load_from_state_dict "
    "_load_state_dict_post_hooks _load_state_dict_pre_hooks _maybe_warn_non_full_backward_hook _modules "
    "_named_members _non_persistent_buffers_set _parameters _register_load_state_dict_pre_hook "
    "_register_state_dict_hook _replicate_for_data_parallel _save_to_state_dict _slow_forward _state_dict_hooks "
    "_state_dict_pre_hooks _version _wrapped_call_impl add_module apply bfloat16 buffers call_super_init children "
    "clear compile cpu cuda double dump_patches eval extra_repr float forward get_buffer get_extra_state "
    "get_parameter get_submodule half ipu items keys load_state_dict modules mtia named_buffers named_children "
    "named_modules named_parameters parameters pop register_backward_hook register_buffer register_forward_hook "
    "register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook "
    "register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module register_parameter "
    "register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ set_extra_state set_submodule "
    "share_memory state_dict to to_empty train training type update values xpu zero_grad ";

/// What an `nn.ParameterDict` has beside those.
inline constexpr std::string_view parameter_dict_attributes =
    " __ior__ __or__ __reversed__ __ror__ _key_to_attr _keys copy fromkeys get popitem setdefault ";

inline void expect_no_attribute(std::string_view place, std::string_view name, std::string_view attributes) {
  if (name.find(' ') == std::string_view::npos && attributes.find(text(' ', name, ' ')) != std::string_view::npos) {
    fail(place, "expected a name that PyTorch allows, got that of one of its modules' attributes");
  }
}

/// Throws unless `name` can be a key of an `nn.ModuleDict`. `what` says what it is the name of.
inline void expect_module_dict_key(std::string_view what, std::string_view name) {
  const std::string place = text(what, " \"", name, '"');
  if (name.empty() || name.find('.') != std::string_view::npos) {
    fail(place, "expected a name that PyTorch allows, got ", name.empty() ? "an empty one" : "one with a dot");
  }
  expect_no_attribute(place, name, module_dict_attributes);
}

/// As above, for an `nn.ParameterDict`.
inline void expect_parameter_dict_key(std::string_view what, std::string_view name) {
  expect_module_dict_key(what, name);
  expect_no_attribute(text(what, " \"", name, '"'), name, parameter_dict_attributes);
}

}  // namespace jagrec::detail
