"""From a PyTorch model to a model file. Only this folder imports PyTorch, and not before `export` runs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._error import Error

if TYPE_CHECKING:
    from .exporter import Exporter


@dataclass(frozen=True)
class ExportReport:
    """What `export` wrote, and how it was checked."""

    path: str
    #: The size of the file.
    bytes: int
    #: The batch sizes at which the file was compared with the model.
    checked_sizes: tuple[int, ...]
    #: The largest |jagrec - PyTorch| / (1 + |PyTorch|) among those.
    difference: float


def export(
    model: Any,
    args: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    free_axes: Mapping[str, Sequence[int]] | None = None,
    lowerings: Mapping[Any, Callable[..., Any]] | None = None,
    tolerance: float | None = None,
    reference: bool = True,
    progress: bool = True,
) -> ExportReport:
    """Writes what `model(*args, **kwargs)` computes in eval mode as a file that C++ serves, and checks the file.

    `model` is a `torch.nn.Module`, which is left as it was. `args` is one example, as a tuple. The file takes any batch
    size and any bag lengths. It is compared with the model on the example and on other batches cut from it. If they
    differ, or an op has no lowering, `Error` is raised and `path` is left alone.

    - `free_axes` frees other axes of tensor arguments, by their paths: `{"history": [1], "batch.mask": [1]}`.
    - `lowerings` maps an op of your own, such as `torch.ops.acme.clip.default`, to a function of the same arguments
      that computes it with PyTorch's ops.
    - `tolerance` bounds |jagrec - PyTorch| / (1 + |PyTorch|). It is 1e-4, or 1e-2 if the model has 16-bit floats.
    - With `reference`, the file keeps the example's first samples and their scores, for `verify`. Anyone who has the
      file can read them.
    - With `progress`, writing more than 256 MiB is reported on standard error.
    """
    exporter = make_exporter(model, args, kwargs, free_axes, lowerings, tolerance)
    if not isinstance(path, str | os.PathLike):
        raise Error(f"export: expected a path, got {type(path).__name__}")
    sizes, difference = exporter.write(os.fspath(path), reference, progress)
    return ExportReport(os.fspath(path), os.path.getsize(path), sizes, difference)


def make_exporter(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    free_axes: Mapping[str, Sequence[int]] | None,
    lowerings: Mapping[Any, Callable[..., Any]] | None,
    tolerance: float | None,
) -> "Exporter":
    """Checks these arguments of `export`."""
    try:
        import torch  # type: ignore[import-not-found]
    except ImportError:
        raise Error("export: expected PyTorch, got none; install the extra jagrec[torch]") from None
    if not isinstance(model, torch.nn.Module):
        raise Error(f"export: expected a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(tolerance, int | float | None) or not (tolerance or 0) >= 0:
        raise Error(f"export: tolerance: expected a number of 0 or more, got {tolerance!r}")
    for name, axes in (free_axes or {}).items():
        if not isinstance(axes, Sequence) or not all(isinstance(axis, int) for axis in axes):
            raise Error(f'export: free_axes: expected a list of axes for "{name}", got {axes!r}')
    for op, lowering in (lowerings or {}).items():
        if not (hasattr(op, "overloads") or hasattr(op, "overloadpacket")) or not callable(lowering):
            raise Error(f"export: lowerings: expected an op of torch.ops and a function, got {op!r}: {lowering!r}")

    from .exporter import Exporter

    positional = args if type(args) is tuple else (args,)
    return Exporter(model, positional, kwargs or {}, free_axes or {}, lowerings or {}, tolerance)
