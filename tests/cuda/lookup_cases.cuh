#pragma once

#include "tests/cuda/comparisons.cuh"

namespace test::lookups {

using namespace jagrec;

inline constexpr std::array formats{
    DataType::fp32, DataType::fp16, DataType::bf16, DataType::int8, DataType::int8_fp32_scale, DataType::int4};

/// Widths that take each reader, each size of group, and more than one piece a lane.
inline std::vector<EmbeddingBagConfig> tables_of_every_kind(BadIds bad_ids = BadIds::throw_error) {
  std::vector<EmbeddingBagConfig> tables;
  for (const Index width : {8, 24, 64, 264, 4, 132, 1, 35}) {
    for (const DataType format : formats) {
      const Index number = std::ssize(tables);
      tables.push_back({text(format, 'x', width),
                        5,
                        width,
                        {number % 5 < 2 ? "a" : "b"},
                        number / 6 % 2 == number % 2 ? Pooling::mean : Pooling::sum,
                        format,
                        bad_ids});
    }
  }
  return tables;
}

inline const auto pool = [](const auto& bags, const auto& ids) { return bags(ids); };

TEST_CASE("tables start with the CPU's numbers, in every format") {
  check_same(EmbeddingBagCollection<Cuda>(tables_of_every_kind(), {.seed = 7}),
             EmbeddingBagCollection<>(tables_of_every_kind(), {.seed = 7}));
  check_same(materialize(quantize(EmbeddingBagCollection<Cuda>::deferred({{"t", 9, 6}}), DataType::int4)),
             quantize(EmbeddingBagCollection<>{{"t", 9, 6}}, DataType::int4));
  check_same(quantize(EmbeddingBagCollection<Cuda>{{"t", 9, 6}}, DataType::int8),
             quantize(EmbeddingBagCollection<>{{"t", 9, 6}}, DataType::int8));
}

TEST_CASE("one lookup pools every format and width") {
  const std::vector<EmbeddingBagConfig> all = tables_of_every_kind();
  for (unsigned seed = 0; seed < 14; ++seed) {
    CAPTURE(seed);
    const BatchOptions form = batch_form(seed);
    // Without the odd widths, the output's rows are aligned.
    const EmbeddingBagCollection<> bags({all.begin(), all.end() - (seed % 3 == 0 ? 0 : 12)}, {form.weighted});
    check_agrees(reordering, pool, bags, random_batch({"b", "unused", "a"}, form));
    check_agrees(reordering, pool, bags, random_batch<std::int32_t>({"a", "b"}, form));
  }
}

TEST_CASE("bags of one id are pooled, among empty bags, longer ones and bad ids") {
  for (const bool weighted : {false, true}) {
    const EmbeddingBagCollection<> bags(tables_of_every_kind(weighted ? BadIds::row_zero : BadIds::skip), {weighted});
    const Ints lengths{1, 1, 1, 1, 0, 1, 0, 1, 1, 2, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1};
    const Ints values{4, 3, 2, 1, 0, 4, 1, 2, 3, 0, 2, 3, 5, 1, 0, 4, 4, 2, -1, 3};
    const Ids ids = Ids::from_lengths({"a", "b"}, values, lengths);
    check_agrees(reordering, pool, bags, weighted ? ids.with_weights(random_tensor({20}, 1)) : ids);
  }
}

TEST_CASE("a table that is not aligned is read and trained") {
  const Tensor<float> numbers = random_tensor({41}, 1);
  const Ids ids = random_batch({"t"}, {.samples = 9});
  const auto step = [&]<class B>(const B& backend) {
    auto bags = EmbeddingBagCollection<B>::deferred({{"t", 5, 8}});
    bags.set_weight("t", to(numbers.clone(), backend).rows(1, 40).reshape({5, 8}));
    const auto loss = [](const auto& module, const auto& batch) { return sum(module(batch).values()); };
    TrainPipeline pipeline(Probe<EmbeddingBagCollection<B>, decltype(loss)>{bags, loss}, Optimizer<B>(Adagrad{}));
    return std::pair(pipeline.step(ids), bags);
  };
  check_same(step(Cuda{}), step(Cpu{}), reordering);
}

TEST_CASE("lenient tables skip or replace bad ids, and count them") {
  for (const BadIds policy : {BadIds::skip, BadIds::row_zero}) {
    for (unsigned seed = 4; seed < 8; ++seed) {
      CAPTURE(policy);
      CAPTURE(seed);
      const BatchOptions form = batch_form(seed, /*rows=*/8);
      const EmbeddingBagCollection<> bags(tables_of_every_kind(policy), {form.weighted});
      const auto moved = to(bags, Cuda{});
      const Ids ids = random_batch({"a", "b"}, form);
      check_same(moved(to(ids, Cuda{})), bags(ids), reordering);
      CHECK(bags.bad_id_count("fp32x8") > 0);
      CHECK(bad_id_counts(state_dict(moved)) == bad_id_counts(state_dict(bags)));
    }
  }
}

TEST_CASE("an unpooled lookup gives each id its row") {
  const EmbeddingCollection<> rows(detail::convert_configs<EmbeddingConfig>(tables_of_every_kind(BadIds::skip)));
  for (const unsigned seed : {0, 3, 6, 10, 12}) {
    CAPTURE(seed);
    check_agrees(reordering, pool, rows, random_batch({"b", "a"}, batch_form(seed, /*rows=*/6)));
  }
}

TEST_CASE("lookups have the CPU's gradients") {
  for (unsigned seed = 1; seed < 28; seed += 2) {
    CAPTURE(seed);
    const BadIds policy = seed % 3 == 0 ? BadIds::skip : BadIds::row_zero;
    const std::vector<EmbeddingBagConfig> tables{{"t", 5, 8, {"a", "b"}, Pooling::mean, DataType::fp32, policy},
                                                 {"u", 6, 37, {"b"}, Pooling::sum, DataType::bf16, policy},
                                                 {"v", 6, 6, {"a"}, Pooling::sum, DataType::int4}};
    const Ids ids = random_batch({"unused", "b", "a"}, batch_form(seed, /*rows=*/6));
    const std::tuple modules(
        EmbeddingBagCollection<>(tables, {.is_weighted = true}), ids.weights(),
        EmbeddingCollection<>(detail::convert_configs<EmbeddingConfig>(tables)),
        PositionWeightedModuleCollection<>({{"a", "b"}, {random_tensor({9}, 1), random_tensor({12}, 2)}}));
    const auto outputs = []<class B>(const auto& parts, const IdsOn<B>& batch) {
      const auto& [bags, weights, rows, positions] = parts;
      return with_loss<B>({bags(batch.with_weights(weights)).values(), rows(batch)["b@t"].values(),
                           FeatureProcessedEmbeddingBagCollection<B>(bags, positions)(batch).values()});
    };
    check_gradients_agree(trace_function(modules, outputs, ids), ids);
  }
}

TEST_CASE("position weights have the CPU's gradients for keys that repeat, and for features that a batch lacks") {
  const Ids ids = random_batch({"a", "unused", "b", "a"}, {.samples = 5});
  const PositionWeightedModuleCollection<> positions(
      {{"b", "absent", "a"}, {random_tensor({4}, 1), random_tensor({3}, 2), random_tensor({6}, 3)}});
  const auto outputs = []<class B>(const auto& module, const IdsOn<B>& batch) {
    return with_loss<B>({module(batch).weights()});
  };
  check_gradients_agree(trace_function(positions, outputs, ids), ids);
}

TEST_CASE("long bags of every format are pooled, without the ids that they skip") {
  for (int format = 0; format < 6; ++format) {
    CAPTURE(format);
    const auto data_type = static_cast<DataType>(format);
    const EmbeddingBagCollection<> bags(
        {{"a", 5, 8, {}, Pooling::mean, data_type, BadIds::skip}, {"b", 6, 3, {}, Pooling::mean, data_type}}, {true});
    check_agrees(
        reordering, [](const auto& module, const auto& ids) { return module(ids); }, bags,
        random_batch({"a", "b"}, {.samples = 3, .rows = 6, .longest = 1030, .weighted = true, .shortest = 1023}));
  }
}

TEST_CASE("a long bag among short ones is pooled at any width, and its bad ids are counted or reported") {
  const Ints lengths{2, 129, 0, 1100, 128};
  Ints values(1359);
  for (Index i = 0; i < std::ssize(values); ++i) values[i] = i % 500 == 499 ? 7 : i * i % 5;
  const Ids ids = Ids::from_lengths({"a"}, values, lengths);
  const EmbeddingBagCollection<> bags{{"wide", 5, 132, {"a"}, Pooling::mean, DataType::fp32, BadIds::skip},
                                      {"codes", 5, 268, {"a"}, Pooling::mean, DataType::int8, BadIds::row_zero}};
  const auto moved = to(bags, Cuda{});
  check_same(moved(to(ids, Cuda{})), bags(ids), reordering);
  CHECK(moved.bad_id_count("wide") == 2);
  CHECK(moved.bad_id_count("codes") == 2);
  const EmbeddingBagCollection<Cuda> strict{{"a", 5, 64}};
  CHECK_ERROR("key \"a\", sample 3", strict(to(ids, Cuda{})).values().to_vector());
}

TEST_CASE("bags of unequal lengths that share a warp are pooled over several rounds of ids") {
  const Ints lengths{0, 33, 1, 4, 9, 0, 0, 5, 70, 8, 17, 2};
  Ints values(149);
  // Every row, and bad ids that 32 bits would take for good ones.
  const Ints ids{0, 4, 1, -1, 4, 3, 2, (Index{1} << 32) + 1, 0, 5, 4, INT32_MIN, 0};
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = ids[i % ids.size()];
  for (const BadIds policy : {BadIds::skip, BadIds::row_zero}) {
    std::vector<EmbeddingBagConfig> tables;
    for (const DataType format : {DataType::fp16, DataType::int8, DataType::int8_fp32_scale, DataType::int4}) {
      for (const Index width : {16, 72, 128}) {
        tables.push_back({text(format, 'x', width), 5, width, {"a"}, Pooling::mean, format, policy});
      }
    }
    tables.push_back({"two passes", 5, 1032, {"a"}, Pooling::mean, DataType::int4, policy});
    const auto check = [&]<class Id>(const std::vector<Id>& list, bool weighted) {
      const EmbeddingBagCollection<> bags(tables, {weighted});
      const auto moved = to(bags, Cuda{});
      auto batch = KeyedJaggedTensor<Id>::from_lengths({"a"}, list, lengths);
      if (weighted) batch = batch.with_weights(random_tensor({149}, 1));
      check_same(moved(to(batch, Cuda{})), bags(batch), reordering);
      CHECK(bad_id_counts(state_dict(moved)) == bad_id_counts(state_dict(bags)));
    };
    check(values, policy == BadIds::skip);
    check(std::vector<std::int32_t>(values.begin(), values.end()), policy != BadIds::skip);
  }
}

TEST_CASE("very long bags are pooled in parts, with the same bits every time") {
  Ints values(5201);
  for (Index i = 0; i < std::ssize(values); ++i) values[i] = i % 700 == 699 ? -1 : i * i % 5;
  const Ids ids =
      Ids::from_lengths({"a"}, values, {2600, 3, 1024, 0, 1023, 551}).with_weights(random_tensor({5201}, 1));
  const EmbeddingBagCollection<> bags({{"floats", 5, 8, {"a"}, Pooling::mean, DataType::fp32, BadIds::skip},
                                       {"more", 5, 4, {"a"}, Pooling::mean, DataType::fp32, BadIds::row_zero},
                                       {"codes", 5, 40, {"a"}, Pooling::mean, DataType::int4, BadIds::skip}},
                                      {true});
  const auto moved = to(bags, Cuda{});
  const auto first = moved(to(ids, Cuda{}));
  check_same(first, bags(ids), reordering);
  CHECK(bad_id_counts(state_dict(moved)) == bad_id_counts(state_dict(bags)));
  CHECK(moved(to(ids, Cuda{})).values() == first.values());
}

TEST_CASE("long bags that overlap, and so have more parts than there is room for, are an error") {
  const EmbeddingBagCollection<Cuda> bags{{"a", 5, 4}};
  const auto ids = detail::JaggedAccess::make<IdsOn<Cuda>>(
      Keys{"a"}, detail::JaggedParts<Index, Cuda>{
                     Tensor<Index, Cuda>(Ints(1100, 4)), {}, Tensor<Index, Cuda>{0, 1100, 0, 1100, 0, 1100}, {}, {}});
  CHECK_ERROR("expected offsets that rise", bags(ids).values().to_vector());
}

TEST_CASE("the gradients of thousands of samples that share a bag are summed exactly") {
  const auto outputs = []<class B>(const auto& parts, const IdsOn<B>& batch) {
    const auto& [bags, weights] = parts;
    return std::vector{sum(bags(batch.with_weights(weights)).values())};
  };
  Ints inverse;
  for (Index bag = 0; const Index samples : {1, 64, 65, 0, 4097, 63, 129})
    inverse.insert(inverse.end(), samples, bag++);
  std::shuffle(inverse.begin(), inverse.end(), std::mt19937(1));
  const Ids ids = Ids::from_variable_batch({"a"}, {0, 1, 2, 3, 4, 5, 6}, Ints(7, 1), {7})
                      .with_inverse_indices(Tensor(inverse).reshape({1, std::ssize(inverse)}));
  const EmbeddingBagCollection<> bags(
      {{.name = "a", .num_embeddings = 7, .embedding_dim = 2, .weight_init_min = 1, .weight_init_max = 1}}, {true});
  check_gradients_agree(trace_function(std::pair(bags, Tensor(Floats(7, 1))), outputs, ids), ids);
}

TEST_CASE("hundreds of tables, and a batch of 70,000, are looked up") {
  std::vector<EmbeddingBagConfig> tables;
  tables.reserve(700);
  for (int i = 0; i < 700; ++i) tables.push_back({text('t', i), 5, 4, {i % 2 == 0 ? "a" : "b"}});
  check_agrees(reordering, pool, EmbeddingBagCollection<>(tables), random_batch({"a", "b"}, {}));
  check_agrees(reordering, pool, EmbeddingBagCollection<>{{"a", 1000, 4}, {"b", 1000, 8}},
               random_batch({"a", "b"}, {.samples = 70'000, .rows = 1000, .longest = 2}));
}

TEST_CASE("rows past 2^32 elements are read and trained" * doctest::test_suite("huge")) {
  constexpr Index width = 64;
  constexpr Index rows = (Index{1} << 32) / width + 3;
  const Cuda cuda({.device = 0});  // Its pool gives the 8 GB back.
  const auto table = Tensor<Float16, Cuda>::empty({rows, width}, cuda);
  const auto set_row = [&](Index row, float value) {
    Tensor<Float16, Cuda>(std::vector(width, Float16(value)), cuda).copy_to(table.rows(row, 1).mutable_data());
  };
  set_row(rows - 1, 3);
  set_row(2, 100);  // Where 32 bits would look for it.
  auto bags = EmbeddingBagCollection<Cuda>::deferred({{"t", rows, width, {}, Pooling::sum, DataType::fp16}});
  bags.set_weight("t", table);
  const auto ids = to(Ids::from_lengths({"t"}, {rows - 1, rows - 1}, {2}), cuda);
  CHECK(bags(ids).values().to_vector() == Floats(width, 6));

  const auto loss = [](const auto& module, const auto& batch) { return sum(module(batch).values()); };
  TrainPipeline(Probe<decltype(bags), decltype(loss)>{bags, loss}, Optimizer<Cuda>(Sgd{1})).step(ids);
  CHECK(cast<float>(table.rows(rows - 1, 1)).to_vector() == Floats(width, 1));
  CHECK(cast<float>(table.rows(2, 1)).to_vector() == Floats(width, 100));
}

}  // namespace test::lookups
