#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "jagrec/runtime/ports.hpp"

namespace jagrec::detail {

using PortTensors = std::array<TensorRef, JaggedSlot::count>;

/// How a port's rows are tied to the model's samples.
enum class RowTie : std::uint8_t {
  none,
  broadcast,  ///< The model takes a row for each sample, or one for all.
  strict      ///< The model takes only a row for each sample.
};

/// Which parts of a request its candidates share: for each port a flag, and then for a keyed batch one for each key. A
/// tensor's flag says that it is shared, and a batch's that it has the request's samples.
using SharingPattern = std::vector<std::uint8_t>;

/// Finds the users of a request, and what each user's candidates share. It keeps its memory from one to the next.
///
/// Users are the groups of samples that have the same stored bag of some key. Of the keys that could group them, it
/// takes the one with which the most keys are shared among the fewest users.
class Users {
 public:
  /// The keyed batches have their ports' keys, and all tensors are contiguous. Throws for a tensor whose rows are
  /// neither the samples' nor the users', if the model could not take it.
  JAGREC_INLINE void find(std::span<const Port> ports, std::span<const RowTie> ties,
                          std::span<const PortTensors> given);

  /// Whether any key or tensor is shared. The rest holds either way.
  bool share_anything() const { return shares_anything_; }
  const SharingPattern& pattern() const { return pattern_; }

  /// The flags of the tensors that were given once, without which the request cannot be run.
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
    Index flag;
  };

  /// Users are numbered by their first samples.
  struct Grouping {
    std::vector<Index> user_of_sample{};
    std::vector<Index> sample_of_user{};
  };

  JAGREC_INLINE void count_samples();
  JAGREC_INLINE void list_keys();
  JAGREC_INLINE bool is_given_once(std::size_t port) const;
  JAGREC_INLINE void group_by(const Key* key, Grouping& grouping);
  JAGREC_INLINE bool is_shared(const Key& key, const Grouping& grouping) const;
  JAGREC_INLINE void choose_grouping(Index bags, std::size_t port);
  JAGREC_INLINE void share_tensor(std::size_t port);
  [[noreturn]] JAGREC_INLINE void reject_rows(std::size_t port, bool is_ambiguous) const;

  std::span<const Port> ports_;
  std::span<const RowTie> ties_;
  std::span<const PortTensors> given_;
  Index samples_ = 0;
  bool shares_anything_ = false;
  SharingPattern pattern_;
  SharingPattern required_;
  std::vector<Index> flag_of_port_;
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
