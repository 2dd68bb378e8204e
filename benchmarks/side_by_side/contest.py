"""Times contenders against each other."""

# mypy: disable-error-code="import-not-found"

import itertools
import statistics
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

THREADS = (1, 2)
IDS = ("zipf", "uniform")

# Shared, so that no contender finds in cache the rows of a batch that another has just read.
next_turn = itertools.count().__next__


class Contender(Protocol):
    def time(self, turn: int) -> float:
        """Runs on the input of that turn, reads what it wrote, and returns the seconds that both took."""

    def results(self) -> list[Any]:
        """The arrays of the last run."""


AnyContender = TypeVar("AnyContender", bound=Contender)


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
    details: Mapping[str, float | str] = field(default_factory=dict)
    """More fields for its JSON."""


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


def _others_are_running() -> bool:
    """Whether any other thread of this process is."""
    for thread in Path("/proc/self/task").iterdir():
        try:
            state = (thread / "stat").read_text().rpartition(")")[2].split()[0]
        except OSError:  # It has ended.
            continue
        if state == "R" and int(thread.name) != threading.get_native_id():
            return True
    return False


def _wait_for_quiet() -> None:
    """A runtime's threads spin after a job, and ONNX Runtime's do so for tens of milliseconds."""
    deadline = time.perf_counter() + 5
    time.sleep(0.002)
    while _others_are_running():
        if time.perf_counter() > deadline:
            raise RuntimeError("a contender's threads are still spinning after 5 seconds")
        time.sleep(0.002)


def burst(contender: Contender, seconds: float, least_runs: int) -> list[float]:
    """Times a run of runs, once the last contender's threads are asleep and this one's caches are warm."""
    _wait_for_quiet()
    warm_at = time.perf_counter() + seconds / 4
    while True:
        contender.time(next_turn())
        if time.perf_counter() >= warm_at:
            break
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < least_runs or time.perf_counter() < end:
        samples.append(contender.time(next_turn()))
    return samples


def fastest(settings: Sequence[AnyContender]) -> AnyContender:
    if len(settings) == 1:
        return settings[0]

    def one_round(among: Sequence[Contender]) -> list[float]:
        return [statistics.median(burst(setting, 0.008, 1)) for setting in among]

    first = one_round(settings)
    hopeful = [setting for setting, seconds in zip(settings, first, strict=True) if seconds < 3 * min(first)]
    return hopeful[int(np.argmin(np.median([one_round(hopeful) for _ in range(3)], axis=0)))]


def take_turns(contenders: Sequence[Contender], rounds: int, least_runs: int) -> list[list[list[float]]]:
    """For each contender, its samples in each round."""
    by_round = [[burst(contender, 0.02, least_runs) for contender in contenders] for _ in range(rounds)]
    return [list(bursts) for bursts in zip(*by_round, strict=True)]


def compare(
    setting: Setting, ours: Contender, baselines: Mapping[str, Sequence[Contender]], rounds: int = 11
) -> list[Row]:
    """Each baseline gets its fastest setting. Medians, within a round and then of the rounds, drop preempted runs."""
    contenders = [ours, *map(fastest, baselines.values())]
    mine, *others = [np.array([np.median(samples) for samples in own]) for own in take_turns(contenders, rounds, 1)]
    return [
        Row(setting, name, float(np.median(theirs / mine)), float(np.median(mine)))
        for name, theirs in zip(baselines, others, strict=True)
    ]
