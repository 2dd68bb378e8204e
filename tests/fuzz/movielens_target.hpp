#pragma once

// Reads any two texts as MovieLens's movies and ratings. A form feed parts them in the input.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <jagrec/datasets/movielens.hpp>

#include "tests/fuzz/target.hpp"
#include "tests/support/files.hpp"

namespace fuzz::movielens {

inline std::vector<std::string> seeds() {
  return {
      "movieId,title,genres\n7,\"\"\"Up\"\", "
      "Again\",Drama|War\n\fRatings\nuser,item,rating,timestamp\n1,7,4.5,2005-04-30 23:59:00\n",
      "7|Caf\xE9||||0|0|0|0|1|0|0|0|1|0|0|0|0|0|0|1|0|1|0\n\f1::7::4::100\n",
      "item_id:token\tmovie_title:token_seq\tclass:token_seq\n7\tUp\tDrama War\n\f0;1;2;3\n1;7,0;4,5;1e2\n",
      "\fuser_id,movie_id,user_rating,timestamp,movie_title,War\n1,7,4,100,Up,1\n"};
}

inline void run(std::string_view input) {
  const std::size_t feed = std::min(input.find('\f'), input.size());
  const std::string_view movies = input.substr(0, feed);
  const std::filesystem::path folder = "download";
  std::filesystem::remove_all(folder);
  std::filesystem::create_directory(folder);
  if (!movies.empty()) test::write_file(folder / (movies.starts_with('7') ? "u.item" : "ml.item"), std::string(movies));
  test::write_file(folder / "ml.inter", std::string(input.substr(std::min(feed + 1, input.size()))));

  const jagrec::MovieLens data = jagrec::read_movielens(folder);
  for (const jagrec::MovieLens::Rating& rating : data.ratings) {
    require(rating.movie >= 0 && rating.movie < std::ssize(data.movies), "a rating is of a listed movie");
    require(std::isfinite(rating.stars), "stars are finite");
  }
}

inline constexpr Target target{"movielens", seeds, run};

}  // namespace fuzz::movielens
