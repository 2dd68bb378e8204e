"""The models again, on plain tensors and with the same weights, as one would write them for a general runtime.

A twin's first argument is all its tables, stacked, so that the runtimes share one copy and no compiled file holds it.
Its ids already point into that stack. It looks up the user's side once, and then expands it.
"""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

from collections.abc import Mapping, Sequence
from enum import Enum
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .traffic import Feature, Request


class Pooling(Enum):
    ONE_GATHER = "one gather"
    GATHERS = "several gathers"  # One for each run of features with the same bag size.
    EMBEDDING_BAG = "embedding_bag"


class Lookup(nn.Module):
    """From a row of ids for each of `size` samples, to [size, features, width]."""

    def __init__(self, features: Sequence[Feature], size: int, pooling: Pooling) -> None:
        super().__init__()
        self.pooling = pooling
        bag_sizes = [feature.bag_size for feature in features]
        self.is_one_hot = set(bag_sizes) == {1}
        self.runs = [(len(list(run)), bag_size) for bag_size, run in groupby(bag_sizes)]
        self.offsets = nn.Buffer(torch.tensor(np.cumsum([0, *bag_sizes * size])[:-1], dtype=torch.int32))

    def forward(self, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if self.is_one_hot:
            return functional.embedding(ids, table)
        if self.pooling is Pooling.EMBEDDING_BAG:
            pooled = functional.embedding_bag(ids.flatten(), table, self.offsets, mode="sum")
            return pooled.reshape(ids.shape[0], -1, table.shape[1])
        id_counts = [count * bag_size for count, bag_size in self.runs]
        if self.pooling is Pooling.ONE_GATHER:
            runs = functional.embedding(ids, table).split(id_counts, 1)
        else:
            runs = [functional.embedding(part, table) for part in ids.split(id_counts, 1)]
        parts = []
        for rows, (count, bag_size) in zip(runs, self.runs, strict=True):
            parts.append(rows if bag_size == 1 else rows.unflatten(1, (count, bag_size)).sum(2))
        return torch.cat(parts, 1)


class Dlrm(nn.Module):
    def __init__(self, model: nn.Module, features: Sequence[Feature], size: int, pooling: Pooling) -> None:
        super().__init__()
        self.lookup = Lookup(features, size, pooling)
        self.bottom, self.top = model.dense_arch, model.over_arch
        rows, columns = model.inter_arch.triu_indices
        self.pairs = nn.Buffer(rows * (len(features) + 1) + columns)

    def forward(self, table: torch.Tensor, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        bottom = self.bottom(dense)
        rows = torch.cat([bottom.unsqueeze(1), self.lookup(table, ids)], 1)
        dots = (rows @ rows.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([bottom, dots], 1))


class Dcn(nn.Module):
    def __init__(self, model: nn.Module, features: Sequence[Feature], size: int, pooling: Pooling) -> None:
        super().__init__()
        self.lookup = Lookup(features, size, pooling)
        self.bottom, self.cross, self.top = model.dense_arch, model.inter_arch.crossnet, model.over_arch

    def forward(self, table: torch.Tensor, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        first = torch.cat([self.bottom(dense), self.lookup(table, ids).flatten(1)], 1)
        crossed = first
        for down, up, bias in zip(self.cross.V_kernels, self.cross.W_kernels, self.cross.bias, strict=True):
            crossed = first * functional.linear(functional.linear(crossed, down), up, bias) + crossed
        return self.top(crossed)


class Rank(nn.Module):
    def __init__(self, model: nn.Module, features: Sequence[Feature], size: int, pooling: Pooling) -> None:
        super().__init__()
        self.user = Lookup([each for each in features if each.is_users], 1, pooling)
        self.items = Lookup([each for each in features if not each.is_users], size, pooling)
        self.head = model.head

    def forward(self, table: torch.Tensor, user_ids: torch.Tensor, item_ids: torch.Tensor) -> torch.Tensor:
        user = self.user(table, user_ids).flatten(1).expand(item_ids.shape[0], -1)
        return self.head(torch.cat([user, self.items(table, item_ids).flatten(1)], 1))


class Din(nn.Module):
    """A history is padded with the id -1."""

    def __init__(self, model: nn.Module, features: Sequence[Feature], size: int, pooling: Pooling) -> None:
        super().__init__()
        self.attention, self.head = model.attention, model.head

    def forward(self, table: torch.Tensor, history_ids: torch.Tensor, target_ids: torch.Tensor) -> torch.Tensor:
        history = functional.embedding(history_ids.clamp(min=0), table)
        target = functional.embedding(target_ids, table)
        key, query = history.expand(target.shape[0], -1, -1), target.expand(-1, history.shape[1], -1)
        pairs = torch.cat([query, key, target - history, target * history], 2)
        scores = self.attention(pairs.flatten(0, 1)).reshape(target.shape[0], -1)
        weights = scores.masked_fill(history_ids < 0, -1e9).softmax(1)
        return self.head(torch.cat([weights @ history.squeeze(0), target.squeeze(1)], 1))


def arguments(request: Request, features: Sequence[Feature], first_rows: Mapping[str, int]) -> list[Any]:
    """What follows the table: any dense input, a row of any user's ids, and a row of the other ids for each sample."""
    arrays = list(request.dense)
    for is_users in (True, False):
        ids = [request.bags[each.name] + first_rows[each.table] for each in features if each.is_users == is_users]
        if ids:
            arrays.append(np.concatenate(ids, axis=1, dtype=np.int32))
    return arrays
