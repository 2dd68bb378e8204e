"""A candidate attends to a user's history, with or without a recurrence."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from . import batches
from .batches import HISTORY, ROWS
from .parts import DIM, as_if_trained, bag_collection, dnn, sequence_collection


class Dice(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bn = nn.BatchNorm1d(width, eps=1e-8, affine=False)
        self.alpha = nn.Parameter(torch.zeros(width, 1))

    def forward(self, x):
        x = torch.transpose(x, 1, 2)
        p = torch.sigmoid(self.bn(x))
        return torch.transpose(self.alpha * (1 - p) * x + p * x, 1, 2)


class DIN(nn.Module):
    def __init__(self):
        super().__init__()
        self.ec = sequence_collection(t_item=["history", "target"])
        self.ebc = bag_collection(["profile"])
        self.attention = nn.Sequential(nn.Linear(4 * DIM, 12), Dice(12), nn.Linear(12, 1))
        self.mlp = nn.Sequential(dnn(4 * DIM, 16), nn.Linear(16, 1))

    def forward(self, sequences, context):
        embedded = self.ec(sequences)
        target = embedded["target"].values()
        keys = embedded["history"].to_padded_dense(HISTORY)
        keys_length = embedded["history"].lengths()
        batch_size, max_length, _ = keys.size()

        queries = target.unsqueeze(1).expand(-1, max_length, -1)
        scores = self.attention(torch.cat([queries, keys, queries - keys, queries * keys], dim=-1)).transpose(1, 2)
        mask = torch.arange(max_length, device=keys.device, dtype=keys_length.dtype).repeat(batch_size, 1)
        mask = (mask < keys_length.view(-1, 1)).unsqueeze(1)
        scores = torch.where(mask, scores, torch.ones_like(scores) * (-(2**32) + 1))
        interest = torch.matmul(F.softmax(scores / np.sqrt(DIM), dim=-1), keys).view(batch_size, -1)

        average = keys.sum(1) / (keys_length.float().unsqueeze(-1) + 1e-8)
        features = torch.cat([interest, average, target, self.ebc(context)["profile"]], dim=1)
        return torch.sigmoid(self.mlp(features)).squeeze(1)


def din():
    def make_args(samples):
        sequences = batches.keyed({"history": batches.lengths(samples), "target": batches.ones(samples)})
        return sequences, batches.bags(["profile"], samples)

    model = as_if_trained(DIN())
    model.attention[-1].weight.data *= 10  # Otherwise the attention is nearly uniform.
    return model, make_args


class AUGRUCell(nn.Module):
    """A GRU cell whose update gate is scaled by attention."""

    def __init__(self):
        super().__init__()
        self.x2h = nn.Linear(DIM, 3 * DIM)
        self.h2h = nn.Linear(DIM, 3 * DIM)

    def forward(self, x, state, attention):
        x_reset, x_update, x_new = self.x2h(x).chunk(3, 1)
        h_reset, h_update, h_new = self.h2h(state).chunk(3, 1)
        update = torch.sigmoid(x_update + h_update) * attention.view(-1, 1)
        return torch.lerp(state, torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new), update)


class DIEN(nn.Module):
    def __init__(self):
        super().__init__()
        self.ec = sequence_collection(t_item=["history", "target"])
        self.extractor = nn.GRU(DIM, DIM, batch_first=True)
        self.bilinear = nn.Parameter(torch.eye(DIM))
        self.evolver = AUGRUCell()
        self.head = nn.Linear(3 * DIM, 1)

    def forward(self, features):
        embedded = self.ec(features)
        target = embedded["target"].to_padded_dense(1)[:, 0]
        interests, _ = self.extractor(embedded["history"].to_padded_dense(HISTORY))
        valid = torch.arange(HISTORY)[None, :] < features["history"].lengths()[:, None]
        scores = torch.bmm(interests @ self.bilinear, target.unsqueeze(-1)).squeeze(-1)
        attention = scores.masked_fill_(~valid, -1e9).softmax(dim=1) * valid

        state = torch.zeros(target.shape[0], DIM).to(target.device)
        for step in range(interests.size(1)):
            state = self.evolver(interests[:, step, :], state, attention[:, step])
        return self.head(torch.cat([state, target, state * target], -1))


def dien():
    def make_args(samples):
        return (batches.keyed({"history": batches.lengths(samples), "target": batches.ones(samples)}),)

    return as_if_trained(DIEN()), make_args


class GRU4Rec(nn.Module):
    def __init__(self):
        super().__init__()
        self.item_embedding = nn.Embedding(ROWS, DIM, padding_idx=0)
        self.emb_dropout = nn.Dropout(0.3)
        self.gru_layers = nn.GRU(DIM, 12, num_layers=2, bias=False, batch_first=True)
        self.dense = nn.Linear(12, DIM)

    def forward(self, interaction):
        output, _ = self.gru_layers(self.emb_dropout(self.item_embedding(interaction["item_id_list"])))
        output = self.dense(output)
        last = (interaction["item_length"] - 1).view(-1, 1, 1).expand(-1, -1, output.shape[-1])
        return torch.matmul(output.gather(dim=1, index=last).squeeze(1), self.item_embedding.weight.transpose(0, 1))


def gru4rec():
    def make_args(samples):
        sizes = batches.lengths(samples, shortest=1)
        return ({"item_id_list": batches.padded(sizes), "item_length": sizes},)

    return as_if_trained(GRU4Rec()), make_args


class NARM(nn.Module):
    """A GRU over packed sessions, whose last state attends to the others."""

    def __init__(self):
        super().__init__()
        self.item_embedding = nn.Embedding(ROWS, DIM, padding_idx=0)
        self.gru = nn.GRU(DIM, DIM, batch_first=True)
        self.a_1 = nn.Linear(DIM, DIM, bias=False)
        self.a_2 = nn.Linear(DIM, DIM, bias=False)
        self.v = nn.Linear(DIM, 1, bias=False)
        self.b = nn.Linear(2 * DIM, DIM, bias=False)

    def forward(self, session):
        mask = session != 0
        sizes = mask.sum(dim=1).cpu()
        packed = pack_padded_sequence(self.item_embedding(session), sizes, batch_first=True, enforce_sorted=False)
        states, last = self.gru(packed)
        states, _ = pad_packed_sequence(states, batch_first=True, total_length=session.size(1))
        alpha = self.v(mask.unsqueeze(2) * torch.sigmoid(self.a_1(states) + self.a_2(last[-1]).unsqueeze(1)))
        return self.b(torch.cat([(alpha * states).sum(1), last[-1]], 1)) @ self.item_embedding.weight.t()


def narm():
    return as_if_trained(NARM()), lambda samples: (batches.padded(batches.lengths(samples, shortest=1)),)


BUILDERS = [din, dien, gru4rec, narm]
