// One rank of the jobs that mpi_test.cc starts. It runs the cases named on its command line, which may also be those of
// sharding_cases.hpp. A case that is meant to fail the job prints what each rank caught.

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <algorithm>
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

namespace {

const MpiSession* session = nullptr;

const Communicator& world() { return session->world(); }

/// Then waits until `ranks` have, since mpirun kills the rest when the first one exits.
void print_error_of(int ranks, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    std::cout << detail::text("rank ", world().rank(), " caught: ", error.what(), '\n') << std::flush;
  }
  const std::filesystem::path folder = std::getenv("TEST_TMPDIR");
  test::write_file(folder / detail::text("printed-", world().rank()), "");
  const auto is_note = [](const auto& entry) { return entry.path().filename().string().starts_with("printed-"); };
  while (std::ranges::count_if(std::filesystem::directory_iterator(folder), is_note) < ranks) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace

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
  constexpr Index piece = detail::MpiTransport::piece_bytes;
  for (const Index bytes : {piece, (Index{1} << 31) + 5}) {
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
