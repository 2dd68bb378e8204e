"""jagrec.load, what a Program takes and gives, and jagrec.quantize."""

import collections
import concurrent.futures
import math
import pickle
import shutil
import sys
import tempfile
import threading
import types
import unittest
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch
import torchrec

import jagrec
from jagrec import _arrays, _arrow, _files
from jagrec._compare import compare
from served_models import DLRM, EVERY_OP, Batch, Nested, Ranker, Scores, exported, nested_request, ranker_request


class OnlyDLPack:
    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


def bags_of(ids):
    return {key: [bag.tolist() for bag in bags.to_dense()] for key, bags in ids.to_dict().items()}


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def assert_same(self, actual, expected, tolerance=1e-5):
        self.assertLessEqual(compare(actual, expected), tolerance)

    def assert_error(self, words, action, *args, **kwargs):
        with self.assertRaises(jagrec.Error) as caught:
            action(*args, **kwargs)
        self.assertIn(words, str(caught.exception))
        return caught.exception


class RankerTest(Case):
    @classmethod
    def setUpClass(cls):
        cls.model, cls.path = exported(Ranker)
        cls.program = jagrec.load(cls.path)
        cls.dense, cls.ids, cls.country = ranker_request(5, seed=1)
        cls.expected = cls.model(*ranker_request(5, seed=1))

    def test_takes_the_models_own_arguments_and_gives_its_structure(self):
        for samples in (0, 1, 7):
            result = self.program(*ranker_request(samples))
            self.assertEqual(result._fields, ("click", "embedding"))
            self.assertEqual(compare(pickle.loads(pickle.dumps(result)), result), 0)
            self.assertIs(type(result.click), np.ndarray)
            self.assertEqual(result.click.shape, (samples, 1))
        self.assert_same(self.program(self.dense, country=self.country, ids=self.ids), self.expected)
        self.assertGreater(compare(self.program(self.dense + 1, self.ids, self.country), self.expected), 1e-4)

    def test_says_what_it_takes_and_gives(self):
        self.assertEqual([port.name for port in self.program.inputs], ["args.dense", "args.ids", "args.country"])
        self.assertEqual([port.name for port in self.program.outputs], ["result.click", "result.embedding"])
        dense, ids, _ = self.program.inputs
        self.assertEqual((dense.kind, dense.dtype, dense.shape[1]), ("tensor", "float32", 3))
        self.assertEqual((ids.kind, ids.required_keys), ("KeyedJaggedTensor", ("user", "item")))

    def test_takes_a_tensor_in_any_form(self):
        rows = self.dense.numpy()
        unaligned = np.zeros(rows.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(rows.shape)
        unaligned[:] = rows
        forms = [
            rows.astype(">f8"),
            np.asfortranarray(rows),
            unaligned,
            rows.tolist(),
            self.dense.T.contiguous().T.requires_grad_(),
            OnlyDLPack(self.dense),
            pa.FixedSizeListArray.from_arrays(rows.ravel(), 3),
            pa.chunked_array([rows[:2].tolist(), rows[2:].tolist()]),
            pa.table({"other": ["x"] * 5, "DENSE": rows.tolist()}),
            pa.record_batch({name: rows[:, i] for i, name in enumerate("abc")}),
        ]
        for dense in forms:
            with self.subTest(type(dense)):
                self.assert_same(self.program(dense, self.ids, self.country), self.expected)
        for country in (self.country.int(), self.country.numpy().astype(np.uint64), pa.array(self.country.tolist())):
            self.assert_same(self.program(self.dense, self.ids, country), self.expected)
        rounded = self.dense.bfloat16()
        for dense in (rounded, OnlyDLPack(rounded)):
            self.assert_same(
                self.program(dense, self.ids, self.country), self.model(rounded.float(), self.ids, self.country)
            )

    def test_takes_a_keyed_batch_in_any_form(self):
        bags = bags_of(self.ids)
        table = pa.table({"extra": ["x"] * 5, "item": bags["item"], "user": [bag or None for bag in bags["user"]]})
        forms = [
            self.ids.permute([1, 0]),
            jagrec.KeyedJaggedTensor(["user", "item"], self.ids.values(), offsets=self.ids.offsets().int()),
            jagrec.KeyedJaggedTensor.from_lengths_sync(
                ["user", "item"], self.ids.values().tolist(), self.ids.lengths()
            ),
            self.ids.to_dict(),
            {**bags, "extra": "is not read"},
            {"user": [np.array(bag) for bag in bags["user"]], "item": table["item"]},
            table,
            pa.concat_tables([table, table]).combine_chunks().slice(5).to_batches()[0],
            pa.concat_tables([table.slice(0, 2), table.slice(2)]),
        ]
        for ids in forms:
            with self.subTest(type(ids)):
                self.assert_same(self.program(self.dense, ids, self.country), self.expected)
        self.assert_same(
            self.program(self.dense[:2], {"user": [1, 2], "item": np.array([[3, 4], [5, 6]])}, [0, 1]),
            self.program(self.dense[:2], {"user": [[1], [2]], "item": [[3, 4], [5, 6]]}, [0, 1]),
        )

    def test_takes_a_variable_batch_whose_inverse_indices_have_another_order(self):
        inverse = (["item", "user"], torch.tensor([[2, 0, 1], [0, 0, 0]]))
        for kind in (torchrec.KeyedJaggedTensor, jagrec.KeyedJaggedTensor):
            ids = kind(
                ["user", "item"],
                torch.tensor([7, 1, 2, 3]),
                lengths=torch.tensor([1, 2, 0, 1]),
                stride_per_key_per_rank=[[1], [3]],
                inverse_indices=inverse,
            )
            expanded = {"user": [[7]] * 3, "item": [[3], [1, 2], []]}
            self.assert_same(
                self.program(self.dense[:3], ids, [0] * 3), self.program(self.dense[:3], expanded, [0] * 3)
            )

    def test_leaves_torchrecs_objects_as_they_were(self):
        dense, ids, country = ranker_request(3)
        before = dict(vars(ids))
        self.program(dense, ids, country)
        self.assertEqual(vars(ids).keys(), before.keys())
        self.assertTrue(all(vars(ids)[name] is value for name, value in before.items()))

    def test_copies_no_input_that_fits(self):
        self.assertEqual(_arrays.as_array(self.dense, _arrays.FLOAT32).ctypes.data, self.dense.data_ptr())
        self.assertEqual(_arrays.as_array(OnlyDLPack(self.dense), _arrays.FLOAT32).ctypes.data, self.dense.data_ptr())
        column = pa.FixedSizeListArray.from_arrays(self.dense.numpy().ravel(), 3)
        self.assertEqual(_arrow.read_input(column, self.program.inputs[0]).ctypes.data, self.dense.data_ptr())

    def test_refuses_a_bad_request_by_name_and_goes_on(self):
        dense, ids, country = self.dense, self.ids, self.country
        bags = bags_of(ids)
        unsorted = jagrec.KeyedJaggedTensor(["user", "item"], [1, 2], offsets=[0, 2, 1, *[2] * 8])
        for words, args in [
            ("at args.country, expected a tensor, got none", (dense, ids)),
            ("at most 3 arguments (dense, ids, country), got 4", (dense, ids, country, 1)),
            ("at args.dense, expected a tensor, got a KeyedJaggedTensor", (ids, dense, country)),
            ("at args.dense, dimension 1", (dense[:, :2], ids, country)),
            ("at args.dense, expected an array of numbers", ([[1], [2, 3]], ids, country)),
            ("at args.dense, expected an array of numbers, got str", ("dense", ids, country)),
            ("float32 can hold, got 1e+300", (np.full((5, 3), 1e300), ids, country)),
            ("row 1: expected a length of 3, got a null", (pa.array([[1, 2, 3], None]), ids, country)),
            ("row 0: expected numbers, got a null", (pa.array([[1, None, 3]]), ids, country)),
            ("at args.country, expected int64, got float32", (dense, ids, country.float())),
            ("int64 can hold, got 9223372036854775808", (dense, ids, np.full(5, 2**63, np.uint64))),
            (
                "at args.ids, expected a KeyedJaggedTensor, a dict or an Arrow table, got Tensor",
                (dense, dense, country),
            ),
            ("expected the keys ['item']", (dense, {"user": bags["user"]}, country)),
            ("expected the columns user, item; have x", (dense, pa.table({"x": [1]}), country)),
            ("expected as many bags for each key", (dense, {**bags, "item": [[1]]}, country)),
            ('key "item": expected int64, got float64', (dense, {**bags, "item": [[1.5]] * 5}, country)),
            ("offsets", (dense, unsorted, country)),
            ("200", (dense, {**bags, "item": [[200]] * 5}, country)),
        ]:
            with self.subTest(words):
                self.assertEqual(self.assert_error(words, self.program, *args).kind, "bad_request")
        self.assert_error("got the keyword other", self.program, dense, ids, other=country)
        self.assert_error("got dense again", self.program, dense, ids, country, dense=dense)
        self.assert_same(self.program(dense, ids, country), self.expected)

    def test_threads_share_a_program_and_keep_their_results(self):
        requests = [ranker_request(1 + seed % 9, seed) for seed in range(24)]
        program = jagrec.load(self.path, threads=2, copy_weights=False)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda request: program(*request), requests * 5))
        for result, request in zip(results, requests * 5, strict=True):
            self.assert_same(result, self.program(*request), tolerance=0)

    def test_releases_the_gil(self):
        dense, ids, country = ranker_request(20_000)
        request = (
            dense.numpy(),
            jagrec.KeyedJaggedTensor(ids.keys(), ids.values(), offsets=ids.offsets()),
            country.numpy(),
        )
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(100)  # So that this thread runs only if the other lets go.
        stop = threading.Event()
        calls = []

        def score():
            while len(calls) < 200 and not stop.is_set():
                calls.append(self.program(*request).click[0])

        thread = threading.Thread(target=score)
        thread.start()
        stop.set()
        thread.join()
        self.assertLess(len(calls), 200)


class StructureTest(Case):
    @classmethod
    def setUpClass(cls):
        cls.model, path = exported(Nested)
        cls.program = jagrec.load(path)

    def test_keeps_nested_containers_and_gives_bfloat16_as_float32(self):
        result = self.program(*nested_request(3))
        self.assert_same(result, self.model(*nested_request(3)))
        self.assertEqual([type(result), type(result["parts"]), type(result["parts"][1])], [dict, list, tuple])
        self.assertEqual(result["parts"][1][0].dtype, np.float32)

    def test_a_record_may_be_a_tuple_a_mapping_or_any_object_and_lack_what_is_not_read(self):
        batch, extras, mask, *_ = nested_request(3)
        for record in [
            (batch.counts, batch.labels),
            {"counts": batch.counts},
            types.SimpleNamespace(counts=batch.counts),
        ]:
            self.assert_same(self.program(record, extras, mask), self.model(*nested_request(3)))
        self.assert_error("at args.batch.counts, expected a tensor", self.program, {}, extras, mask)
        self.assert_error("at args.batch, expected a dict or an object with counts", self.program, 1, extras, mask)
        self.assert_error("expected a list of 2, got list of 1", self.program, batch, {"pair": [mask]}, mask)

    def test_what_was_fixed_at_export_must_be_the_same(self):
        batch, extras, mask, *_ = nested_request(3)
        self.assert_error("at args.scale, expected 3, which was fixed", self.program, batch, extras, mask, 4)
        self.assert_error("at args.absent, expected None", self.program, batch, extras, mask, absent=mask)
        self.assert_error("bool can hold, got 2", self.program, batch, extras, mask * 2)

    def test_an_input_that_is_passed_on_comes_back_as_a_copy(self):
        batch, *rest = nested_request(3)
        self.program(batch, *rest)["parts"][0][:] = -1
        self.assertEqual(batch.counts.min(), 0)


class FileTest(Case):
    def test_a_file_from_cpp_takes_weights_and_gives_sparse_types(self):
        program = jagrec.load(EVERY_OP)
        dense = [[0.5, 1], [2, 3]]
        ids = jagrec.KeyedJaggedTensor(["a", "b"], [1, 2, 3, 4, 5], [0.5, 2, 1, 3, 4], lengths=[2, 1, 0, 2])
        result = program(dense, ids)
        self.assertEqual([bag.tolist() for bag in result[0][2].to_dense()], [[], [4, 5], [1, 2], [3]])
        self.assertEqual(result[1][3]["a"].to_padded_dense(padding_value=-1).tolist(), [[1, 2], [3, -1]])
        self.assertEqual(result[1][3]["b"].weights().tolist(), [3, 4])
        columns = {"a": [[1, 2], [3]], "b": [[], [4, 5]], "a_weights": [[0.5, 2], [1]], "b_weights": [[], [3, 4]]}
        self.assert_same(program(dense, pa.table(columns)), result, tolerance=0)
        short = pa.table({**columns, "b_weights": [[], [3.0]]})
        self.assert_error('column "b_weights": row 1: expected 2 weights, got 1', program, dense, short)
        self.assert_error("expected arguments by position", program, dense, ids=ids)

    def test_a_bad_file_is_an_error_that_survives_pickling(self):
        path = self.folder / "model.pt2"
        for contents in (b"", b"PK\3\4 and no more", DLRM.read_bytes()[:-100]):
            path.write_bytes(contents)
            error = self.assert_error(str(path), jagrec.load, path)
            self.assertEqual(pickle.loads(pickle.dumps(error)).kind, "bad_file")
        self.assert_error("No such file", jagrec.load, self.folder / "absent")
        self.assert_error("expected 1 or more threads", jagrec.load, DLRM, threads=0)

    def test_an_archive_is_known_by_its_contents(self):
        model, path = torch.nn.Linear(3, 2), self.folder / "linear"
        with open(path, "wb") as file:
            torch.export.save(torch.export.export(model, (torch.ones(4, 3),)), file)
        rows = torch.rand(4, 3)
        self.assert_same(jagrec.load(path)(rows), model(rows))
        jagrec.quantize(path, path)
        self.assertFalse(_files.is_archive(path))
        self.assert_same(jagrec.load(path)(rows), model(rows))

    def test_weights_are_streamed_and_their_size_is_checked(self):
        model, path = _files.open_model(DLRM), self.folder / "model.safetensors"
        weights = safetensors.numpy.load_file(DLRM)

        def chunks(name):
            return np.array_split(weights[name].reshape(-1).view(np.uint8), 3)

        _files.save(model, self.folder / "whole.safetensors")
        _files.save(model, path, chunks=chunks)
        self.assert_error("bytes, got", _files.save, model, path, chunks=lambda name: chunks(name)[1:])
        self.assert_error("or more", _files.save, model, path, chunks=lambda name: chunks(name) * 2)
        self.assertRaises(KeyError, _files.save, model, path, chunks=lambda name: chunks("other"))
        self.assertEqual(path.read_bytes(), (self.folder / "whole.safetensors").read_bytes())
        self.assertEqual(len(list(self.folder.iterdir())), 2)


class QuantizeTest(Case):
    def test_converts_every_table_that_only_lookups_read(self):
        model, source = exported(Ranker)
        target = self.folder / "small.safetensors"
        report = jagrec.quantize(source, target, tables="int8")
        converted = ["bags.embedding_bags.users.weight", "bags.embedding_bags.goods.weight", "countries.weight"]
        self.assertEqual(report.converted, dict.fromkeys(converted, "int8"))
        self.assertRegex(str(report), r"left tied.weight as it was: the op \S+ also reads it")
        self.assertLess(target.stat().st_size, source.stat().st_size - 550 * (64 - 20) + 1000)
        self.assertTrue(1e-5 < report.score_change < 0.02)
        self.assert_same(jagrec.load(target)(*ranker_request(9)), model(*ranker_request(9)), tolerance=0.02)
        self.assertEqual(jagrec.load(target)._runner.verify(target, 0), 0)

    def test_chooses_by_name_or_path_and_may_replace_its_source(self):
        path = shutil.copy(exported(Ranker)[1], self.folder)
        report = jagrec.quantize(path, path, {"users": "int4", "countries": "fp16"})
        self.assertEqual(report.converted, {"bags.embedding_bags.users.weight": "int4", "countries.weight": "fp16"})
        report = jagrec.quantize(path, path, {"bags.embedding_bags.users.weight": "int8"})
        self.assertEqual(list(report.left_alone.values()), ["int8 is no smaller than int4"])
        before = Path(path).read_bytes()
        self.assertEqual(jagrec.quantize(path, path, dense="fp32").score_change, 0)
        self.assert_error("got ['other']; have", jagrec.quantize, path, path, {"other": "int8"})
        self.assert_error("got 'int3'", jagrec.quantize, path, path, "int3")
        self.assert_error("among int8, bf16, fp32, got 'int4'", jagrec.quantize, path, path, dense="int4")
        self.assertEqual(Path(path).read_bytes(), before)


class CompareTest(unittest.TestCase):
    def test_gives_the_largest_relative_difference(self):
        self.assertEqual(compare({"a": [np.float32([1, 5])]}, {"a": [torch.tensor([1.0, 3]).double()]}), 0.5)
        self.assertEqual(compare(np.array([math.nan, -math.inf]), torch.tensor([math.nan, -math.inf])), 0)
        record = collections.namedtuple("Record", ["labels", "counts"])
        self.assertEqual(compare(record(np.int32([1]), np.ones(2)), Batch(torch.ones(2), torch.tensor([1]))), 0)
        ours = jagrec.KeyedTensor.from_tensor_list(["a", "b"], [[[1.0]], [[2.0, 5.0]]])
        self.assertEqual(ours["b"].tolist(), [[2, 5]])
        self.assertEqual(compare(ours, torchrec.KeyedTensor(["a", "b"], [1, 2], torch.tensor([[1.0, 2, 3]]))), 0.5)

    def test_is_infinite_for_any_other_difference(self):
        one = np.ones(1)
        for actual, expected in [
            (one, np.ones((1, 1))),
            (one, one * math.nan),
            (one * math.inf, one),
            (np.array([10**9]), np.array([10**9 + 1])),
            (one, np.array([1])),
            (one, None),
            (one, [1.0]),
            ((one,), (one, one)),
            ({"a": one}, {"b": one}),
            (Scores(one, one), Batch(one, one)),
            (jagrec.JaggedTensor(one, lengths=[1, 0]), jagrec.JaggedTensor(one, lengths=[0, 1])),
            (jagrec.KeyedJaggedTensor(["a"], one, lengths=[1]), jagrec.KeyedJaggedTensor(["b"], one, lengths=[1])),
        ]:
            with self.subTest(actual=actual, expected=expected):
                self.assertEqual(compare(actual, expected), math.inf)


if __name__ == "__main__":
    unittest.main()
