"""What `jagrec.export` promises, beyond the zoo's answers."""

import collections
import contextlib
import copy
import dataclasses
import io
import math
import os
import subprocess
import sys
import threading
import unittest
import warnings
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer
from torchrec.modules.regroup import KTRegroupAsDict

import jagrec
from jagrec._export import weights
from support import ExportTestCase, Function

KEYS = ["a", "b"]


def bags(kind=EmbeddingBagCollection, **options):
    return kind([EmbeddingBagConfig(10, 4, f"t_{key}", feature_names=[key], **options) for key in KEYS])


def sequences(**options):
    return EmbeddingCollection([EmbeddingConfig(10, 4, "t", feature_names=KEYS)], **options)


def batch(samples, least=0, most=3):
    lengths = torch.randint(least, most + 1, (len(KEYS) * samples,), dtype=torch.int32)
    return KeyedJaggedTensor(KEYS, torch.randint(10, (int(lengths.sum()),)), lengths=lengths)


def ranker():
    def forward(self, dense, ids):
        groups = self.regroup([self.bags(ids)])
        self.calls.add_(1)
        self.last = groups["all"]
        return self.head(torch.cat([dense, groups["all"]], dim=1))

    head = nn.Sequential(nn.Linear(11, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 1))
    model = Function(forward, bags=bags(), regroup=KTRegroupAsDict([["b", "a"]], ["all"]), head=head)
    model.register_buffer("calls", torch.zeros(()))
    return model


def request(samples, **options):
    return torch.randn(samples, 3), batch(samples, **options)


@torch.library.custom_op("acme::clip", mutates_args=())
def clip(x: torch.Tensor, limit: float) -> torch.Tensor:
    return x.clamp(-limit, limit)


clip.register_fake(lambda x, limit: torch.empty_like(x))


class ModelTest(ExportTestCase):
    def test_the_model_and_the_example_are_left_as_they_were(self):
        model, (dense, ids) = ranker().train(), request(4)
        model.head[2].eval()
        before = copy.deepcopy(model)
        forward = EmbeddingBagCollection.forward
        program = self.exported(model, dense, ids)

        for old, new in zip(before.modules(), model.modules(), strict=True):
            self.assertEqual((old.training, vars(old).keys()), (new.training, vars(new).keys()))
        torch.testing.assert_close(dict(model.named_buffers()), dict(before.named_buffers()), rtol=0, atol=0)
        torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        self.assertIsNone(ids.offsets_or_none())
        self.assertIs(EmbeddingBagCollection.forward, forward)
        self.assertNotIn("len", globals())
        self.assert_serves(program, model.eval(), *request(6))

    def test_what_eval_and_forward_write_is_undone(self):
        class Adapted(nn.Linear):
            merged = False

            def train(self, mode=True):
                if mode == self.merged:
                    self.weight.data += -0.1 if mode else 0.1
                    self.bias.data = self.bias + (-0.3 if mode else 0.3)
                    self.merged = not mode
                return super().train(mode)

        def forward(self, ids):
            self.seen.index_add_(0, ids.flatten(), torch.ones(ids.numel()))
            return self.head(self.table(ids))

        table = nn.EmbeddingBag(10, 4, max_norm=1.0)
        model = Function(forward, table=table, head=Adapted(4, 2))
        model.register_buffer("seen", torch.zeros(300_000))
        before = copy.deepcopy(model.state_dict())
        program = self.exported(model, torch.randint(10, (4, 3)))
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        self.assertFalse(model.head.merged)
        self.assert_serves(program, model.eval(), torch.randint(10, (30, 3)))

    def test_a_weight_may_be_normalised_again_in_each_call(self):
        def forward(self, ids):
            self.table.weight.data = nn.functional.normalize(self.table.weight.data)
            return self.table(ids)

        model, ids = Function(forward, table=nn.Embedding(10, 4)), torch.arange(10)
        model(ids)
        self.assert_serves(self.exported(model, ids[:3]), model, ids)

    def test_ids_with_offsets_of_their_own_never_crash_the_check(self):
        model = Function(lambda self, x, ids, at: x + self.table(ids, at), table=nn.EmbeddingBag(10, 2, mode="max"))
        for ids in (torch.arange(10), torch.arange(4)):
            program = self.exported(model, torch.randn(4, 2), ids, torch.tensor([0, 1, 1, 3]))
            self.assert_serves(program, model, torch.randn(4, 2), ids.flip(0), torch.tensor([0, 2, 3, 3]))

    def test_a_free_size_may_be_a_window_or_go_into_a_logarithm(self):
        model = Function(lambda _, x: nn.functional.max_pool1d(x, x.size(2)) / math.log(x.size(2) + 1))
        program = self.exported(model, torch.randn(3, 2, 5), free_axes={"0": [2]})
        self.assert_serves(program, model, torch.randn(4, 2, 9))

    def test_any_example_gives_a_file_for_every_batch(self):
        model = ranker().eval()
        for example in (request(1), request(3, most=0), request(3, least=1, most=1)):
            program = self.exported(model, *example)
            for other in (request(1), request(5, most=0), request(40, most=9)):
                self.assert_serves(program, model, *other)
            self.assertEqual(program(*request(0)).shape, (0, 1))
        with self.assertRaisesRegex(jagrec.Error, "at least one sample"):
            self.exported(model, *request(0))

    def test_sparse_modules_are_leaves_and_take_any_form_of_batch(self):
        model = ranker().eval()
        program = self.exported(model, *request(4))
        printed = subprocess.check_output([sys.executable, "-m", "jagrec", "inspect", "--graph", self.path], text=True)
        self.assertRegex(printed, r"embedding_bag_collection .* at bags\n")
        self.assertRegex(printed, r"regroup .* at regroup\n")
        shared = KeyedJaggedTensor(
            ["b", "a"],
            torch.tensor([1, 2, 3, 4, 5]),
            lengths=torch.tensor([2, 1, 0, 2]),
            stride_per_key_per_rank=[[1], [3]],
            inverse_indices=(["b", "a"], torch.tensor([[0, 0, 0], [0, 1, 2]])),
        )
        self.assert_serves(program, model, torch.randn(3, 3), shared)

    def test_subclasses_hooks_and_changed_tables_keep_their_effects(self):
        class Doubled(EmbeddingBagCollection):
            def forward(self, features):
                pooled = super().forward(features)
                return KeyedTensor(pooled.keys(), pooled.length_per_key(), pooled.values() * 2)

        padded, hooked = bags(), bags()
        padded.embedding_bags["t_a"].padding_idx = 3
        hooked.embedding_bags["t_b"].register_forward_hook(lambda _module, _args, rows: rows + 1)
        parts = nn.ModuleList([bags(Doubled), padded, hooked, bags().double()])
        model = Function(lambda self, ids: [part(ids).values() for part in self.parts], parts=parts)
        with warnings.catch_warnings(action="ignore"):
            self.assert_serves(self.exported(model, batch(4)), model, batch(30))

    def test_sixteen_bit_tables_are_held_to_their_own_precision(self):
        model = Function(lambda self, ids: self.bags(ids), bags=bags(data_type=DataType.FP16))
        report = jagrec.export(model, batch(20, most=9), self.path)
        self.assertTrue(1e-5 < report.difference < 1e-3, report)

    def test_a_sequence_lookup_has_its_lengths_ids_and_table(self):
        def forward(self, ids):
            rows = self.rows(ids)["a"]
            padded = pad_sequence(rows.to_dense(), batch_first=True)
            return rows.lengths(), self.indexed(ids)["b"], padded.sum(1) @ self.rows.embeddings["t"].weight.T

        model = Function(forward, rows=sequences(), indexed=sequences(need_indices=True))
        program = self.exported(model, batch(4, least=1))
        ids = batch(9)
        (lengths, indexed, scores), expected = program(ids), model(ids)
        self.assert_same([lengths, indexed.values(), scores], [expected[0], expected[1].values(), expected[2]])
        self.assertEqual(indexed.weights().tolist(), ids["b"].values().tolist())

    def test_a_write_to_a_batch_or_to_a_part_of_it_changes_both(self):
        def through_keys(ids):
            for number, jagged in enumerate(ids.to_dict().values()):
                jagged.values().clamp_(max=5 + number)

        def through_a_split(ids):
            early = ids["b"]
            ids.split([1, 1])[1]["b"].values()[:] = 9 - early.values()
            return early.values()

        def through_the_whole(ids):
            early = ids["a"]
            ids.values().remainder_(3)
            return early.values()

        def through_a_copy(ids):
            ids.permute([0, 1]).values().zero_()

        def forward(self, ids):
            early, pooled = self.write(ids), self.bags(ids)
            nn.functional.hardtanh(ids["b"].lengths(), 1, 2, inplace=True)
            return early, pooled, ids.lengths()

        variable = KeyedJaggedTensor(
            KEYS,
            torch.tensor([9, 8, 7, 6, 9]),
            lengths=torch.tensor([2, 1, 0, 2]),
            stride_per_key_per_rank=[[1], [3]],
            inverse_indices=(KEYS, torch.tensor([[0, 0, 0], [0, 1, 2]])),
        )
        for write in (through_keys, through_a_split, through_the_whole, through_a_copy):
            for example, other in ((batch(3, most=0), batch(20)), (variable, variable)):
                with self.subTest(write.__name__, variable=other is variable):
                    model = Function(forward, bags=bags(), write=write)
                    self.assert_serves(self.exported(model, example), model, copy.deepcopy(other))

    def test_pairs_chosen_by_a_mask_go_through_a_batch_norm(self):
        def forward(self, x):
            return self.norm(torch.masked_select(x @ x.mT, self.mask).view(-1, 3))

        model = Function(forward, mask=torch.ones(3, 3).triu(1).bool(), norm=nn.BatchNorm1d(3)).eval()
        self.assert_serves(self.exported(model, torch.randn(4, 3, 2)), model, torch.randn(7, 3, 2))

    def test_positions_from_numpy_and_heads_along_the_batch(self):
        def forward(self, x):
            x = x + self.positions(torch.LongTensor(np.tile(np.arange(x.size(1)), [x.shape[0], 1])))
            return torch.cat(torch.cat(x.split(2, 2)).tanh().split(x.size(0)), 2)

        model = Function(forward, positions=nn.Embedding(3, 4))
        self.assert_serves(self.exported(model, torch.randn(5, 3, 4)), model, torch.randn(2, 3, 4))

    def test_packed_sequences_go_through_every_kind_of_recurrent_layer(self):
        def forward(self, x, lengths):
            packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            (steps, (_, cell)), (_, hidden) = self.lstm(packed), self.rnn(packed)
            return pad_packed_sequence(steps, batch_first=True)[0], cell, hidden, self.lstm(x)[1][1]

        lstm = nn.LSTM(3, 2, num_layers=2, bidirectional=True, batch_first=True)
        model = Function(forward, lstm=lstm, rnn=nn.RNN(3, 2, nonlinearity="relu", bias=False))
        program = self.exported(model, torch.randn(4, 3, 3), torch.tensor([2, 3, 1, 3]))
        self.assert_serves(program, model, torch.randn(2, 3, 3), torch.tensor([1, 2]))

    def test_modules_and_wrappers_from_training_export_as_they_are(self):
        model = Function(lambda self, ids: self.bags(ids), bags=bags())
        fused = fuse_embedding_optimizer(model, torch.optim.SGD, {"lr": 0.1}, torch.device("cpu"))
        self.assertIn("Fused", type(fused.bags).__name__)
        self.assert_serves(self.exported(nn.DataParallel(fused), batch(3, least=1)), fused, batch(6))

    def test_a_transformer_takes_a_causal_mask_of_free_length(self):
        def forward(self, x):
            return self.decoder(x, x, tgt_mask=nn.Transformer.generate_square_subsequent_mask(x.size(1)))

        decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8, batch_first=True), 1)
        model = Function(forward, decoder=decoder).eval()
        self.assert_serves(
            self.exported(model, torch.randn(3, 5, 4), free_axes={"0": [1]}), model, torch.randn(2, 9, 4)
        )

    def test_validation_of_the_inputs_is_dropped(self):
        def forward(_, x, ids):
            assert not x.isnan().any() and not (ids < 0).any()
            assert ids.max().item() < 10
            assert torch.equal(ids, ids.abs())
            if (x > 1e9).any() or x.min().item() < -1e9:
                raise ValueError("out of range")
            return x * ids

        model = Function(forward)
        program = self.exported(model, torch.randn(3), torch.arange(3))
        self.assert_serves(program, model, torch.randn(5), torch.arange(5))

    def test_another_thread_runs_torchrec_itself_meanwhile(self):
        other, ids, results = bags(), batch(2), []

        def forward(self, ids_):
            thread = threading.Thread(target=lambda: results.append(other(ids).values()))
            thread.start()
            thread.join()
            return self.bags(ids_).values()

        self.exported(Function(forward, bags=bags()), batch(3))
        self.assert_same(results[0], other(ids).values(), 0)


class InterfaceTest(ExportTestCase):
    def test_arguments_and_results_keep_their_structure(self):
        @dataclasses.dataclass(frozen=True)
        class Request:
            x: torch.Tensor
            history: JaggedTensor
            note: object = math

        Answer = collections.namedtuple("Answer", ["top", "rest"])

        class Model(nn.Module):
            def forward(self, request, keyed, *, scale, bias=None):
                rest = {1: None, "history": request.history, "size": request.x.size(0), "keyed": keyed}
                return Answer((request.x * scale + keyed["k"]).max(1), collections.OrderedDict(rest))

        def make(samples):
            history = JaggedTensor(torch.randn(2 * samples, 3), lengths=torch.full((samples,), 2))
            return Request(torch.randn(samples, 2), history), KeyedTensor(["j", "k"], [1, 2], torch.randn(samples, 3))

        jagrec.export(Model(), make(3), self.path, kwargs={"scale": 2})
        program = jagrec.load(self.path)
        self.assertEqual(
            [port.name for port in program.inputs], ["args.request.x", "args.request.history", "args.keyed"]
        )
        args = make(5)
        actual, expected = program(*args, scale=2, bias=None), Model()(*args, scale=2)
        self.assert_same([actual.top.values, actual.top.indices], list(expected.top))
        self.assert_same(actual.rest, expected.rest)
        with self.assertRaisesRegex(jagrec.Error, "scale"):
            program(*args, scale=3)

    def test_other_axes_are_fixed_unless_they_are_freed(self):
        model = Function(lambda self, ids: self.table(ids).cumsum(1), table=nn.Embedding(10, 2))
        example, longer = torch.randint(10, (3, 4)), torch.randint(10, (2, 7))
        with self.assertRaisesRegex(jagrec.Error, "dimension 1"):
            self.exported(model, example)(longer)
        self.assert_serves(self.exported(model, example, free_axes={"0": [-1]}), model, longer)
        with self.assertRaisesRegex(jagrec.Error, r"free_axes: expected axes of one of \['0'\]"):
            self.exported(model, example, free_axes={"ids": [1]})

    def test_one_users_features_go_with_any_number_of_candidates(self):
        model = Function(lambda self, ids, items: (self.bags(ids).values() * items).sum(1), bags=bags())
        self.assert_serves(
            self.exported(model, batch(1), torch.randn(5, 8)), model, batch(1, most=9), torch.randn(9, 8)
        )

    def test_the_result_says_which_axis_is_the_batch(self):
        def forward(self, x, offsets, ids):
            return torch.cat([x, *(self.table(each, offsets[i]) for i, each in enumerate(ids))], 1)

        def make(samples, count):
            return torch.randn(samples, 3), torch.arange(samples).repeat(2, 1), torch.randint(10, (2, count))

        model = Function(forward, table=nn.EmbeddingBag(10, 2))
        self.assert_serves(self.exported(model, *make(6, 6)), model, *make(9, 9))
        (x, offsets, ids), (*others, other_ids) = make(6, 9), make(3, 5)
        self.assert_serves(self.exported(model, x, offsets, list(ids)), model, *others, list(other_ids))
        with self.assertWarnsRegex(UserWarning, "no result has a free size, and 0 is not taken"):
            self.exported(model, x[:1], offsets[:, :1], list(ids))

        steps_first = Function(lambda self, x: self.rnn(x)[0][-1], rnn=nn.GRU(2, 3))
        self.assert_serves(self.exported(steps_first, torch.randn(5, 4, 2)), steps_first, torch.randn(5, 9, 2))
        over_the_batch = Function(lambda _, x: x.sum(0))
        self.assert_serves(self.exported(over_the_batch, torch.randn(5, 4)), over_the_batch, torch.randn(9, 4))

    def test_a_test_for_an_empty_selection_is_warned_of(self):
        model = Function(lambda _, x: x * 0 if x[x > 0].size(0) == 0 else x + 1)
        with self.assertWarnsRegex(UserWarning, r"(?s)side for 2 or more.*export_test.py:\d+: model = "):
            self.exported(model, torch.rand(4))

    def test_a_model_that_needs_a_first_row_exports_with_a_warning(self):
        model = Function(lambda _, x: x[:1] * x)
        with self.assertWarnsRegex(UserWarning, "refuses an empty batch"):
            program = self.exported(model, torch.randn(4, 2))
        self.assert_serves(program, model, torch.randn(9, 2))

    def test_a_branch_on_a_size_bounds_it(self):
        def bounded(words, forward, *example):
            with self.assertWarnsRegex(UserWarning, words):
                return self.exported(Function(forward, bags=bags()), *example)

        x, ids = torch.randn(4, 2), batch(4)
        program = bounded("0 to 50$", lambda _, x: x * 2 if x.size(0) <= 50 else x, x)
        with self.assertRaisesRegex(jagrec.Error, "0 to 50, got 51"):
            program(torch.randn(51, 2))
        bounded("0 to 31$", lambda _, x: x * 2 if x.size(0) == 32 else x, x)
        bounded("0 to 100$", lambda _, x: x * 2 if x.numel() > 200 else x, x)
        bounded("0 to 64$", lambda self, ids: self.bags(ids).values() * (2 if ids.stride() > 64 else 1), ids)
        program = bounded("0 to 128$", lambda self, ids: torch.cat(self.bags(ids).values().split(128)), ids)
        with self.assertRaisesRegex(jagrec.Error, "0 to 128, got 129"):
            program(batch(129))

    def test_the_reference_request_is_optional_and_small(self):
        def verify():
            return subprocess.check_output([sys.executable, "-m", "jagrec", "verify", self.path], text=True)

        x = torch.randn(1000, 3)
        model = nn.Linear(3, 1)
        self.assertLess(jagrec.export(model, x, self.path).bytes, x.nbytes)
        self.assertIn(x[:2].numpy().tobytes(), self.path.read_bytes())
        with_reference = verify()
        jagrec.export(model, x, self.path, reference=False)
        self.assertNotIn(x[0].numpy().tobytes(), self.path.read_bytes())
        self.assertNotEqual(verify(), with_reference)

    def test_tables_are_streamed_in_pieces_with_progress(self):
        model, log = nn.Embedding(1000, 16), io.StringIO()
        with mock.patch.multiple(weights, _PIECE_BYTES=6400, _QUIET_BYTES=0), contextlib.redirect_stderr(log):
            program = self.exported(model, torch.arange(4))
        self.assert_serves(program, model, torch.arange(1000))
        self.assertEqual([line[-5:] for line in log.getvalue().splitlines()[::9]], ["(10%)", "100%)"])


class RefusalTest(ExportTestCase):
    def refusal(self, model, *args, **options):
        """The message. What was at the path must stay, with nothing beside it."""
        self.path.write_text("old")
        with self.assertRaises(jagrec.Error) as caught:
            jagrec.export(model, args, self.path, **options)
        self.assertEqual((os.listdir(self.folder), self.path.read_text()), ([self.path.name], "old"))
        return str(caught.exception)

    def test_unsupported_ops_are_listed_together_and_can_be_lowered(self):
        class Tower(nn.Module):
            def forward(self, x):
                return clip(x, 0.5) + torch.lgamma(x)

        model, x = nn.Sequential(nn.ReLU(), Tower()), torch.randn(3, 2)
        message = self.refusal(model, x)
        for op in ("acme.clip", "aten.lgamma"):
            self.assertRegex(message, rf"{op}.default: .*\n +in 1, at .*export_test.py:\d+: return clip\(x, 0.5\)")

        model = Function(lambda _, x: clip(x, 0.5))
        program = self.exported(model, x, lowerings={torch.ops.acme.clip: lambda x, limit: x.clamp(-limit, limit)})
        self.assert_serves(program, model, torch.randn(7, 2))
        wrong = {torch.ops.acme.clip.default: lambda x, limit: x.clamp(0, limit)}
        self.assertIn("result differs from the model's by", self.refusal(model, x, lowerings=wrong))

    def test_what_a_graph_cannot_do_is_named_with_its_line(self):
        x = torch.randn(4, 2)
        branches = self.refusal(Function(lambda _, x: x * 2 if x.sum() > 0 else x), x)
        self.assertRegex(branches, r"(?s)branches or loops on its data.*export_test.py:\d+: branches = ")
        for test in (lambda size: size % 2 == 0, lambda size: size == 100):
            model = Function(lambda _, x, test=test: x * 2 if test(x[x > 0].size(0)) else x)
            self.assertIn("branches or loops on its data", self.refusal(model, x))

        def recovers(_, x):
            try:
                assert x.min() >= 0
            except AssertionError:
                return x * 0
            return x.sqrt()

        self.assertIn("branches or loops on its data", self.refusal(Function(recovers), x.abs()))
        chunks = Function(lambda self, ids: [self.bags(ids) for _ in range(0, ids.stride(), 128)], bags=bags())
        self.assertRegex(self.refusal(chunks, batch(4)), "fixes an axis .*offsets, a size of 4 to 4")
        loops = self.refusal(Function(lambda _, x: torch.stack([x[i] for i in range(len(x))])), x)
        self.assertRegex(loops, r"(?s)fixes axis 0 of 0 at 4.*export_test.py:\d+: loops = ")
        iterates = self.refusal(Function(lambda _, x: torch.stack([row * 2 for row in x])), x)
        self.assertRegex(iterates, r"(?s)fixes axis 0 of 0 at 4.*export_test.py:\d+: iterates = ")

        def assigns(_, x):
            x.data = x.data.clamp(max=100)
            return x

        self.assertRegex(self.refusal(Function(assigns), x), r"(?s)assignment to .data.*: x.data = ")

    def test_a_branch_that_the_example_did_not_take_fails_the_check(self):
        model = Function(lambda _, x: x * 2 if x.size(0) != 1 else x)
        self.assertIn("on a batch of 1, result differs", self.refusal(model, torch.randn(4, 2)))

        def forward(self, ids):
            return self.bags(ids).values() + (1 if ids["a"].values().numel() == 0 else 0)

        with self.assertWarnsRegex(UserWarning, "depends on its data"):
            self.assertIn("with empty bags", self.refusal(Function(forward, bags=bags()), batch(4, least=1)))

    def test_state_randomness_and_missing_weights_are_refused(self):
        x = torch.randn(4, 2)
        counting = Function(lambda self, x: x + self.calls.add_(1))
        counting.register_buffer("calls", torch.zeros(()))
        self.assertIn("it changes calls, and a program keeps no state", self.refusal(counting, x))
        self.assertEqual(counting.calls, 0)
        self.assertIn("aten.randn_like", self.refusal(Function(lambda _, x: x + torch.randn_like(x)), x))
        self.assertIn("meta ones: weight, bias", self.refusal(nn.Linear(2, 2, device="meta"), x.to("meta")))

    def test_bad_arguments_are_named(self):
        model, x = nn.Linear(2, 2), torch.randn(4, 2)
        self.assertIn("does not fit forward", self.refusal(model, x, x))
        self.assertIn("at input, expected tensors or containers of them, got ndarray", self.refusal(model, x.numpy()))
        self.assertIn("0 is scripted", self.refusal(nn.Sequential(torch.jit.trace(model, x)), x))
        self.assertRegex(self.refusal(nn.Identity(), x.short()), "at input, .* got torch.int16")
        self.assertIn("expected a torch.nn.Module", self.refusal(model.state_dict(), x))
        self.assertIn("free_axes: expected a list", self.refusal(model, x, free_axes={"input": 1}))
        self.assertIn("tolerance: expected a number", self.refusal(model, x, tolerance="1e-3"))
        self.assertIn("lowerings: expected an op", self.refusal(model, x, lowerings={"aten.sum": sum}))
        with self.assertRaisesRegex(jagrec.Error, "cannot write it: No such file"):
            jagrec.export(model, x, self.folder / "missing" / "model.safetensors")


if __name__ == "__main__":
    unittest.main()
