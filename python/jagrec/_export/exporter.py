"""The steps of an export: trace, import, write and check."""

# mypy: disable-error-code="import-not-found"

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import _files, _native
from .._compare import compare
from .._error import Error
from .._program import load
from .check import Check, result_of
from .example import Example
from .patching import quietly
from .state import changes_undone, in_eval_mode
from .tracing import PREFIX, Trace
from .weights import Weights

#: The most by which a stored score may differ from the file's own, which leaves `verify` room for another processor.
_REFERENCE_SLACK = 2e-6
#: Where a base is checked before it is published. The name is fixed, so that those of killed writers do not pile up.
_BASE_DRAFT = ".unchecked.safetensors"


class _Traced(NamedTuple):
    trace: Trace
    #: Its weights are deferred.
    imported: _native.Model
    weights: Weights

    def chunks(self, shows_progress: bool) -> _files.Chunks:
        return self.weights.streamer([name for name, *_ in self.imported.parameters()], shows_progress)


class Exporter:
    def __init__(
        self,
        model: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        free_axes: Mapping[str, Sequence[int]],
        lowerings: Mapping[Any, Callable[..., Any]],
        tolerance: float | None,
    ) -> None:
        self.model = _unwrapped(model)
        self.example = Example.of_call(self.model, args, kwargs)
        self.free_axes = free_axes
        self.lowerings = lowerings
        self.tolerance = tolerance

    def write(self, path: str, keeps_reference: bool, shows_progress: bool) -> tuple[tuple[int, ...], float]:
        """Returns the batch sizes that were checked, and the largest difference."""
        target = Path(path).resolve()
        if target.exists() and not target.is_file():
            raise Error(f"export: {path}: cannot replace it: not a regular file", "bad_file")
        try:
            # Beside the target, so that the file can be checked first, and then take its place at once.
            with tempfile.TemporaryDirectory(prefix=".jagrec-", dir=target.parent) as folder:
                draft = Path(folder, target.name)
                with in_eval_mode(self.model):
                    traced = self._trace(Path(folder))
                    checked = self._write_and_check(traced, draft, keeps_reference, shows_progress)
                if target.exists():
                    draft.chmod(target.stat().st_mode & 0o777)
                os.replace(draft, target)
                return checked
        except OSError as error:
            raise Error(f"export: {path}: cannot write it: {error.strerror}", "bad_file") from None

    def write_version(self, writer: _native.VersionWriter, folder: str) -> int:
        """Returns its number. Only a base is checked, since a delta has that one's graph."""
        draft = Path(folder, _BASE_DRAFT)
        try:
            with tempfile.TemporaryDirectory(prefix="jagrec-") as scratch, in_eval_mode(self.model):
                traced = self._trace(Path(scratch))
                if not (is_delta := writer.continues(traced.imported)):
                    try:
                        self._write_and_check(traced, draft, keeps_reference=False, shows_progress=False)
                    finally:
                        draft.unlink(missing_ok=True)
                version = writer.write(traced.imported, traced.chunks(shows_progress=False))
        except OSError as error:
            raise Error(f"DeltaWriter: {folder}: cannot write a version: {error}", "bad_file") from None
        if version > 0 and not is_delta:
            cause = "the model traces to another graph than the last version, or that cannot be read"
            advice = "To get deltas, give every write an example with the same keys and fixed sizes"
            warnings.warn(f"version {version} is a whole base: {cause}. {advice}", stacklevel=3)
        return version

    def _trace(self, scratch: Path) -> _Traced:
        with contextlib.suppress(Exception):  # The trace or the check says more of a model that fails.
            self.example = self.example.counted_by(result_of(self.model, self.example))
        with changes_undone(self.model), quietly():
            trace = Trace(self.model, self.example, self.free_axes)
            return _Traced(trace, *self._import(trace, scratch / "program.pt2"))

    def _write_and_check(
        self, traced: _Traced, draft: Path, keeps_reference: bool, shows_progress: bool
    ) -> tuple[tuple[int, ...], float]:
        trace, imported, _ = traced
        chunks = traced.chunks(shows_progress)
        dtypes = {tensor.dtype for node in trace.program.graph.nodes if node.users for tensor in _tensors_of(node)}
        tolerance = self.tolerance
        if tolerance is None:
            tolerance = 1e-2 if dtypes & {torch.float16, torch.bfloat16} else 1e-4
        if torch.float64 in _computed_dtypes(trace.program):
            warnings.warn("the model computes in float64, which jagrec does in float32", stacklevel=4)
        _report_bounds(imported)
        _report_assumptions(trace)

        check = Check(self.model, self.example)
        reference = check.reference() if keeps_reference else None
        _files.save(imported, draft, reference=reference, chunks=chunks)
        program = load(draft, copy_weights=False)
        checked = check.run(program, tolerance)
        if reference is not None and compare(program(*reference[0]), reference[1]) > _REFERENCE_SLACK:
            written = _files.open_model(draft, verify_weights=False)
            _files.save(written, draft, reference=(reference[0], program(*reference[0])))
        return checked

    def _import(self, trace: Trace, archive: Path) -> tuple[_native.Model, Weights]:
        """The graph as it was traced, or if the importer refuses that, as PyTorch simplifies it."""

        def attempt(program: Any) -> tuple[_native.Model, Weights]:
            weights = Weights(program, PREFIX, trace.sources)
            try:
                program.example_inputs = None
                with weights.left_out():
                    torch.export.save(program, archive, extra_files={"jagrec.json": trace.description()})
            except Exception as error:
                raise Error(f"export: PyTorch cannot save the graph: {error.__cause__ or error}") from error
            try:
                return _native.open_archive(archive, False), weights
            except Error as error:
                raise Error(f"export: {str(error).removeprefix(f'load_pt2: {archive}: ')}") from None

        refusal = Error("")
        if not self.lowerings:
            try:
                return attempt(trace.program)
            except Error as error:
                refusal = error
        guards = list(trace.program._guards_code)
        try:
            simplified = trace.program.run_decompositions(self._decompositions(str(refusal)))
        except Exception as error:
            raise Error(str(refusal) or f"export: PyTorch cannot apply the lowerings: {error}") from error
        simplified._guards_code = guards  # Those that simplifying adds are about strides, not the model's branches.
        return attempt(simplified)

    def _decompositions(self, refusal: str) -> Any:
        """PyTorch's own, for each op that the importer lacks or has refused, and then the user's."""
        covered = {op for _, ops in _native.covered_ops() for op in ops}
        table = torch.export.default_decompositions()
        for op in list(table.keys()):
            if str(op.overloadpacket) in covered and f"\n  {op}: " not in refusal:
                table.pop(op)
        for op, lowering in self.lowerings.items():
            overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
            table.update(dict.fromkeys(overloads, lowering))
        return table


def _report_bounds(imported: _native.Model) -> None:
    """One user's features stay at one sample, which is no surprise."""
    bounds = [(least == most, words) for least, most, words in imported.bounds() if (least, most) != (1, 1)]
    limits = "; ".join(words for _, words in bounds)
    if any(is_fixed for is_fixed, _ in bounds):
        raise Error(f"export: the model fixes an axis ({limits}). It may loop over it, or make a number of its size")
    if bounds:
        warnings.warn(f"the model branches or loops on a size, so the file takes only: {limits}", stacklevel=5)


def _report_assumptions(trace: Trace) -> None:
    """Those that the check cannot test."""
    for line in trace.branches:
        message = "the model branches on a size that depends on its data, and the file takes the side for 2 or more"
        warnings.warn(f"{message}\n  at {line}", stacklevel=5)
    shapes = [each.shape for node in trace.program.graph.output_node().all_input_nodes for each in _tensors_of(node)]
    if not any(isinstance(size, torch.SymInt) for shape in shapes for size in shape):
        rows = {shape[0] for shape in shapes if shape} - {trace.example.samples}
        if paths := [part.path for part in trace.example.parts if trace.example.size_of(part) in rows]:
            message = f"no result has a free size, and {paths[0]} is not taken to have the batch's"
            warnings.warn(f"{message}. If it does, give an example of several samples", stacklevel=5)


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Without the wrappers that training puts around it. Raises Error for a part that cannot be traced."""
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise Error(f"export: {path or 'the model'} is scripted: export the module that it was made from")
        if any(kind.__name__ == "ShardedModule" for kind in type(module).__mro__):
            raise Error(
                f"export: {path} is sharded: load the trained weights into the unsharded model, and export that"
            )
    wrappers = ("DistributedModelParallel", "DistributedDataParallel", "DataParallel", "OptimizedModule")
    while type(model).__name__ in wrappers:
        model = next(model.children())
    return model


def _tensors_of(node: Any) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if torch.is_tensor(each)]


def _computed_dtypes(program: Any) -> set[torch.dtype]:
    """Of what depends on the batch. A constant that NumPy made is float64, and is rounded once."""
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    tensors = (tensor for node in calls for tensor in _tensors_of(node))
    return {tensor.dtype for tensor in tensors if any(isinstance(size, torch.SymInt) for size in tensor.shape)}
