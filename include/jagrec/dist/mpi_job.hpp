#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <list>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "jagrec/core/function_ref.hpp"
#include "jagrec/dist/communicator.hpp"
#include "jagrec/dist/mpi_requests.hpp"

namespace jagrec::detail {

/// Held for every MPI call. It is the process's, as MPI_THREAD_SERIALIZED is.
inline std::mutex& mpi_mutex() {
  static auto* const mutex = new std::mutex;  // A static session may end after any other static.
  return *mutex;
}

/// What the channels of one process share. MPI cannot interrupt a call that waits, so none does: messages are started
/// and then polled, and between polls the rank reads the notices by which others say that they failed or are closing.
/// There is no MPI call after a failure, since requests may then point to freed memory.
class MpiJob {
 public:
  /// A message starts with a piece that MPI sends without hearing from its receiver. MPI counts the others in `int`.
  static constexpr Index head_bytes = 2000;
  static constexpr Index piece_bytes = 64 << 20;

  /// Collective.
  explicit MpiJob(MPI_Comm ranks) {
    Lock lock(mpi_mutex());
    notices_ = duplicate(lock, ranks);
    messages_ = duplicate(lock, ranks);
    check_mpi(MPI_Comm_rank(notices_, &rank_), "MPI_Comm_rank");
    check_mpi(MPI_Comm_size(notices_, &size_), "MPI_Comm_size");
    closings_.resize(size_);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }

  void set_timeout(RankTimeout timeout) {
    const Lock lock(mpi_mutex());
    timeout_ = timeout;
  }

  /// The least tag above 0 that has not been taken, or has been given back.
  int take_tag() {
    const Lock lock(mpi_mutex());
    int tag = 1;
    while (!tags_.insert(tag).second) ++tag;
    return tag;
  }

  void give_back_tag(int tag) noexcept {
    const Lock lock(mpi_mutex());
    tags_.erase(tag);
  }

  /// Collective, among the calls with this tag. An all-to-all that leaves out this rank's message to itself.
  void exchange(int tag, std::span<const Message> send, std::span<const Message> receive) {
    Lock lock(mpi_mutex());
    or_fail([&] {
      const auto own = exchanges_.insert(exchanges_.end(), {{messages_, tag}, {messages_, tag}});
      const Index number = ++collectives_;
      const Index bytes = start(*own, send, receive);
      // MPI moves data only while it is polled. So once every rank is here, there is no nap unless a link is very slow.
      wait_for(lock, own->heads, number, longest_spin);
      wait_for(lock, own->rest, number, longest_spin + Seconds(static_cast<double>(bytes) / slowest_bytes_per_second));
      exchanges_.erase(own);
    });
  }

  /// Waits until every rank has called it as often. A rank that makes a collective call instead throws.
  void agree_to_close() {
    Lock lock(mpi_mutex());
    agree_to_close(lock);
  }

  void throw_if_failed() {
    const Lock lock(mpi_mutex());
    or_fail([&] { read_notices(); });
  }

  void abort(std::string_view reason) noexcept {
    const Lock lock(mpi_mutex());
    announce_failure(reason);
  }

  /// Waits until every rank has left. False if the job failed, so that MPI must not be finalized.
  bool leave() noexcept {
    Lock lock(mpi_mutex());
    try {
      agree_to_close(lock);
    } catch (const std::exception&) {
      // Over TCP, this process's exit aborts any other that is still calling MPI, before that can say why.
      std::this_thread::sleep_until(ended_at_ + 3 * longest_withdrawal);
      return false;
    }
    end_message_ = "MpiSession: expected the session to outlive every use of its communicator";
    return MPI_Comm_free(&messages_) == MPI_SUCCESS && MPI_Comm_free(&notices_) == MPI_SUCCESS;
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  /// A notice's tag. It holds the reason for the failure, or how many collectives the rank made before it closed.
  enum Notice : std::uint8_t { failed, closing };

  struct Exchange {
    MpiRequests heads;  // The first piece from each rank.
    MpiRequests rest;
  };

  /// A wait that is longer than this is for another rank's work, and leaves the core to this one's other threads.
  static constexpr Seconds longest_spin{200e-6};
  static constexpr auto nap = std::chrono::microseconds(20);
  static constexpr auto longest_withdrawal = std::chrono::milliseconds(200);
  static constexpr double slowest_bytes_per_second = 10e6;

  static void pause(Lock& lock, bool naps) {
    lock.unlock();
    naps ? std::this_thread::sleep_for(nap) : std::this_thread::yield();
    lock.lock();
  }

  static MPI_Comm duplicate(Lock& lock, MPI_Comm ranks) {
    MPI_Comm copy = MPI_COMM_NULL;
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Comm_idup(ranks, &copy, &request), "MPI_Comm_idup");
    for (int done = 0; done == 0; pause(lock, true))
      check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    check_mpi(MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    return copy;
  }

  /// Each message ends in a piece that is not full, and may be empty. So every rank hears from every other, and sees if
  /// it expected another size. The ranks start at different peers, so that none is everyone's first.
  template <class Visit>
  void for_each_piece(std::span<const Message> messages, const Visit& visit) const {
    for (int i = 1; i < size_; ++i) {
      const int peer = (rank_ + i) % size_;
      const auto [data, bytes] = messages[peer];
      for (Index first = 0, room = head_bytes; first <= bytes; first += std::exchange(room, piece_bytes)) {
        visit(peer, static_cast<std::byte*>(data) + first, static_cast<int>(std::min(room, bytes - first)), first == 0);
      }
    }
  }

  /// Returns the bytes that it moves.
  Index start(Exchange& exchange, std::span<const Message> send, std::span<const Message> receive) const {
    Index total = 0;
    for_each_piece(receive, [&](int peer, std::byte* data, int bytes, bool is_head) {
      (is_head ? exchange.heads : exchange.rest).receive(peer, data, bytes);
      total += bytes;
    });
    for_each_piece(send, [&](int peer, std::byte* data, int bytes, bool /*is_head*/) {
      exchange.rest.send(peer, data, bytes);
      total += bytes;
    });
    return total;
  }

  /// For the collective with this number among all channels'.
  void wait_for(Lock& lock, MpiRequests& requests, Index number, Seconds spin) {
    const auto is_met = [&] {
      for (int peer = 0; peer < size_; ++peer) {
        if (closings_[peer].empty() || closings_[peer].front() >= number) continue;
        fail(ErrorKind::device, "MpiSession", "rank ", peer, " has ended, and this one is in a collective call");
      }
      return requests.are_done();
    };
    poll(lock, spin, is_met, [&](std::set<int>& peers) { requests.add_unfinished_peers(peers); });
  }

  void agree_to_close(Lock& lock) {
    const auto add_silent_peers = [&](std::set<int>& peers) {
      for (int peer = 0; peer < size_; ++peer) {
        if (closings_[peer].empty()) peers.insert(peer);
      }
    };
    or_fail([&] {
      closings_[rank_].push_back(collectives_);
      closing_notice_ = text(collectives_);
      MpiRequests sends = send_to_others(closing_notice_, closing);
      const auto has_closed = [](const Closings& own) { return !own.empty(); };
      const auto is_met = [&] {
        return sends.are_done() && std::all_of(closings_.begin(), closings_.end(), has_closed);
      };
      poll(lock, longest_spin, is_met, add_silent_peers);
      for (Closings& own : closings_) own.pop_front();
    });
  }

  void poll(Lock& lock, Seconds spin, FunctionRef<bool()> is_met, FunctionRef<void(std::set<int>&)> add_awaited_peers) {
    const auto started = Clock::now();
    while (true) {
      const bool was_met = is_met();
      read_notices();
      if (was_met) return;
      const Seconds waited = Clock::now() - started;
      if (timeout_ && waited > *timeout_) {
        std::set<int> peers;
        add_awaited_peers(peers);
        std::string list;
        for (const int peer : peers) list += text(list.empty() ? "" : ", ", peer);
        fail(ErrorKind::device, "MpiSession", "timed out after ", timeout_->count(), " s of waiting for rank",
             peers.size() == 1 ? " " : "s ", list, ", which may be dead, stuck or cut off");
      }
      pause(lock, waited > spin);
      expect_running();
    }
  }

  void expect_running() const {
    if (!end_message_.empty()) throw Error(ErrorKind::device, "", end_message_);
  }

  /// Runs `action` unless the job has ended, and ends the job if it throws.
  void or_fail(FunctionRef<void()> action) {
    expect_running();
    try {
      action();
    } catch (const std::exception& error) {
      announce_failure(error.what());
      throw;
    }
  }

  /// Throws if one tells of a failure.
  void read_notices() {
    while (true) {
      int has_one = 0;
      MPI_Status status{};
      check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, notices_, &has_one, &status), "MPI_Iprobe");
      if (has_one == 0) return;
      std::array<char, head_bytes + 1> notice{};
      check_mpi(
          MPI_Recv(notice.data(), head_bytes, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, notices_, MPI_STATUS_IGNORE),
          "MPI_Recv");
      if (status.MPI_TAG == failed) end(notice.data(), /*tells_others=*/false);
      expect_running();
      closings_[status.MPI_SOURCE].push_back(std::stoll(notice.data()));
    }
  }

  MpiRequests send_to_others(const std::string& notice, Notice tag) const {
    MpiRequests sends(notices_, tag);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_)
        sends.send(peer, notice.data(), static_cast<int>(std::min<Index>(std::ssize(notice), head_bytes)));
    }
    return sends;
  }

  void announce_failure(std::string_view reason) noexcept {
    if (end_message_.empty()) end(text("rank ", rank_, " failed: ", reason), /*tells_others=*/true);
  }

  /// Withdraws every thread's receives, since a network card can write to them without an MPI call. It keeps the lock,
  /// so that their memory stays meanwhile.
  void end(std::string message, bool tells_others) noexcept {
    end_message_ = std::move(message);
    ended_at_ = Clock::now();
    for (Exchange& exchange : exchanges_) {
      exchange.heads.cancel_receives();
      exchange.rest.cancel_receives();
    }
    const auto is_receiving = [](const Exchange& own) { return own.heads.is_receiving() || own.rest.is_receiving(); };
    try {
      MpiRequests sends = tells_others ? send_to_others(end_message_, failed) : MpiRequests(notices_, failed);
      const auto deadline = ended_at_ + longest_withdrawal;
      while ((!sends.are_done() || std::ranges::any_of(exchanges_, is_receiving)) && Clock::now() < deadline) {
        std::this_thread::yield();
      }
    } catch (const Error&) {
      return;  // The launcher ends the others when this process exits without finalizing.
    }
  }

  /// For each time that a rank has closed and this one has not, how many collectives it had made.
  using Closings = std::deque<Index>;

  MPI_Comm notices_ = MPI_COMM_NULL;
  MPI_Comm messages_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  RankTimeout timeout_;
  std::set<int> tags_;
  std::list<Exchange> exchanges_;  // Under way, on all threads.
  Index collectives_ = 0;          // Started, on all channels.
  std::vector<Closings> closings_;
  std::string closing_notice_;
  std::string end_message_;  // Once it is not empty, every collective throws it.
  Clock::time_point ended_at_;
};

}  // namespace jagrec::detail
