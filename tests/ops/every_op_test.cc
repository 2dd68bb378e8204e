#include "tests/ops/op_cases.hpp"
#include "tests/ops/reference.hpp"
#include "tests/support/instruction_sets.hpp"

TEST_CASE("every op gives PyTorch's answers and gradients, with each instruction set and through a file") {
  for (const jagrec::InstructionSet set : test::supported_sets()) {
    CAPTURE(set);
    test::ops::check_every_op(jagrec::Cpu({.instruction_set = set}));
  }
}

TEST_CASE("the op reference is that of the schemas") {
  const std::string page = test::read_file("docs/op-reference.md");
  CHECK_MESSAGE(page == test::ops::reference(), "run: ./bazelw run //tests:op_reference > docs/op-reference.md");
}
