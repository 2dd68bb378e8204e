"""Writes PyTorch's answer, and its gradients, for some calls of each of jagrec's ops: a line of JSON for each."""

import json
import math
import sys
from pathlib import Path

import torch
from dense_op_cases import dense_cases, elementwise_cases, quantized_cases
from sequence_op_cases import sequence_cases
from sparse_op_cases import sparse_cases

STEP = 1 / 128  # As in tests/ops/op_cases.hpp.


def wave(like, phase):
    """The weights of an output in the loss, and the direction of a finite difference. The test has the same."""
    return torch.sin(1.7 * torch.arange(like.numel(), dtype=torch.float64) + phase).reshape(like.shape).float()


def to_json(tensor):
    if tensor is None:
        return None
    if tensor.is_floating_point():
        digits = 17 if tensor.dtype == torch.float64 else 9
        values = [float(f"{x:.{digits}g}") if math.isfinite(x) else str(x) for x in tensor.flatten().tolist()]
    else:
        values = tensor.long().flatten().tolist()
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), "values": values}


def is_float(tensor):
    return tensor is not None and tensor.dtype == torch.float32


def outputs_of(case, operands):
    outputs = case.function(*operands)
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def loss_of(outputs):
    return sum((output * wave(output, i + 1)).sum() for i, output in enumerate(outputs) if is_float(output))


def is_smooth(case, gradients):
    """Whether finite differences find these gradients, which they cannot at a kink or a tie."""
    for i, gradient in enumerate(gradients):
        if gradient is None:
            continue
        direction = wave(gradient, 0.5)
        above, below = (
            loss_of(outputs_of(case, [x + step * direction if j == i else x for j, x in enumerate(case.operands)]))
            for step in (STEP, -STEP)
        )
        slope = (gradient * direction).sum()
        if not abs((above - below) / (2 * STEP) - slope) < 1e-3 * max(1, abs(slope)):
            return False
    return True


def record(case):
    operands = [x.clone().requires_grad_() if is_float(x) else x for x in case.operands]
    outputs = outputs_of(case, operands)
    line = {"op": case.op, "attributes": case.attributes, "operands": [to_json(x) for x in operands]}
    line["outputs"] = [to_json(output) for output in outputs]
    if case.has_gradient and any(map(is_float, outputs)) and any(map(is_float, operands)):
        loss = loss_of(outputs)
        if loss.requires_grad:
            loss.backward()
        gradients = [(torch.zeros_like(x) if x.grad is None else x.grad) if is_float(x) else None for x in operands]
        line |= {"gradients": [to_json(x) for x in gradients], "is_smooth": is_smooth(case, gradients)}
    return json.dumps(line, separators=(",", ":")) + "\n"


torch.manual_seed(0)
table = Path("../../include/jagrec/ops/elementwise_table.inc").read_text()
cases = [*elementwise_cases(table), *dense_cases(), *sparse_cases(), *quantized_cases(), *sequence_cases()]
Path(sys.argv[1]).write_text("".join(map(record, cases)))
