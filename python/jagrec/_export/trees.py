"""Takes a model's arguments and results apart, and describes them in the format of torch's `treespec_dumps`.

PyTorch's own pytrees would do for the types that are registered with them, but a user's dataclass is not.
"""

# mypy: disable-error-code="import-not-found"

import copy
import dataclasses
import json
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._error import Error
from .._values import kind_of

_JAGGED_TYPE = "torchrec.sparse.jagged_tensor."
_SCALARS = (torch.Tensor, bool, int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclasses.dataclass
class Node:
    """A container and its children, or with no `kind` a leaf: a tensor, None or a Python scalar."""

    path: str
    value: Any
    kind: str | None = None
    context: Any = None
    children: Sequence["Node"] = ()
    #: Makes such a container from other children.
    make: Callable[[list[Any]], Any] = list

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def leaves(self) -> list["Node"]:
        return [node for node in self.walk() if node.kind is None]

    def rebuild(self, leaves: Iterator[Any]) -> Any:
        return next(leaves) if self.kind is None else self.make([child.rebuild(leaves) for child in self.children])

    @property
    def is_jagged(self) -> bool:
        return self.kind is not None and self.kind.startswith(_JAGGED_TYPE)

    def treespec(self) -> list[Any]:
        def describe(node: Node) -> dict[str, Any]:
            context = None if node.kind is None else json.dumps(node.context)
            return {"type": node.kind, "context": context, "children_spec": list(map(describe, node.children))}

        return [1, describe(self)]


def tree_of(
    value: Any, path: str = "", *, normalize: bool = False, is_leaf: Callable[[Any], bool] = torch.is_tensor
) -> Node:
    """With `normalize`, a jagged type gives int64 offsets and no lengths, whichever it holds."""

    def branch(kind: str, context: Any, items: Mapping[Any, Any], make: Callable[[list[Any]], Any]) -> Node:
        prefix = f"{path}." if path else ""
        children = [
            tree_of(item, f"{prefix}{name}", normalize=normalize, is_leaf=is_leaf) for name, item in items.items()
        ]
        return Node(path, value, kind, context, children, make)

    def record(fields: Mapping[str, Any], make: Callable[[list[Any]], Any]) -> Node:
        return branch("record", [list(fields), []], fields, make)

    if value is None or isinstance(value, _SCALARS) or is_leaf(value):
        return Node(path, value)
    kind = kind_of(value)
    if kind == "KeyedTensor":
        if value.key_dim() != 1:
            raise Error(f"export: at {path}, expected a KeyedTensor with a key_dim of 1, got {value.key_dim()}")
        layout = [list(value.keys()), list(value.length_per_key())]
        return branch(kind, layout, {"values": value.values()}, lambda items: type(value)(*layout, items[0]))
    if kind is not None:
        keys = list(value.keys()) if kind == "KeyedJaggedTensor" else None
        slots = _slots_of(value, keys, normalize)
        return branch(_JAGGED_TYPE + kind, keys, slots, lambda items: _make_jagged(type(value), keys, *items))
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return record(value._asdict(), lambda items: type(value)(*items))
    if isinstance(value, tuple) and hasattr(value, "n_fields"):  # What torch.topk and its kin return.
        return record(dict(zip(type(value).__match_args__, value, strict=True)), type(value))  # type: ignore[attr-defined]
    if isinstance(value, tuple | list):
        builtin = tuple if isinstance(value, tuple) else list
        return branch(f"builtins.{builtin.__name__}", None, dict(enumerate(value)), builtin)
    if isinstance(value, Mapping):
        return branch("builtins.dict", list(map(str, value.keys())), value, lambda items: _with_entries(value, items))
    if hasattr(value, "__dict__") and not isinstance(value, type | types.FunctionType | torch.nn.Module):
        fields = {name: item for name, item in vars(value).items() if _holds_tensors(item)}
        if fields:
            return record(fields, lambda items: _with_fields(value, dict(zip(fields, items, strict=True))))
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return record(fields, lambda items: _with_fields(value, dict(zip(fields, items, strict=True))))
    raise Error(f"export: at {path or 'the top'}, expected tensors or containers of them, got {type(value).__name__}")


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    tree = tree_of(value)
    return tree.rebuild(change(each.value) if torch.is_tensor(each.value) else each.value for each in tree.leaves())


def _holds_tensors(value: Any) -> bool:
    """An object's other attributes stay as they are in the example, and are no part of a request."""
    try:
        return any(torch.is_tensor(leaf.value) for leaf in tree_of(value).leaves())
    except (Error, RecursionError):
        return False


def _with_entries(mapping: Any, items: list[Any]) -> Any:
    changed = copy.copy(mapping) if isinstance(mapping, dict) else {}
    for key, item in zip(mapping.keys(), items, strict=True):
        changed[key] = item
    return changed


def _with_fields(record: Any, fields: Mapping[str, Any]) -> Any:
    changed = copy.copy(record)
    for name, item in fields.items():
        object.__setattr__(changed, name, item)  # It may be frozen.
    return changed


def _slots_of(batch: Any, keys: list[str] | None, normalize: bool) -> dict[str, Any]:
    """TorchRec's, in its order. It computes nothing that the batch would cache."""
    lengths, offsets = batch.lengths_or_none(), batch.offsets_or_none()
    if normalize:
        if offsets is None:
            offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
        lengths, offsets = None, offsets.long()
    slots = {"values": batch.values(), "weights": batch.weights_or_none(), "lengths": lengths, "offsets": offsets}
    if keys is None:
        return slots
    strides = batch._stride_per_key_per_rank  # Its accessor reads the elements, which a trace does not have.
    inverse = batch.inverse_indices_or_none()
    if inverse is not None:
        names, inverse = inverse
        if list(names) != keys:
            inverse = torch.stack([inverse[names.index(key)] for key in keys])
    if normalize:
        strides, inverse = (None if each is None else each.long() for each in (strides, inverse))
    return slots | {"stride_per_key_per_rank": strides, "inverse_indices": inverse}


def _make_jagged(kind: Any, keys: list[str] | None, *slots: Any) -> Any:
    values, weights, lengths, offsets, *variable = slots
    if keys is None:
        return kind(values=values, weights=weights, lengths=lengths, offsets=offsets)
    strides, inverse = variable
    return kind(
        keys=keys,
        values=values,
        weights=weights,
        lengths=lengths,
        offsets=offsets,
        stride_per_key_per_rank=strides,
        inverse_indices=None if inverse is None else (keys, inverse),
    )
