"""Mapping raw ids to rows, against TorchRec's managed collision."""

# mypy: disable-error-code="import-not-found"

import statistics
from collections.abc import Iterator
from typing import Any

import managed_collision
import native
import torch
from native_contest import Peer, cpu_of
from torchrec import KeyedJaggedTensor

from contest import IDS, THREADS, Contender, Row, Setting, compare, expect_agreement
from lookups import ROTATED_IDS

# TorchRec admits and evicts once in this many steps. jagrec does so on every step.
EVICTION_INTERVALS = (1, 10, 100)
TRAINING_ROUNDS = 3


def _buffers(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(batch.values()), torch.from_numpy(batch.lengths()).int()


def _serving_peer(collection: torch.nn.Module, batches: list[Any]) -> Peer:
    keys = managed_collision.keys_of(collection)
    buffers = [_buffers(batch) for batch in batches]

    def run(turn: int) -> KeyedJaggedTensor:
        values, lengths = buffers[turn % len(buffers)]
        return collection(KeyedJaggedTensor(keys, values, lengths=lengths))

    return Peer(run, lambda rows: [rows.values()])


def measure_serving() -> Iterator[Row]:
    for workload in ("mlperf", "serve32"):
        collections = {"MCH": managed_collision.mch(workload).eval(), "HashZch": managed_collision.hash_zch(workload)}
        for ids in IDS:
            rows = native.batches(workload, ids, native.batch_size(workload), ROTATED_IDS)
            batches = [native.arriving_ids(batch, step) for step, batch in enumerate(rows)]
            peers = {name: _serving_peer(collection, batches) for name, collection in collections.items()}
            for threads in THREADS:
                ours = native.map_serve(workload, batches, cpu_of(threads))
                with torch.inference_mode():
                    expect_agreement(ours, [peers["MCH"]])
                for name, peer in peers.items():
                    setting = Setting("map_serve", f"{workload}, {name}", None, ids, threads)
                    with torch.inference_mode():
                        results = compare(setting, ours, {"torchrec": [peer]}, rounds=7)
                    yield from results


def _training_peer(collection: torch.nn.Module, batches: list[Any]) -> Peer:
    keys = managed_collision.keys_of(collection)
    drawn: list[tuple[torch.Tensor, torch.Tensor]] = []

    def draw(step: int) -> None:
        drawn.append(_buffers(native.arriving_ids(batches[step % len(batches)], step)))

    def run(_: int) -> KeyedJaggedTensor:
        values, lengths = drawn.pop()
        rows = collection(KeyedJaggedTensor(keys, values, lengths=lengths))
        collection.evict()
        return rows

    return Peer(run, lambda rows: [rows.values()], prepare=draw)


def _mean_step(contender: Contender, period: int, steps: int) -> float:
    """Over the `steps` of that period, counting from 0. A median would leave out the steps that evict."""
    return statistics.fmean(contender.time(step + 1) for step in range(period * steps, (period + 1) * steps))


def measure_training() -> Iterator[Row]:
    batches = native.batches("mlperf", "zipf", native.batch_size("mlperf"), ROTATED_IDS)
    for threads in THREADS:
        ours = native.map_train("mlperf", batches, cpu_of(threads))
        peers = {steps: _training_peer(managed_collision.mch("mlperf", steps), batches) for steps in EVICTION_INTERVALS}
        mine = []
        ratios: dict[int, list[float]] = {steps: [] for steps in peers}
        for period in range(TRAINING_ROUNDS):
            mine.append(_mean_step(ours, period, max(EVICTION_INTERVALS)))
            for steps, peer in peers.items():
                ratios[steps].append(_mean_step(peer, period, steps) / mine[-1])
        for steps, own in ratios.items():
            setting = Setting("map_train", f"mlperf, MCH, interval {steps}", None, "zipf", threads)
            yield Row(setting, "torchrec", statistics.median(own), statistics.median(mine))
