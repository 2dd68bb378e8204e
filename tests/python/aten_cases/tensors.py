"""What the cases compute on."""

import math
from types import SimpleNamespace

import torch


def inputs(samples):
    """Tensors whose first axis is the batch, from torch's global generator."""
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -1.5, 2.0])
    return SimpleNamespace(
        v=torch.randn(samples),
        x=torch.randn(samples, 6),
        y=torch.randn(samples, 6),
        seq=torch.randn(samples, 4, 6),
        image=torch.randn(samples, 2, 5, 6),
        positive=torch.rand(samples, 6) * 2 + 0.5,
        unit=torch.rand(samples, 6) * 0.8 + 0.1,
        halves=torch.randint(-7, 8, (samples, 6)) / 2,  # Exact, for rounding and for equality.
        special=special[torch.rand(samples, 6).argsort(1)],
        ints=torch.randint(-9, 10, (samples, 6)),
        divisors=torch.randint(1, 5, (samples, 6)) * (torch.randint(2, (samples, 6)) * 2 - 1),  # Never 0.
        large=torch.randint(-(2**62), 2**62, (samples, 6)),
        int32=torch.randint(-9, 10, (samples, 6), dtype=torch.int32),
        index=torch.randint(6, (samples, 3)),  # Below 6, with repeats.
        order=torch.rand(samples, 6).argsort(1),  # A permutation in each row.
        label=torch.randint(6, (samples,)),
        mask=torch.rand(samples, 6) < 0.5,
        flag=torch.rand(samples) < 0.5,
        lengths=torch.randint(5, (samples,)),  # From 0 to 4, the steps of seq.
    )


def weights(*shape):
    """A fixed constant between -0.5 and 0.5, with no pattern that would hide a transposition."""
    return torch.tensor([math.sin(1 + 0.7 * i * i) / 2 for i in range(math.prod(shape))]).reshape(shape)


def assigned(tensor, index, value):
    """A copy, after `copy[index] = value`."""
    copy = tensor.clone()
    copy[index] = value
    return copy


def changed(tensor, change):
    """A copy, after `change` has worked on it in place, perhaps through a view."""
    copy = tensor.clone()
    change(copy)
    return copy
