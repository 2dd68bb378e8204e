"""Times torch.nn.functional.embedding_bag on the lookups of //benchmarks:cuda.

usage: cuda --shapes | python3 embedding_bag.py [--device DEVICE]

Tables of one width are joined, so that each width takes one call, and the outputs are left apart. Both favour
PyTorch. Ids are drawn, batches rotated and bytes counted as in cuda.cu.
"""

import argparse
import importlib
import importlib.util
import itertools
import statistics
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

# PyTorch is imported by name, so that this file type-checks without it.
torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
Tensor = Any

ZIPF_EXPONENT = 1.05
ROUNDS = 15
INDEX_BYTES = 8


class Table(NamedTuple):
    rows: int
    width: int
    shortest: int
    longest: int


class Bags(NamedTuple):
    ids: Tensor
    offsets: Tensor


# The bags of the joined tables, by their width.
Batch = dict[int, Bags]


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    tables_by_width: dict[int, list[Table]]


def parse_workload(line: str) -> Workload:
    name, batch_size, *shapes = line.split()
    tables_by_width: dict[int, list[Table]] = {}
    for shape in shapes:
        table = Table(*map(int, shape.split(",")))
        tables_by_width.setdefault(table.width, []).append(table)
    return Workload(name, int(batch_size), tables_by_width)


def draw_ids(rows: int, count: int, zipf: bool) -> Tensor:
    if not zipf:
        return torch.randint(rows, (count,))
    power = 1 - ZIPF_EXPONENT
    rank = (1 + torch.rand(count, dtype=torch.float64) * ((rows + 1) ** power - 1)) ** (1 / power)
    return (rank.long() - 1) * 2654435761 % rows


def draw_bags(tables: Iterable[Table], batch_size: int, zipf: bool) -> Bags:
    ids, lengths = [], [torch.zeros(1, dtype=torch.int64)]
    first_row = 0
    for table in tables:
        lengths.append(torch.randint(table.shortest, table.longest + 1, (batch_size,)))
        ids.append(first_row + draw_ids(table.rows, int(lengths[-1].sum()), zipf))
        first_row += table.rows
    return Bags(torch.cat(ids), torch.cat(lengths).cumsum(0))


def draw_rotation(workload: Workload, zipf: bool) -> list[Batch]:
    batches: list[Batch] = []
    ids = 0
    while len(batches) < 2 or (ids < 8_000_000 and len(batches) < 256):
        batch = {width: draw_bags(t, workload.batch_size, zipf) for width, t in workload.tables_by_width.items()}
        ids += sum(len(bags.ids) for bags in batch.values())
        batches.append(batch)
    return batches


def bytes_of(batch: Batch, number_bytes: int) -> int:
    """Ids and offsets, a row for each id, and the output, which PyTorch gives the table's type."""
    return sum(
        (len(bags.ids) + len(bags.offsets) - 1) * (INDEX_BYTES + width * number_bytes) for width, bags in batch.items()
    )


def seconds_per_batch(weights: dict[int, Tensor], batches: list[Batch]) -> float:
    def wait() -> float:
        if torch.get_default_device().type == "cuda":
            torch.cuda.synchronize(torch.get_default_device())
        return time.perf_counter()

    calls = -(-20 // len(batches)) * len(batches)
    times = []
    for _ in range(1 + ROUNDS):
        start = wait()
        for batch in itertools.islice(itertools.cycle(batches), calls):
            for width, (ids, offsets) in batch.items():
                torch.nn.functional.embedding_bag(ids, weights[width], offsets, mode="sum", include_last_offset=True)
        times.append((wait() - start) / calls)
    return statistics.median(times[1:])


def measure(workload: Workload) -> None:
    formats = {"fp32": torch.float32} | ({"fp16": torch.float16} if workload.name == "mlperf" else {})
    rotations = {"zipf": draw_rotation(workload, zipf=True), "uniform": draw_rotation(workload, zipf=False)}
    for format_name, dtype in formats.items():
        weights = {
            width: torch.rand(sum(table.rows for table in tables), width, dtype=dtype)
            for width, tables in workload.tables_by_width.items()
        }
        for distribution, batches in rotations.items():
            seconds = seconds_per_batch(weights, batches)
            moved = statistics.fmean(bytes_of(batch, dtype.itemsize) for batch in batches)
            name = f"lookup/{workload.name}/{format_name}/{distribution}/{workload.batch_size}"
            print(f"{name:44} {seconds * 1e6:11.1f} {moved / 1e6:10.1f} {moved / seconds / 1e9:9.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="PyTorch's name for it (default: cuda)")
    device = parser.parse_args().device
    workloads = [parse_workload(line) for line in sys.stdin if line.strip()]
    if not workloads:
        sys.exit("embedding_bag: expected the output of `cuda --shapes` on standard input, got nothing")
    if torch is None:
        print("SKIPPED: this Python has no PyTorch")
        return
    if device.startswith("cuda") and not torch.cuda.is_available():
        print(f"SKIPPED: PyTorch {torch.__version__} finds no GPU")
        return
    torch.set_default_device(device)
    torch.manual_seed(1)
    print(f"PyTorch {torch.__version__} on {device}\n{'case':44} {'time (us)':>11} {'MB':>10} {'GB/s':>9}")
    for workload in workloads:
        measure(workload)


if __name__ == "__main__":
    main()
