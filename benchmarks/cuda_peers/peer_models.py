"""The cases of cuda_models.cu. The DLRM is PyTorch's layers over FBGEMM's tables."""

# mypy: disable-error-code="import-not-found, misc"

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from peer_batches import Bags, Table, draw_bags
from peer_tables import as_int32, served_tables, trained_tables
from peer_timing import device_seconds, graph_seconds, report

BATCH, LENGTH, WIDTH = 8192, 50, 64
DENSE_FEATURES = 13


def _mlp(*sizes: int) -> Any:
    return torch.nn.Sequential(
        *(m for pair in pairwise(sizes) for m in (torch.nn.Linear(*pair, device="cuda"), torch.nn.ReLU()))
    )


class Dlrm(torch.nn.Module):
    def __init__(self, tables: Any, table_count: int, width: int) -> None:
        super().__init__()
        self.tables = tables
        self.pairs = torch.triu_indices(table_count + 1, table_count + 1, 1, device="cuda")
        self.bottom = _mlp(DENSE_FEATURES, 512, 256, width)
        self.top = _mlp(width + self.pairs.shape[1], 1024, 1024, 512, 256).append(
            torch.nn.Linear(256, 1, device="cuda")
        )

    def forward(self, features: Any, bags: Bags) -> Any:
        dense = self.bottom(features)
        vectors = torch.cat([dense, self.tables(*bags)], 1).unflatten(1, (-1, dense.shape[1]))
        products = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def _serve_seconds(model: Dlrm, tables: Sequence[Table], batch_size: int) -> float:
    features, bags = torch.randn(batch_size, DENSE_FEATURES).cuda(), as_int32(draw_bags(tables, batch_size, zipf=True))
    with torch.no_grad():
        return graph_seconds(lambda: model(features, bags))


def _train_seconds(model: Dlrm, tables: Sequence[Table], batch_size: int, precision: str) -> float:
    features, labels = torch.randn(batch_size, DENSE_FEATURES).cuda(), torch.rand(batch_size).cuda()
    batches = [draw_bags(tables, batch_size, zipf=True) for _ in range(4)]
    optimizer = torch.optim.SGD([*model.bottom.parameters(), *model.top.parameters()], lr=0.01)

    def step(turn: int) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
            logits = model(features, batches[turn % len(batches)])
        torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), labels).backward()
        optimizer.step()

    torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")
    return device_seconds(step, calls=2)


def time_dlrm(tables: Sequence[Table]) -> None:
    served = Dlrm(served_tables(tables, "int8"), len(tables), tables[0].width)
    for batch_size in (1, 32, 512):
        report(f"serve/dlrm/graph/{batch_size}", "pytorch+fbgemm", _serve_seconds(served, tables, batch_size))
    trained = Dlrm(trained_tables(tables), len(tables), tables[0].width)
    for batch_size in (2048, 65536):
        for precision in ("fp32", "tf32", "bf16"):
            seconds = _train_seconds(trained, tables, batch_size, precision)
            report(f"train/dlrm/{precision}/{batch_size}", "pytorch+fbgemm", seconds)


def _dense_seconds(operation: Callable[[Any], Any], x: Any) -> float:
    with torch.inference_mode():
        return device_seconds(lambda _: operation(x), calls=5)


def time_dense_ops() -> None:
    operations: dict[str, Callable[[Any], Any]] = {
        "exp": torch.exp,
        "gelu": torch.nn.functional.gelu,
        "mask": lambda x: x.masked_fill(x < 0, -1),
        "softmax": lambda x: x.softmax(-1),
        "softmax_middle_axis": lambda x: x.softmax(1),
        "layer_norm": torch.nn.LayerNorm(WIDTH).cuda(),
        "sum_middle_axis": lambda x: x.sum(1),
        "transpose": lambda x: x.transpose(1, 2).contiguous(),
        "matmul": lambda x: x @ x.transpose(1, 2),
        "encoder_layer": torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True).eval().cuda(),
    }
    x = torch.randn(BATCH, LENGTH, WIDTH).cuda()
    for name, operation in operations.items():
        report(f"dense/{name}", "pytorch", _dense_seconds(operation, x))
