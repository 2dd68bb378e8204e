"""Swaps the sparse modules of a PyTorch model for calls of the custom op."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

import copy
import json
from typing import Any

from torch import nn

from . import custom_op, specs
from .metadata import SPARSE_MODULES, describe, unsaid_changes


class Leaf(nn.Module):
    """Does what a TorchRec module does, as one node. It shares that module's parameters, under the same paths."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if changes := unsaid_changes(module):
            raise ValueError(f"with_leaves: {changes[0]}")
        self.metadata = json.dumps(describe(module))
        # They are never called, and stay so that a model can read `embeddings[name].weight`.
        for name, child in module.named_children():
            self.add_module(name, child)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            self.register_parameter(name, parameter)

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
