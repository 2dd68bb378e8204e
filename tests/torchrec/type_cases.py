"""JaggedTensor, KeyedJaggedTensor, KeyedTensor and regrouping."""

import torch
from torch.utils._pytree import tree_flatten
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.sparse.jagged_tensor import jt_is_equal, kjt_is_equal
from torchrec.types import DataType

from cases import FORMS, Case, Draw, gradient_of


def slots(tree: JaggedTensor | KeyedJaggedTensor) -> list[torch.Tensor | None]:
    tree.offsets()  # Fills that slot.
    return tree_flatten(tree)[0]


def jagged(draw: Draw) -> Case:
    row = () if draw.number % 3 else (draw.randint(1, 3),)
    bags = draw.jagged(draw.randint(1, 5), row, weighted=draw.number % 2 == 1)
    length = draw.choice([None, 1, 3, 6])
    padding = draw.choice([0.0, -1.5])
    nudged = JaggedTensor(bags.values() * draw.choice([1, 1 + 1e-6, 1.001]), bags.weights_or_none(), bags.lengths())
    return {
        "input": bags,
        "offsets": bags.offsets(),
        "dense": bags.to_dense(),
        "dense_weights": bags.to_dense_weights(),
        "from_dense": JaggedTensor.from_dense(bags.to_dense(), bags.to_dense_weights()),
        "length": length,
        "padding": padding,
        "padded": bags.to_padded_dense(length, padding),
        "padded_weights": bags.to_padded_dense_weights(length, padding),
        "nudged": nudged,
        "is_close": jt_is_equal(bags, nudged),
        "slots": slots(bags),
    }


def from_dense_lengths(draw: Draw) -> Case:
    bags, length = draw.randint(1, 5), draw.randint(1, 4)
    dense = draw.floats(bags, length)
    weights = draw.floats(bags, length) if draw.flag() else None
    lengths = draw.ints(bags, length + 1)
    result = JaggedTensor.from_dense_lengths(dense, lengths, weights)
    return {"dense": dense, "weights": weights, "lengths": lengths, "result": result}


def keyed_jagged(draw: Draw) -> Case:
    form, weighted = FORMS[draw.number % 3], draw.flag()
    samples, ranks = draw.randint(1, 4), draw.randint(1, 2)
    keys = list("abcde"[: draw.randint(1, 5)])
    batch = draw.batch(keys, samples, form, weighted, rows=100, ranks=ranks)
    other = draw.batch(["x", "a"], samples, form, weighted, rows=100, ranks=ranks)
    order = [draw.randrange(len(keys)) for _ in range(draw.randint(1, 6))]
    cuts = sorted(draw.randint(0, len(keys)) for _ in range(2))
    segments = [cuts[0], cuts[1] - cuts[0], len(keys) - cuts[1]]
    permuted = batch.permute(order)
    return {
        "input": batch,
        "stride": batch.stride(),
        "stride_per_key": batch.stride_per_key(),
        "length_per_key": batch.length_per_key(),
        "offset_per_key": batch.offset_per_key(),
        "lengths_offset_per_key": batch.lengths_offset_per_key(),
        "by_key": [batch[key] for key in keys],
        "to_dict": list(batch.to_dict().values()),
        "order": order,
        "permuted": permuted,
        "equals_permuted": kjt_is_equal(batch, permuted),
        "segments": segments,
        "split": batch.split(segments),
        "other": other,
        "concat": KeyedJaggedTensor.concat([batch, other]),
        "slots": slots(batch),
    }


def from_jt_dict(draw: Draw) -> Case:
    weighted, ragged, force = draw.flag(), draw.flag(), draw.number % 4 == 3
    features = {
        key: draw.jagged(draw.randint(1, 4) if ragged else 3, (), weighted) for key in draw.shuffled(list("abc"))
    }
    result = KeyedJaggedTensor.from_jt_dict(features, force_variable_stride=force)
    return {"keys": list(features), "features": list(features.values()), "force": force, "result": result}


def keyed(draw: Draw) -> Case:
    key_dim, samples = draw.number % 2, draw.randint(1, 4)
    keys = draw.shuffled(list("abcd"))
    matrices = [draw.floats(samples, draw.randint(1, 4)) for _ in keys]
    matrices = matrices if key_dim == 1 else [matrix.T for matrix in matrices]
    result = KeyedTensor.from_tensor_list(keys, matrices, key_dim, key_dim)
    return {
        "matrices": matrices,
        "result": result,
        "offset_per_key": result.offset_per_key(),
        "to_dict": list(result.to_dict().values()),
        "leaves": tree_flatten(result)[0],
    }


def regroup(draw: Draw) -> Case:
    key_dim, samples = int(draw.number % 4 != 0), draw.randint(1, 4)
    inputs = []
    for i in range(draw.randint(1, 3)):
        widths = [draw.randint(1, 5) for _ in range(draw.randint(1, 3))]
        shape = (samples, sum(widths)) if key_dim == 1 else (sum(widths), samples)
        keys = [f"k{i}{j}" for j in range(len(widths))]
        inputs.append(KeyedTensor(keys, widths, draw.floats(*shape).requires_grad_(), key_dim))
    keys = [key for keyed_tensor in inputs for key in keyed_tensor.keys()]
    groups = [draw.choices(keys, k=draw.randint(1, 4)) for _ in range(draw.randint(1, 3))]
    names = [f"g{i}" for i in range(len(groups))]

    outputs = KeyedTensor.regroup(inputs, groups)
    incoming = [draw.floats(*output.shape) for output in outputs]
    torch.autograd.backward(outputs, incoming)
    with torch.no_grad():
        as_dict = KeyedTensor.regroup_as_dict(inputs, groups, names)
        module = {
            name: list(KTRegroupAsDict(groups, names, dtype)(inputs).values())
            for name, dtype in (("module", None), ("fp16", DataType.FP16), ("bf16", DataType.BF16))
        }
    return {
        "inputs": inputs,
        "groups": groups,
        "names": list(as_dict),
        "outputs": outputs,
        "as_dict": list(as_dict.values()),
        **module,
        "incoming": incoming,
        "gradients": [gradient_of(keyed_tensor.values()) for keyed_tensor in inputs],
    }


COUNTS = {jagged: 36, from_dense_lengths: 12, keyed_jagged: 60, from_jt_dict: 16, keyed: 12, regroup: 32}
