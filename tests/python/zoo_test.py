"""Exports each model of the zoo in one call, and compares it with PyTorch on new batches and ranking requests."""

import importlib
import inspect
import pkgutil
import unittest

import torch
import torchrec.models

from support import ExportTestCase
from zoo import MODELS
from zoo.requests import Request

# They end in a bare squeeze(), which drops a batch axis of 1 in PyTorch, and not in a graph.
SQUEEZED = {"two_tower", "wide_and_deep", "caser"}
# Their keys have bags of equal lengths, so a request cannot share just some.
ALL_KEYS_ALIGNED = {"hstu"}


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
        for users, share in (([0] * 5, 1), ([1, 0, 0, 2, 1, 2, 0], 0.5), ([0] * 4, 0.5)):
            chance = 1 if name in ALL_KEYS_ALIGNED else share
            fixed, variable = Request(users, lambda chance=chance: torch.rand(()) < chance).both(make_args(len(users)))
            with torch.no_grad():
                self.assert_same(program(*variable), model(*fixed))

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
