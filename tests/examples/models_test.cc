#include "tests/examples/model_cases.hpp"

TEST_CASE("a multi-task model with experts answers and trains as in PyTorch") {
  test::models::check_multi_task<jagrec::Cpu>();
}

TEST_CASE("a target-attention model answers and trains as in PyTorch") {
  test::models::check_target_attention<jagrec::Cpu>();
}

TEST_CASE("a transformer over histories answers and trains as in PyTorch") {
  test::models::check_transformer<jagrec::Cpu>();
}
