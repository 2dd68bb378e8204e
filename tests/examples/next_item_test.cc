// The next_item program, run as its users run it.

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"

namespace test::next_items {
namespace {

Outcome run_in(const std::filesystem::path& folder, const std::string& options) {
  return run_command(text("BUILD_WORKING_DIRECTORY=", folder, " examples/next_item ", options));
}

TEST_CASE(
    "alone, each model beats the most popular films on data that it calls synthetic, and is served from its file") {
  for (const std::string model : {"hstu", "sasrec"}) {
    const std::filesystem::path folder = fresh_folder();
    const Outcome outcome = run_in(folder, "--epochs 12 --model " + model);
    REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
    CHECK(outcome.out.starts_with("synthetic"));
    CHECK(figure(outcome.out, model + ": hr@10") > 0.6);
    CHECK(figure(outcome.out, "most_popular: hr@10") < 0.2);
    CHECK(std::ranges::count(outcome.out.substr(outcome.out.find("top ten")), '\n') == 11);
    CHECK(outcome.err.find("epoch 12 of 12") != std::string::npos);
    CHECK(std::filesystem::exists(folder / "next_item.safetensors"));
  }
}

TEST_CASE("each user's last rating by time, and then by the file's order, is ranked among the films not rated") {
  // Without the held-out 3, 1 and 2, the order of popularity is 0, 1, 2, 3. So they rank second, first and third.
  const std::filesystem::path folder = fresh_folder();
  write_file(folder / "movies.csv", "0,A,Drama\n1,B,Drama\n2,C,Drama\n3,D,Drama\n");
  write_file(folder / "ratings.csv", "1,3,1,9\n1,0,1,5\n1,1,1,6\n2,0,1,7\n2,1,1,7\n3,2,1,0\n");
  const Outcome outcome = run_in(folder, "--data . --epochs 1 --negatives 0");
  REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
  CHECK(outcome.out.find("most_popular: hr@10=1.0000 ndcg@10=0.7103\n") != std::string::npos);
  CHECK(outcome.out.ends_with("next_item.safetensors:\n  - C\n"));

  CHECK(run_in(folder, "--data . --user 9").err == "next_item: --user: no rating is by user 9\n");
  CHECK(run_in(folder, "--save absent/model").err.starts_with("next_item: --save: expected a file in a folder that"));
}

}  // namespace
}  // namespace test::next_items
