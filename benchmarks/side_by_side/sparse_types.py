"""Regrouping, and the operations of a KeyedJaggedTensor, against TorchRec's."""

# mypy: disable-error-code="import-not-found"

import random
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import native
import numpy as np
import torch
from native_contest import Peer, cpu_of
from torch.utils import _pytree
from torchrec import KeyedJaggedTensor, KeyedTensor

from contest import THREADS, Row, Setting, compare, expect_agreement
from torchrec_peers import regroupers, two_groups


def _regroup_at(size: int) -> Iterator[Row]:
    draw = random.Random(0)
    keys = [[f"{source}{i}" for i in range(128)] for source in "ab"]
    widths = [[draw.choice([16, 32, 48, 64, 96, 128]) for _ in names] for names in keys]
    groups = two_groups(keys[0] + keys[1])
    matrices = [[np.random.rand(size, sum(each)).astype(np.float32) for each in widths] for _ in range(2)]
    inputs = [[native.Floats(matrix) for matrix in turn] for turn in matrices]
    keyed = [list(map(KeyedTensor, keys, widths, map(torch.tensor, turn))) for turn in matrices]

    def peer(regroup: Callable[[list[KeyedTensor]], Any]) -> Peer:
        return Peer(lambda turn: regroup(keyed[turn % len(keyed)]), lambda result: list(result.values()))

    peers = [peer(regroup) for regroup in regroupers(groups)]
    named = [native.Group(str(i), group) for i, group in enumerate(groups)]
    for threads in THREADS:
        cpu = cpu_of(threads)
        ours = native.regroup(inputs, keys, widths, named, cpu)
        with torch.inference_mode():
            expect_agreement(ours, peers, tolerance=0)
            setting = Setting("regroup", f"batch {size}", None, None, threads)
            rows = compare(setting, ours, {"torchrec": peers, "limit": native.flat_copy(inputs, cpu)})
        yield from rows


def measure_regroup() -> Iterator[Row]:
    for size in (32, 1024):
        yield from _regroup_at(size)


def _batch_operations(batches: list[Any], order: list[int], segments: list[int]) -> dict[str, Peer]:
    """Each result has its offsets, which a lookup needs and ours always has."""
    keys = [str(key) for key in range(len(order))]
    buffers = [(torch.tensor(ids.values()), torch.tensor(ids.lengths()).int()) for ids in batches]
    wide_lengths = [lengths.long() for _, lengths in buffers]

    def ready(*results: Any) -> tuple[Any, ...]:
        for result in results:
            result.offsets()
        return results

    def build(turn: int) -> tuple[Any, ...]:
        values, lengths = buffers[turn % len(buffers)]
        return ready(KeyedJaggedTensor(keys, values, lengths=lengths))

    def build_from_int64(turn: int) -> tuple[Any, ...]:
        return ready(
            KeyedJaggedTensor(keys, buffers[turn % len(buffers)][0], lengths=wide_lengths[turn % len(buffers)])
        )

    def offsets(results: Any) -> list[torch.Tensor]:
        return [result.offsets() for result in results]

    def values(results: Any) -> list[torch.Tensor]:
        return [result.values() for result in results]

    def both(results: Any) -> list[torch.Tensor]:
        return values(results) + offsets(results)

    def round_trip(batch: KeyedJaggedTensor) -> list[Any]:
        return [_pytree.tree_unflatten(*_pytree.tree_flatten(batch))]

    def to_dict(batch: KeyedJaggedTensor) -> list[Any]:
        batch._jt_dict = None  # Or a second call would return the first one's result.
        return list(batch.to_dict().values())

    count = len(buffers)
    inputs = [build(turn)[0].sync() for turn in range(count)]
    pieces = [[piece.sync() for piece in batch.split(segments)] for batch in inputs]
    indices = torch.tensor(order, dtype=torch.int32)
    return {
        "build": Peer(build, offsets, values),
        "build from int64": Peer(build_from_int64, offsets, values),
        "permute": Peer(lambda turn: ready(inputs[turn % count].permute(order, indices)), both),
        "split": Peer(lambda turn: ready(*inputs[turn % count].split(segments)), offsets, values),
        "concat": Peer(lambda turn: ready(KeyedJaggedTensor.concat(pieces[turn % count])), both),
        "to_dict": Peer(lambda turn: to_dict(inputs[turn % count]), offsets, values),
        "flatten": Peer(lambda turn: round_trip(inputs[turn % count]), unread=both),
    }


def measure_kjt() -> Iterator[Row]:
    """The ids are only moved, so one distribution of them will do."""
    order = random.Random(0).sample(range(200), 200)
    segments = [50] * 4
    for size in (32, 2048):
        batches = native.batches("serve32", "uniform", size, 6000 * size)  # Three or four of them.
        for (name, peer), threads in product(_batch_operations(batches, order, segments).items(), THREADS):
            ours = native.batch_operation(name, batches, order, segments, cpu_of(threads))
            with torch.inference_mode():
                expect_agreement(ours, [peer])
                rows = compare(Setting("kjt", f"{name}, batch {size}", None, None, threads), ours, {"torchrec": [peer]})
            yield from rows
