"""Gated experts that feed several tasks."""

import torch
from torch import nn
from torchrec.modules.activation import SwishLayerNorm

from . import batches
from .parts import DIM, as_if_trained, bag_collection, dnn

KEYS = ["user", "item", "tags"]
DENSE = 4
WIDTH = len(KEYS) * DIM + DENSE


class Experts(nn.Module):
    """Progressive layered extraction: a layer of experts for each task and shared ones, then an MMoE layer."""

    def __init__(self, tasks=("click", "convert", "watch_time"), hidden=12):
        super().__init__()
        self.ebc = bag_collection(KEYS)
        self.input_norm = nn.BatchNorm1d(DENSE)
        self.shared_experts = nn.ModuleList(dnn(WIDTH, hidden, activation=nn.PReLU) for _ in range(2))
        self.task_experts = nn.ModuleDict({task: dnn(WIDTH, hidden) for task in tasks})
        self.gates = nn.ModuleDict({task: nn.Sequential(nn.Linear(WIDTH, 3), nn.Softmax(dim=1)) for task in tasks})
        self.expert_kernels = nn.Parameter(torch.randn(hidden, DIM, 2))
        self.top_gates = nn.ParameterDict({task: nn.Parameter(torch.randn(hidden, 2)) for task in tasks})
        self.towers = nn.ModuleDict({task: nn.Sequential(SwishLayerNorm(DIM), nn.Linear(DIM, 1)) for task in tasks})

    def forward(self, batch):
        x = torch.cat([self.ebc(batch["sparse"]).values(), self.input_norm(batch["dense"])], dim=-1)
        shared = [expert(x) for expert in self.shared_experts]
        logits = {}
        for task, tower in self.towers.items():
            experts = torch.stack([self.task_experts[task](x), *shared], 1)
            mixed = torch.matmul(self.gates[task](x).unsqueeze(1), experts).squeeze(1)
            experts = torch.einsum("ij,jkl->ikl", mixed, self.expert_kernels)
            gate = torch.softmax(mixed.mm(self.top_gates[task]), dim=-1)
            logits[task] = tower(torch.sum(experts * gate.unsqueeze(1).expand_as(experts), dim=2)).squeeze(-1)

        click = torch.sigmoid(logits["click"])
        return {
            "click": click,
            "convert": click * torch.sigmoid(logits["convert"]),
            "watch_time": torch.expm1(nn.functional.softplus(logits["watch_time"])),
            "logits": logits,
        }


def experts():
    def make_args(samples):
        return ({"dense": torch.randn(samples, DENSE), "sparse": batches.bags(KEYS, samples)},)

    return as_if_trained(Experts()), make_args


class Scenarios(nn.Module):
    """STAR: each scenario's weights multiply the shared ones, and a sample runs through its own scenario's alone."""

    def __init__(self, scenarios=3, hidden=8):
        super().__init__()
        self.ebc = bag_collection(KEYS)
        self.shared = nn.Linear(WIDTH, hidden)
        self.specific = nn.ModuleList(nn.Linear(WIDTH, hidden) for _ in range(scenarios))
        self.head = nn.Linear(hidden, 1)

    def forward(self, dense, sparse, scenario):
        x = torch.cat([self.ebc(sparse).values(), dense], dim=1)
        hidden = x.new_zeros(x.size(0), self.head.in_features)
        for index, layer in enumerate(self.specific):
            chosen = scenario == index
            weight = 4 * layer.weight * self.shared.weight
            hidden[chosen] = nn.functional.linear(x[chosen], weight, layer.bias + self.shared.bias)
        return self.head(nn.functional.leaky_relu_(hidden, 0.1)).sigmoid().view(-1)


def scenarios():
    def make_args(samples):
        return torch.randn(samples, DENSE), batches.bags(KEYS, samples), batches.ids(samples, rows=3)

    return as_if_trained(Scenarios()), make_args


BUILDERS = [experts, scenarios]
