#pragma once

// Reads any text as a Criteo log, skipping the rows that are refused.

#include <algorithm>
#include <jagrec/datasets/criteo.hpp>
#include <sstream>

#include "tests/fuzz/target.hpp"

namespace fuzz::criteo {

using namespace jagrec;

inline std::vector<std::string> seeds() {
  using Columns = detail::CriteoColumns;
  const std::vector<std::string> counts{"3", "", "-1", "2.0", "1e2", "\"7\"", "NA", "+4"};
  const std::vector<std::string> ids{"68fd1e64", "", "0xFF", "12.0", " a ", "null"};
  std::vector<std::string> logs;
  for (const char delimiter : {'\t', ',', ';'}) {
    std::string header = "label";
    std::string row;
    for (std::size_t i = 0; i < Columns::feature_count; ++i) {
      header += delimiter + Columns::name_of(i);
      row += delimiter + (i < Columns::dense_count ? counts[i % counts.size()] : ids[i % ids.size()]);
    }
    logs.push_back(detail::text('1', row, "\n0", row, "\n\n1", row));
    logs.push_back(detail::text("\xEF\xBB\xBFsep=", delimiter, "\r\nId", delimiter, header, "\r\n7", delimiter, "true",
                                row, "\r\n"));
    logs.push_back(detail::text(row.substr(1), delimiter, '\r', row.substr(1), delimiter));
  }
  std::string numbered = "A title\ny";
  std::string digits = "\n1";
  for (std::size_t i = Columns::feature_count; i-- > 0;) {
    numbered += detail::text(i < Columns::dense_count ? "|dense_" : "|sparse_", i);
    digits += i % 2 == 0 ? "|12345678" : "|10";
  }
  logs.push_back(
      detail::text(numbered, digits, digits, '\n', std::string(Columns::feature_count, '|'), digits, ".000"));
  logs.push_back(detail::text(numbered, digits, digits, "\n0|a", digits.substr(digits.find('|', 3)), digits));
  return logs;
}

/// The samples' counts, in order.
inline std::vector<float> read_all(const std::string& log, const CriteoOptions& options) {
  std::istringstream in(log);
  CriteoReader reader(in, "log", options);
  std::vector<float> counts;
  for (std::size_t calls = 0; calls <= log.size() + 1; ++calls) {
    try {
      const auto batch = reader.next();
      if (!batch) return counts;
      const Index samples = batch->dense.size(0);
      require(samples <= options.batch_size && batch->ids.stride() == samples, "a batch has its samples' ids");
      require(batch->labels.numel() == (options.labels ? samples : 0), "a batch has the labels asked for");
      for (const float label : batch->labels.to_vector()) require(label == 0 || label == 1, "a label is 0 or 1");
      for (const float count : batch->dense.to_vector()) counts.push_back(count);
    } catch (const Error& error) {
      require(std::string_view(error.what()).starts_with("log: "), "an error names the file");
    }
  }
  require(false, "a reader that skips bad rows comes to an end");
  return counts;
}

inline void run(std::string_view input) {
  const std::string log(input);
  const CriteoOptions one_at_a_time{.batch_size = 1,
                                    .labels = input.size() % 2 == 0,
                                    .id_base = static_cast<IdBase>(input.size() / 2 % 3),
                                    .decimal_mark = static_cast<DecimalMark>(input.size() / 6 % 3)};
  CriteoOptions three_at_a_time = one_at_a_time;
  three_at_a_time.batch_size = 3;
  // Sometimes a long blank line comes first, so that the reader's buffer ends within the input.
  const std::size_t blanks = input.size() % 128 == 1 ? detail::LineReader::max_line_bytes - input.size() / 2 : 0;
  require(read_all(log, one_at_a_time) == read_all(std::string(blanks, ' ') + '\n' + log, three_at_a_time),
          "the samples depend on neither the batch size nor a blank line");
}

inline constexpr Target target{"criteo", seeds, run};

}  // namespace fuzz::criteo
