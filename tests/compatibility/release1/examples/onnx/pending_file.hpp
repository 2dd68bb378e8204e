#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

namespace examples {

/// A file that is written under a temporary name, and replaces `path` only on `commit`. Each member throws on failure.
class PendingFile {
 public:
  explicit PendingFile(const std::filesystem::path& path)
      : path_(path), temporary_(path.string() + '.' + std::to_string(::getpid()) + ".partial") {
    if (std::filesystem::is_directory(path) || std::filesystem::is_other(path)) {
      throw std::runtime_error(path.string() + ": cannot replace it: not a regular file");
    }
    file_ = std::fopen(temporary_.c_str(), "wbx");
    check(file_ != nullptr);
  }

  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;

  ~PendingFile() {
    std::fclose(file_);
    std::remove(temporary_.c_str());
  }

  /// Buffers nothing, so that a full disk is found before this file, or one that goes with it, is committed.
  void write(std::string_view bytes) {
    check(bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file_) == 1);
    check(std::fflush(file_) == 0);
  }

  void commit() { check(::fsync(::fileno(file_)) == 0 && std::rename(temporary_.c_str(), path_.c_str()) == 0); }

 private:
  void check(bool succeeded) const {
    if (succeeded) return;
    const int error = errno;
    throw std::system_error(error, std::generic_category(), path_.string() + ": cannot write it");
  }

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  std::FILE* file_ = nullptr;
};

}  // namespace examples
