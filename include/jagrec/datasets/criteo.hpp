#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <istream>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "jagrec/datasets/cells.hpp"
#include "jagrec/datasets/criteo_columns.hpp"
#include "jagrec/datasets/delimited_reader.hpp"
#include "jagrec/sparse/keyed_jagged_tensor.hpp"

namespace jagrec {

inline constexpr Index criteo_dense_features = detail::CriteoColumns::dense_count;

/// The names of Criteo's sparse features, `cat_0` to `cat_25`.
inline const Keys& criteo_keys() {
  static const Keys keys = [] {
    std::vector<std::string> names(detail::CriteoColumns::sparse_count);
    for (std::size_t i = 0; i < names.size(); ++i) names[i] = detail::text("cat_", i);
    return Keys(std::move(names));
  }();
  return keys;
}

/// Rows of a Criteo click log as they were logged: nothing is hashed or scaled. An empty cell is 0.
template <Backend B = Cpu>
struct CriteoBatch {
  /// The counts, of [B, 13].
  Tensor<float, B> dense;
  /// One id for each sample under each of `criteo_keys()`.
  KeyedJaggedTensor<std::int64_t, B> ids;
  /// 0 or 1 for each sample, or none at all if they were not asked for.
  Tensor<float, B> labels;
  JAGREC_FIELDS(dense, ids, labels)
};

struct CriteoOptions {
  Index batch_size = 2048;
  /// Whether to read labels, which the file must then have. Otherwise it may have them or not.
  bool labels = true;
  /// What the batches compute with.
  Cpu backend{};
};

/// Streams a Criteo click log in batches, holding one batch and one megabyte of text.
///
/// Cells are separated by tabs, commas or semicolons. A header, an Id column and the label are each optional. CRLF, a
/// byte-order mark, quotes, blank lines, whole numbers written as decimals and either letter case make no difference.
class CriteoReader {
 public:
  /// Throws if the file cannot be opened.
  explicit CriteoReader(const std::filesystem::path& path, const CriteoOptions& options = {})
      : CriteoReader(detail::open_file(path), path.string(), options) {}

  /// Reads from `in`, which must outlive the reader. Errors call it `name`.
  CriteoReader(std::istream& in, std::string name, const CriteoOptions& options = {})
      : options_(options), rows_(in, std::move(name)) {
    if (options.batch_size < 1)
      detail::fail("CriteoReader", "expected a batch size of 1 or more, got ", options.batch_size);
  }

  /// The next batch, which is short if it is the last, or nothing at the end. Throws for a malformed row, naming the
  /// file, the line and the column. To skip that row, call again: the rows read before it are kept.
  std::optional<CriteoBatch<>> next() {
    while (size_ < options_.batch_size && rows_.next_row()) {
      if (!holds_cells()) continue;
      if (!columns_) find_columns();
      if (!std::ranges::equal(rows_.cells(), columns_->header)) read_sample();  // It recurs where files were joined.
    }
    return size_ == 0 ? std::nullopt : std::optional(take_batch());
  }

 private:
  using Columns = detail::CriteoColumns;

  CriteoReader(std::unique_ptr<std::istream> file, std::string name, const CriteoOptions& options)
      : CriteoReader(*file, std::move(name), options) {
    file_ = std::move(file);
  }

  void find_columns() {
    Columns columns = detail::find_criteo_columns(rows_);
    if (options_.labels && !columns.label) {
      rows_.fail_at(0, columns.header.empty() ? ": expected a label before the 39 features, got a file without labels"
                                              : ": expected a column named \"label\" in the header, got none");
    }
    columns_ = std::move(columns);
  }

  /// False for the empty rows that spreadsheets leave. In a file of features alone, though, such a row is a sample with
  /// every feature missing.
  bool holds_cells() const {
    const std::vector<std::string_view>& cells = rows_.cells();
    return std::any_of(cells.begin(), cells.end(), [](std::string_view cell) { return !cell.empty(); }) ||
           (cells.size() == Columns::feature_count && (!columns_ || columns_->count == Columns::feature_count));
  }

  void read_sample() {
    const std::vector<std::string_view>& cells = rows_.cells();
    if (cells.size() != columns_->count) {
      rows_.fail_at(std::min(cells.size(), columns_->count), ": expected ", columns_->count,
                    " columns, as in the first row, got ", cells.size());
    }
    if (columns_->ends_with_delimiter && !cells.back().empty()) {
      rows_.fail_at(cells.size() - 1, ": expected nothing after the last delimiter, as in the first row, got ",
                    detail::quoted_cell(cells.back()));
    }
    labels_.resize(size_ + 1);
    dense_.resize((size_ + 1) * Columns::dense_count);
    ids_.resize((size_ + 1) * Columns::sparse_count);
    if (columns_->label) labels_[size_] = read_label(*columns_->label);
    for (std::size_t i = 0; i < Columns::dense_count; ++i) dense_[size_ * Columns::dense_count + i] = read_count(i);
    for (std::size_t i = 0; i < Columns::sparse_count; ++i) {
      ids_[size_ * Columns::sparse_count + i] = read_category(Columns::dense_count + i);
    }
    ++size_;
  }

  float read_label(std::size_t column) const {
    const std::string_view cell = rows_.cells()[column];
    const std::optional<double> number = detail::parse_whole_number(cell, rows_.delimiter() == ';');
    if (number == 0.0 || number == 1.0) return static_cast<float>(*number);
    if (const std::string word = detail::lower_case(cell); word == "true" || word == "false")
      return word == "true" ? 1 : 0;
    // Unlabelled rows are often given an empty label, or -1.
    if (!options_.labels && (detail::is_missing(cell) || number == -1.0 || (number && columns_->label_may_be_id)))
      return 0;
    rows_.fail_at(column, " (label): expected 0 or 1, got ", detail::quoted_cell(cell));
  }

  float read_count(std::size_t feature) const {
    const std::string_view cell = rows_.cells()[columns_->features[feature]];
    if (const auto plain = detail::parse_digits<10>(cell)) return static_cast<float>(static_cast<double>(*plain));
    if (const auto number = detail::parse_whole_number(cell, rows_.delimiter() == ';'))
      return static_cast<float>(*number);
    expect_missing(feature, "a whole number without thousands separators");
    return 0;
  }

  std::int64_t read_category(std::size_t feature) const {
    const std::string_view cell = rows_.cells()[columns_->features[feature]];
    if (const auto plain = detail::parse_digits<16>(cell)) return *plain;
    if (const auto id = detail::parse_hexadecimal(cell)) return *id;
    expect_missing(feature, "a hexadecimal id of up to 16 digits");
    return 0;
  }

  void expect_missing(std::size_t feature, std::string_view otherwise) const {
    const std::size_t column = columns_->features[feature];
    if (detail::is_missing(rows_.cells()[column])) return;
    rows_.fail_at(column, " (", Columns::name_of(feature), "): expected ", otherwise, ", got ",
                  detail::quoted_cell(rows_.cells()[column]));
  }

  CriteoBatch<> take_batch() {
    const Index size = std::exchange(size_, 0);
    const Index keys = criteo_keys().size();
    std::vector<std::int64_t> key_major(keys * size);
    for (Index sample = 0; sample < size; ++sample) {
      for (Index key = 0; key < keys; ++key) key_major[key * size + sample] = ids_[sample * keys + key];
    }
    std::vector<Index> offsets(keys * size + 1);
    std::iota(offsets.begin(), offsets.end(), Index{0});
    const Cpu& cpu = options_.backend;
    return {
        Tensor<float>({dense_.begin(), dense_.begin() + size * criteo_dense_features}, cpu).reshape({size, dynamic}),
        KeyedJaggedTensor<std::int64_t>::from_offsets(criteo_keys(), {std::move(key_major), cpu},
                                                      {std::move(offsets), cpu}),
        Tensor<float>({labels_.begin(), labels_.begin() + (options_.labels ? size : 0)}, cpu)};
  }

  CriteoOptions options_;
  std::unique_ptr<std::istream> file_;
  detail::DelimitedReader rows_;
  std::optional<Columns> columns_;

  // The batch so far, a sample at a time.
  Index size_ = 0;
  std::vector<float> labels_;
  std::vector<float> dense_;
  std::vector<std::int64_t> ids_;
};

}  // namespace jagrec
