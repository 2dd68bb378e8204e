"""The embedding modules, forward and backward."""

import torch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from cases import Case, Draw, copy_of, gradient_of

ROWS = 5
KEYS = ["a", "b", "c", "unused"]


def bag_tables(draw: Draw, weighted: bool, prefix: str = "", shared: bool = True) -> list[EmbeddingBagConfig]:
    """TorchRec has no weighted mean."""
    features = [draw.sample(KEYS[:3], draw.randint(1, 2)) for _ in range(draw.randint(1, 3))]
    return [
        EmbeddingBagConfig(
            num_embeddings=ROWS,
            embedding_dim=draw.choice([1, 2, 3, 4, 7, 8, 17]),
            name=f"{prefix}t{i}",
            feature_names=[prefix + name for name in names],
            pooling=PoolingType.SUM if weighted or draw.flag() else PoolingType.MEAN,
        )
        for i, names in enumerate(features if shared else [["b", "a"], ["c"]])
    ]


def describe(tables: list[EmbeddingBagConfig] | list[EmbeddingConfig]) -> list[Case]:
    return [
        {
            "name": table.name,
            "rows": table.num_embeddings,
            "width": table.embedding_dim,
            "features": table.feature_names,
            "mean": getattr(table, "pooling", None) == PoolingType.MEAN,
        }
        for table in tables
    ]


def randomize(module: torch.nn.Module, draw: Draw) -> dict[str, torch.Tensor]:
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(draw.floats(*parameter.shape))
    return {name: copy_of(tensor) for name, tensor in module.state_dict().items()}


def backward(module: torch.nn.Module, outputs: list[torch.Tensor], draw: Draw) -> Case:
    """The gradients of the sum of each output times a random tensor."""
    incoming = [draw.floats(*output.shape) for output in outputs]
    torch.autograd.backward(outputs, incoming)
    return {"incoming": incoming, "gradients": {name: gradient_of(p) for name, p in module.named_parameters()}}


def pooled_batch(draw: Draw, keys: list[str], samples: int, weighted: bool) -> KeyedJaggedTensor:
    batch = draw.batch(draw.shuffled(keys), samples, draw.choice(["fixed", "deduplicated"]), weighted, ROWS)
    if weighted:
        batch.weights().requires_grad_()
    return batch


def embedding_bags(draw: Draw) -> Case:
    weighted = draw.number % 2 == 1
    tables = bag_tables(draw, weighted)
    module = EmbeddingBagCollection(tables, weighted)
    state = randomize(module, draw)
    batch = pooled_batch(draw, KEYS, draw.randint(1, 4), weighted)
    output = module(batch)
    return {
        "tables": describe(tables),
        "state": state,
        "input": batch,
        "output": output,
        **backward(module, [output.values()], draw),
        "weight_gradient": gradient_of(batch.weights()) if weighted else None,
    }


def embeddings(draw: Draw) -> Case:
    width = draw.choice([1, 3, 8, 17])
    tables = [EmbeddingConfig(ROWS, width, t.name, feature_names=t.feature_names) for t in bag_tables(draw, False)]
    module = EmbeddingCollection(tables)
    state = randomize(module, draw)
    batch = draw.batch(draw.shuffled(KEYS), draw.randint(1, 3), draw.choice(["fixed", "variable", "deduplicated"]))
    output = module(batch)
    return {
        "tables": describe(tables),
        "state": state,
        "input": batch,
        "keys": list(output),
        "output": list(output.values()),
        **backward(module, [feature.values() for feature in output.values()], draw),
    }


def pooled_arch(draw: Draw) -> Case:
    """TorchRec has not published PooledEmbeddingArch, so this is what it stands for: two collections and a regroup."""
    tables, weighted_tables = bag_tables(draw, False), bag_tables(draw, True, "w")
    plain, weighted = EmbeddingBagCollection(tables), EmbeddingBagCollection(weighted_tables, True)
    module = torch.nn.ModuleDict({"embedding_modules": torch.nn.ModuleDict(dict(plain.embedding_bags))})
    module["embedding_modules"].update(dict(weighted.embedding_bags))
    state = randomize(module, draw)
    samples = draw.randint(1, 4)
    batch = pooled_batch(draw, KEYS, samples, False)
    weighted_batch = pooled_batch(draw, ["w" + key for key in KEYS], samples, True)
    pooled = [plain(batch), weighted(weighted_batch)]
    groups = [draw.choices(pooled[0].keys() + pooled[1].keys(), k=draw.randint(1, 4)) for _ in range(2)]
    outputs = KeyedTensor.regroup(pooled, groups)
    return {
        "tables": describe(tables),
        "weighted_tables": describe(weighted_tables),
        "groups": groups,
        "state": state,
        "input": batch,
        "weighted_input": weighted_batch,
        "outputs": outputs,
        **backward(module, outputs, draw),
        "weight_gradient": gradient_of(weighted_batch.weights()),
    }


def position_weights(draw: Draw) -> Case:
    module = PositionWeightedModule(draw.randint(4, 6))
    initial = copy_of(module.position_weight)
    state = randomize(module, draw)
    bags = draw.jagged(draw.randint(1, 5), (), draw.flag())
    output = module(bags)
    return {
        "initial": initial,
        "state": state,
        "input": bags,
        "output": output,
        **backward(module, [output.weights()], draw),
    }


def position_collection(draw: Draw) -> Case:
    lengths = {key: draw.randint(4, 6) for key in draw.sample(KEYS, 2)}
    module = PositionWeightedModuleCollection(lengths)
    state = randomize(module, draw)
    batch = draw.batch(draw.shuffled(KEYS), draw.randint(2, 4), draw.choice(["fixed", "variable"]), draw.flag())
    output = module(batch)
    return {
        "lengths": list(lengths.items()),
        "state": state,
        "input": batch,
        "output": output,
        **backward(module, [output.weights()], draw),
    }


def feature_processed(draw: Draw) -> Case:
    is_collection = draw.number % 2 == 0
    tables = bag_tables(draw, True, shared=False)
    lengths = {key: draw.randint(4, 6) for key in (KEYS[:2] if is_collection else KEYS[:3])}
    processors = (
        PositionWeightedModuleCollection(lengths)
        if is_collection
        else {key: PositionWeightedModule(length) for key, length in lengths.items()}
    )
    module = FeatureProcessedEmbeddingBagCollection(EmbeddingBagCollection(tables, True), processors)
    state = randomize(module, draw)
    batch = draw.batch(draw.shuffled(KEYS), draw.randint(1, 4), "fixed", draw.flag())
    output = module(batch)
    return {
        "tables": describe(tables),
        "is_collection": is_collection,
        "lengths": list(lengths.items()),
        "state": state,
        "input": batch,
        "output": output,
        **backward(module, [output.values()], draw),
    }


COUNTS = {
    embedding_bags: 48,
    embeddings: 20,
    pooled_arch: 16,
    position_weights: 8,
    position_collection: 12,
    feature_processed: 16,
}
