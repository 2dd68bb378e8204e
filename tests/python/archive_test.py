"""Archives that PyTorch's own calls wrote, with no help from `jagrec.export`."""

import os
import unittest

import torch
from torch import nn

import jagrec
from jagrec import _native
from support import ExportTestCase, Function


class ArchiveTest(ExportTestCase):
    def load_archive(self, model, *args, decompose=None, **options):
        program = torch.export.export(model, args, **options)
        torch.export.save(decompose(program) if decompose else program, self.folder / "model.pt2")
        return jagrec.load(self.folder / "model.pt2")

    def test_a_graph_of_core_aten_gives_the_same_answers(self):
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        model = Function(
            lambda self, ids: self.head(self.layer(self.table(ids), src_key_padding_mask=ids == 0).mean(1)),
            table=nn.Embedding(9, 4),
            layer=layer,
            head=nn.Sequential(nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 1)),
        ).eval()
        ids = torch.tensor([[1, 2, 0], [3, 0, 0], [4, 5, 6]])
        shapes = (({0: torch.export.Dim.AUTO},),)
        for decompose in (None, lambda program: program.run_decompositions()):
            program = self.load_archive(model, ids, decompose=decompose, dynamic_shapes=shapes)
            self.assert_same(program(ids[1:]), model(ids[1:]))

    def test_ops_that_export_rewrites_are_lowered_too_and_fixed_sizes_stay_fixed(self):
        model = Function(lambda _, x, i: (x.take_along_dim(i, 1), (x * 2).fill_diagonal_(0), x.kthvalue(1, 0)[0]))
        x, i = torch.randn(3, 4), torch.tensor([[3, 0]])
        program = self.load_archive(model, x, i)
        self.assert_serves(program, model, x, i)
        with self.assertRaisesRegex(jagrec.Error, r"expected float32\[3, 4\]"):
            program(x[:2], i)

    def test_a_write_through_a_view_needs_a_functional_graph(self):
        def forward(_, x):
            y = x.relu().add_(1)
            y[:, 0] = 7
            return y

        model, x = Function(forward), torch.randn(3, 2)
        with self.assertRaisesRegex(jagrec.Error, r"it writes through a view; call run_decompositions\(\{\}\)"):
            self.load_archive(model, x)
        self.assert_serves(self.load_archive(model, x, decompose=lambda each: each.run_decompositions({})), model, x)

    def test_the_manual_lists_the_ops_that_are_covered(self):
        page = os.path.join(os.path.dirname(__file__), "../../docs/aten.md")
        with open(page, encoding="utf-8") as file:
            rows = [line.rstrip("\n") for line in file if line.startswith("| ")]
        for title, ops in _native.covered_ops():
            if title != "Sparse modules":
                self.assertIn(f"| {title} | {', '.join(f'`{op.removeprefix("aten.")}`' for op in ops)} |", rows)


if __name__ == "__main__":
    unittest.main()
