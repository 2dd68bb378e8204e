"""ONNX Runtime's settings. It has no bf16 products on x86."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from processor import NEEDS_7_BITS

from .cache import cached
from .case import Case
from .scorer import Scorer
from .twins import Pooling


def _export(case: Case, pooling: Pooling, target: Path) -> None:
    example = case.tensors(case.requests[0])
    program = torch.onnx.export(case.twin(pooling), example, verbose=False)
    model = program.model_proto
    del model.graph.value_info[:]  # The quantizer transposes weights, and leaves their shapes here as they were.
    onnx.save(model, target)


def _quantize_dynamic(source: Path, target: Path) -> None:
    quantization.quantize_dynamic(
        source, target, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True, reduce_range=NEEDS_7_BITS
    )


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, case: Case, names: list[str]) -> None:
        self._feeds = (dict(zip(names, [case.table.numpy(), *each], strict=True)) for each in case.calibration)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def _quantize_static(case: Case, source: Path, target: Path) -> None:
    """Quantizes the linear layers. With their ReLUs, one layer hands bytes to the next."""
    graph = onnx.load(source).graph
    weights = {weight.name for weight in graph.initializer}
    quantization.quantize_static(
        source,
        target,
        _Calibration(case, [each.name for each in graph.input]),
        op_types_to_quantize=["MatMul", "Gemm", "Relu", "Sigmoid"],
        nodes_to_exclude=[
            node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] not in weights
        ],
        per_channel=True,
        reduce_range=NEEDS_7_BITS,
        activation_type=quantization.QuantType.QUInt8,
    )


def _files(case: Case, pooling: Pooling, dense: str) -> dict[str, Path]:
    name = f"{case.name} {pooling.name}"
    plain = cached(f"{name}.onnx", __file__, partial(_export, case, pooling))
    if dense == "fp32":
        return {"fp32": plain}
    return {
        "dynamic": cached(f"{name} dynamic.onnx", __file__, partial(_quantize_dynamic, plain)),
        "static": cached(f"{name} static.onnx", __file__, partial(_quantize_static, case, plain)),
    }


def _running(label: str, session: Any, case: Case) -> Scorer:
    names = [each.name for each in session.get_inputs()]
    outputs = [each.name for each in session.get_outputs()]
    feeds = [dict(zip(names, [case.table.numpy(), *request], strict=True)) for request in case.requests]
    return Scorer(f"{label}, run", lambda feed: session.run(outputs, feed)[0], feeds)


def _bound(label: str, session: Any, case: Case) -> Scorer:
    """Binds its own arrays once, and copies each request into them."""
    binding = session.io_binding()
    buffers = [array.copy() for array in case.requests[0]]
    for port, array in zip(session.get_inputs(), [case.table.numpy(), *buffers], strict=True):
        binding.bind_ortvalue_input(port.name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    (output,) = session.get_outputs()
    scores = np.empty(output.shape, np.float32)
    binding.bind_ortvalue_output(output.name, onnxruntime.OrtValue.ortvalue_from_numpy(scores))

    def score(request: list[Any]) -> Any:
        for buffer, array in zip(buffers, request, strict=True):
            buffer[...] = array
        session.run_with_iobinding(binding)
        return scores

    return Scorer(f"{label}, IO binding", score, case.requests)


def settings(case: Case, dense: str, threads: int) -> Iterator[Scorer]:
    if dense == "bf16":
        return
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for pooling in case.poolings(Pooling.ONE_GATHER, Pooling.GATHERS):
        for kind, file in _files(case, pooling, dense).items():
            session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
            yield _running(case.label(pooling, kind), session, case)
            yield _bound(case.label(pooling, kind), session, case)
