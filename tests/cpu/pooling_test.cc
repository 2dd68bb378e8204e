// Every pooling kernel that this processor runs, against a naive reference.

#include <jagrec/cpu/simd/sets.hpp>
#include <map>

#include "tests/support/batches.hpp"
#include "tests/support/instruction_sets.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Number `d` of a row, read straight from the documented layouts.
double number_at(const AnyTensor<>& weight, const EmbeddingBagConfig& table, Index row, Index d) {
  const Index at = row * weight.size(1) + d;
  if (table.data_type == DataType::fp32) return weight.as<float>().data()[at];
  if (table.data_type == DataType::fp16) return weight.as<Float16>().data()[at];
  if (table.data_type == DataType::bf16) return weight.as<BFloat16>().data()[at];
  const std::uint8_t* const bytes = weight.as<std::uint8_t>().data() + row * weight.size(1);
  const int code = table.data_type == DataType::int4 ? bytes[d / 2] >> (d % 2 * 4) & 15 : bytes[d];
  const auto decode = [&](auto pair) {
    std::memcpy(pair.data(), bytes + weight.size(1) - sizeof pair, sizeof pair);
    return code * static_cast<double>(pair[0]) + static_cast<double>(pair[1]);
  };
  return table.data_type == DataType::int8_fp32_scale ? decode(std::array<float, 2>{})
                                                      : decode(std::array<Float16, 2>{});
}

template <class Id>
std::vector<double> naive_lookup(const EmbeddingBagCollection<>& bags, const KeyedJaggedTensor<Id>& batch) {
  std::vector<double> pooled;
  Index total_width = 0;
  for (const auto& table : bags.embedding_bag_configs())
    total_width += table.embedding_dim * std::ssize(table.feature_names);
  pooled.resize(batch.stride() * total_width);
  Index column = 0;
  for (const EmbeddingBagConfig& table : bags.embedding_bag_configs()) {
    const AnyTensor<>& weight = bags.weight(table.name);
    std::map<Index, std::vector<double>> rows;  // Only those that are used, each decoded once.
    for (const std::string& feature : table.feature_names) {
      const JaggedTensor<Id> jagged = batch[feature];
      const Ints offsets = jagged.offsets().to_vector();
      const auto& inverse = batch.inverse_indices();
      for (Index sample = 0; sample < batch.stride(); ++sample) {
        const Index bag = inverse ? inverse->data()[batch.keys().index_of(feature) * batch.stride() + sample] : sample;
        for (Index i = offsets[bag]; i < offsets[bag + 1]; ++i) {
          double scale = bags.is_weighted() ? jagged.weights().data()[i] : 1;
          if (table.pooling == Pooling::mean) scale /= static_cast<double>(offsets[bag + 1] - offsets[bag]);
          const Index id = jagged.values().data()[i];
          std::vector<double>& row = rows[id];
          for (Index d = std::ssize(row); d < table.embedding_dim; ++d) row.push_back(number_at(weight, table, id, d));
          double* const out = &pooled[sample * total_width + column];
          for (Index d = 0; d < table.embedding_dim; ++d) out[d] += scale * row[d];
        }
      }
      column += table.embedding_dim;
    }
  }
  return pooled;
}

EmbeddingBagCollection<> tables_of_widths(const Ints& widths, Index rows, Pooling pooling, bool weighted) {
  std::vector<EmbeddingBagConfig> tables;
  for (const Index width : widths)
    tables.push_back({text("t", tables.size()), rows, width, {}, pooling, {}, {}, -1.0F, 1.0F});
  return EmbeddingBagCollection<>(tables, {.is_weighted = weighted});
}

template <class Id>
void check_every_kernel(const EmbeddingBagCollection<>& bags, const BatchOptions& options) {
  const auto batch = random_batch<Id>(bags.output_keys(), options);
  const std::vector<double> expected = naive_lookup(bags, batch);
  for (const InstructionSet set : supported_sets()) {
    CAPTURE(set);
    const Tensor<float> alone = bags(to(batch, Cpu({.instruction_set = set}))).values();
    CHECK(distance(alone.to_vector(), expected) < 4e-6);
    CHECK(bags(to(batch, Cpu({.threads = 3, .instruction_set = set}))).values().to_vector() == alone.to_vector());
  }
}

}  // namespace

TEST_CASE("the best kernels are the default") {
  MESSAGE("kernels under test: ", supported_sets());
  CHECK(Cpu().instruction_set() == supported_sets().back());
}

TEST_CASE_TEMPLATE("every width, pooling and weighting matches the reference", Id, std::int32_t, std::int64_t) {
  Ints widths{191, 192, 200, 224, 255, 256, 257, 384, 1000};
  for (Index width = 1; width <= 161; ++width) widths.push_back(width);
  for (const Pooling pooling : {Pooling::sum, Pooling::mean}) {
    for (const bool weighted : {false, true}) {
      check_every_kernel<Id>(tables_of_widths(widths, 11, pooling, weighted),
                             {.samples = 5, .rows = 11, .longest = 9, .weighted = weighted});
    }
  }
}

TEST_CASE("every format matches the reference at every width, mixed in one collection") {
  Ints widths{127, 128, 129, 255, 256, 257, 520};
  for (Index width = 1; width <= 66; ++width) widths.push_back(width);
  for (int shift = 0; shift < 6; ++shift) {
    int table = shift;
    const auto next_format = [&](const EmbeddingBagConfig&) { return static_cast<DataType>(table++ % 6); };
    // With so few rows, many ids are those of the last, whose vectors would reach past the table.
    for (const bool weighted : {false, true}) {
      table = shift;
      const auto bags =
          quantize(tables_of_widths(widths, 3 + shift, weighted ? Pooling::mean : Pooling::sum, weighted), next_format);
      check_every_kernel<Index>(bags,
                                {.samples = weighted ? 3 : 40, .rows = 3 + shift, .longest = 6, .weighted = weighted});
    }
  }
}

TEST_CASE("empty, single and deduplicated batches match the reference") {
  for (const bool deduplicated : {false, true}) {
    for (const Index samples : {0, 1, 2, 300}) {
      for (const Index longest : {0, 1, 6}) {
        check_every_kernel<Index>(tables_of_widths({3, 64, 20, 130}, 7, Pooling::mean, true),
                                  {samples, 7, longest, /*weighted=*/true, deduplicated});
      }
    }
  }
}

TEST_CASE("long bags among short ones match the reference, and a bad id or offset among them is found") {
  for (int format = 0; format < 6; ++format) {
    CAPTURE(format);
    const bool weighted = format % 2 == 1;
    const auto bags =
        quantize(tables_of_widths({3, 16, 131}, 9, Pooling::mean, weighted), static_cast<DataType>(format));
    const Index limit = detail::longest_short_bag(static_cast<DataType>(format));
    check_every_kernel<Index>(
        bags, {.samples = 35, .rows = 9, .longest = limit + 3, .weighted = weighted, .shortest = limit - 3});
    check_every_kernel<Index>(bags, {.samples = 5, .rows = 9, .longest = 3 * limit, .weighted = weighted});
  }
  const EmbeddingBagCollection<> bags = tables_of_widths({131}, 9, Pooling::sum, false);
  for (const Index position : {0, 1, 2000, 2001}) {
    Ints ids(2002);
    ids[position] = 9;
    CHECK_ERROR("got 9", bags(Ids::from_lengths({"t0"}, ids, {1, 2000, 1})));
  }
  const Ids batch = Ids::from_lengths({"t0"}, Ints(2002), {2000, 1, 1});
  batch.offsets().mutable_data()[1] = 5000;
  CHECK_ERROR("EmbeddingBagCollection: expected", bags(batch));
}

TEST_CASE("a bag of a million ids keeps its sum, though its codes and biases cancel") {
  constexpr Index length = 1'000'000;
  const Ids batch = random_batch({"t0"}, {.samples = 1, .rows = 1000, .longest = length, .shortest = length})
                        .with_weights(random_tensor({length}, 1, 0, 1));
  for (const DataType format : {DataType::int8, DataType::int8_fp32_scale, DataType::int4}) {
    CAPTURE(format);
    const auto bags = quantize(tables_of_widths({4}, 1000, Pooling::sum, format != DataType::int8), format);
    const std::vector<double> expected = naive_lookup(bags, batch);
    for (const InstructionSet set : supported_sets())
      CHECK(distance(bags(to(batch, Cpu({.instruction_set = set}))).values().to_vector(), expected) < 4e-6);
  }
}

TEST_CASE("tables too large for the cache, whose rows are prefetched, match the reference") {
  const auto bags = tables_of_widths({1, 16, 100, 300}, 1500, Pooling::sum, false);
  for (const DataType format : {DataType::fp32, DataType::int8}) {
    check_every_kernel<Index>(quantize(bags, format), {.samples = 90, .rows = 1500, .longest = 12});
  }
}

TEST_CASE("bags of one id match the reference, and a bad one among them is found") {
  const auto bags = tables_of_widths({4, 16, 20, 48, 144}, 9000, Pooling::mean, false);
  constexpr Index samples = 801;
  Ints ids(5 * samples);
  for (Index i = 0; i < std::ssize(ids); ++i) ids[i] = i * 7919 % 9000;
  Ints lengths(ids.size(), 1);
  // The second key has as many ids as bags, but not one in each.
  lengths[samples + 3] = 0;
  lengths[samples + 4] = 2;
  const Ids batch = Ids::from_lengths(bags.output_keys(), ids, lengths);
  const std::vector<double> expected = naive_lookup(bags, batch);
  ids[4 * samples - 1] = 9000;
  for (const InstructionSet set : supported_sets()) {
    for (const int threads : {1, 3}) {
      const Cpu cpu({.threads = threads, .instruction_set = set});
      CHECK(distance(bags(to(batch, cpu)).values().to_vector(), expected) < 4e-6);
      CHECK_ERROR("sample 800", bags(to(batch.with_values(Tensor<Index>(ids)), cpu)));
    }
  }
}

TEST_CASE("an output large enough to be streamed matches the reference") {
  const EmbeddingBagCollection<> bags = tables_of_widths({32, 144, 8, 64, 8, 256, 512}, 50, Pooling::sum, false);
  const Index samples = detail::streamed_output_bytes / (Index{1024} * 4) + 3;
  // Bags that all hold one id have a kernel of their own.
  for (const Index shortest : {0, 1}) {
    check_every_kernel<Index>(bags, {.samples = samples, .rows = 50, .longest = 1, .shortest = shortest});
  }
}

TEST_CASE("every kernel reports the first bad id, wherever it lies and whichever thread meets it") {
  const EmbeddingBagCollection<> bags = tables_of_widths({2, 128, 300}, 1000, Pooling::sum, false);
  for (const InstructionSet set : supported_sets()) {
    const Cpu cpu({.threads = 3, .instruction_set = set});
    for (const Index bad :
         {Index{1000}, Index{-1}, std::numeric_limits<Index>::min(), std::numeric_limits<Index>::max()}) {
      for (const Index position : {0, 450, 1199}) {
        Ints values(1200, 999);
        values[position] = values.back() = bad;
        const std::string place = text("key \"t", position / 400, "\", sample ", position % 400, ':');
        CHECK_ERROR(place.c_str(), bags(to(Ids::from_lengths(bags.output_keys(), values, Ints(1200, 1)), cpu)));
      }
    }
  }
}

TEST_CASE("offsets that were changed after the batch was checked are never followed out of bounds") {
  const EmbeddingBagCollection<> bags = tables_of_widths({16, 16}, 20'000, Pooling::sum, false);
  for (const Index position : {0, 1, 2, 3, 4}) {
    for (const Index bad :
         {Index{-5}, Index{99}, std::numeric_limits<Index>::min(), std::numeric_limits<Index>::max()}) {
      const Ids batch = Ids::from_lengths(bags.output_keys(), {1, 2, 3, 4}, {1, 1, 1, 1});
      batch.offsets().mutable_data()[position] = bad;
      CHECK_ERROR("EmbeddingBagCollection: expected", bags(batch));
      CHECK_ERROR("permute: expected", batch.permute({1, 0}));
    }
  }
}

TEST_CASE("every way to prefetch gives the same bits, with more tables and bags than one list holds") {
  Ints widths(150, 20);
  widths.insert(widths.end(), {64, 64, 16, 130});
  for (const Index rows : {3, 200}) {
    for (const DataType format : {DataType::fp32, DataType::int4}) {
      const auto bags =
          quantize(tables_of_widths(widths, format == DataType::fp32 ? rows : 6 * rows, Pooling::sum, false), format);
      for (const Index samples : {1, 20}) {
        const Ids batch = random_batch(bags.output_keys(), {.samples = samples, .rows = rows, .longest = 8});
        const Tensor<float> first = bags(batch).values();
        CHECK(distance(first.to_vector(), naive_lookup(bags, batch)) < 4e-6);
        for (int call = 0; call < detail::Tuner::most_settings; ++call) CHECK(bags(batch).values() == first);
      }
    }
  }
}

TEST_CASE_TEMPLATE("bad ids are skipped or replaced in bags of every length, and counted once", Id, std::int32_t,
                   std::int64_t) {
  for (const BadIds policy : {BadIds::skip, BadIds::row_zero}) {
    for (const auto& [shortest, longest] : {std::pair<Index, Index>{1, 1}, {0, 9}, {1000, 1100}}) {
      const EmbeddingBagCollection<> bags(
          {{.name = "a", .num_embeddings = 30, .embedding_dim = 16, .pooling = Pooling::mean, .bad_ids = policy},
           {.name = "b", .num_embeddings = 30, .embedding_dim = 5, .bad_ids = policy}});
      const Index samples = longest > 9 ? 3 : 600;
      const auto batch =
          random_batch<Id>({"a", "b"}, {.samples = samples, .rows = 31, .longest = longest, .shortest = shortest});
      std::vector<Id> kept;
      Ints lengths;
      for (const char* key : {"a", "b"}) {
        for (const Bag<Id> bag : batch[key]) {
          lengths.push_back(0);
          for (const Id id : bag) {
            if (id == 30 && policy == BadIds::skip) continue;
            kept.push_back(id % 30);
            ++lengths.back();
          }
        }
      }
      const auto repaired = KeyedJaggedTensor<Id>::from_lengths({"a", "b"}, kept, lengths);
      CHECK(distance(bags(to(batch, Cpu({.threads = 3}))).values().to_vector(), naive_lookup(bags, repaired)) < 4e-6);
      CHECK(bags.bad_id_count("a") + bags.bad_id_count("b") == std::ranges::count(batch.values().to_vector(), 30));
    }
  }
}
