#include "tests/support/everything.hpp"
#include "tests/support/ranker.hpp"
#include "tests/support/safetensors.hpp"

using namespace jagrec;
using namespace test;

namespace {

ReferenceRequest reference_of(const Exported<>& model, const Dict<AnyValue<>>& inputs) {
  return {inputs, compile(model).run(inputs)};
}

double difference_of(const AnyTensor<>& actual, const AnyTensor<>& expected) {
  return detail::largest_difference(actual, expected);
}

}  // namespace

TEST_CASE("a file replays its reference request, of every kind of input and output") {
  const auto path = fresh_folder() / "model.safetensors";
  const Exported<> sparse = trace(every_op::sparse_everything(), every_op::raw_ids(3));
  save(sparse, path, reference_of(sparse, {{"args.0", every_op::raw_ids(2).permute({1, 0})}}));
  CHECK(jagrec::verify(compile(load(path)), path) == 0);

  for (const Index samples : {0, 2}) {
    const RankerBatch batch({.samples = samples});
    const Exported<> model = RankerBatch().trace(ranker());
    save(model, path, reference_of(model, {{"args.0", batch.ids}, {"args.1", batch.scored}, {"args.2", batch.dense}}));
    CHECK(jagrec::verify(compile(load(path, {.copy_weights = true})), path, {.tolerance = 0}) == 0);
    CHECK(load(path).parameters().keys() == model.parameters().keys());
    CHECK(read_state_dict(path).size() == model.parameters().size());
  }
}

TEST_CASE("verify names the output that differs, and refuses a file without a reference request") {
  const auto path = fresh_folder() / "model.safetensors";
  const RankerBatch batch;
  const Exported<> model = batch.trace(ranker());
  save(model, path, reference_of(model, {{"args.0", batch.ids}, {"args.1", batch.scored}, {"args.2", batch.dense}}));

  const Program<> rounded = compile(quantize(model, DataType::bf16));
  CHECK_ERROR("result.x: expected a difference of at most 1e-05", jagrec::verify(rounded, path));
  CHECK(jagrec::verify(rounded, path, {.tolerance = 0.05}) > 1e-5);
  CHECK_ERROR("result.x: expected the reference's float32[3, 8], got float32[3, 4]",
              jagrec::verify(compile(batch.trace(ranker({{"x", {"w"}}, {"y", {"c", "a"}}}))), path));
  CHECK_ERROR("expected [result.x, result.y], got [result.z]",
              jagrec::verify(compile(batch.trace(ranker({{"z", {"w"}}}))), path));

  save(model, path);
  CHECK_ERROR("model.safetensors: metadata: expected a reference request", jagrec::verify(compile(model), path));
}

TEST_CASE("a reference request must fit the model, and is checked when it is read") {
  const auto path = fresh_folder() / "model.safetensors";
  const Ids ids = Ids::from_lengths({"a"}, {1, 2, 4}, {2, 1});
  const Exported<> model = trace(collection_t({"a"}), ids);
  const ReferenceRequest reference = reference_of(model, {{"args.0", ids}});
  CHECK_ERROR("at result, expected KeyedTensor, got none", save(model, path, {reference.inputs, {}}));
  CHECK_ERROR("key \"ids\" not found; have [args.0]", save(model, path, {{{"ids", ids}}, reference.outputs}));
  CHECK(!std::filesystem::exists(path));

  save(model, path, reference);
  SafetensorsParts parts(read_file(path));
  const std::size_t offsets = parts.header["__reference__.args.0.offsets"]["data_offsets"][0];
  std::string damaged = read_file(path);
  damaged[damaged.size() - parts.data.size() + offsets + 8] = 100;
  write_file(path, damaged);
  CHECK_ERROR("__reference__.args.0.offsets: expected the checksum", load(path));
  CHECK_ERROR("__reference__.args.0.offsets: expected the checksum", jagrec::verify(compile(model), path));
  write_file(path, SafetensorsParts(damaged).drop_checksums().bytes());
  CHECK_ERROR("args.0: expected offsets", jagrec::verify(compile(model), path));
}

TEST_CASE("results differ by |a - b| / (1 + |b|), and integers and infinities not at all") {
  CHECK(difference_of(Tensor<float>{1, 5}, Tensor<float>{1, 3}) == 0.5);
  CHECK(difference_of(Tensor<float>{test::nan, -infinity}, Tensor<float>{test::nan, -infinity}) == 0);
  CHECK(difference_of(Tensor<float>{test::nan, 1}, Tensor<float>{1, 1}) == infinity);
  CHECK(difference_of(Tensor<float>{1}, Tensor<float>{infinity}) == infinity);
  CHECK(difference_of(Tensor<float>{1}, Tensor<float>{1, 1}) == infinity);
  CHECK(difference_of(Tensor<Index>{1'000'000'000}, Tensor<Index>{1'000'000'001}) == infinity);
  CHECK(difference_of(Tensor<Index>{7}, Tensor<Index>{7}) == 0);
}
