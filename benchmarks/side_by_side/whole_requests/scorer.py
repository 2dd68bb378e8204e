"""A contender that scores requests from Python, and the check of its scores."""

# mypy: disable-error-code="import-not-found"

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# The most that `error` may be. Scores that ignore the request have an error of 1 or more.
ALLOWED_ERROR = {"fp32": 1e-5, "bf16": 0.05, "int8": 0.2}


@dataclass
class Scorer:
    """`score` takes one of `requests`, whose arrays are already built, and returns an array or a tensor."""

    setting: str
    score: Callable[[Any], Any]
    requests: Sequence[Any]
    last: Any = None

    def time(self, turn: int) -> float:
        request = self.requests[turn % len(self.requests)]
        start = time.perf_counter()
        self.last = self.score(request)
        return time.perf_counter() - start

    def results(self) -> list[Any]:
        return [np.asarray(self.last).copy()]  # A runtime may reuse the memory.

    def error(self, expected: Any) -> float:
        """The root mean square error over all the requests, divided by the standard deviation of their scores."""
        scores = []
        for turn in range(len(self.requests)):
            self.time(turn)
            scores += self.results()
        return float(np.sqrt(np.mean((np.stack(scores).reshape(expected.shape) - expected) ** 2)) / expected.std())
