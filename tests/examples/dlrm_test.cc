// The dlrm program, run as its users run it.

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <regex>
#include <sstream>
#include <string>

#include "tests/examples/dlrm_sandbox.hpp"

using namespace test;

TEST_CASE("alone, it learns a planted signal and prints a short summary that says the data is synthetic") {
  const Outcome outcome = Sandbox().dlrm("");
  CHECK(outcome.status == 0);
  for (const char* words : {"synthetic", "--graph", "same scores"}) CHECK(outcome.out.find(words) != std::string::npos);
  CHECK(std::ranges::count(outcome.out, '\n') <= 12);
  CHECK(figure(outcome.out, "auc") > 0.8);
}

TEST_CASE("--graph adds the whole graph to that summary") {
  const Outcome outcome = Sandbox().dlrm("--graph");
  CHECK(outcome.status == 0);
  for (const char* words : {"embedding_bag_collection", "same scores"})
    CHECK(outcome.out.find(words) != std::string::npos);
}

TEST_CASE_FIXTURE(Sandbox, "predict gives the scores that train reported, and graph shows the preprocessing") {
  const Outcome trained = train("--data train.tsv --test test.tsv --out model");
  REQUIRE(trained.status == 0);
  CHECK(std::regex_match(trained.out, std::regex("auc=0\\.\\d{4} logloss=0\\.\\d{4}\n")));
  CHECK(trained.err.find('\r') == std::string::npos);

  const Outcome predicted = dlrm("predict --model model --data test.tsv");
  CHECK(predicted.err.empty());
  REQUIRE(std::ranges::count(predicted.out, '\n') == 500);
  std::istringstream probabilities(predicted.out);
  std::istringstream rows(read_file(folder / "test.tsv"));
  double loss = 0;
  for (std::string row, line; std::getline(rows, row) && std::getline(probabilities, line);) {
    loss -= std::log(row[0] == '1' ? std::stod(line) : 1 - std::stod(line)) / 500;
  }
  CHECK(std::abs(loss - figure(trained.out, "logloss")) < 1e-4);
  CHECK(dlrm("predict --model model --data - --threads 2", "test.tsv").out == predicted.out);

  const std::string graph = dlrm("graph --model model").out;
  for (const char* op : {" hash_ids ", " log ", " embedding_bag_collection ", " sigmoid "})
    CHECK(graph.find(op) != std::string::npos);
  CHECK(dlrm("predict --model model --data test.tsv >/dev/full").status == 1);
}

TEST_CASE_FIXTURE(
    Sandbox, "the model follows from the data and the settings, and not from threads, the pipeline or the way in") {
  const auto model = [&](const std::string& arguments) {
    REQUIRE(train("--out model " + arguments, "test.tsv").status == 0);
    return read_file(folder / "model");
  };
  const std::string plain = model("--data test.tsv");
  CHECK((model("--data - --threads 2") == plain));
  CHECK((model("--data test.tsv --pipeline sparse-dist") == plain));
  CHECK((model("--data test.tsv --pipeline compiled") == plain));
  for (const std::string setting : {"--seed 1", "--epochs 2", "--batch 10", "--lr 0.1", "--width 4", "--optimizer sgd",
                                    "--optimizer adam", "--optimizer rowwise-adagrad"}) {
    CHECK_MESSAGE((model("--data test.tsv " + setting) != plain), setting);
  }
}

TEST_CASE_FIXTURE(Sandbox, "a bad run says why, and writes no model") {
  write_file(folder / "bad.tsv", read_file(folder / "test.tsv") + "1\tx" + std::string(38, '\t') + '\n');
  write_file(folder / "empty.tsv", "");
  check_refused(train("--data bad.tsv --out model"), "bad.tsv: line 501, column 2");
  check_refused(train("--data bad.tsv --out model --pipeline sparse-dist"), "bad.tsv: line 501, column 2");
  check_refused(train("--data train.tsv --test bad.tsv --out model"), "bad.tsv: line 501, column 2");
  check_refused(train("--data empty.tsv --out model"), "empty.tsv: expected rows");
  check_refused(train("--data absent.tsv --out model"), "absent.tsv: cannot open it");
  check_refused(train("--data - --out model </"), "standard input: cannot read it");
  check_refused(train("--data - --epochs 2 --out model"), "only once");
  check_refused(train("--data train.tsv --out absent/model"), "cannot write in");
  check_refused(train("--data train.tsv --out train.tsv"), "would overwrite");
  check_refused(train("--data train.tsv --out model --batch 0"), "--batch");
  check_refused(train("--data train.tsv --out model --optimizer sgd --lr 1e9"), "finite");
  check_refused(train("--data train.tsv --out model --memory-per-rank 1MB"), "nothing fits in 1000000 bytes");
  check_refused(train("--data train.tsv --out model --checkpoint test.tsv"), "to name a folder");
  check_refused(train("--data train.tsv --out model --checkpoint-every 5"), "requires --checkpoint");
  check_refused(dlrm("predict --model train.tsv --data test.tsv"), "train.tsv: header: expected a safetensors file");
  CHECK(count_files(folder) == 4);
}

TEST_CASE_FIXTURE(Sandbox, "a log that is in doubt names the flag that settles it") {
  const auto row = [](const std::string& count, const std::string& id) {
    return "1\t" + count + std::string(38, '\t') + id + '\n';
  };
  write_file(folder / "plain.tsv", row("1000", "ff"));
  write_file(folder / "doubtful.tsv", row("1.000", "255"));
  const std::string flags = " --decimal-mark comma --id-base decimal";
  REQUIRE(train("--data plain.tsv --out plain").status == 0);
  REQUIRE(train("--data doubtful.tsv --test doubtful.tsv --out model" + flags).status == 0);
  CHECK((read_file(folder / "model") == read_file(folder / "plain")));

  const std::string predict = "predict --model model --data doubtful.tsv";
  check_refused(dlrm(predict), "Set --decimal-mark to point or comma");
  check_refused(dlrm(predict + " --decimal-mark comma"), "Set --id-base to decimal or hexadecimal");
  CHECK(dlrm(predict + flags).out == dlrm("predict --model model --data plain.tsv").out);
}

TEST_CASE_FIXTURE(Sandbox, "a run resumes where its checkpoint ends, and only with the same log and settings") {
  REQUIRE(train("--data test.tsv --epochs 3 --out unbroken").status == 0);
  const std::string resumable = " --checkpoint saved --out model";
  REQUIRE(train("--data test.tsv --epochs 2" + resumable).status == 0);
  check_refused(train("--data test.tsv" + resumable), "expected --epochs 2 or more");
  check_refused(train("--data test.tsv --epochs 3 --batch 50" + resumable), "expected --batch 64");
  check_refused(train("--data test.tsv --epochs 3 --optimizer adam" + resumable), "expected the rules");
  dlrm::write_synthetic_log(folder / "other.tsv", 500, 3);
  check_refused(train("--data other.tsv --epochs 3" + resumable), "first 500 rows differ");

  // The second time, there is nothing left to train.
  for (const std::string epoch : {"2", "3"}) {
    std::filesystem::remove(folder / "model");
    const Outcome resumed = train("--data test.tsv --epochs 3" + resumable);
    CHECK_MESSAGE(resumed.err.starts_with("resuming epoch " + epoch + " after row 500"), resumed.err);
    CHECK((read_file(folder / "model") == read_file(folder / "unbroken")));
  }
}

TEST_CASE_FIXTURE(Sandbox, "every command has help") {
  for (const std::string command : {"", "train", "predict", "graph"}) {
    const Outcome outcome = dlrm(command + " --help");
    CHECK(outcome.status == 0);
    CHECK(outcome.out.find(command.empty() ? "predict" : "MODEL") != std::string::npos);
  }
}

namespace {

std::string recorded(const std::string& name) {
  return std::filesystem::absolute("tests/torchrec/checkpoints/" + name).string();
}

/// The farthest that an imported model's probabilities are from those that TorchRec gave.
double error_of_import(const Sandbox& sandbox, const std::string& arguments, const std::string& answers) {
  const Outcome imported = sandbox.dlrm("import --out model --checkpoint " + arguments);
  REQUIRE_MESSAGE(imported.status == 0, imported.err);
  const std::string predicted = sandbox.dlrm("predict --model model --data " + recorded("rows.tsv")).out;
  REQUIRE(std::ranges::count(predicted, '\n') == 32);
  std::istringstream ours(predicted);
  std::istringstream theirs(read_file(recorded(answers)));
  double error = 0;
  for (int row = 0; row < 32; ++row) {
    double our = 0;
    double their = 0;
    REQUIRE((ours >> our && theirs >> their));
    error = std::max(error, std::abs(our - their));
  }
  return error;
}

}  // namespace

TEST_CASE_FIXTURE(Sandbox, "an imported DLRM or DLRM_DCN, whole or in shards, gives TorchRec's probabilities") {
  CHECK(error_of_import(*this, recorded("dcn.safetensors") + " --dense-shift 1", "dcn.txt") < 1e-6);
  CHECK(error_of_import(*this, recorded("dcn.safetensors"), "dcn.txt") > 1e-3);
  CHECK(error_of_import(*this, recorded("dlrm.safetensors"), "dlrm.txt") < 1e-6);
  const std::string whole = read_file(folder / "model");
  CHECK(error_of_import(*this, recorded("sharded"), "dlrm.txt") < 1e-6);
  CHECK(read_file(folder / "model") == whole);
}

TEST_CASE_FIXTURE(Sandbox, "import stores tables in the format asked for, and fewer bits stray further") {
  double previous = 1e-6;
  for (const std::string dtype : {"fp16", "bf16", "int8", "int4"}) {
    const double error = error_of_import(*this, recorded("dlrm.safetensors") + " --dtype " + dtype, "dlrm.txt");
    CHECK(error < (dtype == "int4" ? 0.1 : 0.01));
    CHECK(error > previous);
    if (dtype != "bf16") previous = error;  // It has about the precision of int8.
    CHECK(read_file(folder / "model").find("\\\"data_type\\\":\\\"" + dtype) != std::string::npos);
  }
}

TEST_CASE_FIXTURE(Sandbox, "import stores the linear layers in the format asked for") {
  for (const std::string dtype : {"bf16", "int8"}) {
    const double error = error_of_import(*this, recorded("dlrm.safetensors") + " --dense-dtype " + dtype, "dlrm.txt");
    CHECK(error > 1e-6);
    // PyTorch's `quantize_dynamic`, with a scale for each output, strays by 0.0154 on these rows.
    CHECK(error < (dtype == "int8" ? 0.015 : 0.005));
    CHECK(read_file(folder / "model").find(dtype == "int8" ? "\"I8\"" : "\"BF16\"") != std::string::npos);
  }
}

TEST_CASE_FIXTURE(Sandbox, "import takes a DLRM that TorchRec has quantized, if it is told the format") {
  CHECK(error_of_import(*this, recorded("int8.safetensors") + " --dtype int8", "int8.txt") < 1e-6);
  check_refused(dlrm("import --out model --checkpoint " + recorded("int8.safetensors")),
                "give their format with --dtype");
  check_refused(dlrm("import --out model --dtype fp16 --checkpoint " + recorded("int8.safetensors")), "rows in int8");
  CHECK(error_of_import(*this, recorded("int8.safetensors") + " --dtype int8 --layout torchrec", "int8.txt") < 1e-6);
}

TEST_CASE_FIXTURE(Sandbox, "import names the tensor that is missing, left over or misshapen, and writes nothing") {
  const auto edited = [&](const std::string& from, const std::string& to) {
    std::string bytes = read_file(recorded("dlrm.safetensors"));
    write_file(folder / "edited", bytes.replace(bytes.find(from), from.size(), to));
    return dlrm("import --checkpoint edited --out model");
  };
  check_refused(edited("t_cat_25", "t_cat_26"), "t_cat_25.weight: expected this tensor");
  check_refused(edited("t_cat_0.", "t_hat_0."),
                "t_cat_0.weight: expected this tensor, got a state dict without it, which has");
  check_refused(edited("_mlp.1._linear.weight", "_mlp.1._linear.height"),
                "_mlp.1._linear.weight: expected this tensor");
  check_refused(edited("over_arch.model.1.bias", "over_arch.model.1.gain"), "model.1.gain: the model has no such");
  check_refused(edited("[6,13]", "[13,6]"), "edited: load_state_dict: dense_arch.model._mlp.0._linear.");
  check_refused(
      dlrm("import --out model --checkpoint " + recorded("sharded/shard-00002-model-00001-of-00001.safetensors")),
      "t_cat_0.weight");
  check_refused(edited(R"(t_cat_0.weight":{"dtype":"F32")", R"(t_cat_0.weight":{"dtype":"U32")"),
                "t_cat_0.weight: expected floats or quantized bytes, got U32[3, 4]");
  std::string diverged = read_file(recorded("dlrm.safetensors"));
  write_file(folder / "edited", diverged.replace(diverged.size() - 4, 4, "\xFF\xFF\xFF\x7F"));
  check_refused(dlrm("import --checkpoint edited --out model"), "t_cat_9.weight: expected finite weights, got a NaN");
  check_refused(dlrm("import --checkpoint train.tsv --out model"), "train.tsv: header: expected a safetensors file");
  check_refused(dlrm("import --checkpoint edited --out edited"), "--out would overwrite");
  check_refused(dlrm("import --checkpoint edited --out model --dense-shift nan"), "--dense-shift");
  CHECK(!std::filesystem::exists(folder / "model"));
}

TEST_CASE_FIXTURE(Sandbox, "serve reports its latency, on a model of its own or an imported one") {
  REQUIRE(dlrm("import --out model --checkpoint " + recorded("dcn.safetensors")).status == 0);
  for (const std::string model : {"", " model"}) {
    const Outcome served = run("examples/serve" + model);
    REQUIRE_MESSAGE(served.status == 0, served.err);
    CHECK(figure(served.out, "p50") > 0);
    CHECK(figure(served.out, "p99") >= figure(served.out, "p50"));
  }
  check_refused(run("examples/serve train.tsv"), "train.tsv");
}
