// Every kernel for packed products that this processor runs, against a naive reference.

#include <jagrec/cpu/kernels.hpp>
#include <jagrec/cpu/product/packed_run.hpp>
#include <random>

#include "tests/support/checks.hpp"
#include "tests/support/instruction_sets.hpp"

using namespace jagrec;
using namespace test;

namespace {

struct PackedCase {
  Index rows;
  Index columns;
  Index depth;
  /// Of two sources, each as wide as the depth.
  std::vector<detail::InputRun> runs;
};

/// A product whose every format is exact: its numbers are whole, and each row's inputs span 252.
class ExactProduct {
 public:
  ExactProduct(const PackedCase& sizes, DType dtype)
      : sizes_(sizes), op_{{dtype, sizes.columns, sizes.depth}, sizes.runs, {add, multiply}} {
    std::mt19937 random(sizes.depth);
    const auto whole = [&](Index count, int least, int most) {
      Floats numbers(count);
      for (float& number : numbers)
        number = random() % 3 == 0 ? 0 : static_cast<float>(static_cast<int>(random() % (most - least + 1)) + least);
      return numbers;
    };
    weight_ = whole(sizes.columns * sizes.depth, sizes.depth > 200 ? -3 : -128, sizes.depth > 200 ? 3 : 127);
    for (Floats& source : sources_) source = whole(sizes.rows * sizes.depth, -100, 152);
    const detail::InputRun& first = sizes.runs.front();
    for (Index row = 0; row < sizes.rows; ++row) {
      sources_[first.source][row * sizes.depth + first.column] = -100;
      sources_[first.source][row * sizes.depth + first.column + 1] = 152;
    }
    terms_ = whole(3 * op_.layout.padded_columns(), -1, 1);
    addend_ = whole(sizes.columns, -9, 9);
    gate_ = whole(sizes.rows * sizes.columns, -1, 1);
  }

  Floats& source(int i) { return sources_[i]; }

  Floats expected() const {
    const Index padded = op_.layout.padded_columns();
    Floats results;
    for (Index i = 0; i < sizes_.rows * sizes_.columns; ++i) {
      const Index column = i % sizes_.columns;
      double sum = 0;
      for (const detail::InputRun& run : sizes_.runs) {
        for (Index k = 0; k < run.count; ++k) {
          sum += sources_[run.source][i / sizes_.columns * sizes_.depth + run.column + k] *
                 weight_[column * sizes_.depth + run.input + k];
        }
      }
      const double result = (sum * terms_[column] + terms_[padded + column] + addend_[column]) * gate_[i];
      results.push_back(std::max(static_cast<float>(result), terms_[2 * padded + column]));
    }
    return results;
  }

  Floats run(InstructionSet set, bool extends, const Cpu& cpu = {}) {
    const DType dtype = op_.layout.dtype;
    std::vector<std::byte> narrow(weight_.size() * size_of(dtype));
    for (Index i = 0; i < std::ssize(weight_); ++i)
      detail::convert_element(weight_.data(), i, DType::float32, narrow.data(), i, dtype);
    std::vector<std::int32_t> packed(op_.layout.packed_type().shape.numel());
    detail::pack_weight(
        op_.layout, [&](Index column) -> const void* { return &narrow[column * sizes_.depth * size_of(dtype)]; },
        packed.data());
    const auto matrix_of = [](Floats& numbers, Index width) {
      return TensorRef{{DType::float32, {std::ssize(numbers) / width, width}}, numbers.data()};
    };
    const std::array operands{TensorRef{op_.layout.packed_type(), packed.data()},
                              TensorRef{op_.layout.terms_type(), terms_.data()},
                              matrix_of(addend_, sizes_.columns),
                              matrix_of(gate_, sizes_.columns),
                              matrix_of(sources_[0], sizes_.depth),
                              matrix_of(sources_[1], sizes_.depth)};
    Floats results(sizes_.rows * sizes_.columns);
    std::array outputs{matrix_of(results, sizes_.columns)};
    Scratch scratch;
    const auto no_memory = [](Index /*output*/, const TensorType& /*type*/) -> void* { return nullptr; };
    detail::run_packed_linear(op_, detail::packed_kernel(set, dtype, extends), cpu,
                              {operands, outputs, scratch, no_memory});
    return results;
  }

 private:
  static constexpr auto add = static_cast<Index>(detail::ElementwiseFunction::add);
  static constexpr auto multiply = static_cast<Index>(detail::ElementwiseFunction::multiply);

  PackedCase sizes_;
  detail::PackedLinear op_;
  Floats weight_;
  std::array<Floats, 2> sources_;
  Floats terms_;
  Floats addend_;
  Floats gate_;
};

}  // namespace

TEST_CASE("packed products are exact in every format, at every remainder of a tile, a panel, a word and a block") {
  std::vector<PackedCase> cases{{1, 70, 2100, {{1, 0, 0, 2100}}},
                                {7, 17, 2100, {{0, 5, 3, 1030}, {1, 0, 1033, 2}, {1, 9, 1050, 1049}}},
                                {45, 200, 61, {{0, 0, 0, 61}}},
                                {1, 150, 61, {{0, 0, 0, 61}}},
                                {1, 33, 40, {{1, 7, 1, 2}, {0, 0, 3, 6}, {0, 20, 10, 1}, {1, 1, 22, 17}}}};
  for (Index rows = 1; rows <= 14; ++rows)
    cases.push_back({rows, 9 * rows - 8, rows + 3, {{0, 1, rows % 3, rows + 1}}});
  const Cpu threads({.threads = 3});
  for (const PackedCase& sizes : cases) {
    for (const DType dtype : {DType::float32, DType::bfloat16, DType::int8}) {
      ExactProduct product(sizes, dtype);
      const Floats expected = product.expected();
      for (const InstructionSet set : supported_sets()) {
        INFO(text(sizes.rows, " by ", sizes.columns, " by ", sizes.depth, " in ", dtype, " with ", set));
        CHECK(distance(product.run(set, /*extends=*/false), expected) == 0);
        CHECK(distance(product.run(set, /*extends=*/true, threads), expected) == 0);
      }
    }
  }
}

TEST_CASE("a row that is not finite spoils its own outputs, and no others") {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::int8}) {
    for (const float bad : {test::nan, infinity, -infinity}) {
      ExactProduct product({3, 5, 21, {{0, 0, 0, 21}}}, dtype);
      const Floats expected = product.expected();
      product.source(0)[21 + 19] = bad;
      for (const InstructionSet set : supported_sets()) {
        const Floats results = product.run(set, /*extends=*/true);
        for (Index i = 0; i < 15; ++i) {
          if (i / 5 != 1) CHECK(results[i] == expected[i]);
          if (i / 5 == 1 && (std::isnan(bad) || dtype == DType::int8)) CHECK(std::isnan(results[i]));
        }
      }
    }
  }
}
