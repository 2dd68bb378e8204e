"""Random inputs, from torch's global generator."""

import torch
from torchrec import KeyedJaggedTensor

ROWS = 40  # In every table, unless a model says otherwise.
HISTORY = 6  # The longest bag or history.


def ids(*shape, low=0, rows=ROWS):
    return torch.randint(low, rows, shape)


def lengths(samples, shortest=0, longest=HISTORY):
    return torch.randint(shortest, longest + 1, (samples,))


def ones(samples):
    """The lengths of a one-hot feature."""
    return torch.ones(samples, dtype=torch.int64)


def keyed(lengths_by_key, weighted=False, low=0, dtype=torch.int64):
    """Bags of the given lengths. The lengths are int32, as TorchRec's data loaders make them."""
    sizes = torch.cat(list(lengths_by_key.values()))
    total = int(sizes.sum())
    return KeyedJaggedTensor(
        keys=list(lengths_by_key),
        values=ids(total, low=low).to(dtype),
        lengths=sizes.int(),
        weights=torch.rand(total) + 0.5 if weighted else None,
    )


def bags(keys, samples, **options):
    """Bags of up to three ids, a quarter of them empty."""
    return keyed({key: lengths(samples, longest=3) for key in keys}, **options)


def padded(sizes, left=False):
    """Histories of the given sizes, as [samples, HISTORY] ids with 0 for padding."""
    histories = ids(len(sizes), HISTORY, low=1) * (torch.arange(HISTORY) < sizes[:, None])
    return histories.flip(1) if left else histories
