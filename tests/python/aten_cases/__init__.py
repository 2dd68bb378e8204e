"""Short uses of PyTorch's public operators, with their awkward options.

`CASES[group][name]` takes the result of `inputs(samples)`, leaves it unchanged, and returns a tensor or a tuple of
tensors. Every case is deterministic, and valid for any batch of one sample or more.
"""

from . import elementwise, indexing, layers, reductions, shapes, sparse
from .tensors import inputs

__all__ = ["CASES", "inputs"]

CASES = elementwise.CASES | reductions.CASES | shapes.CASES | indexing.CASES | layers.CASES | sparse.CASES
