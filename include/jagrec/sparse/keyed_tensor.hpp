#pragma once

#include <ostream>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/core/tensor.hpp"
#include "jagrec/ops/column_layout.hpp"
#include "jagrec/ops/columns.hpp"
#include "jagrec/ops/regroup.hpp"
#include "jagrec/pytree/traits.hpp"

namespace jagrec {

/// A matrix with a row for each sample, whose columns are divided among unique keys. It is a cheap handle.
///
///     keys [a, b], widths [2, 1]     a  a  b
///                                    1  2  3     sample 0
///                                    4  5  6     sample 1
///
/// With a `key_dim` of 0 it is transposed: the keys divide the rows, and each column is a sample.
template <Element T, Backend B = Cpu>
class KeyedTensor {
 public:
  /// No keys and no samples.
  KeyedTensor() : values_(Tensor<T, B>::empty({0, 0})) {}

  /// Throws unless the keys are unique and their widths add up to that of `values`.
  KeyedTensor(Keys keys, std::vector<Index> length_per_key, Tensor<T, B> values, int key_dim = 1)
      : KeyedTensor(detail::ColumnLayout({std::move(keys), std::move(length_per_key), key_dim}), std::move(values)) {}

  /// A copy of a matrix for each key.
  static KeyedTensor from_tensor_list(Keys keys, const std::vector<Tensor<T, B>>& matrices, int key_dim = 1) {
    return detail::on_behalf_of("from_tensor_list", [&] {
      const detail::Concat::Attributes joined = detail::concat_attributes(matrices, key_dim == 0 ? 0 : 1);
      detail::ColumnLayout layout({std::move(keys), joined.widths, key_dim});
      return KeyedTensor(std::move(layout), Tensor<T, B>(call(detail::Concat(joined), matrices).front()));
    });
  }

  /// A matrix for each group, which joins its keys' columns in order. It plans on every call: KTRegroupAsDict does not.
  static std::vector<Tensor<T, B>> regroup(const std::vector<KeyedTensor>& inputs, const std::vector<Keys>& groups) {
    detail::Regroup::Attributes attributes;
    std::vector<Tensor<T, B>> values;
    for (const KeyedTensor& input : inputs) {
      attributes.inputs.push_back(input.layout_);
      values.push_back(input.values_);
    }
    for (const Keys& group : groups) attributes.groups.push_back({.keys = group});
    return detail::typed<T>(call(detail::Regroup(std::move(attributes)), values));
  }

  /// As `regroup`, with a name for each group.
  static Dict<Tensor<T, B>> regroup_as_dict(const std::vector<KeyedTensor>& inputs, const std::vector<Keys>& groups,
                                            Keys names) {
    return detail::on_behalf_of("regroup_as_dict", [&] { return Dict(std::move(names), regroup(inputs, groups)); });
  }

  const Keys& keys() const& { return layout_.keys(); }
  Keys keys() const&& { return keys(); }

  const Tensor<T, B>& values() const& { return values_; }
  Tensor<T, B> values() const&& { return values_; }

  int key_dim() const { return layout_.key_dim(); }

  /// Each key's width.
  const std::vector<Index>& length_per_key() const& { return layout_.widths(); }
  std::vector<Index> length_per_key() const&& { return length_per_key(); }

  /// Each key's first column, and then the total width.
  const std::vector<Index>& offset_per_key() const& { return layout_.offsets(); }
  std::vector<Index> offset_per_key() const&& { return offset_per_key(); }

  /// A view of a key's columns. Throws if there is no such key.
  Tensor<T, B> operator[](std::string_view key) const {
    const Index position = keys().index_of(key, "KeyedTensor");
    if (key_dim() == 1) return values_.columns(offset_per_key()[position], length_per_key()[position]);
    if constexpr (Eager<B>) return values_.rows(offset_per_key()[position], length_per_key()[position]);
    // Three keys stand for them all, so that the node does not grow with their number.
    const Index before = offset_per_key()[position];
    const Index rows = length_per_key()[position];
    const KeyedTensor thirds({"before", "key", "after"}, {before, rows, layout_.total_width() - before - rows}, values_,
                             0);
    return regroup({thirds}, {Keys{"key"}}).front();
  }

  void operator[](Index) const = delete;  // Or a 0 would pass for a null string.

  /// `(*this)[key]` for every key.
  Dict<Tensor<T, B>> to_dict() const {
    std::vector<Tensor<T, B>> views;
    for (const std::string& key : keys()) views.push_back((*this)[key]);
    return {keys(), std::move(views)};
  }

  /// Exact, in keys, widths and values. See `allclose` for a tolerance.
  friend bool operator==(const KeyedTensor& a, const KeyedTensor& b) {
    return a.layout_ == b.layout_ && a.values_ == b.values_;
  }

  /// Prints `{a: float32[2, 2] [[1, 2], [4, 5]], b: float32[2, 1] [[3], [6]]}`.
  friend std::ostream& operator<<(std::ostream& out, const KeyedTensor& keyed) { return out << keyed.to_dict(); }

 private:
  friend pytree::traits<KeyedTensor>;

  KeyedTensor(detail::ColumnLayout layout, Tensor<T, B> values)
      : layout_(std::move(layout)), values_(std::move(values)) {
    layout_.expect_values(values_.type());
    detail::state_of(values_).trace.batch_axis = key_dim() == 1 ? 0 : 1;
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
    if (keyed.key_dim() != layout.key_dim()) {
      detail::fail(name, "expected a key_dim of ", layout.key_dim(), ", got ", keyed.key_dim());
    }
    for (Index i = 0; i < layout.keys().size(); ++i) {
      const Index width = keyed.length_per_key()[keyed.keys().index_of(layout.keys()[i], name)];
      if (width != layout.widths()[i]) {
        detail::fail(name, "expected a width of ", layout.widths()[i], " for \"", layout.keys()[i], "\", got ", width);
      }
    }
    return {layout, Keyed::regroup({keyed}, {layout.keys()}).front()};
  }
};

}  // namespace jagrec
