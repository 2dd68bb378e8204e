"""The requests that a model is timed on."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torchrec


@dataclass(frozen=True)
class Feature:
    name: str
    table: str
    rows: int
    bag_size: int = 1
    is_users: bool = False
    """Whether all the samples of a request have the same bag."""


@dataclass(frozen=True)
class Request:
    size: int
    dense: list[Any]
    """The model's arguments before its keyed batch."""
    bags: dict[str, Any]
    """For each feature, a matrix of ids with a row for each sample. A user's feature has one row."""


def _zipf(random: Any, rows: int, shape: tuple[int, int]) -> Any:
    """As in workloads.hpp: the exponent is 1.05, and popular ids are scattered over the table."""
    power = 1 - 1.05
    ranks = (1 + random.random(shape) * ((rows + 1) ** power - 1)) ** (1 / power)
    return (ranks.astype(np.int64) - 1) * 2654435761 % rows


def draw(features: Sequence[Feature], dense_width: int, size: int, count: int, seed: int) -> list[Request]:
    random = np.random.default_rng(seed)
    requests = []
    for _ in range(count):
        dense = [random.random((size, dense_width), np.float32)] if dense_width else []
        bags = {each.name: _zipf(random, each.rows, (1 if each.is_users else size, each.bag_size)) for each in features}
        requests.append(Request(size, dense, bags))
    return requests


def torchrec_arguments(request: Request) -> tuple[Any, ...]:
    """With an ordinary fixed batch, which repeats the user's bags for each sample."""
    bags = [np.broadcast_to(ids, (request.size, ids.shape[1])) for ids in request.bags.values()]
    values = np.concatenate([ids.ravel() for ids in bags])
    lengths = np.repeat([ids.shape[1] for ids in bags], request.size)
    batch = torchrec.KeyedJaggedTensor(list(request.bags), torch.tensor(values), lengths=torch.tensor(lengths))
    return (*map(torch.tensor, request.dense), batch)
