"""Lookups, updates and regrouping. FBGEMM runs without its bounds check, and is imported only where it is used."""

# mypy: disable-error-code="import-not-found"

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, product
from typing import Any

import torch
from peer_batches import Bags, Table, Workload, draw_bags, draw_rotation
from peer_timing import device_seconds, report

FLOAT_TYPES = {"fp32": torch.float32, "fp16": torch.float16}


def _case(part: str, workload: Workload, variant: str, zipf: bool) -> str:
    return f"{part}/{workload.name}/{variant}/{'zipf' if zipf else 'uniform'}/{workload.batch_size}"


def _rotation(groups: list[list[Table]], batch_size: int, zipf: bool, joined: bool = False) -> list[list[Bags]]:
    return draw_rotation(lambda: [draw_bags(tables, batch_size, zipf, joined) for tables in groups])


def _lookup_seconds(modules: Sequence[Callable[[Any, Any], Any]], batches: list[list[Bags]]) -> float:
    def look_up(turn: int) -> None:
        for module, bags in zip(modules, batches[turn % len(batches)], strict=True):
            module(*bags)

    with torch.no_grad():
        return device_seconds(look_up)


def time_embedding_bag(workload: Workload) -> None:
    """Tables of one width are joined into one call, and the outputs are left apart, in the tables' type."""
    widths = {table.width for table in workload.tables}
    groups = [[table for table in workload.tables if table.width == width] for width in widths]
    make = partial(torch.nn.EmbeddingBag, mode="sum", include_last_offset=True, device="cuda")
    for zipf in (True, False):
        batches = _rotation(groups, workload.batch_size, zipf, joined=True)
        for name in sorted(FLOAT_TYPES.keys() & workload.formats):
            modules = [
                make(sum(table.rows for table in tables), tables[0].width, dtype=FLOAT_TYPES[name]) for tables in groups
            ]
            report(_case("lookup", workload, name, zipf), "pytorch", _lookup_seconds(modules, batches))


def trained_tables(tables: Sequence[Table], format_name: str = "fp32", optimizer: str = "exact_sgd") -> Any:
    import fbgemm_gpu.split_table_batched_embeddings_ops_training as fbgemm

    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.width, fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA) for table in tables],
        weights_precision=fbgemm.SparseType(format_name),
        optimizer=fbgemm.OptimType(optimizer),
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
    )


def served_tables(tables: Sequence[Table], format_name: str) -> Any:
    import fbgemm_gpu.split_table_batched_embeddings_ops_inference as fbgemm

    stored = fbgemm.SparseType(format_name)
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", table.rows, table.width, stored, fbgemm.EmbeddingLocation.DEVICE) for table in tables],
        output_dtype=fbgemm.SparseType.FP32,
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
        device=torch.cuda.current_device(),
    )
    module.fill_random_weights()
    return module


def as_int32(bags: Bags) -> Bags:
    return Bags(bags.ids.int(), bags.offsets.int())


def time_fbgemm_lookups(workload: Workload) -> None:
    """The faster of its kernels for training and for inference, which gets int32 ids."""
    rotations = {zipf: _rotation([workload.tables], workload.batch_size, zipf) for zipf in (True, False)}
    for name in workload.formats:
        served = served_tables(workload.tables, name)
        trained = trained_tables(workload.tables, name) if name in FLOAT_TYPES else None
        for zipf, batches in rotations.items():
            times = [_lookup_seconds([served], [[as_int32(bags)] for (bags,) in batches])]
            if trained is not None:
                times.append(_lookup_seconds([trained], batches))
            report(_case("lookup", workload, name, zipf), "fbgemm", min(times))


def _update_seconds(module: Any, batches: list[list[Bags]]) -> float:
    turns = count()
    outputs = []
    gradient = torch.randn_like(module(*batches[0][0]))

    def forward() -> None:
        outputs.append(module(*batches[next(turns) % len(batches)][0]))

    return device_seconds(lambda _: outputs.pop().backward(gradient), calls=1, prepare=forward)


def time_fbgemm_updates(workload: Workload) -> None:
    optimizers = {"sgd": "exact_sgd", "rowwise_adagrad": "exact_row_wise_adagrad"}
    for name, zipf in product(optimizers, (True, False)):
        module = trained_tables(workload.tables, optimizer=optimizers[name])
        batches = _rotation([workload.tables], workload.batch_size, zipf)
        report(_case("update", workload, name, zipf), "fbgemm", _update_seconds(module, batches))


def time_fbgemm_regroup(batch_size: int) -> None:
    """The widths of cuda.cu, in another order."""
    draws = random.Random(0)
    keys = [[f"{side}.{key}" for key in range(128)] for side in range(2)]
    widths = [draws.sample([16 * (1 + key % 8) for key in range(128)], 128) for _ in keys]
    shuffled = draws.sample(keys[0] + keys[1], 256)
    inputs = [torch.randn(batch_size, sum(side), device="cuda") for side in widths]
    plan = torch.ops.fbgemm.kt_regroup_arguments(inputs[0], keys, widths, [shuffled[:128], shuffled[128:]])
    seconds = device_seconds(lambda _: torch.ops.fbgemm.permute_multi_embedding(inputs, *plan))
    report(f"regroup/forward/{batch_size}", "fbgemm", seconds)
