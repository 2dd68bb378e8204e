"""Calls of the ops on bags, of attention and of the search for items, each beside padded PyTorch."""

import math
from functools import partial
from itertools import pairwise

import torch
from dense_op_cases import INF, Case, bools, floats, integers
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence


def offsets_of(*lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def bags_in(values, offsets):
    return [values[begin:end] for begin, end in pairwise(offsets.tolist())]


def joined(bags):
    return torch.cat(bags), offsets_of(*map(len, bags))


def bag_cases():
    offsets = offsets_of(2, 0, 3, 1)
    for reducer in ("sum", "mean", "max", "min"):
        function = getattr(torch, {"max": "amax", "min": "amin"}.get(reducer, reducer))

        def reduce(x, offsets, function=function):
            return torch.stack([function(bag, 0) if len(bag) else bag.sum(0) for bag in bags_in(x, offsets)])

        for x in (floats(6), floats(6, 2, 9), torch.tensor([1.0, 1, 2, 0, 2, 5])):
            yield Case("jagrec.reduce_bags", reduce, [x, offsets], {"reducer": reducer})

    def broadcast(rows, offsets, _):
        return rows.repeat_interleave(offsets.diff(), 0)

    for rows in (floats(4), floats(4, 2, 3), integers(4, 2), bools(4)):
        yield Case("jagrec.broadcast_to_bags", broadcast, [rows, offsets, bools(6)])
    yield Case("jagrec.broadcast_to_bags", broadcast, [floats(0, 2), offsets_of(), bools(0)])

    def rebag(pick, values, weights, offsets):
        results = [x if x is None else joined(pick(bags_in(x, offsets))) for x in (values, weights)]
        return results[0][0], results[1] and results[1][0], results[0][1]

    for takes_rest in (False, True):

        def split(values, weights, offsets, _strides, _inverse, counts, takes_rest=takes_rest):
            def pick(bags):
                return [bag[n:] if takes_rest else bag[:n] for bag, n in zip(bags, counts, strict=True)]

            return rebag(pick, values, weights, offsets)

        for values, weights in [(floats(6, 2, 2), floats(6)), (integers(6), None)]:
            operands = [values, weights, offsets, None, None, torch.tensor([2, 0, 1, 0])]
            yield Case("jagrec.split_bags", split, operands, {"takes_rest": takes_rest})

    def concat(a, _a_weights, a_offsets, _strides, _inverse, b, _b_weights, b_offsets, *_):
        pairs = zip(bags_in(a, a_offsets), bags_in(b, b_offsets), strict=True)
        values, offsets = joined([torch.cat(pair) for pair in pairs])
        return values, None, offsets

    second = [floats(3, 2, 2), None, offsets_of(1, 0, 0, 2), None, None]
    yield Case("jagrec.concat_bags", concat, [floats(6, 2, 2), None, offsets, None, None, *second])
    yield Case("jagrec.same_bags", lambda a, _: a, [offsets, offsets])
    pad = partial(pad_sequence, batch_first=True)
    yield Case("to_padded_dense", lambda x, offsets, _: pad(bags_in(x, offsets)), [floats(6, 2, 2), offsets, None])
    yield Case("jagrec.dropout", lambda x, _: functional.dropout(x, 0), [floats(2, 3), None])


def as_bias(mask):
    return torch.where(mask, 0, -INF) if mask.dtype == torch.bool else mask


def dense_attention(attributes, q, k, v, _by_position, _by_time, first, second, *_):
    masks = [as_bias(mask) for mask in (first, second) if mask is not None]
    if v is None:
        return (q @ k.mT * attributes["scale"] + sum(masks)).logsumexp(-1, keepdim=True)
    leading = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    q, k, v = (x.expand(*leading, -1, -1) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, sum(masks) if masks else None, **attributes)


def padded_attention(attributes, q, k, v, by_position, by_time, mask, _, q_offsets, k_offsets, candidates, *times):
    def padded(x, offsets):
        return pad_sequence(bags_in(x, offsets), batch_first=True)

    heads, queries, keys = q.size(1), q_offsets.diff()[:, None, None], k_offsets.diff()[:, None, None]
    q = padded(q, q_offsets).transpose(1, 2)
    k, v = (padded(x, k_offsets).repeat_interleave(heads // x.size(1), 2).transpose(1, 2) for x in (k, v))
    i, j = torch.arange(q.size(2))[:, None] + keys - queries, torch.arange(k.size(2))
    history = keys if candidates is None else keys - candidates[:, None, None]
    distance = j.minimum(history) - i.minimum(history)
    near = (distance.abs() < attributes.get("window", INF)) & ((distance <= 0) | (not attributes.get("is_causal")))
    sees = ((j < keys) & torch.where(j < history, near, j == i)).unsqueeze(1)

    def weights_at(weights, places):
        return torch.atleast_2d(weights)[:, places].transpose(0, 1)

    scores = q @ k.mT * attributes.get("scale", 1 / math.sqrt(q.size(3)))
    if mask is not None:
        sees = sees & mask
    if by_position is not None:
        reach = by_position.size(-1) // 2
        scores = scores + weights_at(by_position, distance.clamp(-reach, reach) + reach)
    if by_time is not None:
        gaps = (padded(times[0], q_offsets).unsqueeze(2) - padded(times[1], k_offsets).unsqueeze(1)).abs()
        buckets = torch.bucketize(gaps, torch.tensor(attributes["time_boundaries"]), right=True)
        scores = scores + weights_at(by_time, buckets)
    is_silu = attributes.get("weights") == "silu"
    weights = (functional.silu(scores) if is_silu else scores.masked_fill(~sees, -1e30).softmax(-1)) * sees
    rows = (weights @ v / attributes.get("divisor", 1)).transpose(1, 2)
    return torch.cat([own[:count] for own, count in zip(rows, q_offsets.diff(), strict=True)])


def attention_cases():
    def case(function, attributes, *operands):
        operands = [*operands, *[None] * (12 - len(operands))]
        return Case("jagrec.attention", partial(function, attributes), operands, attributes)

    def small(*shape):
        return floats(*shape, low=-1.0, high=1.0)

    q, k, v = small(2, 2, 3, 4), small(2, 2, 5, 4), small(2, 2, 5, 3)
    yield case(dense_attention, {}, q, k, v)
    yield case(dense_attention, {"is_causal": True, "scale": 0.3}, q, k, v)
    yield case(dense_attention, {}, q, k, v, None, None, bools(2, 1, 3, 5) & bools(3, 1), small(2, 1, 5))
    yield case(dense_attention, {}, small(3, 2, 1, 4), k[:1], v[0], None, None, torch.tensor([[True] * 4 + [False]]))
    yield case(dense_attention, {}, small(0, 3, 4), small(0, 5, 4), small(0, 5, 2))
    yield case(dense_attention, {"scale": 2.0}, small(4, 3), small(6, 3), None, None, None, small(6))

    keys, queries, candidates = offsets_of(5, 0, 1, 6, 0), offsets_of(3, 0, 2, 6, 1), torch.tensor([2, 0, 1, 3, 0])
    times = integers(12, low=0, high=30) + 2**40
    for weights in ("softmax", "silu"):
        q, k, v = small(12, 2, 3), small(12, 2, 3), small(12, 2, 2)
        plain = [None] * 4
        yield case(padded_attention, {"weights": weights}, q, k, v, *plain, queries, keys)
        yield case(padded_attention, {"weights": weights, "window": 2}, q, k[:, :1], v[:, :1], *plain, keys, keys)
        masked = [None, None, bools(5, 2, 1, 6), None]
        yield case(padded_attention, {"weights": weights, "is_causal": True}, q, k, v, *masked, queries, keys)
        attributes = {"weights": weights, "scale": 0.7, "divisor": 3.0, "time_boundaries": [1, 4, 4, 11]}
        for more, heads in [({"is_causal": True, "window": 3}, ()), ({}, (2,))]:
            biases = [small(*heads, 5), small(*heads, 5), None, None]
            yield case(
                padded_attention, attributes | more, q, k, v, *biases, queries, keys, candidates, times.flip(0), times
            )


def top_item_cases():
    def top_items(k, queries, table, excluded, offsets):
        if table.dtype == torch.uint8:
            table = torch.ops.quantized.embedding_bag_byte_unpack(table)
        scores = functional.pad(queries @ table.T, (0, k), value=-INF).detach()
        for own, ids in zip(scores, bags_in(excluded, offsets), strict=True) if offsets is not None else ():
            own[ids[(ids >= 0) & (ids < len(table))]] = -INF
        best = scores.sort(descending=True, stable=True)
        return best.values[:, :k], torch.where(best.values == -INF, -1, best.indices)[:, :k]

    table = floats(12, 9)
    packed = torch.ops.quantized.embedding_bag_byte_prepack(table)
    excluded = [torch.tensor([3, 3, -1, 40, *range(1, 12)]), offsets_of(4, 0, 11)]
    for k, operands, data_type in [
        (4, [floats(3, 9), table, *excluded], "fp32"),
        (4, [floats(6, 9), packed, None, None], "int8_fp32_scale"),
        (5, [torch.ones(1, 1), torch.tensor([[1.0], [2], [1]]), None, None], "fp32"),
        (2, [floats(0, 9), table, None, None], "fp32"),
    ]:
        attributes = {"k": k, "data_type": data_type}
        yield Case("jagrec.top_items", partial(top_items, k), operands, attributes, has_gradient=False)


def sequence_cases():
    for cases in (bag_cases, attention_cases, top_item_cases):
        yield from cases()
