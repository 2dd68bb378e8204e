#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "jagrec/core/keys.hpp"
#include "jagrec/core/shape.hpp"
#include "jagrec/pytree/fields.hpp"

namespace jagrec::detail {

/// Which columns of a KeyedTensor belong to which key. Immutable; copies share it and compare in constant time.
class ColumnLayout {
 public:
  struct Attributes {
    Keys keys{};
    std::vector<Index> widths{};
    int key_dim = 1;  // With 0, the keys divide rows and not columns.
    JAGREC_FIELDS(keys, widths, key_dim)
  };

  ColumnLayout() : ColumnLayout(Attributes{}) {}
  JAGREC_OUT_OF_LINE_HANDLE(ColumnLayout)

  [[gnu::cold]] explicit ColumnLayout(Attributes attributes) {
    const auto& [keys, widths, key_dim] = attributes;
    if (key_dim != 0 && key_dim != 1) fail("KeyedTensor", "expected a key_dim of 0 or 1, got ", key_dim);
    keys.expect_unique("KeyedTensor", "keys");
    if (keys.size() != std::ssize(widths)) {
      fail("KeyedTensor", "expected a width for each of ", keys.size(), " keys, got ", widths.size());
    }
    std::vector<Index> offsets{0};
    for (Index i = 0; i < keys.size(); ++i) {
      if (widths[i] < 0) fail("KeyedTensor", "expected a width of 0 or more for \"", keys[i], "\", got ", widths[i]);
      offsets.push_back(checked_add(offsets.back(), widths[i]));
    }
    parts_ = std::make_shared<const Parts>(Parts{std::move(attributes), std::move(offsets)});
  }

  const Attributes& attributes() const { return parts_->attributes; }
  const Keys& keys() const { return attributes().keys; }
  const std::vector<Index>& widths() const { return attributes().widths; }
  const std::vector<Index>& offsets() const { return parts_->offsets; }
  int key_dim() const { return attributes().key_dim; }
  Index total_width() const { return offsets().back(); }

  /// Throws unless a tensor of this type could be the values of these keys.
  void expect_values(const TensorType& values) const {
    if (values.shape.rank() == 2 && values.shape[key_dim()] == total_width()) return;
    fail("KeyedTensor", "expected a matrix with the keys' ", total_width(), key_dim() == 1 ? " columns" : " rows",
         ", got ", values);
  }

  friend bool operator==(const ColumnLayout& a, const ColumnLayout& b) {
    return a.parts_ == b.parts_ || (a.keys() == b.keys() && a.widths() == b.widths() && a.key_dim() == b.key_dim());
  }

 private:
  struct Parts {
    Attributes attributes;
    std::vector<Index> offsets;
  };

  std::shared_ptr<const Parts> parts_;
};

}  // namespace jagrec::detail
