"""Runs torch.export on an unchanged model, with every batch size and bag length free."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

import functools
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental import _config as tracing_config
from torch.fx.experimental.sym_node import SymNode

from .._error import Error
from . import packed, rewrites, symbolic
from .example import Example
from .guards import DataQuestions
from .patching import Patches
from .source import own_line
from .trees import Node, tree_of
from .views import Views
from .weights import Sources

#: What the wrapper puts before every path of the model's.
PREFIX = "model."

#: A size for a trace to work with, where the example's is 0 or 1 and PyTorch would take it for a special case.
_ORDINARY_SIZE = 3


class _Wrapper(torch.nn.Module):
    """Takes and gives flat tuples, so that PyTorch need not know the model's own types."""

    def __init__(self, model: torch.nn.Module, call: Any) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def run(self, *leaves: Any) -> tuple[Any, ...]:
        return tuple(self.call(self.model, leaves))

    # PyTorch takes the line of any function named forward for the source of an op.
    forward = run


class Trace:
    """An ExportedProgram of the model, and what the importer must know of the wrapper around it."""

    def __init__(self, model: torch.nn.Module, example: Example, free_axes: Mapping[str, Sequence[int]]) -> None:
        self.model = model
        self.example = example.cut([0] * _ORDINARY_SIZE) if example.samples == 1 else example
        self.inputs = tree_of(self.example.arguments, normalize=True)
        self.result = tree_of(None)
        self.sources: Sources = {}
        #: By a free size's value in the example, the line that first made a plain number of it.
        self.fixed_at: dict[int, str] = {}
        #: The lines that branch on a size that depends on the data.
        self.branches: list[str] = []
        self.free_axes = self._choose_free_axes(free_axes)
        try:
            self.program = self._export(frees_conversions=False)
        except Exception as first:
            try:
                self.program = self._export(frees_conversions=True)
            except Error:
                raise
            except Exception as second:
                # The second try may break on what it changes itself, and then the first says more.
                raise _explain(first if isinstance(second, TypeError) else second) from second

    def description(self) -> str:
        """For extra/jagrec.json."""
        arguments = tree_of((tuple(self.example.arguments.values()), {}))
        signature = {
            "in_spec": json.dumps(arguments.treespec()),
            "out_spec": json.dumps(self.result.treespec()),
            "forward_arg_names": list(self.example.arguments),
        }
        return json.dumps({"prefix": PREFIX, "signature": signature})

    def _choose_free_axes(self, asked: Mapping[str, Sequence[int]]) -> dict[str, dict[int, bool]]:
        """For each leaf's path, its free axes, and whether the model must leave each free."""
        free: dict[str, dict[int, bool]] = {}
        is_batch_first = self.example.samples in map(self.example.size_of, self.example.parts)
        for part in self.example.parts:
            if part.is_jagged:
                values, weights, _, offsets, *variable = part.leaves()
                free |= {values.path: {0: True}, weights.path: {0: True}}
                if self.example.size_of(part) > 1:
                    free[offsets.path] = {0: True}
                free |= {inverse.path: {1: True} for inverse in variable[1:]}
            elif (axis := self.example.batch_axis(part)) is not None:
                free[part.path] = {axis: axis == 0} if is_batch_first else {0: False, axis: False}
            elif part.value.dim() > 0 and part.value.size(0) != 1:
                free[part.path] = {0: False}
        tensors = {part.path: part.value for part in self.example.parts if not part.is_jagged}
        for path, axes in asked.items():
            if path not in tensors or not all(-tensors[path].dim() <= axis < tensors[path].dim() for axis in axes):
                raise Error(f'export: free_axes: expected axes of one of {list(tensors)}, got {axes} of "{path}"')
            free.setdefault(path, {}).update({axis % tensors[path].dim(): True for axis in axes})
        return free

    def _export(self, *, frees_conversions: bool) -> Any:
        leaves = self.inputs.leaves()
        axes = [self.free_axes.get(leaf.path, {}) if torch.is_tensor(leaf.value) else {} for leaf in leaves]
        shapes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) or None for each in axes)
        values = tuple(map(_stand_in_for, leaves, axes))
        # Without that setting, PyTorch takes a free size to be at least 2.
        with Patches() as patches, tracing_config.patch(backed_size_oblivious=True):
            views = Views()
            self._patch(patches, views, frees_conversions)
            wrapper = _Wrapper(self.model, functools.partial(self._call, views))
            program = torch.export.export(wrapper, values, dynamic_shapes=(shapes,))

        placeholders = program.graph.find_nodes(op="placeholder")[-len(leaves) :]
        for leaf, placeholder, free in zip(leaves, placeholders, axes, strict=True):
            for axis in (axis for axis, is_required in free.items() if is_required):
                size = placeholder.meta["val"].size(axis)
                if isinstance(size, int) or str(size).isdigit():
                    raise self._fixed_size_error(leaf.path, axis, size, frees_conversions)
        return program

    def _patch(self, patches: Patches, views: Views, frees_conversions: bool) -> None:
        namespaces = symbolic.namespaces_of(self.model)
        symbolic.free_len(patches, namespaces)
        packed.keep_sequences_padded(patches, namespaces)
        if frees_conversions:
            symbolic.free_conversions(patches, namespaces)
            patches.replace(SymNode, "guard_int", self._note_fixing)
        if "torchrec" in sys.modules:
            from . import managed_collision, quantized, sparse_modules, sparse_types

            sparse_types.replace_methods(patches, views)
            symbolic.replace_everywhere(
                patches, namespaces, torch.nn.utils.rnn, "pad_sequence", sparse_types.pad_sequence
            )
            sparse_modules.replace_forwards(patches)
            quantized.replace_collections(patches, self.model, self.sources)
            managed_collision.replace_maps(patches, self.model, self.sources)

    def _call(self, views: Views, model: torch.nn.Module, leaves: Sequence[Any]) -> list[Any]:
        by_path = {leaf.path: value for leaf, value in zip(self.inputs.leaves(), leaves, strict=True)}
        for part in (part for part in self.example.parts if part.is_jagged):
            from .sparse_types import lengths_dtype, lengths_from

            _, _, lengths, offsets, *_ = part.leaves()
            by_path[lengths.path] = lengths_from(by_path[offsets.path], lengths_dtype(part.value))
        with Patches() as patches, DataQuestions(patches) as asked, views, rewrites.Rewriting(rewrites.FOR_TRACING):
            self.result = tree_of(self.example.call(model, self.inputs.rebuild(iter(by_path.values()))), "result")
        self.branches = list(asked.branches)
        return [leaf.value for leaf in self.result.leaves()]

    def _note_fixing(self, size: Any, *_place: Any) -> Any:
        if size.expr.free_symbols and size.hint is not None:
            self.fixed_at.setdefault(int(size.hint), own_line())
        return NotImplemented

    def _fixed_size_error(self, path: str, axis: int, size: Any, is_final: bool) -> Exception:
        message = (
            f"export: the model fixes axis {axis} of {path} at {size}, so it would serve no other size. It may loop "
            f"over that axis, make a Python number of its size, or combine it with a tensor of a fixed size"
        )
        line = self.fixed_at.get(int(size)) or next(iter(self.fixed_at.values()), "")
        return (Error if is_final else ValueError)(message + (f"\n  at {line}" if line else ""))


def _stand_in_for(leaf: Node, free_axes: Mapping[int, bool]) -> Any:
    """A trace reads no elements. Each leaf gets a tensor of its own, or PyTorch would take two for one input."""
    if not torch.is_tensor(leaf.value):
        return leaf.value
    sizes = [_ORDINARY_SIZE if size < 2 and axis in free_axes else size for axis, size in enumerate(leaf.value.shape)]
    return leaf.value.new_zeros(sizes, requires_grad=False)


def _explain(error: Exception) -> Error:
    """PyTorch's own message runs to pages, and stays attached as the cause."""
    reason = str(error).strip().partition("\n")[0]
    if "data-dependent" in reason:
        reason = f"the model branches or loops on its data, which a graph cannot ({reason[:200]})"
    line = own_line(error)
    place = f"\n  at {line}" if line else ""
    return Error(f"export: PyTorch cannot trace the model: {type(error).__name__}: {reason}{place}")
