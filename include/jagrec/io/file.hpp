#pragma once

#include <fcntl.h>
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
  fail(action, std::generic_category().message(errno));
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

struct MappedFile {
  std::shared_ptr<void> memory;
  Index size = 0;

  std::byte* data() const { return static_cast<std::byte*>(memory.get()); }
};

/// The mapping is copy-on-write: writing to it never changes the file.
inline MappedFile map_file(const std::filesystem::path& path) {
  const FileDescriptor file(path, O_RDONLY | O_NONBLOCK);  // Opening a pipe would otherwise wait for its writer.
  struct stat status{};
  if (!file.is_open() || ::fstat(file.get(), &status) != 0) fail_with_errno("cannot open it");
  if (!S_ISREG(status.st_mode)) fail("cannot map it", "not a regular file");
  if (status.st_size == 0) return {};
  const auto size = static_cast<std::size_t>(status.st_size);
  void* const address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
  if (address == MAP_FAILED) fail_with_errno("cannot map it");
  return {{address, [size](void* mapping) { ::munmap(mapping, size); }}, status.st_size};
}

/// Writes a temporary file beside `path` and renames it on `commit`, so that readers see the old file or all of the
/// new one, and programs that have the old one mapped keep it. Without a commit, it leaves nothing behind.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path) {
    std::error_code error;
    path_ = std::filesystem::weakly_canonical(path, error);  // Writes through a link, not over it.
    if (error) fail("cannot write it", error.message());
    struct stat old{};
    const bool replaces = ::stat(path_.c_str(), &old) == 0;
    if (replaces && !S_ISREG(old.st_mode)) fail("cannot replace it", "not a regular file");
    for (int attempt = 0; !file_ || !file_->is_open(); ++attempt) {
      temporary_ = path_.parent_path() / text(".jagrec-", ::getpid(), '-', attempt, ".partial");
      file_ = std::make_unique<FileDescriptor>(temporary_, O_WRONLY | O_CREAT | O_EXCL);
      if (!file_->is_open() && errno != EEXIST) fail_with_errno("cannot write it");
    }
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

}  // namespace jagrec::detail
