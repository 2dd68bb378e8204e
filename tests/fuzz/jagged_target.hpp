#pragma once

// Gives the jagged factories any sizes, and checks the laws of the operations on what they accept.

#include <array>
#include <cstdint>
#include <jagrec/sparse.hpp>
#include <limits>
#include <numeric>

#include "tests/fuzz/target.hpp"

namespace fuzz::jagged {

using namespace jagrec;
using Batch = KeyedJaggedTensor<Index>;
using Bags = JaggedTensor<Index>;

/// Reads an input as arguments, a byte for each number. After its end they are all 0.
class Arguments {
 public:
  explicit Arguments(std::string_view input) : input_(input) {}

  Index below(Index limit) { return (at_ < input_.size() ? static_cast<std::uint8_t>(input_[at_++]) : 0) % limit; }

  /// Mostly small, and sometimes one that breeds overflows.
  Index size() {
    using Limits = std::numeric_limits<Index>;
    constexpr std::array<Index, 8> extremes{
        -1, -2, Index{1} << 31, Index{1} << 32, Index{1} << 56, Index{1} << 62, Limits::max(), Limits::min()};
    const Index byte = below(256);
    return byte >= 248 ? extremes[byte - 248] : byte % 32;
  }

  std::vector<Index> sizes() {
    std::vector<Index> all(below(32));
    for (Index& each : all) each = size();
    return all;
  }

  /// A vector, or sometimes a matrix.
  Tensor<Index> tensor() {
    const Tensor<Index> elements(sizes());
    const Index rows = below(8);
    return rows == 0 ? elements : elements.reshape({rows - 1, size()});
  }

 private:
  std::string_view input_;
  std::size_t at_ = 0;
};

enum Factory : std::uint8_t { lengths, offsets, variable, deduplicated, padded, factory_count };

inline Batch make_batch(Arguments& in) {
  const Index factory = in.below(factory_count);
  std::vector<std::string> keys(in.below(5));
  for (std::string& key : keys) key = detail::text(in.below(8));
  const Tensor<Index> values = in.tensor();
  const Tensor<Index> sizes = in.tensor();
  if (factory == lengths) return Batch::from_lengths(keys, values, sizes);
  if (factory == offsets) return Batch::from_offsets(keys, values, sizes);
  if (factory == padded) {
    return Batch::from_jt_dict(Dict<Bags>({"0"}, {Bags::from_dense_lengths(values, sizes)}));
  }
  const Batch batch = Batch::from_variable_batch(keys, values, sizes, in.tensor());
  return factory == variable ? batch : batch.with_inverse_indices(in.tensor());
}

inline std::vector<std::string> seeds() {
  const std::vector<std::vector<char>> batches{
      {lengths, 2, 0, 1, 4, 7, 4, 9, 1, 0, 4, 2, 0, 1, 1, 0},
      {lengths, 1, 0, 4, 7, 4, 9, 1, 3, 2, 3, 1, 0, 1, 0},
      {offsets, 2, 0, 1, 4, 7, 4, 7, 4, 0, 5, 0, 2, 4, 4, 4, 0},
      {variable, 2, 0, 1, 3, 7, 4, 9, 0, 3, 1, 0, 2, 0, 2, 2, 1, 0},
      {deduplicated, 2, 0, 1, 3, 7, 4, 9, 0, 3, 1, 0, 2, 0, 4, 1, 1, 0, 1, 3, 2, 4, 1, 0, 0, 0, 3, 2},
      {padded, 0, 4, 7, 4, 9, 1, 3, 2, 2, 2, 1, 0}};
  std::vector<std::string> inputs;
  for (const std::vector<char>& batch : batches) {
    for (char operation = 0; operation < 8; ++operation) {
      inputs.push_back(std::string(batch.begin(), batch.end()) + std::string{operation, 1, 1, 0, 1, 3});
    }
  }
  return inputs;
}

/// Whatever the library returns would pass the factories, and can be read from end to end.
inline void check_batch(const Batch& batch) {
  const auto flat = pytree::flatten(batch);
  require(pytree::unflatten<Batch>(flat.spec, flat.leaves) == batch, "unflatten inverts flatten");
  const std::vector<Index> counts = batch.length_per_key();
  require(std::accumulate(counts.begin(), counts.end(), Index{0}) == batch.values().size(0), "keys share the values");
  if (batch.keys().empty()) return;
  require(Batch::concat(batch.split(std::vector<Index>(counts.size(), 1))) == batch, "concat inverts split");
}

inline void check_samples(const Batch& batch, Index cut) {
  const Batch fixed = batch.expand();
  const Batch head = batch.slice(0, cut);
  if (batch.keys().empty()) return;  // It has as many samples as any slice asks for.
  must_succeed([&] {
    require(batch.deduplicate().expand() == fixed, "expand inverts deduplicate");
    require(Batch::join({head, batch.slice(cut, batch.stride() - cut)}).expand() == fixed, "join inverts slice");
  });
}

inline void check_bags(const Bags& bags, Index length) {
  must_succeed([&] {
    const Bags plain = Bags::from_lengths(bags.values(), bags.lengths());
    require(Bags::from_dense_lengths(bags.to_padded_dense(), bags.lengths()) == plain, "unpadding inverts padding");
    require(bags.bag_count() == 0 || Bags::from_dense(bags.to_dense()) == plain, "from_dense inverts to_dense");
  });
  require(bags.to_padded_dense(length).size(1) == length, "padded rows have the length asked for");
}

inline Batch operate(const Batch& batch, Arguments& in) {
  switch (in.below(8)) {
    case 0:
      return batch.with_weights(Tensor<float>::zeros({in.below(2) == 1 ? batch.values().size(0) : in.below(32)}));
    case 1:
      return batch.permute(in.sizes());
    case 2: {
      const Index first = in.size();
      return batch.slice(first, in.size());
    }
    case 3:
      return Batch::concat(batch.split(in.sizes()));
    case 4:
      return in.below(2) == 1 ? Batch::join({batch, make_batch(in)}) : Batch::concat({batch, make_batch(in)});
    case 5:
      check_samples(batch, in.size());
      return batch.deduplicate();
    case 6: {
      const Bags bags = batch[batch.keys()[in.below(4)]];
      check_bags(bags, in.size());
      return batch;
    }
    default:
      return Batch::from_jt_dict(batch.to_dict());
  }
}

inline void run(std::string_view input) {
  Arguments in(input);
  Batch batch = make_batch(in);
  for (int step = 0; step < 3; ++step) {
    must_succeed([&] { check_batch(batch); });
    attempt([&] { batch = operate(batch, in); });
  }
  must_succeed([&] { check_batch(batch); });
}

inline constexpr Target target{"jagged", seeds, run};

}  // namespace fuzz::jagged
