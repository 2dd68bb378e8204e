"""Embedding lookups, and FBGEMM's jagged operators."""

import fbgemm_gpu  # noqa: F401 (registers torch.ops.fbgemm)
import torch
import torch.nn.functional as F

from .tensors import weights

fbgemm = torch.ops.fbgemm


def offsets(t):
    return F.pad(t.lengths.cumsum(0), (1, 0))


def jagged(t, padded):
    """The first `t.lengths` of the first four steps in each row, end to end."""
    return padded[:, :4][torch.arange(4) < t.lengths[:, None]]


def bags(t, mode, **options):
    return F.embedding_bag(jagged(t, t.order), weights(6, 4), offsets(t)[:-1], mode=mode, **options)


def permuted_bags(t):
    lengths = torch.stack([t.lengths, torch.full_like(t.lengths, 3)])
    ids = torch.cat([jagged(t, t.order), t.index.flatten()])
    return fbgemm.permute_2D_sparse_data(torch.tensor([1, 0, 1], dtype=torch.int32), lengths, ids, ids / 2)


EMBEDDINGS = {
    "embedding": lambda t: (F.embedding(t.label, weights(6, 4)), F.embedding(t.index.int(), weights(6, 1))),
    "embedding_padding": lambda t: F.embedding(t.order.view(-1, 2, 3), weights(6, 4), padding_idx=0),
    "embedding_of_data": lambda t: F.embedding(t.index % t.x.size(0), t.x),
    "embedding_max_norm": lambda t: F.embedding(t.index, weights(6, 4), max_norm=0.6),
    "fixed_bags": lambda t: tuple(F.embedding_bag(t.index, weights(6, 4), mode=m) for m in ("sum", "mean", "max")),
    "fixed_bags_padding": lambda t: F.embedding_bag(t.index, weights(6, 4), padding_idx=-1),
    "fixed_bags_weighted": lambda t: F.embedding_bag(t.order, weights(6, 4), mode="sum", per_sample_weights=t.x),
    "sum": lambda t: bags(t, "sum"),
    "mean": lambda t: bags(t, "mean"),
    "max": lambda t: bags(t, "max"),
    "padding": lambda t: tuple(bags(t, mode, padding_idx=2) for mode in ("sum", "mean", "max")),
    "weighted": lambda t: bags(t, "sum", per_sample_weights=jagged(t, t.x)),
    "weighted_padding": lambda t: bags(t, "sum", per_sample_weights=jagged(t, t.x), padding_idx=0),
    "last_offset": lambda t: F.embedding_bag(jagged(t, t.order), weights(6, 4), offsets(t), include_last_offset=True),
}

FBGEMM = {
    "complete_cumsum": lambda t: tuple(fbgemm.asynchronous_complete_cumsum(n) for n in (t.lengths, t.lengths.int())),
    "inclusive_cumsum": lambda t: fbgemm.asynchronous_inclusive_cumsum(t.lengths),
    "exclusive_cumsum": lambda t: fbgemm.asynchronous_exclusive_cumsum(t.lengths),
    "pad": lambda t: fbgemm.jagged_to_padded_dense(jagged(t, t.seq), [offsets(t)], [5], -1.0),
    "pad_cuts": lambda t: fbgemm.jagged_to_padded_dense(jagged(t, t.seq), [offsets(t).int()], [2]),
    "pad_ids": lambda t: fbgemm.jagged_to_padded_dense(jagged(t, t.large), [offsets(t)], [3]),
    "pad_to_longest": lambda t: fbgemm.jagged_to_padded_dense(jagged(t, t.x), [offsets(t)], [t.lengths.max().item()]),
    "jagged_1d_to_dense": lambda t: fbgemm.jagged_1d_to_dense(jagged(t, t.ints), offsets(t), 3, -1),
    "jagged_2d_to_dense": lambda t: fbgemm.jagged_2d_to_dense(jagged(t, t.seq), offsets(t), 3),
    "dense_to_jagged": lambda t: fbgemm.dense_to_jagged(t.seq, [offsets(t)])[0],
    "dense_to_jagged_total": lambda t: fbgemm.dense_to_jagged(t.seq, [offsets(t)], t.lengths.sum().item())[0],
    "offsets_range": lambda t: fbgemm.offsets_range(offsets(t)[:-1], jagged(t, t.x).numel()),
    "segment_reduce": lambda t: tuple(
        torch.segment_reduce(jagged(t, t.seq), how, lengths=t.lengths, initial=initial, unsafe=True)
        for how in ("sum", "mean", "max", "min", "prod")
        for initial in (None, 0.5)
    ),
    "segment_reduce_offsets": lambda t: torch.segment_reduce(jagged(t, t.x), "max", offsets=offsets(t)[1:]),
    "segment_sum_csr": lambda t: fbgemm.segment_sum_csr(1, offsets(t).int(), jagged(t, t.x)),
    "permute_2D_sparse_data": permuted_bags,
    "add": lambda t: fbgemm.jagged_dense_elementwise_add(jagged(t, t.seq), [offsets(t)], t.seq.cos()),
    "add_jagged_output": lambda t: fbgemm.jagged_dense_elementwise_add_jagged_output(
        jagged(t, t.seq), [offsets(t)], t.seq.cos()
    )[0],
    "mul": lambda t: fbgemm.jagged_dense_elementwise_mul(jagged(t, t.seq), [offsets(t)], t.seq.cos())[0],
    "jagged_softmax": lambda t: fbgemm.jagged_softmax(jagged(t, t.seq), offsets(t), 4)[0],
    "jagged_dense_bmm": lambda t: fbgemm.jagged_dense_bmm(jagged(t, t.seq), offsets(t), t.seq.mT.contiguous(), 4)[0],
    "jagged_jagged_bmm": lambda t: fbgemm.jagged_jagged_bmm(jagged(t, t.seq), jagged(t, t.seq.cos()), offsets(t), 4),
    "dense_vector_by_jagged": lambda t: fbgemm.batched_dense_vec_jagged_2d_mul(
        t.x[:, :4].contiguous(), jagged(t, t.seq), offsets(t)
    ),
}

CASES = {"embeddings": EMBEDDINGS, "fbgemm": FBGEMM}
