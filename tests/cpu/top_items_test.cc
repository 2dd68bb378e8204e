#include <jagrec/cpu/kernels.hpp>
#include <jagrec/formats/row_codec.hpp>
#include <jagrec/ops/top_items.hpp>
#include <numeric>

#include "tests/support/checks.hpp"
#include "tests/support/instruction_sets.hpp"

namespace test::top_item_search {
namespace {

using namespace jagrec;

TEST_CASE("the top items are those of a sort, for every format, block and group of queries") {
  constexpr Index rows = 700;
  constexpr Index width = 19;
  constexpr Index k = 7;
  // Whole numbers, which every format holds and every order sums exactly. Many scores tie.
  std::mt19937 random(0);
  Floats numbers(rows * width);
  for (std::size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = i % width < 2 ? (i % width == 0 ? 0 : 255) : static_cast<float>(random() % 3 * 17);
  for (const Index count : {1, 70}) {
    Floats queries(count * width);
    for (float& number : queries) number = static_cast<float>(random() % 3) - 1;
    Ints excluded;
    Ints offsets{0};
    Ints expected;
    for (Index query = 0; query < count; ++query) {
      std::vector<std::pair<float, Index>> ranked;
      for (Index row = rows - 1; row >= 0; --row) {
        const float score =
            std::inner_product(&queries[query * width], &queries[query * width] + width, &numbers[row * width], 0.0F);
        random() % 3 == 0 ? excluded.push_back(row) : ranked.push_back({-score, row});
      }
      offsets.push_back(std::ssize(excluded));
      std::ranges::partial_sort(ranked, ranked.begin() + k);
      for (Index i = 0; i < k; ++i) expected.push_back(ranked[i].second);
    }
    for (const DataType format :
         {DataType::fp32, DataType::fp16, DataType::int8, DataType::int8_fp32_scale, DataType::int4}) {
      const auto table =
          detail::make_rows({}, detail::storage_type(format, rows, width), format, width,
                            [&](Index row, float* to) { std::copy_n(&numbers[row * width], width, to); });
      for (const InstructionSet set : supported_sets()) {
        INFO(text(count, ' ', format, ' ', set));
        const auto own = Tensor(queries, Cpu({.threads = 3, .instruction_set = set})).reshape({count, width});
        const auto best = call(detail::TopItems{k, format}, own, table, Tensor(excluded), Tensor(offsets));
        CHECK(best[1].as<Index>().to_vector() == expected);
      }
    }
  }
}

TEST_CASE("among the top items NaN is first, and places that no row fills come last") {
  const auto best = call(detail::TopItems{6}, matrix(1, {1}), matrix(5, {-0.0F, -infinity, nan, 0, -2}), AnyTensor<>(),
                         AnyTensor<>());
  CHECK(best[1].as<Index>().to_vector() == Ints{2, 0, 3, 4, 1, -1});
  const Floats scores = best[0].as<float>().to_vector();
  CHECK(std::isnan(scores[0]));
  CHECK(Floats(scores.begin() + 1, scores.end()) == Floats{0, 0, -2, -infinity, -infinity});
}

}  // namespace
}  // namespace test::top_item_search
