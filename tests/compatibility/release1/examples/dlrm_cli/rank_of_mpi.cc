#include <jagrec/dist/mpi.hpp>

#include "examples/dlrm_cli/rank.hpp"

int dlrm::run_as_rank(const std::function<int(const Rank&)>& program) {
  const jagrec::MpiSession mpi;
  return program({mpi.world()});
}
