"""Calls of the dense ops, each with the PyTorch function that should give the same."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.nn import functional
from torchrec.models.dlrm import InteractionArch

NAN, INF = float("nan"), float("inf")


@dataclass
class Case:
    op: str
    function: Callable
    operands: list
    attributes: dict = field(default_factory=dict)
    has_gradient: bool = True


def floats(*shape, low=-2.0, high=2.0):
    """With few digits, to keep the file small."""
    return (torch.empty(shape).uniform_(low, high) * 256).round() / 256 + 1 / 1024


def integers(*shape, low=-9, high=10, dtype=torch.int64):
    return torch.randint(low, high, shape).to(dtype)


def bools(*shape):
    return torch.rand(shape) < 0.5


# Any other elementwise op is the function of its name in torch or torch.nn.functional.
OTHER_NAMES = {
    "negate": torch.neg,
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "leaky_relu": lambda a, b: torch.where(a > 0, a, a * b),
    "elu": lambda a, b: torch.where(a > 0, a, b * torch.expm1(a)),
    "gelu_tanh": lambda a: functional.gelu(a, approximate="tanh"),
    "gate": lambda a, b: torch.where(b > 0, a, 0),
    "squared_error": lambda a, b: functional.mse_loss(a, b, reduction="none"),
    "logistic_loss": lambda a, b: functional.binary_cross_entropy_with_logits(a, b, reduction="none"),
}
EDGES = [0.0, 1.0, -1.0, 0.5, -1.5, 2.5, 1e-20, -1e-6, 30.0, -30.0, 88.5, -104.5, 3e9, NAN]


def elementwise_cases(table):
    for name, op, count, types in re.findall(r'^JAGREC_\w*ROW\((\w+), "(.*?)", (\d), (\w+)', table, re.MULTILINE):
        function = OTHER_NAMES.get(name) or getattr(torch, name, None) or getattr(functional, name)
        shapes = [(3, 7)] * 2 if types == "loss" else [(2, 1, 3), (3, 1), ()][: int(count)]
        first = [bools(*shapes.pop(0))] if types == "selection" else []
        if types != "integers":
            for low in (-2.0, 0.25):
                yield Case(
                    op,
                    function,
                    first + [floats(*shape, low=low) for shape in shapes],
                    has_gradient=low > 0 or name not in ("log", "log1p", "sqrt", "rsqrt", "pow"),
                )
        if types in ("floats", "numbers", "comparison"):
            few = torch.tensor(EDGES if count == "1" else [0.0, -1.5, 3.0, NAN])
            edges = [few.reshape(-1, *[1] * axis) for axis in range(int(count))]
            yield Case(op, function, edges, has_gradient=False)
        if types not in ("floats", "loss"):
            for dtype in (torch.int64, torch.int8):
                drawn = [integers(*shape, low=-100, high=100, dtype=dtype) for shape in shapes]
                yield Case(op, function, first + [torch.where(x == 0, 7, x) for x in drawn])
        if types in ("integers", "comparison", "selection"):
            yield Case(op, function, first + [bools(*shape) for shape in shapes])
    ties = [torch.tensor([0.0, 1, 2, 2]), torch.tensor([0.0, 2, 1, 2])]
    yield from (Case(op, getattr(torch, op), ties) for op in ("maximum", "minimum"))
    yield from (Case(op, getattr(torch, op), [torch.tensor([0.0, INF, -INF])]) for op in ("relu", "abs"))
    for op in ("exp", "log", "tanh", "sigmoid", "jagrec.erf", "jagrec.log1p", "jagrec.expm1"):
        yield Case(op, getattr(torch, op.removeprefix("jagrec.")), [torch.tensor([INF, -INF])], has_gradient=False)
    yield Case("multiply", torch.mul, [torch.tensor([2**62 + 1, -(2**63)]), torch.tensor([6, -1])])
    yield Case(
        "jagrec.floor_divide",
        torch.floor_divide,
        [torch.tensor([1.0, -7.5]), torch.tensor([0.1, 2])],
        has_gradient=False,
    )
    yield Case("add", torch.add, [floats(2, 1, 1, 2, 1, 1, 2, 1), floats(2, 1, 1, 1, 2)])
    yield Case("subtract", torch.sub, [floats(0, 3), floats(3)])


def size(operand, axis):
    return ["size", operand, axis]


def shape_cases():
    x = floats(2, 3, 4)
    yield Case("reshape", lambda a: a.reshape(4, -1), [x], {"shape": [4, -1]})
    rows = ["*", size(1, 0), size(0, 1)]
    yield Case("reshape", lambda a, b: a.reshape(6, 2, 2), [x, bools(2)], {"shape": [rows, 2, -1]})
    yield Case("jagrec.detach", lambda a: a.detach(), [x])
    for a, axes in [
        (x, [2, 0, 1]),
        (x, [0, -1, 1]),
        (floats(2, 1, 3), [1, 0, 2]),
        (bools(2, 1, 2, 3, 2), [4, 3, 0, 1, 2]),
    ]:
        yield Case("jagrec.permute", lambda a, axes=axes: a.permute(axes), [a], {"axes": axes})
    for a, shape in [(floats(3, 1), [2, -1, 4]), (floats(), [3]), (integers(1, 3), [2, 3]), (floats(1, 2), [0, 2])]:
        yield Case("jagrec.expand", lambda a, shape=shape: a.expand(shape), [a], {"shape": shape})
    for axis, start, end, step in [(0, 1, None, 1), (1, -2, 9, 1), (-1, 0, -1, 2), (2, 3, 1, 1), (2, -9, None, 3)]:
        index = (slice(None),) * (axis % 3) + (slice(start, end, step),)
        attributes = {"axis": axis, "start": start, "end": end, "step": step}
        yield Case("jagrec.slice", lambda a, index=index: a[index], [x], attributes)
    for axis, position in [(0, 1), (1, -1), (-1, 2)]:
        attributes = {"axis": axis, "position": position}
        yield Case("jagrec.select", lambda a, at=(axis, position): a.select(*at), [x], attributes)
    yield Case("jagrec.select", lambda a, b: a[:, 2], [x, bools(2)], {"axis": 1, "position": size(1, 0)})
    yield Case("jagrec.slice", lambda a, b: a[:, :2], [x, bools(2)], {"axis": 1, "end": size(1, 0)})
    for axis, parts in [
        (0, [x, floats(1, 3, 4)]),
        (1, [x, floats(2, 0, 4), floats(2, 1, 4)]),
        (-1, [bools(2, 1), bools(2, 3)]),
    ]:
        yield Case("jagrec.concat", lambda *all, axis=axis: torch.cat(all, axis), parts, {"axis": axis})
    yield Case("concat", lambda *all: torch.cat(all, 1), [floats(2, 3), floats(2, 1)], {"widths": [3, 1]})
    yield Case("columns", lambda a: a[:, 1:3], [floats(2, 5)], {"first": 1, "count": 2, "of": 5})


def constant_cases():
    yield Case("constant", lambda: torch.tensor(-2.5), [], {"value": -2.5})
    for dtype, values in [("float32", [1.5, -INF]), ("int64", [2**60 + 1, -3]), ("bool", [1, 0])]:
        tensor = torch.tensor([values], dtype=getattr(torch, dtype))
        spelt = [str(value) if value == -INF else value for value in values]
        yield Case(
            "jagrec.tensor", lambda tensor=tensor: tensor, [], {"dtype": dtype, "shape": [1, 2], "values": spelt}
        )
    yield Case(
        "jagrec.size",
        lambda a: torch.tensor(a.size(1) // 2 + 1),
        [bools(1, 5)],
        {"value": ["+", ["/", size(0, 1), 2], 1]},
    )
    yield Case("jagrec.arange", lambda a: torch.arange(a.size(0)), [bools(4)], {"count": size(0, 0)})
    yield Case("jagrec.arange", lambda: torch.arange(0), [])
    names = ["float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8", "int8", "bool"]
    for source in names:
        for name in names:
            x = torch.tensor([0, 0.7, 3.99, 100.3]).to(getattr(torch, source))
            yield Case("cast", lambda a, name=name: a.to(getattr(torch, name)), [x], {"dtype": name})
    yield Case("cast", lambda a: a.long(), [torch.tensor([-0.7, -3.99, 3e12])], {"dtype": "int64"})


def reduction_cases():
    x = floats(2, 3, 4)
    for op in ("sum", "mean", "jagrec.amax", "jagrec.amin"):
        reduce = getattr(torch, op.removeprefix("jagrec."))
        for axes, keepdim in [([], False), ([0], True), ([1], False), ([-1], False), ([2, 0], True)]:
            function = lambda a, reduce=reduce, axes=axes, keepdim=keepdim: reduce(a, axes, keepdim)  # noqa: E731
            yield Case(op, function, [x], {"axes": axes, "keepdim": keepdim})
        for a in [] if op == "mean" else [integers(3, 4), torch.tensor([[1.0, 3, 3], [2, 2, 2]]), floats(0, 2)]:
            yield Case(op, lambda a, reduce=reduce: reduce(a, 1), [a], {"axes": [1]})
    yield Case("sum", lambda a: a.sum(0), [floats(70, 2)], {"axes": [0]})
    yield Case("sum", lambda a: a.sum(0), [floats(0, 2)], {"axes": [0]})
    yield Case("jagrec.amax", lambda a: a.amax(1), [torch.tensor([[1, NAN, 2]])], {"axes": [1]}, has_gradient=False)
    yield Case("jagrec.amax", lambda a: a.any(1), [bools(5, 2)], {"axes": [1]})
    for a, axis in [(x, 0), (x, 1), (integers(2, 5), -1)]:
        yield Case("jagrec.cumsum", lambda a, axis=axis: a.cumsum(axis), [a], {"axis": axis})
    yield Case("jagrec.cumsum", lambda a: a.flip(0).cumsum(0).flip(0), [floats(4)], {"reverse": True})
    masked = torch.tensor([[1, -INF, 3], [900, 901, -1e9], [-INF, -INF, -INF], [0, NAN, 1]])
    for name in ("softmax", "log_softmax"):
        for a, axis in [(x, 0), (x, 1), (x, -1), (floats(1, 37), 1), (floats(2, 0), 1), (masked, 1)]:
            function = lambda a, name=name, axis=axis: getattr(torch, name)(a, axis)  # noqa: E731
            yield Case(f"jagrec.{name}", function, [a], {"axis": axis}, has_gradient=a is not masked)
    layer_norm, rms_norm = functional.layer_norm, functional.rms_norm
    yield Case("jagrec.layer_norm", lambda a, w, b: layer_norm(a, [19], w, b), [floats(2, 19), floats(19), floats(19)])
    yield Case(
        "jagrec.layer_norm", lambda a, *_: layer_norm(a, [3, 4], eps=0.5), [x, None, None], {"axis": 1, "eps": 0.5}
    )
    yield Case("jagrec.rms_norm", lambda a, w, _: rms_norm(a, [19], w), [floats(2, 19), floats(19), None])
    yield Case("jagrec.rms_norm", lambda a, w, _: rms_norm(a, [3, 4], w), [x, floats(3, 4), None], {"axis": -2})


def index_cases():
    x = floats(2, 3, 4)
    for a, axis, shape in [(x, 0, (3, 3, 4)), (x, 1, (2, 1, 4)), (x, -1, (2, 3, 5)), (bools(3), 0, (4,))]:
        indices = integers(*shape, low=0, high=a.size(axis))
        yield Case("jagrec.gather", lambda a, i, axis=axis: a.gather(axis, i), [a, indices], {"axis": axis})
    for axis, shape in [(0, (3,)), (1, (2, 2)), (2, ()), (1, (0,))]:
        indices = integers(*shape, low=0, high=x.size(axis), dtype=torch.int32)
        yield Case(
            "jagrec.index_select",
            lambda a, i, axis=axis: a[(slice(None),) * axis + (i.long(),)],
            [x, indices],
            {"axis": axis},
        )
    for a, k, axis, largest in [
        (floats(2, 30), 7, -1, True),
        (x, 3, 1, False),
        (integers(12, high=3), 12, 0, True),
        (torch.tensor([1, NAN, INF]), 2, 0, True),
        (x, 0, 0, True),
    ]:
        # torch.topk leaves the order of equal elements open.
        def top(a, k=k, axis=axis, largest=largest):
            return a.argsort(dim=axis, descending=largest, stable=True).narrow(axis, 0, k)

        yield Case("jagrec.topk", top, [a], {"k": k, "axis": axis, "largest": largest})
    pairs = [
        (torch.tensor([-1.0, 0, 0, 2]), torch.tensor([[-5.0, 0, 1], [2, INF, NAN]])),
        (integers(2, 5).sort().values, integers(2, 4)),
        (floats(0), floats(2)),
    ]
    for right in (False, True):
        for pair in pairs:
            yield Case(
                "jagrec.searchsorted",
                lambda a, b, right=right: torch.searchsorted(a, b, right=right),
                list(pair),
                {"right": right},
            )


def interaction(dense, sparse):
    count = sparse.size(1) // dense.size(1)
    return InteractionArch(count)(dense, sparse.reshape(-1, count, dense.size(1)))


def product_cases():
    shapes = [
        ((3, 5), (5, 2)),
        ((2, 3, 4), (4, 2)),
        ((3, 4), (2, 4, 1)),
        ((2, 1, 2, 3), (3, 3, 2)),
        ((2, 2, 0), (2, 0, 3)),
        ((0, 2, 3), (0, 3, 2)),
    ]
    for left, right in shapes:
        yield Case("jagrec.matmul", torch.matmul, [floats(*left), floats(*right)])
    for batch in ((), (2,)):
        a, b = floats(2, 3, 3), floats(*batch, 3, 3)
        yield Case("jagrec.matmul", lambda a, b: a.mT @ b, [a, b], {"transpose_left": True})
        yield Case("jagrec.matmul", lambda a, b: a @ b.mT, [a, b], {"transpose_right": True})
        yield Case("jagrec.matmul", lambda a, b: a.mT @ b.mT, [a, b], {"transpose_left": True, "transpose_right": True})
    for shape in [(5,), (3, 5), (2, 2, 5), (0, 2, 5)]:
        yield Case("linear", functional.linear, [floats(*shape), floats(3, 5), floats(3) if len(shape) != 2 else None])
    yield Case("dot", lambda a, b: (a * b).sum(1), [floats(3, 5), floats(3, 5)])
    yield Case("pairwise_interaction", interaction, [floats(2, 3), floats(2, 9)])


def scatter_cases():
    def scatter(x, indices, values, axis, reduce):
        if reduce == "replace":
            return x.scatter(axis, indices, values)
        return x.scatter_reduce(
            axis, indices, values, {"product": "prod", "max": "amax", "min": "amin"}.get(reduce, reduce)
        )

    def case(reduce, axis, *operands):
        function = lambda *operands: scatter(*operands, axis, reduce)  # noqa: E731
        return Case("jagrec.scatter", function, list(operands), {"axis": axis, "reduce": reduce})

    yield case("replace", 1, floats(2, 4, 2), torch.rand(2, 4, 2).argsort(1)[:, :3], floats(2, 3, 2))
    yield case("replace", 0, bools(4), torch.tensor([3, 1]), bools(2))
    yield case("sum", 0, floats(2, 3), integers(0, 3), floats(0, 3))
    for reduce in ("sum", "product", "max", "min"):
        yield case(reduce, -1, floats(2, 3), integers(2, 5, low=0, high=3), floats(2, 5))
        yield case(reduce, 0, integers(3, 2), integers(4, 2, low=0, high=3), integers(4, 2))
        # Zeros and ties.
        yield case(reduce, 0, torch.tensor([2.0, 1, 3]), torch.tensor([0, 0, 1, 1, 2]), torch.tensor([0.0, 2, 0, 0, 3]))
    for size in (0, 3):
        yield Case("jagrec.size_from_data", lambda n: torch.empty(int(n), 0, dtype=torch.uint8), [torch.tensor(size)])


def quantized_cases():
    def quantized_linear(x, weight, scales, bias):
        """PyTorch has no op that rounds each row in its own range, so this spells it out."""
        if weight.dtype == torch.bfloat16:
            rounded = x.bfloat16().float()
        else:
            step = (x.amax(-1, keepdim=True).clamp(min=0) - x.amin(-1, keepdim=True).clamp(max=0)) / 252
            rounded = (x / step).round().nan_to_num() * step
        return functional.linear(rounded, weight.float() * (1 if scales is None else scales[:, None]), bias)

    for shape in [(5,), (7, 5), (2, 2, 5), (0, 5)]:
        bias = floats(3) if len(shape) != 2 else None
        codes, scales = integers(3, 5, low=-128, high=128, dtype=torch.int8), floats(3) / 128
        for operands in ([codes, scales, bias], [floats(3, 5).bfloat16(), None, bias]):
            yield Case("jagrec.quantized_linear", quantized_linear, [floats(*shape), *operands], has_gradient=False)
    rows = torch.stack([torch.zeros(5), floats(5, low=1), floats(5, high=-1)])
    yield Case("jagrec.quantized_linear", quantized_linear, [rows, codes, scales, None], has_gradient=False)


def dense_cases():
    for cases in (shape_cases, constant_cases, reduction_cases, index_cases, product_cases, scatter_cases):
        yield from cases()
