#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "tests/fuzz/target.hpp"

namespace fuzz {

/// Changes a number, a word or an item of some JSON, which mostly stays well formed. It ignores quotes, and so also
/// works on the JSON inside strings, where graphs and specs' contexts are.
class JsonMutator {
 public:
  JsonMutator(std::string json, Random& random) : json_(std::move(json)), random_(random) {}

  std::string mutate() && {
    switch (random_() % 8) {
      case 0:
        replace(word(), other_word());
        break;
      case 1:
        replace(word(), text_of(word()));
        break;
      case 2:
        replace(brackets(), random_() % 2 == 0 ? text_of(brackets()) : pick(std::array{"[]", "{}", "null", "[0]"}));
        break;
      case 3:
        repeat_or_drop(random_() % 2 == 0 ? brackets() : number());
        break;
      case 4:
        replace_everywhere(number(), other_number());
        break;
      default:
        replace(number(), other_number());
    }
    return std::move(json_);
  }

 private:
  struct Span {
    std::size_t begin;
    std::size_t end;
  };

  static bool is_letter(char letter) { return std::isalnum(letter & 0x7f) != 0 || letter == '_' || letter == '-'; }

  template <std::size_t size>
  std::string pick(const std::array<const char*, size>& choices) {
    return choices[random_() % size];
  }

  std::string text_of(Span span) const { return json_.substr(span.begin, span.end - span.begin); }
  void replace(Span span, const std::string& with) { json_.replace(span.begin, span.end - span.begin, with); }

  /// Throws darts, so that each token is as likely as any other. Empty if none hits.
  Span token_starting_with(std::string_view letters) {
    for (int dart = 0; dart < 1000 && !json_.empty(); ++dart) {
      const std::size_t begin = random_() % json_.size();
      if (letters.find(json_[begin]) == std::string_view::npos || (begin > 0 && is_letter(json_[begin - 1]))) continue;
      std::size_t end = begin;
      while (end < json_.size() && is_letter(json_[end])) ++end;
      return {begin, end};
    }
    return {0, 0};
  }

  Span number() { return token_starting_with("-0123456789"); }
  Span word() { return token_starting_with("abcdefghijklmnopqrstuvwxyzBFIJKMSU"); }

  Span brackets() {
    Span span = token_starting_with("[{");
    for (int depth = 0; span.end < json_.size();) {
      const char letter = json_[span.end++];
      depth += letter == '[' || letter == '{' ? 1 : letter == ']' || letter == '}' ? -1 : 0;
      if (depth == 0) break;
    }
    return span;
  }

  std::string other_number() {
    if (random_() % 2 == 0) return std::to_string(static_cast<int>(random_() % (random_() % 2 == 0 ? 6 : 40)) - 1);
    return pick(std::array{"0", "-1", "-2", "257", "65536", "2147483647", "2147483648", "4294967296", "1099511627776",
                           "36028797018963968", "72057594037927936", "4611686018427387904", "9223372036854775807",
                           "-9223372036854775808", "1e39", "0.5", "null"});
  }

  std::string other_word() {
    return pick(std::array{"null",  "true",  "false", "none",   "float32", "float64", "float16", "bfloat16", "int32",
                           "int64", "uint8", "F16",   "I32",    "F32",     "I64",     "U8",      "fp32",     "int4",
                           "int8",  "sum",   "mean",  "static", "nan",     "inf",     "skip",    "constant"});
  }

  void repeat_or_drop(Span item) {
    if (random_() % 2 == 0) return replace(item, text_of(item) + ',' + text_of(item));
    if (item.end < json_.size() && json_[item.end] == ',') {
      ++item.end;
    } else if (item.begin > 0 && json_[item.begin - 1] == ',') {
      --item.begin;
    }
    replace(item, "");
  }

  /// A size is often stated twice, and must agree with itself to get far.
  void replace_everywhere(Span token, const std::string& with) {
    const std::string old = text_of(token);
    for (std::size_t at = 1; !old.empty() && (at = json_.find(old, at)) != std::string::npos; ++at) {
      if (is_letter(json_[at - 1]) || is_letter(json_[at + old.size()]) || random_() % 4 == 0) continue;
      json_.replace(at, old.size(), with);
    }
  }

  std::string json_;
  Random& random_;
};

inline std::string mutate_json(std::string json, Random& random) {
  return JsonMutator(std::move(json), random).mutate();
}

}  // namespace fuzz
