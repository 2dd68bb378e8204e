#include "tests/support/ranker.hpp"
#include "tests/support/ranking.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Its layers are spelt in three ways, and the weight of a fourth is also summed.
template <class B>
struct DenseSpellings {
  Linear<B> first{40, 24};
  FloatsOn<B> by_columns;
  FloatsOn<B> by_rows;
  Linear<B> tied{24, 24};
  Linear<B> last{24, 1};
  JAGREC_FIELDS(first, by_columns, by_rows, tied, last)

  FloatsOn<B> operator()(const FloatsOn<B>& x) const {
    const FloatsOn<B> hidden = matmul(matmul(relu(first(x)), by_columns), transpose(by_rows, 0, 1));
    return last(tied(hidden) + mean(tied.weight()));
  }
};

DenseSpellings<Cpu> dense_spellings() {
  return {.by_columns = random_tensor({24, 30}, 1, -0.3F, 0.3F), .by_rows = random_tensor({24, 30}, 2, -0.3F, 0.3F)};
}

Strings narrow_weights(const Exported<>& model) {
  Strings paths;
  for (const auto& [path, weight] : model.parameters()) {
    if (weight.dtype() != DType::float32) paths.push_back(path);
  }
  return paths;
}

}  // namespace

TEST_CASE("quantized layers stay near the model, through a file and for serving, and can be dequantized") {
  const Tensor<float> x = random_tensor({33, 40}, 3);
  const Exported<> traced = trace(dense_spellings(), x);
  const Floats expected = dense_spellings()(x).to_vector();
  for (const DataType format : {DataType::int8, DataType::bf16}) {
    CAPTURE(format);
    const Exported<> model = through_a_file(quantize_dense(traced, format));
    CHECK(narrow_weights(model) == Strings{"first.weight", "by_columns", "by_rows"});
    const Floats plain = compile(model).run<Tensor<float>>(x).to_vector();
    CHECK(distance(plain, expected) < 0.01);
    CHECK(distance(plain, expected) > 1e-5);
    CHECK(distance(compile(model, for_serving).run<Tensor<float>>(x).to_vector(), plain) < 1e-5);
    const Exported<> restored = quantize_dense(model, DataType::fp32);
    CHECK(restored.parameters().keys() == traced.parameters().keys());
    CHECK(narrow_weights(restored).empty());
    CHECK(distance(compile(restored).run<Tensor<float>>(x).to_vector(), expected) < 0.01);
  }
}

TEST_CASE("each layer can have its own format, and what a format cannot hold is refused") {
  const DenseSpellings<Cpu> model = dense_spellings();
  const Exported<> traced = trace(model, random_tensor({2, 40}, 3));
  const auto all_but_first = [](const DenseLayer& layer) {
    return layer.in_features == 40 ? DataType::fp32 : DataType::int8;
  };
  CHECK(narrow_weights(quantize_dense(traced, all_but_first)) == Strings{"by_columns", "by_rows", "last.weight"});
  CHECK_ERROR("first.weight: expected fp32, bf16 or int8, got int4", quantize_dense(traced, DataType::int4));
  model.first.weight().mutable_data()[45] = test::nan;
  CHECK_ERROR("first.weight, row 1: expected finite numbers", quantize_dense(traced, DataType::int8));
}
