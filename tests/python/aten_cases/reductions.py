"""Reductions, scans, sorts and searches."""

import torch
import torch.nn.functional as F

EDGES = [-2.0, -0.5, 0.0, 1.0, 2.5]

REDUCTIONS = {
    "sum": lambda t: (t.x.sum(1), t.seq.sum(-2, keepdim=True), t.image.sum((1, 3)), t.ints.sum(1)),
    "sum_of_batch": lambda t: (t.x.sum(), t.x.sum(0), t.seq.sum((0, 2), keepdim=True), t.v.sum().sum()),
    "mean": lambda t: (t.x.mean(), t.x.mean(0), t.seq.mean(1), t.image.mean((-1, -2), keepdim=True)),
    "nansum_nanmean": lambda t: (t.special.clamp(-3, 3).nansum(1), t.special.clamp(-3, 3).nanmean(1)),
    "prod": lambda t: (t.x.prod(1), t.seq.prod(1, keepdim=True), t.divisors.prod(-1), (1 + t.v / 50).prod()),
    "amax_amin": lambda t: (t.seq.amax(1), t.image.amin((1, 2), keepdim=True), t.ints.amin(0), t.mask.amax(1)),
    "aminmax": lambda t: (*t.x.aminmax(dim=1), *t.ints.aminmax()),
    "max_min_of_all": lambda t: (t.seq.max(), t.x.min(), t.lengths.max()),
    "max_min_with_indices": lambda t: (*t.x.max(1), *t.seq.min(1, keepdim=True), *t.x.max(0)),
    "argmax_argmin": lambda t: (t.x.argmax(1), t.seq.argmin(1, keepdim=True), t.x.argmax(), t.x.argmin(0)),
    "argmax_takes_first": lambda t: (t.mask.int().argmax(1), t.index.argmin(1), t.halves.sign().max(1).indices),
    "max_of_nan": lambda t: (t.special.amax(1).isnan(), t.special.argmax(1)),
    "any": lambda t: (t.mask.any(), t.mask.any(1), (t.seq > 1).any((1, 2), keepdim=True), t.index.any(1)),
    "all": lambda t: (t.mask.all(), (t.x > -1).all(1), (t.seq > -2).all((1, 2)), t.halves.all(-1, keepdim=True)),
    "count_nonzero": lambda t: (t.mask.count_nonzero(), t.halves.count_nonzero(1)),
    "var": lambda t: (t.x.var(1), t.x.var(), t.seq.var((1, 2), correction=2), t.x.var(0, unbiased=False)),
    "std": lambda t: (t.x.std(1), t.seq.std(1, unbiased=False, keepdim=True), t.x.std()),
    "var_mean": lambda t: (*torch.var_mean(t.seq, dim=-1), *torch.std_mean(t.x, dim=1, correction=0)),
    "var_far_from_zero": lambda t: (t.order + 1000.5).var(1),
    "norm": lambda t: (t.x.norm(), t.x.norm(dim=1), t.seq.norm(p=1, dim=1, keepdim=True), t.x.norm(p=3, dim=-1)),
    "vector_norm": lambda t: tuple(torch.linalg.vector_norm(t.halves, p, 1) for p in (0, 0.5, torch.inf, -torch.inf)),
    "matrix_norm": lambda t: (torch.linalg.norm(t.seq, dim=(1, 2)), torch.linalg.matrix_norm(t.seq)),
    "normalize": lambda t: (F.normalize(t.x), F.normalize(t.seq, p=1, dim=-1), F.normalize(t.x * t.flag[:, None])),
    "logsumexp": lambda t: (t.x.logsumexp(1), (t.seq * 100).logsumexp((1, 2), keepdim=True)),
    "logsumexp_masked": lambda t: t.x.masked_fill(t.order > 2, -torch.inf).logsumexp(1),
    "cumsum": lambda t: (t.x.cumsum(1), t.seq.cumsum(-2), t.lengths.cumsum(0), t.mask.cumsum(1, dtype=torch.float32)),
    "cumprod": lambda t: (t.x.cumprod(1), t.divisors.cumprod(-1), t.unit.cumprod(0)),
    "cummax_cummin": lambda t: (*t.x.cummax(1), *t.seq.cummin(1), t.ints.cummax(0).values),
    "logcumsumexp": lambda t: t.x.logcumsumexp(1),
    "diff": lambda t: (t.x.diff(), t.seq.diff(n=2, dim=1), t.lengths.diff(prepend=t.lengths.new_zeros(1))),
    "trace": lambda t: (t.x.t() @ t.y).trace(),
}

ORDERING = {
    "sort": lambda t: (*t.x.sort(), *t.seq.sort(dim=1, descending=True), *t.v.sort()),
    "sort_stable": lambda t: (*t.ints.sort(stable=True), *t.halves.sort(stable=True, descending=True)),
    "sort_large": lambda t: (t.large[:, :1] + t.order).sort(1).indices,
    "argsort": lambda t: (t.x.argsort(), t.x.argsort(0, descending=True), t.lengths.argsort(stable=True)),
    "ranks": lambda t: t.x.argsort(1, descending=True).argsort(1),
    "topk": lambda t: (*t.x.topk(3), *t.seq.topk(2, dim=1, largest=False), *t.order.topk(6)),
    "topk_of_batch": lambda t: (*t.v.topk(1), *t.x.flatten().topk(4)),
    "kthvalue": lambda t: (*t.x.kthvalue(2), *t.seq.kthvalue(3, dim=1, keepdim=True)),
    "median": lambda t: (*t.x.median(1), *t.image.median(2, keepdim=True), t.x.median(), t.ints.median(1).values),
    "quantile": lambda t: t.x.quantile(0.3, dim=1),
    "bucketize": lambda t: tuple(torch.bucketize(t.halves, torch.tensor(EDGES), right=side) for side in (False, True)),
    "bucketize_integers": lambda t: torch.bucketize(t.ints, torch.tensor([-5, 0, 1, 7]), out_int32=True),
    "bucketize_mixed": lambda t: torch.bucketize(t.ints, torch.tensor(EDGES)),
    "searchsorted": lambda t: torch.searchsorted(t.lengths.cumsum(0), t.index, side="right"),
    "searchsorted_rows": lambda t: torch.searchsorted(t.halves.sort(1).values, t.index.float()),
    "searchsorted_sorter": lambda t: torch.searchsorted(t.x, t.y, sorter=t.x.argsort(1)),
    "isin": lambda t: (torch.isin(t.ints, torch.tensor([-3, 0, 4])), torch.isin(t.ints, t.label, invert=True)),
}

CASES = {"reductions": REDUCTIONS, "ordering": ORDERING}
