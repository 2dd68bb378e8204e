"""Training `rank` on batches in which each user has several candidates, against TorchRec's variable batches."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import native
import numpy as np
import torch
from native_contest import Peer, cpu_of
from torchrec import KeyedJaggedTensor

import torchrec_peers
from contest import THREADS, Row, Setting, compare, expect_agreement
from models import LEARNING_RATE, trained_on_onednn

HIDDEN = [1024, 512, 256]
USER_FEATURES = 60
IDS_PER_SAMPLE = 476
USERS = 256
CANDIDATES = 8
SAMPLES = USERS * CANDIDATES
BATCHES = 16


@dataclass(frozen=True)
class Side:
    """The ids of the users' features, or of the items'."""

    values: torch.Tensor
    lengths: torch.Tensor


def _sides(size: int, features: slice) -> list[Side]:
    sides = []
    for ids in native.batches("rank", "zipf", size, IDS_PER_SAMPLE * size * BATCHES):
        lengths = torch.from_numpy(ids.lengths()).view(-1, size)
        values = torch.from_numpy(ids.values()).split(lengths.sum(1).tolist())
        sides.append(Side(torch.cat(values[features]).int(), lengths[features].flatten().int()))
    return sides


class Batches:
    """Makes a turn's batch from its buffers, in each of TorchRec's forms."""

    def __init__(self, keys: list[str]) -> None:
        self.keys = keys
        self.users = _sides(USERS, slice(USER_FEATURES))
        self.items = _sides(SAMPLES, slice(USER_FEATURES, None))
        self.user_of_sample = torch.arange(SAMPLES) // CANDIDATES
        item_features = len(keys) - USER_FEATURES
        self.bags_per_key = [USERS] * USER_FEATURES + [SAMPLES] * item_features
        self.inverse = torch.stack([self.user_of_sample] * USER_FEATURES + [torch.arange(SAMPLES)] * item_features)
        self.joined = [
            Side(torch.cat([user.values, item.values]), torch.cat([user.lengths, item.lengths]))
            for user, item in zip(self.users, self.items, strict=True)
        ]

    def ours(self) -> list[Any]:
        return [
            native.VariableBatch(each.values.numpy(), each.lengths.numpy(), self.bags_per_key, self.inverse.numpy())
            for each in self.joined
        ]

    def variable(self, turn: int) -> KeyedJaggedTensor:
        own = self.joined[turn % BATCHES]
        return KeyedJaggedTensor(
            self.keys,
            own.values,
            lengths=own.lengths,
            stride_per_key_per_rank=[[bags] for bags in self.bags_per_key],
            inverse_indices=(self.keys, self.inverse),
        )

    def apart(self, turn: int) -> tuple[KeyedJaggedTensor, KeyedJaggedTensor]:
        user, item = self.users[turn % BATCHES], self.items[turn % BATCHES]
        return (
            KeyedJaggedTensor(self.keys[:USER_FEATURES], user.values, lengths=user.lengths),
            KeyedJaggedTensor(self.keys[USER_FEATURES:], item.values, lengths=item.lengths),
        )


def _head(tables: Any) -> torch.nn.Module:
    """With the weights that ours starts from."""
    layers = []
    for inputs, outputs in pairwise([sum(width for _, _, width in tables.shapes()), *HIDDEN, 1]):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU()]
    head = torch.nn.Sequential(*layers[:-1])
    weights = [weight for name, weight in native.rank_weights(tables, HIDDEN) if not name.startswith("tables")]
    for parameter, weight in zip(head.parameters(), weights, strict=True):
        parameter.data.copy_(torch.from_numpy(weight))
    return head


def _peer(pool: Callable[[int], Any], sparse: list[Any], head: torch.nn.Module, labels: torch.Tensor) -> Peer:
    optimizers = [torch.optim.SGD(head.parameters(), LEARNING_RATE, fused=True)]
    optimizers += [torch.optim.SGD(sparse, LEARNING_RATE)] if sparse else []

    def step(turn: int) -> torch.Tensor:
        loss = torch.nn.functional.binary_cross_entropy_with_logits(head(pool(turn))[:, 0], labels)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return Peer(step, lambda loss: [loss])


def _on_variable_batches(tables: Any, batches: Batches, head: torch.nn.Module, labels: torch.Tensor) -> Peer:
    """The plain collection is the one that takes them. Sparse gradients spare it a pass over every table."""
    bags = torchrec_peers.plain(tables)
    for table in bags.embedding_bags.values():
        table.weight.data = table.weight.data.clone()
        table.sparse = True
    return _peer(lambda turn: bags(batches.variable(turn)).values(), list(bags.parameters()), head, labels)


def _on_fused_sides(tables: Any, batches: Batches, head: torch.nn.Module, labels: torch.Tensor) -> Peer:
    """The fused collection takes only fixed batches, so each side has one, and the users' rows are expanded by hand."""
    of_users, of_items = (
        torchrec_peers.fused(tables, torch.optim.SGD, LEARNING_RATE, side)
        for side in (slice(USER_FEATURES), slice(USER_FEATURES, None))
    )

    def pool(turn: int) -> torch.Tensor:
        users, items = batches.apart(turn)
        return torch.cat(
            [of_users(users).values().index_select(0, batches.user_of_sample), of_items(items).values()], 1
        )

    return _peer(pool, [], head, labels)


def measure() -> Iterator[Row]:
    tables = native.Tables("rank", "fp32", native.Cpu(2))
    batches = Batches(torchrec_peers.keys_of(tables))
    labels = torch.rand(SAMPLES).round()
    peers = [
        way(tables, batches, head, labels)
        for way in (_on_variable_batches, _on_fused_sides)
        for head in (_head(tables), trained_on_onednn(_head(tables)))
    ]
    for i, threads in enumerate(reversed(THREADS)):
        floats = native.Floats(np.asarray(labels))
        ours = native.rank_train(tables, HIDDEN, batches.ours(), floats, LEARNING_RATE, cpu_of(threads))
        for _ in range(3 if i == 0 else 0):  # The losses of the first steps. Later they have taken other ones.
            expect_agreement(ours, peers)
        setting = Setting("rank_train", f"{USERS} users, {CANDIDATES} candidates each", "fp32", "zipf", threads)
        yield from compare(setting, ours, {"torchrec": peers}, rounds=5)
