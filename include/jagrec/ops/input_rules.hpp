#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/random.hpp"
#include "jagrec/ops/permute.hpp"

// The ops of the input modules, each of which applies a list of rules to the keys of a batch.
namespace jagrec {

/// For HashIds: each id of `key` becomes its non-negative remainder by `buckets`.
struct HashRule {
  std::string key{};
  Index buckets = 0;
  JAGREC_FIELDS(key, buckets)
};

/// Which end of a long bag survives.
enum class Keep : std::uint8_t { first, last };

/// The name of each Keep, in order.
constexpr auto enum_names(Keep /*tag*/) { return std::to_array<std::string_view>({"first", "last"}); }

/// For TruncateBags: each bag of `key` keeps at most `max_length` values.
struct TruncateRule {
  std::string key{};
  Index max_length = 0;
  Keep keep = Keep::first;
  JAGREC_FIELDS(key, max_length, keep)
};

/// For FilterIds: `key` keeps the ids from `min` to `max`, both included, that are not `excluded`.
struct FilterRule {
  std::string key{};
  Index min = std::numeric_limits<Index>::min();
  Index max = std::numeric_limits<Index>::max();
  std::vector<Index> excluded{};
  JAGREC_FIELDS(key, min, max, excluded)
};

/// For SelectKeys: a key to keep, under its own name or, from `renamed`, under another.
class SelectRule {
 public:
  struct Attributes {
    std::string key{};
    std::string as{};
    JAGREC_FIELDS(key, as)
  };

  SelectRule(const char* key) : SelectRule(std::string(key)) {}
  SelectRule(const std::string& key) : attributes_{key, key} {}
  explicit SelectRule(Attributes attributes) : attributes_(std::move(attributes)) {}

  const Attributes& attributes() const { return attributes_; }

 private:
  Attributes attributes_;
};

inline SelectRule renamed(std::string key, std::string as) {
  return SelectRule(SelectRule::Attributes{std::move(key), std::move(as)});
}

/// For CrossFeatures: the new `key` has an id below `buckets` for each pair of a sample's ids of `first` and `second`.
struct CrossRule {
  std::string key{};
  std::string first{};
  std::string second{};
  Index buckets = 0;
  JAGREC_FIELDS(key, first, second, buckets)
};

namespace detail {

/// The non-negative remainder, or with 0 buckets the id itself.
constexpr Index hashed_id(Index id, Index buckets) {
  const Index remainder = buckets > 0 ? id % buckets : id;
  return remainder < 0 ? remainder + buckets : remainder;
}

/// Saved models depend on this: it may never change.
constexpr Index crossed_id(Index first, Index second, Index buckets) {
  return static_cast<Index>(RandomStream(first).bits(second) % static_cast<std::uint64_t>(buckets));
}

inline void check_buckets(std::string_view module, const std::string& key, Index buckets) {
  if (buckets < 1) fail(module, "key \"", key, "\": expected at least 1 bucket, got ", buckets);
}

/// Checks that every bucket's number fits the type of the ids.
inline void expect_buckets(const Signature& types, Index buckets) {
  if (types[JaggedSlot::values].dtype == DType::int32 && buckets - 1 > std::numeric_limits<std::int32_t>::max()) {
    types.fail("expected 1 to 2^31 buckets for ids of int32, got ", buckets);
  }
}

/// Each of these checks a rule, and returns the key that it writes.
inline const std::string& checked_key(std::string_view module, const HashRule& rule) {
  check_buckets(module, rule.key, rule.buckets);
  return rule.key;
}

inline const std::string& checked_key(std::string_view module, const TruncateRule& rule) {
  if (rule.max_length < 0)
    fail(module, "key \"", rule.key, "\": expected a length of 0 or more, got ", rule.max_length);
  return rule.key;
}

inline const std::string& checked_key(std::string_view module, const FilterRule& rule) {
  if (rule.min > rule.max)
    fail(module, "key \"", rule.key, "\": expected min ≤ max, got ", rule.min, " and ", rule.max);
  return rule.key;
}

inline const std::string& checked_key(std::string_view /*module*/, const SelectRule& rule) {
  return rule.attributes().as;
}

inline const std::string& checked_key(std::string_view module, const CrossRule& rule) {
  check_buckets(module, rule.key, rule.buckets);
  return rule.key;
}

/// The keys that the rules write. Throws, on behalf of `module`, if a rule is bad or two write the same.
template <class Rule>
Keys checked_keys(std::string_view module, const std::vector<Rule>& rules) {
  std::vector<std::string> names;
  names.reserve(rules.size());
  for (const Rule& rule : rules) names.push_back(checked_key(module, rule));
  Keys keys(std::move(names));
  keys.expect_unique(module, "keys");
  return keys;
}

/// The base of these ops.
template <class RuleType>
class RuleOp {
 public:
  using Rule = RuleType;

  struct Attributes {
    Keys keys{};  // The batch's, in its order.
    std::vector<Rule> rules{};
    JAGREC_FIELDS(keys, rules)
  };

  const Attributes& attributes() const { return attributes_; }
  const Keys& keys() const { return attributes_.keys; }
  const std::vector<Rule>& rules() const { return attributes_.rules; }
  const Keys& output_keys() const { return output_keys_; }

 protected:
  explicit RuleOp(Attributes attributes) : attributes_(std::move(attributes)), output_keys_(attributes_.keys) {}

  /// Checks the operands, and returns the number of samples.
  Index expect_batch(const Signature& types) const {
    types.expect_operands(JaggedSlot::count);
    return expect_jagged(types, keys().size()).samples;
  }

  Attributes attributes_;
  Keys output_keys_;
};

/// The base of those that change some keys and pass the others on.
template <class Rule>
class PerKeyRuleOp : public RuleOp<Rule> {
 public:
  /// Null if that key has none.
  const Rule* rule_of(Index key) const { return rule_numbers_[key] < 0 ? nullptr : &this->rules()[rule_numbers_[key]]; }

 protected:
  PerKeyRuleOp(std::string_view module, typename RuleOp<Rule>::Attributes attributes)
      : RuleOp<Rule>(std::move(attributes)), rule_numbers_(this->keys().size(), -1) {
    for (Index number = 0; const std::string& key : checked_keys(module, this->rules())) {
      rule_numbers_[this->keys().index_of(key, module)] = number++;
    }
  }

 private:
  std::vector<Index> rule_numbers_;
};

/// Its one output is the values.
struct ModuloIdsOp : PerKeyRuleOp<HashRule> {
  static constexpr std::string_view name = "hash_ids";
  static constexpr std::string_view summary = "The values of a keyed batch, as remainders by each rule's buckets.";
  static constexpr std::string_view module = "HashIds";
  explicit ModuloIdsOp(Attributes attributes) : PerKeyRuleOp(module, std::move(attributes)) {}

  void infer(const Signature& types) const {
    expect_batch(types);
    expect_ids(types);
    for (const HashRule& rule : rules()) expect_buckets(types, rule.buckets);
    types.add_output(types[JaggedSlot::values]);
  }
};

struct TruncateBagsOp : PerKeyRuleOp<TruncateRule> {
  static constexpr std::string_view name = "truncate_bags";
  static constexpr std::string_view summary =
      "The values, weights and offsets of a keyed batch, with its long bags cut.";
  static constexpr std::string_view gradient_name = "truncate_bags_gradient";
  static constexpr std::string_view module = "TruncateBags";
  explicit TruncateBagsOp(Attributes attributes) : PerKeyRuleOp(module, std::move(attributes)) {}

  void infer(const Signature& types) const {
    expect_batch(types);
    add_bag_outputs(types);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    rearrange_gradient(*this, step);
  }
};

/// Its rules' excluded ids are sorted.
struct FilterIdsOp : PerKeyRuleOp<FilterRule> {
  static constexpr std::string_view name = "filter_ids";
  static constexpr std::string_view summary =
      "The values, weights and offsets of a keyed batch, without the ids that the rules refuse.";
  static constexpr std::string_view gradient_name = "filter_ids_gradient";
  static constexpr std::string_view module = "FilterIds";

  explicit FilterIdsOp(Attributes attributes) : PerKeyRuleOp(module, std::move(attributes)) {
    for (FilterRule& rule : attributes_.rules) std::sort(rule.excluded.begin(), rule.excluded.end());
  }

  void infer(const Signature& types) const {
    expect_batch(types);
    expect_ids(types);
    add_bag_outputs(types);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    rearrange_gradient(*this, step);
  }
};

class SelectKeysOp : public RuleOp<SelectRule> {
 public:
  static constexpr std::string_view name = "select_keys";
  static constexpr std::string_view summary = "A keyed batch with only the keys of `rules`.";
  static constexpr std::string_view module = "SelectKeys";

  explicit SelectKeysOp(Attributes attributes) : RuleOp(std::move(attributes)), permutation_{{keys().size()}} {
    output_keys_ = checked_keys(module, rules());
    for (const SelectRule& rule : rules())
      permutation_.indices.push_back(keys().index_of(rule.attributes().key, module));
  }

  const PermuteKeys& permutation() const { return permutation_; }
  void infer(const Signature& types) const { permutation_.infer(types); }

  template <class B>
  void gradient(Backward<B>& step) const {
    permutation_.gradient(step);
  }

 private:
  PermuteKeys permutation_;
};

/// The new keys come after the batch's own.
class CrossFeaturesOp : public RuleOp<CrossRule> {
 public:
  static constexpr std::string_view name = "cross_features";
  static constexpr std::string_view summary = "A keyed batch with one more key for each rule.";
  static constexpr std::string_view gradient_name = "cross_features_gradient";
  static constexpr std::string_view module = "CrossFeatures";

  /// A rule, with its keys' places in the batch.
  struct Cross {
    Index first;
    Index second;
    Index buckets;
  };

  explicit CrossFeaturesOp(Attributes attributes) : RuleOp(std::move(attributes)) {
    checked_keys(module, rules());
    std::vector<std::string> names(keys().begin(), keys().end());
    for (const CrossRule& rule : rules()) {
      if (keys().contains(rule.key)) fail(module, "expected a new key, got \"", rule.key, "\", which the batch has");
      crosses_.push_back({keys().index_of(rule.first, module), keys().index_of(rule.second, module), rule.buckets});
      names.push_back(rule.key);
    }
    output_keys_ = std::move(names);
  }

  const std::vector<Cross>& crosses() const { return crosses_; }

  void infer(const Signature& types) const {
    const Index samples = expect_batch(types);
    expect_ids(types);
    expect_scalar_weights(types);
    for (const Cross& cross : crosses_) expect_buckets(types, cross.buckets);
    add_bag_outputs(types);
    add_variable_outputs(types, output_keys_.size(), rank_count(types), samples);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    rearrange_gradient(*this, step);
  }

 private:
  std::vector<Cross> crosses_;
};

JAGREC_INLINE void kernel(const ModuloIdsOp& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const TruncateBagsOp& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const FilterIdsOp& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const SelectKeysOp& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const CrossFeaturesOp& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const RearrangeGradient<TruncateBagsOp>& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const RearrangeGradient<FilterIdsOp>& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const RearrangeGradient<CrossFeaturesOp>& op, const Cpu& cpu, const KernelCall& call);

}  // namespace detail
}  // namespace jagrec
