"""OpenVINO's settings."""

# mypy: disable-error-code="import-not-found"

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nncf
import openvino
from processor import NEEDS_7_BITS

from .cache import cached
from .case import Case
from .scorer import Scorer
from .twins import Pooling

nncf.set_log_level(logging.WARNING)


def _convert(case: Case, pooling: Pooling, target: Path) -> None:
    example = case.tensors(case.requests[0])
    model = openvino.convert_model(case.twin(pooling), example_input=example, input=[list(x.shape) for x in example])
    openvino.save_model(model, target, compress_to_fp16=False)


def _lookups(model: Any) -> list[Any]:
    return [reader.get_node() for reader in model.input(0).get_target_inputs()]


def _all_but_layers(model: Any) -> list[Any]:
    """What NNCF would quantize besides the linear layers, which spoils `dlrm`. A layer's weights are a constant."""
    binary = ("MatMul", "Add", "Subtract", "Multiply")
    return [
        node
        for node in model.get_ops()
        if node.get_type_name() in ("Concat", "Gather", "ReduceSum")
        or (node.get_type_name() in binary and node.input_value(1).get_node().get_type_name() != "Constant")
    ]


def _quantize(case: Case, source: Path, only_layers: bool, target: Path) -> None:
    model = openvino.Core().read_model(source)
    requests = nncf.Dataset([[case.table.numpy(), *request] for request in case.calibration])
    # Without the lookups here, NNCF moves a quantizer up through them to the table.
    ignored = _lookups(model) + (_all_but_layers(model) if only_layers else [])
    scope = nncf.IgnoredScope(names=sorted({node.get_friendly_name() for node in ignored}))
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE) if NEEDS_7_BITS else None
    quantized = nncf.quantize(
        model, requests, subset_size=len(case.calibration), ignored_scope=scope, advanced_parameters=advanced
    )
    openvino.save_model(quantized, target, compress_to_fp16=False)


def _files(case: Case, pooling: Pooling, dense: str) -> dict[str, Path]:
    name = f"{case.name} {pooling.name}"
    plain = cached(f"{name}.xml", __file__, partial(_convert, case, pooling))
    if dense != "int8":
        return {dense: plain}
    return {
        "all quantized": cached(f"{name} all.xml", __file__, partial(_quantize, case, plain, False)),
        "layers quantized": cached(f"{name} layers.xml", __file__, partial(_quantize, case, plain, True)),
    }


def _with_constant_table(file: Path, case: Case) -> Any:
    """So that a request does not have to pass it."""
    model = openvino.Core().read_model(file)
    table = model.get_parameters()[0]
    table.output(0).replace(openvino.op.Constant(case.table.numpy(), shared_memory=True).output(0))
    model.remove_parameter(table)
    return model


def _scorer(label: str, compiled: Any, case: Case) -> Scorer:
    """Copies each request into OpenVINO's own tensors, which is faster than `share_inputs`."""
    runner = compiled.create_infer_request()
    buffers = [tensor.data for tensor in runner.input_tensors]

    def score(request: list[Any]) -> Any:
        for buffer, array in zip(buffers, request, strict=True):
            buffer[...] = array
        return runner.infer(share_outputs=True)[0]

    return Scorer(label, score, case.requests)


def settings(case: Case, dense: str, threads: int) -> Iterator[Scorer]:
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Unless it is told, it picks bf16 wherever the processor has it.
        "INFERENCE_PRECISION_HINT": "bf16" if dense == "bf16" else "f32",
    }
    for pooling in case.poolings(Pooling.GATHERS, Pooling.EMBEDDING_BAG):
        for kind, file in _files(case, pooling, dense).items():
            compiled = openvino.Core().compile_model(_with_constant_table(file, case), "CPU", options)
            yield _scorer(case.label(pooling, kind), compiled, case)
