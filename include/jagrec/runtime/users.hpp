#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "jagrec/passes/serving/sharing.hpp"
#include "jagrec/runtime/ports.hpp"

namespace jagrec::detail {

using PortTensors = std::array<TensorRef, JaggedSlot::count>;

/// How a port's rows are tied to the model's samples.
enum class RowTie : std::uint8_t {
  none,
  broadcast,  ///< The model takes a row for each sample, or one for all.
  strict      ///< The model takes only a row for each sample.
};

/// What a request's candidates share: for each port an entry, and then for a keyed batch one for each key. A batch's
/// own entry says whether it has the request's samples.
using SharingPattern = std::vector<Shared>;

/// What a model demands of its inputs' rows.
struct InputTies {
  static constexpr Index no_entry = -1;

  /// For each port: how it is tied, and its first entry in a pattern. The last of those is a pattern's size.
  std::vector<RowTie> of_port{};
  std::vector<Index> first_entry{};
  /// For each port, the entry of a key whose values have as many rows. With one id in each bag, the tie is strict.
  std::vector<Index> values_entry{};
  /// For each entry, whether it is a key whose values the model reads as rows.
  std::vector<bool> is_read_as_rows{};
  bool is_any_read_as_rows = false;
};

/// Finds the users of a request, and what each user's candidates share. It keeps its memory from one to the next.
///
/// Users are the groups of samples that have the same stored bag of some key. Of the keys that could group them, it
/// takes the one that seems to save the most work.
class Users {
 public:
  /// The keyed batches have their ports' keys, and all tensors are contiguous. Throws for a tensor whose rows are
  /// neither the samples' nor the users', if the model could not take it.
  JAGREC_INLINE void find(std::span<const Port> ports, const InputTies& ties, std::span<const PortTensors> given);

  /// The same, if sharing saves enough to repay cutting weights in two, which it returns. Training takes no tensor
  /// that is given once, so that is left for the model to refuse.
  JAGREC_INLINE bool find_for_training(std::span<const Port> ports, const InputTies& ties,
                                       std::span<const PortTensors> given);

  /// Whether any key or tensor is shared. The rest holds either way.
  bool share_anything() const { return shares_anything_; }
  const SharingPattern& pattern() const { return pattern_; }

  /// The entries of the tensors that were given once, without which the request cannot be run.
  const SharingPattern& required() const { return required_; }

  Index samples() const { return samples_; }
  std::span<const Index> user_of_sample() const { return best_.user_of_sample; }
  std::span<const Index> sample_of_user() const { return best_.sample_of_user; }

  /// For a tensor that is shared.
  std::span<const Index> row_of_user(Index port) const { return rows_of_users_[port]; }

 private:
  /// A key of a batch with inverse indices.
  struct Key {
    const Index* bag_of_sample;
    Index bags;
    Index entry;
  };

  /// Users are numbered by their first samples.
  struct Grouping {
    std::vector<Index> user_of_sample{};
    std::vector<Index> sample_of_user{};
  };

  JAGREC_INLINE void start(std::span<const Port> ports, const InputTies& ties, std::span<const PortTensors> given);
  JAGREC_INLINE void group();
  JAGREC_INLINE void count_samples();
  JAGREC_INLINE void list_keys(std::size_t port);
  JAGREC_INLINE RowTie tie_of(std::size_t port) const;
  JAGREC_INLINE bool is_given_once(std::size_t port) const;
  JAGREC_INLINE void group_by(const Key* key, Grouping& grouping);
  JAGREC_INLINE bool is_shared(const Key& key, const Grouping& grouping) const;
  JAGREC_INLINE const Key& key_for_rows(std::size_t port) const;
  JAGREC_INLINE double worth_of(const Grouping& grouping) const;
  JAGREC_INLINE void keep_tried();
  JAGREC_INLINE void choose_grouping();
  JAGREC_INLINE void share_tensor(std::size_t port);

  std::span<const Port> ports_;
  const InputTies* ties_ = nullptr;
  std::span<const PortTensors> given_;
  Index samples_ = 0;
  bool shares_anything_ = false;
  SharingPattern pattern_;
  SharingPattern required_;
  std::vector<bool> has_one_id_;  // For each entry that is read as rows.
  std::vector<Key> keys_;
  Grouping best_;
  Grouping tried_;
  std::vector<Index> user_of_bag_;
  std::vector<std::vector<Index>> rows_of_users_;
};

}  // namespace jagrec::detail

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/runtime/users.ipp"
#endif
