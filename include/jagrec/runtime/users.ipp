#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "jagrec/runtime/users.hpp"

namespace jagrec::detail {

JAGREC_INLINE void Users::find(std::span<const Port> ports, std::span<const RowTie> ties,
                               std::span<const PortTensors> given) {
  ports_ = ports;
  ties_ = ties;
  given_ = given;
  count_samples();
  list_keys();
  // A tensor that has a row for each of several users says how many there are.
  std::size_t once = ports.size();
  for (std::size_t port = 0; port < ports.size(); ++port) {
    if (is_given_once(port) && (once == ports.size() || given[once][0].shape[0] == 1)) once = port;
  }
  shares_anything_ = false;
  if (keys_.empty() && once == ports.size()) return;
  choose_grouping(once < ports.size() && given[once][0].shape[0] != 1 ? given[once][0].shape[0] : dynamic, once);
  for (const Key& key : keys_) shares_anything_ = shares_anything_ || pattern_[key.flag] != 0;
  if (!shares_anything_) group_by(nullptr, best_);
  if (!shares_anything_ && once == ports.size()) return;
  rows_of_users_.resize(std::max(rows_of_users_.size(), ports.size()));
  for (std::size_t port = 0; port < ports.size(); ++port) share_tensor(port);
}

/// Those of the first keyed batch, or else the most rows that a tensor has.
JAGREC_INLINE void Users::count_samples() {
  samples_ = 0;
  for (std::size_t port = 0; port < ports_.size(); ++port) {
    const PortTensors& own = given_[port];
    if (ties_[port] == RowTie::none || own[0].shape.rank() == 0) continue;
    if (ports_[port].kind == ValueKind::tensor) {
      samples_ = std::max(samples_, own[0].shape[0]);
    } else {
      const TensorRef& inverse = own[JaggedSlot::inverse];
      samples_ =
          inverse.present() ? inverse.shape[1] : (own[JaggedSlot::offsets].shape[0] - 1) / ports_[port].keys.size();
      return;
    }
  }
}

JAGREC_INLINE void Users::list_keys() {
  keys_.clear();
  flag_of_port_.clear();
  Index flags = 0;
  for (const Port& port : ports_) {
    flag_of_port_.push_back(flags);
    flags += 1 + (port.kind == ValueKind::keyed_jagged_tensor ? port.keys.size() : 0);
  }
  pattern_.assign(flags, 0);
  required_.assign(flags, 0);
  for (std::size_t port = 0; port < ports_.size(); ++port) {
    if (ports_[port].kind != ValueKind::keyed_jagged_tensor || ties_[port] == RowTie::none) continue;
    const auto& [values, weights, offsets, strides, inverse] = given_[port];
    if (!values.present()) continue;
    const Index keys = ports_[port].keys.size();
    const Index all_bags = offsets.shape[0] - 1;
    const bool has_samples =
        inverse.present() ? inverse.shape[1] == samples_ : !strides.present() && all_bags == keys * samples_;
    pattern_[flag_of_port_[port]] = has_samples ? 1 : 0;
    for (Index key = 0; has_samples && inverse.present() && key < keys; ++key) {
      // Counts that are wrong are left for a lookup to report.
      Index bags = 0;
      for (const Index own : std::span(strides.data<const Index>() + key * strides.shape[1], strides.shape[1])) {
        bags = std::min(bags + std::clamp<Index>(own, 0, all_bags), all_bags);
      }
      keys_.push_back({inverse.data<const Index>() + key * samples_, bags, flag_of_port_[port] + 1 + key});
    }
  }
}

/// Whether a tensor has other rows than the model can take.
JAGREC_INLINE bool Users::is_given_once(std::size_t port) const {
  const auto rows_at = [&](std::size_t at) {
    const bool is_tied = ports_[at].kind == ValueKind::tensor && ties_[at] != RowTie::none;
    return is_tied && given_[at][0].shape.rank() > 0 ? given_[at][0].shape[0] : samples_;
  };
  if (rows_at(port) == samples_) return false;
  if (ties_[port] == RowTie::strict) return true;
  // What has one row broadcasts, and can stand between rows that differ.
  for (std::size_t other = 0; other < ports_.size(); ++other) {
    if (rows_at(other) == 1 && ties_[other] != RowTie::strict) return false;
  }
  return samples_ != 1 && std::ranges::count(keys_, rows_at(port), &Key::bags) > 0;
}

/// Without a key, all samples have one user.
JAGREC_INLINE void Users::group_by(const Key* key, Grouping& grouping) {
  grouping.user_of_sample.resize(samples_);
  grouping.sample_of_user.reserve(samples_);
  grouping.sample_of_user.clear();
  user_of_bag_.reserve(samples_ + 1);
  user_of_bag_.assign(key != nullptr ? key->bags + 1 : 1, -1);
  for (Index sample = 0; sample < samples_; ++sample) {
    const Index bag = key == nullptr                                  ? 0
                      : is_row(key->bag_of_sample[sample], key->bags) ? key->bag_of_sample[sample]
                                                                      : key->bags;
    if (user_of_bag_[bag] < 0) {
      user_of_bag_[bag] = std::ssize(grouping.sample_of_user);
      grouping.sample_of_user.push_back(sample);
    }
    grouping.user_of_sample[sample] = user_of_bag_[bag];
  }
}

JAGREC_INLINE bool Users::is_shared(const Key& key, const Grouping& grouping) const {
  if (key.bags == 1) return true;
  for (Index sample = 0; sample < samples_; ++sample) {
    const Index first = grouping.sample_of_user[grouping.user_of_sample[sample]];
    if (key.bag_of_sample[sample] != key.bag_of_sample[first]) return false;
  }
  return true;
}

/// Among the keys that store so many `bags`, as the tensor at `port` has rows; or else at most half as many as there
/// are samples. It sets the flags of the keys that are shared.
JAGREC_INLINE void Users::choose_grouping(Index bags, std::size_t port) {
  double best = 0;
  bool is_tied = false;
  const auto consider = [&](const Key& key) {
    // One that is shared already gives the same users, or fewer with fewer keys.
    if (pattern_[key.flag] != 0) return;
    group_by(&key, tried_);
    const auto shared = std::ranges::count_if(keys_, [&](const Key& other) { return is_shared(other, tried_); });
    // The root keeps a candidate's rare flag from splitting a user for the sake of one more key.
    const double spread = static_cast<double>(tried_.sample_of_user.size()) / static_cast<double>(samples_ + 1);
    const double worth = static_cast<double>(shared) * (1 - std::sqrt(spread));
    is_tied = worth == best || (is_tied && worth < best);
    if (worth <= best) return;
    best = worth;
    best_.user_of_sample = tried_.user_of_sample;
    best_.sample_of_user.reserve(samples_);
    best_.sample_of_user = tried_.sample_of_user;
    for (const Key& other : keys_) pattern_[other.flag] = is_shared(other, best_) ? 1 : 0;
  };
  for (const Key& key : keys_) {
    if (bags == dynamic && key.bags == 1 && samples_ > 1) consider(key);
  }
  for (const Key& key : keys_) {
    if (bags == dynamic ? key.bags > 1 && key.bags <= samples_ / 2 : key.bags == bags) consider(key);
  }
  if (bags != dynamic && (best == 0 || is_tied)) reject_rows(port, is_tied);
}

/// It is shared if it was given once, or each user's rows are the same.
JAGREC_INLINE void Users::share_tensor(std::size_t port) {
  const TensorRef& tensor = given_[port][0];
  if (ports_[port].kind != ValueKind::tensor || ties_[port] == RowTie::none || tensor.shape.rank() == 0) return;
  std::vector<Index>& rows = rows_of_users_[port];
  rows.reserve(samples_);
  rows = best_.sample_of_user;
  if (is_given_once(port)) {
    const Key* found = nullptr;
    for (const Key& key : keys_) {
      if (tensor.shape[0] == 1 || key.bags != tensor.shape[0] || pattern_[key.flag] == 0) continue;
      if (found != nullptr && !std::equal(key.bag_of_sample, key.bag_of_sample + samples_, found->bag_of_sample)) {
        reject_rows(port, /*is_ambiguous=*/true);
      }
      found = &key;
    }
    if (found == nullptr && tensor.shape[0] != 1) reject_rows(port, /*is_ambiguous=*/false);
    for (Index& row : rows) row = found != nullptr ? found->bag_of_sample[row] : 0;
    required_[flag_of_port_[port]] = 1;
  } else {
    if (tensor.shape[0] != samples_ || tensor.address == nullptr) return;
    const Index elements = tensor.shape.numel(1);
    for (Index sample = 0; sample < samples_; ++sample) {
      const std::byte* const first = element_at(tensor, rows[best_.user_of_sample[sample]] * elements);
      if (std::memcmp(element_at(tensor, sample * elements), first, elements * size_of(tensor.dtype)) != 0) return;
    }
  }
  pattern_[flag_of_port_[port]] = 1;
  shares_anything_ = true;
}

[[noreturn, gnu::cold]] JAGREC_INLINE void Users::reject_rows(std::size_t port, bool is_ambiguous) const {
  const Index rows = given_[port][0].shape[0];
  if (is_ambiguous) {
    fail("run", "at ", ports_[port].name, ", cannot tell whose its ", rows, " rows are, since the keys that store ",
         rows, " bags have different inverse indices; give it a row for each of the ", samples_, " samples");
  }
  fail("run", "at ", ports_[port].name, ", expected a row for each of the ", samples_,
       " samples, or for each stored bag of a shared key, or one row for all, got ", rows, " rows");
}

}  // namespace jagrec::detail
