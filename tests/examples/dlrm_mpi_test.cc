// The dlrm program under a real mpirun.

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "tests/examples/dlrm_sandbox.hpp"

using namespace test;

namespace {

struct Job : Sandbox {
  Outcome train_on(int ranks, const std::string& arguments, const std::string& input = "/dev/null") const {
    return run("timeout 200 examples/dlrm_mpirun " + std::to_string(ranks) + " train " + arguments, input);
  }

  std::vector<double> predictions(const std::string& model) const {
    std::istringstream lines(dlrm("predict --data train.tsv --model " + model).out);
    return {std::istream_iterator<double>(lines), {}};
  }

  /// Writes bad.tsv: test.tsv, with a malformed row after the first 500.
  void write_bad_log() const {
    write_file(folder / "bad.tsv", read_file(folder / "test.tsv") + "1\tx" + std::string(38, '\t') + '\n');
  }
};

double largest_difference(const std::vector<double>& a, const std::vector<double>& b) {
  REQUIRE(a.size() == 3000);
  REQUIRE(b.size() == a.size());
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i) largest = std::max(largest, std::abs(a[i] - b[i]));
  return largest;
}

int count_of(const std::string& words, const std::string& output) {
  int count = 0;
  for (auto at = output.find(words); at != std::string::npos; at = output.find(words, at + 1)) ++count;
  return count;
}

}  // namespace

TEST_CASE_FIXTURE(Job, "raw ids get the same rows on any number of ranks, and the job writes deltas") {
  const std::string common = "--data test.tsv --ids raw --rows 101 --optimizer sgd --lr 0.2 --delta-every 3 --deltas ";
  REQUIRE(dlrm("train " + common + "alone").status == 0);
  const Outcome job = train_on(3, common + "together --sharding row --pipeline sparse-dist");
  REQUIRE_MESSAGE(job.status == 0, job.err);
  CHECK(count_files(folder / "together") == 4);
  CHECK(largest_difference(predictions("together"), predictions("alone")) < 1e-6);
}

TEST_CASE_FIXTURE(Job, "every sharding trains the model that one process does, and rank 0 alone reports") {
  // Seven batches of 71 rows, and one of 3, which leaves a fourth rank without any. Sgd, since the other rules turn the
  // rounding of a gradient near 0 into a whole step.
  const std::string common = "--rows 1009 --batch 71 --optimizer sgd --lr 0.2 --test train.tsv --out model ";
  REQUIRE(dlrm("train --data test.tsv --epochs 2 " + common).status == 0);
  const std::vector<double> trained_longer = predictions("model");
  const Outcome alone = dlrm("train --data test.tsv " + common);
  const std::vector<double> expected = predictions("model");
  CHECK(largest_difference(trained_longer, expected) > 1e-2);

  struct Case {
    int ranks;
    std::string options;
    std::string placement;
  };
  for (const Case& each :
       {Case{2, "--sharding table --pipeline compiled", "table_wise"},
        Case{3, "--sharding row --pipeline sparse-dist", "row_wise"}, Case{3, "--sharding column", "column_wise"},
        Case{4, "--sharding replicate --pipeline sparse-dist", "replicated"},
        Case{4, "--pipeline compiled", "table_wise"}}) {
    std::filesystem::remove(folder / "model");
    const Outcome job = train_on(each.ranks, common + "--data - " + each.options, "test.tsv");
    INFO(each.options, "\n", job.err);
    REQUIRE(job.status == 0);
    CHECK(largest_difference(predictions("model"), expected) < 1e-6);
    CHECK(count_of("auc=", job.out) == 1);
    CHECK(std::abs(figure(job.out, "auc") - figure(alone.out, "auc")) < 1.5e-4);  // The last digit may round apart.
    CHECK(count_of(each.placement, job.err) == 26);
    CHECK(count_of("epoch 1: 500 rows", job.err) == 1);
  }
}

TEST_CASE_FIXTURE(Job, "a bad row, option or budget ends the job with its message, and writes no model") {
  write_bad_log();
  check_refused(train_on(3, "--rows 1009 --data bad.tsv --out model"), "bad.tsv: line 501, column 2");
  check_refused(train_on(2, "--data test.tsv --out model --memory-per-rank 100MB"), "nothing fits");
  check_refused(train_on(2, "--data test.tsv --out model --sharding diagonal"), "--sharding");
  CHECK(!std::filesystem::exists(folder / "model"));
}

TEST_CASE_FIXTURE(Job, "a job that is killed while it saves resumes from the last whole checkpoint") {
  const std::string common = "--rows 4001 --batch 50 --sharding row --pipeline sparse-dist ";
  const std::string resumable = common + "--checkpoint saved --checkpoint-every 6 --out model ";
  REQUIRE(train_on(2, common + "--data test.tsv --out unbroken").status == 0);

  // The bad row is in the 11th batch. The pipeline had read 8 when it saved, after step 6.
  write_bad_log();
  check_refused(train_on(2, resumable + "--data bad.tsv"), "line 501");
  const std::string manifest = read_file(folder / "saved/checkpoint.json");

  // Rank 1 has 6.7 MB to write, and the kernel kills it at 4 MiB. MPI's own shared files are made to fit.
  write_file(folder / "limited",
             "[[ $PMIX_RANK == 1 ]] && ulimit -c 0 -f 4096\n"
             "exec env --default-signal=XFSZ examples/dlrm_mpi \"$@\"\n");
  const Outcome killed = run("OMPI_MCA_btl_sm_segment_size=2097152 timeout 200 external/mpi/mpirun_local 2 bash " +
                             (folder / "limited").string() + " train --data test.tsv " + resumable);
  check_refused(killed, "File size limit exceeded");
  const auto is_cut_short = [](const std::filesystem::directory_entry& file) {
    return file.path().extension() == ".partial" && file.file_size() == 4U << 20U;
  };
  CHECK(std::ranges::count_if(std::filesystem::directory_iterator(folder / "saved"), is_cut_short) == 1);
  CHECK(read_file(folder / "saved/checkpoint.json") == manifest);
  CHECK(!std::filesystem::exists(folder / "model"));

  const Outcome resumed = train_on(2, resumable + "--data test.tsv");
  CHECK_MESSAGE(count_of("resuming epoch 1 after row 300", resumed.err) == 1, resumed.err);
  CHECK((read_file(folder / "model") == read_file(folder / "unbroken")));
  CHECK(count_files(folder / "saved") == 3);

  // With nothing left to train, one process only gathers what two wrote.
  REQUIRE(dlrm("train --data test.tsv " + common + "--checkpoint saved --out gathered").status == 0);
  CHECK((read_file(folder / "gathered") == read_file(folder / "unbroken")));
}
