"""usage: report.py JSON [SVG [REQUESTS_SVG]]

Prints the rows that benchmarks/compare wrote as Markdown tables. It draws those beside FBGEMM and TorchRec in SVG, and
the whole requests in REQUESTS_SVG. It needs only Python.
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
LOOKUPS = ["mlperf", "onehot16", "onehot64", "serve1", "serve32", "cached"]
REQUESTS = ["dlrm", "dcn", "rank", "din"]
SEQUENCES = ["encode", "next_item"]
RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "aotinductor": "AOTInductor"}
FORMAT_COLOURS = {"fp32": "#0072b2", "int8": "#009e73", "bf16": "#8064a2"}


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
    ("`fbgemm`: `interact`, geometric mean", statistics.geometric_mean, _among("fbgemm", ["interact"])),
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
    ("`torchrec`: `dlrm_train`, fp32", min, _among("torchrec", ["dlrm_train"], "fp32")),
    ("`torchrec`: `dlrm_train`, bf16", min, _among("torchrec", ["dlrm_train"], "bf16")),
    ("`torchrec`: `rank_train`", min, _among("torchrec", ["rank_train"])),
    ("`torchrec`: `dlrm_serve`, batch 1", min, _among("torchrec", ["dlrm_serve"], "batch 1")),
    ("`torchrec`: `dlrm_serve`, batch 512", min, _among("torchrec", ["dlrm_serve"], "batch 512")),
    ("`torchrec`: `map_serve`, MCH", min, _among("torchrec", ["map_serve"], "MCH")),
    ("`torchrec`: `map_serve`, HashZch", min, _among("torchrec", ["map_serve"], "HashZch")),
    ("`torchrec`: `map_train`", min, _among("torchrec", ["map_train"])),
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


def _cell(rows: Iterable[Row], field: str, style: str = ".2f") -> str:
    """The field on one thread and on two, from the first of `rows` with each."""
    by_threads = _grouped(sorted(rows, key=lambda row: row["threads"]), "threads").values()
    return " / ".join(format(group[0][field], style) for group in by_threads)


def _against(baseline: str, rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["baseline"] == baseline]


def _against_runtimes(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["baseline"] in RUNTIMES]


def _against_best(rows: Iterable[Row]) -> list[Row]:
    """For each setting, the row of the fastest runtime."""
    groups = _grouped(_against_runtimes(rows), "workload", "case", "format", "threads")
    return [min(group, key=lambda row: row["ratio"]) for group in groups.values()]


def requests_table(rows: list[Row]) -> str:
    lines = []
    for (workload, *labels), group in _grouped(_against_runtimes(rows), "workload", "case", "format").items():
        ratios = [_cell(_against(name, group), "ratio") for name in RUNTIMES]
        ours = [_cell(group, "our_p50_us", ",.0f"), _cell(group, "our_p99_over_p50")]
        lines.append([f"`{workload}`", *labels, *ratios, _cell(_against_best(group), "ratio"), *ours])
    return _markdown(["Workload", "Case", "Format", *RUNTIMES.values(), "Best peer", "p50, µs", "p99 / p50"], lines)


def errors_table(rows: list[Row]) -> str:
    """Each side's greatest error over a workload's cases, as a share of the scores' standard deviation."""
    lines = []
    for (workload, dense), group in _grouped(_against_runtimes(rows), "workload", "format").items():
        errors = [[row["our_error"] for row in group]]
        errors += [[row["baseline_error"] for row in _against(name, group)] for name in RUNTIMES]
        lines.append([f"`{workload}`", dense, *(f"{max(own):.2g}" if own else "" for own in errors)])
    return _markdown(["Workload", "Format", "jagrec's error", *(f"{name}'s" for name in RUNTIMES.values())], lines)


def products_table(rows: list[Row]) -> str:
    """The single layers, and the requests that are also timed against the peak."""
    chosen = [row for row in rows if row["baseline"] not in RUNTIMES]
    lines = []
    for (workload, *labels), group in _grouped(chosen, "workload", "case", "format").items():
        ratios = [_cell(_against("onednn", group), "ratio"), _cell(_against("limit", group), "ratio", ".0%")]
        lines.append([f"`{workload}`", *labels, *ratios, _cell(group, "our_p50_us", ",.0f")])
    return _markdown(["Workload", "Case", "Format", "oneDNN", "Share of peak", "p50, µs"], lines)


def sequences_table(rows: list[Row]) -> str:
    peers = [name for (name,) in _grouped(rows, "baseline")]
    lines = []
    for (workload, case), group in _grouped(rows, "workload", "case").items():
        ratios = [_cell(_against(name, group), "ratio") for name in peers]
        lines.append([f"`{workload}`", case, *ratios, _cell(group, "our_ms", ",.0f")])
    return _markdown(["Workload", "Case", *peers, "jagrec, ms"], lines)


def _split(rows: list[Row]) -> tuple[list[Row], list[Row], list[Row]]:
    """The rows that time jagrec's C++ on sparse features, those that time its Python package, and the sequences'."""
    packaged = [*REQUESTS, "products"]
    return (
        [row for row in rows if row["workload"] not in packaged + SEQUENCES],
        [row for row in rows if row["workload"] in packaged],
        [row for row in rows if row["workload"] in SEQUENCES],
    )


def tables(rows: list[Row]) -> str:
    """Every table that has a line."""
    native, packaged, sequences = _split(rows)
    texts = [table(native), summary(native), requests_table(packaged), errors_table(packaged), products_table(packaged)]
    return "\n\n".join(text for text in [*texts, sequences_table(sequences)] if len(text.splitlines()) > 2)


def _svg(parts: list[str], height: int) -> str:
    size = f'width="820" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def chart(rows: list[Row]) -> str:
    """A line for each workload and baseline, with a dot for each row, on a logarithmic axis."""
    colours = dict(zip(BASELINES, ["#0072b2", "#56b4e9", "#777777", "#d55e00"], strict=True))
    ordered = sorted(rows, key=lambda row: BASELINES.index(row["baseline"]))
    groups = _grouped(ordered, "baseline", "workload")
    bottom = 40 + 18 * len(groups)

    def x_of(ratio: float) -> str:
        return f"{430 + 60 * math.log2(ratio):.1f}"

    parts = ['<text x="10" y="18">The baseline\'s time over jagrec\'s. To the right of 1, jagrec is faster.</text>']
    for ratio in (0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64):
        stroke = "black" if ratio == 1 else "#dddddd"
        parts.append(f'<path d="M{x_of(ratio)} 30V{bottom}" stroke="{stroke}"/>')
        parts.append(f'<text x="{x_of(ratio)}" y="{bottom + 16}" text-anchor="middle">{ratio:g}</text>')
    for i, ((baseline, workload), group) in enumerate(groups.items()):
        y = 44 + 18 * i
        parts.append(f'<g fill="{colours[baseline]}"><text x="10" y="{y + 4}">{baseline}: {workload}</text>')
        parts += [f'<circle cx="{x_of(row["ratio"])}" cy="{y}" r="4" opacity="0.6"/>' for row in group]
        parts.append("</g>")
    return _svg(parts, bottom + 30)


def requests_chart(rows: list[Row]) -> str:
    """A panel for each format and a line for each case. Bars start at 1 on a logarithmic axis, so losses point left."""
    best = _against_best(rows)
    lines = _grouped(best, "workload", "case")
    formats = [dense for (dense,) in _grouped(best, "format")]
    powers = [math.log2(row["ratio"]) for row in best]
    lowest, highest = min(math.floor(min(powers)), -1), max(math.ceil(max(powers)), 1)
    top, panel_width = 70, 660 / len(formats)
    bottom = top + 30 * len(lines)

    def x_of(ratio: float, dense: str) -> float:
        share = (math.log2(ratio) - lowest) / (highest - lowest)
        return 160 + panel_width * formats.index(dense) + (panel_width - 44) * share

    parts = [
        '<text x="10" y="20" font-weight="bold">The fastest of ONNX Runtime, OpenVINO and AOTInductor: '
        "its time over jagrec's</text>",
        '<text x="10" y="38">Above 1, jagrec is faster. Orange bars are losses. '
        "The upper bar is on one thread, and the paler one on two.</text>",
    ]
    for i, ((workload, case), group) in enumerate(lines.items()):
        y = top + 30 * i
        if i % 2 == 0:
            parts.insert(0, f'<rect y="{y}" width="820" height="30" fill="#f4f4f4"/>')
        parts.append(f'<text x="10" y="{y + 19}"><tspan font-weight="bold">{workload}</tspan>, {case}</text>')
        for row in group:
            one, end = x_of(1, row["format"]), x_of(row["ratio"], row["format"])
            bar_y, opacity = (y + 3, 1) if row["threads"] == 1 else (y + 16, 0.55)
            colour = FORMAT_COLOURS[row["format"]] if row["ratio"] >= 1 else "#d55e00"
            parts.append(f'<path d="M{one:.1f} {bar_y}H{end:.1f}v11H{one:.1f}z" fill="{colour}" opacity="{opacity}"/>')
            parts.append(f'<text x="{max(one, end) + 4:.1f}" y="{bar_y + 10}" font-size="11">{row["ratio"]:.2f}</text>')
    for dense in formats:
        one = x_of(1, dense)
        parts.append(f'<text x="{one:.1f}" y="{top - 8}" font-weight="bold" text-anchor="middle">{dense}</text>')
        parts.append(f'<path d="M{one:.1f} {top}V{bottom}" stroke="black"/>')
        for ratio in (2**power for power in range(lowest, highest + 1)):
            x = f"{x_of(ratio, dense):.1f}"
            parts.append(f'<path d="M{x} {bottom}v4" stroke="black"/>')
            parts.append(f'<text x="{x}" y="{bottom + 17}" font-size="11" text-anchor="middle">{ratio:g}</text>')
    return _svg(parts, bottom + 28)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3, 4):
        sys.exit(__doc__)
    measured = json.loads(Path(sys.argv[1]).read_text())
    print(tables(measured))
    # A chart with no rows is left as it was, so that a run of some workloads does not blank the others'.
    charts = [(chart, _split(measured)[0]), (requests_chart, _against_runtimes(measured))]
    for name, (draw, drawn) in zip(sys.argv[2:], charts, strict=False):
        if drawn:
            Path(name).write_text(draw(drawn))
