"""The least time that a model's products could take in fp32."""

# mypy: disable-error-code="import-not-found"

import ctypes
import functools
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

from .cache import cached


@functools.cache
def _loop() -> Any:
    source = Path(__file__).with_name("multiply_adds.c")
    command = ["cc", "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", str(source), "-o"]
    library = cached("multiply_adds.so", source, lambda target: subprocess.run([*command, str(target)], check=True))
    loop = ctypes.CDLL(str(library)).multiply_adds
    loop.argtypes = [ctypes.c_long, ctypes.c_float, ctypes.POINTER(ctypes.c_float)]
    loop.restype = ctypes.c_long
    return loop


def multiply_adds_of(model: Any, arguments: tuple[Any, ...]) -> int:
    """In the matrix products of one call."""
    with FlopCounterMode(display=False) as counter:
        model(*arguments)
    return int(counter.get_total_flops()) // 2


@dataclass
class Peak:
    """A contender that does `multiply_adds` at the rate that it measures in each turn, on each of `threads` cores.

    It measures one core. If two threads share a core's units, or slow each other's clock, nothing can reach it.
    """

    multiply_adds: int
    threads: int

    def time(self, turn: int) -> float:
        loop = _loop()
        start = time.perf_counter()
        done = int(loop(500_000, 1e-6, ctypes.c_float()))
        return (time.perf_counter() - start) * self.multiply_adds / (done * self.threads)

    def results(self) -> list[Any]:
        return []
