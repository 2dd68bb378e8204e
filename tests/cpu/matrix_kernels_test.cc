// Every kernel for products, regroups and offsets that this processor runs, against naive references.

#include <jagrec/cpu/kernels.hpp>
#include <jagrec/cpu/product/multiply.hpp>
#include <jagrec/ops/elementwise.hpp>
#include <jagrec/ops/interaction.hpp>
#include <jagrec/ops/linear.hpp>
#include <limits>
#include <numeric>

#include "tests/support/batches.hpp"
#include "tests/support/instruction_sets.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Small whole numbers, whose sums of products are exact in any order.
Tensor<float> whole_numbers(const Shape& shape, unsigned seed) {
  std::mt19937 random(seed);
  Floats numbers(shape.numel());
  for (float& number : numbers) number = static_cast<float>(random() % 15) - 7;
  return Tensor<float>(numbers).reshape(shape);
}

Tensor<float> transposed(const Tensor<float>& x) {
  const auto result = Tensor<float>::empty({x.size(1), x.size(0)});
  const Floats from = x.to_vector();
  float* const to = result.mutable_data();
  for (Index i = 0, rows = x.size(0), columns = x.size(1); i < rows * columns; ++i)
    to[i % columns * rows + i / columns] = from[i];
  return result;
}

/// x·weightᵀ + bias.
Floats naive_linear(const Tensor<float>& x, const Tensor<float>& weight, const Floats& bias) {
  const Index depth = x.size(1);
  Floats product;
  for (Index row = 0; row < x.size(0); ++row) {
    for (Index column = 0; column < weight.size(0); ++column) {
      const float* const left = x.data() + row * depth;
      product.push_back(std::inner_product(left, left + depth, weight.data() + column * depth, bias[column]));
    }
  }
  return product;
}

}  // namespace

TEST_CASE("products are exact at every remainder of a tile, a panel and a block, in all three layouts") {
  constexpr std::array<std::array<Index, 3>, 12> sizes{{{0, 3, 2},
                                                        {3, 0, 2},
                                                        {3, 2, 0},
                                                        {1, 1, 1},
                                                        {1, 7, 33},
                                                        {5, 6, 16},
                                                        {11, 13, 19},
                                                        {65, 4, 7},
                                                        {65, 5, 3},
                                                        {66, 64, 8},
                                                        {97, 83, 5},
                                                        {67, 259, 261}}};
  for (const auto& size : sizes) {
    const auto [rows, columns, depth] = size;
    const Tensor<float> x = whole_numbers({rows, depth}, 1);
    const Tensor<float> weight = whole_numbers({columns, depth}, 2);
    const Tensor<float> bias = whole_numbers({columns}, 3);
    const Floats plain = naive_linear(x, weight, Floats(columns));
    const Floats biased = naive_linear(x, weight, bias.to_vector());
    for (const InstructionSet set : supported_sets()) {
      INFO(set, ' ', x.type(), ' ', weight.type());
      const Cpu cpu({.threads = 3, .instruction_set = set});
      CHECK(linear(to(x, cpu), weight, bias).to_vector() == biased);
      CHECK(detail::call_float(detail::MatMul{}, to(x, cpu), transposed(weight)).to_vector() == plain);
      CHECK(detail::call_float(detail::MatMul{true}, to(transposed(x), cpu), transposed(weight)).to_vector() == plain);
    }
  }
}

TEST_CASE("a product's bits do not depend on the threads") {
  for (const Index rows : {9, 100}) {
    const Tensor<float> x = random_tensor({rows, 300}, 1);
    const Tensor<float> weight = random_tensor({rows == 9 ? 810 : 90, 300}, 2);
    CHECK(linear(to(x, Cpu({.threads = 3})), weight) == linear(x, weight));
  }
}

TEST_CASE("skipping zeros changes no bit, in any layout, and keeps the NaN of 0 times infinity") {
  for (const auto& size : {std::array<Index, 3>{70, 130, 65}, {131, 257, 300}, {64, 1030, 1100}}) {
    const auto [rows, columns, depth] = size;
    const Tensor<float> x = relu(random_tensor({rows, depth}, 1, -9, 1));
    const Tensor<float> weight = random_tensor({columns, depth}, 2);
    const Tensor<float> bias = random_tensor({columns}, 3);
    for (const InstructionSet set : supported_sets()) {
      INFO(set, ' ', x.type(), ' ', weight.type());
      const Cpu cpu({.threads = 3, .instruction_set = set});
      REQUIRE(
          detail::has_enough_zeros({.a = {x.data(), depth}, .rows = rows, .columns = columns, .depth = depth}, set));
      // Too few rows to skip any zero.
      const Tensor<float> last = to(x.rows(rows - 40, 40), Cpu({.instruction_set = set}));
      const Tensor<float> expected = matmul(last, transposed(weight));
      const auto ends_so = [&](const Tensor<float>& product) { return product.rows(rows - 40, 40) == expected; };
      CHECK(ends_so(detail::call_float(detail::MatMul{false, true}, to(x, cpu), weight)));
      CHECK(ends_so(detail::call_float(detail::MatMul{true, false}, to(transposed(x), cpu), transposed(weight))));
      if (depth > 300) continue;
      CHECK(distance(linear(to(x, cpu), weight, bias).to_vector(), naive_linear(x, weight, bias.to_vector())) < 1e-5);

      const Tensor<float> infinite = weight.clone();
      infinite.mutable_data()[infinite.numel() - 1] = std::numeric_limits<float>::infinity();
      const Floats product = detail::call_float(detail::MatMul{false, true}, to(x, cpu), infinite).to_vector();
      CHECK(std::ranges::count_if(product, [](float each) { return !std::isfinite(each); }) == x.size(0));
    }
  }
}

TEST_CASE("threads share one packed copy of a large right operand") {
  const Tensor<float> x = random_tensor({100, 530}, 1);
  const Tensor<float> weight = random_tensor({270, 530}, 2);
  CHECK(linear(to(x, Cpu({.threads = 3})), weight) == linear(x, weight));
}

TEST_CASE("a product in bfloat16 is that of its rounded operands, and is used only if allowed and faster") {
  const auto rounded = [](const Tensor<float>& x) { return cast<float>(cast<BFloat16>(x)); };
  for (const auto& size : {std::array<Index, 3>{129, 135, 131}, {7, 70, 2051}}) {
    const auto [rows, columns, depth] = size;
    const Tensor<float> x = random_tensor({rows, depth}, 1);
    const Tensor<float> weight = random_tensor({columns, depth}, 2);
    const Tensor<float> bias = random_tensor({columns}, 3);
    const Tensor<float> x_by_column = transposed(x);
    const Tensor<float> weight_by_column = transposed(weight);
    const Floats expected = linear(rounded(x), rounded(weight), bias).to_vector();
    for (const InstructionSet set : supported_sets()) {
      INFO(set, ' ', x.type());
      const Cpu cpu({.threads = 3, .instruction_set = set, .allow_bfloat16_products = true});
      const detail::PackedKernel kernel = detail::packed_kernel(set, DType::bfloat16);
      for (const bool are_transposed : {false, true}) {
        using detail::MatrixView;
        const MatrixView a =
            are_transposed ? MatrixView{x_by_column.data(), rows}.transposed() : MatrixView{x.data(), depth};
        const MatrixView b = are_transposed ? MatrixView{weight_by_column.data(), columns}
                                            : MatrixView{weight.data(), depth}.transposed();
        Floats product(rows * columns);
        Scratch scratch;
        detail::multiply_in_bfloat16({a, b, bias.data(), product.data(), columns, rows, columns, depth}, kernel, cpu,
                                     scratch);
        CHECK(distance(product, expected) < 1e-4);
      }
      const Tensor<float> exact = linear(to(x, Cpu({.instruction_set = set})), weight, bias);
      CHECK(distance(exact.to_vector(), expected) > 1e-3);
      const bool is_used = kernel.parts == 1 && rows >= 128;
      CHECK(distance(linear(to(x, cpu), weight, bias).to_vector(), is_used ? expected : exact.to_vector()) < 1e-4);
    }
  }
}

TEST_CASE("a product that may be in bfloat16 is finished like any other, and rounds however many zeros it has") {
  constexpr Index rows = 130;
  constexpr Index size = 133;
  const Tensor<float> x = relu(whole_numbers({rows, size}, 1));
  const Tensor<float> weight = whole_numbers({size, size}, 2);
  const Tensor<float> gate = whole_numbers({rows, size}, 3);
  const Tensor<float> plain = linear(x, weight);
  const Tensor<float> nearly_x = x * (1 + 0x1p-10F);  // It rounds to x.
  for (const InstructionSet set : supported_sets()) {
    INFO(set);
    const Cpu cpu({.threads = 3, .instruction_set = set, .allow_bfloat16_products = true});
    const bool rounds = detail::packed_kernel(set, DType::bfloat16).parts == 1;
    for (const bool is_gated : {false, true}) {
      Floats expected = plain.to_vector();
      for (Index i = 0; i < rows * size; ++i)
        expected[i] *= (is_gated ? gate.data()[i] : expected[i]) > 0 ? 1.0F : 0.0F;
      Floats product(rows * size);
      Scratch scratch;
      detail::multiply({.a = {(rounds ? nearly_x : x).data(), size},
                        .b = detail::MatrixView{weight.data(), size}.transposed(),
                        .c = product.data(),
                        .c_stride = size,
                        .rows = rows,
                        .columns = size,
                        .depth = size,
                        .applies_relu = !is_gated,
                        .gate = is_gated ? gate.data() : nullptr},
                       /*by_dots=*/false, cpu, scratch);
      CHECK(product == expected);
    }
  }
}

TEST_CASE("an interaction has each pair's product, at any count of vectors") {
  for (const Index count : {2, 5, 6, 11}) {
    const Tensor<float> vectors = whole_numbers({count, 19}, 4);
    const Floats products = naive_linear(vectors, vectors, Floats(count));
    Floats expected = vectors.rows(0, 1).to_vector();
    for (Index i = 0; i < count; ++i)
      expected.insert(expected.end(), products.begin() + i * count + i + 1, products.begin() + (i + 1) * count);
    for (const InstructionSet set : supported_sets()) {
      const Tensor<float> dense = to(vectors.rows(0, 1), Cpu({.instruction_set = set}));
      CHECK(pairwise_interaction(dense, vectors.rows(1, count - 1).reshape({1, dynamic})).to_vector() == expected);
    }
  }
}

TEST_CASE("a regroup copies runs of any length, and streams a large output") {
  const KTRegroupAsDict<> regroup{{"x", {"c", "a"}}, {"y", {"b", "a"}}};
  const Index streamed_rows = detail::streamed_output_bytes / (Index{7} * 1024 * 4) + 1;
  for (const auto& [rows, unit] : {std::pair<Index, Index>{3, 1}, {3, 7}, {streamed_rows, 1024}}) {
    const Tensor<float> values = whole_numbers({rows, 6 * unit}, 5);
    for (const InstructionSet set : supported_sets()) {
      const KeyedTensor<float> keyed({"a", "b", "c"}, {unit, 2 * unit, 3 * unit},
                                     to(values, Cpu({rows > 3 ? 1 : 2, nullptr, set})));
      const Dict<Tensor<float>> groups = regroup(keyed);
      const auto bytes = [](const Tensor<float>& x) {
        return std::string(reinterpret_cast<const char*>(x.clone().data()), x.type().bytes());
      };
      CHECK((bytes(groups["x"].columns(0, 3 * unit)) == bytes(keyed["c"])));
      CHECK((bytes(groups["x"].columns(3 * unit, unit)) == bytes(keyed["a"])));
      CHECK((bytes(groups["y"].columns(0, 2 * unit)) == bytes(keyed["b"])));
      CHECK((bytes(groups["y"].columns(2 * unit, unit)) == bytes(keyed["a"])));
    }
  }
}

TEST_CASE("a falling offset or a bad length is found wherever it lies") {
  constexpr Index greatest = std::numeric_limits<Index>::max();
  for (Index bags = 2; bags < 12; ++bags) {
    const Tensor<Index> values = Tensor<Index>::zeros({bags});
    for (Index at = 1; at < bags; ++at) {
      for (const Index bad : {Index{-1}, -greatest - 1, bags + 1, greatest}) {
        Ints offsets(bags + 1);
        std::iota(offsets.begin(), offsets.end(), 0);
        offsets[at] = bad;
        CHECK_ERROR("offset", JaggedTensor<Index>::from_offsets(values, offsets));
      }
      for (const Index bad : {Index{-1}, greatest}) {
        Ints lengths(bags, 1);
        lengths[at] = bad;
        CHECK_ERROR(text("got ", bad), JaggedTensor<Index>::from_lengths(values, lengths));
      }
    }
  }
}

TEST_CASE("a batch's offsets are checked again when a caller refills them") {
  const Ids batch = Ids::from_lengths({"a"}, {7, 8}, {1, 1});
  batch.offsets().mutable_data()[1] = 5;
  CHECK_ERROR("offset", Ids::from_offsets({"a"}, batch.values(), batch.offsets()));
  CHECK_ERROR("offset", JaggedTensor<Index>::from_offsets(batch.values(), batch.offsets()));
}

TEST_CASE("threads share a large permutation") {
  const Ids batch = random_batch({"a", "b", "c"}, {.samples = 20'000, .weighted = true});
  CHECK((to(batch, Cpu({.threads = 3})).permute({2, 0, 0, 1}) == batch.permute({2, 0, 0, 1})));
}
