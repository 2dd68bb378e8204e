"""Writes a model file with smaller tables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from . import _native
from ._compare import compare_parts
from ._error import Error
from ._files import Interface, expect_path, open_model, read_reference, tables_of
from ._ports import Table
from ._values import Parts

FORMATS = ("int8", "int4", "fp16", "bf16", "fp32", "int8_fp32_scale")


@dataclass(frozen=True)
class QuantizeReport:
    """What `quantize` did. Print it for a summary."""

    __module__ = "jagrec"

    converted: dict[str, str]
    """The new format of each table that has one, by path."""
    left_alone: dict[str, str]
    """By path, why a table does not have the format that was asked for."""
    source_bytes: int
    target_bytes: int
    score_change: float | None
    """The largest |new - old| / (1 + |old|) on the reference request. None if the source has none."""

    def __str__(self) -> str:
        count = len(self.converted)
        sizes = f"{format_bytes(self.source_bytes)} to {format_bytes(self.target_bytes)}"
        lines = [f"converted {count} table{'' if count == 1 else 's'}: the file went from {sizes}"]
        lines += [f"left {path} as it was: {reason}" for path, reason in self.left_alone.items()]
        if self.score_change is not None:
            lines.append(f"the reference request's scores changed by at most {self.score_change:.2g}")
        return "\n".join(lines)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def quantize(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    tables: str | Mapping[str, str] | None = None,
    dense: str | None = None,
) -> QuantizeReport:
    """Writes the model file or `.pt2` archive `source` as the model file `target`, which may be the same file.

    `tables` is "int8", "int4", "fp16", "bf16" or "fp32", or a dict of those by a table's name or path. An argument that
    is left out changes nothing. A table stays as it is if anything but a lookup reads it, or if it would not get
    smaller, and the report says so. Any reference request is kept, with the new model's scores if a table changed.
    """
    if dense not in (None, "fp32"):
        raise Error(f'quantize: expected dense to be "fp32" or left out, got {dense!r}; only tables can be quantized')
    expect_path("quantize", target)
    model = open_model(source)
    source_bytes = os.path.getsize(source)
    before = tables_of(model)
    formats = _choose_formats(before, tables)
    quantized = model.quantized(formats)

    converted, left_alone = {}, {}
    for old, wanted, new in zip(before, formats, tables_of(quantized), strict=True):
        if new.format != old.format:
            converted[old.path] = new.format
        elif wanted != old.format:
            left_alone[old.path] = (
                f"{old.other_reader} also reads it" if old.other_reader else f"{wanted} is no smaller than {old.format}"
            )

    reference = read_reference(source, Interface(model))
    score_change = None if reference is None else 0.0
    if reference is not None and converted:
        inputs, old_scores = reference
        new_scores: list[Parts | None] = list(_native.Runner(quantized, 1).run(inputs))
        pairs = zip(new_scores, old_scores, strict=True)
        score_change = max((compare_parts(new, old) for new, old in pairs if new and old), default=0.0)
        reference = (inputs, new_scores)
    quantized.save(target, reference, None)
    return QuantizeReport(converted, left_alone, source_bytes, os.path.getsize(target), score_change)


def _choose_formats(tables: list[Table], wanted: str | Mapping[str, str] | None) -> list[str]:
    """A format for each table. Its path, with or without ".weight", counts before its name."""
    if wanted is None:
        return [table.format for table in tables]
    for each in wanted.values() if isinstance(wanted, Mapping) else [wanted]:
        if each not in FORMATS:
            raise Error(f"quantize: expected a table format among {', '.join(FORMATS)}, got {each!r}")
    if not isinstance(wanted, Mapping):
        return [wanted] * len(tables)

    labels = [[table.path, table.path.removesuffix(".weight"), *table.names] for table in tables]
    unknown = wanted.keys() - {label for own in labels for label in own}
    if unknown:
        known = ", ".join(table.names[0] if table.names else table.path for table in tables)
        raise Error(f"quantize: expected the names or paths of tables, got {sorted(unknown, key=str)}; have {known}")
    return [
        next((wanted[label] for label in own if label in wanted), table.format)
        for table, own in zip(tables, labels, strict=True)
    ]
