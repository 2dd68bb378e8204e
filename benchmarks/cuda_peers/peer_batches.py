"""The workloads that `cuda --shapes` prints, and batches drawn as cuda.cu draws them."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

ZIPF_EXPONENT = 1.05


class Table(NamedTuple):
    rows: int
    width: int
    shortest: int
    longest: int
    is_skewed: int


class Workload(NamedTuple):
    name: str
    batch_size: int
    formats: list[str]
    is_updated: bool
    tables: list[Table]


class Bags(NamedTuple):
    ids: Any
    offsets: Any


def parse_workload(line: str) -> Workload:
    name, batch_size, formats, is_updated, *shapes = line.split()
    tables = [Table(*map(int, shape.split(","))) for shape in shapes]
    return Workload(name, int(batch_size), formats.split(","), is_updated == "1", tables)


def _draw_ids(rows: int, count: int, zipf: bool) -> Any:
    if not zipf:
        return torch.randint(rows, (count,))
    power = 1 - ZIPF_EXPONENT
    rank = (1 + torch.rand(count, dtype=torch.float64) * ((rows + 1) ** power - 1)) ** (1 / power)
    return (rank.long() - 1) * 2654435761 % rows


def _draw_lengths(table: Table, count: int) -> Any:
    if not table.is_skewed:
        return torch.randint(table.shortest, table.longest + 1, (count,))
    return (table.shortest / (1 - torch.rand(count))).clamp(max=table.longest).long()


def draw_bags(tables: Sequence[Table], batch_size: int, zipf: bool, joined: bool = False) -> Bags:
    """The ids of `joined` tables number the rows of all of them."""
    with torch.device("cuda"):
        ids, lengths = [], [torch.zeros(1, dtype=torch.int64)]
        first_row = 0
        for table in tables:
            lengths.append(_draw_lengths(table, batch_size))
            ids.append(first_row + _draw_ids(table.rows, int(lengths[-1].sum()), zipf))
            first_row += table.rows if joined else 0
    return Bags(torch.cat(ids), torch.cat(lengths).cumsum(0))


def draw_rotation(draw: Callable[[], list[Bags]]) -> list[list[Bags]]:
    """Enough batches that none finds the last one's cold rows in cache."""
    batches: list[list[Bags]] = []
    ids = 0
    while len(batches) < 2 or (ids < 8_000_000 and len(batches) < 256):
        batches.append(draw())
        ids += sum(len(bags.ids) for bags in batches[-1])
    return batches
