"""Checks and times jagrec and its peers in one setting."""

# mypy: disable-error-code="import-not-found"

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .peak import Peak
from .scorer import ALLOWED_ERROR, Scorer
from contest import Contender, Row, Setting, burst, compare, fastest

# With fewer, p99 would be the one slowest request.
LEAST_SAMPLES = 200


def _accurate(name: str, scorers: Iterable[Scorer], expected: Any, dense: str) -> list[Scorer]:
    """A way to quantize that spoils the scores is dropped. In fp32, a disagreement is a mistake."""
    kept = []
    for scorer in scorers:
        error = scorer.error(expected)
        if error <= ALLOWED_ERROR[dense]:
            kept.append(scorer)
        elif dense == "fp32":
            raise RuntimeError(f"{name} ({scorer.setting}) has an error of {error:.2g} in fp32")
        else:
            print(f"left out {name} ({scorer.setting}), whose error is {error:.2g}", file=sys.stderr)
    return kept


def play(
    setting: Setting, ours: Scorer, peers: Mapping[str, Iterable[Scorer]], expected: Any, peak: Peak | None
) -> Iterator[Row]:
    """A row for each peer that has a setting, and one for any peak. `expected` has PyTorch's results."""
    dense = str(setting.format)
    our_error = ours.error(expected)
    if not our_error <= ALLOWED_ERROR[dense]:
        raise RuntimeError(f"jagrec has an error of {our_error:.2g} in {setting}")
    accurate = {name: _accurate(name, scorers, expected, dense) for name, scorers in peers.items()}
    best = {name: fastest(scorers) for name, scorers in accurate.items() if scorers}

    baselines: dict[str, list[Contender]] = {name: [scorer] for name, scorer in best.items()}
    if peak:
        baselines["limit"] = [peak]
    rows = compare(setting, ours, baselines)

    samples = burst(ours, 0.5, LEAST_SAMPLES)
    p50, p99 = np.percentile(samples, [50, 99])
    for row in rows:
        details: dict[str, float | str] = {
            "our_p50_us": round(row.our_seconds * 1e6, 1),
            "our_p99_over_p50": round(float(p99 / p50), 3),
            "our_samples": len(samples),
            "our_error": float(f"{our_error:.3g}"),
        }
        if row.baseline in best:
            details["baseline_error"] = float(f"{best[row.baseline].error(expected):.3g}")
            details["baseline_setting"] = best[row.baseline].setting
        yield replace(row, details=details)
