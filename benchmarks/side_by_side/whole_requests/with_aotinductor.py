"""AOTInductor's settings. It freezes the weights, so that it can pack them for oneDNN.

ONEDNN_CACHE_CONTEXT_UNSAFE=1 brings its int8 `dlrm` level with the others at batch 1, but it corrupts the scores of
larger batches.
"""

# mypy: disable-error-code="import-not-found"

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from processor import NEEDS_7_BITS
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer

from .cache import cached
from .case import Case
from .scorer import Scorer
from .twins import Pooling

# Gathers, which Inductor fuses with their sums, were level on `rank` and slower on `dcn`.
POOLING = Pooling.EMBEDDING_BAG


def _quantized(twin: torch.nn.Module, case: Case) -> torch.nn.Module:
    """torchao's static quantization, of the linear layers."""
    quantizer = x86_inductor_quantizer.X86InductorQuantizer()
    config = x86_inductor_quantizer.get_default_x86_inductor_quantization_config(reduce_range=NEEDS_7_BITS)
    quantizer.set_function_type_qconfig(torch.nn.functional.linear, config)
    observed = prepare_pt2e(torch.export.export(twin, case.tensors(case.requests[0])).module(), quantizer)
    for request in case.calibration:
        observed(*case.tensors(request))
    return convert_pt2e(observed)


def _compile(case: Case, dense: str, threads: int, target: Path) -> None:
    # max_autotune takes several times as long to compile, and gained less than 10% on `dlrm` and `din`.
    options = {"freezing": True, "cpp.threads": threads}
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=dense == "bf16"):
        twin = _quantized(case.twin(POOLING), case) if dense == "int8" else case.twin(POOLING)
        program = torch.export.export(twin, case.tensors(case.requests[0]))
        torch._inductor.aoti_compile_and_package(program, package_path=str(target), inductor_configs=options)


def _scorer(label: str, file: Path, case: Case) -> Scorer:
    # `run_single_threaded` is about callers, and not the threads that compute. `loader.run` skips flattening in Python.
    run = torch._inductor.aoti_load_package(str(file), run_single_threaded=True).loader.run

    def score(request: list[torch.Tensor]) -> Any:
        return run(request)[0].float()

    return Scorer(label, score, [list(case.tensors(request)) for request in case.requests])


def settings(case: Case, dense: str, threads: int) -> Iterator[Scorer]:
    file = cached(f"{case.name} {dense} {threads}.pt2", __file__, partial(_compile, case, dense, threads))
    yield _scorer(case.label(POOLING, "frozen"), file, case)
