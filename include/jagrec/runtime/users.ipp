#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "jagrec/runtime/users.hpp"

namespace jagrec::detail {

JAGREC_INLINE void Users::find(std::span<const Port> ports, const InputTies& ties, std::span<const PortTensors> given) {
  start(ports, ties, given);
  group();
}

JAGREC_INLINE bool Users::find_for_training(std::span<const Port> ports, const InputTies& ties,
                                            std::span<const PortTensors> given) {
  constexpr Index least_saved_samples = 32;
  const auto is_deduplicated = [](const PortTensors& port) { return port[JaggedSlot::inverse].present(); };
  if (std::ranges::none_of(given, is_deduplicated)) return false;
  start(ports, ties, given);
  for (std::size_t port = 0; port < ports.size(); ++port) {
    if (is_given_once(port)) return false;
  }
  group();
  return shares_anything_ && samples_ - std::ssize(best_.sample_of_user) >= least_saved_samples;
}

JAGREC_INLINE void Users::start(std::span<const Port> ports, const InputTies& ties,
                                std::span<const PortTensors> given) {
  ports_ = ports;
  ties_ = &ties;
  given_ = given;
  count_samples();
  keys_.clear();
  pattern_.assign(ties.first_entry.back(), Shared::none);
  required_.assign(ties.first_entry.back(), Shared::none);
  has_one_id_.assign(ties.first_entry.back(), false);
  for (std::size_t port = 0; port < ports.size(); ++port) list_keys(port);
}

JAGREC_INLINE void Users::group() {
  bool is_any_given_once = false;
  const Key* users_key = nullptr;
  for (std::size_t port = 0; port < ports_.size(); ++port) {
    if (!is_given_once(port)) continue;
    is_any_given_once = true;
    if (users_key == nullptr && given_[port][0].shape[0] != 1) users_key = &key_for_rows(port);
  }
  shares_anything_ = false;
  if (keys_.empty() && !is_any_given_once) return;
  if (users_key != nullptr) {
    group_by(users_key, tried_);
    keep_tried();
  } else {
    choose_grouping();
  }
  if (!shares_anything_) group_by(nullptr, best_);
  if (!shares_anything_ && !is_any_given_once) return;
  rows_of_users_.resize(std::max(rows_of_users_.size(), ports_.size()));
  for (std::size_t port = 0; port < ports_.size(); ++port) share_tensor(port);
}

/// Those of the first keyed batch. Without one, the rows of the first tensor that must have them, and has not just one.
JAGREC_INLINE void Users::count_samples() {
  samples_ = 1;
  for (std::size_t port = 0; port < ports_.size(); ++port) {
    const PortTensors& own = given_[port];
    if (ties_->of_port[port] == RowTie::none || own[0].shape.rank() == 0) continue;
    if (ports_[port].kind == ValueKind::keyed_jagged_tensor) {
      const TensorRef& inverse = own[JaggedSlot::inverse];
      samples_ =
          inverse.present() ? inverse.shape[1] : (own[JaggedSlot::offsets].shape[0] - 1) / ports_[port].keys.size();
      return;
    }
    if (ties_->of_port[port] == RowTie::strict && samples_ == 1) samples_ = own[0].shape[0];
  }
}

JAGREC_INLINE void Users::list_keys(std::size_t port) {
  const auto& [values, weights, offsets, strides, inverse] = given_[port];
  if (ports_[port].kind != ValueKind::keyed_jagged_tensor || ties_->of_port[port] == RowTie::none) return;
  if (!values.present()) return;
  const Index keys = ports_[port].keys.size();
  const Index all_bags = offsets.shape[0] - 1;
  if (inverse.present() ? inverse.shape[1] != samples_ : strides.present() || all_bags != keys * samples_) return;
  pattern_[ties_->first_entry[port]] = Shared::by_user;
  if (!inverse.present() && !ties_->is_any_read_as_rows) return;
  for (Index key = 0, first_bag = 0; key < keys; ++key) {
    const Index entry = ties_->first_entry[port] + 1 + key;
    Index bags = inverse.present() ? 0 : samples_;
    // Counts that are wrong are left for a lookup to report.
    for (Index rank = 0; inverse.present() && rank < strides.shape[1]; ++rank) {
      bags +=
          std::clamp<Index>(strides.data<const Index>()[key * strides.shape[1] + rank], 0, all_bags - first_bag - bags);
    }
    if (inverse.present()) keys_.push_back({inverse.data<const Index>() + key * samples_, bags, entry});
    if (ties_->is_read_as_rows[entry]) has_one_id_[entry] = is_one_hot(Integers(offsets) + first_bag, bags);
    first_bag += bags;
  }
}

/// Of a tensor, in this request.
JAGREC_INLINE RowTie Users::tie_of(std::size_t port) const {
  if (ports_[port].kind != ValueKind::tensor || given_[port][0].shape.rank() == 0) return RowTie::none;
  const Index entry = ties_->values_entry[port];
  return entry != InputTies::no_entry && has_one_id_[entry] ? RowTie::strict : ties_->of_port[port];
}

/// Whether a tensor has other rows than the model could take.
JAGREC_INLINE bool Users::is_given_once(std::size_t port) const {
  if (tie_of(port) == RowTie::none || given_[port][0].shape[0] == samples_) return false;
  if (tie_of(port) == RowTie::strict) return true;
  // The model takes one row by broadcasting it, and such a row can stand between two inputs whose rows differ.
  for (std::size_t other = 0; other < ports_.size(); ++other) {
    if (tie_of(other) == RowTie::broadcast && given_[other][0].shape[0] == 1) return false;
  }
  return samples_ != 1 && std::ranges::count(keys_, given_[port][0].shape[0], &Key::bags) > 0;
}

/// A key that stores a bag for each of the tensor's rows. Throws if there is none, or two that disagree.
JAGREC_INLINE const Users::Key& Users::key_for_rows(std::size_t port) const {
  const Index rows = given_[port][0].shape[0];
  const auto found = std::ranges::find(keys_, rows, &Key::bags);
  if (found == keys_.end()) {
    Index users = samples_;
    for (const Key& key : keys_) users = key.bags > 1 ? std::min(users, key.bags) : users;
    const std::string by_user = users < samples_ ? text(" or for each of the ", users, " bags of a shared key,") : "";
    fail("run", "at ", ports_[port].name, ", expected a row for each of the ", samples_, " samples,", by_user,
         " or one row for all, got ", rows, " rows");
  }
  for (const Key& key : keys_) {
    if (key.bags != rows || std::equal(key.bag_of_sample, key.bag_of_sample + samples_, found->bag_of_sample)) continue;
    fail("run", "at ", ports_[port].name, ", cannot tell whose its ", rows, " rows are, since the keys that store ",
         rows, " bags have different inverse indices; give it a row for each of the ", samples_, " samples");
  }
  return *found;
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

/// A guess at the work saved, by the number of keys shared. Candidates may share a category by chance, and grouping by
/// that would split their user. So more groups count against it, and so do groups that are scattered.
JAGREC_INLINE double Users::worth_of(const Grouping& grouping) const {
  const auto shared = std::ranges::count_if(keys_, [&](const Key& key) { return is_shared(key, grouping); });
  const double share_left = static_cast<double>(grouping.sample_of_user.size()) / static_cast<double>(samples_ + 1);
  const bool is_scattered = !std::ranges::is_sorted(grouping.user_of_sample);
  return static_cast<double>(shared) * (1 - std::sqrt(share_left)) * (is_scattered ? 0.5 : 1);
}

JAGREC_INLINE void Users::keep_tried() {
  best_.user_of_sample = tried_.user_of_sample;
  best_.sample_of_user.reserve(samples_);
  best_.sample_of_user = tried_.sample_of_user;
  for (const Key& key : keys_) {
    const Shared if_shared = has_one_id_[key.entry] ? Shared::one_id_by_user : Shared::by_user;
    pattern_[key.entry] = is_shared(key, best_) ? if_shared : Shared::none;
  }
  shares_anything_ = true;
}

/// Among the keys that store at most half as many bags as there are samples, those of one bag first.
JAGREC_INLINE void Users::choose_grouping() {
  double best = 0;
  for (const Index most_bags : {std::min<Index>(1, samples_ / 2), samples_ / 2}) {
    for (const Key& key : keys_) {
      // One that is shared already gives the same users, or fewer with fewer keys.
      if (key.bags == 0 || key.bags > most_bags || pattern_[key.entry] != Shared::none) continue;
      group_by(&key, tried_);
      if (const double worth = worth_of(tried_); worth > best) {
        best = worth;
        keep_tried();
      }
    }
  }
}

/// It is shared if it was given once, or each user's rows are the same.
JAGREC_INLINE void Users::share_tensor(std::size_t port) {
  const TensorRef& tensor = given_[port][0];
  if (tie_of(port) == RowTie::none) return;
  std::vector<Index>& rows = rows_of_users_[port];
  rows.reserve(samples_);
  rows = best_.sample_of_user;
  if (is_given_once(port)) {
    const Key* const key = tensor.shape[0] != 1 ? &key_for_rows(port) : nullptr;
    if (key != nullptr && pattern_[key->entry] == Shared::none) {
      fail("run", "at ", ports_[port].name, ", expected a row for each of the same users as an earlier input, got ",
           tensor.shape[0], " rows");
    }
    for (Index& row : rows) row = key != nullptr ? key->bag_of_sample[row] : 0;
    required_[ties_->first_entry[port]] = Shared::by_user;
  } else {
    if (tensor.shape[0] != samples_ || tensor.address == nullptr) return;
    const Index elements = tensor.shape.numel(1);
    for (Index sample = 0; sample < samples_; ++sample) {
      const std::byte* const first = element_at(tensor, rows[best_.user_of_sample[sample]] * elements);
      if (std::memcmp(element_at(tensor, sample * elements), first, elements * size_of(tensor.dtype)) != 0) return;
    }
  }
  pattern_[ties_->first_entry[port]] = Shared::by_user;
  shares_anything_ = true;
}

}  // namespace jagrec::detail
