"""Makes exported programs whose sparse modules are leaves, and finds those leaves."""

# mypy: disable-error-code="import-not-found"

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental import _config as tracing_config
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor

from .leaves import with_leaves


def export(model: torch.nn.Module, *arguments: object) -> ExportedProgram:
    """torch.export of `with_leaves(model)`, for any number of samples, bags and ids."""
    # Otherwise PyTorch takes a free size to be at least 2, and asserts that of the leaves' outputs.
    with tracing_config.patch(backed_size_oblivious=True):
        program = torch.export.export(with_leaves(model), arguments, dynamic_shapes=_free_sizes(arguments))
    # Saving would pickle them, and a KeyedJaggedTensor loads only by unrestricted unpickling.
    program.example_inputs = None
    return program


def _free_sizes(arguments: object) -> ShapesCollection:
    """Each tensor's first dimension, except where that counts a variable batch's keys."""
    shapes = ShapesCollection()
    for argument in pytree.tree_leaves(arguments, is_leaf=lambda node: isinstance(node, KeyedJaggedTensor)):
        slots = pytree.tree_leaves(argument)
        if isinstance(argument, KeyedJaggedTensor):
            *slots, _strides, inverse_indices = slots
            if inverse_indices is not None:
                shapes[inverse_indices] = {1: Dim.AUTO}
        for slot in slots:
            if isinstance(slot, torch.Tensor) and slot.dim() > 0:
                shapes[slot] = {0: Dim.AUTO}
    return shapes


def leaf_nodes(program: ExportedProgram) -> list[tuple[str, torch.fx.Node]]:
    """Each call of a Leaf, in order, with the path of the module that it stands for."""
    nodes = program.graph.find_nodes(op="call_function", target=torch.ops.jagrec.leaf.default)
    return [([path for path, _class in node.meta["nn_module_stack"].values()][-1], node) for node in nodes]
