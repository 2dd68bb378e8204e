"""Ranking requests and quantized layers, against PyTorch."""

import unittest

import torch
from torch import nn

import jagrec
from jagrec._compare import compare
from support import ExportTestCase, Function, command
from zoo import batches
from zoo.parts import DIM, as_if_trained, bag_collection, sequence_collection
from zoo.requests import Request

KEYS = ["user_id", "item", "user_age"]


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = bag_collection(KEYS)
        self.tower = nn.Sequential(nn.Linear(5, 8), nn.ReLU())
        self.head = nn.Sequential(
            nn.BatchNorm1d(32), nn.Linear(32, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 1)
        )

    def forward(self, profile, ids):
        return self.head(torch.cat([self.tower(profile), self.bags(ids).values()], 1))


class Expanding(Ranker):
    def forward(self, profile, ids):
        pooled = self.bags(ids).values()
        return self.head(torch.cat([self.tower(profile.expand(pooled.size(0), -1)), pooled], 1))


def request(users):
    """A fixed batch, and a variable one with the same samples."""
    shares = iter([True, False, True])
    return Request(users, lambda: next(shares)).both(batches.bags(KEYS, len(users)))


class SharingTest(ExportTestCase):
    def test_a_dense_input_may_be_given_once(self):
        model = as_if_trained(Ranker())
        program = self.exported(model, torch.rand(4, 5), batches.bags(KEYS, 4))
        for users in ([0] * 9, [1, 0, 2, 2, 0, 1, 0]):
            fixed, variable = request(users)
            profiles = torch.rand(max(users) + 1, 5)
            self.assert_same(program(profiles, variable), model(profiles[users], fixed))
        with self.assertRaisesRegex(jagrec.Error, "at args.profile, expected a row for each of the 7 samples"):
            program(torch.rand(4, 5), variable)

    def test_what_the_model_expands_runs_once(self):
        model = as_if_trained(Expanding())
        program = self.exported(model, torch.rand(1, 5), batches.bags(KEYS, 4))
        profile, (fixed, variable) = torch.rand(1, 5), request([0] * 9)
        self.assert_same(program(profile, variable), model(profile, fixed))
        self.assertRegex(command("bench", self.path, "--seconds", 0.01), r"packed_linear +float32\[1, 8\]")

    def test_encoders_of_the_history_and_the_users_own_id_run_once(self):
        def forward(self, ids):
            embedded = self.tables(ids)
            history, item = embedded["user_history"].to_padded_dense(batches.HISTORY), embedded["item"].values()
            encoded = self.encoder(history)
            attended = self.attention(item[:, None], encoded, encoded)[0][:, 0]
            user = self.tower(torch.cat([embedded["user_id"].values(), self.plain(ids["user_id"].values())], 1))
            return self.head(torch.cat([attended, user, item], 1))

        def batch(n):
            return batches.keyed(
                {"user_id": batches.ones(n), "item": batches.ones(n), "user_history": batches.lengths(n)}
            )

        model = Function(
            forward,
            tables=sequence_collection(products=["item", "user_history"], users=["user_id"]),
            plain=nn.Embedding(batches.ROWS, DIM),
            encoder=nn.TransformerEncoderLayer(DIM, 2, 32, batch_first=True),
            attention=nn.MultiheadAttention(DIM, 2, batch_first=True),
            tower=nn.Linear(2 * DIM, 24),
            head=nn.Linear(2 * DIM + 24, 1),
        ).eval()
        program = self.exported(model, batch(4))
        for users in ([0] * 9, [1, 0, 2, 2, 0, 1, 0]):
            fixed, variable = Request(users, iter([True, False, True]).__next__).both(batch(len(users)))
            self.assert_same(program(variable), model(fixed))
        report = command("inspect", self.path, "--shared", "user_*")
        for layer in ("tower", "encoder.linear1", "encoder.linear2"):
            self.assertRegex(report, rf"once .* {layer}.weight")
        self.assertNotRegex(report, "per candidate .* (tower|encoder)")

    def test_a_dense_input_beside_one_hot_ids_may_be_given_once(self):
        def forward(self, profile, ids):
            return self.head(torch.cat([profile, *(self.table(ids[key].values()) for key in KEYS)], 1))

        def batch(samples):
            return batches.keyed({key: batches.ones(samples) for key in KEYS})

        model = Function(forward, table=nn.Embedding(batches.ROWS, DIM), head=nn.Linear(5 + 3 * DIM, 20))
        program = self.exported(model, torch.rand(4, 5), batch(4))
        users, profiles = [1, 0, 2, 2, 0, 1, 0], torch.rand(3, 5)
        fixed, variable = Request(users, iter([True, False, True]).__next__).both(batch(7))
        self.assert_same(program(profiles, variable), model(profiles[users], fixed))

    def test_inspect_shows_what_runs_once(self):
        model = as_if_trained(Ranker())
        self.exported(model, torch.rand(4, 5), batches.bags(KEYS, 4))
        self.assertIn("name what candidates share with --shared", command("inspect", self.path))
        report = command("inspect", self.path, "--shared", "user_*, profile")
        self.assertRegex(report, r"once .* tower.0.weight: 5 of 5 inputs")
        self.assertRegex(report, r"once .* head.1.weight: 24 of 32 inputs")
        self.assertRegex(report, r"per candidate .* head.1.weight: 8 of 32 inputs")
        self.assertNotRegex(report, "multiply|subtract|relu|concat")
        self.assertIn("got 'nobody'; have user_id", command("inspect", self.path, "--shared", "nobody"))

        _, variable = request([0, 1, 0, 1])
        self.exported(model, torch.rand(4, 5), variable)
        self.assertRegex(command("inspect", self.path), r"once .* head.1.weight: 16 of 32 inputs")


class QuantizedLayersTest(ExportTestCase):
    def test_layers_are_chosen_by_path(self):
        model, args = as_if_trained(Ranker()), (torch.rand(40, 5), batches.bags(KEYS, 40))
        expected = self.exported(model, *args)(*args)
        target = self.folder / "small.safetensors"
        for dense in ("int8", "bf16"):
            report = jagrec.quantize(self.path, target, dense=dense)
            self.assertEqual(report.converted, {"tower.0.weight": dense, "head.1.weight": dense})
            self.assertEqual(report.left_alone, {"head.4.weight": "with one output, it would get no faster"})
            self.assertTrue(1e-5 < compare(jagrec.load(target)(*args), expected) < 0.02)
            self.assertTrue(1e-5 < report.score_change < 0.02)
            self.assertIn("differ by at most 0\n", command("verify", target))

        report = command(
            "quantize", self.path, target, "--dense", "int8", "--dense", "tower.0=fp32", "--tables", "fp16"
        )
        self.assertIn("converted 3 tables and 1 layer:", report)
        self.assertRegex(command("inspect", target), r"tower.0.weight +5 +8 +fp32\n +head.1.weight +32 +48 +int8")
        self.assertEqual(jagrec.quantize(target, target, dense="fp32").converted, {"head.1.weight": "fp32"})
        with self.assertRaisesRegex(jagrec.Error, r"layers, got \['tower'\]; have tower.0.weight"):
            jagrec.quantize(self.path, target, dense={"tower": "int8"})


if __name__ == "__main__":
    unittest.main()
