#include <jagrec/dist/planner.hpp>

#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

namespace {

auto catalogue() {
  return EmbeddingBagCollection<>::deferred({{"users", 100'000'000, 16},
                                             {"items", 1'000'000, 16},
                                             {"history", 2'000'000, 64},
                                             {"city", 50'000, 16},
                                             {"weekday", 7, 16}});
}

}  // namespace

TEST_CASE("the planner replicates small tables, splits large or busy ones, and prints its plan") {
  CHECK(text(plan_sharding(catalogue(), 4, {.ids_per_bag{{"history", 20}}})) ==
        "table    size            sharding     ranks  largest shard\n"
        "users    100000000 x 16  row_wise     0..3   25000000 x 16\n"
        "items    1000000 x 16    table_wise   0      1000000 x 16\n"
        "history  2000000 x 64    column_wise  0..3   2000000 x 16\n"
        "city     50000 x 16      table_wise   1      50000 x 16\n"
        "weekday  7 x 16          replicated   0..3   7 x 16\n"
        "bytes on each rank: [1792000448, 1731200448, 1728000448, 1728000448]");
  CHECK(plan_sharding(catalogue(), 4, {.ids_per_bag{{"history", 100}}}).tables[2].type == ShardingType::row_wise);
  CHECK(plan_sharding(catalogue(), 4, {.rule = RowWiseAdagrad{}}).tables[2].type == ShardingType::row_wise);
}

TEST_CASE(
    "on many ranks a wide table is split by columns over the least busy, unless the budget needs its rows split") {
  const auto bags = EmbeddingBagCollection<>::deferred({{"a", 4000, 16}, {"b", 1000, 32}, {"c", 600, 50}});
  const PlannerOptions options{.types{{"a", ShardingType::table_wise}}};
  CHECK(text(plan_sharding(bags, 5, options)) ==
        "table  size       sharding     ranks   largest shard\n"
        "a      4000 x 16  table_wise   0       4000 x 16\n"
        "b      1000 x 32  column_wise  1..2    1000 x 16\n"
        "c      600 x 50   column_wise  1,3..4  600 x 17\n"
        "bytes on each rank: [256000, 104800, 64000, 40800, 38400]");
  CHECK(plan_sharding(bags, 64).tables[1].shards.size() == 2);
  CHECK(plan_sharding(bags, 64, {.memory_per_rank = 60'000}).tables[1].type == ShardingType::row_wise);
}

TEST_CASE("a table is split by rows if its bags meet one block each, or if ids outweigh the rows that come back") {
  const auto bags = EmbeddingBagCollection<>::deferred({{"t", 1'000'000, 128}});
  const auto type_for = [&](int ranks, double ids) {
    return plan_sharding(bags, ranks, {.ids_per_bag{{"t", ids}}}).tables.front().type;
  };
  for (const int ranks : {2, 8, 64}) {
    CHECK(type_for(ranks, 0.5) == ShardingType::row_wise);
    CHECK(type_for(ranks, 1) == ShardingType::row_wise);
    CHECK(type_for(ranks, 10) == ShardingType::column_wise);
    CHECK(type_for(ranks, 2000) == ShardingType::row_wise);
  }
}

TEST_CASE("a tight budget splits what would not fit whole, and one that nothing fits is refused") {
  const Index even = (size_in_bytes(catalogue()) + 64) / 4;
  const ShardingPlan plan = plan_sharding(catalogue(), 4, {.memory_per_rank = even + 1000});
  CHECK(plan.tables[1].type == ShardingType::row_wise);
  CHECK(std::ranges::max(plan.bytes_per_rank) <= even + 1000);
  CHECK_ERROR(
      text("nothing fits in ", even + 1000, " bytes a rank: the tightest plan needs ", 2 * even, " on rank 0 of 4")
          .c_str(),
      plan_sharding(catalogue(), 4, {.memory_per_rank = even + 1000, .rule = Adagrad{}}));
}

TEST_CASE("the shards of every type tile their table, on more ranks than it has rows or columns too") {
  const auto bags = EmbeddingBagCollection<>::deferred({{"t", 10, 7}});
  for (const int ranks : {1, 3, 4, 16}) {
    for (const ShardingType type : {ShardingType::table_wise, ShardingType::row_wise, ShardingType::column_wise}) {
      const ShardingPlan plan = plan_sharding(bags, ranks, {.type = type});
      Ints held(70);
      for (const Shard& shard : plan.tables.front().shards) {
        for (Index i = 0; i < shard.rows * shard.columns; ++i) {
          ++held.at((shard.first_row + i / shard.columns) * 7 + shard.first_column + i % shard.columns);
        }
      }
      CHECK(held == Ints(70, 1));
    }
  }
}

TEST_CASE("options that name what the model lacks, or cannot do, are refused") {
  CHECK_ERROR("no table \"user\"", plan_sharding(catalogue(), 2, {.types{{"user", ShardingType::row_wise}}}));
  CHECK_ERROR("no feature \"x\"", plan_sharding(catalogue(), 2, {.ids_per_bag{{"x", 1}}}));
  CHECK_ERROR("at least 1 rank", plan_sharding(catalogue(), 0));
  CHECK_ERROR("table \"users\" cannot be column_wise: a quantized row",
              plan_sharding(quantize(catalogue(), DataType::int8), 2, {.type = ShardingType::column_wise}));
}
