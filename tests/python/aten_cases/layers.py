"""Products, norms, attention, convolutions and losses."""

import torch
import torch.nn.functional as F
from torch.nn.functional import scaled_dot_product_attention as attend

from .tensors import weights


def affine(*shape):
    return weights(*shape) + 1, weights(*shape).flip(0)


def statistics(channels):
    return weights(channels), 1 - weights(channels)


def heads(t):
    """Queries [samples, 2, 5, 6], keys [samples, 2, 6, 6] and values [samples, 2, 6, 3]."""
    keys = torch.cat([t.image.flip(3), t.seq[:, :2, None]], dim=2)
    return t.image, keys, keys[..., :3].cos()


def reduced(loss, *args, **options):
    return tuple(loss(*args, reduction=reduction, **options) for reduction in ("none", "mean", "sum"))


PRODUCTS = {
    "linear": lambda t: (F.linear(t.x, weights(3, 6), weights(3)), F.linear(t.image, weights(2, 6))),
    "linear_of_data": lambda t: (F.linear(t.x, t.y, t.v), F.linear(t.x, weights(6)), F.linear(t.x[0], weights(2, 6))),
    "mm": lambda t: (t.x.mm(weights(6, 3)), t.x.mm(t.y.t()), t.x.t().mm(t.y)),
    "bmm": lambda t: (t.seq.bmm(t.seq.mT), t.x[:, None].bmm(t.seq.mT)),
    "matmul_broadcast": lambda t: (t.image @ t.seq.mT[:, None], weights(3, 4) @ t.seq, t.image @ weights(2, 6, 3)),
    "matmul_vectors": lambda t: (t.seq @ weights(6), weights(4) @ t.seq, t.v @ t.x, t.v @ t.v),
    "matmul_integers": lambda t: t.ints @ t.order.t(),
    "addmm": lambda t: (weights(3).addmm(t.x, weights(6, 3)), t.y.addmm(t.x, weights(6, 6), beta=0.5, alpha=-2)),
    "addmm_ignores_input": lambda t: t.special.addmm(t.x, weights(6, 6), beta=0),
    "baddbmm": lambda t: torch.baddbmm(weights(4), t.seq, t.seq.mT, beta=2, alpha=0.5),
    "addbmm": lambda t: torch.addbmm(weights(4, 4), t.seq, t.seq.mT, alpha=0.1),
    "mv": lambda t: (t.x.mv(weights(6)), t.v.addmv(t.x, weights(6), alpha=2)),
    "dot": lambda t: (t.v.dot(t.x[:, 0]), torch.inner(t.x, t.y), torch.linalg.vecdot(t.x, t.y)),
    "outer": lambda t: (torch.outer(t.v, weights(3)), t.x.addr(t.v, weights(6))),
    "kron": lambda t: torch.kron(t.seq[0], weights(1, 2)),
    "einsum": lambda t: (torch.einsum("btd,bd->bt", t.seq, t.x), torch.einsum("bhid,bjd->bhij", t.image, t.seq)),
    "einsum_three": lambda t: torch.einsum("bi,kij,bj->bk", t.x, weights(2, 6, 6), t.y),
    "einsum_ellipsis": lambda t: (
        torch.einsum("...d,de", t.image, weights(6, 2)),
        torch.einsum("bi,bj->bij", t.x, t.y),
    ),
    "einsum_alone": lambda t: (torch.einsum("bii->b", t.seq[..., :4]), torch.einsum("btd->db", t.seq)),
    "tensordot": lambda t: torch.tensordot(t.seq, weights(4, 6, 2)),
    "bilinear": lambda t: F.bilinear(t.x, t.y[:, :4], weights(3, 6, 4), weights(3)),
    "cdist": lambda t: (torch.cdist(t.x, weights(3, 6)), torch.cdist(t.seq, t.image[:, 0], p=1)),
    "pdist": lambda t: F.pdist(t.seq[0]),
    "pairwise_distance": lambda t: (F.pairwise_distance(t.x, t.y), F.pairwise_distance(t.x, t.y, p=1, keepdim=True)),
    "cosine_similarity": lambda t: (F.cosine_similarity(t.x, t.y), F.cosine_similarity(t.seq, t.x[:, None], dim=-1)),
    "cosine_of_zero": lambda t: F.cosine_similarity(t.x * t.flag[:, None], t.y),
}

NORMS_AND_ATTENTION = {
    "batch_norm": lambda t: F.batch_norm(t.x, *statistics(6), *affine(6)),
    "batch_norm_ranks": lambda t: (F.batch_norm(t.seq, *statistics(4), eps=0.1), F.batch_norm(t.image, *statistics(2))),
    "batch_norm_of_batch": lambda t: F.batch_norm(t.seq, None, None, *affine(4), training=True),
    "layer_norm": lambda t: (F.layer_norm(t.seq, [6], *affine(6)), F.layer_norm(t.x, [6], eps=0.1)),
    "layer_norm_two_axes": lambda t: F.layer_norm(t.image, [5, 6], *affine(5, 6)),
    "layer_norm_one_parameter": lambda t: (F.layer_norm(t.x, [6], weights(6)), F.layer_norm(t.x, [6], bias=weights(6))),
    "group_norm": lambda t: (F.group_norm(t.seq, 2, *affine(4)), F.group_norm(t.image, 1), F.group_norm(t.x, 1)),
    "rms_norm": lambda t: (F.rms_norm(t.seq, [6], weights(6)), F.rms_norm(t.seq, [4, 6], eps=0.1)),
    "instance_norm": lambda t: (F.instance_norm(t.seq), F.instance_norm(t.image, None, None, *affine(2))),
    "attention": lambda t: (attend(*heads(t)), attend(*heads(t), scale=0.2)),
    "attention_no_heads": lambda t: (attend(t.x[:, None], t.seq, t.seq), attend(t.x, t.y, t.unit)),
    "attention_causal": lambda t: (
        attend(t.image, t.image, t.image, is_causal=True),
        attend(*heads(t), is_causal=True),
    ),
    "attention_bool_mask": lambda t: attend(*heads(t), attn_mask=(t.order < 3)[:, None, None]),
    "attention_float_mask": lambda t: (attend(*heads(t), weights(5, 6) * 4), attend(*heads(t), t.image)),
    "attention_all_masked": lambda t: attend(*heads(t), (t.mask & t.flag[:, None])[:, None, None]),
    "attention_grouped": lambda t: attend(t.image.repeat(1, 2, 1, 1), *heads(t)[1:], enable_gqa=True),
}

CONVOLUTIONS = {
    "conv1d": lambda t: (F.conv1d(t.seq, weights(3, 4, 1), weights(3)), F.conv1d(t.seq, weights(2, 4, 3))),
    "conv1d_options": lambda t: F.conv1d(t.seq, weights(2, 4, 2), stride=2, padding=2, dilation=3),
    "conv1d_same": lambda t: F.conv1d(t.seq, weights(2, 4, 3), padding="same", dilation=2),
    "conv1d_groups": lambda t: (
        F.conv1d(t.seq, weights(6, 2, 2), groups=2),
        F.conv1d(t.seq, weights(4, 1, 3), groups=4),
    ),
    "conv2d": lambda t: F.conv2d(t.image, weights(3, 2, 2, 3), weights(3)),
    "conv2d_options": lambda t: F.conv2d(t.image, weights(4, 1, 3, 2), None, (2, 1), (1, 0), (1, 2), groups=2),
    "max_pool1d": lambda t: (
        F.max_pool1d(t.seq, 2),
        F.max_pool1d(t.seq, 3, 2, 1),
        F.max_pool1d(t.seq, 2, 1, dilation=2),
    ),
    "max_pool2d": lambda t: (F.max_pool2d(t.image, (2, 1)), F.max_pool2d(t.image, 2, ceil_mode=True)),
    "max_pool_indices": lambda t: F.max_pool2d(t.image, 3, 2, 1, return_indices=True),
    "avg_pool1d": lambda t: (
        F.avg_pool1d(t.seq, 2),
        F.avg_pool1d(t.seq, 3, 1, 1),
        F.avg_pool1d(t.seq, 4, ceil_mode=True),
    ),
    "avg_pool2d": lambda t: F.avg_pool2d(t.image, 3, (2, 1), 1, count_include_pad=False),
    "avg_pool2d_divisor": lambda t: F.avg_pool2d(t.image, 2, divisor_override=3),
    "adaptive_avg_pool": lambda t: (F.adaptive_avg_pool1d(t.seq, 1), F.adaptive_avg_pool2d(t.image, (3, 4))),
    "adaptive_max_pool": lambda t: (F.adaptive_max_pool1d(t.seq, 1), F.adaptive_max_pool2d(t.image, (2, 3))),
    "patches": lambda t: F.unfold(t.image, (2, 3), padding=(1, 0), stride=2),
    "interpolate_linear": lambda t: F.interpolate(t.seq, size=9, mode="linear"),
}

LOSSES = {
    "mse": lambda t: reduced(F.mse_loss, t.x, t.y),
    "l1": lambda t: reduced(F.l1_loss, t.x, t.y),
    "huber": lambda t: (F.huber_loss(t.x, t.y, delta=0.5), F.smooth_l1_loss(t.x, t.y, reduction="none", beta=2.0)),
    "bce": lambda t: reduced(F.binary_cross_entropy, t.unit, t.mask.float(), t.positive),
    "bce_with_logits": lambda t: reduced(F.binary_cross_entropy_with_logits, t.x, t.unit, pos_weight=weights(6) + 1),
    "cross_entropy": lambda t: reduced(F.cross_entropy, t.x, t.label),
    "cross_entropy_ignored": lambda t: F.cross_entropy(t.seq.mT, t.order[:, :4], weights(6) + 1, ignore_index=0),
    "cross_entropy_smoothed": lambda t: F.cross_entropy(t.x, t.label, label_smoothing=0.1),
    "cross_entropy_soft": lambda t: F.cross_entropy(t.x, t.y.softmax(1)),
    "nll": lambda t: reduced(F.nll_loss, t.x.log_softmax(1), t.label),
    "kl_div": lambda t: F.kl_div(t.x.log_softmax(1), t.y.softmax(1), reduction="batchmean"),
    "margin_ranking": lambda t: F.margin_ranking_loss(t.x, t.y, t.divisors.sign(), margin=0.5),
    "triplet": lambda t: F.triplet_margin_loss(t.x, t.y, t.unit),
    "cosine_embedding": lambda t: F.cosine_embedding_loss(t.x, t.y, t.divisors[:, 0].sign()),
    "poisson": lambda t: F.poisson_nll_loss(t.x, t.order.float()),
}

CASES = {
    "products": PRODUCTS,
    "norms_and_attention": NORMS_AND_ATTENTION,
    "convolutions": CONVOLUTIONS,
    "losses": LOSSES,
}
