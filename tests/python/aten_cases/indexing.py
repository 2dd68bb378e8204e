"""Reading and writing through indices."""

import torch
import torch.nn.functional as F
from numpy import s_

from .tensors import assigned, changed, weights


def rows(t):
    return torch.arange(t.x.size(0))


def scatter_reduce(t, reduce):
    return tuple(t.x.scatter_reduce(1, t.index, t.y, reduce, include_self=own) for own in (True, False))


READS = {
    "by_list": lambda t: (t.x[:, [4, 0, -1, 0]], t.seq[:, [0, 2], [5, -3]], t.x[[0, -1]]),
    "table": lambda t: (weights(6, 3)[t.index], weights(6)[t.label], weights(10, 2)[t.ints], weights(10)[t.int32]),
    "one_in_each_row": lambda t: (t.x[rows(t), t.label], t.seq[rows(t), t.lengths - 1], t.mask[rows(t), t.label]),
    "broadcast_indices": lambda t: (t.x[rows(t)[:, None], t.index], t.seq[rows(t)[:, None], t.index % 4, t.index]),
    "separated_indices": lambda t: (t.seq[rows(t), :, t.label], t.image[:, t.index % 2, :, t.index]),
    "inner_indices": lambda t: (t.seq[..., t.label], t.image[:, :, t.lengths, t.label], t.image[:, 1, t.lengths]),
    "mixed_with_slices": lambda t: (t.image[:, None, 0, 1:4, [1, 3]], t.seq[rows(t), 1, 2:]),
    "zero_rank_index": lambda t: t.x[:, t.label.max()],
    "constant_mask": lambda t: t.seq[:, torch.ones(4, 6).triu(1).bool()],
    "reordered_batch": lambda t: t.seq[t.v.argsort()],
    "index_select": lambda t: (t.x.index_select(1, t.label), t.seq.index_select(-2, t.lengths.int() % 4)),
    "index_select_of_batch": lambda t: t.ints.index_select(0, t.label % t.x.size(0)),
    "gather": lambda t: (t.x.gather(1, t.index), t.large.gather(-1, t.order), t.mask.gather(1, t.index)),
    "gather_middle": lambda t: t.seq.gather(1, (t.index % 4)[:, :, None].expand(-1, -1, 6)),
    "gather_smaller_index": lambda t: (t.seq.gather(2, t.index[:, None]), t.x.gather(0, t.index % t.x.size(0))),
    "take": lambda t: (t.x.take(t.index), t.x.take(t.index - 6)),
    "take_along_dim": lambda t: (t.x.take_along_dim(t.index, 1), t.seq.take_along_dim(t.index[:, None], dim=2)),
    "one_hot": lambda t: (F.one_hot(t.label, 6), F.one_hot(t.index, 8).float().sum(1)),
}

WRITES = {
    "slice": lambda t: (assigned(t.x, s_[:, 1:3], 0), assigned(t.x, s_[:, ::2], t.y[:, 3:])),
    "select": lambda t: (assigned(t.x, s_[:, -1], t.v), assigned(t.seq, s_[:, 1, 2:], 7), assigned(t.x, 0, t.y[-1])),
    "slice_of_batch": lambda t: assigned(t.x, s_[1:], t.y[:-1]),
    "broadcast_and_cast": lambda t: (assigned(t.seq, s_[:, 1:3], t.ints[:, None]), assigned(t.mask, s_[:, 0], True)),
    "list": lambda t: (assigned(t.x, s_[:, [0, -2]], t.y[:, :2]), assigned(t.ints, s_[:, [1, 3]], -1)),
    "one_in_each_row": lambda t: (assigned(t.x, (rows(t), t.label), t.v), assigned(t.seq, (rows(t), t.lengths - 1), 0)),
    "broadcast_indices": lambda t: assigned(t.x, (rows(t)[:, None], t.order[:, :3]), t.y[:, :3]),
    "separated_indices": lambda t: assigned(t.seq, s_[rows(t), :, t.label], t.x[:, :4]),
    "mask_with_number": lambda t: (
        assigned(t.x, t.mask, -1.0),
        assigned(t.seq, t.flag, 0),
        assigned(t.ints, t.mask, 3),
    ),
    "mask_with_row": lambda t: assigned(t.x, t.flag, weights(6)),
    "mask_with_values": lambda t: (assigned(t.x, t.mask, t.y[t.mask]), assigned(t.x, t.flag, t.y[t.flag] * 2)),
    "through_slice": lambda t: changed(t.seq, lambda x: x[:, 1:, 2].mul_(3)),
    "through_views": lambda t: changed(t.seq, lambda x: x.view(-1, 2, 12).transpose(1, 2)[:, 3:7].add_(1)),
    "through_split": lambda t: changed(t.x, lambda x: x.chunk(2, 1)[1].sigmoid_()),
    "through_diagonal": lambda t: changed(t.seq, lambda x: x.diagonal(dim1=1, dim2=2).zero_()),
    "fill_diagonal": lambda t: (t.x @ t.y.t()).fill_diagonal_(-1),
    "index_put_accumulate": lambda t: t.x.index_put((rows(t)[:, None], t.index), t.y[:, :3], accumulate=True),
    "scatter": lambda t: (t.x.scatter(1, t.order, t.y), t.ints.scatter(-1, t.order[:, :2], t.divisors)),
    "scatter_number": lambda t: (t.x.scatter(1, t.index, 2.0), torch.zeros_like(t.mask).scatter_(1, t.index, True)),
    "scatter_add": lambda t: (t.x.scatter_add(1, t.index, t.y), t.ints.scatter_add(1, t.index, t.divisors)),
    "scatter_add_of_batch": lambda t: torch.zeros(6, 6).scatter_add_(0, t.label[:, None].expand(-1, 6), t.x),
    "scatter_sum": lambda t: scatter_reduce(t, "sum"),
    "scatter_prod": lambda t: scatter_reduce(t, "prod"),
    "scatter_mean": lambda t: scatter_reduce(t, "mean"),
    "scatter_amax": lambda t: scatter_reduce(t, "amax"),
    "scatter_amin": lambda t: scatter_reduce(t, "amin"),
    "index_add": lambda t: torch.zeros(6, 4, 6).index_add_(0, t.label, t.seq),
    "index_add_alpha": lambda t: t.x.index_add(1, t.index[0], t.y[:, :3], alpha=-2),
    "index_copy": lambda t: t.x.index_copy(1, t.order[0, :3], t.y[:, :3]),
    "index_fill": lambda t: t.seq.index_fill(2, t.index[0], -4.0),
    "masked_scatter": lambda t: t.x.masked_scatter(t.mask, t.y),
}

CASES = {"reads": READS, "writes": WRITES}
