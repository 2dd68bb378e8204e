#pragma once

#include <functional>
#include <jagrec/dist/communicator.hpp>

namespace test {

/// Runs `body` as each rank of a job: on three threads, or as this process of an mpirun, by what the program links.
void on_ranks(const std::function<void(const jagrec::Communicator&)>& body);

}  // namespace test
