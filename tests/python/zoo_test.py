"""Exports each model of the zoo in one call, and compares it with PyTorch on new batches."""

import importlib
import inspect
import pkgutil
import unittest

import torch
import torchrec.models

from support import ExportTestCase
from zoo import MODELS

# They end in a bare squeeze(), which drops a batch axis of 1 in PyTorch, and not in a graph.
SQUEEZED = {"two_tower", "wide_and_deep", "caser"}


class ZooTest(ExportTestCase):
    def check_model(self, name):
        model, make_args = MODELS[name]()
        program = self.exported(model, *make_args(5), tolerance=1e-5)
        for samples in (1, 2, 7, 64):
            args = make_args(samples)
            if samples == 1 and name in SQUEEZED:
                actual, expected = program(*args), model(*args)
                pairs = zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
                for ours, theirs in pairs:
                    self.assert_same(ours.squeeze(), theirs.squeeze())
            else:
                self.assert_serves(program, model, *args)

    def test_it_has_every_model_of_torchrec(self):
        found = pkgutil.walk_packages(torchrec.models.__path__, "torchrec.models.")
        names = [each.name for each in found if "test" not in each.name]
        classes = {
            kind
            for name in [*names, "torchrec.models.experimental.transformerdlrm"]
            for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass)
            if kind.__module__ == name and issubclass(kind, torch.nn.Module)
        }
        used = {type(module) for make in MODELS.values() for module in make()[0].modules()}
        self.assertGreaterEqual(len(classes), 18)
        self.assertEqual(classes - used, set())


for name in MODELS:
    setattr(ZooTest, f"test_{name}", lambda self, name=name: self.check_model(name))

if __name__ == "__main__":
    unittest.main()
