"""Table formats, bad ids and the fused optimizers, which TorchRec takes from FBGEMM."""

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.quant import EmbeddingBagCollection as QuantizedCollection

from cases import Case, Draw, copy_of

STEPS = 10


def table_bytes(draw: Draw) -> Case:
    """Rows of many magnitudes, with one that is constant, one far from zero and one that lands on ties."""
    width = draw.choice([4, 8, 12, 20, 36])
    rows = draw.floats(6, width) * torch.tensor([1, 1e-3, 1e-6, 300, 0, 0.01]).unsqueeze(1)
    rows[4:] += draw.choice([0.3, -7.7, 100.1])
    ties = torch.tensor([[0, 15] + [draw.randrange(15) + 0.5 for _ in range(width - 2)]])
    rows = torch.cat([rows, ties, ties * 17])
    return {
        "rows": rows,
        "fp16": rows.half().view(torch.uint8),
        "bf16": rows.bfloat16().view(torch.uint8),
        "int8": torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(rows, 8),
        "int8_fp32_scale": torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(rows),
        "int4": torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(rows, 4),
    }


def quantized_by_torchrec(rows: torch.Tensor, data_type: DataType, batch: KeyedJaggedTensor) -> torch.Tensor:
    table = EmbeddingBagConfig(*rows.shape, name="t", feature_names=batch.keys())
    module = EmbeddingBagCollection([table], batch.weights_or_none() is not None)
    module.load_state_dict({"embedding_bags.t.weight": rows})
    observer = torch.quantization.PlaceholderObserver
    dtype = {DataType.FP16: torch.float16, DataType.INT8: torch.qint8, DataType.INT4: torch.quint4x2}[data_type]
    module.qconfig = torch.quantization.QConfig(observer.with_args(dtype=torch.float), observer.with_args(dtype=dtype))
    return QuantizedCollection.from_float(module)(batch).values()


def quantized_lookup(draw: Draw) -> Case:
    rows = draw.floats(5, draw.choice([4, 8, 20, 36]))
    batch = draw.batch(["a"], draw.randint(1, 4), "fixed", weighted=draw.flag())
    bags = {"offsets": batch.offsets(), "per_sample_weights": batch.weights_or_none(), "include_last_offset": True}
    fused = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(rows)
    return {
        "rows": rows,
        "input": batch,
        "fp16": quantized_by_torchrec(rows, DataType.FP16, batch),
        "int8": quantized_by_torchrec(rows, DataType.INT8, batch),
        "int4": quantized_by_torchrec(rows, DataType.INT4, batch),
        # TorchRec stores neither of these, so they are PyTorch's.
        "bf16": torch.nn.functional.embedding_bag(batch.values(), rows.bfloat16().float(), mode="sum", **bags),
        "int8_fp32_scale": torch.ops.quantized.embedding_bag_byte_rowwise_offsets(fused, batch.values(), **bags),
    }


def long_bag(draw: Draw) -> Case:
    """Its ids and weights follow a rule, so that they need not be stored."""
    rows, length, weighted = draw.floats(31, 8), [200, 3000, 40_000][draw.number // 2], draw.number % 2 == 1
    places = torch.arange(length)
    ids, weights = places * places % 1009 % 31, (1 + places % 7) / 8 if weighted else None
    batch = KeyedJaggedTensor(["t"], ids, weights, lengths=torch.tensor([length]))
    fused = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(rows)
    return {
        "rows": rows,
        "length": length,
        "weighted": weighted,
        "int8": quantized_by_torchrec(rows, DataType.INT8, batch),
        "int4": quantized_by_torchrec(rows, DataType.INT4, batch),
        "int8_fp32_scale": torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            fused, ids, torch.tensor([0]), per_sample_weights=weights
        ),
    }


def fused_table(rows: torch.Tensor, mean: bool, **options: object) -> SplitTableBatchedEmbeddingBagsCodegen:
    """One table that two features share."""
    module = SplitTableBatchedEmbeddingBagsCodegen(
        [(*rows.shape, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        feature_table_map=[0, 0],
        pooling_mode=PoolingMode.MEAN if mean else PoolingMode.SUM,
        **options,
    )
    module.split_embedding_weights()[0].copy_(rows)
    return module


def look_up(module: SplitTableBatchedEmbeddingBagsCodegen, batch: KeyedJaggedTensor) -> torch.Tensor:
    return module(batch.values().clone(), batch.offsets(), batch.weights_or_none())  # It overwrites bad ids.


def bad_ids(draw: Draw) -> Case:
    rows, mean = draw.floats(5, 4), draw.flag()
    batch = draw.batch(["a", "b"], 3, "fixed", weighted=not mean, rows=9)
    module = fused_table(rows, mean, optimizer=EmbOptimType.EXACT_SGD, learning_rate=1.0)
    output = look_up(module, batch)
    incoming = draw.floats(*output.shape)
    output.backward(incoming)
    return {
        "rows": rows,
        "mean": mean,
        "input": batch,
        "output": output,
        "incoming": incoming,
        "after_a_step": copy_of(module.split_embedding_weights()[0]),
    }


FUSED_RULES = {
    "sgd": {"optimizer": EmbOptimType.EXACT_SGD},
    "adagrad": {"optimizer": EmbOptimType.EXACT_ADAGRAD},
    "row_wise": {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD},
    "row_wise_l2": {
        "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "weight_decay": 0.1,
        "weight_decay_mode": WeightDecayMode.L2,
    },
    "row_wise_decoupled": {
        "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "weight_decay": 0.1,
        "weight_decay_mode": WeightDecayMode.DECOUPLE,
    },
}


def train_fused(rows: torch.Tensor, mean: bool, rule: str, steps: list[Case]) -> torch.Tensor:
    module = fused_table(rows, mean, learning_rate=0.05, eps=1e-8, **FUSED_RULES[rule])
    for step in steps:
        (look_up(module, step["input"]) - step["target"]).square().mean().backward()
    return copy_of(module.split_embedding_weights()[0])


def train_with_adam(rows: torch.Tensor, mean: bool, steps: list[Case]) -> torch.Tensor:
    """FBGEMM's Adam needs a GPU. SparseAdam differs from it only in where epsilon goes, so that is made negligible."""
    weight = torch.nn.Parameter(copy_of(rows))
    optimizer = torch.optim.SparseAdam([weight], lr=0.05, eps=1e-15)
    for step in steps:
        batch = step["input"]
        pooled = torch.nn.functional.embedding_bag(
            batch.values(),
            weight,
            batch.offsets(),
            mode="mean" if mean else "sum",
            sparse=True,
            per_sample_weights=batch.weights_or_none(),
            include_last_offset=True,
        )
        optimizer.zero_grad()
        (torch.cat(pooled.chunk(2), dim=1) - step["target"]).square().mean().backward()
        optimizer.step()
    return weight


def optimizer_steps(draw: Draw) -> Case:
    mean, weighted = draw.number % 3 == 1, draw.number % 3 == 2
    rows = draw.floats(12, draw.choice([4, 8]))
    steps = [
        {"input": draw.batch(["a", "b"], 2, "fixed", weighted, rows=11), "target": draw.floats(2, 2 * rows.shape[1])}
        for _ in range(STEPS)
    ]
    return {
        "rows": rows,
        "mean": mean,
        "steps": steps,
        **{rule: train_fused(rows, mean, rule, steps) for rule in FUSED_RULES},
        "adam": train_with_adam(rows, mean, steps),
    }


def scheduled_steps(draw: Draw) -> Case:
    """A table and a dense scale under torch.optim, each with a rate that changes at every step. Adam steps every row of
    a table, so every batch uses them all."""
    rule = ["SGD", "Adagrad", "Adam"][draw.number]
    rows, scale = draw.floats(3, 4), draw.floats(4)
    parameters = [torch.nn.Parameter(copy_of(start)) for start in (scale, rows)]
    settings = {} if rule == "SGD" else {"eps": 1e-8}
    optimizer = getattr(torch.optim, rule)([{"params": [each]} for each in parameters], lr=1.0, **settings)
    schedules = [lambda step: 0.1 * 0.7**step, lambda step: 0.02 * step]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedules)
    steps = []
    for _ in range(STEPS):
        target = draw.floats(3, 4)
        steps.append({"rates": scheduler.get_last_lr(), "target": target})
        optimizer.zero_grad()
        (parameters[1] * parameters[0] - target).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return {"rule": rule, "rows": rows, "scale": scale, "steps": steps, "trained": parameters}


COUNTS = {table_bytes: 24, quantized_lookup: 16, bad_ids: 8, optimizer_steps: 12, scheduled_steps: 3, long_bag: 6}
