#pragma once

#include <ostream>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/tensor.hpp"
#include "jagrec/cpu/columns.hpp"
#include "jagrec/ops/column_layout.hpp"
#include "jagrec/ops/regroup.hpp"
#include "jagrec/pytree/traits.hpp"

namespace jagrec {

/// A matrix with a row for each sample, whose columns are divided among unique keys. It is a cheap handle.
///
///     keys [a, b], widths [2, 1]     a  a  b
///                                    1  2  3     sample 0
///                                    4  5  6     sample 1
template <Element T, Backend B = Cpu>
class KeyedTensor {
 public:
  /// No keys and no samples.
  KeyedTensor() : values_(Tensor<T, B>::empty({0, 0})) {}

  /// Throws unless the keys are unique and their widths add up to that of `values`.
  KeyedTensor(Keys keys, std::vector<Index> length_per_key, Tensor<T, B> values)
      : KeyedTensor(detail::ColumnLayout({std::move(keys), std::move(length_per_key)}), std::move(values)) {}

  const Keys& keys() const { return layout_.keys(); }
  const Tensor<T, B>& values() const& { return values_; }
  Tensor<T, B> values() const&& { return values_; }

  /// Each key's width.
  const std::vector<Index>& length_per_key() const { return layout_.widths(); }

  /// Each key's first column, and then the total width.
  const std::vector<Index>& offset_per_key() const { return layout_.offsets(); }

  /// A view of a key's columns. Throws if there is no such key.
  Tensor<T, B> operator[](std::string_view key) const {
    const Index position = keys().index_of(key, "KeyedTensor");
    return values_.columns(offset_per_key()[position], length_per_key()[position]);
  }

  /// Prints `{a: float32[2, 2] [[1, 2], [4, 5]], b: float32[2, 1] [[3], [6]]}`.
  friend std::ostream& operator<<(std::ostream& out, const KeyedTensor& keyed) {
    out << '{';
    const char* separator = "";
    for (const std::string& key : keyed.keys()) out << std::exchange(separator, ", ") << key << ": " << keyed[key];
    return out << '}';
  }

 private:
  friend pytree::traits<KeyedTensor>;

  KeyedTensor(detail::ColumnLayout layout, Tensor<T, B> values)
      : layout_(std::move(layout)), values_(std::move(values)) {
    if (values_.rank() != 2 || values_.type().shape[1] != layout_.total_width()) {
      detail::fail("KeyedTensor", "expected a matrix with the keys' ", layout_.total_width(), " columns, got ",
                   values_.type());
    }
  }

  detail::ColumnLayout layout_;
  Tensor<T, B> values_;
};

template <Element T, Backend B>
struct pytree::traits<KeyedTensor<T, B>> {
  using Keyed = KeyedTensor<T, B>;

  static constexpr std::string_view name = "KeyedTensor";
  static const detail::ColumnLayout& context(const Keyed& keyed) { return keyed.layout_; }
  static auto children(const Keyed& keyed) { return std::tie(keyed.values_); }
  static Keyed assemble(const detail::ColumnLayout& layout, Tensor<T, B> values) { return {layout, std::move(values)}; }

  static const Keys& child_names(const detail::ColumnLayout& /*layout*/) {
    static const Keys slots{"values"};
    return slots;
  }

  static Keyed conform(const Keyed& keyed, const detail::ColumnLayout& layout) {
    for (Index i = 0; i < layout.keys().size(); ++i) {
      const Index width = keyed.length_per_key()[keyed.keys().index_of(layout.keys()[i], name)];
      if (width != layout.widths()[i]) {
        detail::fail(name, "expected a width of ", layout.widths()[i], " for \"", layout.keys()[i], "\", got ", width);
      }
    }
    const detail::Regroup op({{keyed.layout_}, {{.keys = layout.keys()}}});
    return {layout, Tensor<T, B>(call(op, keyed.values_).front())};
  }
};

}  // namespace jagrec
