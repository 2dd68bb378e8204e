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


def _embedding_bag(input: torch.Tensor, weight: torch.Tensor, **options: Any) -> Any:
    """With `max_norm`, pools a table of the shortened rows."""
    if options["max_norm"] is None or options["padding_idx"] is not None:
        return NotImplemented
    rows = _embedding(input.flatten(), weight, None, options["max_norm"], options["norm_type"])
    places = torch.arange(input.numel(), dtype=input.dtype, device=input.device).view_as(input)
    return functional.embedding_bag(places, rows, **options | {"max_norm": None})


def _checked_embedding_bag(input: torch.Tensor, weight: torch.Tensor, **options: Any) -> Any:
    """PyTorch's kernel trusts the offsets, which a cut of the example may have left empty or out of order."""
    offsets = options["offsets"]
    if offsets is not None and (offsets.diff().lt(0).any() or (offsets.numel() == 0 and input.numel() > 0)):
        raise ValueError("the offsets of an EmbeddingBag are empty, or they fall")
    return _embedding_bag(input, weight, **options)


def _pool_whole_axis(reduce: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """For `max_pool1d(x, x.size(2))`, whose window PyTorch takes only as a plain number."""

    def pool(input: torch.Tensor, kernel_size: Any, *args: Any, **options: Any) -> Any:
        is_whole = isinstance(kernel_size, torch.SymInt) and str(kernel_size) == str(input.size(-1))
        is_plain = not args and not options.get("padding") and not options.get("return_indices")
        return reduce(input, -1, keepdim=True) if is_whole and is_plain else NotImplemented

    return pool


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


def _assign_data(tensor: torch.Tensor, _data: torch.Tensor) -> Any:
    """A trace misses it. For a weight that is harmless if the check passes, as when it is normalised once more."""
    if not isinstance(tensor, torch.nn.Parameter):
        raise TypeError("a trace misses an assignment to .data; assign to the variable itself, or use copy_()")
    return NotImplemented


#: These leave the tables alone.
FOR_CHECKING: dict[Any, Callable[..., Any]] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _checked_embedding_bag,
}

#: A trace loses track of `x.data`, and those after it would fix the sizes of their arguments.
FOR_TRACING: dict[Any, Callable[..., Any]] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
    torch.Tensor.data.__get__: torch.Tensor.detach,
    torch.Tensor.data.__set__: _assign_data,
    torch.take_along_dim: _take_along_dim,
    torch.Tensor.take_along_dim: _take_along_dim,
    torch.Tensor.fill_diagonal_: _fill_diagonal,
    functional.max_pool1d: _pool_whole_axis(torch.amax),
    functional.avg_pool1d: _pool_whole_axis(torch.mean),
}
