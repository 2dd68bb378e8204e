#pragma once

// What a server sees of deltas. The bodies are in deploy/follow.hpp.

#include <chrono>
#include <filesystem>
#include <memory>

#include "jagrec/io/load.hpp"
#include "jagrec/runtime/live_program.hpp"

namespace jagrec {

struct ModelVersion {
  Index number = 0;
  /// When the trainer began to write it, by the trainer's clock.
  std::chrono::system_clock::time_point written_at{};
};

/// A program, and which version it is.
template <Eager B = Cpu>
struct ModelSnapshot {
  std::shared_ptr<const Program<B>> program{};
  ModelVersion version{};
};

namespace detail {
template <Eager B>
class Follower;
}

/// Serves the newest version in a DeltaWriter's folder. A request sees one whole version from start to end, and never
/// waits for an update.
///
///     LiveModel<> model("versions");
///     model.program().run<Tensor<float>>(workspace, dense, ids);   // on any thread
///     model.update();                                               // now and then, on a thread of its own
///
/// On the CPU a delta takes time and memory for what it holds, and to compile the dense weights again. A table is
/// copied whole on a GPU, or if anything but lookups reads it.
template <Eager B = Cpu>
class LiveModel {
 public:
  /// Starts at the newest version that it can reach: `update` tells of a bad delta. Throws if it finds no good base.
  explicit LiveModel(const std::filesystem::path& folder, const LoadOptions<B>& loading = {.copy_weights = true},
                     const CompileOptions& compiling = {.for_serving = true});

  const LiveProgram<B>& program() const { return *program_; }

  /// The version that is serving. Keep it to make several runs on one version, but not for long: until it goes, the
  /// rows of later deltas stay beside their tables, where they take memory and are slower to read.
  ModelSnapshot<B> current() const;

  /// Applies the folder's new deltas in turn, and returns whether the version has changed. It loads the base again if
  /// the deltas that it needs have been compacted, or if the folder now has another whole line of versions. Throws,
  /// naming the file, for one that is missing, repeated, out of order, foreign, damaged or half written. The last good
  /// version then goes on serving, and the next call tries again.
  bool update();

  /// Applies one delta from anywhere, which must follow the version that is serving. Throws as `update` does.
  void apply(const std::filesystem::path& delta);

 private:
  std::shared_ptr<detail::Follower<B>> follower_;
  const LiveProgram<B>* program_;
};

JAGREC_PRECOMPILED(class LiveModel<Cpu>);

}  // namespace jagrec
