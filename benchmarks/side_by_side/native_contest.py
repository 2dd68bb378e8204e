"""The parts of a contest that need the `native` module."""

# mypy: disable-error-code="import-not-found"

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import native
import torch


@dataclass
class Peer:
    """A contender in Python. `written` and `unread` pick tensors out of what `run` returns."""

    run: Callable[[int], Any]
    written: Callable[[Any], Sequence[torch.Tensor]] = lambda _: []
    unread: Callable[[Any], Sequence[torch.Tensor]] = lambda _: []
    prepare: Callable[[int], None] = lambda _: None
    last: Any = None

    def time(self, turn: int) -> float:
        self.prepare(turn)
        start = time.perf_counter()
        self.last = self.run(turn)
        running = time.perf_counter() - start
        spans = [(tensor.data_ptr(), tensor.nbytes) for tensor in self.written(self.last)]
        return running + float(native.seconds_to_read(spans))

    def results(self) -> list[Any]:
        return [tensor.detach().numpy() for tensor in (*self.written(self.last), *self.unread(self.last))]


def cpu_of(threads: int, bf16: bool = False) -> Any:
    """Sets PyTorch's threads, and returns jagrec's backend with as many."""
    torch.set_num_threads(threads)
    return native.Cpu(threads, bf16)
