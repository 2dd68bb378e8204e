#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/pytree/fields.hpp"
#include "jagrec/pytree/spec.hpp"

namespace jagrec {

/// A size that may change from one batch to the next. Sizes of one name must be equal within a call.
struct DynamicSize {
  std::string name{};
  Index min = 0;
  std::optional<Index> max{};
  JAGREC_FIELDS(name, min, max)

  bool operator==(const DynamicSize&) const = default;
};

/// Which of `mark_dynamic`, `mark_static` and `mark_unbacked` made a hint.
enum class SizeKind : std::uint8_t { dynamic_size, static_size, unbacked_size };

/// The name of each SizeKind, in order.
constexpr auto enum_names(SizeKind /*tag*/) {
  return std::to_array<std::string_view>({"dynamic", "static", "unbacked"});
}

/// What a graph requires of one dimension of one input: that it is `scale` · n + `offset`, for an n that `size` allows.
/// The offsets of a keyed batch have a scale of the number of keys, and an offset of 1.
struct SizeHint {
  Index input = 0;  ///< Among the leaves of the graph's input spec.
  int axis = 0;
  SizeKind kind = SizeKind::dynamic_size;
  DynamicSize size{};
  Index scale = 1;
  Index offset = 0;
  JAGREC_FIELDS(input, axis, kind, size, scale, offset)

  bool operator==(const SizeHint&) const = default;
};

namespace detail {

/// What the paths of a graph's inputs and outputs begin with.
inline constexpr std::string_view input_root = "args";
inline constexpr std::string_view output_root = "result";

/// Those of one tensor, at most one for each axis. Their `input` is not known until it is traced.
struct TensorHints {
  std::vector<SizeHint> hints;
};

/// Throws, on behalf of `operation`, unless some size could meet the hint on a tensor of this type.
inline void check_hint(std::string_view operation, const SizeHint& hint, const TensorType& type) {
  if (hint.axis < 0 || hint.axis >= type.shape.rank()) {
    fail(operation, "dimension ", hint.axis, " is out of range for ", type);
  }
  if (hint.size.min < 0 || hint.size.max.value_or(hint.size.min) < hint.size.min) {
    fail(operation, "expected bounds with 0 <= min <= max, got ", hint.size.min, " and ",
         hint.size.max.value_or(hint.size.min));
  }
  if (hint.scale < 1 || hint.offset < 0) {
    fail(operation, "expected a positive scale and no negative offset, got ", hint.scale, " and ", hint.offset);
  }
}

/// `16`, `batch of 1 to 512` or `a size of at least 2`.
inline std::string describe_size(const SizeHint& hint) {
  const auto& [name, min, max] = hint.size;
  if (hint.kind == SizeKind::static_size) return text("the static size ", min);
  const std::string what = name.empty() ? "a size" : name;
  return max ? text(what, " of ", min, " to ", *max) : text(what, " of at least ", min);
}

/// For each hint, the place of the first with the same name, or its own if it has no name.
inline std::vector<Index> first_hint_with_name(std::span<const SizeHint> hints) {
  std::map<std::string, Index> first_of_name;
  std::vector<Index> places;
  for (const SizeHint& hint : hints) {
    const Index own = std::ssize(places);
    places.push_back(hint.size.name.empty() ? own : first_of_name.emplace(hint.size.name, own).first->second);
  }
  return places;
}

/// Checks the inputs of one call against a graph's hints, without allocating unless one fails.
class HintChecker {
 public:
  /// `inputs` are the leaves of `spec`, and have the ranks that were traced or are absent.
  HintChecker(std::string_view operation, const pytree::Spec& spec, std::span<const TensorRef> inputs)
      : operation_(operation), spec_(spec), inputs_(inputs) {}

  /// `first_with_name` is `first_hint_with_name(hints)`.
  void check(std::span<const SizeHint> hints, std::span<const Index> first_with_name) const {
    for (Index i = 0; i < std::ssize(hints); ++i) {
      const SizeHint& hint = hints[i];
      if (!inputs_[hint.input].present()) continue;
      const Index size = size_of(hint);
      if (size < hint.size.min || size > hint.size.max.value_or(size)) reject(hint, describe_size(hint));
      const SizeHint& first = hints[first_with_name[i]];
      if (inputs_[first.input].present() && size_of(first) != size)
        reject(hint, text(hint.size.name, " = ", size_of(first), " as at ", place(first)));
    }
  }

 private:
  Index size_of(const SizeHint& hint) const {
    return (inputs_[hint.input].shape[hint.axis] - hint.offset) / hint.scale;
  }

  std::string place(const SizeHint& hint) const {
    return text(spec_.leaf_paths(input_root)[hint.input], ", dimension ", hint.axis);
  }

  [[noreturn]] void reject(const SizeHint& hint, const std::string& expected) const {
    fail(operation_, "at ", place(hint), ", expected ", expected, ", got ", size_of(hint));
  }

  std::string_view operation_;
  const pytree::Spec& spec_;
  std::span<const TensorRef> inputs_;
};

}  // namespace detail
}  // namespace jagrec
