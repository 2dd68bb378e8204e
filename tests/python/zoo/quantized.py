"""Models whose tables TorchRec has quantized for inference."""

import torch
from torch import nn
from torchrec.inference.modules import quantize_embeddings, quantize_inference_model

from . import attention, bags, library


def quantized_int8():
    model, make_args = library.dlrm()
    return quantize_embeddings(model, dtype=torch.qint8, inplace=True).eval(), make_args


def quantized_int4():
    """Mean, weighted and shared tables in four bits, but for one in eight."""
    model, make_args = bags.mixed_bags()
    quantize_inference_model(model, per_table_weight_dtype={"t_shops": torch.int8}, quantization_dtype=torch.quint4x2)
    return model.eval(), make_args


def quantized_sequence():
    model, make_args = attention.din()
    return quantize_inference_model(model).eval(), make_args


class Served(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, plain, ordered):
        return {"default": self.model(plain, ordered).sigmoid()}


def quantized_position_weights():
    # TorchRec quantizes a feature-processed collection only if it is not a direct child of the root.
    model, make_args = bags.position_weight_collection()
    return quantize_inference_model(Served(model)).eval(), make_args


BUILDERS = [quantized_int8, quantized_int4, quantized_sequence, quantized_position_weights]
