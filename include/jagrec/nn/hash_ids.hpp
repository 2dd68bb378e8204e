#pragma once

#include <optional>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/cpu/hash_ids.hpp"
#include "jagrec/ops/hash_ids.hpp"
#include "jagrec/sparse/keyed_jagged_tensor.hpp"

namespace jagrec {
namespace detail {

struct HashIdsConfig {
  Keys keys{};
  std::vector<Index> buckets{};
  JAGREC_FIELDS(keys, buckets)
};

}  // namespace detail

/// Brings raw ids into a table's range: each becomes its non-negative remainder by its key's bucket count. It is one
/// node in a graph, so a saved model hashes as it did in training.
template <Backend B = Cpu>
class HashIds {
 public:
  /// A bucket count for each key.
  HashIds(Keys keys, std::vector<Index> buckets) : config_{std::move(keys), std::move(buckets)} {
    config_.keys.expect_unique(name, "keys");
    if (config_.keys.size() != std::ssize(config_.buckets)) {
      detail::fail(name, "expected a bucket count for each of ", config_.keys.size(), " keys, got ",
                   config_.buckets.size());
    }
    for (const Index count : config_.buckets) {
      if (count < 1) detail::fail(name, "expected at least 1 bucket, got ", count);
    }
  }

  /// The batch with its ids hashed. Keys that have no bucket count pass unchanged. Throws if one that has is missing.
  template <IdType Id>
  KeyedJaggedTensor<Id, B> operator()(const KeyedJaggedTensor<Id, B>& ids) const {
    detail::HashIdsOp op{std::vector<std::optional<Index>>(ids.keys().size())};
    for (Index i = 0; i < config_.keys.size(); ++i)
      op.buckets[ids.keys().index_of(config_.keys[i], name)] = config_.buckets[i];
    detail::JaggedParts<Id, B> parts = detail::JaggedAccess::parts(ids);
    parts.values = Tensor<Id, B>(call(op, parts.slots()).front());
    return detail::JaggedAccess::make<KeyedJaggedTensor<Id, B>>(ids.keys(), std::move(parts));
  }

 private:
  friend pytree::traits<HashIds>;
  static constexpr std::string_view name = "HashIds";

  detail::HashIdsConfig config_;
};

template <Backend B>
struct pytree::traits<HashIds<B>> {
  static constexpr std::string_view name = HashIds<B>::name;
  static const detail::HashIdsConfig& context(const HashIds<B>& hash) { return hash.config_; }
  static std::tuple<> children(const HashIds<B>& /*hash*/) { return {}; }
  static HashIds<B> assemble(const detail::HashIdsConfig& config) { return {config.keys, config.buckets}; }
};

}  // namespace jagrec
