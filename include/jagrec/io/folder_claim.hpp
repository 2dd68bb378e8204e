#pragma once

#include <sys/file.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <system_error>
#include <utility>

#include "jagrec/io/file.hpp"

namespace jagrec::detail {

struct ClaimedFolder : FileDescriptor {
  using FileDescriptor::FileDescriptor;
  mutable std::atomic<bool> has_delta_writer{false};
};

/// Keeps other processes from saving checkpoints or deltas in a folder, until its last copy goes or the process ends in
/// any way.
using FolderClaim = std::shared_ptr<const ClaimedFolder>;

/// Makes the folder if it is missing. Throws if another process has claimed it. On a file system without locks every
/// claim succeeds.
inline FolderClaim claim_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail("cannot make the folder", error.message());
  auto claim = std::make_shared<const ClaimedFolder>(folder, O_RDONLY | O_DIRECTORY);
  struct stat status{};
  if (!claim->is_open() || ::fstat(claim->get(), &status) != 0) fail_with_errno("cannot open the folder");

  // A lock belongs to one descriptor, so the pipelines of a process share that one.
  static std::mutex mutex;
  static std::map<std::pair<dev_t, ino_t>, std::weak_ptr<const ClaimedFolder>> claims;
  const std::scoped_lock lock(mutex);
  std::erase_if(claims, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const ClaimedFolder>& known = claims[{status.st_dev, status.st_ino}];
  if (FolderClaim shared = known.lock()) return shared;
  if (::flock(claim->get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("the folder is in use", "another job that is still running saves there");
  }
  known = claim;
  return claim;
}

/// As above, and it also throws while this process has another such claim.
inline FolderClaim claim_folder_for_deltas(const std::filesystem::path& folder) {
  const FolderClaim claim = claim_folder(folder);
  if (claim->has_delta_writer.exchange(true))
    fail("the folder is in use", "this process has another DeltaWriter for it");
  return {claim.get(), [claim](const ClaimedFolder* /*itself*/) { claim->has_delta_writer = false; }};
}

}  // namespace jagrec::detail
