"""Tables, layers and weights that the families share."""

import itertools

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig

from .batches import ROWS

DIM = 8


def bag_table(name, features=None, dim=DIM, **options):
    return EmbeddingBagConfig(
        name=f"t_{name}", num_embeddings=ROWS, embedding_dim=dim, feature_names=features or [name], **options
    )


def bag_collection(features, dim=DIM, **options):
    """A table for each feature, pooled by sum."""
    return EmbeddingBagCollection([bag_table(feature, dim=dim) for feature in features], **options)


def sequence_collection(**features_by_table):
    return EmbeddingCollection(
        [
            EmbeddingConfig(name=name, num_embeddings=ROWS, embedding_dim=DIM, feature_names=features)
            for name, features in features_by_table.items()
        ]
    )


def dnn(*sizes, activation=nn.ReLU):
    """Linear, batch norm, activation and dropout, for each size after the first."""
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), activation(), nn.Dropout(0.2)]
    return nn.Sequential(*layers)


@torch.no_grad()
def as_if_trained(model):
    """Puts a model in eval mode, with weights for which a mistake shows.

    Fresh weights hide mistakes: tables start near 0, biases and means at 0, and scales and variances at 1.
    """
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                weight.normal_(0, 0.5)
                if module.padding_idx is not None:
                    weight[module.padding_idx] = 0
            elif "bias" in name or not weight.any():
                weight.normal_(0.1, 0.2)
            elif weight.dim() == 1:
                weight.uniform_(0.5, 1.5)
            else:
                weight.normal_(0, (weight.numel() / len(weight)) ** -0.5)
        if isinstance(module, nn.BatchNorm1d):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 1.5)
    return model.eval()
