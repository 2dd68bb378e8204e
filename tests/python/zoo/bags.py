"""TorchRec's pooled collections, with their options."""

import torch
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor, PoolingType
from torchrec.modules.feature_processor_ import (
    FeatureProcessor,
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mlp import MLP
from torchrec.modules.regroup import KTRegroupAsDict

from . import batches
from .batches import HISTORY
from .parts import DIM, as_if_trained, bag_collection, bag_table

ORDERED = ["clicks", "views"]
PLAIN = ["user", "item"]
GROUPS = [["user", "views"], ["clicks", "item", "user"]]


class Regrouped(nn.Module):
    """Regroups plain and processed bags into two towers, by the module or by the static method."""

    def __init__(self, processors, by_module):
        super().__init__()
        self.ebc = bag_collection(PLAIN)
        self.fp_ebc = FeatureProcessedEmbeddingBagCollection(bag_collection(ORDERED, 4, is_weighted=True), processors)
        self.regroup = KTRegroupAsDict(GROUPS, ["left", "right"]) if by_module else None
        self.left = nn.Linear(DIM + 4, 6)
        self.right = nn.Linear(2 * DIM + 4, 6)

    def forward(self, plain, ordered):
        pooled = [self.ebc(plain), self.fp_ebc(ordered)]
        if self.regroup is None:
            left, right = KeyedTensor.regroup(pooled, GROUPS)
        else:
            groups = self.regroup(pooled)
            left, right = groups["left"], groups["right"]
        return (self.left(left) * self.right(right).tanh()).sum(-1)


def plain_and_ordered(samples):
    return batches.bags(PLAIN, samples), batches.keyed({key: batches.lengths(samples) for key in ORDERED})


def position_weights():
    processors = {key: PositionWeightedModule(HISTORY) for key in ORDERED}
    return as_if_trained(Regrouped(processors, by_module=True)), plain_and_ordered


def position_weight_collection():
    processors = PositionWeightedModuleCollection(dict.fromkeys(ORDERED, HISTORY))
    return as_if_trained(Regrouped(processors, by_module=False)), plain_and_ordered


class RecencyDecay(FeatureProcessor):
    """Weighs an id by its distance from the end of its bag."""

    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.ones(1))

    def forward(self, features):
        lengths = features.lengths().long()
        age = torch.repeat_interleave(lengths.cumsum(0), lengths) - torch.arange(features.values().numel()) - 1
        return JaggedTensor(features.values(), weights=torch.exp(-0.3 * self.rate * age), lengths=features.lengths())


def custom_processor():
    processors = {"clicks": RecencyDecay(), "views": PositionWeightedModule(HISTORY)}
    return as_if_trained(Regrouped(processors, by_module=True)), plain_and_ordered


class MixedBags(nn.Module):
    """Sums, means and weights; tables of several widths, two of them shared and one in half precision."""

    def __init__(self):
        super().__init__()
        self.ebc = EmbeddingBagCollection(
            [
                bag_table("items", ["bought", "viewed"], pooling=PoolingType.MEAN),
                bag_table("words", ["title"], dim=16, data_type=DataType.FP16),
                bag_table("shops", ["shop", "viewed"], dim=4),
            ]
        )
        self.weighted_ebc = EmbeddingBagCollection([bag_table("topics", ["liked", "muted"])], is_weighted=True)
        self.over = MLP(4 * DIM + 16 + 2 * 4, [16, 3], activation=nn.SiLU())

    def forward(self, id_list, id_score_list):
        pooled = self.ebc(id_list)
        x = torch.cat([pooled.values(), self.weighted_ebc(id_score_list).values()], dim=1)
        return self.over(x), torch.cosine_similarity(pooled["bought"], pooled["viewed@t_items"])


def mixed_bags():
    def make_args(samples):
        id_list = batches.bags(["title", "viewed", "shop", "bought"], samples)
        return id_list, batches.bags(["muted", "liked"], samples, weighted=True)

    model = as_if_trained(MixedBags())
    # PyTorch rounds a half-precision bag's sum to half precision. Sums of these rows need no rounding.
    model.ebc.embedding_bags["t_words"].weight.data.mul_(64).round_().div_(64)
    return model, make_args


class CandidateRanker(nn.Module):
    """The user's bags are looked up once, and inverse indices repeat them for each candidate."""

    def __init__(self):
        super().__init__()
        self.ebc = bag_collection(["user", "clicks", "item", "tags"])
        self.over = nn.Sequential(MLP(4 * DIM + 3, [16]), nn.Linear(16, 1))

    def forward(self, dense, features):
        return self.over(torch.cat([self.ebc(features).values(), dense], dim=1)).squeeze(-1)


def variable_batch():
    def make_args(samples):
        users = min(samples, 1)
        strides = {"user": users, "clicks": users, "item": samples, "tags": samples}
        bags = batches.keyed({key: batches.lengths(stride, longest=3) for key, stride in strides.items()})
        user, own = torch.zeros(samples, dtype=torch.int64), torch.arange(samples)
        features = KeyedJaggedTensor(
            keys=bags.keys(),
            values=bags.values(),
            lengths=bags.lengths(),
            stride_per_key_per_rank=[[stride] for stride in strides.values()],
            inverse_indices=(bags.keys(), torch.stack([user, user, own, own.flip(0)])),
        )
        return torch.randn(samples, 3), features

    return as_if_trained(CandidateRanker()), make_args


BUILDERS = [position_weights, position_weight_collection, custom_processor, mixed_bags, variable_batch]
