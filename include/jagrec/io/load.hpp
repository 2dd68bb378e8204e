#pragma once

// What a server sees of model files. The body is in io/model_file.hpp.

#include <filesystem>

#include "jagrec/graph/exported.hpp"
#include "jagrec/ops/builtin_ops.hpp"

namespace jagrec {

template <Eager B = Cpu>
struct LoadOptions {
  /// The ops that the file may use. Add your own to it.
  OpTable<B> ops = builtin_ops<B>();
  /// Reads the weights into memory, with huge pages, and does not map them. Lookups are faster, and nothing that is
  /// done to the file later can change them, so a server should set this.
  bool copy_weights = false;
  /// Where the weights go. A GPU always gets a copy.
  B backend{};
  /// Checks each weight against its checksum, which reads the whole file. Without that, a mapped file opens at once,
  /// whatever its size. The header is always checked.
  bool verify_weights = true;
};

/// Reads what `save` wrote; the model's source is not needed. Unless they are copied, the weights are mapped
/// copy-on-write, so the file may be replaced, as `save` does, but not overwritten in place while they live. Throws,
/// naming the file, if it is damaged, is of a newer version, or uses an op that is not in the table.
///
/// Given a DeltaWriter's folder, it reads the newest version there, and throws if a delta on the way is missing or bad.
template <Eager B = Cpu>
Exported<B> load(const std::filesystem::path& path, const LoadOptions<B>& options = {});

JAGREC_PRECOMPILED(Exported<Cpu> load(const std::filesystem::path&, const LoadOptions<Cpu>&));

}  // namespace jagrec
