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
    JAGREC_FIELDS(keys, widths)
  };

  ColumnLayout() : ColumnLayout(Attributes{}) {}

  explicit ColumnLayout(Attributes attributes) {
    const auto& [keys, widths] = attributes;
    keys.expect_unique("KeyedTensor", "keys");
    if (keys.size() != std::ssize(widths)) {
      fail("KeyedTensor", "expected a width for each of ", keys.size(), " keys, got ", widths.size());
    }
    std::vector<Index> offsets{0};
    for (Index i = 0; i < keys.size(); ++i) {
      if (widths[i] < 0) fail("KeyedTensor", "expected a width of 0 or more for \"", keys[i], "\", got ", widths[i]);
      offsets.push_back(Shape{offsets.back() + Shape{widths[i]}.numel()}.numel());
    }
    parts_ = std::make_shared<const Parts>(Parts{std::move(attributes), std::move(offsets)});
  }

  const Attributes& attributes() const { return parts_->attributes; }
  const Keys& keys() const { return attributes().keys; }
  const std::vector<Index>& widths() const { return attributes().widths; }
  const std::vector<Index>& offsets() const { return parts_->offsets; }
  Index total_width() const { return offsets().back(); }

  friend bool operator==(const ColumnLayout& a, const ColumnLayout& b) {
    return a.parts_ == b.parts_ || (a.keys() == b.keys() && a.widths() == b.widths());
  }

 private:
  struct Parts {
    Attributes attributes;
    std::vector<Index> offsets;
  };

  std::shared_ptr<const Parts> parts_;
};

}  // namespace jagrec::detail
