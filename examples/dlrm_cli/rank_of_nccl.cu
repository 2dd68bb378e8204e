#include <jagrec/dist/mpi.hpp>
#include <jagrec/dist/nccl.cuh>
#include <stdexcept>
#include <string>

#include "examples/dlrm_cli/rank.hpp"

namespace {

void check_mpi(int status, const std::string& call) {
  if (status != MPI_SUCCESS) throw std::runtime_error(call + " failed");
}

/// Collective. This process's place among the ranks on its machine.
int local_rank() {
  MPI_Comm machine = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine),
            "MPI_Comm_split_type");
  int rank = 0;
  check_mpi(MPI_Comm_rank(machine, &rank), "MPI_Comm_rank");
  check_mpi(MPI_Comm_free(&machine), "MPI_Comm_free");
  return rank;
}

/// Collective. Makes this rank's GPU the thread's current one, and returns it.
int select_gpu() {
  const int rank = local_rank();
  int visible = 0;
  // If there is no GPU, Cuda's constructor says why. A launcher may show each rank only its own.
  if (cudaGetDeviceCount(&visible) != cudaSuccess || visible == 1) return 0;
  if (cudaSetDevice(rank) != cudaSuccess) throw std::runtime_error("cannot use GPU " + std::to_string(rank));
  return rank;
}

}  // namespace

int dlrm::run_as_rank(const std::function<int(const Rank&)>& program) {
  const jagrec::MpiSession mpi;
  const int gpu = select_gpu();
  return program({with_nccl(mpi.world(), jagrec::Cuda({.device = gpu})), gpu});
}
