"""jagrec's side: the Python package, as a user runs it."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jagrec
from .scorer import Scorer
from .traffic import Request


def write_files(model: Any, example: tuple[Any, ...], formats: Sequence[str], folder: Path) -> dict[str, Path]:
    """A model file for each format of the dense layers."""
    files = {"fp32": folder / "fp32.safetensors"}
    jagrec.export(model, example, files["fp32"])
    for dense in formats:
        if dense not in files:
            files[dense] = folder / f"{dense}.safetensors"
            jagrec.quantize(files["fp32"], files[dense], dense=dense)
    return files


def arguments(request: Request) -> tuple[Any, ...]:
    """With a variable batch, if the samples share any bag."""
    keys, bags = list(request.bags), list(request.bags.values())
    values = np.concatenate([ids.ravel() for ids in bags])
    strides = np.array([len(ids) for ids in bags])
    offsets = np.cumsum([0, *np.repeat([ids.shape[1] for ids in bags], strides)])
    if all(strides == request.size):
        return (*request.dense, jagrec.KeyedJaggedTensor(keys, values, offsets=offsets))
    inverse = np.stack([np.arange(request.size) % stride for stride in strides])
    batch = jagrec.KeyedJaggedTensor(
        keys, values, offsets=offsets, stride_per_key_per_rank=strides[:, None], inverse_indices=(keys, inverse)
    )
    return (*request.dense, batch)


def scorer(file: Path, threads: int, requests: Sequence[tuple[Any, ...]]) -> Scorer:
    program = jagrec.load(file, threads)
    return Scorer("jagrec", lambda request: program(*request), requests)
