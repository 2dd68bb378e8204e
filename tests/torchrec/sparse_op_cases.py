"""A call of each op on jagged batches. TorchRec answers where it has the op, and PyTorch's indexing where it does not.

A keyed batch is five operands: values, weights, offsets, strides and inverse indices.
"""

import itertools
import struct

import torch
from dense_op_cases import Case, floats
from torch.func import functional_call
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

KEYS = ["a", "b"]
VALUES = torch.tensor([3, 1, 1, 4, 0, 2, 2, 3])
OFFSETS = torch.tensor([0, 2, 2, 5, 6, 7, 8])  # Three samples.
TABLE = {"name": "t", "num_embeddings": 5, "embedding_dim": 4, "feature_names": ["b", "a"]}
LOOKUP = {
    "tables": [TABLE | {"pooling": "sum", "data_type": "fp32", "bad_ids": "throw_error"}],
    "inputs": [{"keys": KEYS, "table_count": 1}],
}


def batch(weighted=True):
    return [VALUES, floats(8) if weighted else None, OFFSETS, None, None]


def keyed(values, weights, offsets, *_):
    return KeyedJaggedTensor(KEYS, values, weights, offsets=offsets)


def pooled(*operands):
    module = EmbeddingBagCollection([EmbeddingBagConfig(**TABLE)], is_weighted=True)
    return functional_call(module, {"embedding_bags.t.weight": operands[5]}, keyed(*operands))


def unpooled(*operands):
    module = EmbeddingCollection([EmbeddingConfig(**TABLE)])
    rows = functional_call(module, {"embeddings.t.weight": operands[5]}, keyed(*operands))
    return [rows["b"].values(), rows["a"].values(), rows["b"].offsets(), rows["a"].offsets()]


def position_weighted(vector):
    module = PositionWeightedModuleCollection({"a": 3})
    module.position_weights_dict["a"] = vector
    return module


def position_weights(*operands):
    return position_weighted(operands[5])(keyed(*operands)).weights()


def feature_processed(*operands):
    bags = EmbeddingBagCollection([EmbeddingBagConfig(**TABLE)], is_weighted=True)
    module = FeatureProcessedEmbeddingBagCollection(bags, PositionWeightedModuleCollection({"a": 3, "b": 3}))
    module._feature_processors.position_weights_dict |= {"a": operands[6], "b": operands[7]}
    weights = {"_embedding_bag_collection.embedding_bags.t.weight": operands[5]}
    return functional_call(module, weights, keyed(*operands)).values()


def bags_of(offsets):
    return [list(range(start, end)) for start, end in itertools.pairwise(offsets.tolist())]


def taken(values, weights, bags):
    """The batch whose bags have the values at these positions."""
    positions = torch.tensor([position for bag in bags for position in bag], dtype=torch.long)
    offsets = torch.tensor([0] + [len(bag) for bag in bags]).cumsum(0)
    return [values[positions], None if weights is None else weights[positions], offsets]


def rearranged(choose, *rest):
    return lambda values, weights, offsets, *_: [*taken(values, weights, choose(bags_of(offsets))), *rest]


def permuted(*operands):
    """TorchRec has no gradient for the weights, so it permutes their positions."""
    positions = keyed(torch.arange(8), None, operands[2]).permute([1, 0])
    return [operands[0][positions.values()], operands[1][positions.values()], positions.offsets(), None, None]


def joined(*operands):
    first, second = bags_of(operands[2]), [[8 + at for at in bag] for bag in bags_of(operands[7])]
    values, weights = (torch.cat([operands[slot], operands[5 + slot]]) for slot in (0, 1))
    return [*taken(values, weights, first[:3] + second[:3] + first[3:] + second[3:]), None, None]


def crossed_id(first, second, buckets):
    """SplitMix64, seeded with the first id, at the second."""

    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    return mix((mix(first) + (second + 1) * 0x9E3779B97F4A7C15) % 2**64) % buckets


def crossed(values, weights, offsets, *_):
    bags = bags_of(offsets)
    pairs = [list(itertools.product(bags[sample], bags[3 + sample])) for sample in range(3)]
    left, right = torch.tensor([pair for bag in pairs for pair in bag]).T
    ids = torch.tensor(
        [crossed_id(a, b, 11) for a, b in zip(values[left].tolist(), values[right].tolist(), strict=True)]
    )
    ends = 8 + torch.tensor([len(bag) for bag in pairs]).cumsum(0)
    return [
        torch.cat([values, ids]),
        torch.cat([weights, weights[left] * weights[right]]),
        torch.cat([offsets, ends]),
        None,
        None,
    ]


def unpadded(dense, offsets):
    jagged = JaggedTensor.from_dense_lengths(
        torch.arange(dense[..., 0].numel()).reshape(dense.shape[:2]), offsets.diff()
    )
    return dense.flatten(0, 1)[jagged.values()]


def regrouped(first, second):
    inputs = [KeyedTensor(["a", "b"], [2, 1], first), KeyedTensor(["c"], [2], second)]
    return KeyedTensor.regroup(inputs, [["c", "a"], ["a"]])


def rule_cases():
    def rules(*each):
        return {"keys": KEYS, "rules": list(each)}

    hashed = lambda values, *_: torch.cat([values[:5] % 3, values[5:]])  # noqa: E731
    yield Case("hash_ids", hashed, batch(False), rules({"key": "a", "buckets": 3}))
    last_two = rearranged(lambda bags: [bag[-2:] for bag in bags])
    yield Case("truncate_bags", last_two, batch(), rules({"key": "a", "max_length": 2, "keep": "last"}))
    kept = rearranged(lambda bags: [[at for at in bag if at >= 5 or VALUES[at] in (0, 3)] for bag in bags])
    yield Case("filter_ids", kept, batch(), rules({"key": "a", "min": 0, "max": 3, "excluded": [1]}))
    yield Case("select_keys", permuted, batch(), rules({"key": "b", "as": "b"}, {"key": "a", "as": "c"}))
    yield Case("cross_features", crossed, batch(), rules({"key": "c", "first": "a", "second": "b", "buckets": 11}))


def id_table(row_of_id, rows):
    """As docs/model-file.md lays one out, with every id in its second bucket."""
    buckets = [{"ids": [], "rows": [], "spilled": 0} for _ in range(1 + rows // 3)]
    seed = 12345
    for raw_id, row in row_of_id.items():
        bits = (raw_id ^ seed) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        first, second = (buckets[half * len(buckets) >> 32] for half in divmod(bits, 2**32))
        second["ids"].append(raw_id)
        second["rows"].append(row + 1)
        first["spilled"] += first is not second
    data = struct.pack("<8q", seed, len(row_of_id), *[0] * 6)
    for bucket in buckets:
        empty = [0] * (5 - len(bucket["ids"]))
        data += struct.pack("<5q6I", *bucket["ids"], *empty, *bucket["rows"], *empty, bucket["spilled"])
    return torch.frombuffer(bytearray(data), dtype=torch.int64).reshape(-1, 8)


def map_case():
    def bag(ids):
        return {"a": JaggedTensor(ids, lengths=torch.tensor([len(ids)]))}

    module = MCHManagedCollisionModule(9, torch.device("cpu"), LFU_EvictionPolicy(), eviction_interval=1)
    module(bag(torch.tensor([-(2**63), -1, 0, 3, 2**62 + 1, 77])))
    module.eval()
    held = zip(module._mch_sorted_raw_ids[:6].tolist(), module._mch_remapped_ids_mapping[:6].tolist(), strict=True)
    policy = {"unknown_ids": "shared_row", "admit_after": 1, "eviction": "oldest", "time_to_live": 0, "seed": 0}
    return Case(
        "jagrec.map_ids",
        lambda values, *_: torch.cat([module(bag(values[:5]))["a"].values(), values[5:]]),
        [torch.tensor([2**62 + 1, 0, 4, -(2**63), -1, 3, 2, 3]), None, OFFSETS, None, None]
        + [id_table(dict(held), 9), torch.tensor(0)],
        {"keys": KEYS, "maps": [{"name": "a", "num_embeddings": 9, "feature_names": ["a"], "policy": policy}]},
    )


def sparse_cases():
    table = floats(5, 4)
    yield Case("embedding_bag_collection", lambda *all: pooled(*all).values(), [*batch(), table], LOOKUP)
    groups = {"groups": [{"name": "x", "keys": ["a"]}, {"name": "y", "keys": ["b"]}]}
    yield Case(
        "pooled_embedding_arch",
        lambda *all: KeyedTensor.regroup([pooled(*all)], [["a"], ["b"]]),
        [*batch(), table],
        LOOKUP | groups,
    )
    yield Case("embedding_collection", unpooled, [*batch(False), table], LOOKUP)
    plan = {"plan": {"keys": KEYS, "features": ["a"]}}
    yield Case("position_weights", position_weights, [*batch(False), floats(3)], plan)
    operands = [*batch(False), table, floats(3), floats(3)]
    yield Case(
        "feature_processed_embedding_bag_collection", feature_processed, operands, {"lookup": LOOKUP, "features": KEYS}
    )
    yield from rule_cases()
    yield map_case()

    yield Case("permute", permuted, batch(), {"key_counts": [2], "indices": [1, 0]})
    yield Case(
        "slice",
        rearranged(lambda bags: bags[1:3] + bags[4:], None, None),
        batch(),
        {"key_count": 2, "first": 1, "count": 2},
    )
    yield Case("join", joined, batch() + batch(), {"key_count": 2})
    variable = [*batch()[:3], torch.tensor([[4], [2]]), torch.tensor([[2, 0, 2], [1, 1, 0]])]
    yield Case(
        "expand", rearranged(lambda bags: [bags[i] for i in (2, 0, 2, 5, 5, 4)], None, None), variable, {"key_count": 2}
    )
    distinct = rearranged(
        lambda bags: bags[:4] + bags[5:], torch.tensor([[3], [2]]), torch.tensor([[0, 1, 2], [0, 0, 1]])
    )
    yield Case("deduplicate", distinct, batch(False), {"key_count": 2})

    yield Case("lengths_to_offsets", lambda lengths: JaggedTensor(VALUES, lengths=lengths).offsets(), [OFFSETS.diff()])
    yield Case("offsets_to_lengths", lambda offsets: JaggedTensor(VALUES, offsets=offsets).lengths(), [OFFSETS])
    yield Case("from_dense", lambda values: JaggedTensor.from_dense([values]).offsets().long(), [VALUES])
    for length in (None, 2):
        pad = lambda values, offsets, _, length=length: JaggedTensor(values, offsets=offsets).to_padded_dense(length)  # noqa: E731
        yield Case("to_padded_dense", pad, [floats(8, 2), OFFSETS, None], {"length": length})
    yield Case("from_dense_lengths", unpadded, [floats(6, 3, 2), OFFSETS])
    layouts = [{"keys": ["a", "b"], "widths": [2, 1], "key_dim": 1}, {"keys": ["c"], "widths": [2], "key_dim": 1}]
    groups = [{"name": "x", "keys": ["c", "a"]}, {"name": "y", "keys": ["a"]}]
    yield Case("regroup", regrouped, [floats(3, 3), floats(3, 2)], {"inputs": layouts, "groups": groups})
