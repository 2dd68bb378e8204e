#pragma once

// Ranks that are the processes of an mpirun. Only this header needs MPI.

#include <mpi.h>

#include <algorithm>
#include <cstddef>
#include <exception>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/dist/communicator.hpp"
#include "jagrec/dist/mpi_job.hpp"

namespace jagrec {
namespace detail {

class MpiTransport : public Transport {
 public:
  /// MPI counts in `int`, and an all-reduce takes a buffer as large as its numbers.
  static constexpr Index piece_bytes = 64 << 20;

  /// Collective. A new channel among the ranks of `parent`.
  MpiTransport(std::shared_ptr<MpiJob> job, MPI_Comm parent) : job_(std::move(job)) {
    job_->collective([&](MpiJob::Requests& requests) {
      check_mpi(MPI_Comm_idup(parent, &channel_, &requests.emplace_back()), "MPI_Comm_idup");
    });
  }

  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() override { job_->free(channel_); }

  int rank() const override { return job_->rank(); }
  int size() const override { return job_->size(); }

  void all_to_all(std::span<const Message> send, std::span<const Message> receive) override {
    std::vector<int> expected;
    const auto start = [&](MpiJob::Requests& requests) {
      for_each_piece(receive, [&](int peer, std::byte* data, int bytes) {
        check_mpi(MPI_Irecv(data, bytes, MPI_BYTE, peer, 0, channel_, &requests.emplace_back()), "MPI_Irecv");
        expected.push_back(bytes);
      });
      for_each_piece(send, [&](int peer, std::byte* data, int bytes) {
        check_mpi(MPI_Isend(data, bytes, MPI_BYTE, peer, 0, channel_, &requests.emplace_back()), "MPI_Isend");
      });
    };
    job_->collective(start, [&](std::span<const MPI_Status> statuses) {
      for (std::size_t i = 0; i < expected.size(); ++i) {
        int bytes = 0;
        check_mpi(MPI_Get_count(&statuses[i], MPI_BYTE, &bytes), "MPI_Get_count");
        if (bytes == expected[i]) continue;
        fail(ErrorKind::device, "all_to_all", "expected ", expected[i], " bytes from rank ", statuses[i].MPI_SOURCE,
             ", got ", bytes, ": ", same_calls_advice);
      }
    });
  }

  void all_reduce(std::span<float> numbers) override {
    while (!numbers.empty()) {
      const std::size_t count = std::min(numbers.size(), piece_bytes / sizeof(float));
      job_->collective([&](MpiJob::Requests& requests) {
        check_mpi(MPI_Iallreduce(MPI_IN_PLACE, numbers.data(), static_cast<int>(count), MPI_FLOAT, MPI_SUM, channel_,
                                 &requests.emplace_back()),
                  "MPI_Iallreduce");
      });
      numbers = numbers.subspan(count);
    }
  }

  std::shared_ptr<Transport> duplicate() override { return std::make_shared<MpiTransport>(job_, channel_); }

  void abort(std::string_view reason) noexcept override { job_->abort(reason); }

 private:
  /// Each message ends in a piece that is not full, and may be empty. So every rank hears from every other, and sees if
  /// it expected another size. The ranks start at different peers, so that none is everyone's first.
  template <class Visit>
  void for_each_piece(std::span<const Message> messages, const Visit& visit) const {
    for (int i = 0; i < size(); ++i) {
      const int peer = (rank() + i) % size();
      for (Index first = 0; first <= messages[peer].bytes; first += piece_bytes) {
        visit(peer, static_cast<std::byte*>(messages[peer].data) + first,
              static_cast<int>(std::min(piece_bytes, messages[peer].bytes - first)));
      }
    }
  }

  std::shared_ptr<MpiJob> job_;
  MPI_Comm channel_ = MPI_COMM_NULL;
};

}  // namespace detail

/// This process's part in an MPI job. It must outlive every use of `world()`.
///
///     const jagrec::MpiSession mpi;
///     const jagrec::Sharding sharding(model, mpi.world());
///
/// A rank that ends its session while others wait for it in a collective call makes that call throw.
class MpiSession {
 public:
  /// Collective over `ranks`. Initializes MPI unless the program has, which must then have asked for
  /// MPI_THREAD_SERIALIZED or more.
  explicit MpiSession(MPI_Comm ranks = MPI_COMM_WORLD)
      : owns_mpi_(initialize()),
        job_(std::make_shared<detail::MpiJob>(ranks)),
        world_(std::make_shared<detail::MpiTransport>(job_, job_->communicator())) {}

  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;

  /// Waits for the other ranks' sessions to end, and finalizes MPI if this one initialized it. If the job has failed,
  /// or an exception is passing through, it does neither: exit then, without another MPI call.
  ~MpiSession() {
    if (std::uncaught_exceptions() > exceptions_at_start_) job_->abort("an exception ended its MpiSession");
    world_ = {};
    if (job_->leave() && owns_mpi_) MPI_Finalize();
  }

  const Communicator& world() const { return world_; }

 private:
  static bool initialize() {
    int was_finalized = 0;
    detail::check_mpi(MPI_Finalized(&was_finalized), "MPI_Finalized");
    if (was_finalized != 0) detail::fail("MpiSession", "MPI has been finalized, and cannot start again");
    int was_initialized = 0;
    detail::check_mpi(MPI_Initialized(&was_initialized), "MPI_Initialized");
    int level = 0;
    detail::check_mpi(was_initialized != 0 ? MPI_Query_thread(&level)
                                           : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level),
                      "MPI_Init_thread");
    if (level < MPI_THREAD_SERIALIZED) {
      detail::fail("MpiSession", "expected MPI_Init_thread with MPI_THREAD_SERIALIZED or more, got level ", level);
    }
    return was_initialized == 0;
  }

  int exceptions_at_start_ = std::uncaught_exceptions();
  bool owns_mpi_;
  std::shared_ptr<detail::MpiJob> job_;
  Communicator world_;
};

}  // namespace jagrec
