"""What the tests of `jagrec.export` share."""

import contextlib
import io
import tempfile
import unittest
import warnings
from pathlib import Path

import torch

import jagrec
from jagrec._command import main
from jagrec._compare import compare


def command(*arguments):
    """What the `jagrec` command prints."""
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        main([str(argument) for argument in arguments])
    return out.getvalue()


class ExportTestCase(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        torch.set_num_threads(1)
        self.enterContext(warnings.catch_warnings())
        warnings.filterwarnings("error", "the model branches or loops on a size|the model branches on|no result has")
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path = self.folder / "model.safetensors"

    def exported(self, model, *args, **options):
        jagrec.export(model, args, self.path, **options)
        return jagrec.load(self.path)

    def assert_same(self, actual, expected, tolerance=1e-5):
        self.assertLessEqual(compare(actual, expected), tolerance, f"\n{actual}\nagainst\n{expected}")

    def assert_serves(self, program, model, *args):
        actual = program(*args)
        with torch.no_grad():
            self.assert_same(actual, model(*args))


class Function(torch.nn.Module):
    """A module whose forward is `function(self, *args)`, with the other arguments as its attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)
