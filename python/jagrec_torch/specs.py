"""Trees to and from jagrec's serialised specs: torch's own, with which slots hold tensors beside it."""

# mypy: disable-error-code="import-not-found"

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torchrec import JaggedTensor, KeyedJaggedTensor


def check_inverse_keys(tree: object) -> None:
    """Flattening drops the keys of a batch's inverse indices, so raises ValueError unless they are the batch's own."""
    for batch in pytree.tree_leaves(tree, is_leaf=lambda node: isinstance(node, KeyedJaggedTensor)):
        inverse = batch.inverse_indices_or_none() if isinstance(batch, KeyedJaggedTensor) else None
        if inverse is not None and inverse[0] != batch.keys():
            raise ValueError(f"expected inverse indices for the batch's keys {batch.keys()}, got {inverse[0]}")


def flatten(tree: object) -> tuple[list[torch.Tensor | None], str]:
    """The tree's slots, the empty ones included, and its spec."""
    check_inverse_keys(tree)
    slots, treespec = pytree.tree_flatten(tree)
    present = [slot is not None for slot in slots]
    return slots, json.dumps({"treespec": json.loads(pytree.treespec_dumps(treespec)), "present": present})


def unflatten(tensors: Iterable[torch.Tensor], spec: str) -> Any:
    """The tree that has `tensors` in the slots that are present."""
    stored, remaining = json.loads(spec), iter(tensors)
    slots = [next(remaining) if is_present else None for is_present in stored["present"]]
    tree = pytree.tree_unflatten(slots, pytree.treespec_loads(json.dumps(stored["treespec"])))
    for jagged in pytree.tree_leaves(tree, is_leaf=lambda node: isinstance(node, JaggedTensor | KeyedJaggedTensor)):
        if isinstance(jagged, JaggedTensor | KeyedJaggedTensor) and jagged.offsets_or_none() is not None:
            torch._check(jagged.offsets().size(0) >= 1)  # Or a trace cannot take their differences, for lengths().
    return tree
