"""Each workload's model, and its requests at each size."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch

from . import networks, traffic, twins
from .case import Case
from .traffic import Feature, Request


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], torch.nn.Module]
    twin: type[torch.nn.Module]
    features: Sequence[Feature]
    dense_width: int
    sizes: dict[str, int]


_BATCHES = {f"batch {size}": size for size in (1, 32, 512)}
_CANDIDATES = {f"{size} candidates": size for size in (100, 500)}

WORKLOADS = {
    "dlrm": Workload(networks.dlrm, twins.Dlrm, networks.DLRM_FEATURES, networks.DENSE_WIDTH, _BATCHES),
    "dcn": Workload(networks.dcn, twins.Dcn, networks.DCN_FEATURES, networks.DENSE_WIDTH, _BATCHES),
    "rank": Workload(networks.rank, twins.Rank, networks.RANK_FEATURES, 0, _CANDIDATES),
    "din": Workload(networks.din, twins.Din, networks.DIN_FEATURES, 0, _CANDIDATES),
}


class Instance:
    """A workload with its weights, which are the same in every run."""

    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        self.name = name
        self.workload = WORKLOADS[name]
        self.model = self.workload.make_model()
        tables = networks.tables_of(self.model)
        self._stacked = torch.cat(list(tables.values()))
        self._first_rows = dict(zip(tables, accumulate(map(len, tables.values()), initial=0), strict=False))

    def requests(self, size: int, seed: int = 0) -> list[Request]:
        """Enough to give the scores' spread, even at batch 1."""
        return traffic.draw(self.workload.features, self.workload.dense_width, size, max(8, 512 // size), seed)

    def case(self, size: int) -> Case:
        features = self.workload.features
        arguments = partial(twins.arguments, features=features, first_rows=self._first_rows)
        return Case(
            name=f"{self.name} {size}",
            twin=lambda pooling: self.workload.twin(self.model, features, size, pooling).eval(),
            has_bags=self.name in ("dcn", "rank"),
            table=self._stacked,
            requests=[arguments(request) for request in self.requests(size)],
            calibration=[arguments(request) for request in self.requests(size, seed=1)],
        )
