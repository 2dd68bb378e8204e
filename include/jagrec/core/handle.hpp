#pragma once

/// The default copy, move and destructor, kept out of line. A handle's reference counting would otherwise be inlined
/// at hundreds of places, which slows a user's build by seconds and saves nothing beside an atomic operation.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define JAGREC_OUT_OF_LINE_HANDLE(Type)                         \
  [[gnu::noinline]] Type(const Type&) = default;                \
  [[gnu::noinline]] Type(Type&&) noexcept = default;            \
  [[gnu::noinline]] Type& operator=(const Type&) = default;     \
  [[gnu::noinline]] Type& operator=(Type&&) noexcept = default; \
  [[gnu::noinline]] ~Type() = default;
// NOLINTEND(bugprone-macro-parentheses)
