// jagrec's collectives beside MPI's own blocking calls, under mpirun. See docs/performance.md.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <jagrec/dist/mpi.hpp>
#include <vector>

namespace benchmarks {
namespace {

using jagrec::Index;
using Work = jagrec::detail::FunctionRef<void()>;

double seconds_of(Work work) {
  MPI_Barrier(MPI_COMM_WORLD);
  const auto start = std::chrono::steady_clock::now();
  work();
  double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

/// Prints the medians of the slowest rank's times, with the two taking turns.
void compare(const jagrec::Communicator& world, const char* name, Index bytes, Work ours, Work theirs) {
  constexpr int rounds = 31;
  std::vector<double> own;
  std::vector<double> other;
  for (int round = 0; round < rounds; ++round) {
    own.push_back(seconds_of(ours));
    other.push_back(seconds_of(theirs));
  }
  std::ranges::sort(own);
  std::ranges::sort(other);
  if (world.rank() != 0) return;
  std::printf("%-10s %6d KiB  jagrec %9.1f us  MPI %9.1f us  ratio %.2f\n", name, static_cast<int>(bytes >> 10),
              own[rounds / 2] * 1e6, other[rounds / 2] * 1e6, own[rounds / 2] / other[rounds / 2]);
}

/// `bytes` go to each rank, or are summed.
void time_collectives(const jagrec::Communicator& world, Index bytes) {
  const auto count = static_cast<int>(bytes / Index{sizeof(float)});
  std::vector<float> from(Index{count} * world.size());
  std::vector<float> into(from.size());
  std::vector<jagrec::Message> send;
  std::vector<jagrec::Message> receive;
  for (Index rank = 0; rank < world.size(); ++rank) {
    send.push_back({&from[rank * count], bytes});
    receive.push_back({&into[rank * count], bytes});
  }
  compare(
      world, "all_to_all", bytes, [&] { world.all_to_all(send, receive); },
      [&] { MPI_Alltoall(from.data(), count, MPI_FLOAT, into.data(), count, MPI_FLOAT, MPI_COMM_WORLD); });
  compare(
      world, "all_reduce", bytes, [&] { world.all_reduce(std::span(from).first(count)); },
      [&] { MPI_Allreduce(MPI_IN_PLACE, from.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); });
}

}  // namespace
}  // namespace benchmarks

int main() {
  try {
    const jagrec::MpiSession mpi;
    for (const int kibibytes : {64, 1024, 32 * 1024}) benchmarks::time_collectives(mpi.world(), kibibytes << 10);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
