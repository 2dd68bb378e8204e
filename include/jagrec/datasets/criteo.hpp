#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <istream>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/cpu/batch_kernels.hpp"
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

/// How a log writes its ids. If that is unstated they are hexadecimal, as Criteo's are, and a log that could as well be
/// decimal is refused.
enum class IdBase : std::uint8_t { unstated, hexadecimal, decimal };

struct CriteoOptions {
  Index batch_size = 2048;
  /// Whether to read labels, which the file must then have. Otherwise it may have them or not.
  bool labels = true;
  /// What the batches compute with.
  Cpu backend{};
  IdBase id_base = IdBase::unstated;
  DecimalMark decimal_mark = DecimalMark::unstated;
};

/// Streams a Criteo click log in batches, holding one batch and one megabyte of text.
///
/// Cells are separated by tabs, commas or semicolons. A header, an Id column and the label are each optional. CRLF, a
/// byte-order mark, quotes, a title, empty rows, whole numbers written as decimals and either letter case make no
/// difference.
class CriteoReader {
 public:
  /// Throws if the file cannot be opened.
  explicit CriteoReader(const std::filesystem::path& path, const CriteoOptions& options = {})
      : CriteoReader(detail::open_file(path), path.string(), options) {}

  /// Reads from `in`, which must outlive the reader. Errors call it `name`.
  CriteoReader(std::istream& in, std::string name, const CriteoOptions& options = {})
      : options_(options), rows_(in, std::move(name), Columns::feature_count) {
    if (options.batch_size < 1)
      detail::fail("CriteoReader", "expected a batch size of 1 or more, got ", options.batch_size);
  }

  /// The next batch, which is short if it is the last, or nothing at the end. Throws for a malformed row, naming the
  /// file, the line and the column. To skip that row, call again: the rows read before it are kept. Once the ids have
  /// been refused for their base, so is every later row.
  std::optional<CriteoBatch<>> next() {
    while ((size_ < options_.batch_size || doubt_) && rows_.next_row()) {
      if (!refusal_.empty()) throw Error(ErrorKind::bad_file, "", refusal_);
      if (!columns_) find_columns();
      if (std::ranges::equal(rows_.cells(), columns_->header)) continue;  // It recurs where files were joined.
      read_sample();
      if (options_.id_base == IdBase::unstated) check_id_base();
    }
    if (doubt_ && !doubt_->has_criteo_widths) refuse_doubtful_samples();
    doubt_.reset();
    return size_ == 0 ? std::nullopt : std::optional(take_batch());
  }

 private:
  using Columns = detail::CriteoColumns;

  /// Samples whose ids have only digits, and so could be decimal. They are held back until a letter shows that the log
  /// is hexadecimal. A log that ends first is taken to be so only if its ids have 8 digits, as all of Criteo's do.
  struct Doubt {
    static constexpr Index most_samples = 16;
    Index first_sample = 0;
    std::string message{};
    bool has_criteo_widths = true;
  };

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
    if (cell == "0" || cell == "1") return cell == "1" ? 1 : 0;
    const std::optional<double> number = detail::parse_small_number(cell);
    if (number == 0.0 || number == 1.0) return static_cast<float>(*number);
    if (const std::optional<bool> truth = detail::parse_truth(cell)) return *truth ? 1 : 0;
    // Unlabelled rows are often given an empty label, or -1.
    const bool is_id = columns_->label_may_be_id && number && *number == std::trunc(*number);
    if (!options_.labels && (detail::is_missing(cell) || number == -1.0 || is_id)) return 0;
    rows_.fail_at(column, " (label): expected 0 or 1, got ", detail::quoted_cell(cell));
  }

  float read_count(std::size_t feature) const {
    const std::string_view cell = rows_.cells()[columns_->features[feature]];
    if (const auto plain = detail::parse_digits<10>(cell)) return static_cast<float>(static_cast<double>(*plain));
    if (const auto number = detail::parse_whole_number(cell, options_.decimal_mark)) return static_cast<float>(*number);
    expect_missing(feature, "a whole number");
    return 0;
  }

  std::int64_t read_category(std::size_t feature) const {
    const std::string_view cell = rows_.cells()[columns_->features[feature]];
    const bool is_decimal = options_.id_base == IdBase::decimal;
    if (const auto plain = is_decimal ? detail::parse_digits<10>(cell) : detail::parse_digits<16>(cell)) return *plain;
    if (const auto id = detail::parse_id(cell, is_decimal ? 10 : 16, options_.decimal_mark)) return *id;
    expect_missing(feature, is_decimal ? "a decimal id of up to 64 bits" : "a hexadecimal id of up to 16 digits");
    return 0;
  }

  void expect_missing(std::size_t feature, std::string_view otherwise) const {
    const std::string_view cell = rows_.cells()[columns_->features[feature]];
    if (detail::is_missing(cell)) return;
    std::string_view advice;
    if (options_.decimal_mark == DecimalMark::unstated && detail::needs_decimal_mark(cell)) {
      advice =
          ", whose mark could separate thousands or start a fraction. Set CriteoOptions::decimal_mark to point or "
          "comma";
    } else if (options_.id_base != IdBase::decimal && detail::parse_id(cell, 10, options_.decimal_mark)) {
      advice = ". If the ids are decimal, set CriteoOptions::id_base to decimal";
    }
    throw Error(ErrorKind::bad_file, "", complaint(feature, otherwise).append(advice));
  }

  std::string complaint(std::size_t feature, std::string_view expected) const {
    const std::size_t column = columns_->features[feature];
    return detail::text(rows_.place_of(column), " (", Columns::name_of(feature), "): expected ", expected, ", got ",
                        detail::quoted_cell(rows_.cells()[column]));
  }

  /// Looks at the ids of the sample just read.
  void check_id_base() {
    for (std::size_t i = 0; i < Columns::sparse_count; ++i) {
      const std::size_t feature = Columns::dense_count + i;
      const std::string_view cell = rows_.cells()[columns_->features[feature]];
      if (detail::is_missing(cell)) continue;
      const std::optional<std::int64_t> as_decimal = detail::parse_id(cell, 10, options_.decimal_mark);
      if (!as_decimal) {
        options_.id_base = IdBase::hexadecimal;
        doubt_.reset();
        return;
      }
      if (as_decimal == ids_[(size_ - 1) * Columns::sparse_count + i]) continue;
      if (!doubt_) doubt_ = Doubt{size_ - 1, complaint(feature, "a hexadecimal id")};
      if (std::min(cell.find_first_of(".,"), cell.size()) != Columns::id_digits) doubt_->has_criteo_widths = false;
    }
    if (doubt_ && size_ - doubt_->first_sample > Doubt::most_samples) refuse_doubtful_samples();
  }

  [[noreturn]] void refuse_doubtful_samples() {
    const Doubt doubt = *std::exchange(doubt_, std::nullopt);
    size_ = doubt.first_sample;
    refusal_ =
        doubt.message +
        " among ids without letters, which could be decimal. Set CriteoOptions::id_base to decimal or hexadecimal";
    throw Error(ErrorKind::bad_file, "", refusal_);
  }

  CriteoBatch<> take_batch() {
    const Index size = std::min(size_, options_.batch_size);
    const Index keys = criteo_keys().size();
    std::vector<std::int64_t> key_major(keys * size);
    for (Index sample = 0; sample < size; ++sample) {
      for (Index key = 0; key < keys; ++key) key_major[key * size + sample] = ids_[sample * keys + key];
    }
    std::vector<Index> offsets(keys * size + 1);
    std::iota(offsets.begin(), offsets.end(), Index{0});
    const Cpu& cpu = options_.backend;
    CriteoBatch<> batch{
        Tensor<float>({dense_.begin(), dense_.begin() + size * criteo_dense_features}, cpu).reshape({size, dynamic}),
        KeyedJaggedTensor<std::int64_t>::from_offsets(criteo_keys(), {std::move(key_major), cpu},
                                                      {std::move(offsets), cpu}),
        Tensor<float>({labels_.begin(), labels_.begin() + (options_.labels ? size : 0)}, cpu)};
    labels_.erase(labels_.begin(), labels_.begin() + size);
    dense_.erase(dense_.begin(), dense_.begin() + size * criteo_dense_features);
    ids_.erase(ids_.begin(), ids_.begin() + size * keys);
    size_ -= size;
    return batch;
  }

  CriteoOptions options_;
  std::unique_ptr<std::istream> file_;
  detail::DelimitedReader rows_;
  std::optional<Columns> columns_;
  std::optional<Doubt> doubt_;
  std::string refusal_;

  // The samples that no batch has taken yet, one after another.
  Index size_ = 0;
  std::vector<float> labels_;
  std::vector<float> dense_;
  std::vector<std::int64_t> ids_;
};

}  // namespace jagrec
