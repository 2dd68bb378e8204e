#include "tests/support/everything.hpp"
#include "tests/support/ranker.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Reads one table twice, and another both by lookup and as a matrix.
template <class B>
struct TiedTables {
  FloatsOn<B> shared;
  FloatsOn<B> tied;
  FloatsOn<B> narrow;
  JAGREC_FIELDS(shared, tied, narrow)

  FloatsOn<B> operator()(const Tensor<Index, B>& ids) const {
    const FloatsOn<B> rows = jagrec::embedding(ids, shared) + jagrec::embedding(ids + 1, shared);
    return (rows + jagrec::embedding(ids, tied) + jagrec::embedding(ids, narrow)) * sum(tied);
  }
};

}  // namespace

TEST_CASE("quantizing a traced model gives what tracing the quantized model does, leaves and all") {
  const auto model = quantize(every_op::sparse_everything(), DataType::fp32);
  const Ids ids = every_op::raw_ids(3);
  const Exported<> traced = trace(model, ids);
  for (const DataType format : {DataType::fp16, DataType::bf16, DataType::int8, DataType::int4}) {
    CAPTURE(format);
    const Exported<> expected = trace(quantize(model, format), ids);
    const Exported<> converted = quantize(traced, format);
    CHECK(converted.graph() != traced.graph());
    CHECK(converted.graph() == expected.graph());
    CHECK(converted.parameters() == expected.parameters());
    CHECK(through_a_file(converted).graph() == expected.graph());
    CHECK(quantize(converted, DataType::fp32).graph() == traced.graph());
  }
}

TEST_CASE("a traced model's tables can have a format each") {
  const auto format_of = [](const EmbeddingBagConfig& table) {
    return table.name == "t" ? DataType::int8 : table.data_type;
  };
  const RankerBatch batch;
  const Exported<> converted = quantize(batch.trace(ranker()), format_of);
  CHECK(converted.graph() == batch.trace(quantize(ranker(), format_of)).graph());
  CHECK(batch.through(compile(converted)) == batch.through(quantize(ranker(), format_of)));
  CHECK(batch.through(compile(converted)) != batch.through(ranker()));
}

TEST_CASE("quantize leaves a table that another op reads, or that would not get smaller") {
  const TiedTables<Cpu> model{random_tensor({6, 8}, 1), random_tensor({6, 8}, 2), random_tensor({6, 1}, 3)};
  const Tensor<Index> ids{4, 0, 2};
  const Exported<> converted = through_a_file(quantize(trace(model, ids), DataType::int8));
  CHECK(converted.parameters().keys() == Keys{"shared", "tied", "narrow"});
  CHECK(converted.parameters()["shared"].type() == TensorType{DType::uint8, {6, 12}});
  CHECK(converted.parameters()["tied"] == AnyTensor<>(model.tied));
  CHECK(converted.parameters()["narrow"] == AnyTensor<>(model.narrow));
  CHECK(allclose(compile(converted).run<Tensor<float>>(ids), model(ids), {0.1, 0.1}));

  model.shared.mutable_data()[9] = 1e6F;
  CHECK_ERROR("table \"shared\", row 1: expected numbers within", quantize(trace(model, ids), DataType::fp16));
}
