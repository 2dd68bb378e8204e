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
from torch.utils._sympy.functions import FloorDiv

from .patching import Patches
from .source import answer_that_passes, is_asked_by_model, own_line

#: What the sizes of the arguments are taken to exceed, in a question that is also about them.
_LARGE = 1 << 20

#: They give a Python bool.
_COMPARISONS = (torch.Tensor.__bool__, torch.equal, torch.Tensor.equal, torch.allclose, torch.Tensor.allclose)


class DataQuestions(torch.overrides.TorchFunctionMode):
    """Any other branch on a tensor's value, as in `if x.any():`, still fails."""

    def __init__(self, patches: Patches) -> None:
        super().__init__()
        #: The sizes in the shapes so far, and their symbols.
        self.sizes: set[Any] = set()
        #: Likewise, among the arguments of the op that is being traced. None between ops.
        self.arguments: set[Any] | None = None
        #: The model's own lines that were told that a size is more than 1.
        self.branches: dict[str, None] = {}
        self.original = SymNode.guard_bool
        patches.replace(SymNode, "guard_bool", self._guard_bool)
        # It compares a mask with the causal one, only to pass a hint beside that mask.
        patches.replace(transformer, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal))

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _COMPARISONS and (answer := answer_that_passes()) is not None:
            return answer
        self.arguments = _sizes_in([*args, *(kwargs or {}).values()])
        try:
            result = function(*args, **kwargs or {})
        finally:
            self.arguments = None
        for tensor in filter(torch.is_tensor, result if isinstance(result, tuple | list) else [result]):
            self.sizes |= _sizes_in(tensor.shape)
        return result

    def _guard_bool(self, node: Any, file: str, line: int) -> bool:
        try:
            return bool(self.original(node, file, line))
        except GuardOnDataDependentSymNode:
            symbols = node.expr.free_symbols
            is_equality = isinstance(node.expr, sympy.Eq)
            # A size such as that of x[mask].view(-1, 6) is a quotient, whose dividend being 2 would settle nothing.
            quotients = {size for size in node.expr.atoms(FloorDiv) & self.sizes if _is_from_data(size)}
            settled = node.expr.xreplace({size: _at_least_two(size) for size in symbols | quotients})
            if settled in (sympy.true, sympy.false) and symbols <= self.sizes | (self.arguments or set()):
                is_own = self.arguments is None and is_asked_by_model()
                if is_own and answer_that_passes(is_equality=is_equality) is None:
                    self.branches[own_line()] = None
                return bool(settled)
            if (answer := answer_that_passes(is_equality=is_equality)) is None:
                raise
            return answer


def _is_from_data(size: Any) -> bool:
    """PyTorch's name for a size of an argument begins with s."""
    return not all(symbol.name.startswith("s") for symbol in size.free_symbols)


def _at_least_two(size: Any) -> Any:
    """A batch size is a quotient of a size of an argument, which must so be larger."""
    return sympy.Dummy(integer=True, nonnegative=True) + (2 if _is_from_data(size) else _LARGE)


def _sizes_in(item: Any) -> set[Any]:
    if isinstance(item, torch.SymInt):
        return {item.node.expr, *item.node.expr.free_symbols}
    return set().union(*map(_sizes_in, item)) if isinstance(item, tuple | list) else set()
