"""Prints tables for a person."""

from collections.abc import Sequence


def print_rows(rows: Sequence[Sequence[object]], alignments: str) -> None:
    """`alignments` has "<" or ">" for each column."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True))
        print(f"  {'  '.join(padded)}".rstrip())
