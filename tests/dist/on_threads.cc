#include <doctest/doctest.h>

#include "tests/dist/on_ranks.hpp"
#include "tests/support/thread_ranks.hpp"

void test::on_ranks(const std::function<void(const jagrec::Communicator&)>& body) {
  for (const std::string& error : on_threads(3, body)) CHECK(error == "");
}
