"""Answers the questions about data that would stop torch.export, where no result depends on the answer.

An op asks whether a size is 0 or 1 to choose a shortcut, and gives the same without it. A model asks about its inputs
to validate them.
"""

# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any

from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.modules import transformer

from .patching import Patches
from .source import answer_that_passes

#: What the sizes of the arguments are taken to exceed, in a question that is also about them.
_LARGE = 1 << 20

#: They give a Python bool.
_COMPARISONS = (torch.Tensor.__bool__, torch.equal, torch.Tensor.equal, torch.allclose, torch.Tensor.allclose)


class DataQuestions(torch.overrides.TorchFunctionMode):
    """Any other branch on a tensor's value, as in `if x.any():`, still fails."""

    def __init__(self, patches: Patches) -> None:
        super().__init__()
        #: The symbols in the shapes so far, and those among the arguments of the op that is being traced.
        self.sizes: set[Any] = set()
        self.arguments: set[Any] = set()
        self.original = SymNode.guard_bool
        patches.replace(SymNode, "guard_bool", self._guard_bool)
        # It compares a mask with the causal one, only to pass a hint beside that mask.
        patches.replace(transformer, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal))

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _COMPARISONS and (answer := answer_that_passes()) is not None:
            return answer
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
            settled = node.expr.xreplace({symbol: _at_least_two(symbol) for symbol in symbols})
            if settled in (sympy.true, sympy.false) and symbols <= self.sizes | self.arguments:
                return bool(settled)
            if (answer := answer_that_passes(is_equality=isinstance(node.expr, sympy.Eq))) is None:
                raise
            return answer


def _at_least_two(symbol: Any) -> Any:
    """PyTorch's name for a size of an argument begins with s. A batch size is a quotient of one."""
    return sympy.Dummy(integer=True, nonnegative=True) + (_LARGE if symbol.name.startswith("s") else 2)


def _symbols_in(item: Any) -> set[Any]:
    if isinstance(item, torch.SymInt):
        return set(item.node.expr.free_symbols)
    return set().union(*map(_symbols_in, item)) if isinstance(item, tuple | list) else set()
