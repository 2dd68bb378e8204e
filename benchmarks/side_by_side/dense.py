"""Dense ops and a transformer layer on a batch of histories, against PyTorch's."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import native
import torch
from native_contest import Peer, cpu_of

from contest import THREADS, Row, Setting, compare, expect_agreement

BATCH, LENGTH, WIDTH = 64, 50, 64


def _operations() -> dict[str, Callable[[Any], Any]]:
    encoder = torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True).eval()
    encoder.load_state_dict({name: torch.tensor(array) for name, array in native.encoder_weights(WIDTH).items()})
    return {
        "exp": torch.exp,
        "sigmoid": torch.sigmoid,
        "gelu": torch.nn.functional.gelu,
        "mask": lambda x: x.masked_fill(x < 0, -1),
        "softmax": lambda x: x.softmax(-1),
        "softmax, middle axis": lambda x: x.softmax(1),
        "layer_norm": torch.nn.LayerNorm(WIDTH),
        "sum, middle axis": lambda x: x.sum(1),
        "transpose": lambda x: x.transpose(1, 2).contiguous(),
        "matmul": lambda x: x @ x.transpose(1, 2),
        "encoder layer": encoder,
    }


def _peer(operation: Callable[[Any], Any], x: Any) -> Peer:
    return Peer(lambda _: operation(x), lambda result: [result])


def measure() -> Iterator[Row]:
    x = torch.randn(BATCH, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0))
    rows = native.Floats(x.flatten(0, 1).numpy())
    for (name, operation), threads in product(_operations().items(), THREADS):
        ours = native.dense_operation(name, rows, LENGTH, cpu_of(threads))
        peer = _peer(operation, x)
        with torch.inference_mode():
            expect_agreement(ours, [peer])
            results = compare(Setting("dense", name, "fp32", None, threads), ours, {"torchrec": [peer]})
        yield from results
