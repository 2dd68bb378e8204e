"""Times contenders against each other."""

# mypy: disable-error-code="import-not-found"

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import native
import numpy as np
import torch

THREADS = (1, 2)
IDS = ("zipf", "uniform")

# Shared, so that no contender finds in cache the rows of a batch that another has just read.
_turns = itertools.count()


class Contender(Protocol):
    def time(self, turn: int) -> float:
        """Runs on the input of that turn, reads what it wrote, and returns the seconds that both took."""

    def results(self) -> list[Any]:
        """The arrays of the last run."""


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


@dataclass(frozen=True)
class Setting:
    workload: str
    case: str
    format: str | None
    ids: str | None
    threads: int


@dataclass(frozen=True)
class Row:
    setting: Setting
    baseline: str
    ratio: float
    our_seconds: float


def cpu_of(threads: int) -> Any:
    """Sets PyTorch's threads, and returns jagrec's backend with as many."""
    torch.set_num_threads(threads)
    return native.Cpu(threads)


def expect_agreement(ours: Contender, peers: Sequence[Contender], tolerance: float = 1e-5) -> None:
    """Integers must be equal. Floats may differ by `tolerance` times the greatest in their array."""
    ours.time(0)
    for peer in peers:
        peer.time(0)
        for mine, theirs in zip(ours.results(), peer.results(), strict=True):
            error = np.abs(mine.ravel() - theirs.ravel()).max(initial=0)
            allowed = tolerance * np.abs(mine).max(initial=0) if mine.dtype.kind == "f" else 0
            if not error <= allowed:
                raise RuntimeError(f"outputs disagree by {error}, where {allowed} is allowed")


def _burst(contender: Contender, seconds: float, least_runs: int) -> list[float]:
    """Times a run of runs, once the last contender's threads are asleep and this one's caches are warm."""
    time.sleep(0.002)
    warm_at = time.perf_counter() + seconds / 4
    while True:
        contender.time(next(_turns))
        if time.perf_counter() >= warm_at:
            break
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < least_runs or time.perf_counter() < end:
        samples.append(contender.time(next(_turns)))
    return samples


def fastest(settings: Sequence[Contender]) -> Contender:
    if len(settings) == 1:
        return settings[0]

    def one_round(among: Sequence[Contender]) -> list[float]:
        return [statistics.median(_burst(setting, 0.008, 1)) for setting in among]

    first = one_round(settings)
    hopeful = [setting for setting, seconds in zip(settings, first, strict=True) if seconds < 3 * min(first)]
    return hopeful[int(np.argmin(np.median([one_round(hopeful) for _ in range(3)], axis=0)))]


def take_turns(contenders: Sequence[Contender], rounds: int, least_runs: int) -> list[list[list[float]]]:
    """For each contender, its samples in each round."""
    by_round = [[_burst(contender, 0.02, least_runs) for contender in contenders] for _ in range(rounds)]
    return [list(bursts) for bursts in zip(*by_round, strict=True)]


def compare(
    setting: Setting, ours: Contender, baselines: Mapping[str, Sequence[Contender]], rounds: int = 11
) -> list[Row]:
    """Each baseline gets its fastest setting. Medians, within a round and then of the rounds, drop preempted runs."""
    contenders = [ours, *map(fastest, baselines.values())]
    mine, *others = [np.array([np.median(burst) for burst in own]) for own in take_turns(contenders, rounds, 1)]
    return [
        Row(setting, name, float(np.median(theirs / mine)), float(np.median(mine)))
        for name, theirs in zip(baselines, others, strict=True)
    ]
