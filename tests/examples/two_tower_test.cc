// The two_tower program, run as its users run it, and the reader of its data.

#include <jagrec/datasets/movielens.hpp>

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"

using namespace jagrec;
using namespace test;

namespace {

std::filesystem::path folder_with(const std::string& movies, const std::string& ratings) {
  auto folder = fresh_folder();
  write_file(folder / "movies.csv", movies);
  write_file(folder / "ratings.csv", ratings);
  return folder;
}

std::string contents(const std::string& movies, const std::string& ratings) {
  const MovieLens data = read_movielens(folder_with(movies, ratings));
  std::string all;
  for (const auto& movie : data.movies) all += text(movie.id, ' ', movie.title, ' ', Keys(movie.genres), "; ");
  for (const auto& [user, movie, stars, time] : data.ratings)
    all += text(user, ' ', movie, ' ', stars, ' ', time, "; ");
  return all;
}

const char* const movies = "movieId,title,genres\n7,\"\"\"Up\"\", Again\",Drama|War\n3,Untitled,(no genres listed)\n";
const char* const ratings = "userId,movieId,rating,timestamp\n1,3,4.5,100\n";

}  // namespace

TEST_CASE("MovieLens is read the same however a spreadsheet saved it") {
  const std::string expected = "7 \"Up\", Again [Drama, War]; 3 Untitled []; 1 1 4.5 100; ";
  CHECK(contents(movies, ratings) == expected);
  CHECK(contents(movies, "1,3,4.5,100") == expected);
  CHECK(contents(movies, "\xEF\xBB\xBFTimestamp;MOVIEID;note;userId;rating;\r\n100,0;3;x;1;4,5;\r\n;;;;;\r\n") ==
        expected);
}

TEST_CASE("a bad MovieLens row is named") {
  CHECK_ERROR("ratings.csv: line 3, column 2 (movieId): expected a movie of movies.csv, got \"4\"",
              contents(movies, text(ratings, "1,4,1,1\n")));
  CHECK_ERROR("line 3, column 3 (rating): expected a number", contents(movies, text(ratings, "1,3,good,1\n")));
  CHECK_ERROR("line 3, column 4: expected 4 columns, got 3", contents(movies, text(ratings, "1,3,1\n")));
  CHECK_ERROR("movies.csv: line 4, column 1 (movieId): expected a new movie",
              contents(text(movies, "7,Twice,War\n"), ratings));
  CHECK_ERROR("line 4, column 4: expected 3 columns, got 4", contents(text(movies, "8,Comma, The,War\n"), ratings));
  CHECK_ERROR("got none named timestamp", contents(movies, "userId,movieId,rating\n"));
  CHECK_ERROR("movies.csv: cannot open it", read_movielens(fresh_folder()));
}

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

  const Outcome refused = run_command(text("examples/two_tower --data ", folder_with(movies, ratings)));
  CHECK(refused.status == 1);
  CHECK(refused.err == "two_tower: expected a user who rated at least 10 movies, got none\n");
}
