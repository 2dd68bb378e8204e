#include "tests/support/probe.hpp"
#include "tests/support/ranker.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// The ops of the fused program, once it has matched the unfused one and the model, bit for bit.
Strings fused_ops(std::vector<KeyGroup> groups) {
  const Ranker<Cpu> model = ranker(std::move(groups));
  Strings ops;
  for (const bool deduplicated : {false, true}) {
    const Exported<> traced = RankerBatch({.deduplicated = deduplicated}).trace(model);
    const Program<> fused = compile(traced);
    const Program<> unfused = compile(traced, {.fuse = false});
    CHECK(ops_of(unfused) == ops_of(traced));
    for (const Index samples : {0, 1, 9}) {
      const RankerBatch batch({.samples = samples, .deduplicated = deduplicated, .seed = 3});
      CHECK(batch.through(fused) == batch.through(unfused));
      CHECK(batch.through(fused) == batch.through(model));
    }
    ops = ops_of(fused);
  }
  return ops;
}

}  // namespace

TEST_CASE("several collections and their regroup become one lookup") {
  const Strings one_lookup{"position_weights", "embedding_bag_collection"};
  CHECK(fused_ops({{"x", {"w", "b", "p"}}, {"y", {"c", "a"}}}) == one_lookup);
  CHECK(fused_ops({{"x", {"c"}}, {"none", {}}}) == one_lookup);
}

TEST_CASE("only the groups with a repeated or a dense key are still copied") {
  const Strings and_a_copy{"position_weights", "embedding_bag_collection", "regroup"};
  CHECK(fused_ops({{"x", {"a", "b"}}, {"y", {"w", "a"}}}) == and_a_copy);
  CHECK(fused_ops({{"x", {"c", "d", "p"}}, {"y", {"b"}}, {"z", {"w", "w"}}}) == and_a_copy);
  CHECK(fused_ops({{"x", {"d", "a"}}}).size() == 4);
}

TEST_CASE("a fused lookup counts and rejects bad ids as the collections do, even of features that no group has") {
  const Ranker<Cpu> model = ranker({{"x", {"b"}}, {"y", {"b", "w"}}});
  RankerBatch batch({.samples = 1});
  const Program<> program = compile(batch.trace(model));
  batch.ids = Ids::from_lengths({"a", "b", "c", "p"}, {9, 9, 9, 0, 0}, {1, 2, 1, 1});
  batch.scored = Ids::from_lengths({"w"}, {-1}, {1}).with_weights({2});
  const auto groups = batch.through(program);
  CHECK(model.plain.bad_id_count("t") == 3);
  CHECK(model.weighted.bad_id_count("t") == 1);
  CHECK(groups == batch.through(model));

  batch.ids = Ids::from_lengths({"a", "b", "c", "p"}, {7}, {0, 0, 1, 0});
  CHECK(error_of([&] { batch.through(program); }) == error_of([&] { batch.through(model); }));
  CHECK_ERROR("table \"u\"", batch.through(program));
}

TEST_CASE("a lookup is not fused if something else reads it, or the regroup converts or divides it anew") {
  const auto parts = std::pair(collection_t({"a", "b"}), KTRegroupAsDict<>{{"x", {"b", "a"}}});
  const Ids ids = random_batch({"a", "b"}, {});
  const Strings both{"embedding_bag_collection", "regroup"};
  const auto also_returned = [](const auto& model, const auto& batch) {
    const auto pooled = model.first(batch);
    return std::pair(model.second(pooled)["x"], pooled.values());
  };
  CHECK(ops_of(compile(trace_function(parts, also_returned, ids))) == both);
  const auto narrowed = [](const auto& model, const auto& batch) {
    return model.second.template as<Float16>(model.first(batch));
  };
  CHECK(ops_of(compile(trace_function(parts, narrowed, ids))) == both);
  const auto divided = [](const auto& model, const auto& batch) {
    return model.second(decltype(model.first(batch))({"a", "b"}, {1, 3}, model.first(batch).values()));
  };
  const Program<> program = compile(trace_function(parts, divided, ids));
  CHECK(ops_of(program) == both);
  CHECK(program.run<Dict<Tensor<float>>>(ids) == divided(parts, ids));
}

TEST_CASE("a long chain of regroups is fused only so far, and gives the same") {
  const auto parts = std::pair(collection_t({"a", "b"}), KTRegroupAsDict<>{{"x", {"b", "a"}}});
  const auto chain = [](const auto& model, const auto& batch) {
    auto pooled = model.first(batch);
    for (int link = 0; link < 7; ++link) pooled = {{"a", "b"}, {2, 2}, model.second(pooled)["x"]};
    return pooled.values();
  };
  const Ids ids = random_batch({"a", "b"}, {});
  const Program<> program = compile(trace_function(parts, chain, ids));
  CHECK(ops_of(program) == Strings{"embedding_bag_collection", "regroup", "regroup", "regroup"});
  CHECK(program.run<Tensor<float>>(ids) == chain(parts, ids));
}
