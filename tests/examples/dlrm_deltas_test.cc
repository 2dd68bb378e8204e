// Raw ids and deltas in the dlrm and serve programs, run as their users run them.

#include <doctest/doctest.h>

#include <filesystem>
#include <string>

#include "tests/examples/dlrm_sandbox.hpp"

using namespace test;

namespace {

bool has(const std::string& output, const std::string& words) { return output.find(words) != std::string::npos; }

}  // namespace

TEST_CASE_FIXTURE(Sandbox, "a folder of deltas scores as the model file does, before and after compaction") {
  for (const std::string ids : {"raw", "hashed"}) {
    const std::string training = "--data train.tsv --test test.tsv --out model --ids " + ids;
    const Outcome trained = train(("--delta-every 20 --deltas " + ids).append(" " + training));
    REQUIRE_MESSAGE(trained.status == 0, trained.err);
    CHECK(trained.out == train(training).out);
    CHECK(count_files(folder / ids) == 4);  // The base, and steps 20, 40 and 47.
    const std::string scores = dlrm("predict --data test.tsv --model model").out;
    CHECK(dlrm("predict --data test.tsv --model " + ids).out == scores);
    CHECK(dlrm("compact " + ids).status == 0);
    CHECK(count_files(folder / ids) == 1);
    CHECK(dlrm("predict --data test.tsv --model " + ids).out == scores);
  }
}

TEST_CASE_FIXTURE(Sandbox, "raw ids train alike with any pipeline and threads, and across a restart") {
  std::string unknown_ids;
  SUBCASE("with a shared row") { unknown_ids = "shared-row"; }
  SUBCASE("with zeros") { unknown_ids = "zeros"; }
  const std::string common =
      "--data test.tsv --ids raw --admit-after 2 --eviction least-recent --rows 50 --unknown-ids " + unknown_ids + ' ';
  REQUIRE(dlrm("train " + common + "--epochs 2 --out model").status == 0);
  const std::string resumable = "train " + common + "--checkpoint saved --deltas versions --delta-every 3 ";
  REQUIRE(dlrm(resumable + "--pipeline sparse-dist").status == 0);
  REQUIRE(dlrm(resumable + "--epochs 2 --threads 2 --out resumed").status == 0);
  // With zeros, the file also has this process's counts of bad ids, which are no part of a checkpoint.
  if (unknown_ids != "zeros") CHECK(read_file(folder / "resumed") == read_file(folder / "model"));
  CHECK(dlrm("predict --data test.tsv --model versions").out == dlrm("predict --data test.tsv --model model").out);
}

TEST_CASE_FIXTURE(Sandbox, "flags and folders that cannot work are refused") {
  check_refused(train("--data test.tsv"), "--out");
  check_refused(train("--data test.tsv --out model --delta-every 3"), "--deltas");
  check_refused(train("--data test.tsv --out model --admit-after 2"), "needs --ids raw");
  check_refused(train("--data test.tsv --deltas test.tsv"), "expected --deltas to name a folder");
  REQUIRE(train("--data test.tsv --deltas versions --delta-every 2").status == 0);
  std::filesystem::remove(folder / "versions/delta-000002.safetensors");
  check_refused(dlrm("predict --data test.tsv --model versions"), "delta-000002.safetensors");
  check_refused(run("examples/serve versions soon"), "usage");

  const Outcome served = run("examples/serve versions 0.2");
  CHECK(served.status == 0);
  CHECK(figure(served.out, "version") == 1);
  CHECK(has(served.err, "delta-000002.safetensors"));
}

TEST_CASE_FIXTURE(Sandbox, "serve follows a folder while training writes it") {
  const std::string training = "--data test.tsv --ids raw --deltas versions --delta-every 4";
  REQUIRE(train(training).status == 0);
  // The second training starts when the server has printed its first line.
  const Outcome served = run(
      "examples/serve versions 5 train.tsv | { read -r first; echo $first; BUILD_WORKING_DIRECTORY=" + folder.string() +
      " examples/dlrm train --rows 1009 " + training + "; cat; }");
  CHECK(served.out.starts_with("version=2 lag="));
  CHECK(figure(served.out, "version") == 4);
  CHECK(figure(served.out, "unknown_ids") > 0);
  CHECK(figure(served.out, "requests") > 0);
}
