#pragma once

// What a server sees of reference requests. The body is in deploy/reference.hpp.

#include <filesystem>

#include "jagrec/runtime/program.hpp"

namespace jagrec {

struct VerifyOptions {
  /// The largest |actual - expected| / (1 + |expected|) that passes.
  double tolerance = 1e-5;
};

namespace no_adl {

/// Proves a deployment: runs the reference request that a model file holds, compares the outputs with those stored
/// beside it, and returns the largest difference. It reads only the file's header and the request.
///
/// NaN equals NaN. Infinities, integers, shapes and keys must be the same. Throws a `bad_file` error that names the
/// output if one differs by more than the tolerance, and also if the file has no reference request.
template <Eager B>
double verify(const Program<B>& program, const std::filesystem::path& path, const VerifyOptions& options = {});

JAGREC_PRECOMPILED(double verify(const Program<Cpu>&, const std::filesystem::path&, const VerifyOptions&));

}  // namespace no_adl
}  // namespace jagrec
