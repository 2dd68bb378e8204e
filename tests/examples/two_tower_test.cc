// The two_tower program, run as its users run it.

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"

using namespace test;

namespace {

std::filesystem::path folder_with(const std::string& movies, const std::string& ratings) {
  auto folder = fresh_folder();
  write_file(folder / "movies.csv", movies);
  write_file(folder / "ratings.csv", ratings);
  return folder;
}

}  // namespace

TEST_CASE("alone, it beats the most popular movies on data that it calls synthetic, and serves a variable batch") {
  const Outcome outcome = run_command("examples/two_tower");
  REQUIRE(outcome.status == 0);
  for (const char* words : {"synthetic", "against 1000 candidates", "the same scores"})
    CHECK(outcome.out.find(words) != std::string::npos);
  CHECK(figure(outcome.out, "two_tower") > 0.5);
  CHECK(figure(outcome.out, "with_int8_tables") > 0.5);
  CHECK(figure(outcome.out, "most_popular") < 0.2);
}

TEST_CASE("recall counts held-out movies among those not seen") {
  // User 1 holds out movies 5 to 9. User 2 makes 5, 6 and 19 the most popular that user 1 has not seen.
  std::string listed;
  std::string rated = "2,5,1,0\n2,6,1,0\n2,19,1,0\n";
  for (int movie = 0; movie < 20; ++movie) listed += text(movie, ",Title,Genre\n");
  for (int movie = 0; movie < 10; ++movie) rated += text("1,", movie, ",1,", movie, '\n');
  const Outcome outcome =
      run_command(text("BUILD_WORKING_DIRECTORY=", folder_with(listed, rated), " examples/two_tower --data . --top 3"));
  CHECK(figure(outcome.out, "most_popular") == 0.4);

  const std::filesystem::path alone = fresh_folder() / "ml.inter";
  write_file(alone, "user_id:token,item_id:token,rating:float,timestamp:float\n" + rated);
  const Outcome untitled = run_command(text("examples/two_tower --data ", alone));
  CHECK_MESSAGE(untitled.out.find("  - movie 19\n") != std::string::npos, untitled.err);

  const Outcome refused = run_command(text("examples/two_tower --data ", folder_with(listed, "1,3,4.5,100\n")));
  CHECK(refused.status == 1);
  CHECK(refused.err == "two_tower: expected a user who rated at least 10 movies, got none\n");
}
