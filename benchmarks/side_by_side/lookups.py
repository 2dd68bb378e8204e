"""The pooled lookups, against FBGEMM's kernels, the limit, and TorchRec's modules."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import native
import torch
from native_contest import Peer, cpu_of
from torchrec.models.dlrm import InteractionArch

import torchrec_peers
from contest import IDS, THREADS, Row, Setting, compare, expect_agreement, next_turn

FORMATS = {
    "mlperf": ["fp32", "fp16", "int8", "int4"],
    "onehot16": ["fp32"],
    "onehot64": ["fp32"],
    "serve1": ["fp32", "int8"],
    "serve32": ["fp32", "int8"],
    "cached": ["fp32", "int4"],
}

# Batches take turns, and hold at least this many ids in all, so that no run finds the last one's cold rows in cache.
ROTATED_IDS = 8_000_000

Cases = list[tuple[Setting, list[Any]]]


def _tuned(ours: Any) -> Any:
    """A lookup chooses how to prefetch in its first calls, as each baseline's fastest setting is found beforehand."""
    for _ in range(32):
        ours.time(next_turn())
    return ours


def _against_kernels(tables: Any, cases: Cases) -> Iterator[Row]:
    ordinary = tables.on_ordinary_pages()
    for setting, batches in cases:
        cpu = cpu_of(setting.threads)
        ours = _tuned(native.lookup(tables, batches, cpu))
        kernels = {
            "fbgemm": native.fbgemm(tables, batches, cpu),
            "fbgemm_default": native.fbgemm(ordinary, batches, cpu),
        }
        for peer in (*kernels["fbgemm"], kernels["fbgemm_default"][-1]):
            peer.results()[0].fill(0)  # The settings share their output.
            expect_agreement(ours, [peer])
        yield from compare(setting, ours, {**kernels, "limit": native.touch_rows(tables, batches, cpu)})


def _peer(module: Callable[[Any], Any], make_batch: Callable[[int], Any], regroup: Callable[[Any], Any]) -> Peer:
    return Peer(lambda turn: regroup([module(make_batch(turn))]), lambda result: list(result.values()))


def _against_torchrec(tables: Any, table_format: str, cases: Cases) -> Iterator[Row]:
    modules = [torchrec_peers.quantized(tables, table_format)]
    if table_format == "fp32":
        modules += [torchrec_peers.without_gradients(torchrec_peers.fused(tables)), torchrec_peers.plain(tables)]
    keys = torchrec_peers.keys_of(tables)
    groups = torchrec_peers.two_groups(keys)
    named = [native.Group(str(i), group) for i, group in enumerate(groups)]
    for setting, batches in cases:
        ours = _tuned(native.build_look_up_regroup(tables, batches, named, cpu_of(setting.threads)))
        make_batch = torchrec_peers.batch_maker(keys, batches)
        peers = [_peer(module, make_batch, way) for module in modules for way in torchrec_peers.regroupers(groups)]
        with torch.inference_mode():
            expect_agreement(ours, peers)
            rows = compare(setting, ours, {"torchrec": peers})
        yield from rows


def measure(workload: str) -> Iterator[Row]:
    size = native.batch_size(workload)
    batches = {ids: native.batches(workload, ids, size, ROTATED_IDS) for ids in IDS}
    for table_format in FORMATS[workload]:
        cases = [
            (Setting(workload, f"batch {size}", table_format, ids, threads), batches[ids])
            for ids, threads in product(IDS, THREADS)
        ]
        tables = native.Tables(workload, table_format, native.Cpu(2))
        yield from _against_torchrec(tables, table_format, cases)
        if table_format == "int8":  # FBGEMM's own 8-bit rows end in floats, and TorchRec's in halves.
            tables = native.Tables(workload, "int8_fp32_scale", native.Cpu(2))
        yield from _against_kernels(tables, cases)


def _interacting_peer(module: Callable[[Any], Any], make_batch: Callable[[int], Any], dense: torch.Tensor) -> Peer:
    interact = InteractionArch(len(make_batch(0).keys()))
    shape = (len(dense), -1, dense.shape[1])
    return Peer(lambda turn: interact(dense, module(make_batch(turn)).values().view(shape)), lambda result: [result])


def measure_with_consumer() -> Iterator[Row]:
    for workload in ("onehot16", "onehot64", "mlperf"):
        size = native.batch_size(workload)
        tables = native.Tables(workload, "fp32", native.Cpu(2))
        dense = torch.rand(size, tables.shapes()[0][2]) / 100
        floats = native.Floats(dense.numpy())
        modules = [torchrec_peers.quantized(tables, "fp32"), torchrec_peers.plain(tables)]
        modules += [torchrec_peers.without_gradients(torchrec_peers.fused(tables))]
        for ids in IDS:
            batches = native.batches(workload, ids, size, ROTATED_IDS)
            make_batch = torchrec_peers.batch_maker(torchrec_peers.keys_of(tables), batches)
            peers = [_interacting_peer(module, make_batch, dense) for module in modules]
            for threads in THREADS:
                cpu = cpu_of(threads)
                ours = _tuned(native.look_up_and_interact(tables, batches, floats, cpu))
                baselines = {"fbgemm": native.fbgemm_and_interact(tables, batches, floats, cpu), "torchrec": peers}
                with torch.inference_mode():
                    expect_agreement(ours, [*baselines["fbgemm"], *peers])
                    rows = compare(
                        Setting("interact", f"{workload}, batch {size}", "fp32", ids, threads), ours, baselines
                    )
                yield from rows
