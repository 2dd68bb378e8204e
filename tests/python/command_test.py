"""The jagrec command."""

import contextlib
import io
import shutil
import tempfile
import unittest
import unittest.mock
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors
import safetensors.numpy

import jagrec
from jagrec._command import main
from served_models import DLRM, EVERY_OP, Nested, Ranker, exported, ranker_request


def ranker_table(samples):
    dense, ids, country = ranker_request(samples)
    columns = {key: [bag.tolist() for bag in bags.to_dense()] for key, bags in ids.to_dict().items()}
    return pa.table({"row": range(samples), "dense": dense.tolist(), "Country": country.numpy(), **columns})


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def run_command(self, *arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main([str(argument) for argument in arguments])
        return status, out.getvalue(), err.getvalue()

    def output_of(self, *arguments):
        status, out, err = self.run_command(*arguments)
        self.assertEqual(status, 0, err)
        return out

    def assert_fails(self, words, *arguments):
        status, _, err = self.run_command(*arguments)
        self.assertEqual((status, len(err.splitlines())), (1, 1), err)
        self.assertIn(words, err)

    def write(self, table):
        pq.write_table(table, self.folder / "data.parquet", row_group_size=7)
        return self.folder / "data.parquet"


class ModelTest(Case):
    def test_inspect_prints_a_summary_and_on_request_the_graph(self):
        summary = self.output_of("inspect", exported(Ranker)[1])
        for words in ("a reference request", "args.ids: KeyedJaggedTensor", "result.click: float32"):
            self.assertIn(words, summary)
        self.assertRegex(summary, r"bags.embedding_bags.users.weight +300 +16 +fp32 +19.2 kB +user")
        self.assertNotIn("sigmoid", summary)
        self.assertIn("sigmoid", self.output_of("inspect", DLRM, "--graph", "--picture", self.folder / "graph.dot"))
        self.assertIn("digraph", (self.folder / "graph.dot").read_text())
        self.assert_fails("ends in .dot or .svg", "inspect", DLRM, "--picture", self.folder / "graph.png")
        with unittest.mock.patch.dict("os.environ", PATH=str(self.folder)):
            self.assert_fails("needs Graphviz", "inspect", DLRM, "--picture", self.folder / "graph.svg")

    def test_verify_finds_damage_and_other_scores(self):
        source, path = exported(Ranker)[1], self.folder / "model.safetensors"
        self.assertIn("the checksums match, and the reference", self.output_of("verify", source))
        self.assertIn("no checksums; it has no reference request", self.output_of("verify", DLRM))
        contents = bytearray(source.read_bytes())
        contents[-20_000] ^= 1
        path.write_bytes(contents)
        self.assert_fails("the file is damaged", "verify", path)

        with safetensors.safe_open(source, "np") as file:
            metadata = {name: text for name, text in file.metadata().items() if "checksum" not in name}
        weights = safetensors.numpy.load_file(source)
        safetensors.numpy.save_file({**weights, "top.bias": weights["top.bias"] + 0.1}, path, metadata)
        self.assert_fails("result.click: expected a difference of at most 1e-05", "verify", path)
        self.assertIn("differ by at most 0.00", self.output_of("verify", path, "--tolerance", "0.1"))
        self.assert_fails("No such file", "verify", self.folder / "absent")

    def test_quantize_reports_what_changed(self):
        source, path = exported(Ranker)[1], self.folder / "model.safetensors"
        report = self.output_of("quantize", source, path, "--tables", "users=int4", "--tables", "goods=int8")
        self.assertRegex(report, r"converted 2 tables.*\n.*scores changed by at most")
        self.assertRegex(self.output_of("inspect", path), r"users.weight +300 +16 +int4")
        self.assertIn("differ by at most 0\n", self.output_of("verify", path))
        self.assert_fails("got int8 and int4", "quantize", source, path, "--tables", "int8", "--tables", "int4")

    def test_bench_times_data_the_reference_or_random_requests(self):
        path = exported(Ranker)[1]
        for words, arguments in [
            ("the reference request: batch", [path]),
            ("the reference request: batch 33, 2 threads", [path, "--batch", 33, "--threads", 2]),
            ("data.parquet: batch 8", [path, "--data", self.write(ranker_table(20)), "--batch", 8]),
            ("one id in each bag: batch 5", [DLRM, "--batch", 5]),
        ]:
            report = self.output_of("bench", *arguments, "--seconds", 0.01)
            self.assertIn(words, report)
            self.assertRegex(report, r"p50 [\d.,]+ us, p99 [\d.,]+ us")
            self.assertRegex(report, r"\d+ +embedding_bag_collection +float32\[\d+, \d+\] +[\d.,]+ +\d+%")


class ScoreTest(Case):
    def test_scores_parquet_and_arrow_in_batches(self):
        model, path = exported(Ranker)
        table, expected = ranker_table(20), model(*ranker_request(20))
        for name, make_writer in [("file", pa.ipc.new_file), ("stream", pa.ipc.new_stream)]:
            with make_writer(self.folder / name, table.schema) as writer:
                writer.write_table(table, max_chunksize=9)
        for data, output in [(self.write(table), "a.parquet"), ("file", "b.arrow"), ("stream", "c.parquet")]:
            output = self.folder / output
            report = self.output_of("score", path, self.folder / data, output, "--keep", "row", "--batch", 4)
            self.assertIn("wrote 20 rows", report)
            scores = pq.read_table(output) if output.suffix == ".parquet" else pa.ipc.open_file(output).read_all()
            self.assertEqual(scores.column_names, ["row", "click", "embedding"])
            self.assertEqual(scores["row"].to_pylist(), list(range(20)))
            np.testing.assert_allclose(scores["click"], expected.click.detach()[:, 0], atol=1e-5)
            np.testing.assert_allclose(scores["embedding"].to_pylist(), expected.embedding.detach(), atol=1e-5)
        self.output_of("score", path, self.write(table.slice(0, 0)), output)
        self.assertEqual(pq.read_table(output).shape, (0, 2))

    def test_reads_a_folder_in_order_and_a_key_from_another_column(self):
        model, path = exported(Ranker)
        table = ranker_table(20).rename_columns({"user": "member"})
        (self.folder / "days").mkdir()
        (self.folder / "days" / "_SUCCESS").touch()
        for day in (2, 0, 1):
            pq.write_table(table.slice(7 * day, 7), self.folder / "days" / f"part-{day}.parquet")
        arguments = ("score", path, self.folder / "days", self.folder / "scores.parquet")
        self.assert_fails("pass --input user=COLUMN", *arguments)
        self.output_of(*arguments, "--input", "user=member")
        expected = model(*ranker_request(20)).click.detach()[:, 0]
        np.testing.assert_allclose(pq.read_table(arguments[-1])["click"], expected, atol=1e-5)

    def test_makes_a_tensor_of_several_columns(self):
        counts = np.arange(39).reshape(3, 13)
        ids = {f"cat_{i}": [i, 5, 10**12] for i in range(26)}
        data = self.write(pa.table({**{f"int_{i}": counts[:, i] for i in range(13)}, **ids}))
        output = self.folder / "scores.parquet"
        self.output_of("score", DLRM, data, output, "--input", "args.0=int_0,int_[1-9],int_1?")
        np.testing.assert_array_equal(pq.read_table(output)["score"], jagrec.load(DLRM)(counts, ids))
        self.assert_fails("got 2 numbers from int_0, int_1", "score", DLRM, data, output, "--input", "0=int_0,int_1")
        self.assert_fails("or one of the inputs [args.0]", "score", DLRM, data, output, "--input", "dense=int_0")

    def test_reads_bools_and_nested_lists_and_needs_no_column_that_is_not_read(self):
        columns = {
            "counts": [[[1], [2]]],
            "extras.pair.0": [[1, 1]],
            "extras.pair.1": [[0.5, 0]],
            "mask": [[True, False]],
        }
        self.output_of("score", exported(Nested)[1], self.write(pa.table(columns)), self.folder / "out.parquet")
        self.assertEqual(pq.read_table(self.folder / "out.parquet")["total"].to_pylist(), [[3.5, 0]])

    def test_refuses_an_output_whose_rows_are_not_the_samples(self):
        table = pa.table({"args.0": [[1, 2]], "a": [1], "b": [2], "a_weights": [0.5], "b_weights": [2]})
        data = self.write(table)
        self.assert_fails(
            f"{data}: expected the model to give a row", "score", EVERY_OP, data, self.folder / "out.arrow"
        )

    def test_names_what_is_wrong_and_leaves_the_old_output(self):
        path, output = exported(Ranker)[1], self.folder / "scores.parquet"
        output.write_text("old")
        table = ranker_table(20)

        def with_value(name, row, value):
            values = table[name].to_pylist()
            values[row] = value
            return table.drop_columns(name).append_column(name, pa.array(values))

        for words, bad in [
            ("expected the columns dense, user, item; have row, Country", table.select(["row", "Country"])),
            ("data.parquet: row 13: ", with_value("item", 13, [5, 200])),
            ('row 17: column "Country": expected a length of 1, got a null', with_value("Country", 17, None)),
            ('row 0: column "dense": expected a length of 3, got 2', with_value("dense", 0, [1, 2])),
            ('parquet: Arrow: column "user"', table.drop_columns("user").append_column("user", pa.array(["x"] * 20))),
            ('expected one column "country"', table.append_column("COUNTRY", table["Country"])),
        ]:
            with self.subTest(words):
                self.assert_fails(words, "score", path, self.write(bad), output, "--batch", 8)
        data = self.write(table)
        self.assert_fails("expected the columns label", "score", path, data, output, "--keep", "label")
        self.assert_fails("a file of its own", "score", path, data, data)
        self.assert_fails("ends in .parquet or .arrow", "score", path, data, self.folder / "scores.csv")
        self.assert_fails("expected a Parquet or Arrow IPC file", "score", path, path, output)
        data.write_bytes(data.read_bytes()[:-10])
        self.assert_fails("data.parquet: ", "score", path, data, output)
        self.assertEqual(output.read_text(), "old")
        self.assertEqual(sorted(self.folder.iterdir()), [data, output])


if __name__ == "__main__":
    unittest.main()
