#pragma once

// NCCL for ranks that are threads, with a device each, and communicators that do not block. A call queues work that
// holds up its stream until every rank's has got there, or its communicator is aborted.

#include <cstddef>

#include "driver_types.h"

// NOLINTBEGIN(performance-enum-size): these are NCCL's types.

enum ncclResult_t {
  ncclSuccess = 0,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclRemoteError = 6,
  ncclInProgress = 7
};
enum ncclDataType_t { ncclUint8 = 1, ncclFloat32 = 7 };
enum ncclRedOp_t { ncclSum = 0 };

// NOLINTEND(performance-enum-size)

struct ncclUniqueId {
  char internal[128];
};

struct ncclConfig_t {
  int blocking;
};

#define NCCL_CONFIG_INITIALIZER {1}

using ncclComm_t = struct ncclComm*;

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
/// The communicator belongs to the current device. Fails, later, if two ranks have the same one.
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config);
/// After a call that gave ncclInProgress, no other but ncclCommAbort may come until this has given something else.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state);
ncclResult_t ncclCommFinalize(ncclComm_t comm);
/// Waits for the device, and then until every rank has destroyed or aborted its own.
ncclResult_t ncclCommDestroy(ncclComm_t comm);
/// Does not wait. This rank's queued work ends, with nothing moved.
ncclResult_t ncclCommAbort(ncclComm_t comm);
const char* ncclGetLastError(ncclComm_t comm);
const char* ncclGetErrorString(ncclResult_t status);

/// Groups do not nest. One holds only sends and receives, on one communicator and stream.
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream);

/// Of floats.
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream);

}  // extern "C"
