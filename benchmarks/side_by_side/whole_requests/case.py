"""What a general runtime is given to compile and run."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .twins import Pooling


@dataclass(frozen=True)
class Case:
    """One model at one batch size."""

    name: str
    twin: Callable[[Pooling], torch.nn.Module]
    has_bags: bool
    """Whether the way of pooling makes a difference."""
    table: torch.Tensor
    requests: list[list[Any]]
    """For each request, the twin's arguments after the table, as NumPy arrays."""
    calibration: list[list[Any]]
    """Other requests, for static quantization."""

    def tensors(self, request: list[Any]) -> tuple[torch.Tensor, ...]:
        """All of the twin's arguments."""
        return (self.table, *map(torch.from_numpy, request))

    def poolings(self, *wanted: Pooling) -> tuple[Pooling, ...]:
        """Those of `wanted` that give different twins."""
        return wanted if self.has_bags else wanted[:1]

    def label(self, pooling: Pooling, *others: str) -> str:
        """Names a runtime's setting."""
        return ", ".join([pooling.value, *others] if self.has_bags else others)
