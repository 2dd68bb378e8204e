"""usage: report.py JSON [SVG]

Prints the rows that benchmarks/compare wrote as two Markdown tables, and draws them. It needs only Python.
"""

import json
import math
import statistics
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

BASELINES = ["fbgemm", "fbgemm_default", "limit", "torchrec"]
LOOKUPS = {"mlperf", "onehot16", "onehot64", "serve1", "serve32", "cached"}


def _among(baseline: str, workloads: Iterable[str], *words: str) -> Callable[[Row], bool]:
    """Selects the rows whose case and format have all of `words`."""
    return lambda row: (
        row["baseline"] == baseline
        and row["workload"] in workloads
        and set(words) <= {*row["case"].split(", "), row["format"]}
    )


# Each line of the summary: its baseline and workload, and how it sums up which rows.
SUMMARY: list[tuple[str, Callable[[list[float]], float], Callable[[Row], bool]]] = [
    ("`fbgemm`: Lookups, lowest", min, _among("fbgemm", LOOKUPS)),
    ("`fbgemm`: Lookups, geometric mean", statistics.geometric_mean, _among("fbgemm", LOOKUPS)),
    ("`fbgemm_default`: Lookups, geometric mean", statistics.geometric_mean, _among("fbgemm_default", LOOKUPS)),
    ("`limit`: `mlperf` fp32", min, _among("limit", ["mlperf"], "fp32")),
    ("`limit`: `regroup`, batch 1024", min, _among("limit", ["regroup"], "batch 1024")),
    ("`torchrec`: Lookups, lowest", min, _among("torchrec", LOOKUPS)),
    ("`torchrec`: Lookups, geometric mean", statistics.geometric_mean, _among("torchrec", LOOKUPS)),
    ("`torchrec`: `serve1`", min, _among("torchrec", ["serve1"])),
    ("`torchrec`: `kjt` and `regroup`, batch 32", min, _among("torchrec", ["kjt", "regroup"], "batch 32")),
    ("`torchrec`: `kjt`, batch 2048", min, _among("torchrec", ["kjt"], "batch 2048")),
    ("`torchrec`: `regroup`, batch 1024", min, _among("torchrec", ["regroup"], "batch 1024")),
    ("`torchrec`: `update`", min, _among("torchrec", ["update"])),
    ("`torchrec`: `dlrm_train`", min, _among("torchrec", ["dlrm_train"])),
    ("`torchrec`: `dlrm_serve`, batch 1", min, _among("torchrec", ["dlrm_serve"], "batch 1")),
    ("`torchrec`: `dlrm_serve`, batch 512", min, _among("torchrec", ["dlrm_serve"], "batch 512")),
]


def _markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *lines])


def _grouped(rows: Iterable[Row], *fields: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[field] for field in fields), []).append(row)
    return groups


def table(rows: list[Row]) -> str:
    """A cell has the ratio on one thread and on two."""
    lines = []
    for (workload, *labels), group in _grouped(rows, "workload", "case", "format", "ids").items():
        group.sort(key=lambda row: row["threads"])
        cells = [" / ".join(f"{row['ratio']:.2f}" for row in group if row["baseline"] == name) for name in BASELINES]
        lines.append([f"`{workload}`", *(label or "" for label in labels), *cells])
    return _markdown(["Workload", "Case", "Format", "Ids", *(f"`{name}`" for name in BASELINES)], lines)


def summary(rows: list[Row]) -> str:
    lines = []
    for name, summarize, selects in SUMMARY:
        by_threads = _grouped(sorted(filter(selects, rows), key=lambda row: row["threads"]), "threads").values()
        figures = [summarize([row["ratio"] for row in group]) for group in by_threads]
        if figures:
            lines.append([*name.split(": "), *(f"{x:.2f}" for x in figures)])
    return _markdown(["Baseline", "Workload", "1 thread", "2 threads"], lines)


def chart(rows: list[Row]) -> str:
    """A line for each workload and baseline, with a dot for each row, on a logarithmic axis."""
    colours = dict(zip(BASELINES, ["#0072b2", "#56b4e9", "#777777", "#d55e00"], strict=True))
    ordered = sorted(rows, key=lambda row: BASELINES.index(row["baseline"]))
    groups = _grouped(ordered, "baseline", "workload")
    bottom = 40 + 18 * len(groups)

    def x_of(ratio: float) -> str:
        return f"{430 + 60 * math.log2(ratio):.1f}"

    parts = [f'<rect width="820" height="{bottom + 30}" fill="white"/>']
    parts.append('<text x="10" y="18">The baseline\'s time over jagrec\'s. To the right of 1, jagrec is faster.</text>')
    for ratio in (0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64):
        stroke = "black" if ratio == 1 else "#dddddd"
        parts.append(f'<path d="M{x_of(ratio)} 30V{bottom}" stroke="{stroke}"/>')
        parts.append(f'<text x="{x_of(ratio)}" y="{bottom + 16}" text-anchor="middle">{ratio:g}</text>')
    for i, ((baseline, workload), group) in enumerate(groups.items()):
        y = 44 + 18 * i
        parts.append(f'<g fill="{colours[baseline]}"><text x="10" y="{y + 4}">{baseline}: {workload}</text>')
        parts += [f'<circle cx="{x_of(row["ratio"])}" cy="{y}" r="4" opacity="0.6"/>' for row in group]
        parts.append("</g>")
    size = f'width="820" height="{bottom + 30}" font-family="sans-serif" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n' + "\n".join(parts) + "\n</svg>\n"


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    measured = json.loads(Path(sys.argv[1]).read_text())
    print(table(measured), summary(measured), sep="\n\n")
    if len(sys.argv) == 3:
        Path(sys.argv[2]).write_text(chart(measured))
