"""Single linear layers, against oneDNN and the core's peak."""

# mypy: disable-error-code="import-not-found"

import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch
from processor import FORMATS

from . import match, ours, with_onednn
from .peak import Peak
from contest import THREADS, Row, Setting

# Inputs and outputs: the largest layer of `dlrm`, and the first of a cross layer's two in `dcn`.
LAYERS = [(1024, 1024), (3456, 512)]
ROWS = [1, 32, 512]


def _measure_layer(layer: torch.nn.Linear, files: dict[str, Path]) -> Iterator[Row]:
    for rows in ROWS:
        inputs = [torch.randn(rows, layer.in_features) for _ in range(2)]
        expected = layer(torch.stack(inputs)).numpy()
        case = f"{layer.in_features}x{layer.out_features}, batch {rows}"
        for dense, threads in product(files, THREADS):
            torch.set_num_threads(threads)
            scorer = ours.scorer(files[dense], threads, [(x.numpy(),) for x in inputs])
            peers = {"onednn": with_onednn.settings(layer, inputs, dense)}
            peak = Peak(rows * layer.weight.numel(), threads) if dense == "fp32" else None
            yield from match.play(Setting("products", case, dense, None, threads), scorer, peers, expected, peak)


def measure() -> Iterator[Row]:
    torch.manual_seed(0)
    for inputs, outputs in LAYERS:
        layer = torch.nn.Linear(inputs, outputs).eval().requires_grad_(False)
        with tempfile.TemporaryDirectory() as folder:
            files = ours.write_files(layer, (torch.randn(4, inputs),), FORMATS, Path(folder))
            yield from _measure_layer(layer, files)
