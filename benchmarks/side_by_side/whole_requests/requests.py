"""Whole requests, against ONNX Runtime, OpenVINO and AOTInductor."""

# mypy: disable-error-code="import-not-found"

import ctypes
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import torch
from processor import FORMATS

from . import match, ours, with_aotinductor, with_onnxruntime, with_openvino
from .peak import Peak, multiply_adds_of
from .traffic import torchrec_arguments
from .workloads import Instance
from contest import THREADS, Row, Setting

RUNTIMES = {
    "onnxruntime": with_onnxruntime.settings,
    "openvino": with_openvino.settings,
    "aotinductor": with_aotinductor.settings,
}


def _keep_freed_memory() -> None:
    """AOTInductor allocates its activations in each call. By default glibc would map and zero the large ones anew."""
    trim_threshold, mmap_max = -1, -4  # From malloc.h.
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def _measure_case(instance: Instance, label: str, size: int, files: dict[str, Path]) -> Iterator[Row]:
    requests = instance.requests(size)
    expected = np.stack([instance.model(*torchrec_arguments(request)).numpy() for request in requests])
    our_requests = [ours.arguments(request) for request in requests]
    multiply_adds = multiply_adds_of(instance.model, torchrec_arguments(requests[0]))
    case = instance.case(size)
    for dense, threads in product(files, THREADS):
        torch.set_num_threads(threads)
        peers = {name: settings(case, dense, threads) for name, settings in RUNTIMES.items()}
        peak = Peak(multiply_adds, threads) if (label, dense) == ("batch 512", "fp32") else None
        setting = Setting(instance.name, label, dense, "zipf", threads)
        yield from match.play(setting, ours.scorer(files[dense], threads, our_requests), peers, expected, peak)


def measure(name: str) -> Iterator[Row]:
    _keep_freed_memory()
    instance = Instance(name)
    example = torchrec_arguments(instance.requests(4)[0])
    with tempfile.TemporaryDirectory() as folder:
        files = ours.write_files(instance.model, example, FORMATS, Path(folder))
        for label, size in instance.workload.sizes.items():
            yield from _measure_case(instance, label, size, files)
