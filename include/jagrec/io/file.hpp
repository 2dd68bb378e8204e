#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"

namespace jagrec::detail {

/// Throws the reason for the system call that has just failed.
[[noreturn]] inline void fail_with_errno(std::string_view action) {
  fail(ErrorKind::bad_file, action, std::generic_category().message(errno));
}

class FileDescriptor {
 public:
  FileDescriptor(const std::filesystem::path& path, int flags)
      : number_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;

  ~FileDescriptor() {
    if (is_open()) ::close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

/// A regular file, open for reading.
class InputFile {
 public:
  /// Without O_NONBLOCK, opening a pipe would wait for its writer.
  explicit InputFile(const std::filesystem::path& path) : file_(path, O_RDONLY | O_NONBLOCK) {
    struct stat status{};
    if (!file_.is_open() || ::fstat(file_.get(), &status) != 0) fail_with_errno("cannot open it");
    if (!S_ISREG(status.st_mode)) fail(ErrorKind::bad_file, "cannot read it", "not a regular file");
    size_ = status.st_size;
  }

  /// When it was opened.
  Index size() const { return size_; }

  void read(Index offset, Index size, void* destination) const {
    for (Index done = 0; done < size;) {
      const Index got = ::pread(file_.get(), static_cast<std::byte*>(destination) + done, size - done, offset + done);
      if (got == 0) fail(ErrorKind::bad_file, "cannot read it", "the file was cut short while it was open");
      if (got < 0 && errno != EINTR) fail_with_errno("cannot read it");
      if (got > 0) done += got;
    }
  }

  /// The first `size` bytes.
  std::string read_text(Index size) const {
    std::string bytes(size, '\0');
    read(0, size, bytes.data());
    return bytes;
  }

  /// All of a file that is not empty. The mapping outlives this object, and writing to it never changes the file.
  std::shared_ptr<void> map(bool is_writable) const {
    const int protection = is_writable ? PROT_READ | PROT_WRITE : PROT_READ;
    void* const start = ::mmap(nullptr, size_, protection, MAP_PRIVATE | MAP_NORESERVE, file_.get(), 0);
    if (start == MAP_FAILED) fail_with_errno("cannot map it");
    return {start, [size = size_](void* mapping) { ::munmap(mapping, size); }};
  }

 private:
  FileDescriptor file_;
  Index size_ = 0;
};

/// Writes a temporary file beside `path` and renames it on `commit`, so that readers see the old file or all of the
/// new one, and programs that have the old one mapped keep it. Without a commit, it leaves nothing behind.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path) {
    std::error_code error;
    path_ = std::filesystem::weakly_canonical(path, error);  // Writes through a link, not over it.
    if (error) fail(ErrorKind::bad_file, "cannot write it", error.message());
    struct stat old{};
    const bool replaces = ::stat(path_.c_str(), &old) == 0;
    if (replaces && !S_ISREG(old.st_mode)) fail(ErrorKind::bad_file, "cannot replace it", "not a regular file");
    for (int attempt = 0; !file_ || !file_->is_open(); ++attempt) {
      temporary_ = path_.parent_path() / text(".jagrec-", ::getpid(), '-', attempt, ".partial");
      file_ = std::make_unique<FileDescriptor>(temporary_, O_WRONLY | O_CREAT | O_EXCL);
      if (!file_->is_open() && errno != EEXIST) fail_with_errno("cannot write it");
    }
    ::flock(file_->get(), LOCK_EX | LOCK_NB);  // For `remove_partial_files`. Some file systems have no locks.
    if (replaces) ::fchmod(file_->get(), old.st_mode & 0777U);  // Some file systems have no modes.
  }

  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  ~AtomicFile() {
    if (!committed_) ::unlink(temporary_.c_str());
  }

  void write(const void* data, Index size) {
    for (Index done = 0; done < size;) {
      const Index written = ::write(file_->get(), static_cast<const std::byte*>(data) + done, size - done);
      if (written < 0 && errno != EINTR) fail_with_errno("cannot write it");
      if (written > 0) done += written;
    }
  }

  /// The next write is at the start, over what is there.
  void rewind() {
    if (::lseek(file_->get(), 0, SEEK_SET) != 0) fail_with_errno("cannot write it");
  }

  void commit() {
    if (::fsync(file_->get()) != 0) fail_with_errno("cannot write it");
    if (::rename(temporary_.c_str(), path_.c_str()) != 0) fail_with_errno("cannot replace it");
    committed_ = true;
    // Makes the rename outlast a power cut, where the file system can sync a directory.
    const FileDescriptor directory(path_.has_parent_path() ? path_.parent_path() : ".", O_RDONLY);
    if (directory.is_open()) ::fsync(directory.get());
  }

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  std::unique_ptr<FileDescriptor> file_;
  bool committed_ = false;
};

/// Those of AtomicFiles whose writers were killed.
inline void remove_partial_files(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(".jagrec-") || !name.ends_with(".partial")) continue;
    const FileDescriptor file(entry, O_RDONLY | O_NONBLOCK);
    const bool is_being_written = ::flock(file.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!is_being_written) std::filesystem::remove(entry, ignored);
  }
}

}  // namespace jagrec::detail
