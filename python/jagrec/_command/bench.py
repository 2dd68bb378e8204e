"""`jagrec bench`."""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .. import _native
from .._error import Error
from .._files import Interface, open_model, read_reference, tables_of
from .columns import InputColumns
from .data_files import DataFile
from .requests import Request, random_request, resized, samples_in
from .text import print_rows

# One request over and over would find its rows in the cache.
_DISTINCT_REQUESTS = 64

_Result = TypeVar("_Result")


def bench(options: argparse.Namespace) -> None:
    model = open_model(options.model, copy_weights=True)
    interface = Interface(model)
    runner = _native.Runner(model, options.threads)
    requests, origin = _make_requests(model, interface, options)
    try:
        for request in requests:
            runner.run(request)
    except Error as error:
        hint = "; pass requests that it takes with --data" if options.data is None else ""
        raise Error(f"bench: the model refuses {origin}: {error}{hint}", error.kind) from None

    def time_run(request: Request) -> float:
        start = time.perf_counter()
        runner.run(request)
        return time.perf_counter() - start

    times = _repeat(time_run, requests, options.seconds * 0.75, most=1_000_000)
    p50, p99 = np.percentile(times, [50, 99])
    samples = samples_in(requests[0], interface.inputs)
    batch = "" if samples is None else f"batch {samples}, "
    print(f"{len(times)} runs of {origin}: {batch}{options.threads} thread{'' if options.threads == 1 else 's'}")
    rate = f", {samples * len(times) / sum(times):,.0f} samples/s" if samples else ""
    print(f"p50 {p50 * 1e6:,.1f} us, p99 {p99 * 1e6:,.1f} us{rate}\n")

    runs = _repeat(runner.time_steps, requests, options.seconds * 0.25, most=1000)
    medians = np.median([[seconds for _, _, seconds in run] for run in runs], axis=0)
    total = medians.sum() or 1
    rows = [
        (step, op, output, f"{seconds * 1e6:,.1f}", f"{seconds / total:.0%}")
        for step, ((op, output, _), seconds) in enumerate(zip(runs[0], medians, strict=True))
    ]
    print_rows([("step", "op", "first output", "p50 us", "share"), *rows], "><<>>")


def _repeat(action: Callable[[Request], _Result], requests: list[Request], seconds: float, most: int) -> list[_Result]:
    """At least once."""
    results = []
    deadline = time.perf_counter() + seconds
    for request in itertools.islice(itertools.cycle(requests), most):
        results.append(action(request))
        if time.perf_counter() >= deadline:
            break
    return results


def _make_requests(
    model: _native.Model, interface: Interface, options: argparse.Namespace
) -> tuple[list[Request], str]:
    """The requests, and in words where they are from."""
    samples = options.batch or max([1, *(least for least, *_ in model.bounds())])
    if options.data is not None:
        return _read_requests(interface, options, samples), f"rows from {options.data}"
    reference = read_reference(options.model, interface)
    if reference is not None:
        request = reference[0] if options.batch is None else resized(reference[0], interface.inputs, samples)
        return [request], "the reference request"
    tables = tables_of(model)
    requests = [random_request(interface.inputs, tables, samples, seed) for seed in range(_DISTINCT_REQUESTS)]
    return requests, "random requests with one id in each bag"


def _read_requests(interface: Interface, options: argparse.Namespace, samples: int) -> list[Request]:
    data = DataFile(options.data)
    inputs = InputColumns(interface.inputs, data.schema.names, options.input)
    batches = list(itertools.islice(data.batches(inputs.used, samples), _DISTINCT_REQUESTS))
    if not batches:
        raise Error(f"bench: expected rows in {options.data}, got none")
    whole = [inputs.read(batch) for batch in batches if batch.num_rows == samples]
    return whole or [resized(inputs.read(batches[0]), interface.inputs, samples)]
