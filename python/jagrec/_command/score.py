"""`jagrec score`."""

import argparse
import bisect
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _native
from .._arrow import ColumnNames
from .._error import Error
from .._files import Interface, open_model
from .columns import InputColumns, is_per_sample, match_columns, output_columns
from .data_files import DataFile, import_pyarrow, write_batches


def score(options: argparse.Namespace) -> None:
    model = open_model(options.model)
    data = DataFile(options.data)
    for source in (options.model, options.data):
        if os.path.exists(options.output) and os.path.samefile(source, options.output):
            raise Error(f"score: expected a file of its own for the output, got {source}")
    interface = Interface(model)
    inputs = InputColumns(interface.inputs, data.schema.names, options.input)
    available = ColumnNames(data.schema.names)
    wanted = [name for listed in options.keep for name in match_columns(listed, available)]
    kept = list(dict.fromkeys(available.names[column] for column in available.find_all(wanted)))
    left_out = [port.name for port in interface.outputs if not is_per_sample(port)]
    if len(left_out) == len(interface.outputs):
        raise Error(
            f"score: expected an output with a row for each sample, got {', '.join(map(str, interface.outputs))}"
        )
    runner = _native.Runner(model, options.threads)

    def score_batch(batch: Any) -> Any:
        columns = [(name, batch[name]) for name in kept]
        for port, parts in zip(interface.outputs, runner.run(inputs.read(batch)), strict=True):
            columns += output_columns(port, parts) if is_per_sample(port) else []
        return _make_batch(columns, batch.num_rows)

    def score_all() -> Iterator[Any]:
        names = list(dict.fromkeys(inputs.used + kept))
        first_row = 0
        for batch in data.batches(names, options.batch):
            try:
                yield score_batch(batch)
            except Error as error:
                raise _with_bad_row(error, score_batch, batch, options.data, first_row) from None
            first_row += batch.num_rows
        if first_row == 0:
            yield score_batch(data.no_rows(names))

    rows = write_batches(Path(options.output), score_all())
    if left_out:
        print(f"jagrec: left out what has no row for each sample: {', '.join(left_out)}", file=sys.stderr)
    print(f"wrote {rows} row{'' if rows == 1 else 's'} to {options.output}")


def _make_batch(columns: list[tuple[str, Any]], rows: int) -> Any:
    by_name = {}
    for name, column in columns:
        if name in by_name:
            raise Error(f'expected columns with names of their own, got "{name}" both kept and as an output')
        if len(column) != rows:
            message = f'expected the model to give a row of "{name}" for each of {rows} samples, got {len(column)}'
            raise Error(message, "bad_file")
        by_name[name] = column
    return import_pyarrow().record_batch(by_name)


def _with_bad_row(error: Error, score_batch: Callable[[Any], Any], batch: Any, path: str, first_row: int) -> Error:
    """Finds the first row that the batch cannot be scored with, and says where in the file it is."""

    def failure(first: int, count: int) -> Error | None:
        try:
            score_batch(batch.slice(first, count))
        except Error as found:
            return found
        return None

    without_rows = failure(0, 0)
    if error.kind != "bad_request" or (without_rows is not None and str(without_rows) == str(error)):
        return Error(f"{path}: {error}", error.kind)
    row = bisect.bisect_left(range(batch.num_rows), True, key=lambda last: failure(0, last + 1) is not None)
    # The message counts rows within the slice.
    cause = re.sub(r"(: |, )(row|sample) \d+\b", "", str(failure(row, 1) or failure(0, row + 1) or error))
    return Error(f"{path}: row {first_row + row}: {cause}")
