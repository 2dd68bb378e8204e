"""Keeps a program's weights out of its archive, and streams them from the model into the file."""

# mypy: disable-error-code="import-not-found"

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

from .._arrays import Array
from .._error import Error
from .patching import Patches
from .state import has_elements

#: What gives the real rows of a stand-in, by that one's address.
Sources: TypeAlias = dict[int, Callable[[], Iterator[torch.Tensor]]]

_PIECE_BYTES = 16 << 20
_QUIET_BYTES = 256 << 20


def pieces_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its rows, a few at a time, so that moving or converting one piece never takes much memory."""
    rows = torch.atleast_1d(tensor.detach())
    return iter(rows.split(max(_PIECE_BYTES // max(rows[:1].numel() * rows.element_size(), 1), 1)))


class Weights:
    """The tensors of a program, by their paths in the model."""

    def __init__(self, program: Any, prefix: str, sources: Sources) -> None:
        self.holders = (program.state_dict, program.constants)
        self.readers = {}
        self.sizes = {}
        for name, tensor in (program.state_dict | program.constants).items():
            path = name.removeprefix(prefix)
            if has_elements(tensor):
                self.readers[path] = sources.get(tensor.data_ptr(), functools.partial(pieces_of, tensor))
                self.sizes[path] = tensor.nbytes

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        """Meanwhile the program has them on the meta device, and so saves only their types."""
        with Patches() as patches:
            for holder in self.holders:
                for name, tensor in [entry for entry in holder.items() if torch.is_tensor(entry[1])]:
                    shell = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    is_parameter = isinstance(tensor, torch.nn.Parameter)
                    patches.set_entry(holder, name, torch.nn.Parameter(shell, False) if is_parameter else shell)
            yield

    def streamer(self, paths: list[str], shows_progress: bool) -> Callable[[str], Iterator[Array]]:
        """What gives the bytes of each of those weights. Raises Error unless all have elements."""
        if missing := [path for path in paths if path not in self.readers]:
            raise Error(f"export: expected plain tensors, got sharded, sparse or meta ones: {', '.join(missing)}")
        total = sum(self.sizes[path] for path in paths)
        progress = _Progress(total if shows_progress and total > _QUIET_BYTES else 0)

        def stream(path: str) -> Iterator[Array]:
            for piece in self.readers[path]():
                packed = piece.cpu().contiguous().flatten()
                if packed.numel() > 0:
                    yield packed.view(torch.uint8).numpy()
                progress.add(packed.nbytes)

        return stream


class _Progress:
    """One line that changes on a terminal, and in a log a line for each tenth."""

    def __init__(self, total: int) -> None:
        self.total, self.done, self.shown = total, 0, 0

    def add(self, count: int) -> None:
        self.done += count
        is_terminal = sys.stderr.isatty()
        percent = 100 * self.done // self.total if self.total else 0
        if percent // (1 if is_terminal else 10) > self.shown // (1 if is_terminal else 10):
            self.shown = percent
            line = f"jagrec.export: wrote {self.done / 1e9:.2f} of {self.total / 1e9:.2f} GB of weights ({percent}%)"
            print(line, end="\r" if is_terminal and percent < 100 else "\n", file=sys.stderr, flush=True)
