"""Turns any model's arguments into a ranking request, whose candidates share some of them."""

import dataclasses

import torch
from torchrec import KeyedJaggedTensor


class Request:
    """`users[i]` is the user of sample i, and has every number below its greatest. `shares()` picks what is shared."""

    def __init__(self, users, shares):
        self.users = torch.tensor(users)
        self.firsts = torch.tensor([users.index(user) for user in range(max(users) + 1)])
        self.shares = shares

    def both(self, value):
        """With each sample's own copy of everything, and with a variable batch that stores each user's bags once."""
        if isinstance(value, KeyedJaggedTensor):
            return (value, value) if value.variable_stride_per_key() else self.both_batches(value)
        if isinstance(value, torch.Tensor) and value.shape[:1] == self.users.shape and self.shares():
            return (value[self.firsts][self.users],) * 2
        if isinstance(value, tuple):
            return tuple(zip(*map(self.both, value), strict=True))
        if isinstance(value, dict):
            return tuple(dict(zip(value, each, strict=True)) for each in self.both(tuple(value.values())))
        if dataclasses.is_dataclass(value):
            return tuple(type(value)(**each) for each in self.both(vars(value)))
        return value, value

    def both_batches(self, batch):
        samples = torch.arange(len(self.users))
        shared = {key: self.shares() for key in batch.keys()}  # noqa: SIM118
        fixed = gather(batch, {key: self.firsts[self.users] if own else samples for key, own in shared.items()})
        keys = list(reversed(shared))
        stored = {key: self.firsts if shared[key] else samples for key in keys}
        variable = gather(
            batch,
            stored,
            stride_per_key_per_rank=[[len(bags)] for bags in stored.values()],
            inverse_indices=(keys, torch.stack([self.users if shared[key] else samples for key in keys])),
        )
        return fixed, variable


def gather(batch, bags_by_key, **options):
    bags = batch.to_dict()
    places = {key: torch.arange(len(bags[key].values())).split(bags[key].lengths().tolist()) for key in bags_by_key}
    picks = {key: torch.cat([places[key][bag] for bag in own]) for key, own in bags_by_key.items()}
    has_weights = batch.weights_or_none() is not None
    return KeyedJaggedTensor(
        keys=list(bags_by_key),
        values=torch.cat([bags[key].values()[own] for key, own in picks.items()]),
        weights=torch.cat([bags[key].weights()[own] for key, own in picks.items()]) if has_weights else None,
        lengths=torch.cat([bags[key].lengths()[own] for key, own in bags_by_key.items()]),
        **options,
    )
