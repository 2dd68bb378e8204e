"""Makes exported programs whose sparse modules are leaves, and finds those leaves."""

# mypy: disable-error-code="import-not-found"

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental import _config as tracing_config
from torch.utils import _pytree as pytree
from torchrec import JaggedTensor, KeyedJaggedTensor

from . import specs
from .leaves import with_leaves

# A program checks its guards only if it has its example, which a saved one must therefore be able to load.
torch.serialization.add_safe_globals([JaggedTensor, KeyedJaggedTensor])


def export(model: torch.nn.Module, *arguments: object) -> ExportedProgram:
    """torch.export of `with_leaves(model)`, for any number of samples, bags and ids.

    The program's `module()` raises AssertionError for a call that fills a slot which `arguments` leave empty.
    """
    specs.check_inverse_keys(arguments)
    # Otherwise PyTorch takes a free size to be at least 2, and asserts that of the leaves' outputs.
    with tracing_config.patch(backed_size_oblivious=True):
        program = torch.export.export(with_leaves(model), arguments, dynamic_shapes=_free_sizes(arguments))
    # PyTorch has no public way to add a guard. These are saved with the program, as its own are.
    program._guards_code += _empty_slot_guards(arguments)
    return program


def _empty_slot_guards(arguments: object) -> list[str]:
    """PyTorch would ignore what a later call put there. Lengths and offsets say the same, so one may be added."""
    slots, _spec = pytree.tree_flatten_with_path(arguments)
    return [
        f"L['flat_args'][{number}] is None"
        for number, (path, slot) in enumerate(slots)
        if slot is None and path[-1] not in (pytree.GetAttrKey("_lengths"), pytree.GetAttrKey("_offsets"))
    ]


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
