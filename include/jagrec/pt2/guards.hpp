#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/size_hint.hpp"
#include "jagrec/io/limits.hpp"
#include "jagrec/pt2/schema.hpp"

// A graph holds only the branch that its example took, and PyTorch notes what that assumed as guards, such as
// `(L['x'].size()[0] + 127) // 128 == 1`. Those about one size become its bounds, so a run needs no evaluator.
namespace jagrec::detail::pt2 {

/// `ids_lengths`, from both `L['ids']._lengths` and the name of its placeholder, `ids__lengths`.
inline std::string words_of(std::string_view name) {
  std::string words;
  bool is_within = false;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0 && !is_within && !words.empty()) words.push_back('_');
    is_within = std::isalnum(letter) != 0;
    if (is_within) words.push_back(static_cast<char>(std::tolower(letter)));
  }
  return words;
}

/// Evaluates a guard in Python's syntax, or a size's formula in SymPy's, with one number for every size in it.
class Formula {
 public:
  Formula(std::string_view text, double size) : rest_(text), size_(size) {
    constexpr std::size_t longest = 2000;  // Which also bounds the recursion.
    is_understood_ = text.size() <= longest;
    if (is_understood_) value_ = binary(0);
    is_understood_ = is_understood_ && take("") && rest_.empty();
  }

  /// Nothing if it has more than arithmetic on sizes, such as strides.
  std::optional<double> value() const { return is_understood_ ? std::optional(value_) : std::nullopt; }

  /// Each as `words_of` its tensor and its axis.
  const std::set<std::string>& sizes() const { return sizes_; }
  const std::vector<double>& numbers() const { return numbers_; }

 private:
  bool take(std::string_view token) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  std::string_view take_until(std::string_view ending) {
    const std::string_view taken = rest_.substr(0, rest_.find(ending));
    rest_.remove_prefix(taken.size());
    is_understood_ = take(ending) && is_understood_;
    return taken;
  }

  static double combine(std::string_view op, double a, double b) {
    if (op == "or") return a != 0 || b != 0 ? 1 : 0;
    if (op == "and") return a != 0 && b != 0 ? 1 : 0;
    if (op == "+" || op == "Add") return a + b;
    if (op == "*" || op == "Mul") return a * b;
    if (op == "-") return a - b;
    if (op == "/") return a / b;
    if (op == "//") return std::floor(a / b);
    if (op == "%") return a - b * std::floor(a / b);
    if (op.ends_with("max")) return std::max(a, b);
    if (op.ends_with("min")) return std::min(a, b);
    const bool holds = a == b ? op == "==" || op == "<=" || op == ">=" : op == "!=" || op[0] == (a < b ? '<' : '>');
    return holds ? 1 : 0;
  }

  double binary(std::size_t level) {
    static const std::vector<std::vector<std::string_view>> levels{
        {"or"}, {"and"}, {"==", "!=", "<=", ">=", "<", ">"}, {"+", "-"}, {"*", "//", "/", "%"}};
    if (level == levels.size()) return operand();
    double value = binary(level + 1);
    while (is_understood_) {
      const auto op = std::ranges::find_if(levels[level], [&](std::string_view token) { return take(token); });
      if (op == levels[level].end()) break;
      value = combine(*op, value, binary(level + 1));
    }
    return value;
  }

  double operand() {
    if (take("-")) return -operand();
    if (take("not ")) return binary(2) == 0 ? 1 : 0;
    if (take("L[")) {
      const std::string tensor = words_of(take_until(".size()["));
      sizes_.insert(text(tensor, ' ', take_until("]")));
      return size_;
    }
    if (take("Symbol(")) {
      sizes_.emplace(take_until(")"));
      return size_;
    }
    for (const std::string_view function :
         {"", "Integer", "Add", "Mul", "max", "min", "torch.sym_max", "torch.sym_min"}) {
      if (!take(text(function, '('))) continue;
      double value = binary(0);
      while (!function.empty() && take(",")) value = combine(function, value, binary(0));
      is_understood_ = take(")") && is_understood_;
      return value;
    }
    double number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    is_understood_ = is_understood_ && error == std::errc();
    rest_.remove_prefix(end - rest_.data());
    return numbers_.emplace_back(number);
  }

  std::string_view rest_;
  double size_;
  double value_ = 0;
  bool is_understood_;
  std::set<std::string> sizes_;
  std::vector<double> numbers_;
};

/// The bounds of an archive's input sizes.
class Guards {
 public:
  explicit Guards(const Attribute& program) : ranges_(program["range_constraints"]) {
    const Attribute guards = field_or_null(program, "guards_code");
    constexpr Index most_bytes = Index{64} << 10;
    Index bytes = 0;
    for (const std::string& guard : guards.is_null() ? Keys() : guards.keys()) {
      // That a size is not 0 or 1 only chose a shortcut. That it is a multiple, the reshape which needs that checks.
      const bool is_idle = guard.find('%') == std::string::npos ? guard.ends_with(" != 0") || guard.ends_with(" != 1")
                                                                : guard.ends_with(" == 0");
      const Formula formula(guard, 0);
      if (is_idle || !formula.value() || formula.sizes().size() != 1) continue;
      by_size_[*formula.sizes().begin()].insert(guard);
      expect_at_most("guards_code", most_bytes, "bytes of guards about one size", bytes += std::ssize(guard));
    }
  }

  /// One axis of an input, whose size is `scale` · n + `offset`.
  struct Axis {
    std::string input;
    int axis;
    Attribute size;  // A SymInt.
    Index scale = 1;
    Index offset = 0;

    /// The n of a size.
    Index count_at(double value) const {
      const double count = (value - static_cast<double>(offset)) / static_cast<double>(scale);
      return count > 0 ? static_cast<Index>(std::min(count, double{unbounded})) : 0;
    }
  };

  /// The range of n around the example's in which every guard holds. PyTorch's rule that it is at least 2 is left out.
  DynamicSize bounds(const Axis& axis) const {
    if (fixed_size(axis.size)) return {};
    auto [least, most] = declared_range(axis);
    const Attribute example = field_or_null(field_or_null(axis.size["as_expr"], "hint"), "as_int");
    const auto found = by_size_.find(text(words_of(axis.input), ' ', axis.axis));
    if (!example.is_null() && found != by_size_.end()) {
      for (const std::string& guard : found->second) narrow(guard, axis, axis.count_at(example.number()), least, most);
    }
    return {.min = least > 2 ? least : 0, .max = most < unbounded ? std::optional(most) : std::nullopt};
  }

 private:
  /// No request is so large, and PyTorch has guards of its own beyond it.
  static constexpr Index unbounded = Index{1} << 24;

  /// From the range of the size's symbol, if it has only one.
  std::pair<Index, Index> declared_range(const Axis& axis) const {
    const std::string formula = formula_of(axis.size);
    const Formula parsed(formula, 0);
    if (!parsed.value() || parsed.sizes().size() != 1) return {0, unbounded};
    const std::string& symbol = *parsed.sizes().begin();  // 's37', integer=True
    const Attribute range = field_or_null(ranges_, words_of(symbol.substr(0, symbol.find(','))));
    const auto count_at = [&](const Attribute& end) {
      return axis.count_at(Formula(formula, end.number()).value().value_or(0));
    };
    const Attribute low = field_or_null(range, "min_val");
    const Attribute high = field_or_null(range, "max_val");
    return {low.is_null() || low.number() <= 2 ? 0 : count_at(low), high.is_null() ? unbounded : count_at(high)};
  }

  /// A guard changes its answer near the example, near a number that it names, or once for all. So those are tried.
  static void narrow(const std::string& guard, const Axis& axis, Index example, Index& least, Index& most) {
    const auto holds = [&](Index n) {
      return Formula(guard, static_cast<double>(axis.scale * n + axis.offset)).value() != 0;
    };
    if (!holds(example)) return;
    std::set<Index> tried{2, unbounded};
    for (Index step = 1; step < unbounded; step += 1 + step / 8) tried.insert({example - step, example + step});
    const Formula parsed(guard, 0);
    for (const double number : parsed.numbers()) {
      tried.insert({axis.count_at(number),
                    axis.count_at(number * static_cast<double>(axis.scale) + static_cast<double>(axis.offset))});
    }
    const auto last_that_holds = [&](Index good, Index bad) {
      while (std::abs(bad - good) > 1) {
        const Index middle = (good + bad) / 2;
        (holds(middle) ? good : bad) = middle;
      }
      return good;
    };
    for (const Index n : tried) {
      if (n < std::max<Index>(least, 2) || n > most || holds(n)) continue;
      (n < example ? least : most) = last_that_holds(example, n);
    }
  }

  Attribute ranges_;
  std::map<std::string, std::set<std::string>> by_size_;
};

}  // namespace jagrec::detail::pt2
