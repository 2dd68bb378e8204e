#pragma once

// Every contender that is written in C++. All of jagrec's go through its public interface, with bounds checks on.

#include <cstdint>
#include <string>
#include <vector>

#include "benchmarks/side_by_side/contender.hpp"

namespace benchmarks {

using Batches = std::vector<Ids>;
using Matrices = std::vector<jagrec::Tensor<float>>;
using jagrec::Cpu;

// lookups.cc
Contender lookup(const Tables& tables, const Batches& batches, const Cpu& cpu);
Contender build_look_up_regroup(const Tables& tables, const Batches& batches, const Groups& groups, const Cpu& cpu);
/// A lookup, and then DLRM's interaction of its rows and those of `dense`.
Contender look_up_and_interact(const Tables& tables, const Batches& batches, const jagrec::Tensor<float>& dense,
                               const Cpu& cpu);

// id_maps.cc. Maps start full, with the `known_ids` of the workload's tables.
/// The raw ids of `rows`, with one in 20 replaced by an id that no other step has.
Ids arriving_ids(const Ids& rows, Index step);
/// `batches` have raw ids.
Contender map_serve(const std::string& workload, const Batches& batches, const Cpu& cpu);
/// Admits and maps the `arriving_ids` of `batches`. A turn is the step, so they must count up from 1.
Contender map_train(const std::string& workload, const Batches& batches, const Cpu& cpu);

// yardsticks.cc. Each gives a contender for each of its settings.
std::vector<Contender> fbgemm(const Tables& tables, const Batches& batches, const Cpu& cpu);
/// With jagrec's own interaction.
std::vector<Contender> fbgemm_and_interact(const Tables& tables, const Batches& batches,
                                           const jagrec::Tensor<float>& dense, const Cpu& cpu);
std::vector<Contender> touch_rows(const Tables& tables, const Batches& batches, const Cpu& cpu);
std::vector<Contender> flat_copy(const std::vector<Matrices>& inputs, const Cpu& cpu);

// types.cc
/// `keys` and `widths` have a list for each matrix of a turn.
Contender regroup(const std::vector<Matrices>& inputs, const std::vector<std::vector<std::string>>& keys,
                  const std::vector<std::vector<Index>>& widths, const Groups& groups, const Cpu& cpu);
/// `order` is for permute, and `segments` for split and concat.
Contender batch_operation(const std::string& name, const Batches& batches, const std::vector<Index>& order,
                          const std::vector<Index>& segments, const Cpu& cpu);

// dense.cc
/// On `rows`, cut into histories of `length`.
Contender dense_operation(const std::string& name, const jagrec::Tensor<float>& rows, Index length, const Cpu& cpu);
/// The weights of its transformer layer.
jagrec::Dict<jagrec::AnyTensor<>> encoder_weights(Index width);

// sequences.cc
/// A model of the default sizes, and one batch of histories.
struct SequenceWorkload {
  std::string architecture;
  Index item_count;
  Index max_length;
  float dropout;
  std::vector<Index> items;
  std::vector<Index> times;
  std::vector<Index> lengths;
};

/// The initial weights of the two below.
jagrec::Dict<jagrec::AnyTensor<>> sequence_weights(const SequenceWorkload& workload);
Contender sequence_serve(const SequenceWorkload& workload, const Cpu& cpu);
/// Without negatives, the softmax is over all items.
Contender sequence_train(const SequenceWorkload& workload, const std::vector<Index>& targets,
                         const std::vector<Index>& negatives, float learning_rate, const Cpu& cpu);

// models.cc
/// The backward pass and the update, given the gradient of the pooled rows.
Contender update(const Tables& tables, const Batches& batches, const jagrec::Tensor<float>& gradient,
                 const std::string& optimizer, float learning_rate, const Cpu& cpu);

/// The dense layers of a DLRM, and what goes with each batch of ids.
struct Dense {
  std::vector<Index> bottom;
  std::vector<Index> top;
  jagrec::Tensor<float> features;
  jagrec::Tensor<float> labels;
};

/// The initial weights of the two below.
jagrec::Dict<jagrec::AnyTensor<>> dlrm_weights(const Tables& tables, const Dense& dense);
Contender dlrm_train(const Tables& tables, const Batches& batches, const Dense& dense, float learning_rate,
                     const Cpu& cpu);
Contender dlrm_serve(const Tables& tables, const Batches& batches, const Dense& dense, const Cpu& cpu);

// rank.cc
/// The buffers of a deduplicated batch.
struct VariableBatch {
  jagrec::Tensor<std::int64_t> values;
  jagrec::Tensor<std::int32_t> lengths;
  jagrec::Tensor<Index> bags_per_key;
  jagrec::Tensor<Index> inverse;
};

/// The initial weights of the one below.
jagrec::Dict<jagrec::AnyTensor<>> rank_weights(const Tables& tables, const std::vector<Index>& hidden);
Contender rank_train(const Tables& tables, const std::vector<Index>& hidden, const std::vector<VariableBatch>& batches,
                     const jagrec::Tensor<float>& labels, float learning_rate, const Cpu& cpu);

/// A batch's buffers, as a service would hold them before it makes a KeyedJaggedTensor.
template <class Id = std::int64_t, class Length = std::int32_t>
struct RawBatch {
  jagrec::Tensor<Id> values;
  jagrec::Tensor<Length> lengths;

  jagrec::KeyedJaggedTensor<Id> build(const jagrec::Keys& keys) const {
    return jagrec::KeyedJaggedTensor<Id>::from_lengths(keys, values, lengths);
  }
};

template <class Id = std::int64_t, class Length = std::int32_t>
std::vector<RawBatch<Id, Length>> raw(const Batches& batches, const Cpu& cpu) {
  std::vector<RawBatch<Id, Length>> buffers;
  buffers.reserve(batches.size());
  for (const Ids& ids : batches)
    buffers.push_back({to(cast<Id>(ids.values()), cpu), to(cast<Length>(ids.lengths()), cpu)});
  return buffers;
}

}  // namespace benchmarks
