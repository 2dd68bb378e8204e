#pragma once

#include <functional>
#include <jagrec/dist/communicator.hpp>

namespace dlrm {

/// This process's part in a job.
struct Rank {
  jagrec::Communicator world{};
  /// Which of this machine's GPUs is this rank's, if the backend takes one.
  int gpu = 0;
};

/// Joins the job, and returns `program(rank)` once it has left. Each program links one definition, which is all that
/// tells //examples:dlrm from //examples:dlrm_mpi.
int run_as_rank(const std::function<int(const Rank&)>& program);

}  // namespace dlrm
