#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <limits>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"
#include "jagrec/core/function_ref.hpp"

namespace jagrec::detail {

inline constexpr std::string_view same_calls_advice = "the ranks must make the same collective calls in the same order";

inline void check_mpi(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  if (status == MPI_ERR_TRUNCATE)
    fail(ErrorKind::device, call, "got a longer message than expected: ", same_calls_advice);
  std::array<char, MPI_MAX_ERROR_STRING + 1> message{};
  int length = 0;
  MPI_Error_string(status, message.data(), &length);
  fail(ErrorKind::device, call, message.data());
}

/// What the channels of one process share. MPI cannot interrupt a call that waits, so none does: a collective is
/// started and then polled, and between polls the rank reads the notices by which others say that they failed or left.
/// Every MPI call is under one lock. There is none after a failure, since requests may then point to freed memory.
class MpiJob {
 public:
  using Requests = std::vector<MPI_Request>;

  /// Collective.
  explicit MpiJob(MPI_Comm ranks) {
    check_mpi(MPI_Comm_dup(ranks, &notices_), "MPI_Comm_dup");
    check_mpi(MPI_Comm_set_errhandler(notices_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check_mpi(MPI_Comm_rank(notices_, &rank_), "MPI_Comm_rank");
    check_mpi(MPI_Comm_size(notices_, &size_), "MPI_Comm_size");
  }

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// From which the first channel is duplicated.
  MPI_Comm communicator() const { return notices_; }

  /// Waits for the requests that `start` makes, which must need every rank, and has `check` look at their statuses.
  void collective(
      FunctionRef<void(Requests&)> start, FunctionRef<void(std::span<const MPI_Status>)> check = [](auto) {}) {
    std::unique_lock lock(mutex_);
    expect_running();
    try {
      const Index number = ++collectives_;
      Requests requests;
      start(requests);
      std::vector<MPI_Status> statuses(requests.size());
      poll(lock, [&] {
        if (number > leaver_.collectives) {
          fail(ErrorKind::device, "MpiSession", "rank ", leaver_.rank,
               " has ended, and this one is in a collective call");
        }
        return are_done(requests, statuses.data());
      });
      check(statuses);
    } catch (const std::exception& error) {
      announce_failure(error.what());
      throw;
    }
  }

  void abort(std::string_view reason) noexcept {
    const std::scoped_lock lock(mutex_);
    announce_failure(reason);
  }

  void free(MPI_Comm channel) noexcept {
    const std::scoped_lock lock(mutex_);
    if (ending_.empty()) MPI_Comm_free(&channel);
  }

  /// Waits until every rank has left. False if the job failed, so that MPI must not be finalized.
  bool leave() noexcept {
    std::unique_lock lock(mutex_);
    if (!ending_.empty()) return false;
    try {
      farewell_ = text(collectives_);
      Requests requests = send_to_others(farewell_, left);
      poll(lock, [&] { return are_done(requests) && leavers_ == size_ - 1; });
      check_mpi(MPI_Comm_free(&notices_), "MPI_Comm_free");
      ending_ = "MpiSession: expected the session to outlive every use of its communicator";
      return true;
    } catch (const std::exception& error) {
      announce_failure(error.what());
      return false;
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// A notice's tag. It holds the reason for the failure, or how many collectives the rank made before it left.
  enum Notice : std::uint8_t { failed, left };

  /// Short enough for MPI to send a notice without hearing from its receiver.
  static constexpr std::size_t longest_notice = 2000;

  /// A wait that is longer than this is for another rank's work, and leaves the core to this one's other threads.
  static constexpr auto longest_spin = std::chrono::microseconds(200);
  static constexpr auto nap = std::chrono::microseconds(20);

  static bool are_done(Requests& requests, MPI_Status* statuses = MPI_STATUSES_IGNORE) {
    int done = 0;
    const int status = MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, statuses);
    if (status == MPI_ERR_IN_STATUS && statuses != MPI_STATUSES_IGNORE) {
      for (const MPI_Status& each : std::span(statuses, requests.size())) {
        if (each.MPI_ERROR != MPI_ERR_PENDING) check_mpi(each.MPI_ERROR, "MPI_Testall");
      }
    }
    check_mpi(status, "MPI_Testall");
    return done != 0;
  }

  void expect_running() const {
    if (!ending_.empty()) throw Error(ErrorKind::device, "", ending_);
  }

  void poll(std::unique_lock<std::mutex>& lock, FunctionRef<bool()> is_met) {
    const auto started = Clock::now();
    while (true) {
      const bool was_met = is_met();
      read_notices();
      expect_running();
      if (was_met) return;
      lock.unlock();
      if (Clock::now() - started < longest_spin) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(nap);
      }
      lock.lock();
      expect_running();
    }
  }

  void read_notices() {
    while (true) {
      int has_one = 0;
      MPI_Status status{};
      check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, notices_, &has_one, &status), "MPI_Iprobe");
      if (has_one == 0) return;
      std::array<char, longest_notice + 1> notice{};
      check_mpi(MPI_Recv(notice.data(), longest_notice, MPI_CHAR, status.MPI_SOURCE, status.MPI_TAG, notices_,
                         MPI_STATUS_IGNORE),
                "MPI_Recv");
      if (status.MPI_TAG == failed) {
        ending_ = notice.data();
        return;
      }
      ++leavers_;
      const Leaver leaver{status.MPI_SOURCE, std::stoll(notice.data())};
      if (leaver.collectives < leaver_.collectives) leaver_ = leaver;
    }
  }

  Requests send_to_others(const std::string& notice, Notice tag) const {
    Requests requests;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      check_mpi(MPI_Isend(notice.data(), static_cast<int>(std::min(notice.size(), longest_notice)), MPI_CHAR, peer, tag,
                          notices_, &requests.emplace_back()),
                "MPI_Isend");
    }
    return requests;
  }

  /// Under the lock, which it keeps so that the other threads' requests stay valid while it sends.
  void announce_failure(std::string_view reason) noexcept {
    if (!ending_.empty()) return;
    ending_ = text("rank ", rank_, " failed: ", reason);
    try {
      Requests requests = send_to_others(ending_, failed);
      const auto deadline = Clock::now() + std::chrono::seconds(2);
      while (!are_done(requests) && Clock::now() < deadline) std::this_thread::yield();
    } catch (const Error&) {
      return;  // The launcher ends the others when this process exits without finalizing.
    }
  }

  struct Leaver {
    int rank = 0;
    Index collectives = std::numeric_limits<Index>::max();
  };

  MPI_Comm notices_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  std::mutex mutex_;
  Index collectives_ = 0;  // Started, on all channels.
  int leavers_ = 0;
  Leaver leaver_;  // The one that made the fewest collectives.
  std::string farewell_;
  std::string ending_;  // Once it is not empty, every collective throws it.
};

}  // namespace jagrec::detail
