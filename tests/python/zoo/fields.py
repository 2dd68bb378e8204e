"""Interactions between fields: attention, bilinear products, masks and crosses."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torchrec.modules.crossnet import CrossNet, LowRankMixtureCrossNet, VectorCrossNet

from . import batches
from .parts import DIM, as_if_trained, bag_collection, dnn

KEYS = ["user", "item", "shop", "tags"]
FIELDS = len(KEYS)
PAIRS = list(itertools.combinations(range(FIELDS), 2))
FIELD_DIMS = (7, 20, 4, 11)


def field_bags(samples):
    return (batches.bags(KEYS, samples),)


def field_ids(samples):
    return (torch.stack([batches.ids(samples, rows=rows) for rows in FIELD_DIMS], dim=1),)


class InteractingLayer(nn.Module):
    def __init__(self, heads=2):
        super().__init__()
        self.query, self.key, self.value, self.residual = (nn.Parameter(torch.randn(DIM, DIM)) for _ in range(4))
        self.head_dim = DIM // heads

    def forward(self, x):
        q, k, v = (
            torch.stack(torch.split(torch.tensordot(x, weight, dims=([-1], [0])), self.head_dim, dim=2))
            for weight in (self.query, self.key, self.value)
        )
        scores = torch.einsum("bnik,bnjk->bnij", q, k)
        scores /= self.head_dim**0.5
        result = torch.cat(torch.split(torch.matmul(F.softmax(scores, dim=-1), v), 1), dim=-1)
        result = torch.squeeze(result, dim=0)
        result += torch.tensordot(x, self.residual, dims=([-1], [0]))
        return F.relu(result)


class AutoInt(nn.Module):
    """Attention between fields, beside FiBiNET's squeeze-and-excitation and bilinear crosses."""

    def __init__(self):
        super().__init__()
        self.ebc = bag_collection(KEYS)
        self.attention = InteractingLayer()
        self.excitation = nn.Sequential(nn.Linear(FIELDS, 3), nn.ReLU(inplace=True), nn.Linear(3, FIELDS), nn.Sigmoid())
        self.bilinear = nn.ModuleList(nn.Linear(DIM, DIM, bias=False) for _ in PAIRS)
        self.head = nn.Linear((FIELDS + len(PAIRS)) * DIM, 1)

    def forward(self, features):
        x = self.ebc(features).values().view(-1, FIELDS, DIM)
        fields = torch.split(x * self.excitation(torch.mean(x, dim=-1)).unsqueeze(2), 1, dim=1)
        crosses = [layer(fields[i]) * fields[j] for (i, j), layer in zip(PAIRS, self.bilinear, strict=True)]
        stacked = torch.cat([self.attention(x), *crosses], dim=1)
        return torch.sigmoid(self.head(torch.flatten(stacked, start_dim=1)))


def autoint():
    return as_if_trained(AutoInt()), field_bags


class FieldEmbedding(nn.Module):
    """One table for every field, each at its own offset."""

    def __init__(self, dim):
        super().__init__()
        self.embedding = nn.Embedding(sum(FIELD_DIMS), dim)
        self.offsets = np.array((0, *np.cumsum(FIELD_DIMS)[:-1]), dtype=np.int64)

    def forward(self, x):
        return self.embedding(x + x.new_tensor(self.offsets).unsqueeze(0))


class FieldAware(nn.Module):
    """A field-aware factorization machine, and the kernel product of a product network."""

    def __init__(self, dim=4):
        super().__init__()
        self.linear = FieldEmbedding(1)
        self.bias = nn.Parameter(torch.zeros(1))
        self.embeddings = nn.ModuleList(FieldEmbedding(dim) for _ in range(FIELDS))
        self.kernel = nn.Parameter(torch.randn(dim, len(PAIRS), dim))

    def forward(self, x):
        xs = [embedding(x) for embedding in self.embeddings]
        aware = torch.stack([xs[j][:, i] * xs[i][:, j] for i, j in PAIRS], dim=1)
        row, col = [i for i, _ in PAIRS], [j for _, j in PAIRS]
        p, q = xs[0][:, row], xs[0][:, col]
        product = torch.sum(torch.sum(p.unsqueeze(1) * self.kernel, dim=-1).permute(0, 2, 1) * q, -1)
        logit = torch.sum(self.linear(x), dim=1) + self.bias + aware.sum(dim=1).sum(dim=1, keepdim=True)
        return torch.sigmoid(logit.squeeze() + product.mean(1))


def field_aware():
    return as_if_trained(FieldAware()), field_ids


class XDeepFM(nn.Module):
    def __init__(self, channels=6):
        super().__init__()
        self.embedding = FieldEmbedding(DIM)
        self.cin = nn.ModuleList(nn.Conv1d(FIELDS * maps, channels, 1) for maps in (FIELDS, channels // 2))
        self.cin_head = nn.Linear(channels // 2 + channels, 1)
        self.mlp = nn.Sequential(dnn(FIELDS * DIM, 16), nn.Linear(16, 1))

    def forward(self, x):
        embedded = self.embedding(x)
        hidden, maps = embedded, []
        for layer in self.cin:
            outer = embedded.unsqueeze(2) * hidden.unsqueeze(1)
            batch_size, fields, previous, dim = outer.shape
            direct = F.relu(layer(outer.view(batch_size, fields * previous, dim)))
            if layer is not self.cin[-1]:
                direct, hidden = torch.split(direct, direct.shape[1] // 2, dim=1)
            maps.append(direct)
        compressed = self.cin_head(torch.sum(torch.cat(maps, dim=1), 2))
        return (compressed + self.mlp(embedded.view(embedded.size(0), -1))).squeeze(1)


def xdeepfm():
    return as_if_trained(XDeepFM()), field_ids


class MaskedCrosses(nn.Module):
    """MaskNet's instance-guided mask, in front of three of TorchRec's cross networks."""

    def __init__(self, dim=4):
        super().__init__()
        width = FIELDS * dim
        self.ebc = bag_collection(KEYS, dim=dim)
        self.field_norms = nn.ModuleDict({key: nn.LayerNorm(dim) for key in KEYS})
        self.mask = nn.Sequential(nn.Linear(width, 12), nn.GELU(), nn.Linear(12, width), nn.Hardsigmoid())
        self.crosses = nn.ModuleList(
            [CrossNet(width, 2), VectorCrossNet(width, 2), LowRankMixtureCrossNet(width, 2, num_experts=2, low_rank=3)]
        )
        self.head = nn.Linear(3 * width, 1)

    def forward(self, features):
        pooled = self.ebc(features)
        normed = torch.hstack([self.field_norms[key](value) for key, value in pooled.to_dict().items()])
        masked = normed * self.mask(pooled.values())
        return {"y_pred": self.head(torch.cat([cross(masked) for cross in self.crosses], dim=-1))}


def masked_crosses():
    model = as_if_trained(MaskedCrosses())
    for kernel in model.crosses[1].kernels:
        kernel.data *= 0.25  # These are columns, so their fan-in is their first axis.
    return model, field_bags


BUILDERS = [autoint, field_aware, xdeepfm, masked_crosses]
