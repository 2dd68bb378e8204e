#pragma once

#include "tests/cuda/comparisons.cuh"

namespace test::rearrangements {

using namespace jagrec;

/// The same bags as a variable batch of two ranks, without inverse indices.
inline Ids in_two_ranks(const Ids& fixed) {
  Ints strides;
  for (Index key = 0; key < fixed.keys().size(); ++key) {
    strides.push_back(std::min(key, fixed.stride()));
    strides.push_back(fixed.stride() - strides.back());
  }
  const Ids batch =
      Ids::from_variable_batch(fixed.keys(), fixed.values(), fixed.lengths(), Tensor(strides).reshape({dynamic, 2}));
  return fixed.weights_or_none() ? batch.with_weights(fixed.weights()) : batch;
}

inline Ids batch_for(unsigned seed) {
  const Ids batch = random_batch({"a", "b", "c"}, batch_form(seed, /*rows=*/seed % 5 == 0 ? 2 : 9));
  return seed % 3 == 2 && !batch.variable_stride_per_key() ? in_two_ranks(batch) : batch;
}

/// Each rearrangement that a gradient passes through, of a batch of at least `samples`.
template <class T, class B>
std::vector<KeyedJaggedTensor<T, B>> rearranged(const KeyedJaggedTensor<T, B>& batch, Index samples) {
  using Batch = KeyedJaggedTensor<T, B>;
  return {batch.permute({2, 0, 1}),
          batch.permute({1, 1, 2}),
          batch.split({1, 2})[1],
          Batch::concat({batch, batch.permute({1})}),
          Batch::join({batch, batch.slice(samples / 2, samples / 3), batch.permute({1, 2, 0})}),
          batch.slice(0, samples),
          batch.expand(),
          TruncateBags<B>{{"a", 2, Keep::last}, {"c", 1}}(batch),
          SelectKeys<B>{"c", renamed("a", "z")}(batch)};
}

template <class Id, class B>
std::vector<KeyedJaggedTensor<Id, B>> with_other_ids(const KeyedJaggedTensor<Id, B>& batch) {
  return {HashIds<B>{{"a", 3}, {"c", 4}}(batch),
          FilterIds<B>{{.key = "a", .min = 1, .max = 7, .excluded = {5, 2}}, {.key = "b", .excluded = {0}}}(batch),
          CrossFeatures<B>{{"ab", "a", "b", 1000}, {"cc", "c", "c", 7}}(batch)};
}

TEST_CASE("batches are rearranged as on the CPU") {
  const auto all = [](const auto& batch) {
    return std::tuple(rearranged(batch, batch.stride()), batch.deduplicate(), batch.permute({}), batch.lengths());
  };
  for (unsigned seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    const Ids ids = batch_for(seed);
    check_agrees(0, all, ids);
    check_agrees(0, all, ids.with_values(random_tensor({ids.values().size(0), seed % 4}, seed)));
    check_agrees(0, all, ids.with_weights(random_tensor({ids.values().size(0), seed % 3}, seed)));
    check_agrees(0, [](const auto& batch) { return with_other_ids(batch); }, ids);
    CHECK(text(to(ids, Cuda{})) == text(ids));
  }
  check_agrees(
      0, [](const auto& batch) { return with_other_ids(batch); },
      KeyedJaggedTensor<std::int32_t>::from_lengths({"a", "b", "c"}, {-7, 2, 0, 1, -1}, {2, 2, 1}));
  check_agrees(0, all, random_batch({"a", "b", "c"}, {.samples = 700, .rows = 3, .longest = 3}));
}

TEST_CASE("gradients pass through each rearrangement as on the CPU") {
  for (unsigned seed = 1; seed < 28; seed += 2) {
    CAPTURE(seed);
    const Ids ids = batch_for(seed);
    const auto outputs = []<class B>(const auto& parameters, const IdsOn<B>& batch, Index samples) {
      const IdsOn<B> weighted = batch.with_weights(parameters[1]);
      std::vector<FloatsOn<B>> floats;
      for (const auto& result : rearranged(weighted.with_values(parameters[0]), samples)) {
        floats.insert(floats.end(), {result.values(), result.weights()});
      }
      for (const auto& result : with_other_ids(weighted)) floats.push_back(result.weights());
      floats.push_back(batch.with_weights(parameters[0]).permute({1, 1, 2}).weights());
      const auto bags = batch.with_values(parameters[0])["b"];
      floats.push_back(bags.to_padded_dense(3, 0.5F));
      floats.push_back(JaggedTensor<float, B>::from_dense_lengths(bags.to_padded_dense(), bags.lengths()).values());
      return with_loss(floats);
    };
    const std::vector parameters{random_tensor({ids.values().size(0), 3}, seed), ids.weights()};
    check_gradients_agree(trace_function(parameters, outputs, ids, ids.stride()), ids, ids.stride());
  }
}

TEST_CASE("empty offsets and a matrix of lengths make the CPU's batches") {
  const auto make = []<class B>(const Tensor<Index, B>& values, const Tensor<Index, B>& lengths) {
    return std::pair(IdsOn<B>::from_lengths({"a", "b"}, values, lengths),
                     IdsOn<B>::from_offsets({"a"}, values.rows(0, 0), values.rows(0, 0)));
  };
  check_agrees(0, make, Tensor<Index>{7, 4, 9}, Tensor<Index>{2, 0, 0, 1}.reshape({2, 2}));
}

TEST_CASE("a program takes a batch without the keys that it does not read") {
  const auto look_up = [](const auto& bags, const auto& ids) { return bags(ids).values(); };
  const EmbeddingBagCollection<> bags{{"b", 9, 2}};
  for (unsigned seed = 0; seed < 6; ++seed) {
    CAPTURE(seed);
    const Ids request = batch_for(seed).permute({1});
    const Program<Cuda> program = compile(on_cuda(trace_function(bags, look_up, batch_for(seed))));
    check_same(program.run<FloatsOn<Cuda>>(to(request, Cuda{})), look_up(bags, request), reordering);
  }
}

TEST_CASE("values of every size are moved and padded") {
  const Ids ids = batch_for(5);
  const auto moved = [](const auto& batch) { return std::pair(batch.permute({2, 0}), batch["a"].to_padded_dense(4)); };
  const Tensor<float> rows = random_tensor({ids.values().size(0), 3}, 1);
  check_agrees(0, moved, ids.with_values(cast<Float16>(rows)));
  std::vector<std::uint8_t> bytes(ids.values().size(0));
  std::iota(bytes.begin(), bytes.end(), std::uint8_t{1});
  check_agrees(0, moved, ids.with_values(Tensor(bytes)));
}

}  // namespace test::rearrangements
