// One rank of the jobs that mpi_test.cc starts. It runs the cases named on its command line, which may also be those of
// sharding_cases.hpp. A case that is meant to fail the job prints what each rank caught.

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <iostream>
#include <jagrec/dist/mpi.hpp>
#include <memory>
#include <sstream>
#include <thread>

#include "tests/dist/on_ranks.hpp"
#include "tests/support/files.hpp"

using namespace jagrec;
using namespace std::chrono_literals;

namespace {

const MpiSession* session = nullptr;

const Communicator& world() { return session->world(); }

std::atomic<bool> did_polls_overlap = false;

std::filesystem::path notes() { return std::getenv("TEST_TMPDIR"); }

void write_note(const std::string& name) { test::write_file(notes() / name, ""); }

void wait_for_note(const std::string& name) {
  while (!std::filesystem::exists(notes() / name)) std::this_thread::sleep_for(10ms);
}

/// Then waits until `ranks` have, since mpirun kills the rest when the first one exits.
void print_error_of(int ranks, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    std::cout << detail::text("rank ", world().rank(), " caught: ", error.what(), '\n') << std::flush;
  }
  write_note(detail::text("printed-", world().rank()));
  const auto is_note = [](const auto& entry) { return entry.path().filename().string().starts_with("printed-"); };
  while (std::ranges::count_if(std::filesystem::directory_iterator(notes()), is_note) < ranks) {
    std::this_thread::sleep_for(10ms);
  }
}

}  // namespace

/// Takes the place of MPI's own, through its profiling interface.
int MPI_Testall(int count, MPI_Request requests[], int* done, MPI_Status statuses[]) {
  static std::atomic<int> inside = 0;
  if (++inside > 1) did_polls_overlap = true;
  const int status = PMPI_Testall(count, requests, done, statuses);
  --inside;
  return status;
}

void test::on_ranks(const std::function<void(const Communicator&)>& body) {
  detail::or_abort(world(), [&] { body(world()); });
}

TEST_CASE("channels") {
  const auto count = [](const Communicator& channel, int first) {
    for (int i = first; i < first + 200; ++i) {
      std::vector<float> numbers{static_cast<float>(i)};
      channel.all_reduce(numbers);
      if (numbers[0] != static_cast<float>(i * channel.size())) return false;
      if (channel.all_gather(i + channel.rank()).back() != i + channel.size() - 1) return false;
    }
    return true;
  };
  auto other = std::async(std::launch::async, count, world().duplicate(), 1000);
  CHECK(count(world(), 0));
  CHECK(other.get());
}

TEST_CASE("long messages") {
  constexpr Index head = detail::MpiJob::head_bytes;
  constexpr Index piece = detail::MpiJob::piece_bytes;
  for (const Index bytes : {head - 1, head, head + 1, head + piece, (Index{1} << 31) + 5}) {
    // The sender's pages are zeros that take no memory, but for its marks.
    const std::unique_ptr<char, decltype(&std::free)> memory(static_cast<char*>(std::calloc(bytes, 1)), &std::free);
    const std::span data(memory.get(), bytes);
    const auto mark_at = [](Index i) { return static_cast<char>(1 + i / piece); };
    std::vector<Message> send(2);
    std::vector<Message> receive(2);
    (world().rank() == 0 ? send[1] : receive[0]) = {data.data(), bytes};
    for (Index i = bytes - 1; i >= 0 && world().rank() == 0; i -= piece) data[i] = mark_at(i);
    world().all_to_all(send, receive);
    for (Index i = bytes - 1; i >= 0; i -= piece) CHECK(data[i] == mark_at(i));
  }
  std::vector<float> numbers(piece / sizeof(float) + 3, static_cast<float>(1 + world().rank()));
  world().all_reduce(numbers);
  CHECK(std::ranges::count(numbers, 3) == std::ssize(numbers));
}

TEST_CASE("sums") {
  for (const int count : {0, 1, 2, 17, 100, 800'003}) {
    std::vector<float> numbers(count);
    for (int i = 0; i < count; ++i) numbers[i] = static_cast<float>(i % 1000 * (world().rank() + 1));
    world().all_reduce(numbers);
    int wrong = 0;
    for (int i = 0; i < count; ++i) wrong += numbers[i] != static_cast<float>(i % 1000 * 6) ? 1 : 0;
    CHECK(wrong == 0);
  }
}

TEST_CASE("channels end at different times") {
  std::vector<Communicator> kept;
  for (int i = 0; i < 50; ++i) {
    const Communicator channel = world().duplicate();
    CHECK(channel.all_gather(i) == std::vector(world().size(), i));
    if (i % 3 == world().rank()) kept.push_back(channel);
    if (i % 10 == 0) world().transport()->agree_to_close();
  }
}

TEST_CASE("two sessions") {
  std::array<MPI_Comm, 2> ranks{};
  for (MPI_Comm& own : ranks) MPI_Comm_dup(MPI_COMM_WORLD, &own);
  const auto meet = [](MPI_Comm own) {
    const MpiSession mpi(own);
    for (int i = 0; i < 200; ++i) mpi.world().barrier();
  };
  auto other = std::async(std::launch::async, meet, ranks[0]);
  meet(ranks[1]);
  other.get();
  CHECK_FALSE(did_polls_overlap);
}

TEST_CASE("error codes") {
  int code = 0;
  REQUIRE(MPI_Add_error_code(MPI_ERR_TRUNCATE, &code) == MPI_SUCCESS);
  CHECK_THROWS_WITH(detail::check_mpi(code, "a call"), doctest::Contains("the same collective calls"));
}

TEST_CASE("late message") {
  print_error_of(3, [] {
    std::vector<int> heard(3);
    int own = 7;
    const std::vector<Message> receive{{&heard[0], 4}, {&heard[1], 4}, {&heard[2], 4}};
    const auto exchange = [&] { world().all_to_all(std::vector<Message>(3, {&own, 4}), receive); };
    if (world().rank() != 0) {
      wait_for_note("failed");
      exchange();
      return;
    }
    world().set_timeout(100ms);
    CHECK_THROWS(exchange());
    write_note("failed");
    for (const char* name : {"printed-1", "printed-2"}) wait_for_note(name);
    // As a network card would, without being asked.
    for (int i = 0, found = 0; i < 1000; ++i) MPI_Iprobe(1, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    std::cout << detail::text("heard ", heard[1], " and ", heard[2], '\n') << std::flush;
  });
}

TEST_CASE("silent") {
  print_error_of(3, [] {
    if (world().rank() == 0) world().set_timeout(200ms);
    if (world().rank() == 2) wait_for_note("printed-1");
    world().barrier();
    world().barrier();
  });
}

TEST_CASE("close early") {
  print_error_of(3, [] {
    const Communicator channel = world().duplicate();
    world().rank() == 1 ? world().transport()->agree_to_close() : channel.barrier();
  });
}

TEST_CASE("abort") {
  print_error_of(3, [] {
    const Communicator channel = world().duplicate();
    world().barrier();
    world().rank() == 1 ? world().abort("the disk is gone") : channel.barrier();
    world().barrier();
  });
}

TEST_CASE("leave") {
  if (world().rank() != 1) print_error_of(2, [] { world().barrier(); });
}

TEST_CASE("mismatch") {
  print_error_of(3, [] {
    world().rank() == 0 ? void(world().all_gather(0)) : world().barrier();
    world().barrier();
  });
}

TEST_CASE("die") {
  if (world().rank() == 1) std::raise(SIGKILL);
  world().barrier();
}

int main(int argc, char** argv) try {
  const MpiSession mpi;
  session = &mpi;
  std::ostringstream report;  // Written at once, so that the ranks' lines do not mix.
  doctest::Context context(argc, argv);
  context.setCout(&report);
  context.setOption("no-colors", true);
  const int status = context.run();
  std::cout << report.str() << std::flush;
  session = nullptr;
  return status;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
