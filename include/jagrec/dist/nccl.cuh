#pragma once

// Collectives between GPUs. Only this header needs NCCL.

#include <nccl.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <exception>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "jagrec/core/function_ref.hpp"
#include "jagrec/cuda/backend.cuh"
#include "jagrec/dist/communicator.hpp"

namespace jagrec {
namespace detail {

/// One rank's NCCL communicator. It is a non-blocking one, and whoever waits for it, or for a stream, also watches for
/// NCCL's errors, the host's and the timeout. Any of those ends the job, and the work that is queued. Any number of
/// threads may use it at once.
class NcclRank : public device::WaitGuard {
 public:
  /// Collective, on `host`.
  NcclRank(Communicator host, int gpu) : host_(std::move(host)), device_(gpu) {
    const device::DeviceScope scope(device_);
    last_call_ = device::make_event();
    or_fail([&] {
      ncclUniqueId id{};
      if (host_.rank() == 0) check(ncclGetUniqueId(&id), "name a communicator");
      const std::string shared = host_.broadcast(std::string(id.internal, sizeof id.internal), 0);
      std::memcpy(id.internal, shared.data(), sizeof id.internal);
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      finish(ncclCommInitRankConfig(&ranks_, host_.size(), id, host_.rank(), &config),
             "join the ranks, which need a GPU each");
    });
  }

  /// `call` queues one collective on `stream`.
  void queue(cudaStream_t stream, std::string_view action, FunctionRef<ncclResult_t(ncclComm_t)> call) {
    or_fail([&] {
      finish(call(ranks_), action);
      device::check(cudaEventRecord(last_call_.get(), stream), "record an event");
    });
  }

  void check_wait(double seconds) override {
    // A thread that has the lock is polling, and may be so for long.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock && !is_aborted_) return;
    or_fail([&] {
      if (ranks_ != nullptr && !device::has_happened(last_call_.get(), "finish a collective")) {
        poll(seconds, "finish a collective");
      }
    });
  }

  void note_failure() noexcept { has_failed_ = true; }

  /// ncclCommDestroy waits for the other ranks, and cannot be interrupted. So it comes only once all are known to be on
  /// their way to it.
  void close() noexcept {
    if (std::uncaught_exceptions() > 0) host_.abort("an exception ended its use of NCCL");
    try {
      or_fail([&] {
        if (has_failed_ || std::uncaught_exceptions() > 0) fail(ErrorKind::device, "NCCL", "the job has failed");
        host_.transport()->agree_to_close();
        finish(ncclCommFinalize(ranks_), "finish the last collectives", /*awaits_work=*/true);
        check(ncclCommDestroy(std::exchange(ranks_, nullptr)), "destroy the communicator");
      });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the host's next call throws it.
    }
  }

 private:
  void check(ncclResult_t status, std::string_view action) const {
    if (status == ncclSuccess || status == ncclInProgress) return;
    const std::string_view cause = ncclGetLastError(ranks_);
    fail(ErrorKind::device, "NCCL", "cannot ", action, ": ", ncclGetErrorString(status), cause.empty() ? "" : "; ",
         cause);
  }

  /// Whether the last call has returned in full. Throws if there is reason to wait no longer.
  bool poll(double seconds, std::string_view action) const {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(ranks_, &state), action);
    check(state, action);
    host_.transport()->throw_if_job_failed();
    if (has_failed_) fail(ErrorKind::device, "NCCL", "cannot ", action, ": the job has failed");
    if (const double timeout = DeviceCollectives{host_}.timeout_seconds(); seconds > timeout) {
      fail(ErrorKind::device, "NCCL", "cannot ", action, ": timed out after ", timeout,
           " s of waiting for the other ranks, which may be dead, stuck or cut off");
    }
    return state == ncclSuccess;
  }

  /// Waits for the call that gave `status`, and if it `awaits_work`, for all that has been queued.
  void finish(ncclResult_t status, std::string_view action, bool awaits_work = false) const {
    check(status, action);
    if (status == ncclSuccess && !awaits_work) return;
    const auto start = std::chrono::steady_clock::now();
    const auto seconds = [&] {
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
    while (!poll(seconds(), action) || (awaits_work && !device::has_happened(last_call_.get(), action))) {
      std::this_thread::yield();
    }
  }

  /// ncclCommAbort may wait for the other ranks on this machine to call it, which one that is stuck never does.
  static void abort_within_seconds(ncclComm_t ranks) {
    std::packaged_task<ncclResult_t()> task([ranks] { return ncclCommAbort(ranks); });
    const std::future<ncclResult_t> aborted = task.get_future();
    std::thread(std::move(task)).detach();
    aborted.wait_for(std::chrono::seconds(5));
  }

  /// Ends the job if `action` throws. The other ranks are told first, so that they abort too.
  void or_fail(FunctionRef<void()> action) {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    try {
      const device::DeviceScope scope(device_);
      action();
    } catch (const std::exception& error) {
      failure_ = std::current_exception();
      is_aborted_ = true;
      host_.abort(error.what());
      if (ranks_ != nullptr) abort_within_seconds(std::exchange(ranks_, nullptr));
      throw;
    }
  }

  Communicator host_;
  int device_;
  std::recursive_mutex mutex_;
  ncclComm_t ranks_ = nullptr;
  device::Event last_call_;
  std::exception_ptr failure_;
  std::atomic<bool> is_aborted_{false};  // Whether there is a `failure_`.
  std::atomic<bool> has_failed_{false};  // The job, as the host has told.
};

class NcclTransport : public DeviceTransport {
 public:
  /// Collective, on `host`.
  NcclTransport(const Communicator& host, int gpu) : rank_(std::make_shared<NcclRank>(host, gpu)) {
    device::DeviceState::of(gpu).add_guard(rank_);
  }

  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;
  ~NcclTransport() override { rank_->close(); }

  void all_to_all(std::span<const Message> send, std::span<const Message> receive, void* stream) override {
    auto* const on = static_cast<cudaStream_t>(stream);
    rank_->queue(on, "queue an all-to-all", [&](ncclComm_t ranks) {
      if (const ncclResult_t started = ncclGroupStart(); started != ncclSuccess) return started;
      const ncclResult_t status = add_to_group(send, receive, ranks, on);
      // A group that stayed open would swallow this thread's later calls.
      const ncclResult_t ended = ncclGroupEnd();
      return status != ncclSuccess ? status : ended;
    });
  }

  void all_reduce(std::span<float> numbers, void* stream) override {
    auto* const on = static_cast<cudaStream_t>(stream);
    rank_->queue(on, "queue an all-reduce", [&](ncclComm_t ranks) {
      return ncclAllReduce(numbers.data(), numbers.data(), numbers.size(), ncclFloat32, ncclSum, ranks, on);
    });
  }

  void abort() noexcept override { rank_->note_failure(); }

 private:
  /// Stops at the first failure. Both ends know that a message is empty, and leave it out.
  static ncclResult_t add_to_group(std::span<const Message> send, std::span<const Message> receive, ncclComm_t ranks,
                                   cudaStream_t stream) {
    ncclResult_t status = ncclSuccess;
    const auto has_no_error = [&] { return status == ncclSuccess || status == ncclInProgress; };
    for (int peer = 0; peer < std::ssize(send) && has_no_error(); ++peer) {
      const Message& out = send[peer];
      const Message& in = receive[peer];
      if (out.bytes > 0) status = ncclSend(out.data, out.bytes, ncclUint8, peer, ranks, stream);
      if (in.bytes > 0 && has_no_error()) status = ncclRecv(in.data, in.bytes, ncclUint8, peer, ranks, stream);
    }
    return has_no_error() ? ncclSuccess : status;
  }

  std::shared_ptr<NcclRank> rank_;  // A thread that waits holds it too.
};

}  // namespace detail

/// Collective. The ranks of `host`, on its channel, with NCCL for pooled rows and gradients. Each rank needs a GPU of
/// its own, which is `cuda`'s, and the result serves any backend on that device.
///
///     const Sharding sharding(model, with_nccl(mpi.world(), cuda), {}, cuda);
///
/// A wait for that device throws if another rank fails, NCCL does, or the host's timeout passes. Letting go of the
/// result's last copy is collective too. If an exception does that, it ends the job.
inline Communicator with_nccl(const Communicator& host, const Cuda& cuda) {
  if (host.size() == 1) return host;
  return detail::or_abort(host, [&] {
    return detail::DeviceCollectives::with(host, std::make_shared<detail::NcclTransport>(host, cuda.device()));
  });
}

}  // namespace jagrec
