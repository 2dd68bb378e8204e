#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <utility>

namespace dlrm {

/// Reports an epoch on standard error: a line that updates itself on a terminal, and a final one anywhere.
class Progress {
 public:
  explicit Progress(int epoch) : epoch_(epoch) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// Leaves the terminal ready for an error message.
  ~Progress() {
    if (line_is_open_) std::fputc('\n', stderr);
  }

  void add(std::int64_t rows, float mean_loss) {
    rows_ += rows;
    total_loss_ += static_cast<double>(mean_loss) * static_cast<double>(rows);
    if (on_terminal_ && Clock::now() - shown_ > std::chrono::milliseconds(100)) show();
  }

  /// Ends the report, if there were any rows.
  void finish() {
    if (rows_ > 0) show();
    if (std::exchange(line_is_open_, false)) std::fputc('\n', stderr);
  }

 private:
  using Clock = std::chrono::steady_clock;

  void show() {
    shown_ = Clock::now();
    const auto rows = static_cast<double>(rows_);
    std::fprintf(stderr, "%sepoch %d: %.0f rows, training loss %.4f, %.0f rows/s", line_is_open_ ? "\r\033[K" : "",
                 epoch_, rows, total_loss_ / rows, rows / std::chrono::duration<double>(shown_ - started_).count());
    line_is_open_ = true;
  }

  int epoch_;
  bool on_terminal_ = ::isatty(STDERR_FILENO) == 1;
  bool line_is_open_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point shown_{};
  std::int64_t rows_ = 0;
  double total_loss_ = 0;
};

}  // namespace dlrm
