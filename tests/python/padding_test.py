"""Exported models that pad their histories. Each gives PyTorch's answers, and runs no layer on padding that it does not
read."""

import math
import re
import unittest

import torch
from torch import nn
from torch.nn import functional

import jagrec
from support import ExportTestCase, Function, command
from zoo import batches, jagged
from zoo.parts import as_if_trained, sequence_collection
from zoo.requests import Request

WIDTH, LONGEST, ITEMS = 16, 12, 40
# No other layer is as wide as the hidden ones, so their steps can be told in a profile.
HIDDEN = 56
EXAMPLE = [5, 1, 9, 3, 2]
# In the first two samples, which the file keeps as its reference request.
REAL_ROWS = 6


def padded(lengths, longest=LONGEST):
    lengths = torch.tensor(lengths, dtype=torch.int64)
    return torch.randint(1, ITEMS, (len(lengths), longest)) * is_real(lengths, longest), lengths


def is_real(lengths, longest):
    return torch.arange(longest) < lengths[:, None]


def is_future(x):
    return torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)


def encoder(layers=2, **options):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, HIDDEN, **{"batch_first": True} | options)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.qkv, self.norm, self.attend = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH), attend
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

    def forward(self, x, real):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attend(q, k, v, real[:, None, None, :]).transpose(1, 2).flatten(2)
        return x + self.feed_forward(x)


def written_out(hide):
    def attend(q, k, v, real):
        return hide(q @ k.mT / math.sqrt(q.size(-1)), real).softmax(-1) @ v

    return attend


def by_silu(weigh):
    def attend(q, k, v, real):
        steps = torch.arange(q.size(2))
        return (
            weigh(functional.silu(q @ k.mT / 2 + torch.sin(steps - steps[:, None])), real, steps <= steps[:, None]) @ v
        )

    return attend


def weighted_mean(x, weights):
    return (x * weights).sum(1) / weights.sum(1)


def by_layers(layers, x, real):
    return layers(x, real)


# How a model attends: its layers, and how it calls them.
ENCODERS = {
    "key padding": (encoder, lambda layers, x, real: layers(x, src_key_padding_mask=~real)),
    "causal mask": (lambda: encoder(norm_first=True), lambda layers, x, real: layers(x, mask=is_future(x))),
    "both masks": (encoder, lambda layers, x, real: layers(x, mask=is_future(x), src_key_padding_mask=~real)),
    "positions first": (
        lambda: encoder(batch_first=False),
        lambda layers, x, real: layers(x.transpose(0, 1), src_key_padding_mask=~real).transpose(0, 1),
    ),
    "is_causal": (
        lambda: Block(lambda q, k, v, real: functional.scaled_dot_product_attention(q, k, v, is_causal=True)),
        by_layers,
    ),
    "boolean mask": (lambda: Block(functional.scaled_dot_product_attention), by_layers),
    "masked_fill": (lambda: Block(written_out(lambda scores, real: scores.masked_fill(~real, -1e9))), by_layers),
    "mild masked_fill": (lambda: Block(written_out(lambda scores, real: scores.masked_fill(~real, -1e4))), by_layers),
    "pointwise convolutions": (
        lambda: nn.Sequential(nn.Conv1d(WIDTH, HIDDEN, 1), nn.ReLU(), nn.Conv1d(HIDDEN, WIDTH, 1)),
        lambda layers, x, real: layers(x.mT).mT,
    ),
    "added mask": (lambda: Block(written_out(lambda scores, real: scores + (1 - real.float()) * -1e4)), by_layers),
    "silu, scaled mask": (lambda: Block(by_silu(lambda x, real, past: x * (past / 12))), by_layers),
    "silu, two masks": (
        lambda: Block(by_silu(lambda x, real, past: (x / x.size(-1) * real).masked_fill(~past, 0))),
        by_layers,
    ),
    "silu, tril": (lambda: Block(by_silu(lambda x, real, past: x * torch.ones(past.shape).tril() * 0.1)), by_layers),
    "no attention": (lambda: Block(None).feed_forward, lambda layers, x, real: layers(x)),
}

# How it reads the states.
READERS = {
    "masked mean": lambda x, real: (x * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1),
    "masked max": lambda x, real: x.masked_fill(~real[..., None], -1e9).amax(1),
    "indexed last": lambda x, real: x[torch.arange(x.size(0)), real.sum(1) - 1],
    "gathered last": lambda x, real: x.gather(1, (real.sum(1) - 1).view(-1, 1, 1).expand(-1, 1, WIDTH)),
    "taken last": lambda x, real: torch.take_along_dim(x, (real.sum(1) - 1)[:, None, None], 1),
    "expanded weights": lambda x, real: weighted_mean(x, real.long().unsqueeze(-1).expand(x.size()).float()),
    "product with weights": lambda x, real: (real / real.sum(1, keepdim=True))[:, None] @ x,
    "shifted": lambda x, real: x[:, :-1] * (1 - (~real).float())[:, :-1, None],
    "first": lambda x, real: x[:, 0:1],
    "zeroed": lambda x, real: torch.where(real[..., None], x, 0),
}


def sequence_model(encoder_name, reader, layers=None):
    make_layers, call = ENCODERS[encoder_name]

    def forward(self, ids, lengths):
        real = is_real(lengths, ids.size(1))
        x = self.items(ids) + self.positions(torch.arange(ids.size(1)))
        return reader(call(self.layers, x, real), real)

    tables = {"items": nn.Embedding(ITEMS, WIDTH), "positions": nn.Embedding(100, WIDTH)}
    return as_if_trained(Function(forward, layers=layers or make_layers(), **tables))


class PaddingTest(ExportTestCase):
    def rows_of_hidden_layers(self):
        """For the reference request."""
        profile = command("bench", self.path, "--seconds", 0.01)
        sizes = re.findall(rf"packed_linear +float32\[([\d, ]+), {HIDDEN}\]", profile)
        return {math.prod(map(int, own.split(", "))) for own in sizes}

    def check(self, model, rows, requests=([12, 1, 7], [1], [4] * 9, [12, 12]), **options):
        program = self.exported(model, *padded(EXAMPLE), **options)
        self.assertEqual(self.rows_of_hidden_layers(), {rows})
        for lengths in requests:
            self.assert_serves(program, model, *padded(lengths))
        return program

    def test_each_way_to_attend(self):
        for name in ENCODERS:
            with self.subTest(name):
                self.check(sequence_model(name, READERS["masked mean"]), REAL_ROWS)

    def test_each_way_to_read(self):
        for name, reader in READERS.items():
            with self.subTest(name):
                self.check(sequence_model("key padding", reader), REAL_ROWS)

    def test_a_free_length(self):
        for name in ("both masks", "masked_fill", "silu, tril"):
            with self.subTest(name):
                model = sequence_model(name, READERS["gathered last"])
                program = self.check(model, REAL_ROWS, free_axes={"0": [1]})
                profile = command("bench", self.path, "--seconds", 0.01)
                self.assertNotRegex(profile, r"matmul|packed_linear +float32\[\d+, \d+, ")
                self.assert_serves(program, model, *padded([70, 3, 1], 70))

    def test_lengths_that_are_an_argument_of_their_own(self):
        def forward(self, ids, lengths):
            x = self.layers(self.items(ids), src_key_padding_mask=ids == 0)
            return x.gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, -1, WIDTH))

        self.check(as_if_trained(Function(forward, layers=encoder(), items=nn.Embedding(ITEMS, WIDTH))), REAL_ROWS)

    def test_a_model_that_replaces_its_nans_gets_them(self):
        layers = Block(written_out(lambda scores, real: scores.masked_fill(~real, -math.inf)))
        model = sequence_model("is_causal", lambda x, real: x[:, 0].nan_to_num(), layers)
        self.assert_serves(self.exported(model, *padded(EXAMPLE)), model, *padded([0, 3]))
        with self.assertRaisesRegex(jagrec.Error, "The model gives NaN"):
            self.exported(sequence_model("is_causal", lambda x, real: x[:, 0], layers), *padded([0, 3, 2]))

    def test_empty_histories_and_no_samples(self):
        for name in ("is_causal", "boolean mask", "masked_fill"):
            with self.subTest(name):
                self.check(sequence_model(name, READERS["zeroed"]), REAL_ROWS, [[0, 3, 0], [0], []])

    def test_padding_that_is_read_is_computed(self):
        self.check(sequence_model("key padding", lambda x, real: x.mean(1)), 2 * LONGEST)
        # These weights are not 0 beyond a history.
        leaky = Block(by_silu(lambda x, real, past: x * (0.5 + real.float())))
        self.check(sequence_model("is_causal", READERS["zeroed"], leaky), REAL_ROWS)
        # For an empty history, the last state is that of the last padding.
        self.check(sequence_model("is_causal", READERS["indexed last"]), REAL_ROWS, [[0, 3, 0]])
        # If every key is hidden by a finite number, each counts alike.
        self.check(sequence_model("mild masked_fill", lambda x, real: x[:, 0]), REAL_ROWS, [[0, 3, 0]])

    def test_masks_need_not_be_of_lengths(self):
        def forward(self, ids):
            return READERS["masked mean"](self.layers(self.items(ids), src_key_padding_mask=ids == 0), ids > 3)

        model = as_if_trained(Function(forward, layers=encoder(), items=nn.Embedding(ITEMS, WIDTH)))
        program = self.exported(model, padded(EXAMPLE)[0])
        self.assertEqual(self.rows_of_hidden_layers(), {REAL_ROWS})
        ids = padded([12, 5, 7, 1])[0]
        for own in (ids.flip(1), ids[:, torch.randperm(LONGEST)]):
            self.assert_serves(program, model, own)

    def test_hstu_that_pads_only_its_attention(self):
        model, make_args = jagged.hstu()
        self.exported(model, *make_args(4))
        profile = command("bench", self.path, "--seconds", 0.01)
        self.assertEqual(len(re.findall(r"jagrec.attention +float32\[\d+, 2, 4\]", profile)), 2, profile)

    def test_a_jagged_history_that_is_padded_to_the_longest_and_shared(self):
        def forward(self, ids):
            embedded = self.tables(ids)
            lengths, item = embedded["user_history"].lengths(), embedded["item"].values()
            x = self.widen(embedded["user_history"].to_padded_dense(int(lengths.max())))
            padding = ~is_real(lengths, x.size(1))
            x = self.layers(x, src_key_padding_mask=padding)
            return self.attention(self.widen(item)[:, None], x, x, padding, need_weights=False)[0]

        def batch(lengths):
            return batches.keyed({"item": batches.ones(len(lengths)), "user_history": torch.tensor(lengths)})

        tables = sequence_collection(products=["item", "user_history"])
        attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        widen = nn.Linear(tables.embedding_dim(), WIDTH)
        model = as_if_trained(Function(forward, tables=tables, widen=widen, layers=encoder(), attention=attention))
        program = self.exported(model, batch(EXAMPLE))
        self.assertEqual(self.rows_of_hidden_layers(), {REAL_ROWS})
        self.assert_serves(program, model, batch([70, 1, 2]))
        fixed, variable = Request([1, 0, 2, 2, 0], iter([False, True]).__next__).both(batch([4, 1, 6, 2, 3]))
        self.assert_same(program(variable), model(fixed))


if __name__ == "__main__":
    unittest.main()
