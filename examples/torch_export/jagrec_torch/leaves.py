"""Swaps the sparse modules of a PyTorch model for calls of the custom op."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

import copy
import json
from typing import Any

from torch import nn

from . import custom_op, specs
from .metadata import SPARSE_MODULES, describe


def _check_unchanged(module: nn.Module) -> None:
    """Raises ValueError for what changes a module's result and is not in its metadata."""
    for path, part in module.named_modules(prefix=type(module).__name__):
        if part._forward_hooks or part._forward_pre_hooks:
            raise ValueError(f"with_leaves: {path} has a forward hook, which a leaf would not run")
        for option in ("max_norm", "padding_idx"):
            if getattr(part, option, None) is not None:
                raise ValueError(f"with_leaves: {path} has a {option}, which jagrec's tables lack")


class Leaf(nn.Module):
    """Does what a TorchRec module does, as one node. It shares that module's parameters, under the same paths."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        _check_unchanged(module)
        self.metadata = json.dumps(describe(module))
        for path, parameter in module.named_parameters(remove_duplicate=False):
            *parents, name = path.split(".")
            owner: nn.Module = self
            for parent in parents:
                if not hasattr(owner, parent):
                    owner.add_module(parent, nn.Module())
                owner = owner.get_submodule(parent)
            owner.register_parameter(name, parameter)

    def forward(self, *arguments: object, **named: object) -> Any:
        # Each module takes one argument, so its name does not matter.
        slots, input_spec = specs.flatten((*arguments, *named.values()))
        op = custom_op.op_for(self.metadata, input_spec, slots)
        parameters = [self.get_parameter(name) for name in op.parameter_names]
        return specs.unflatten(custom_op.leaf(self.metadata, input_spec, slots, parameters), op.output_spec)


def with_leaves(model: nn.Module) -> nn.Module:
    """A copy of `model` that shares its parameters and buffers, and has a Leaf for each sparse module.

    Subclasses of those modules stay as they are, since they may compute something else.
    """
    # deepcopy takes whatever is in its memo as already copied.
    memo = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    memo |= {id(module): Leaf(module) for module in model.modules() if type(module) in SPARSE_MODULES}
    return copy.deepcopy(model, memo)
