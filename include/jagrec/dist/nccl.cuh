#pragma once

// Collectives between GPUs. Only this header needs NCCL.

#include <nccl.h>

#include <atomic>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "jagrec/cuda/backend.cuh"
#include "jagrec/dist/communicator.hpp"

namespace jagrec {
namespace detail {

/// Throws unless `status` is success. `action` completes "cannot ...".
inline void check_nccl(ncclResult_t status, std::string_view action) {
  if (status != ncclSuccess) fail(ErrorKind::device, "NCCL", "cannot ", action, ": ", ncclGetErrorString(status));
}

class NcclTransport : public DeviceTransport {
 public:
  /// Collective, on `host`.
  NcclTransport(const Communicator& host, int gpu) : device_(gpu) {
    const device::DeviceScope scope(device_);
    ncclUniqueId id{};
    if (host.rank() == 0) check_nccl(ncclGetUniqueId(&id), "name a communicator");
    const std::string shared = host.broadcast(std::string(id.internal, sizeof id.internal), 0);
    std::memcpy(id.internal, shared.data(), sizeof id.internal);
    check_nccl(ncclCommInitRank(&ranks_, host.size(), id, host.rank()), "join the ranks, which need a GPU each");
  }

  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  /// NCCL selects the communicator's device here by itself. If it fails, nobody is left to tell.
  ~NcclTransport() override { static_cast<void>(has_failed_ ? ncclCommAbort(ranks_) : ncclCommDestroy(ranks_)); }

  void all_to_all(std::span<const Message> send, std::span<const Message> receive, void* stream) override {
    const device::DeviceScope scope(device_);
    check(ncclGroupStart(), "start an all-to-all");
    const ncclResult_t status = add_to_group(send, receive, static_cast<cudaStream_t>(stream));
    // A group that stayed open would swallow this thread's later calls.
    const ncclResult_t ended = ncclGroupEnd();
    check(status != ncclSuccess ? status : ended, "queue an all-to-all");
  }

  void all_reduce(std::span<float> numbers, void* stream) override {
    const device::DeviceScope scope(device_);
    check(ncclAllReduce(numbers.data(), numbers.data(), numbers.size(), ncclFloat32, ncclSum, ranks_,
                        static_cast<cudaStream_t>(stream)),
          "queue an all-reduce");
  }

  /// It leaves ncclCommAbort to the destructor, since another thread may be using the communicator.
  void abort() noexcept override { has_failed_ = true; }

 private:
  void check(ncclResult_t status, std::string_view action) {
    if (status != ncclSuccess) abort();
    check_nccl(status, action);
  }

  /// Stops at the first failure. Both ends know that a message is empty, and leave it out.
  ncclResult_t add_to_group(std::span<const Message> send, std::span<const Message> receive, cudaStream_t stream) {
    ncclResult_t status = ncclSuccess;
    for (int peer = 0; peer < std::ssize(send) && status == ncclSuccess; ++peer) {
      const Message& out = send[peer];
      const Message& in = receive[peer];
      if (out.bytes > 0) status = ncclSend(out.data, out.bytes, ncclUint8, peer, ranks_, stream);
      if (in.bytes > 0 && status == ncclSuccess) status = ncclRecv(in.data, in.bytes, ncclUint8, peer, ranks_, stream);
    }
    return status;
  }

  int device_;
  ncclComm_t ranks_ = nullptr;
  std::atomic<bool> has_failed_{false};
};

}  // namespace detail

/// Collective. The ranks of `host`, on its channel, with NCCL for pooled rows and gradients. Each rank needs a GPU of
/// its own, which is `cuda`'s, and the result serves any backend on that device.
///
///     const Sharding sharding(model, with_nccl(mpi.world(), cuda), {}, cuda);
///
/// A rank that is waiting for NCCL does not learn that another has failed. The launcher must end it, as mpirun does
/// when any rank exits with an error.
inline Communicator with_nccl(const Communicator& host, const Cuda& cuda) {
  if (host.size() == 1) return host;
  return detail::or_abort(host, [&] {
    return detail::DeviceCollectives::with(host, std::make_shared<detail::NcclTransport>(host, cuda.device()));
  });
}

}  // namespace jagrec
