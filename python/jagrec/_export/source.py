"""Finds and reads the line of the model's own code that a trace has reached."""

import ast
import linecache
import sys
import traceback
from types import FrameType

#: Packages that are never the model's own code.
LIBRARIES = frozenset({"torch", "torchrec", "fbgemm_gpu", "numpy", "sympy", "jagrec", *sys.stdlib_module_names})

#: The modules between a question about a size or a tensor and the code that answers it.
_MESSENGERS = ("jagrec.", "torch.fx.", "torch.overrides")


def own_line(error: BaseException | None = None) -> str:
    """`model.py:12: x = f(x)`, where the error was raised, or else where the model is now. Empty if there is none."""
    places = traceback.walk_stack(None) if error is None else reversed(list(traceback.walk_tb(error.__traceback__)))
    for frame, line in places:
        if _is_own(frame):
            return f"{frame.f_code.co_filename}:{line}: {linecache.getline(frame.f_code.co_filename, line).strip()}"
    return ""


def _is_own(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in LIBRARIES


def _asker() -> tuple[FrameType, int]:
    return next(
        (frame, line)
        for frame, line in traceback.walk_stack(None)
        if frame.f_code.co_name not in ("__bool__", "__torch_function__")
        and not str(frame.f_globals.get("__name__")).startswith(_MESSENGERS)
    )


def is_asked_by_model() -> bool:
    """Whether the question that is being answered comes from the model's own code, and not from a library's."""
    return _is_own(_asker()[0])


def answer_that_passes(*, is_equality: bool = False) -> bool | None:
    """If the line that asks only validates, by `assert` or by `if ...: raise`, the truth value that lets it go on.

    `a.shape != b.shape` asks whether each pair of sizes is equal, so `is_equality` says that the question is such.
    """
    frame, line = _asker()
    for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
        if isinstance(node, ast.Try) and node.handlers and node.lineno <= line < node.handlers[0].lineno:
            return None  # The model goes on if the test fails.
        if isinstance(node, ast.Assert | ast.If) and node.lineno <= line <= (node.test.end_lineno or 0):
            validates = isinstance(node, ast.Assert) or isinstance(node.body[0], ast.Raise)
            answers = _answers_for(node.test, isinstance(node, ast.Assert), is_equality)
            return answers.pop() if validates and len(answers) == 1 else None
    return None


def _answers_for(test: ast.expr, outcome: bool, is_equality: bool) -> set[bool]:
    """What each condition among the `and`, `or` and `not` of a test must be, for the test to have that outcome."""
    match test:
        case ast.UnaryOp(op=ast.Not()):
            return _answers_for(test.operand, not outcome, is_equality)
        case ast.BoolOp():
            return set().union(*(_answers_for(each, outcome, is_equality) for each in test.values))
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return set()
        case ast.Compare(ops=[ast.NotEq()]) if is_equality:
            return {not outcome}
    return {outcome}
