"""MovieLens as examples/next_item reads it."""

# mypy: disable-error-code="import-not-found"

import csv
import os
from collections import defaultdict
from functools import cache
from pathlib import Path

import torch


@cache
def read_histories() -> tuple[list[torch.Tensor], int]:
    """For each user, a row of the film's number and the time for each rating, oldest first; and the number of films."""
    folder = Path(os.environ["MOVIELENS"])
    with (folder / "movies.csv").open(encoding="utf-8") as file:
        numbers = {row["movieId"]: number for number, row in enumerate(csv.DictReader(file))}
    by_user = defaultdict(list)
    with (folder / "ratings.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            by_user[row["userId"]].append((numbers[row["movieId"]], int(row["timestamp"])))
    return [torch.tensor(sorted(own, key=lambda rating: rating[1])) for own in by_user.values()], len(numbers)
