"""Finds and reads the line of the model's own code that a trace has reached."""

import ast
import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

#: Packages that are never the model's own code.
LIBRARIES = frozenset({"torch", "torchrec", "fbgemm_gpu", "numpy", "sympy", "jagrec", *sys.stdlib_module_names})

Place = tuple[FrameType, int]


def _innermost_own(places: Iterable[Place], libraries: frozenset[str]) -> tuple[str, int] | None:
    for frame, line in places:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in libraries:
            return frame.f_code.co_filename, line
    return None


def own_line(error: BaseException | None = None) -> str:
    """`model.py:12: x = f(x)`, where the error was raised, or else where the model is now. Empty if there is none."""
    places = traceback.walk_stack(None) if error is None else reversed(list(traceback.walk_tb(error.__traceback__)))
    found = _innermost_own(places, LIBRARIES)
    return "" if found is None else f"{found[0]}:{found[1]}: {linecache.getline(*found).strip()}"


def answer_that_passes() -> bool | None:
    """If the running line only validates, by `assert` or by `if ...: raise`, the truth value that lets it go on."""
    found = _innermost_own(traceback.walk_stack(None), LIBRARIES - {"torchrec"})
    if found is None:
        return None
    file, line = found
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        only_raises = isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
        if isinstance(node, ast.Assert | ast.If) and node.lineno <= line <= (node.test.end_lineno or 0):
            answers = _answers_for(node.test, isinstance(node, ast.Assert))
            return answers.pop() if len(answers) == 1 and (only_raises or isinstance(node, ast.Assert)) else None
    return None


def _answers_for(test: ast.expr, outcome: bool) -> set[bool]:
    """What each condition among the `and`, `or` and `not` of a test must be, for the test to have that outcome."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _answers_for(test.operand, not outcome)
    if isinstance(test, ast.BoolOp):
        return set().union(*(_answers_for(each, outcome) for each in test.values))
    return {outcome}
