#pragma once

// NCCL for ranks that are threads, with a device each. A collective call waits until every rank has made it, which the
// real one may do too, and then queues its work on each rank's stream.

#include <cstddef>

#include "driver_types.h"

// NOLINTBEGIN(performance-enum-size): these are NCCL's types.

enum ncclResult_t { ncclSuccess = 0, ncclInvalidArgument = 4, ncclInvalidUsage = 5, ncclRemoteError = 6 };
enum ncclDataType_t { ncclUint8 = 1, ncclFloat32 = 7 };
enum ncclRedOp_t { ncclSum = 0 };

// NOLINTEND(performance-enum-size)

struct ncclUniqueId {
  char internal[128];
};

using ncclComm_t = struct ncclComm*;

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
/// The communicator belongs to the current device. Fails if two ranks have the same one.
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank);
/// Waits for the device. After either of these, the other ranks' calls fail, where real ones would hang.
ncclResult_t ncclCommDestroy(ncclComm_t comm);
/// Does not wait.
ncclResult_t ncclCommAbort(ncclComm_t comm);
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
