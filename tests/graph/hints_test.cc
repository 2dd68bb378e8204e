#include "tests/support/probe.hpp"
#include "tests/support/ranker.hpp"

using namespace jagrec;
using namespace test;

namespace {

Exported<> trace_sum(const Tensor<float>& dense, const Ids& ids) {
  const auto add = [](const auto& bags, const auto& x, const auto& batch) { return bags(batch).values() + sum(x); };
  return trace_function(collection_t({"a", "b"}), add, dense, ids);
}

Index rows_from(const Program<>& program, const Shape& dense, const BatchOptions& ids) {
  return program.run<Tensor<float>>(Tensor<float>::zeros(dense), random_batch({"a", "b"}, ids)).size(0);
}

}  // namespace

TEST_CASE("a program holds a batch to its hints, and names the input and the dimension that breaks one") {
  const DynamicSize batch{"batch", 1, 4};
  const Exported<> traced = trace_sum(mark_dynamic(Tensor<float>::zeros({3, 2}), 0, batch),
                                      mark_dynamic(random_batch({"a", "b"}, {}), {batch, {"ids", 0, 40}}));
  const Program<> program = compile(through_a_file(traced));
  CHECK(program.graph() == compile(traced).graph());
  CHECK(text(program.graph()).c_str() == doctest::Contains("float32[batch, 2]"));
  CHECK(text(program.graph()).c_str() == doctest::Contains("int64[2*batch+1]"));
  CHECK(rows_from(program, {1, 2}, {.samples = 1}) == 1);
  CHECK(rows_from(program, {4, 2}, {.samples = 4}) == 4);
  CHECK_ERROR("run: at args.0, dimension 0, expected batch of 1 to 4, got 5",
              rows_from(program, {5, 2}, {.samples = 5}));
  CHECK_ERROR("expected batch of 1 to 4, got 0", rows_from(program, {0, 2}, {.samples = 0}));
  CHECK_ERROR("at args.1.offsets, dimension 0, expected batch = 2 as at args.0, dimension 0, got 3",
              rows_from(program, {2, 2}, {.samples = 3}));
  CHECK_ERROR("at args.1.values, dimension 0, expected ids of 0 to 40", rows_from(program, {3, 2}, {.longest = 99}));
  CHECK_ERROR("at args.0, dimension 1, expected float32[?, 2], got float32[3, 5]", rows_from(program, {3, 5}, {}));
}

TEST_CASE("a static size is fixed, an unbacked one is free, and the last hint on an axis counts") {
  const Tensor<float> dense = Tensor<float>::zeros({3, 2});
  const Ids ids = random_batch({"a", "b"}, {});
  const Program<> program = compile(trace_sum(mark_unbacked(mark_static(mark_static(dense, 1), 0), 1), ids));
  CHECK(program.graph().types()[1].shape == Shape{3, dynamic});
  CHECK(program.graph().hints().back().kind == SizeKind::unbacked_size);
  CHECK(rows_from(program, {3, 0}, {.samples = 7}) == 7);
  CHECK_ERROR("at args.0, dimension 0, expected float32[3, ?], got float32[4, 2]", rows_from(program, {4, 2}, {}));
  CHECK(trace_sum(dense, ids).graph().hints().empty());
}

TEST_CASE("copies keep a tensor's hints, and views do not") {
  const Tensor<float> marked = mark_static(Tensor<float>::zeros({3, 2}), 0);
  const Ids ids = random_batch({"a", "b"}, {});
  CHECK(trace_sum(to(marked.clone(), Cpu{}), ids).graph().hints().size() == 1);
  CHECK(trace_sum(marked.rows(0, 2), ids).graph().hints().empty());
  CHECK(trace_sum(marked.reshape({6}), ids).graph().hints().empty());
}

TEST_CASE("a graph traced on one variable batch runs on others, and its samples are those of the inverse indices") {
  const Ids example = random_batch({"a", "b"}, {.deduplicated = true});
  const Program<> program = compile(trace_sum(Tensor<float>{0}, mark_dynamic(example, {.samples{.max = 8}})));
  for (const Index samples : {0, 1, 8}) {
    const Ids ids = random_batch({"a", "b"}, {.samples = samples, .deduplicated = true, .seed = 5});
    CHECK(program.run<Tensor<float>>(Tensor<float>{0}, ids) == collection_t({"a", "b"})(ids.expand()).values());
  }
  CHECK_ERROR("at args.1.inverse_indices, dimension 1, expected a size of 0 to 8, got 9",
              rows_from(program, {1}, {.samples = 9, .deduplicated = true}));
}

TEST_CASE("hints that nothing could meet, or that the example breaks, are refused") {
  const Tensor<float> dense = Tensor<float>::zeros({3, 2});
  CHECK_ERROR("mark_static: dimension 2 is out of range for float32[3, 2]", mark_static(dense, 2));
  CHECK_ERROR("mark_unbacked: dimension -1 is out of range", mark_unbacked(dense, -1));
  CHECK_ERROR("expected bounds with 0 <= min <= max, got 4 and 2", mark_dynamic(dense, 0, {"n", 4, 2}));
  CHECK_ERROR("variable and has no inverse indices",
              mark_dynamic(Ids::from_variable_batch({"a"}, {}, {0}, {1}), {.samples{"batch"}}));
  CHECK_ERROR("trace: at args.0, dimension 0, expected a size of at least 4, got 3",
              trace_sum(mark_dynamic(dense, 0, {.min = 4}), random_batch({"a", "b"}, {})));
}
