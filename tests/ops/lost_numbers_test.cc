// Conversions that overflow, and sums of many terms.

#include <jagrec/jagrec.hpp>

#include "tests/support/batches.hpp"
#include "tests/support/probe.hpp"

namespace test::lost_numbers {

using namespace jagrec;

TEST_CASE("a cast refuses a finite number that would become infinite, and no other") {
  CHECK(cast<float>(cast<Float16>(Tensor<float>{65519.996F, -infinity})).to_vector() == Floats{65504, -infinity});
  CHECK(std::isnan(cast<Float16>(Tensor<double>{nan}).item()));
  CHECK(cast<BFloat16>(Tensor<float>{0x1.FEFFFEp127F}).item() == 0x1.FEp127F);
  CHECK(cast<double>(Tensor<double>{1e300}).item() == 1e300);
  CHECK_ERROR("cast: expected numbers that float16 can hold, got -65520 at element 1",
              cast<Float16>(Tensor<float>{1, -65520}));
  CHECK_ERROR("float16 can hold, got 65536", cast<Float16>(Tensor<BFloat16>{BFloat16(65536)}));
  CHECK_ERROR("float16 can hold, got 1e+300", cast<Float16>(Tensor<double>{1e300}));
  CHECK_ERROR("bfloat16 can hold, got 3.39618e+38", cast<BFloat16>(Tensor<float>{0x1.FFp127F}));
  CHECK_ERROR("float32 can hold, got 1e+39", cast<float>(Tensor<double>{1e39}));
  CHECK_ERROR("multiply: expected a number that float32 can hold, got 1e+39", Tensor<float>{1} * 1e39);
  CHECK_ERROR("subtract: expected a number that float32 can hold, got -1e+39", -1e39 - Tensor<float>{1});
}

TEST_CASE("a cast and a regroup name the first number that overflows, whichever thread meets one") {
  const KTRegroupAsDict<> towers{{"x", {"a"}}, {"y", {"c", "b"}}};
  for (const Index first : {3, 99'993, 199'983}) {
    Floats numbers(200'000, 1);
    for (Index i = first; i < std::ssize(numbers); i += 10) numbers[i] = 70'000;
    const Tensor<float> values = to(matrix(20'000, numbers), Cpu({.threads = 3}));
    CHECK_ERROR(text("got 70000 at element ", first).c_str(), cast<Float16>(values));
    CHECK_ERROR(
        text("regroup: group \"y\": expected numbers that float16 can hold, got 70000 at element ", first / 10 * 8 + 4)
            .c_str(),
        towers.as<Float16>(KeyedTensor<float>({"a", "b", "c"}, {2, 5, 3}, values)));
    // Columns that no group takes are not converted.
    CHECK_NOTHROW(towers.as<Float16>(KeyedTensor<float>({"a", "unused", "b", "c"}, {2, 2, 3, 3}, values)));
  }
}

// Added up in float, they would be off by 0.1%.
TEST_CASE("a gradient of 200,000 equal terms keeps its value") {
  constexpr Index samples = 200'000;
  const auto error = [](const auto& parameters, const auto& loss, const auto& batch) {
    const auto run = differentiate(trace_function(parameters, loss, batch)).template run<Tensor<float>>(batch);
    const Floats gradient = run.gradients.values().front().to_dense().to_vector();
    return distance(gradient, Floats(gradient.size(), samples * 0.1F));
  };
  const auto of_bias = [](const auto& bias, const auto& x) { return sum(x + bias) * 0.1F; };
  CHECK(error(Tensor<float>{0, 0}, of_bias, Tensor<float>::zeros({samples, 2})) < 1e-6);
  CHECK(error(matrix(2, {0, 0}), of_bias, Tensor<float>::zeros({samples, 2, 1})) < 1e-6);

  const Ids ids = Ids::from_lengths({"a"}, Ints(samples), Ints(samples, 1));
  const auto of_row = [](const auto& bags, const auto& batch) { return sum(bags(batch).values()) * 0.1F; };
  const EmbeddingBagCollection<> bags{{"a", 1, 2}};
  CHECK(error(bags, of_row, ids) < 2e-5);
  CHECK(error(bags, of_row, ids.deduplicate()) < 1e-6);
  const auto of_position = [](const auto& positions, const auto& batch) {
    return sum(positions(batch).weights()) * 0.1F;
  };
  CHECK(error(PositionWeightedModuleCollection<>{{"a", 1}}, of_position, ids) < 1e-6);
}

TEST_CASE("rows are summed exactly wherever their uses end among the pieces") {
  constexpr Index piece = detail::most_float_terms;
  const Ints uses{piece - 1, piece, 1, piece + 1, 2 * piece, 3, 2 * piece};
  Ints ids;
  for (Index row = 0; row < std::ssize(uses); ++row) ids.insert(ids.end(), uses[row], row);
  const Ids batch = Ids::from_lengths({"a"}, ids, {std::ssize(ids)});
  const auto loss = [](const auto& bags, const auto& bag) { return sum(bags(bag).values()); };
  const auto run =
      differentiate(trace_function(EmbeddingBagCollection<>{{"a", 7, 1}}, loss, batch)).run<Tensor<float>>(batch);
  CHECK(distance(run.gradients.values().front().to_dense().to_vector(),
                 std::vector<double>(uses.begin(), uses.end())) == 0);
}

}  // namespace test::lost_numbers
