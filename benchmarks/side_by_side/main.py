"""Runs every workload beside its baselines. A ratio is the baseline's time over jagrec's."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import dense
import lookups
import models
import report
import sparse_types
from contest import Row

WORKLOADS: dict[str, Callable[[], Iterator[Row]]] = {
    **{name: partial(lookups.measure, name) for name in lookups.FORMATS},
    "regroup": sparse_types.measure_regroup,
    "kjt": sparse_types.measure_kjt,
    "update": models.measure_update,
    "dlrm_train": models.measure_training,
    "dlrm_serve": models.measure_serving,
    "dense": dense.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/compare", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument("--only", choices=WORKLOADS, action="append", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    options = parser.parse_args()
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"cannot write a file at {options.json}")

    rows = []
    for workload in options.only or WORKLOADS:
        for row in WORKLOADS[workload]():
            rows.append({**asdict(row.setting), "baseline": row.baseline, "ratio": round(row.ratio, 3)})
            print(*filter(None, rows[-1].values()), f"({row.our_seconds * 1e6:.1f} µs)", sep="  ", file=sys.stderr)
        if options.json:  # After each workload, so that a later failure loses nothing.
            options.json.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    print(report.table(rows), report.summary(rows), sep="\n\n")


if __name__ == "__main__":
    main()
