#include "tests/emulator/include/nccl.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "tests/emulator/src/fault.hpp"
#include "tests/emulator/src/memory.hpp"
#include "tests/emulator/src/streams.hpp"

namespace emulator::detail::nccl {

struct Buffer {
  void* begin = nullptr;
  size_t bytes = 0;
};

/// One rank's part in a collective call. An all-reduce's buffers are under the key `every_peer`.
struct Part {
  std::shared_ptr<Stream> stream = {};  // Null if the rank has no part.
  std::map<int, Buffer> sent = {};
  std::map<int, Buffer> received = {};
  int64_t position = 0;  // In the stream.
};

constexpr int every_peer = -1;

/// What the ranks of a communicator share.
struct Clique {
  /// Waits until each of `ranks` ranks has come with its part, and gives all of them the result of one `act`.
  ncclResult_t meet(int ranks, int rank, Part part, const auto& act) {
    std::unique_lock lock(mutex);
    const int this_round = round;
    parts.resize(ranks);
    parts[rank] = std::move(part);
    if (!is_broken && ++waiting == ranks) {
      waiting = 0;
      ++round;
      result = act(std::exchange(parts, {}));
      changed.notify_all();
    }
    changed.wait(lock, [&] { return round != this_round || is_broken; });
    return round != this_round ? result : ncclRemoteError;
  }

  void leave() {
    const std::scoped_lock lock(mutex);
    is_broken = true;
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Part> parts;
  int waiting = 0;
  int round = 0;
  ncclResult_t result = ncclSuccess;
  bool is_broken = false;
};

}  // namespace emulator::detail::nccl

struct ncclComm {
  std::shared_ptr<emulator::detail::nccl::Clique> clique;
  int ranks;
  int rank;
  int device;
};

namespace emulator::detail::nccl {
namespace {

struct Group {
  ncclComm_t comm = nullptr;
  Part part = {};
  bool has_other_rank = false;  // There are two devices, so then every rank has a part.
};

thread_local std::optional<Group> open_group;

/// An id begins with a place in this list, counted from 1.
std::vector<std::shared_ptr<Clique>>& cliques() { return immortal<std::vector<std::shared_ptr<Clique>>>(); }

ncclResult_t check_devices_differ(const std::vector<Part>& parts) {
  std::set<int> devices;
  for (const Part& part : parts) devices.insert(part.stream->device);
  return devices.size() == parts.size() ? ncclSuccess : ncclInvalidUsage;
}

/// Adds a buffer to one side of a part. It must be on the communicator's device, as must the stream.
ncclResult_t add(Part& part, std::map<int, Buffer>& side, int peer, Buffer buffer, ncclComm_t comm,
                 cudaStream_t handle) {
  const ApiLock lock;
  Stream* const stream = find_stream(handle);
  if (stream == nullptr || stream->device != comm->device || stream->capture) return ncclInvalidArgument;
  require_allocated("an NCCL buffer", buffer.begin, buffer.bytes);
  if (buffer.bytes > 0 && find_allocation(buffer.begin)->device != comm->device) {
    fault("an NCCL buffer is not on device %d", comm->device);
  }
  part.stream = stream->shared_from_this();
  return side.emplace(peer, buffer).second ? ncclSuccess : ncclInvalidUsage;
}

/// Where real ranks would hang, or overrun a buffer.
const Buffer& counterpart(const std::map<int, Buffer>& side, int peer, const Buffer& own) {
  const auto found = side.find(peer);
  if (found == side.end() || found->second.bytes != own.bytes) fault("the ranks' NCCL calls do not match");
  require_live("an NCCL buffer", own.begin, own.bytes);
  return found->second;
}

void move_data(const std::vector<Part>& parts) {
  std::vector<float> total;
  for (int rank = 0; rank < std::ssize(parts); ++rank) {
    for (const auto& [peer, from] : parts[rank].sent) {
      if (peer != every_peer) {
        std::memcpy(counterpart(parts[peer].received, rank, from).begin, from.begin, from.bytes);
        continue;
      }
      for (const Part& other : parts) counterpart(other.received, every_peer, from);
      total.resize(from.bytes / sizeof(float));
      std::transform(total.begin(), total.end(), static_cast<const float*>(from.begin), total.begin(), std::plus());
    }
  }
  for (int rank = 0; rank < std::ssize(parts); ++rank) {
    for (const auto& [peer, to] : parts[rank].received) {
      counterpart(parts[peer == every_peer ? rank : peer].sent, peer == every_peer ? peer : rank, to);
      if (peer == every_peer) std::ranges::copy(total, static_cast<float*>(to.begin));
    }
  }
}

/// The first stream to reach the call brings the others up to it, and moves the data for all.
ncclResult_t queue_on_all(std::vector<Part> parts) {
  const ApiLock lock;
  for (Part& part : parts) part.position = part.stream ? part.stream->submitted : 0;
  const auto undone = std::make_shared<std::vector<Part>>(parts);
  ++totals.collectives;
  for (const Part& part : parts) {
    if (!part.stream) continue;
    part.stream->submit([undone] {
      const std::vector<Part> all = std::exchange(*undone, {});
      for (const Part& each : all) {
        if (each.stream) each.stream->run_until(each.position);
      }
      move_data(all);
    });
  }
  return ncclSuccess;
}

ncclResult_t add_to_group(std::map<int, Buffer> Part::* side, void* begin, size_t count, ncclDataType_t type, int peer,
                          ncclComm_t comm, cudaStream_t stream) {
  if (!open_group) return ncclInvalidUsage;
  if (peer < 0 || peer >= comm->ranks) return ncclInvalidArgument;
  Part& part = open_group->part;
  const ncclResult_t status =
      add(part, part.*side, peer, {begin, count * (type == ncclFloat32 ? sizeof(float) : 1)}, comm, stream);
  if (status != ncclSuccess) return status;
  open_group->comm = comm;
  open_group->has_other_rank |= peer != comm->rank;
  return ncclSuccess;
}

}  // namespace
}  // namespace emulator::detail::nccl

using namespace emulator::detail;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const ApiLock lock;
  nccl::cliques().push_back(std::make_shared<nccl::Clique>());
  const size_t number = nccl::cliques().size();
  std::memcpy(id->internal, &number, sizeof number);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  ncclComm joined{nullptr, ranks, rank, current_device()};
  nccl::Part part;
  {
    const ApiLock lock;
    size_t number = 0;
    std::memcpy(&number, id.internal, sizeof number);
    if (number == 0 || number > nccl::cliques().size() || rank < 0 || rank >= ranks) return ncclInvalidArgument;
    joined.clique = nccl::cliques()[number - 1];
    part.stream = all_streams()[joined.device];
  }
  const ncclResult_t status = joined.clique->meet(ranks, rank, part, nccl::check_devices_differ);
  if (status == ncclSuccess) *comm = new ncclComm(joined);
  return status;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  {
    const ApiLock lock;
    ++totals.host_waits;
    finish_device(comm->device);
  }
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->clique->leave();
  delete comm;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t status) {
  switch (status) {
    case ncclSuccess:
      return "no error";
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    case ncclRemoteError:
      return "another rank has left";
  }
  return "unknown result code";
}

ncclResult_t ncclGroupStart() {
  if (nccl::open_group) return ncclInvalidUsage;
  nccl::open_group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const std::optional<nccl::Group> group = std::exchange(nccl::open_group, std::nullopt);
  if (!group) return ncclInvalidUsage;
  if (group->comm == nullptr) return ncclSuccess;
  const ncclComm& comm = *group->comm;
  if (group->has_other_rank) return comm.clique->meet(comm.ranks, comm.rank, group->part, nccl::queue_on_all);
  std::vector<nccl::Part> parts(comm.ranks);
  parts[comm.rank] = group->part;
  return nccl::queue_on_all(parts);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return nccl::add_to_group(&nccl::Part::sent, const_cast<void*>(from), count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return nccl::add_to_group(&nccl::Part::received, to, count, type, peer, comm, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t /*operation*/,
                           ncclComm_t comm, cudaStream_t stream) {
  if (nccl::open_group || type != ncclFloat32) return ncclInvalidUsage;
  const size_t bytes = count * sizeof(float);
  nccl::Part part;
  ncclResult_t status = nccl::add(part, part.sent, nccl::every_peer, {const_cast<void*>(from), bytes}, comm, stream);
  if (status == ncclSuccess) status = nccl::add(part, part.received, nccl::every_peer, {to, bytes}, comm, stream);
  return status == ncclSuccess ? comm->clique->meet(comm->ranks, comm->rank, part, nccl::queue_on_all) : status;
}
