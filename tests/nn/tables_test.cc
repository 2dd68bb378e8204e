// Table formats, quantizing and bad ids.

#include <sys/mman.h>

#include <memory_resource>
#include <thread>

#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

namespace {

constexpr std::array all_formats{
    DataType::fp32, DataType::fp16, DataType::bf16, DataType::int8, DataType::int8_fp32_scale, DataType::int4};

template <class B>
struct SharingTowers {
  EmbeddingBagCollection<B> bags;
  std::vector<EmbeddingCollection<B>> sequences;
  FloatsOn<B> dense;
  JAGREC_FIELDS(bags, sequences, dense)
};

SharingTowers<Cpu> towers_with_a_shared_table() {
  SharingTowers<Cpu> model{{{"t", 20, 6}, {"small", 3, 2}}, {EmbeddingCollection<>{{"t", 20, 6}}}, {1, 2}};
  model.sequences[0].set_weight("t", model.bags.weight("t"));
  return model;
}

const void* address_of(const AnyTensor<>& tensor) { return detail::ref_of(tensor).address; }

/// Address space whose pages take memory only once they are written.
struct SparseMemory : std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    void* const memory =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(memory != MAP_FAILED);
    return memory;
  }
  void do_deallocate(void* memory, std::size_t bytes, std::size_t /*alignment*/) override { munmap(memory, bytes); }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace

TEST_CASE("a 4-bit row has FBGEMM's layout, at an odd width too") {
  auto bags = EmbeddingBagCollection<>::deferred({{"even", 1, 4}, {"odd", 1, 3}});
  bags.set_weight("even", matrix(1, {0, 1, 2, 15}));
  bags.set_weight("odd", matrix(1, {15, 0, 2}));
  const auto quantized = quantize(bags, DataType::int4);
  CHECK(text(quantized.weight("even")) == "uint8[1, 6] [[16, 242, 0, 60, 0, 0]]");
  CHECK(text(quantized.weight("odd")) == "uint8[1, 6] [[15, 2, 0, 60, 0, 0]]");
  CHECK(allclose(quantize(quantized, DataType::fp32), bags, {0, 0}));
}

TEST_CASE("each format keeps a number to within half of its step") {
  const EmbeddingBagCollection<> bags{
      {.name = "t", .num_embeddings = 50, .embedding_dim = 37, .weight_init_min = -1, .weight_init_max = 1}};
  const std::array half_steps{0.0, 0x1p-12, 0x1p-9, 1.0 / 255 + 0x1p-10, 1.0 / 255 + 1e-6, 1.0 / 15 + 0x1p-10};
  for (std::size_t i = 0; i < all_formats.size(); ++i) {
    CAPTURE(all_formats[i]);
    const auto restored = quantize(quantize(bags, all_formats[i]), DataType::fp32);
    CHECK(allclose(restored, bags, {.relative = 0, .absolute = half_steps[i]}));
    if (i > 0) CHECK(!allclose(restored, bags, {.relative = 0, .absolute = half_steps[i] / 2}));
  }
}

TEST_CASE("one call quantizes every table of a model, keeps what is shared, and leaves the model as it was") {
  const SharingTowers<Cpu> model = towers_with_a_shared_table();
  const SharingTowers<Cpu> before = clone(model);
  const SharingTowers<Cpu> small = quantize(model, [](const EmbeddingBagConfig& table) {
    return table.num_embeddings > 10 ? DataType::int8 : DataType::fp32;
  });
  CHECK(small.bags.embedding_bag_configs()[0].data_type == DataType::int8);
  CHECK(small.sequences[0].embedding_configs()[0].data_type == DataType::int8);
  CHECK(address_of(small.bags.weight("t")) == address_of(small.sequences[0].weight("t")));
  CHECK(address_of(small.bags.weight("small")) == address_of(model.bags.weight("small")));
  CHECK(small.dense.data() == model.dense.data());
  CHECK(size_in_bytes(model) == 4 * (120 + 6 + 2));
  CHECK(size_in_bytes(small) == 20 * (6 + 4) + 4 * (6 + 2));
  CHECK(allclose(model, before, {0, 0}));

  auto borrowing = collection_t({"a"});
  const Floats rows(10);
  borrowing.set_weight("t", Tensor<float>::borrow(rows).reshape({5, 2}));
  CHECK(quantize(borrowing, DataType::fp16).weight("t").is_frozen());

  const FeatureProcessedEmbeddingBagCollection<> processed(collection_t({"a"}, Pooling::sum, true), {{"a", 2}});
  CHECK(quantize(processed, DataType::bf16).embedding_bag_collection().weight("t").dtype() == DType::bfloat16);
}

TEST_CASE("a table that is made in a format equals one that is quantized to it, deferred or not") {
  for (const DataType format : all_formats) {
    const EmbeddingBagCollection<> made{{.name = "t", .num_embeddings = 9, .embedding_dim = 5, .data_type = format}};
    const auto deferred = EmbeddingBagCollection<>::deferred({{"t", 9, 5}});
    CHECK(quantize(deferred, format).weight("t").is_deferred());
    CHECK(allclose(materialize(quantize(deferred, format)), made, {0, 0}));
    CHECK(allclose(quantize(materialize(deferred), format), made, {0, 0}));
    CHECK(materialize(quantize(quantize(deferred, format), DataType::fp32)).weight("t") ==
          quantize(made, DataType::fp32).weight("t"));
  }
}

TEST_CASE("numbers that a format cannot hold are refused") {
  for (const float bad : {test::nan, infinity, -70'000.0F}) {
    auto bags = collection_t({"a"});
    bags.weight("t").as<float>().mutable_data()[7] = bad;
    for (const DataType format : {DataType::fp16, DataType::int8, DataType::int4}) {
      CHECK_ERROR("quantize: table \"t\", row 3: expected numbers within ±65504", quantize(bags, format));
    }
  }
  const EmbeddingBagConfig wide{.name = "t", .num_embeddings = 1, .embedding_dim = 1, .weight_init_max = 1e6F};
  CHECK_ERROR("initial range that fp16 can hold", quantize(EmbeddingBagCollection<>::deferred({wide}), DataType::fp16));
  CHECK_ERROR("expected a weight of uint8[5, 6], got float32[5, 2]",
              quantize(collection_t({"a"}), DataType::int8).set_weight("t", table_t()));
}

TEST_CASE("a table may have more than 2^32 elements") {
  constexpr Index rows = (Index{1} << 27) + 2;
  constexpr Index width = 32;
  SparseMemory memory;
  for (const DataType format : all_formats) {
    CAPTURE(format);
    auto one_row = EmbeddingBagCollection<>::deferred({{"t", 1, width}});
    one_row.set_weight("t", matrix(1, Floats(width, 7)));
    const AnyTensor<> row = quantize(one_row, format).weight("t");

    auto bags = EmbeddingBagCollection<>::deferred(
        {{.name = "t", .num_embeddings = rows, .embedding_dim = width, .data_type = format}});
    const auto weight = AnyTensor<>::empty(bags.weight("t").type(), Cpu({.memory = &memory}));
    // Every other row at both ends, since set_weight reads on until it has seen a few thousand that differ.
    for (Index i = 0; i < 8192; i += 2) {
      for (const Index place : {i, rows - 1 - i})
        row.copy_to(detail::ref_of(weight).data<std::byte>() + place * row.type().bytes());
    }
    bags.set_weight("t", weight);
    const auto ids = KeyedJaggedTensor<std::int32_t>::from_lengths({"t"}, {1, rows - 2, rows - 1}, {3});
    CHECK(bags(ids).values().to_vector() == Floats(width, 7));
  }
}

TEST_CASE("a skipped id does not count towards a mean, and a replaced one does") {
  const auto mean_of = [](BadIds policy, const Ints& ids) {
    auto bags = EmbeddingBagCollection<>::deferred({{"t", 5, 2, {}, Pooling::mean, DataType::fp32, policy}});
    bags.set_weight("t", table_t());
    return bags(Ids::from_lengths({"t"}, ids, {std::ssize(ids)})).values().to_vector();
  };
  CHECK(mean_of(BadIds::skip, {2, -1, 4}) == Floats{4, 40});
  CHECK(mean_of(BadIds::skip, {5}) == Floats{0, 0});
  CHECK(mean_of(BadIds::row_zero, {2, -1, 4}) == Floats{3, 30});
}

TEST_CASE("bad ids are counted for each table, by all threads, and not in a call that fails") {
  const EmbeddingBagCollection<> bags{
      {.name = "strict", .num_embeddings = 5, .embedding_dim = 2},
      {.name = "lenient", .num_embeddings = 5, .embedding_dim = 2, .bad_ids = BadIds::skip}};
  CHECK_ERROR("key \"strict\", sample 0", bags(Ids::from_lengths({"lenient", "strict"}, {9, 9}, {1, 1})));
  CHECK(bags.bad_id_count("lenient") == 0);
  {
    std::vector<std::jthread> threads(3);
    for (std::jthread& thread : threads) {
      thread = std::jthread([copy = bags] {
        for (int i = 0; i < 100; ++i) copy(Ids::from_lengths({"lenient", "strict"}, {9, 1, -9, 0}, {3, 1}));
        static_cast<void>(copy.bad_id_count("lenient"));
      });
    }
  }
  CHECK(bags.bad_id_count("lenient") == 600);
  CHECK(bags.bad_id_count("strict") == 0);
  const Dict<Index> counts = bad_id_counts(state_dict(bags));
  CHECK(counts.keys() == Keys{"embedding_bags.lenient"});
  CHECK(counts.values() == Ints{600});
}
