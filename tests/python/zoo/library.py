"""Every model in torchrec.models."""

import torch
from torchrec.datasets.utils import Batch
from torchrec.distributed.test_utils.model_input import ModelInput
from torchrec.models.deepfm import SimpleDeepFMNN, SimpleDeepFMNNWrapper
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection, DLRMTrain, DLRMWrapper
from torchrec.models.experimental.transformerdlrm import DLRM_Transformer

from . import batches
from .parts import DIM, as_if_trained, bag_collection

KEYS = ["cat_0", "cat_1", "cat_2"]
DENSE = 5


def dense_and_sparse(samples):
    return torch.randn(samples, DENSE), batches.bags(KEYS, samples)


def labelled_batch(samples):
    # The Criteo loader's ids and labels are int32.
    sparse = batches.bags(KEYS, samples, dtype=torch.int32)
    return (Batch(torch.randn(samples, DENSE), sparse, labels=torch.randint(2, (samples,), dtype=torch.int32)),)


def model_input(samples):
    return (ModelInput(*dense_and_sparse(samples), idscore_features=None, label=torch.rand(samples)),)


def make_dlrm(kind, **options):
    return kind(bag_collection(KEYS), DENSE, [12, DIM], [16, 1], **options)


def make_deepfm(kind):
    model = as_if_trained(kind(DENSE, bag_collection(KEYS), hidden_layer_size=12, deep_fm_dimension=6))
    model.over_arch.model[0].weight.data[:, -1] = 0.04  # The factorization term is large, and would saturate.
    return model


def dlrm():
    return as_if_trained(make_dlrm(DLRM)), dense_and_sparse


def dlrm_dcn():
    return as_if_trained(make_dlrm(DLRM_DCN, dcn_num_layers=2, dcn_low_rank_dim=4)), dense_and_sparse


def dlrm_projection():
    model = make_dlrm(DLRM_Projection, interaction_branch1_layer_sizes=[12, 16], interaction_branch2_layer_sizes=[24])
    return as_if_trained(model), dense_and_sparse


def dlrm_train():
    return as_if_trained(DLRMTrain(make_dlrm(DLRM))), labelled_batch


def dlrm_wrapper():
    return as_if_trained(make_dlrm(DLRMWrapper)), model_input


def dlrm_transformer():
    """Its encoder is not batch-first, so it attends across samples: a score depends on the rest of the batch."""
    return as_if_trained(make_dlrm(DLRM_Transformer, nhead=2, ntransformer_layers=1)), dense_and_sparse


def deepfm():
    return make_deepfm(SimpleDeepFMNN), dense_and_sparse


def deepfm_wrapper():
    return make_deepfm(SimpleDeepFMNNWrapper), model_input


BUILDERS = [dlrm, dlrm_dcn, dlrm_projection, dlrm_train, dlrm_wrapper, dlrm_transformer, deepfm, deepfm_wrapper]
