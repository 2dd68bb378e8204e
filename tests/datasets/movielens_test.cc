#include <jagrec/datasets/movielens.hpp>
#include <map>

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"

using namespace jagrec;
using namespace test;

namespace {

using Download = std::map<std::string, std::string>;

/// All that is read from `path` within a folder of these files.
std::string read_download(const Download& files, const std::string& path = "") {
  const std::filesystem::path folder = fresh_folder();
  for (const auto& [name, bytes] : files) {
    std::filesystem::create_directories((folder / name).parent_path());
    write_file(folder / name, bytes);
  }
  const MovieLens data = read_movielens(folder / path);
  std::string all;
  for (const auto& movie : data.movies) all += text(movie.id, ' ', movie.title, ' ', Keys(movie.genres), "; ");
  for (const auto& [user, movie, stars, time] : data.ratings)
    all += text(user, ' ', movie, ' ', stars, ' ', time, "; ");
  return all;
}

const std::string movies_csv =
    "movieId,title,genres\n7,\"\"\"Up\"\" Again, Caf\xC3\xA9: II\",Children's|Drama|Sci-Fi|War\n3,Untitled,(no genres "
    "listed)\n";
const std::string ratings_csv = "userId,movieId,rating,timestamp\n1,3,4.5,951868799\n";
const std::string movies_read = "7 \"Up\" Again, Caf\xC3\xA9: II [Children's, Drama, Sci-Fi, War]; 3 Untitled []; ";
const std::string download_read = movies_read + "1 1 4.5 951868799; ";

const Download ml_100k{
    {"u.data", "1\t3\t4.5\t951868799\n"},
    {"u1.base", "2\t7\t1\t5\n"},
    {"u.item",
     "7|\"Up\" Again, Caf\xE9: II|01-Jan-1995||http://films.example/?Up|0|0|0|0|1|0|0|0|1|0|0|0|0|0|0|1|0|1|0\n"
     "3|Untitled||||0|0|0|0|0|0|0|0|0|0|0|0|0|0|0|0|0|0|0\n"}};

Download ml_dat(const std::string& e_acute) {
  return {{"ratings.dat", "1::3::4.5::951868799\n"},
          {"movies.dat",
           "7::\"Up\" Again, Caf" + e_acute + ": II::Children's|Drama|Sci-Fi|War\n3::Untitled::(no genres listed)\n"}};
}

std::string read_csv(const std::string& ratings, const std::string& movies = movies_csv) {
  return read_download({{"movies.csv", movies}, {"ratings.csv", ratings}});
}

}  // namespace

TEST_CASE("every release and repackaging of MovieLens reads alike") {
  Download ml_1m = ml_dat("\xE9");
  ml_1m["users.dat"] = "1::F::1::10::00000\n";
  const std::map<std::string, Download> forms{
      {"100K", ml_100k},
      {"1M", ml_1m},
      {"10M", ml_dat("\xC3\xA9")},
      {"20M", {{"movies.csv", movies_csv}, {"ratings.csv", ratings_csv}, {"tags.csv", "userId,movieId,tag\n"}}},
      {"capitals", {{"Movies.CSV", movies_csv}, {"Ratings.CSV", ratings_csv}}},
      {"Kaggle",
       {{"movie.csv", movies_csv},
        {"rating.csv", "\"userId\",\"movieId\",\"rating\",\"timestamp\"\n1,3,4.5,2000-02-29 23:59:59\n"}}},
      {"RecBole",
       {{"ml.inter", "user_id:token\titem_id:token\trating:float\ttimestamp:float\n1\t3\t4.5\t951868799\n"},
        {"._ml.inter", "\x05\x16\x07"},
        {"ml.item",
         "item_id:token\tmovie_name:token_seq\trelease_year:token\tTYPE:TOKEN_SEQ\n"
         "7\t\"Up\" Again, Caf\xC3\xA9: II\t1995\tChildren's Drama Sci-Fi War\n3\tUntitled\t\t(no genres listed)\n"}}}};
  for (const auto& form : forms) {
    CAPTURE(form.first);
    CHECK(read_download(form.second) == download_read);
    Download unpacked{{"ml.zip", "PK\x03\x04"}};
    for (const auto& [name, bytes] : form.second) unpacked["ml/" + name] = bytes;
    CHECK(read_download(unpacked) == download_read);
  }
}

TEST_CASE("MovieLens is read the same however a toolkit or a spreadsheet saved it") {
  for (const std::string header :
       {"", "userID,itemID,rating,timestamp\n", "user,item,rating,timestamp\n", "user id,item id,rating,timestamp\n",
        "user_id,movie_id,user_rating,timestamp\n", "0,1,2,3\n", "Ratings,,,\n,,,\n",
        "Ratings; a sample\nuserId,movieId,rating,timestamp\n"}) {
    CHECK_MESSAGE(read_csv(header + "1,3,4.5,951868799") == download_read, header);
  }
  CHECK(read_csv("\xEF\xBB\xBFTimestamp;MOVIEID;user;userId;rating;\r\n951868799,0;3;x;1;4,5;\r\n;;;;;\r\n") ==
        download_read);
  CHECK(read_csv(",user_id,item_id,rating,timestamp\n0,1,3,4.500,2000-02-29T23:59:59+00:00\n") == download_read);
  CHECK(read_csv(ratings_csv + ratings_csv) == download_read + "1 1 4.5 951868799; ");
  CHECK(read_csv("1,3,4,1970-01-02\n", "movie_id,title,War,Film_Noir\n3,Up,0,1\n") ==
        "3 Up [Film-Noir]; 1 0 4 86400; ");
}

TEST_CASE("a file of ratings may be named, and may stand alone") {
  CHECK(read_download(ml_100k, "u1.base") == movies_read + "2 0 1 5; ");
  CHECK(read_download({{"u.data", "1\t9\t4\t5\n1\t3\t2\t6\n2\t9\t1\t7\n"}}, "u.data") ==
        "9  []; 3  []; 1 0 4 5; 1 1 2 6; 2 0 1 7; ");
  CHECK(read_download({{"ratings.csv",
                        "userID,itemID,rating,timestamp,title,genre\n1,9,4,5,Up,Drama|War\n2,9,1,7,Up,Drama|War\n"}}) ==
        "9 Up [Drama, War]; 1 0 4 5; 2 0 1 7; ");
}

TEST_CASE("a folder that leaves MovieLens's files in doubt is refused") {
  Download two = ml_dat("e");
  two.insert(ml_100k.begin(), ml_100k.end());
  CHECK_ERROR("u.data]. Give the path of the one to read", read_download(two));
  CHECK(read_download(two, "u.data") == download_read);
  CHECK_ERROR("expected one file of movies beside it", read_download(two, "u1.base"));
  two.insert({{"movies.csv", movies_csv}, {"ratings.csv", "2,7,1,5\n"}});
  CHECK(read_download(two) == movies_read + "2 0 1 5; ");

  CHECK_ERROR("movies.csv: cannot open it", read_download({{"ratings.csv", ratings_csv}}));
  CHECK_ERROR("Unpack the download", read_download({{"ml.zip", "PK\x03\x04"}}));
  CHECK_ERROR("ml.zip: this is not text", read_download({{"ml.zip", "PK\x03\x04"}}, "ml.zip"));
  CHECK_ERROR("absent: cannot open it", read_download({}, "absent"));
}

TEST_CASE("a bad MovieLens row is named") {
  CHECK_ERROR("ratings.csv: line 3, column 2 (movieId): expected a movie of movies.csv, got \"4\"",
              read_csv(ratings_csv + "1,4,1,1\n"));
  CHECK_ERROR("line 3, column 3 (rating): expected a number", read_csv(ratings_csv + "1,3,good,1\n"));
  CHECK_ERROR("line 3, column 4: expected 4 columns, got 3", read_csv(ratings_csv + "1,3,1\n"));
  CHECK_ERROR("(userId): expected a whole number with no mark that could separate thousands",
              read_csv("1.000,3,1,1\n"));
  CHECK_ERROR("line 1, column 1 (userId): expected a whole number", read_csv("NaN,3,1,1\n"));
  CHECK_ERROR("without a header the columns are", read_csv("1,3,951868799,4\n"));
  for (const std::string time : {"01/02/2000", "2001-02-29", "2000-02-29 24:00:00", "2000-02-29 23:59:59+01:00", ""})
    CHECK_ERROR("(timestamp): expected whole seconds since 1970, or a time in UTC", read_csv("1,3,1," + time));
  CHECK_ERROR("got none named timestamp", read_csv("userId,movieId,rating\n"));
  CHECK_ERROR("expected one column for movieId, got \"item_id\" and \"movie\"",
              read_csv("user,movie,item_id,rating,timestamp\n"));

  CHECK_ERROR("movies.csv: line 4, column 1 (movieId): expected a new movie",
              read_csv("", movies_csv + "7,Twice,War\n"));
  CHECK_ERROR("line 4, column 4: expected 3 columns, got 4", read_csv("", movies_csv + "8,Comma, The,War\n"));
  CHECK_ERROR("bars between them", read_csv("", movies_csv + "8,Listed,['War']\n"));
  CHECK_ERROR("got none named genres", read_csv("", "movieId,title,year\n"));
  CHECK_ERROR("(War): expected 0 or 1", read_csv("", "movieId,title,War\n3,Up,2\n"));
}
