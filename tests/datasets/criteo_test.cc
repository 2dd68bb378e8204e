#include <functional>
#include <jagrec/datasets/criteo.hpp>
#include <map>
#include <sstream>

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"

using namespace jagrec;
using namespace test;

namespace {

using Sheet = std::vector<Strings>;

/// Made-up rows of a label, 13 counts and 26 categories, with some cells empty.
Sheet sample_rows(unsigned count = 5) {
  std::mt19937 random(0);
  Sheet rows(count);
  for (Strings& row : rows) {
    row.push_back(std::to_string(random() % 2));
    for (int i = 0; i < 13; ++i)
      row.push_back(random() % 5 == 0 ? "" : std::to_string(static_cast<int>(random() % 2000) - 2));
    for (int i = 0; i < 26; ++i)
      row.push_back(random() % 5 == 0 ? "" : (std::ostringstream() << std::hex << random()).str());
  }
  return rows;
}

std::string join(const Sheet& rows, const std::string& delimiter = "\t", const std::string& ending = "\n") {
  std::string file;
  for (const Strings& row : rows) {
    for (const std::string& cell : row) file += (&cell == row.data() ? "" : delimiter) + cell;
    file += ending;
  }
  return file;
}

Sheet with_header(Sheet rows, const std::string& label = "Label", const std::string& dense = "I",
                  const std::string& sparse = "C", int first = 1) {
  Strings header{label};
  for (int i = 0; i < 39; ++i) header.push_back(i < 13 ? text(dense, first + i) : text(sparse, first + i - 13));
  rows.insert(rows.begin(), header);
  return rows;
}

Sheet with_ids(Sheet rows, const std::string& first_cell) {
  for (std::size_t i = 0; i < rows.size(); ++i)
    rows[i].insert(rows[i].begin(), i == 0 ? first_cell : std::to_string(i));
  return rows;
}

Sheet without_labels(Sheet rows) {
  for (Strings& row : rows) row.erase(row.begin());
  return rows;
}

Sheet respelled(Sheet rows, std::size_t first, std::size_t end, const std::function<std::string(std::string)>& change) {
  for (Strings& row : rows) std::transform(&row[first], &row[end - 1] + 1, &row[first], change);
  return rows;
}

Sheet with_cell(std::size_t row, std::size_t column, const std::string& cell) {
  Sheet rows = sample_rows();
  rows[row][column] = cell;
  return rows;
}

/// Every number in the file.
Ints read_with(const CriteoOptions& options, const std::string& file) {
  std::istringstream in(file);
  CriteoReader reader(in, "log", options);
  Ints numbers;
  while (const auto batch = reader.next()) {
    for (const float label : batch->labels.to_vector()) numbers.push_back(static_cast<Index>(label));
    for (const float count : batch->dense.to_vector()) numbers.push_back(static_cast<Index>(count));
    std::ranges::copy(batch->ids.values().to_vector(), std::back_inserter(numbers));
  }
  return numbers;
}

Ints read(const std::string& file, bool labels = true, Index batch_size = 2) {
  return read_with({.batch_size = batch_size, .labels = labels}, file);
}

/// With its columns sorted by their names, as text.
Sheet alphabetized(const Sheet& rows) {
  std::map<std::string, std::size_t> columns;
  for (const std::string& name : rows[0]) columns.emplace(name, columns.size());
  Sheet sorted(rows.size());
  for (const auto& [name, column] : columns) {
    for (std::size_t row = 0; row < rows.size(); ++row) sorted[row].push_back(rows[row][column]);
  }
  return sorted;
}

/// With a header of `prefix` and each column's number.
Sheet with_column_numbers(Sheet rows, const std::string& prefix) {
  Strings header;
  while (header.size() < rows[0].size()) header.push_back(text(prefix, header.size()));
  rows.insert(rows.begin(), header);
  return rows;
}

Sheet with_every_id(const Sheet& rows, const std::string& id) {
  return respelled(rows, 14, 40, [&](const auto&) { return id; });
}

}  // namespace

TEST_CASE("rows become batches of raw counts and key-major ids") {
  Sheet rows(3, Strings(40));
  rows[0][0] = rows[2][0] = "1";
  rows[1][0] = "0";
  rows[1][1] = "-2";
  rows[0][14] = "ffffffff";
  rows[1][14] = "0000000a";
  rows[1][39] = "FFFFFFFFFFFFFFFF";
  const std::filesystem::path path = fresh_folder() / "log.tsv";
  write_file(path, join(rows));
  CriteoReader reader(path, {.batch_size = 2});
  const CriteoBatch<> batch = reader.next().value();
  CHECK(batch.labels.to_vector() == Floats{1, 0});
  CHECK(batch.dense.columns(0, 2).to_vector() == Floats{0, 0, -2, 0});
  CHECK(text(batch.ids["cat_0"], batch.ids["cat_25"]) == "[[4294967295], [10]][[0], [-1]]");
  CHECK(reader.next().value().dense.shape() == Shape{1, 13});
  CHECK_FALSE(reader.next());
  CHECK_FALSE(reader.next());
}

TEST_CASE("every way of keeping a log reads as the clean one does") {
  const Sheet rows = sample_rows();
  const Ints clean = read(join(rows));
  REQUIRE(clean.size() == 5 * 40);
  const auto suffixed = [&](const std::string& suffix) {
    return respelled(rows, 0, 14, [&](const auto& c) { return c.empty() ? c : c + suffix; });
  };
  const Sheet quoted = respelled(with_header(rows), 0, 40, [](const auto& cell) { return '"' + cell + '"'; });
  Sheet reversed = with_header(rows);
  for (Strings& row : reversed) std::ranges::reverse(row);
  Sheet unnumbered = with_header(rows);
  for (int i = 1; i < 40; ++i) unnumbered[0][i] = std::string(40 - i, 'x');
  const std::string mark = "\xEF\xBB\xBF";
  const std::map<std::string, std::string> files{
      {"commas", join(rows, ",")},
      {"semicolons", join(rows, ";")},
      {"spaces after commas", join(rows, " , ")},
      {"CRLF", join(rows, "\t", "\r\n")},
      {"a delimiter after each row", join(rows, ",", ",\n")},
      {"and ids too", join(with_ids(rows, "7"), ",", ",\n")},
      {"CR", join(rows, "\t", "\r")},
      {"no last line ending", join(rows).substr(0, join(rows).size() - 1)},
      {"blank lines", "\n \n" + join(rows, "\t", "\n\r\n\t\n")},
      {"empty spreadsheet rows", std::string(39, ',') + '\n' + join(rows, ",", '\n' + std::string(39, ',') + '\n')},
      {"byte-order mark", mark + join(rows)},
      {"Excel's separator line", "sep=;\n" + join(rows, ";")},
      {"Kaggle's header", join(with_header(rows))},
      {"TorchRec's header", join(with_header(rows, "label", "int_", "cat_", 0))},
      {"an unknown header", join(with_header(rows, "outcome", "count", "category"))},
      {"names that are also hexadecimal", join(with_header(rows, "label", "f", "e"))},
      {"Kaggle's names from 0", join(with_header(rows, "label", "I", "C", 0))},
      {"TorchRec's names from 1", join(with_header(rows, "label", "int_", "cat_", 1))},
      {"some of TorchRec's names", join(with_header(rows, "label", "dense_", "cat_", 0))},
      {"an unknown header and a delimiter after each row", join(with_header(rows, "y", "n", "k"), ",", ",\n")},
      {"pandas's header", join(with_column_numbers(rows, ""), ",")},
      {"names without numbers", join(unnumbered)},
      {"RecBole's header",
       join(respelled(with_header({}), 0, 40, [](const auto& name) { return name + ":token"; })) + join(rows)},
      {"a title", "Clicks of day 1\n" + join(rows)},
      {"a title with other delimiters", "\"Clicks\" of day 1; sampled, unsorted, raw\n\n" + join(with_header(rows))},
      {"a title in a spreadsheet",
       "Clicks" + std::string(39, ',') + "\nRows,5" + std::string(38, ',') + '\n' + join(with_header(rows), ",")},
      {"columns in another order", join(reversed)},
      {"an id column", join(with_ids(rows, "10000000"))},
      {"a named id column", join(with_ids(with_header(rows, "LABEL", "i", "c"), "ID"), ",")},
      {"pandas's index", join(with_ids(with_header(rows), ""), ",")},
      {"quotes", mark + join(quoted, ";", "\r\n")},
      {"files joined",
       mark + join(with_header({rows[0], rows[1]})) + mark + join(with_header({rows.begin() + 2, rows.end()}))},
      {"decimals", join(suffixed(".0"), ",")},
      {"four decimal places", join(suffixed(".0000"))},
      {"decimal commas", join(suffixed(",00"), ";")},
      {"exponents", join(suffixed(".0e+00"))},
      {"NA", join(respelled(rows, 1, 40, [](const auto& cell) { return cell.empty() ? "NA" : cell; }))},
      {"upper case", join(respelled(rows, 14, 40, [](std::string cell) {
         std::ranges::transform(cell, cell.begin(),
                                [](char letter) { return static_cast<char>(std::toupper(letter)); });
         return cell;
       }))}};
  for (const auto& file : files) CHECK_MESSAGE(read(file.second) == clean, file.first);
  const Sheet numeric_id = with_cell(0, 14, "241546e0");
  CHECK(read(join(numeric_id, ",", ",\n")) == read(join(numeric_id)));
  CHECK(read(join(with_cell(0, 20, "12345678.0"))) == read(join(with_cell(0, 20, "0x12345678"))));
}

TEST_CASE("features read alike with or without labels and ids") {
  const Sheet rows = sample_rows();
  const Ints clean = read(join(rows), false);
  REQUIRE(clean.size() == 5 * 39);
  for (const Sheet& variant :
       {without_labels(rows), without_labels(with_header(rows)), with_ids(without_labels(rows), "0"),
        with_ids(without_labels(with_header(rows)), "Id"), with_ids(without_labels(with_header(rows)), "row_id"),
        with_ids(without_labels(with_header(rows, "", "n", "k")), "row_id"),
        respelled(rows, 0, 1, [](const auto&) { return "-1"; })}) {
    CHECK(read(join(variant), false) == clean);
    CHECK_ERROR("label", read(join(variant)));
  }
}

TEST_CASE("a title or a row of only separators is no sample, even in a log without labels") {
  const Sheet rows = without_labels(sample_rows());
  const Ints clean = read(join(rows), false);
  for (const char* delimiter : {"\t", ",", ";"}) {
    const std::string empty = join({Strings(39)}, delimiter);
    CHECK(read(text(empty, join(rows, delimiter, '\n' + empty)), false) == clean);
    CHECK(read(text("Feb", empty, join(rows, delimiter)), false) == clean);
  }
  for (const std::size_t column : {0, 38}) {
    Strings sparse(39);
    sparse[column] = column == 0 ? "NA" : "feed";
    CHECK(read(join({sparse}), false).size() == 39);
  }
}

TEST_CASE("numbered names go by their numbers, in whatever order the columns are") {
  const Sheet rows = sample_rows();
  const Ints clean = read(join(rows));
  Sheet one_run = with_column_numbers(rows, "f");
  one_run[0][0] = "y";
  std::mt19937 random(0);
  for (Sheet named :
       {with_header(rows, "click", "dense_", "sparse_"), with_header(rows, "label", "num", "cat", 0),
        with_header(rows, "label", "dense_", "cat_", 0), with_header(rows, "label", "I", "C", 0), one_run}) {
    CHECK_MESSAGE(read(join(alphabetized(named))) == clean, named[0][1]);
    const std::mt19937 order(random());
    for (Strings& row : named) std::ranges::shuffle(row, std::mt19937(order));
    CHECK_MESSAGE(read(join(named)) == clean, named[0][1]);
  }
  for (const char* prefix : {"", "_c"}) CHECK(read(join(alphabetized(with_column_numbers(rows, prefix)))) == clean);

  for (const char* suffix : {"_v2", "_log1p", ":float32", "_30d_v1"}) {
    Sheet suffixed = with_header(rows, "click", "dense_", "sparse_");
    for (std::size_t column = 1; column < 40; ++column) suffixed[0][column] += suffix;
    CHECK_MESSAGE(read(join(alphabetized(suffixed))) == clean, suffix);
  }
  Sheet from_one = with_column_numbers(rows, "");
  for (std::string& name : from_one[0]) name = text(std::stoi(name) + 1);
  CHECK(read(join(from_one)) == clean);

  Sheet gap = with_header(rows, "click", "dense_", "sparse_");
  gap[0][13] = "dense_20";
  CHECK(read(join(gap)) == clean);
  CHECK_ERROR("must be numbered from first to last", read(join(alphabetized(gap))));

  Sheet windows = gap;
  for (const auto& [column, name] : {std::pair(1, "clicks_30d"), std::pair(2, "clicks_7d"), std::pair(3, "clicks_1d")})
    windows[0][column] = name;
  CHECK(read(join(windows)) == clean);
}

TEST_CASE("ids that could be decimal are refused until their base is stated") {
  const Sheet rows = sample_rows(40);
  const Sheet decimal =
      respelled(rows, 14, 40, [](const auto& id) { return id.empty() ? "NA" : text(std::stoull(id, nullptr, 16)); });
  CHECK(read_with({.batch_size = 2, .id_base = IdBase::decimal}, join(decimal)) == read(join(rows)));
  for (const Sheet& doubtful :
       {decimal, Sheet{decimal[0]}, with_every_id(rows, "12345678"), with_every_id({rows[0]}, "10.0")}) {
    std::istringstream in(join(doubtful));
    CriteoReader reader(in, "log", {.batch_size = 1});
    CHECK_ERROR("could be decimal. Set CriteoOptions::id_base", reader.next());
  }
  // A caller that skips bad rows is not given the last few as hexadecimal.
  std::istringstream eight_digits(join(with_every_id(sample_rows(20), "12345678")));
  CriteoReader skipping(eight_digits, "log");
  for (int call = 0; call < 4; ++call) CHECK_ERROR("could be decimal", skipping.next());
  CHECK(!skipping.next());

  const auto last_id = [&](const std::string& id, IdBase base) {
    return read_with({.id_base = base}, join(with_every_id({rows[0]}, id))).back();
  };
  CHECK(last_id("10", IdBase::hexadecimal) == 16);
  CHECK(last_id("10.0", IdBase::decimal) == 10);
  CHECK(last_id("-10", IdBase::decimal) == -10);
  CHECK(last_id("18446744073709551615", IdBase::decimal) == -1);
  CHECK_ERROR("expected a decimal id", last_id("1a", IdBase::decimal));
  CHECK_ERROR("expected a decimal id", last_id("1.76E+09", IdBase::decimal));
  CHECK_ERROR("set CriteoOptions::id_base to decimal", last_id("-10", IdBase::unstated));
}

TEST_CASE("hexadecimal ids need no option because they happen to be digits") {
  const Sheet rows = sample_rows();
  CHECK(read(join(with_every_id({rows[0]}, "12345678"))).back() == 0x12345678);
  CHECK(read(join(with_every_id(rows, "7"))).back() == 7);
  const std::string late_letters =
      join(with_every_id(rows, "10")) + join(rows) + join(with_every_id(sample_rows(40), "10"));
  for (const Index batch_size : {1, 2, 7, 100}) {
    CHECK(read(late_letters, true, batch_size) ==
          read_with({.batch_size = batch_size, .id_base = IdBase::hexadecimal}, late_letters));
  }
}

TEST_CASE("1.000 is one or a thousand only once the decimal mark is stated") {
  const auto count = [](const std::string& cell, DecimalMark mark, const std::string& delimiter = "\t") {
    return read_with({.batch_size = 1, .decimal_mark = mark}, join(with_cell(0, 1, cell), delimiter))[1];
  };
  for (const char* delimiter : {"\t", ",", ";"}) {
    for (const char* cell : {"1.000", "\"1,000\"", "-12.000", "1.382", "1.000.000"})
      CHECK_ERROR("Set CriteoOptions::decimal_mark", count(cell, DecimalMark::unstated, delimiter));
  }
  CHECK_ERROR("Set CriteoOptions::decimal_mark", read(join(with_cell(0, 20, "1.000"))));
  CHECK(count("0.000", DecimalMark::unstated) == 0);
  CHECK(count("1382.000", DecimalMark::unstated) == 1382);
  CHECK(count("1.000", DecimalMark::point) == 1);
  CHECK(count("1.000", DecimalMark::comma) == 1000);
  CHECK(count("1,000", DecimalMark::comma) == 1);
  CHECK(count("-1,234,567.00", DecimalMark::point) == -1234567);
  for (const char* cell : {"1.382", "12,0", "1,00,000", "1.0,000"})
    CHECK_ERROR("expected a whole number", count(cell, DecimalMark::point));
  CHECK(read(join(with_cell(0, 0, "1.000"))).front() == 1);
}

TEST_CASE("a file longer than the buffer reads whole, wherever its lines are cut") {
  const Sheet rows = sample_rows(4500);
  const Ints clean = read(join(rows), true, 1000);
  CHECK(clean.size() == 4500 * 40);
  const std::string crlf = join(rows, "\t", "\r\n");
  const std::size_t buffer = detail::LineReader::max_line_bytes + 2;
  const std::string shift(buffer - 1 - crlf.rfind('\r', buffer - 1), ' ');  // Puts a CR at the buffer's very end.
  CHECK(read(shift + crlf, true, 1000) == clean);
  CHECK_ERROR("line 4501,", read(shift + crlf + "x", true, 1000));
}

TEST_CASE("a malformed row is named by file, line and column") {
  CHECK_ERROR("log: line 3, column 6 (I5): expected a whole number", read(join(with_cell(2, 5, "abc"))));
  CHECK_ERROR("line 1, column 2 (I1)", read(join(with_cell(0, 1, "I1"))));
  CHECK_ERROR("line 1, column 1 (label): expected 0 or 1, got \"yes\"", read(join(with_cell(0, 0, "yes"))));
  CHECK_ERROR("line 2, column 1 (label)", read(join(with_cell(1, 0, "2"))));
  CHECK_ERROR("line 2, column 1 (label)", read(join(with_cell(1, 0, ""))));
  CHECK_ERROR("line 2, column 1 (label)", read(join(with_cell(1, 0, "x")), false));
  CHECK_ERROR("line 9, column 40 (C26): expected a hexadecimal id",
              read(join(with_cell(4, 39, "12xy"), "\t", "\r\n\r\n")));
  for (const char* count : {"1.5", "inf", "1e40", "1,382", "--1", "1 2"})
    CHECK_ERROR("column 3 (I2)", read(join(with_cell(1, 2, count))));
  for (const char* count : {"1.000", "1,000"}) CHECK_ERROR("column 3 (I2)", read(join(with_cell(1, 2, count), ";")));
  for (const char* id : {"-1", "1ffffffffffffffff", "1.5", ".0", "1.00E+12"})
    CHECK_ERROR("(C1)", read(join(with_cell(1, 14, id))));
  CHECK_ERROR("line 2, column 41: expected 40 columns", read(join(with_cell(1, 39, "a\tb"))));
  CHECK_ERROR("line 6, column 3: expected 40 columns, as in the first row, got 2", read(join(sample_rows()) + "1\t2"));
  CHECK_ERROR("line 2, column 5: expected a closing quote", read(join(with_cell(1, 4, "\"7"))));
  CHECK_ERROR("line 1, column 3: expected 39 features", read("1\t2\n" + join(sample_rows())));
  CHECK_ERROR("got only text, from \"hello\" on line 2", read("\nhello\n"));
  CHECK_ERROR("expected a table of 39 or more columns, separated by tabs", read(join(sample_rows(200), " ")));
  CHECK_ERROR("line 6, column 2: expected 40 columns", read(join(sample_rows()) + "A title below\n"));
  CHECK_ERROR("a column named \"label\"", read(join(with_header(sample_rows(), "is_mobile"))));
  Sheet incomplete = with_ids(with_header(sample_rows()), "Id");
  for (Strings& row : incomplete) row.erase(row.begin() + 29);
  CHECK_ERROR("one column named C15 in the header, got 0", read(join(incomplete)));
  Sheet renamed = with_header(sample_rows());
  renamed[0][5] = "I4";
  CHECK_ERROR("column 6: expected one column named I4 in the header, got 2", read(join(renamed)));
}

TEST_CASE("a caller may skip a malformed row and lose no other") {
  std::istringstream in(join(with_cell(2, 30, "zz")));
  CriteoReader reader(in, "log");
  CHECK_ERROR("line 3", reader.next());
  CHECK(reader.next().value().labels.numel() == 4);
}

TEST_CASE("a caller may skip a line that is too long, wherever it ends") {
  for (const std::size_t length : {(1 << 20) + 1, (1 << 20) + 2, 3 << 20}) {
    for (const char* ending : {"\n", "\r\n"}) {
      std::istringstream in(std::string(length, '1') + ending + join(with_cell(1, 30, "zz")));
      CriteoReader reader(in, "log");
      CHECK_ERROR("line 1, column 1: expected a line of at most 1048576 bytes", reader.next());
      CHECK_ERROR("line 3, column 31", reader.next());
      CHECK(reader.next().value().labels.numel() == 4);
    }
  }
}

TEST_CASE("what is not a text file is refused") {
  CHECK(read("").empty());
  CHECK_ERROR("at most 1048576 bytes", read(std::string(3 << 20, '1')));
  using namespace std::string_literals;
  // How gzip, zip, xz, zstd, bzip2, Parquet and UTF-16 start, and a file of zeros.
  for (const std::string& start : {"\x1F\x8B\x08"s, "PK\x03\x04"s,
                                   "\xFD"
                                   "7zXZ\0"s,
                                   "\x28\xB5\x2F\xFD\x04"s, "BZh91AY&SY\xA1\n\xC3\x01"s, "PAR1\x15"s,
                                   "\xFF\xFE"
                                   "1\0"s,
                                   std::string(2 << 20, '\0')}) {
    CHECK_ERROR("log: this is not text", read(start));
  }
  CHECK_ERROR("absent.tsv: cannot open it: No such file", CriteoReader(fresh_folder() / "absent.tsv"));
  CHECK_ERROR("cannot read it: Is a directory", CriteoReader(fresh_folder()).next());
  CHECK_ERROR("batch size", read("", true, 0));
}
