"""oneDNN's settings for one linear layer, through PyTorch's ops, with the weights packed beforehand.

Like jagrec, each takes floats and returns floats, so its time includes converting or quantizing the input.
"""

# mypy: disable-error-code="import-not-found"

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from processor import NEEDS_7_BITS

from .scorer import Scorer

Product = Callable[[torch.Tensor], Any]


def _floats(layer: torch.nn.Linear, rows: int, dtype: torch.dtype) -> Product:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.to(dtype), rows)
    bias = layer.bias.to(dtype)
    linear = torch.ops.mkldnn._linear_pointwise.default
    if dtype == torch.float32:
        return lambda x: linear(x, weight, bias, "none", [], "")
    return lambda x: linear(x.to(dtype), weight, bias, "none", [], "").float()


def _int8_weight(layer: torch.nn.Linear) -> torch.Tensor:
    scales = layer.weight.abs().amax(1) / 127
    return torch.quantize_per_channel(layer.weight, scales, torch.zeros(len(scales), dtype=torch.int64), 0, torch.qint8)


def _linear_dynamic(layer: torch.nn.Linear) -> Product:
    """One op that finds the input's range, quantizes it and multiplies."""
    engine = torch.backends.quantized.engine
    torch.backends.quantized.engine = "onednn"
    packed = torch.ops.quantized.linear_prepack(_int8_weight(layer), layer.bias)
    torch.backends.quantized.engine = engine
    linear = torch.ops.quantized.linear_dynamic.default
    return lambda x: linear(x, packed, NEEDS_7_BITS)


def _qlinear(layer: torch.nn.Linear, rows: int) -> Product:
    """The op that Inductor calls, after another that finds the input's range and quantizes it."""
    weight = _int8_weight(layer)
    scales, zeros = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
    packed = torch.ops.onednn.qlinear_prepack(weight.int_repr(), [rows, layer.in_features])
    linear, bias = torch.ops.onednn.qlinear_pointwise.default, layer.bias

    def product(x: torch.Tensor) -> Any:
        quantized = torch.quantize_per_tensor_dynamic(x, torch.quint8, NEEDS_7_BITS)
        operand = quantized.int_repr(), quantized.q_scale(), quantized.q_zero_point()
        return linear(*operand, packed, scales, zeros, bias, 1.0, 0, torch.float32, "none", [], "")

    return product


def settings(layer: torch.nn.Linear, inputs: Sequence[torch.Tensor], dense: str) -> Iterator[Scorer]:
    if dense == "int8":
        yield Scorer("linear_dynamic", _linear_dynamic(layer), inputs)
        yield Scorer("qlinear_pointwise", _qlinear(layer, len(inputs[0])), inputs)
    else:
        dtype = torch.bfloat16 if dense == "bf16" else torch.float32
        yield Scorer("linear_pointwise", _floats(layer, len(inputs[0]), dtype), inputs)
