#pragma once

#include <mpi.h>

#include <array>
#include <cstddef>
#include <set>
#include <string_view>
#include <vector>

#include "jagrec/core/error.hpp"

namespace jagrec::detail {

inline constexpr std::string_view same_calls_advice = "the ranks must make the same collective calls in the same order";

/// A status is one MPI's own code. Only its class is standard.
inline int mpi_class_of(int status) {
  int error_class = MPI_ERR_UNKNOWN;
  MPI_Error_class(status, &error_class);
  return error_class;
}

inline void check_mpi(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  if (mpi_class_of(status) == MPI_ERR_TRUNCATE)
    fail(ErrorKind::device, call, "got a longer message than expected: ", same_calls_advice);
  std::array<char, MPI_MAX_ERROR_STRING + 1> message{};
  int length = 0;
  MPI_Error_string(status, message.data(), &length);
  fail(ErrorKind::device, call, message.data());
}

/// Sends and receives that are under way, with one tag. No call waits.
class MpiRequests {
 public:
  MpiRequests(MPI_Comm ranks, int tag) : ranks_(ranks), tag_(tag) {}

  void send(int peer, const void* data, int bytes) {
    check_mpi(MPI_Isend(data, bytes, MPI_BYTE, peer, tag_, ranks_, add({peer, bytes, false})), "MPI_Isend");
  }

  void receive(int peer, void* data, int bytes) {
    check_mpi(MPI_Irecv(data, bytes, MPI_BYTE, peer, tag_, ranks_, add({peer, bytes, true})), "MPI_Irecv");
  }

  /// Moves them on. Throws if one has failed, or a message is not of the size expected.
  bool are_done() {
    statuses_.resize(requests_.size());
    int done = 0;
    const int status = MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, statuses_.data());
    if (status != MPI_SUCCESS && mpi_class_of(status) == MPI_ERR_IN_STATUS) {
      for (const MPI_Status& each : statuses_) {
        if (mpi_class_of(each.MPI_ERROR) != MPI_ERR_PENDING) check_mpi(each.MPI_ERROR, "MPI_Testall");
      }
    }
    check_mpi(status, "MPI_Testall");
    if (done == 0) return false;
    for (std::size_t i = 0; i < transfers_.size(); ++i) {
      if (transfers_[i].is_receive) expect_size(transfers_[i], statuses_[i]);
    }
    requests_.clear();
    transfers_.clear();
    return true;
  }

  void add_unfinished_peers(std::set<int>& peers) const {
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (!is_finished(i)) peers.insert(transfers_[i].peer);
    }
  }

  /// One that has begun cannot be withdrawn, and goes on writing until it is finished.
  void cancel_receives() noexcept {
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (transfers_[i].is_receive && !is_finished(i)) MPI_Cancel(&requests_[i]);
    }
  }

  bool is_receiving() const noexcept {
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (transfers_[i].is_receive && !is_finished(i)) return true;
    }
    return false;
  }

 private:
  struct Transfer {
    int peer;
    int bytes;
    bool is_receive;
  };

  MPI_Request* add(const Transfer& transfer) {
    transfers_.push_back(transfer);
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  bool is_finished(std::size_t i) const noexcept {
    int done = 0;
    return MPI_Request_get_status(requests_[i], &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done != 0;
  }

  static void expect_size(const Transfer& transfer, const MPI_Status& status) {
    int bytes = 0;
    check_mpi(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
    if (bytes == transfer.bytes) return;
    fail(ErrorKind::device, "all_to_all", "got a shorter message than expected from rank ", transfer.peer, ": ",
         same_calls_advice);
  }

  MPI_Comm ranks_;
  int tag_;
  std::vector<MPI_Request> requests_;
  std::vector<Transfer> transfers_;  // One for each request.
  std::vector<MPI_Status> statuses_;
};

}  // namespace jagrec::detail
