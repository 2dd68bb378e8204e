#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <filesystem>
#include <iostream>
#include <jagrec/datasets/criteo.hpp>
#include <jagrec/dist/communicator.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "examples/dlrm_cli/commands.hpp"

namespace dlrm {

/// A message of the library's, with the flag that stands for one of its options.
inline std::string with_flag(std::string message, std::string_view option, std::string_view flag) {
  if (const std::size_t at = message.rfind(option); at != std::string::npos) message.replace(at, option.size(), flag);
  return message;
}

using jagrec::Index;
using Batch = jagrec::CriteoBatch<>;

inline std::string name_of(const std::string& data) { return data == "-" ? "standard input" : data; }

/// A click log in a file or on standard input, whose errors name this program's flags.
class Log {
 public:
  Log(const std::string& data, const LogFormat& format, jagrec::CriteoOptions options)
      : reader_(open(data, format, std::move(options))) {}

  std::optional<Batch> next() {
    try {
      return reader_.next();
    } catch (const jagrec::Error& error) {
      const std::string message = with_flag(error.what(), "CriteoOptions::id_base", "--id-base");
      throw jagrec::Error(with_flag(message, "CriteoOptions::decimal_mark", "--decimal-mark"));
    }
  }

 private:
  static jagrec::CriteoReader open(const std::string& data, const LogFormat& format, jagrec::CriteoOptions options) {
    if (format.id_base == "hexadecimal") options.id_base = jagrec::IdBase::hexadecimal;
    if (format.id_base == "decimal") options.id_base = jagrec::IdBase::decimal;
    if (format.decimal_mark == "point") options.decimal_mark = jagrec::DecimalMark::point;
    if (format.decimal_mark == "comma") options.decimal_mark = jagrec::DecimalMark::comma;
    return data == "-" ? jagrec::CriteoReader(std::cin, name_of(data), options) : jagrec::CriteoReader(data, options);
  }

  jagrec::CriteoReader reader_;
};

/// False for standard input and other pipes.
inline bool can_be_read_twice(const std::string& data) { return data != "-" && !std::filesystem::is_other(data); }

/// From what a batch's tensors hold. The ids are key-major.
inline Batch make_batch(std::vector<float> dense, std::vector<std::int64_t> ids, std::vector<float> labels,
                        const jagrec::Cpu& cpu) {
  const Index rows = std::ssize(labels);
  const jagrec::Tensor<Index> lengths(std::vector<Index>(ids.size(), 1), cpu);
  return {jagrec::Tensor<float>(std::move(dense), cpu).reshape({rows, jagrec::criteo_dense_features}),
          jagrec::KeyedJaggedTensor<std::int64_t>::from_lengths(jagrec::criteo_keys(), {std::move(ids), cpu}, lengths),
          jagrec::Tensor<float>(std::move(labels), cpu)};
}

/// How far a log has been read.
struct LogPosition {
  Index rows = 0;
  /// Of those rows, to tell this log from another.
  Index checksum = 0;
  friend bool operator==(const LogPosition&, const LogPosition&) = default;
};

/// A labelled log that rank 0 reads, so it may be a pipe, and whose batches are dealt out: each rank gets a run of
/// rows, which is empty if there are too few to go round. Everything but `position` is collective.
class DealtLog {
 public:
  /// It deals on a channel of its own, since a pipeline may call `next` from another thread.
  DealtLog(std::string data, const LogFormat& format, const jagrec::CriteoOptions& options,
           const jagrec::Communicator& world)
      : data_(std::move(data)), cpu_(options.backend), channel_(world.duplicate()) {
    if (channel_.rank() == 0) reader_.emplace(data_, format, options);
  }

  /// This rank's rows of the next batch, or nothing at the end. Throws for a malformed row, or a log of none.
  std::optional<Batch> next() {
    const Index rows_before = position_.rows;
    std::optional<Batch> whole = read();
    if (position_.rows == 0) throw std::runtime_error(name_of(data_) + ": expected rows of a click log, got none");
    if (position_.rows == rows_before || channel_.size() == 1) return whole;

    const Index rows = position_.rows - rows_before;
    std::vector<std::int64_t> ids;
    for (int rank = 0; whole && rank < channel_.size(); ++rank) {
      const Index first = first_row(rank, rows);
      const std::vector<std::int64_t> run =
          whole->ids.slice(first, first_row(rank + 1, rows) - first).values().to_vector();
      ids.insert(ids.end(), run.begin(), run.end());
    }
    // Named, since the ranks must make these calls in one order.
    auto own_ids = deal(std::move(ids), rows, jagrec::criteo_keys().size());
    auto dense = deal(whole ? whole->dense.to_vector() : std::vector<float>(), rows, jagrec::criteo_dense_features);
    auto labels = deal(whole ? whole->labels.to_vector() : std::vector<float>(), rows, 1);
    return make_batch(std::move(dense), std::move(own_ids), std::move(labels), cpu_);
  }

  /// Over all ranks, after the last batch that was read.
  const LogPosition& position() const { return position_; }

  /// Passes over whole batches. False if they do not lead there.
  bool skip_to(const LogPosition& target) {
    for (Index before = -1; before < position_.rows && position_.rows < target.rows; read()) before = position_.rows;
    return position_ == target;
  }

 private:
  /// The whole batch, on rank 0.
  std::optional<Batch> read() {
    std::optional<Batch> whole = reader_ ? reader_->next() : std::nullopt;
    if (whole) advance(*whole);
    position_ = channel_.all_gather(position_).front();
    return whole;
  }

  static std::uint64_t bits_of(float number) { return std::bit_cast<std::uint32_t>(number); }
  static std::uint64_t bits_of(std::int64_t number) { return number; }
  static std::uint64_t mix(std::uint64_t sum, std::uint64_t bits) {
    return (std::rotl(sum, 5) ^ bits) * 0x9E3779B97F4A7C15U;
  }

  void advance(const Batch& whole) {
    auto sum = static_cast<std::uint64_t>(position_.checksum);
    const auto add = [&](const auto& numbers) {
      const auto* const first = numbers.data();
      std::for_each(first, first + numbers.numel(), [&](auto number) { sum = mix(sum, bits_of(number)); });
    };
    add(whole.labels);
    add(whole.dense);
    add(whole.ids.values());
    position_ = {position_.rows + whole.labels.numel(), static_cast<Index>(sum >> 1U)};
  }

  Index first_row(int rank, Index rows) const { return rows * rank / channel_.size(); }

  /// This rank's part of what rank 0 has: `width` numbers for each of `rows`, one rank's after another's.
  template <class T>
  std::vector<T> deal(std::vector<T> whole, Index rows, Index width) const {
    const auto start = [&](int rank) { return first_row(rank, rows) * width; };
    std::vector<T> own(start(channel_.rank() + 1) - start(channel_.rank()));
    std::vector<jagrec::Message> send(channel_.size());
    std::vector<jagrec::Message> receive(channel_.size());
    for (int rank = 0; reader_ && rank < channel_.size(); ++rank)
      send[rank] = {whole.data() + start(rank), (start(rank + 1) - start(rank)) * Index{sizeof(T)}};
    receive[0] = {own.data(), std::ssize(own) * Index{sizeof(T)}};
    channel_.all_to_all(send, receive);
    return own;
  }

  std::string data_;
  jagrec::Cpu cpu_;
  jagrec::Communicator channel_;
  std::optional<Log> reader_;
  LogPosition position_;
};

}  // namespace dlrm
