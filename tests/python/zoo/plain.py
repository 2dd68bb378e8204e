"""Models on torch.nn's own tables, with no TorchRec type."""

import torch
import torch.nn.functional as F
from torch import nn

from . import batches
from .batches import HISTORY, ROWS
from .parts import DIM, as_if_trained, dnn


class OffsetDLRM(nn.Module):
    """DLRM with a list of indices and a row of offsets for each table."""

    def __init__(self, tables=3):
        super().__init__()
        self.emb_l = nn.ModuleList(nn.EmbeddingBag(ROWS, DIM, mode="sum", sparse=True) for _ in range(tables))
        self.row_weights = nn.Parameter(torch.ones(ROWS))
        self.bot_l = nn.Sequential(nn.Linear(4, DIM), nn.ReLU())
        self.top_l = nn.Sequential(nn.Linear(DIM + tables * (tables + 1) // 2, 12), nn.ReLU(), nn.Linear(12, 1))
        self.loss_threshold = 0.01

    def forward(self, dense_x, lS_o, lS_i):
        x = self.bot_l(dense_x)
        ly = []
        for k, indices in enumerate(lS_i):
            weights = self.row_weights.gather(0, indices) if k == 0 else None
            ly.append(self.emb_l[k](indices, lS_o[k], per_sample_weights=weights))

        batch_size, d = x.shape
        T = torch.cat([x] + ly, dim=1).view((batch_size, -1, d))
        Z = torch.bmm(T, torch.transpose(T, 1, 2))
        _, ni, nj = Z.shape
        li = torch.tensor([i for i in range(ni) for j in range(i)])
        lj = torch.tensor([j for i in range(nj) for j in range(i)])
        p = torch.sigmoid(self.top_l(torch.cat([x, Z[:, li, lj]], dim=1)))
        return torch.clamp(p, min=self.loss_threshold, max=1.0 - self.loss_threshold)


def offset_dlrm():
    def make_args(samples):
        sizes = torch.stack([batches.lengths(samples, longest=3) for _ in range(3)])
        return torch.randn(samples, 4), sizes.cumsum(1) - sizes, [batches.ids(int(total)) for total in sizes.sum(1)]

    return as_if_trained(OffsetDLRM()), make_args


class WideAndDeep(nn.Module):
    """Takes raw features, and hashes, buckets and scales them itself."""

    def __init__(self):
        super().__init__()
        self.register_buffer("price_boundaries", torch.tensor([2.0, 5.0, 10.0, 20.0, 50.0]))
        self.register_buffer("count_mean", torch.tensor([3.0, 4.0, 3.5]), persistent=False)
        self.quotient = nn.Embedding(23, DIM)
        self.remainder = nn.Embedding(29, DIM)
        self.price = nn.Embedding(6, 4)
        self.tags = nn.EmbeddingBag(ROWS, DIM, mode="mean", padding_idx=0)
        self.wide = nn.Embedding(97, 1)
        self.deep = nn.Sequential(dnn(2 * DIM + 4 + 3 + 7 + 2, 16, activation=nn.ELU), nn.Linear(16, 1))

    def forward(self, x):
        user_id, item_id = x["user_id"], x["item_id"]
        user = self.quotient(torch.div(user_id, 29, rounding_mode="floor") % 23) * self.remainder(user_id % 29)
        cross = ((user_id & 0xFFFFFFFF) * 1_000_003 ^ (item_id >> 7)) % 97

        counts = torch.log1p(torch.nan_to_num(x["counts"], nan=0.0).clamp_min(0)) - self.count_mean
        counts[:, 0] *= 0.5
        hour = (x["timestamp"] // 3600 % 24).float() * (2 * torch.pi / 24)
        weekday = F.one_hot(x["timestamp"] // 86400 % 7, num_classes=7)
        price = self.price(torch.bucketize(x["price"], self.price_boundaries))
        clock = torch.stack((hour.sin(), hour.cos()), -1)
        deep = torch.cat([user, self.tags(x["tags"]), price, counts, weekday, clock], dim=1)
        return torch.sigmoid(self.deep(deep) + self.wide(cross)).squeeze()


def wide_and_deep():
    def make_args(samples):
        counts = torch.randint(-10, 100, (samples, 3)).float()
        features = {
            "user_id": torch.randint(-(2**62), 2**62, (samples,)),
            "item_id": torch.randint(-(2**62), 2**62, (samples,)),
            "timestamp": torch.randint(1_600_000_000, 1_800_000_000, (samples,)),
            "price": torch.rand(samples).mul(4.5).exp(),
            "counts": counts.masked_fill(torch.rand(samples, 3) < 0.2, torch.nan),
            "tags": batches.padded(batches.lengths(samples)),
        }
        return (features,)

    return as_if_trained(WideAndDeep()), make_args


class Caser(nn.Module):
    """Convolutions across and along a history, seen as an image."""

    def __init__(self, filters=3):
        super().__init__()
        self.items = nn.Embedding(ROWS, DIM, padding_idx=0)
        self.conv_v = nn.Conv2d(1, 2, (HISTORY, 1))
        self.conv_h = nn.ModuleList(nn.Conv2d(1, filters, (height, DIM)) for height in (1, 3))
        self.fc = nn.Linear(2 * DIM + 2 * filters, DIM)
        self.item_weights = nn.Embedding(ROWS, DIM)
        self.item_biases = nn.Embedding(ROWS, 1)

    def forward(self, history, candidates):
        image = self.items(history).unsqueeze(1)
        features = [self.conv_v(image).view(-1, 2 * DIM)]
        for conv in self.conv_h:
            maps = F.relu(conv(image).squeeze(3))
            features.append(F.max_pool1d(maps, maps.size(2)).squeeze(2))
        user = torch.tanh(self.fc(torch.cat(features, 1)))
        return torch.baddbmm(self.item_biases(candidates), self.item_weights(candidates), user.unsqueeze(2)).squeeze()


def caser():
    def make_args(samples):
        return batches.padded(batches.lengths(samples), left=True), batches.ids(samples, 3)

    return as_if_trained(Caser()), make_args


BUILDERS = [offset_dlrm, wide_and_deep, caser]
