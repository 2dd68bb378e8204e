"""Compares a model file with the model, on the example and on other batches cut from it."""

# mypy: disable-error-code="import-not-found"

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from .._compare import compare
from .._error import Error
from .._program import Program
from .._values import kind_of
from .example import Example
from .rewrites import WITHOUT_SIDE_EFFECTS, Rewriting
from .trees import map_tensors, tree_of

_REFERENCE_SAMPLES = 2
#: A cut that repeats samples is no larger than this.
_MOST_SAMPLES = 256


class Case(NamedTuple):
    samples: int
    arguments: tuple[Any, ...]
    expected: Any
    note: str = ""


class Check:
    """What the model gives for each of those batches."""

    def __init__(self, model: torch.nn.Module, example: Example) -> None:
        def run(batch: Example) -> Case:
            # On copies, since a model may write to its arguments, and TorchRec fills in their caches.
            with Rewriting(WITHOUT_SIDE_EFFECTS):
                result = batch.call(model, map_tensors(batch.arguments, torch.clone))
            arguments = map_tensors(tuple(batch.arguments.values()), torch.Tensor.cpu)
            return Case(batch.samples, arguments, map_tensors(result, lambda tensor: tensor.detach().cpu().clone()))

        try:
            self.cases = [run(example)]
        except Exception as error:
            raise Error(f"export: the model itself fails on the example: {type(error).__name__}: {error}") from error
        count = example.samples
        repeated = [row % count for row in range(min(2 * count + 1, _MOST_SAMPLES), 0, -1)]
        for rows in ([], [0], range(min(count, _REFERENCE_SAMPLES)), repeated):
            if len(rows) not in (case.samples for case in self.cases):
                # The model may refuse an empty batch, and a cut of ids with separate offsets may not be valid.
                with contextlib.suppress(Exception):
                    self.cases.append(run(example.cut(rows)))
        if any(part.is_jagged for part in example.parts):
            with contextlib.suppress(Exception):
                self.cases.append(run(example.without_ids())._replace(note=" with empty bags"))

    def reference(self) -> tuple[tuple[Any, ...], Any]:
        """The smallest request with several samples, if there is one, and its result."""
        case = min(self.cases, key=lambda case: (case.samples < _REFERENCE_SAMPLES, case.samples))
        return case.arguments, case.expected

    def run(self, program: Program, tolerance: float) -> tuple[tuple[int, ...], float]:
        """Returns the batch sizes and the largest difference. Raises Error if that is beyond the tolerance."""
        largest = 0.0
        for case in self.cases:
            batch = f"a batch of {case.samples}{case.note}"
            try:
                actual = program(*case.arguments)
            except Error as error:
                raise Error(f"export: on {batch} the model runs, and the file fails: {error}") from None
            for path, difference in _differences(actual, case.expected, case.samples).items():
                if not difference <= tolerance:
                    amount = "in shape or in integers" if math.isinf(difference) else f"by {difference:.2g}"
                    raise Error(
                        f"export: on {batch}, {path} differs from the model's {amount}, where the "
                        f"tolerance is {tolerance:g}. The model may be random, or branch on a size or on its state"
                    )
                largest = max(largest, difference)
        return tuple(sorted({case.samples for case in self.cases})), largest


def _is_result(value: Any) -> bool:
    return isinstance(value, np.ndarray) or kind_of(value) is not None


def _differences(actual: Any, expected: Any, samples: int) -> dict[str, float]:
    """For each leaf, by its path."""
    ours, theirs = (tree_of(each, "result", is_leaf=_is_result).leaves() for each in (actual, expected))
    if [leaf.path for leaf in ours] != [leaf.path for leaf in theirs]:
        return {"result": math.inf}
    differences = {}
    for mine, other in zip(ours, theirs, strict=True):
        a, b = mine.value, other.value
        # A bare squeeze() drops a batch axis of 1, which a graph keeps.
        if samples == 1 and torch.is_tensor(b) and getattr(a, "ndim", b.ndim) != b.ndim:
            a, b = a.squeeze(), b.squeeze()
        differences[mine.path] = compare(a, b)
    return differences
