"""Functions of PyTorch's that a trace cannot follow, written with others that it can."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional


class Rewriting(torch.overrides.TorchFunctionMode):
    """A rewrite may return NotImplemented, to leave a call as it is."""

    def __init__(self, rewrites: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.rewrites = rewrites

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.rewrites[function](*args, **kwargs or {}) if function in self.rewrites else NotImplemented
        return function(*args, **kwargs or {}) if result is NotImplemented else result


def _embedding(
    input: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    *_args: Any,
    **_options: Any,
) -> Any:
    """`max_norm` shortens the table's own rows. This shortens the copies, as PyTorch does those."""
    if max_norm is None:
        return NotImplemented
    rows = functional.embedding(input, weight)
    norms = torch.linalg.vector_norm(rows, norm_type, dim=-1, keepdim=True)
    return torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)


def _take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    if dim is None:
        return input.flatten()[indices.flatten()]
    sizes = list(torch.broadcast_shapes(input.narrow(dim, 0, 1).shape, indices.shape))
    indices = indices.expand(sizes)
    sizes[dim] = input.size(dim)
    return input.expand(sizes).gather(dim, torch.where(indices < 0, indices + sizes[dim], indices))


def _fill_diagonal(matrix: torch.Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if wrap or matrix.dim() != 2:
        return NotImplemented
    rows, columns = (torch.arange(size, device=matrix.device) for size in matrix.shape)
    return matrix.masked_fill_(rows[:, None] == columns, fill_value)


#: For the check too, so that it leaves the weights alone.
WITHOUT_SIDE_EFFECTS: dict[Any, Callable[..., Any]] = {functional.embedding: _embedding}

#: A trace loses track of `x.data`, and the others would fix the sizes of their arguments.
FOR_TRACING = WITHOUT_SIDE_EFFECTS | {
    torch.Tensor.data.__get__: torch.Tensor.detach,
    torch.take_along_dim: _take_along_dim,
    torch.Tensor.take_along_dim: _take_along_dim,
    torch.Tensor.fill_diagonal_: _fill_diagonal,
}
