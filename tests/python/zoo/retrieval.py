"""Retrieval: score a query against every row of a table, and keep the best."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torchrec.modules.mlp import MLP

from . import batches
from .parts import DIM, as_if_trained, bag_collection


class Retrieved(NamedTuple):
    affinity: torch.Tensor
    scores: torch.Tensor
    items: torch.Tensor


class TwoTower(nn.Module):
    def __init__(self, k=5):
        super().__init__()
        self.ebc = bag_collection(["user", "clicked", "item"])
        self.query_features = ["user", "clicked"]
        self.query_proj = MLP(2 * DIM, [16, DIM], activation=torch.tanh)
        self.candidate_proj = MLP(DIM, [DIM], activation=torch.tanh)
        self.log_temperature = nn.Parameter(torch.zeros([]))
        self.k = k

    def forward(self, kjt):
        pooled = self.ebc(kjt)
        query = self.query_proj(torch.cat([pooled[feature] for feature in self.query_features], dim=1))
        query = F.normalize(query, p=2, dim=1)
        affinity = (query * self.candidate_proj(pooled["item"])).sum(dim=1).squeeze()

        with torch.no_grad():
            catalogue = self.candidate_proj(self.ebc.embedding_bags["t_item"].weight)
            catalogue = catalogue / catalogue.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        logits = query @ catalogue.T
        logits /= self.log_temperature.exp()
        return Retrieved(affinity, *torch.topk(logits, self.k, dim=1))


def two_tower():
    def make_args(samples):
        one = batches.ones(samples)
        return (batches.keyed({"user": one, "clicked": batches.lengths(samples), "item": one}),)

    return as_if_trained(TwoTower()), make_args


class MultiInterest(nn.Module):
    """MIND: capsules route a history into a few interests. Items that were already seen are not retrieved."""

    def __init__(self, interests=3):
        super().__init__()
        self.item_embedding = nn.Embedding(batches.ROWS, DIM, padding_idx=0)
        self.linear = nn.Linear(DIM, interests * DIM, bias=False)
        self.interests = interests

    def forward(self, history):
        seq_len = history.shape[1]
        votes = self.linear(self.item_embedding(history)).view(-1, seq_len, self.interests, DIM)
        votes = votes.transpose(1, 2).contiguous()
        mask = (history > 0).long().unsqueeze(1).repeat(1, self.interests, 1)
        routing = torch.zeros(len(history), self.interests, seq_len, device=history.device)
        for _ in range(2):
            weights = torch.where(torch.eq(mask, 0), torch.zeros_like(routing), F.softmax(routing, dim=-1))
            capsules = torch.matmul(weights.unsqueeze(2), votes)
            norm = torch.sum(torch.square(capsules), -1, True)
            capsules = norm / (1 + norm) / torch.sqrt(norm + 1e-9) * capsules
            routing += torch.matmul(votes, capsules.transpose(2, 3)).squeeze(-1)

        interests = F.normalize(capsules.squeeze(2), dim=-1)
        scores, _ = torch.einsum("bkd,nd->bkn", interests, self.item_embedding.weight).max(dim=1)
        scores.scatter_(1, history, -1e9)
        scores[:, 0] = -1e9
        best = scores.argsort(dim=1, descending=True)[:, :4]
        return best, scores.gather(1, best)


def multi_interest():
    return as_if_trained(MultiInterest()), lambda samples: (batches.padded(batches.lengths(samples, shortest=1)),)


BUILDERS = [two_tower, multi_interest]
