// Jobs of mpi_rank.cc under a real mpirun.

#include <doctest/doctest.h>

#include <regex>
#include <string>

#include "tests/support/files.hpp"

using namespace test;

namespace {

Outcome run_job(int ranks, const std::string& filter) {
  return run_command("TEST_TMPDIR=" + fresh_folder().string() + " timeout 300 external/mpi/mpirun_local " +
                     std::to_string(ranks) + " tests/mpi_rank " + filter);
}

auto count_matches(const std::string& output, const std::string& pattern) {
  const std::regex expression(pattern);
  return std::distance(std::sregex_iterator(output.begin(), output.end(), expression), {});
}

void check_passes(int ranks, const std::string& filter, int cases) {
  const Outcome job = run_job(ranks, filter);
  INFO(job.out, job.err);
  CHECK(job.status == 0);
  CHECK(count_matches(job.out, "cases: +" + std::to_string(cases) + " \\| +" + std::to_string(cases) + " passed") ==
        ranks);
}

void check_fails(const std::string& name, const std::string& pattern, int times) {
  const Outcome job = run_job(3, "'--test-case=" + name + "'");
  INFO(job.out, job.err);
  constexpr int timed_out = 124;
  CHECK(job.status != 0);
  CHECK(job.status != timed_out);
  CHECK(count_matches(job.out + job.err, pattern) >= times);
}

}  // namespace

TEST_CASE("on 2, 3 and 4 processes, sharded models and their checkpoints match one process") {
  for (const int ranks : {2, 3, 4}) check_passes(ranks, "'--source-file=*sharding_cases*'", 9);
}

TEST_CASE("two threads use their channels at once") { check_passes(3, "--test-case=channels", 1); }

TEST_CASE("sums of any length are exact, channels end in any order, and sessions on two threads take turns") {
  check_passes(3, "'--test-case=sums,channels end*,two sessions,error codes'", 4);
}

TEST_CASE("a message may hold more than 2^31 elements") { check_passes(2, "'--test-case=long messages'", 1); }

TEST_CASE("a rank that fails, leaves, makes another call or dies ends the job with a message") {
  check_fails("abort", "rank \\d caught: rank 1 failed: the disk is gone", 3);
  check_fails("leave", "rank [02] caught: .*rank 1 has ended", 2);
  check_fails("close*", "rank \\d caught: .*rank 1 has ended", 3);
  check_fails("mismatch", "rank \\d caught: .*the same collective calls", 3);
  check_fails("die", "rank 1 with PID[^(]*\\(Killed", 1);
}

TEST_CASE("a rank that waits past its timeout ends the job, and names the rank that it waited for") {
  check_fails("silent", "rank \\d caught: .*timed out after 0.2 s of waiting for ranks? (1, )?2,", 3);
}

TEST_CASE("a message that comes after a failure is not written") { check_fails("late*", "heard 0 and 0", 1); }
