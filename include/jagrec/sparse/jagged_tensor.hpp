#pragma once

#include <optional>
#include <ostream>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/pytree/traits.hpp"
#include "jagrec/sparse/jagged_parts.hpp"

namespace jagrec {

/// A list of bags of different lengths, stored end to end. Values are scalars or rows of D, each with an optional
/// weight. It is an immutable handle: copies share their tensors, and threads may share it.
///
///     bags     [7, 4]  []  [9]
///     values   7 4 9
///     offsets  0 2 2 3
template <Element T, Backend B = Cpu>
class JaggedTensor {
 public:
  /// No bags.
  JaggedTensor() : parts_(Parts::none()) {}

  /// Throws unless the lengths add up to the number of values.
  static JaggedTensor from_lengths(Tensor<T, B> values, const Tensor<Index, B>& lengths) {
    return from_offsets(std::move(values), detail::offsets_from(lengths));
  }

  /// Throws unless the offsets rise from 0 to the number of values.
  static JaggedTensor from_offsets(Tensor<T, B> values, Tensor<Index, B> offsets) {
    return checked({.values = std::move(values), .offsets = std::move(offsets)});
  }

  /// The same bags with one weight for each value.
  JaggedTensor with_weights(Tensor<float, B> weights) const {
    return checked({parts_.values, std::move(weights), parts_.offsets});
  }

  Index bag_count() const { return parts_.offsets.size(0) - 1; }
  const Tensor<T, B>& values() const { return parts_.values; }
  const Tensor<Index, B>& offsets() const { return parts_.offsets; }

  /// Computed on each call.
  Tensor<Index, B> lengths() const { return parts_.lengths(); }

  /// Throws if there are none.
  const Tensor<float, B>& weights() const { return parts_.required_weights("JaggedTensor::weights"); }
  const std::optional<Tensor<float, B>>& weights_or_none() const { return parts_.weights; }

  /// Prints `[[7, 4], [], [9]]`, and any weights after it.
  friend std::ostream& operator<<(std::ostream& out, const JaggedTensor& jagged) {
    const std::vector<Index> offsets = jagged.offsets().to_vector();
    detail::print_bags(out, jagged.values(), offsets, 0, jagged.bag_count());
    if (jagged.parts_.weights) detail::print_bags(out << " weights ", jagged.weights(), offsets, 0, jagged.bag_count());
    return out;
  }

 private:
  using Parts = detail::JaggedParts<T, B>;
  friend detail::JaggedAccess;
  friend pytree::traits<JaggedTensor>;

  explicit JaggedTensor(Parts parts) : parts_(std::move(parts)) {}
  static JaggedTensor checked(Parts parts) { return JaggedTensor(std::move(parts).checked("JaggedTensor", 1)); }

  Parts parts_;
};

/// TorchRec's four slots. Flattening fills the offsets and leaves the lengths absent; unflattening takes either.
template <Element T, Backend B>
struct pytree::traits<JaggedTensor<T, B>> {
  using Jagged = JaggedTensor<T, B>;
  using Sizes = std::optional<Tensor<Index, B>>;

  static constexpr std::string_view name = "JaggedTensor";
  static std::monostate context(const Jagged& /*jagged*/) { return {}; }

  static const Keys& child_names(std::monostate /*context*/) {
    static const Keys slots{"values", "weights", "lengths", "offsets"};
    return slots;
  }

  static auto children(const Jagged& jagged) {
    return std::tuple(jagged.values(), jagged.weights_or_none(), Sizes(), Sizes(jagged.offsets()));
  }

  static Jagged assemble(std::monostate /*context*/, Tensor<T, B> values, std::optional<Tensor<float, B>> weights,
                         const Sizes& lengths, const Sizes& offsets) {
    return Jagged::checked({std::move(values), std::move(weights), detail::offsets_from(lengths, offsets)});
  }
};

}  // namespace jagrec
