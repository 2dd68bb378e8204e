"""Answers the question that most often stops torch.export: whether a size that depends on the data is 0 or 1.

Ops ask that to choose a shortcut, and give the same result without it. PyTorch assumes as much of a batch size.
"""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .patching import Patches

#: A question is answered only if the answer is the same for sizes of both.
_SMALL, _LARGE = 2, 1 << 20


class OrdinarySizes(torch.overrides.TorchFunctionMode):
    """Only sizes of tensors are taken to be ordinary. A branch on a tensor's value, as in `if x.any()`, still fails."""

    def __init__(self, patches: Patches) -> None:
        super().__init__()
        #: The symbols in the shapes so far, and those among the arguments of the op that is being traced.
        self.sizes: set[Any] = set()
        self.arguments: set[Any] = set()
        self.original = SymNode.guard_bool
        patches.replace(SymNode, "guard_bool", self._guard_bool)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.arguments = _symbols_in([*args, *(kwargs or {}).values()])
        try:
            result = function(*args, **kwargs or {})
        finally:
            self.arguments = set()
        for tensor in filter(torch.is_tensor, result if isinstance(result, tuple | list) else [result]):
            self.sizes |= _symbols_in(tensor.shape)
        return result

    def _guard_bool(self, node: Any, file: str, line: int) -> bool:
        try:
            return bool(self.original(node, file, line))
        except GuardOnDataDependentSymNode:
            symbols = node.expr.free_symbols
            answers = {node.expr.subs(dict.fromkeys(symbols, size)) for size in (_SMALL, _LARGE)}
            if len(answers) > 1 or not symbols <= self.sizes | self.arguments:
                raise
            return bool(answers.pop())


def _symbols_in(item: Any) -> set[Any]:
    if isinstance(item, torch.SymInt):
        return set(item.node.expr.free_symbols)
    return set().union(*map(_symbols_in, item)) if isinstance(item, tuple | list) else set()
