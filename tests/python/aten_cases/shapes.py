"""Views, copies that rearrange, factories, and sizes used as numbers."""

import math

import torch
import torch.nn.functional as F

from .tensors import weights

VIEWS = {
    "view": lambda t: (t.x.view(-1), t.x.view(-1, 2, 3), t.seq.view(t.seq.size(0), -1), t.seq.view(-1, 3)),
    "reshape": lambda t: (t.seq.transpose(1, 2).reshape(-1, 8), t.x.reshape(2, -1), t.mask.reshape(-1, 3, 2)),
    "view_as": lambda t: (t.x.flatten().view_as(t.y), t.x.t().reshape_as(t.y)),
    "rank_six": lambda t: t.seq.view(-1, 2, 2, 1, 3, 2).permute(0, 5, 2, 4, 3, 1) + weights(3, 2, 1),
    "flatten": lambda t: (t.image.flatten(1), t.image.flatten(0, 1), t.image.flatten(1, 2), t.ints.ravel()),
    "unflatten": lambda t: (t.x.unflatten(1, (2, -1)), t.seq.flatten(0, 1).unflatten(0, (-1, 2))),
    "squeeze": lambda t: (t.x[:, :1].squeeze(1), t.x.squeeze(1), t.seq[:, :1, :1].squeeze((1, 2))),
    "squeeze_all": lambda t: (t.seq.sum(0, keepdim=True).squeeze(), t.v[:, None].squeeze().reshape(-1)),
    "unsqueeze": lambda t: (t.x.unsqueeze(0), t.x.unsqueeze(-1), t.x[:, None, :, None], torch.atleast_2d(t.v)),
    "transpose": lambda t: (t.x.t(), t.x.T, t.seq.mT, t.image.transpose(0, -1), t.ints.swapaxes(0, 1), t.v.t()),
    "permute": lambda t: (t.image.permute(0, 3, 1, 2), t.seq.permute(-1, 0, 1), t.image.movedim(1, -1)),
    "expand": lambda t: (t.x[:, None].expand(-1, 3, -1), t.v.expand(2, -1), t.flag[:, None].expand_as(t.x)),
    "broadcast": lambda t: (*torch.broadcast_tensors(t.v[:, None], t.x), weights(6).broadcast_to(t.x.shape)),
    "identities": lambda t: (t.x.detach(), t.x.clone(), t.seq.mT.contiguous(), t.x[...], t.x[:], t.x.data),
    "slice": lambda t: (t.x[:, 1:4], t.x[:, -2:], t.x[:, :-1], t.x[:, 1::2], t.x[:, -99:99:4], t.image[..., 1:3, ::3]),
    "slice_empty": lambda t: (torch.cat([t.x[:, 4:2], t.y], 1), t.x[:, 6:].sum(1)),
    "slice_of_batch": lambda t: (t.x[:1], t.x[-1:], t.x[1:], t.x[:-1], t.x[::2], t.x[:3]),
    "select": lambda t: (t.x[:, 2], t.seq[:, -1], t.image[:, 1, :, -2], t.x[0], t.x[-1, -1], t.ints.select(1, 3)),
    "narrow": lambda t: (t.x.narrow(1, 2, 3), t.seq.narrow(-2, -3, 2)),
    "split": lambda t: (*t.x.split(4, dim=1), *t.seq.split([1, 3], dim=-2)),
    "chunk": lambda t: (*t.x.chunk(4, dim=1), *torch.cat([t.x, t.y]).chunk(2)),
    "tensor_split": lambda t: (*t.x.tensor_split(4, dim=1), *t.x.tensor_split([1, 4], dim=1), *t.x.hsplit(2)),
    "unbind": lambda t: (*t.seq.unbind(1), *t.index.unbind(-1)),
    "diagonal": lambda t: (t.seq.diagonal(0, 1, 2), t.seq.diagonal(3, 1, 2), t.image.diagonal(-1, -1, 1)),
    "unfold": lambda t: (t.x.unfold(1, 3, 1), t.seq.unfold(1, 2, 2), t.seq.unfold(-1, 3, 2)),
    "as_strided": lambda t: t.x.as_strided((t.x.size(0), 2, 3), (6, 2, 1), 1),
}

COPIES = {
    "cat": lambda t: (torch.cat([t.x, t.y]), torch.cat([t.seq, t.x[:, None]], 1), torch.concat([t.ints, t.index], -1)),
    "cat_degenerate": lambda t: (torch.cat([t.x], 1), torch.cat([torch.tensor([]), t.x], 1)),
    "stack": lambda t: (torch.stack([t.x, t.y]), torch.stack([t.x, t.y], -1), torch.stack([t.v.sum(), t.v.max()])),
    "named_stacks": lambda t: (torch.vstack([t.x, t.y]), torch.dstack([t.x, t.y]), torch.column_stack([t.v, t.x])),
    "repeat": lambda t: (t.x.repeat(1, 2), t.x.repeat(2, 1), t.index.repeat(2, 1, 3), t.flag.repeat(3)),
    "tile": lambda t: (t.seq.tile(2), t.x.tile(2, 2)),
    "repeat_interleave": lambda t: (t.x.repeat_interleave(2, 1), t.x.repeat_interleave(3, 0), t.v.repeat_interleave(2)),
    "flip": lambda t: (t.x.flip(1), t.image.flip(0, -1), t.mask.fliplr(), t.ints.flipud()),
    "roll": lambda t: (t.x.roll(2, 1), t.seq.roll((-1, 7), (1, 2)), t.x.roll(1), t.x.roll(3, 0)),
    "rot90": lambda t: t.seq.rot90(1, (1, 2)),
    "pad": lambda t: (F.pad(t.x, (1, 2)), F.pad(t.seq, (0, 0, 2, 0), value=-1.5), F.pad(t.lengths, (1, 0))),
    "pad_crops": lambda t: (F.pad(t.x, (1, -1)), F.pad(t.mask, (-2, 3), value=True)),
    "pad_reflect": lambda t: (F.pad(t.seq, (2, 1), "reflect"), F.pad(t.image, (1, 2, 2, 0), "reflect")),
    "pad_replicate": lambda t: (F.pad(t.seq, (2, 1), "replicate"), F.pad(t.image, (1, 2, 2, 0), "replicate")),
    "pad_circular": lambda t: F.pad(t.seq, (2, 1), "circular"),
    "triangles": lambda t: (t.seq.tril(), t.seq.triu(1), t.image.tril(-2), t.ints.triu(), t.mask.tril(1)),
    "diag": lambda t: (t.x.diag_embed(), t.index.diag_embed(1), t.v.diag(), (t.x @ t.y.t()).diag()),
    "slice_scatter": lambda t: t.x.slice_scatter(t.y[:, :2], dim=1, start=1, end=5, step=2),
    "select_scatter": lambda t: t.seq.select_scatter(t.x, 1, -1),
    "diagonal_scatter": lambda t: t.seq.diagonal_scatter(t.x[:, :4], 1, 1, 2),
    "meshgrid": lambda t: torch.meshgrid(t.v, weights(3), indexing="ij"),
}

FACTORIES = {
    "arange": lambda t: (t.ints + torch.arange(6), t.ints * torch.arange(10, -2, -2), t.x + torch.arange(0, 1.5, 0.25)),
    "arange_of_batch": lambda t: (torch.arange(len(t.x)), torch.arange(1, 3 * t.x.size(0), 2, dtype=torch.float32)),
    "arange_down": lambda t: torch.arange(t.x.size(0) - 1, -1, -1, dtype=torch.int32),
    "linspace": lambda t: (t.x * torch.linspace(-1, 2, 6), t.x * torch.logspace(-2, 0, 6)),
    "full": lambda t: (torch.full(t.x.shape, 2.5), torch.full((len(t.x), 2), 7), torch.full(t.v.shape, True)),
    "zeros_ones": lambda t: (torch.zeros(t.x.size(0), 3), torch.ones(t.x.size(), dtype=torch.int64)),
    "like": lambda t: (torch.zeros_like(t.ints), torch.ones_like(t.mask), torch.full_like(t.ints, 2.7)),
    "like_dtype": lambda t: (torch.ones_like(t.x, dtype=torch.bool), torch.full_like(t.mask, -3, dtype=torch.float32)),
    "new": lambda t: (t.x.new_zeros(len(t.x), 2), t.ints.new_ones(t.v.shape), t.x.new_full((2, len(t.x)), 3)),
    "empty_filled": lambda t: (torch.empty(t.x.shape).fill_(2), t.x.new_empty(len(t.x)).zero_()),
    "fill_tensor": lambda t: torch.empty_like(t.x).fill_(t.v.max()),
    "literals": lambda t: (t.index + torch.tensor([1, 2, 3]), t.x * t.x.new_tensor(2), t.v + torch.scalar_tensor(1.5)),
    "constant_result": lambda t: weights(2, 3) * 2,
    "eye": lambda t: (t.seq + torch.eye(4, 6), torch.eye(t.x.size(0)), ~torch.eye(len(t.x), dtype=torch.bool)),
    "triangle_indices": lambda t: (t.seq[:, *torch.triu_indices(4, 4, 1)], t.seq[:, *torch.tril_indices(4, 6, -1)]),
    "causal_mask": lambda t: torch.full((len(t.x), len(t.x)), -1e9).triu(1),
    "length_mask": lambda t: torch.arange(4) < t.lengths[:, None],
    "size_as_number": lambda t: (t.x / t.x.size(0), t.ints + t.x.numel(), t.ints % len(t.x), t.label < t.x.size(0)),
    "size_arithmetic": lambda t: (t.x * ((t.x.size(0) + 1) // 2), t.x + t.x.size(0) % 3, t.x * (1 / t.x.size(0))),
    "size_power": lambda t: (t.x * t.x.size(0) ** -0.5, t.x / t.x.size(0) ** 2),
    "size_sqrt": lambda t: t.x / math.sqrt(t.x.size(0)),
    "size_min_max": lambda t: (t.x[: min(t.x.size(0), 3)], t.x / max(t.x.size(0) - 1, 1)),
    "size_as_tensor": lambda t: (torch.full_like(t.x, t.x.size(0)), t.x / torch.tensor(t.x.size(0))),
}

# The sizes of these results, or numbers in them, are read from the data.
DATA_DEPENDENT = {
    "item_as_number": lambda t: (t.x * t.lengths.max().item(), t.x - t.v.max().item()),
    "item_in_arange": lambda t: torch.arange(t.lengths.max().item()) < t.lengths[:, None],
    "item_in_slice": lambda t: t.seq[:, : t.lengths.max().item()],
    "int_in_slice": lambda t: t.seq[:, : int(t.lengths.max())].sum(1),
    "tensor_in_slice": lambda t: t.seq[:, : t.lengths.max()].sum(1),
    "item_as_index": lambda t: t.x[:, t.label[0].item()],
    "item_in_factory": lambda t: t.x.new_ones(t.x.size(0), t.lengths.sum().item() + 1).cumsum(1),
    "item_in_expand": lambda t: t.x[:, None].expand(-1, t.lengths.max().item() + 1, -1),
    "item_in_topk": lambda t: t.x.topk(t.lengths.max().item() + 1).values,
    "nonzero": lambda t: (t.mask.nonzero(), t.lengths.nonzero(), torch.argwhere(t.seq > 1)),
    "nonzero_tuple": lambda t: (*t.halves.nonzero(as_tuple=True), *torch.where(t.flag)),
    "masked_select": lambda t: (t.x.masked_select(t.mask), t.ints.masked_select(t.flag[:, None])),
    "boolean_index": lambda t: (t.x[t.mask], t.seq[t.flag], t.seq[t.seq[..., 0] > 0], t.seq[:, :, t.mask[0]]),
    "boolean_index_reduced": lambda t: (t.x[t.mask].sum(), t.x[t.order < 2].mean(), t.x[t.order < 2].view(-1, 2)),
    "count_as_number": lambda t: t.x * t.x[t.mask].size(0),
    "repeat_by_lengths": lambda t: (t.x.repeat_interleave(t.lengths, dim=0), torch.repeat_interleave(t.lengths)),
    "bincount": lambda t: (t.label.bincount(minlength=6), t.label.bincount(t.v, minlength=6)),
    "unique": lambda t: t.ints.unique(return_inverse=True, return_counts=True),
    "unique_consecutive": lambda t: t.halves.unique_consecutive(return_inverse=True, return_counts=True),
}

CASES = {"views": VIEWS, "copies": COPIES, "factories": FACTORIES, "data_dependent": DATA_DEPENDENT}
