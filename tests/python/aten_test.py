"""Exports each group of aten_cases as one model, and compares every case with PyTorch at other batch sizes."""

import math
import unittest
import warnings

from aten_cases import CASES, inputs
from jagrec._compare import compare
from support import ExportTestCase, Function


def model_of(cases):
    # As attributes too, so that export finds the modules that they are written in.
    return Function(
        lambda _, tensors: {name: case(tensors) for name, case in cases.items()},
        **{f"case_{name}": case for name, case in cases.items()},
    )


class AtenTest(ExportTestCase):
    def check_group(self, cases):
        model = model_of(cases)
        with warnings.catch_warnings(action="ignore"):
            # Each case is held to 1e-5 below, where a failure can name it.
            program = self.exported(model, inputs(9), tolerance=math.inf)
            for samples in (1, 2, 7):
                tensors = inputs(samples)
                actual, expected = program(tensors), model(tensors)
                differences = {name: compare(actual[name], expected[name]) for name in cases}
                self.assertEqual({name: gap for name, gap in differences.items() if gap > 1e-5}, {}, f"{samples=}")


for group, cases in CASES.items():
    setattr(AtenTest, f"test_{group}", lambda self, cases=cases: self.check_group(cases))

if __name__ == "__main__":
    unittest.main()
