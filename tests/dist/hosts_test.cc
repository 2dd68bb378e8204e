// Jobs whose ranks are on three hosts, and talk TCP. See on_hosts.

#include <doctest/doctest.h>

#include <csignal>
#include <filesystem>
#include <regex>
#include <string>

#include "tests/examples/dlrm_sandbox.hpp"

using namespace test;

namespace {

struct Hosts : Sandbox {
  /// `meanwhile` runs in the folder. unshare passes on no signal but KILL.
  Outcome run_on_hosts(const std::string& program, const std::string& meanwhile = ":") const {
    return run("TEST_TMPDIR=" + fresh_folder().string() +
               " timeout --signal=KILL 300 tests/dist/on_hosts --meanwhile 'cd " + folder.string() + "; " + meanwhile +
               "' 3 " + program);
  }

  std::string contents(const std::string& name) const { return read_file(folder / name); }
};

const std::string training = " train --data train.tsv --rows 1009 --batch 50 --sharding row --pipeline sparse-dist ";

// mpirun kills the other ranks when one ends. This keeps that from it until all have, so that each must end by itself.
constexpr const char* watched_rank = R"(
log=$BUILD_WORKING_DIRECTORY/rank$PMIX_RANK
trap '' TERM
examples/dlrm_mpi "$@" 2>"$log.err" &
echo $! >"$log.pid"
wait $!
echo $? >"$log.status"
for rank in 0 1 2; do until [[ -s $BUILD_WORKING_DIRECTORY/rank$rank.status ]]; do sleep 0.05; done; done
exit 1
)";

}  // namespace

TEST_CASE_FIXTURE(Hosts, "sharded models match one process over TCP") {
  const Outcome job = run_on_hosts("tests/mpi_rank '--source-file=*sharding_cases*'");
  CHECK_MESSAGE(job.status == 0, job.out, job.err);
  CHECK_MESSAGE(std::regex_search(job.out, std::regex("cases: +[1-9]")), job.out, job.err);
}

TEST_CASE_FIXTURE(Hosts, "a cut link or a killed rank ends the job with a message, and it resumes to the bit") {
  REQUIRE(run("timeout 200 examples/dlrm_mpirun 3" + training + "--epochs 2 --out shared_memory").status == 0);
  write_file(folder / "watched", watched_rank);
  const std::string resumable = training + "--checkpoint saved --checkpoint-every 2 --out model ";
  for (const bool cuts : {true, false}) {
    CAPTURE(cuts);
    REQUIRE(run_command("cd " + folder.string() + " && rm -rf saved model rank?.*").status == 0);
    // mpirun itself would wait for the host that is cut off, so it gets its cable back once the ranks have ended.
    const Outcome job = run_on_hosts("bash " + (folder / "watched").string() + resumable + "--epochs 1000 --timeout 5",
                                     "until [[ -e saved/checkpoint.json ]]; do sleep 0.01; done; " +
                                         std::string(cuts ? "ip link set link1 down" : "kill -KILL $(<rank1.pid)") +
                                         "; until [[ -s rank0.status && -s rank1.status && -s rank2.status ]]; do "
                                         "sleep 0.05; done; ip link set link1 up");
    constexpr int timed_out = 128 + SIGKILL;
    CHECK((job.status != 0 && job.status != timed_out));
    const auto has = [](const std::string& output, const char* pattern) {
      return std::regex_search(output, std::regex(pattern));
    };
    const std::string others = contents("rank0.err") + contents("rank2.err") + job.out + job.err;
    if (cuts) {
      CHECK(has(contents("rank1.err"), "timed out after 5 s of waiting for ranks? [02]"));
      CHECK_MESSAGE(has(others, "timed out after 5 s of waiting for rank"), others);
    } else {
      // Open MPI itself ends a rank that finds a socket closed.
      CHECK_MESSAGE(has(others, "Socket closed|timed out after 5 s"), others);
    }

    const Outcome resumed = run_on_hosts("examples/dlrm_mpi" + resumable + "--epochs 2");
    CHECK_MESSAGE(resumed.err.find("resuming epoch") != std::string::npos, resumed.err);
    CHECK((contents("model") == contents("shared_memory")));
  }
}
