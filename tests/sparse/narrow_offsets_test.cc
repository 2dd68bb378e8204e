// Batches with 32-bit offsets, beside the same with 64.

#include <jagrec/jagrec.hpp>
#include <limits>

#include "tests/support/allocations.hpp"
#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

namespace {

using Narrow = Tensor<std::int32_t>;
using NarrowIds = KeyedJaggedTensor<std::int32_t>;

bool is_narrow(const auto& bags) { return bags.stored_offsets().dtype() == DType::int32; }

NarrowIds narrowed(const NarrowIds& batch, bool from_lengths) {
  const Narrow lengths = cast<std::int32_t>(batch.lengths());
  const Narrow offsets = cast<std::int32_t>(batch.offsets());
  if (!batch.variable_stride_per_key()) {
    return from_lengths ? NarrowIds::from_lengths(batch.keys(), batch.values(), lengths)
                        : NarrowIds::from_offsets(batch.keys(), batch.values(), offsets);
  }
  const Tensor<Index>& strides = *batch.stride_per_key_per_rank();
  return (from_lengths ? NarrowIds::from_variable_batch(batch.keys(), batch.values(), lengths, strides)
                       : NarrowIds::from_variable_offsets(batch.keys(), batch.values(), offsets, strides))
      .with_inverse_indices(*batch.inverse_indices());
}

EmbeddingBagCollection<> make_bags() { return EmbeddingBagCollection<>({{"a", 5, 16}, {"b", 5, 3}, {"c", 5, 16}}); }

/// It reads the offsets in an op that takes only 64 bits.
template <class B>
struct PooledAndPadded {
  EmbeddingBagCollection<B> bags;
  JAGREC_FIELDS(bags)

  auto operator()(const KeyedJaggedTensor<std::int32_t, B>& ids) const {
    return std::tuple(bags(ids).values(), ids["b"].to_padded_dense(4), ids.offsets());
  }
};

}  // namespace

TEST_CASE("a batch with 32-bit offsets gives what one with 64 does, and moving its keys keeps them narrow") {
  const EmbeddingBagCollection<> bags = make_bags();
  const EmbeddingCollection<> rows({{"a", 5, 4}, {"c", 5, 4}});
  for (unsigned seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    const auto wide =
        random_batch<std::int32_t>({"a", "b", "c"}, {.samples = seed, .deduplicated = seed % 3 == 2, .seed = seed});
    const NarrowIds batch = narrowed(wide, seed % 2 == 0);
    const NarrowIds permuted = batch.permute({2, 0, 0});
    const std::vector<NarrowIds> pieces = batch.split({1, 2});
    CHECK((is_narrow(batch) && is_narrow(permuted) && is_narrow(pieces[1]) && is_narrow(batch["c"])));
    CHECK(is_narrow(NarrowIds::concat(pieces)));
    CHECK(bags(batch) == bags(wide));
    CHECK(rows(batch)["c"] == rows(wide)["c"]);
    CHECK(batch.offset_per_key() == wide.offset_per_key());
    CHECK(permuted == wide.permute({2, 0, 0}));
    CHECK(NarrowIds::concat(pieces) == wide);
    CHECK(NarrowIds::concat({pieces[0], wide.split({1, 2})[1]}) == wide);
    CHECK(batch.deduplicate().expand() == wide.expand());
    CHECK(batch["b"].to_padded_dense() == wide["b"].to_padded_dense());
    CHECK(AnyValue<>(batch).as<NarrowIds>() == wide);
    CHECK(batch.offsets().data() == batch.offsets().data());
    CHECK(pytree::flatten(batch).leaves[1].dtype() == DType::int64);
  }
}

TEST_CASE("a program takes 32-bit offsets in any key order, and allocates nothing for them") {
  const auto wide = random_batch<std::int32_t>({"a", "b", "c"}, {.samples = 9});
  const NarrowIds batch = narrowed(wide, true);
  const PooledAndPadded<Cpu> model{make_bags()};
  using Result = decltype(model(wide));
  for (const bool is_for_serving : {false, true}) {
    const Program<> pooling = compile(trace(model.bags, batch), {.for_serving = is_for_serving});
    const Program<> padding = compile(trace(model, batch), {.for_serving = is_for_serving});
    for (const NarrowIds& given : {batch, batch.permute({2, 0, 1})}) {
      Workspace<> first;
      Workspace<> second;
      CHECK(pooling.run<KeyedTensor<float>>(first, given) == model.bags(wide));
      CHECK(padding.run<Result>(second, given) == model(wide));
      CHECK(count_allocations([&] {
              pooling.run<KeyedTensor<float>>(first, given);
              padding.run<Result>(second, given);
            }) == 0);
    }
  }
}

TEST_CASE("32-bit offsets are borrowed, and bad ones are found wherever they lie") {
  const std::vector<std::int32_t> own{0, 2, 3};
  const auto bags = JaggedTensor<Index>::from_offsets({7, 8, 9}, Narrow::borrow(own));
  CHECK(bags.stored_offsets().as<std::int32_t>().data() == own.data());
  CHECK(JaggedTensor<Index>::from_offsets({}, Narrow()).bag_count() == 0);
  CHECK(NarrowIds::from_lengths({"a", "b"}, {1, 2, 3}, Narrow{1, 0, 2, 0}.reshape({2, 2})).stride() == 2);

  constexpr std::int32_t greatest = std::numeric_limits<std::int32_t>::max();
  for (std::int32_t count = 2; count < 14; ++count) {
    const Tensor<Index> values = Tensor<Index>::zeros({count});
    for (std::int32_t at = 1; at < count; ++at) {
      for (const std::int32_t bad : {-1, -greatest - 1, count + 1, greatest}) {
        const Narrow offsets = cast<std::int32_t>(arange(count + 1));
        offsets.mutable_data()[at] = bad;
        CHECK_ERROR("offset", JaggedTensor<Index>::from_offsets(values, offsets));
      }
      for (const std::int32_t bad : {-1, greatest}) {
        std::vector<std::int32_t> lengths(count, 1);
        lengths[at] = bad;
        CHECK_ERROR(text("got ", bad), JaggedTensor<Index>::from_lengths(values, Narrow(lengths)));
      }
    }
  }
  // These add up to 2, if the sum wraps.
  CHECK_ERROR("total", JaggedTensor<Index>::from_lengths({1, 2}, Narrow{0, 0, 0, 0, greatest, greatest, 4, 0}));
}

TEST_CASE("more values than 32-bit offsets can count are refused") {
  constexpr std::int32_t half = 1 << 30;
  const auto batch = KeyedJaggedTensor<float>::from_lengths({"a"}, Tensor<float>::empty({half, 0}), Narrow{half});
  CHECK_ERROR("under 2^31 values", batch.permute({0, 0}));
  const auto both = JaggedTensor<float>::from_lengths(Tensor<float>::empty({Index{2} * half, 0}), Narrow{half, half});
  CHECK(both.offsets().to_vector() == Ints{0, half, Index{2} * half});
}
