"""Two custom ops that are only ever traced. Each is one node, which the importer reads as a module or as an op.

A node says the types of its own results. They can then have the sizes of the model's other tensors, where the leaf
contract would give sizes that PyTorch cannot relate to anything.
"""

# mypy: disable-error-code="import-not-found"

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .trees import tree_of


class FromData(NamedTuple):
    """A size that depends on the data. Those with one number are equal."""

    number: int = 0


Result = tuple[torch.dtype, Sequence[Any]]


def _make_results(*arguments: Any) -> list[torch.Tensor]:
    *_, tensors, sizes, types = arguments
    device = next((tensor.device for tensor in tensors if tensor is not None), "cpu")
    unknown: dict[int, Any] = {}
    known = iter(sizes)

    def size_at(number: int | None) -> Any:
        if number is not None and number not in unknown:
            unknown[number] = torch.library.get_ctx().new_dynamic_size()
        return next(known) if number is None else unknown[number]

    return [
        torch.empty(list(map(size_at, axes)), dtype=getattr(torch, dtype), device=device)
        for dtype, axes in json.loads(types)
    ]


def _refuse_to_run(*_arguments: Any) -> list[torch.Tensor]:
    raise RuntimeError("this op only stands for one of jagrec's in a trace")


def _define(name: str, parameters: str) -> Any:
    schema = f"({parameters}, SymInt[] sizes, str types) -> Tensor[]"
    op = torch.library.custom_op(f"jagrec::{name}", _refuse_to_run, mutates_args=(), schema=schema)
    op.register_fake(_make_results)
    return op


_module = _define("module", "str metadata, str input_spec, Tensor[] parameters, Tensor?[] slots")
_op = _define("op", "str op, str attributes, Tensor?[] operands")


def _describe(results: Sequence[Result]) -> tuple[list[Any], str]:
    sizes = [size for _, shape in results for size in shape if not isinstance(size, FromData)]
    types = [
        (str(dtype).removeprefix("torch."), [size.number if isinstance(size, FromData) else None for size in shape])
        for dtype, shape in results
    ]
    return sizes, json.dumps(types)


def call_module(
    metadata: Mapping[str, Any], argument: Any, parameters: Sequence[torch.Tensor], results: Sequence[Result]
) -> list[torch.Tensor]:
    """The leaves of what jagrec's module gives. `parameters` are in the order that it has them."""
    tree = tree_of((argument,))
    spec, slots = json.dumps({"treespec": tree.treespec()}), [leaf.value for leaf in tree.leaves()]
    return list(_module(json.dumps(metadata), spec, list(parameters), slots, *_describe(results)))


def call_op(
    name: str, attributes: Any, operands: Sequence[torch.Tensor | None], results: Sequence[Result]
) -> list[torch.Tensor]:
    """An op of docs/op-reference.md. Results that are absent are left out."""
    return list(_op(name, json.dumps(attributes), list(operands), *_describe(results)))
