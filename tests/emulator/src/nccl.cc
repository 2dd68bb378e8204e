#include "tests/emulator/include/nccl.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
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

/// One call of all the ranks. It is under way until each has added its part.
struct Collective {
  std::vector<Part> parts;
  int added = 0;
  bool is_done = false;
};

/// What the ranks of a communicator share.
struct Clique {
  std::map<int, int> device_of_rank;
  std::set<int> gone;
  std::map<int, std::shared_ptr<Collective>> under_way;
  bool is_cut = false;
  bool is_cut_noticed = false;
};

}  // namespace emulator::detail::nccl

struct ncclComm {
  std::shared_ptr<emulator::detail::nccl::Clique> clique;
  int ranks;
  int rank;
  int device;
  int collectives = 0;
  bool is_in_progress = true;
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

/// Marks a call as under way, and returns what it then gives.
ncclResult_t begin_call(ncclComm& comm) {
  if (std::exchange(comm.is_in_progress, true)) fault("an NCCL call comes before the last one has ended");
  return ncclInProgress;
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

/// The first stream to reach the call brings the others up to it, and moves the data for all. With `is_alone`, it has
/// only this rank's messages to itself.
ncclResult_t queue(ncclComm& comm, Part part, bool is_alone) {
  const ApiLock lock;
  const std::shared_ptr<Clique> clique = comm.clique;
  const int number = is_alone ? -1 : comm.collectives++;
  const auto call = clique->under_way.try_emplace(number, std::make_shared<Collective>()).first->second;
  const auto has_all = [call, needed = is_alone ? 1 : comm.ranks] { return call->added == needed; };
  const auto is_aborted = [clique, rank = comm.rank] { return clique->gone.contains(rank); };
  const auto may_start = [=] {
    const auto is_there = [](const Part& each) { return !each.stream || each.stream->run_until(each.position); };
    return call->is_done || is_aborted() ||
           (has_all() && !clique->is_cut && clique->gone.empty() && std::ranges::all_of(call->parts, is_there));
  };
  const auto run = [=] {
    if (!is_aborted() && !std::exchange(call->is_done, true)) move_data(call->parts);
  };
  if (part.stream->submit(run, may_start) != cudaSuccess) return ncclInvalidUsage;
  part.position = part.stream->submitted - 1;
  call->parts.resize(comm.ranks);
  call->parts[comm.rank] = std::move(part);
  ++call->added;
  if (has_all()) {
    clique->under_way.erase(number);
    ++totals.collectives;
  }
  return begin_call(comm);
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

void emulator::cut_nccl_links(bool is_noticed) {
  const ApiLock lock;
  for (const auto& clique : nccl::cliques()) {
    clique->is_cut = true;
    clique->is_cut_noticed = is_noticed;
  }
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config) {
  const ApiLock lock;
  size_t number = 0;
  std::memcpy(&number, id.internal, sizeof number);
  if (number == 0 || number > nccl::cliques().size() || rank < 0 || rank >= ranks || config->blocking != 0) {
    return ncclInvalidArgument;
  }
  *comm = new ncclComm{nccl::cliques()[number - 1], ranks, rank, current_device()};
  (*comm)->clique->device_of_rank[rank] = current_device();
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const ApiLock lock;
  const nccl::Clique& clique = *comm->clique;
  std::set<int> devices;
  for (const auto& [rank, device] : clique.device_of_rank) devices.insert(device);
  comm->is_in_progress = std::ssize(clique.device_of_rank) < comm->ranks;
  *state = comm->is_in_progress ? ncclInProgress : ncclSuccess;
  if (devices.size() < clique.device_of_rank.size()) *state = ncclInvalidUsage;
  if (clique.is_cut_noticed) *state = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) { return nccl::begin_call(*comm); }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const ApiLock lock;
  nccl::begin_call(*comm);
  ++totals.host_waits;
  finish_device(comm->device);
  comm->clique->gone.insert(comm->rank);
  wait_until([comm] { return std::ssize(comm->clique->gone) == comm->ranks; });
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const ApiLock lock;
  comm->clique->gone.insert(comm->rank);
  delete comm;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "see the emulator"; }

const char* ncclGetErrorString(ncclResult_t status) {
  switch (status) {
    case ncclSuccess:
      return "no error";
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    case ncclRemoteError:
      return "network error";
    case ncclInProgress:
      return "in progress";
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
  return nccl::queue(*group->comm, group->part, !group->has_other_rank);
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
  return status == ncclSuccess ? nccl::queue(*comm, part, /*is_alone=*/false) : status;
}
