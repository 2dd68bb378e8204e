"""Times a peer without Python's share, which favours it."""

# mypy: disable-error-code="import-not-found"

import statistics
from collections.abc import Callable
from itertools import count

import torch

ROUNDS = 15
HEAD_START_CYCLES = 20_000_000


def device_seconds(work: Callable[[int], object], calls: int = 20, prepare: Callable[[], object] = lambda: 0) -> float:
    """The median time of `work(turn)`. The GPU is kept busy while calls are queued, so it never waits for Python."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    turns = count()
    times = []
    was_kept_waiting = []
    for _ in range(1 + ROUNDS):
        prepare()
        torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        for _ in range(calls):
            work(next(turns))
        was_kept_waiting.append(start.query())
        stop.record()
        stop.synchronize()
        times.append(float(start.elapsed_time(stop)) / 1e3 / calls)
    if statistics.mode(was_kept_waiting):
        print("The next case's time may include some of Python's.")
    return statistics.median(times[1:])


def graph_seconds(work: Callable[[], object]) -> float:
    """The median time of one replay of `work`, captured as a CUDA graph, on an idle GPU."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(1 + ROUNDS):
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(float(start.elapsed_time(stop)) / 1e3)
    return statistics.median(times[1:])


def report(case: str, peer: str, seconds: float) -> None:
    print(f"{case:44} {seconds * 1e6:11.1f} {peer}", flush=True)
