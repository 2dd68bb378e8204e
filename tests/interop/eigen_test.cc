#include <jagrec/interop/eigen.hpp>

#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

TEST_CASE("a tensor, or some of its columns, is an Eigen map of the same elements") {
  const Tensor<float> table = table_t();
  CHECK(as_eigen(table).data() == table.data());
  CHECK(as_eigen(table)(3, 1) == 40);
  CHECK(as_eigen(table.columns(1, 1))(4, 0) == 50);
  CHECK(as_eigen(Tensor<Index>{1, 2, 3}).rows() == 3);
  as_mutable_eigen(table.columns(1, 1))(2, 0) = 7;
  CHECK(table.to_vector()[5] == 7);
  CHECK_ERROR("at most 2 dimensions", as_eigen(table.reshape({5, 2, 1})));
}

TEST_CASE("an Eigen matrix, block or vector is a borrowed tensor") {
  const Tensor<float> table = table_t();
  const auto map = as_eigen(table);
  CHECK(borrow_eigen(map).data() == table.data());
  CHECK(borrow_eigen(map) == table);
  CHECK(borrow_eigen(map.block(1, 1, 3, 1)) == matrix(3, {20, 30, 40}));
  CHECK(borrow_eigen(map.row(1)) == Tensor<float>{2, 20});
  CHECK_ERROR("expected adjacent elements", borrow_eigen(map.col(1)));
  CHECK_ERROR("read-only", as_mutable_eigen(borrow_eigen(map)));

  Eigen::MatrixXf by_columns(2, 1);
  by_columns(0, 0) = 1;
  by_columns(1, 0) = 2;
  CHECK(borrow_eigen(by_columns.transpose()) == matrix(1, {1, 2}));
}
