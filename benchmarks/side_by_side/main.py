"""Runs every workload beside its baselines. A ratio is the baseline's time over jagrec's."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import report
from contest import Row

# For each workload, the module and function that measure it, and the function's arguments. A module is imported only if
# it is needed, since some need the `native` module, and others the Python package and the other runtimes.
WORKLOADS = {
    **{name: ("lookups", "measure", name) for name in report.LOOKUPS},
    "interact": ("lookups", "measure_with_consumer"),
    "regroup": ("sparse_types", "measure_regroup"),
    "kjt": ("sparse_types", "measure_kjt"),
    "update": ("models", "measure_update"),
    "dlrm_train": ("models", "measure_training"),
    "rank_train": ("rank", "measure"),
    "dlrm_serve": ("models", "measure_serving"),
    "dense": ("dense", "measure"),
    "map_serve": ("id_maps", "measure_serving"),
    "map_train": ("id_maps", "measure_training"),
    "encode": ("sequences", "measure_serving"),
    "next_item": ("sequences", "measure_training"),
    **{name: ("whole_requests.requests", "measure", name) for name in report.REQUESTS},
    "products": ("whole_requests.products", "measure"),
}


def _needs(workload: str) -> list[str]:
    """What benchmarks/compare must build or install for it."""
    if workload in report.REQUESTS:
        return ["package", "peers"]
    if workload in report.SEQUENCES:
        return ["native", "package", "peers"]
    return ["package"] if workload == "products" else ["native"]


def _measure(module: str, function: str, *arguments: str) -> Iterator[Row]:
    with redirect_stdout(sys.stderr):  # NNCF prints its progress.
        yield from getattr(importlib.import_module(module), function)(*arguments)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/compare", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument("--only", choices=WORKLOADS, action="append", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--needs", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"cannot write a file at {options.json}")
    # Always in this order, since the whole requests change how the process allocates.
    workloads = [name for name in WORKLOADS if not options.only or name in options.only]
    if "MOVIELENS" not in os.environ:
        if set(options.only or []) & set(report.SEQUENCES):
            parser.error("set MOVIELENS to a folder with ratings.csv and movies.csv")
        workloads = [name for name in workloads if name not in report.SEQUENCES]
    if options.needs:
        print(*{need for workload in workloads for need in _needs(workload)}, sep="\n")
        return

    rows = []
    for workload in workloads:
        for row in _measure(*WORKLOADS[workload]):
            rows.append({**asdict(row.setting), "baseline": row.baseline, "ratio": round(row.ratio, 3)})
            print(*filter(None, rows[-1].values()), f"({row.our_seconds * 1e6:.1f} µs)", sep="  ", file=sys.stderr)
            rows[-1].update(row.details)
        if options.json:  # After each workload, so that a later failure loses nothing.
            options.json.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    print(report.tables(rows))


if __name__ == "__main__":
    main()
