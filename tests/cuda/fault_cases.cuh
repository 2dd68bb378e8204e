#pragma once

#include "tests/cuda/comparisons.cuh"

namespace test::faults {

using namespace jagrec;

/// `action(backend)` throws the same on both backends, and leaves Cuda usable.
template <class Action>
void check_same_error(const Action& action) {
  const doctest::String expected = error_of([&] { action(Cpu{}); });
  REQUIRE(expected != "(nothing was thrown)");
  CHECK(error_of([&] {
          action(Cuda{});
          Cuda{}.synchronize();
        }) == expected);
  CHECK_NOTHROW(Cuda{}.synchronize());
}

TEST_CASE("a bad id raises the CPU's error, which names the first of them") {
  const EmbeddingBagCollection<> bags{{"t", 5, 8, {"b"}}, {"u", 4, 3, {"a", "c"}}};
  const EmbeddingCollection<> rows{{"t", 5, 8, {"b"}}, {"u", 4, 3, {"a", "c"}}};
  const PooledEmbeddingArch<> arch({{{"t", 5, 8, {"b"}}}, {{"u", 4, 3, {"a"}}}, {{"g", {"a", "b"}}}});
  for (unsigned seed = 0; seed < 6; ++seed) {
    CAPTURE(seed);
    const Ids ids = random_batch(
        {"a", "b", "c"},
        {.samples = 300, .rows = 5 + seed % 3, .weighted = true, .deduplicated = seed % 2 == 1, .seed = seed});
    check_same_error([&](const auto& on) { to(bags, on)(to(ids, on)); });
    check_same_error([&](const auto& on) { to(rows, on)(to(ids, on)); });
    check_same_error([&](const auto& on) { to(arch, on)(to(ids, on), to(ids, on)); });
  }
  const Ids negative = Ids::from_lengths({"a", "b", "c"}, {0, std::numeric_limits<Index>::min()}, {1, 1, 0});
  check_same_error([&](const auto& on) { to(bags, on)(to(negative, on)); });
}

TEST_CASE("a conversion that overflows raises the CPU's error, which names the first such number") {
  Floats numbers(600, 1);
  numbers[0] = infinity;
  numbers[305] = numbers[599] = -65520;
  numbers[308] = 1e30F;
  check_same_error([&](const auto& on) { cast<Float16>(to(Tensor(numbers), on)); });
  check_same_error([&](const auto& on) { cast<float>(to(Tensor<double>{1, 1e39}, on)); });
  const KTRegroupAsDict<> towers{{"x", {"c"}}, {"y", {"b", "a"}}};
  for (const int key_dim : {0, 1}) {
    const KeyedTensor<float> keyed({"a", "b", "c"}, {2, 7, 1}, matrix(key_dim == 1 ? 60 : 10, numbers), key_dim);
    check_same_error([&](const auto& on) { to(towers, on).template as<Float16>(to(keyed, on)); });
  }
}

TEST_CASE("the first bad id is raised at the next wait, on its own backend, and good batches are still computed") {
  const Stream first;
  const Stream second;
  const auto bags = to(collection_t({"a"}), Cuda{});
  const auto look_up = [&](Index id, const Stream& on) {
    return bags(to(Ids::from_lengths({"a"}, {id}, {1}), on.cuda())).values();
  };
  const auto bad = look_up(5, first);
  look_up(6, first);
  const auto good = look_up(1, first);
  CHECK(look_up(0, second).to_vector() == Floats{1, 10});
  CHECK_ERROR("for table \"t\", got 5", bad.to_vector());
  CHECK(good.to_vector() == Floats{2, 20});
}

TEST_CASE("a bad id or gradient updates no weight") {
  const auto loss = [](const auto& p, const auto& ids) { return sum(p.second(p.first(ids).values())); };
  const Ids good = Ids::from_lengths({"a"}, {1, 2}, {1, 1}).with_weights({1, 1});
  const Exported<> model =
      trace_function(std::pair(collection_t({"a"}, Pooling::sum, true), Linear<>(2, 1)), loss, good);
  const Exported<Cuda> moved = on_cuda(model);
  const Differentiated<Cuda> program = differentiate(moved);
  Optimizer<Cuda> optimizer(Adam{});
  const auto gradients_of = [&](const Ids& batch) { return program.run<FloatsOn<Cuda>>(to(batch, Cuda{})).gradients; };

  const Gradients<Cuda> of_bad_id = gradients_of(good.with_values(Tensor<Index>{1, 5}));
  CHECK_ERROR("key \"a\", sample 1: expected an id in [0, 5)", optimizer.step(of_bad_id));
  CHECK_ERROR("expected an id among 5 rows, got 5", optimizer.step(of_bad_id));
  for (const float weight : {nan, infinity, 1e17F}) {
    CHECK_ERROR("expected a finite gradient for", optimizer.step(gradients_of(good.with_weights({1, weight}))));
  }
  CHECK(optimizer.steps() == 0);
  check_same(moved.parameters(), model.parameters());

  optimizer.step(gradients_of(good));
  Optimizer<>(Adam{}).step(differentiate(model).run<Tensor<float>>(good).gradients);
  check_same(moved.parameters(), model.parameters(), reordering);
}

TEST_CASE("a malformed batch raises the CPU's error") {
  constexpr Index huge = std::numeric_limits<Index>::max();
  for (const Ints& sizes : {Ints{1, -1, 2, -3}, Ints{1, huge, 2, 0}, Ints{1, 1, 1, 1}}) {
    check_same_error([&]<class B>(const B&) { IdsOn<B>::from_lengths({"a", "b"}, {1, 2, 3}, sizes); });
  }
  for (const Ints& offsets : {Ints{1, 0, 3}, Ints{0, 4, 3}, Ints{0, 2, 2}, Ints{0, huge, -huge}}) {
    check_same_error([&]<class B>(const B&) { IdsOn<B>::from_offsets({"a", "b"}, {1, 2, 3}, offsets); });
  }
  for (const Ints& offsets : {Ints{0, -1, 2, 3}, Ints{1, 2, 1, 3}, Ints{0, 1, 9, 9}}) {
    check_same_error([&]<class B>(const B&) {
      const AnyTensor<B> none;
      call(detail::SliceSamples{1, 1, 1}, Tensor<Index, B>{7, 8, 9}, none, Tensor<Index, B>(offsets), none, none);
    });
  }
  const auto variable = []<class B>(const B&, const Ints& strides) {
    return IdsOn<B>::from_variable_batch({"a", "b"}, {1, 2, 3}, {1, 1, 1}, strides);
  };
  for (const Ints& strides : {Ints{-1, 4}, Ints{2, 2}, Ints{1, 1}}) {
    check_same_error([&](const auto& on) { variable(on, strides); });
  }
  check_same_error([&]<class B>(const B& on) {
    variable(on, {2, 1}).with_inverse_indices(Tensor<Index, B>{0, 1, 0, 1}.reshape({2, 2}));
  });
  check_same_error([&](const auto& on) { to(collection_t({"a", "b"}), on)(variable(on, {2, 1})); });
  check_same_error([&](const auto& on) { variable(on, {2, 1}).slice(0, 1); });
  check_same_error([&](const auto& on) { variable(on, {2, 1}).deduplicate(); });
  check_same_error([&]<class B>(const B&) {
    PositionWeightedModuleCollection<B>{{"b", 1}}(IdsOn<B>::from_lengths({"a", "b"}, {1, 2, 3, 4, 5, 6}, {2, 0, 1, 3}));
  });
  check_same_error(
      [&]<class B>(const B&) { JaggedTensor<float, B>::from_dense_lengths(FloatsOn<B>::zeros({2, 2}), {1, 3}); });
}

// The error comes later, so a program may go on with such a batch. The sanitizers watch the kernels here.
TEST_CASE("every kernel stays in bounds on a batch of garbage") {
  using Batch = IdsOn<Cuda>;
  const EmbeddingBagCollection<Cuda> bags({{"t", 5, 4, {"a", "b"}, Pooling::mean}}, {.is_weighted = true});
  const auto loss = [](const auto& p, const auto& ids) { return sum(p.first(p.second(ids)).values()); };
  const std::pair modules(bags, PositionWeightedModuleCollection<Cuda>{{"a", 9}});
  const std::vector<std::function<void(const Batch&)>> actions{
      [&](const Batch& ids) { bags(ids); },
      [](const Batch& ids) { EmbeddingCollection<Cuda>{{"a", 5, 4}}(ids); },
      [](const Batch& ids) { Batch::join({ids, ids.permute({1, 0})}); },
      [](const Batch& ids) { Batch::join({ids.slice(1, 2), ids.slice(0, 1)}); },
      [](const Batch& ids) { ids.deduplicate(); },
      [](const Batch& ids) { HashIds<Cuda>{{"a", 3}}(ids); },
      [](const Batch& ids) { TruncateBags<Cuda>{{"a", 1}}(ids); },
      [](const Batch& ids) { FilterIds<Cuda>{{.key = "b", .min = 2}}(ids); },
      [](const Batch& ids) { CrossFeatures<Cuda>{{"ab", "a", "b", 7}}(ids); },
      [&](const Batch& ids) {
        const auto program = differentiate(trace_function(modules, loss, ids));
        Optimizer<Cuda>(Sgd{}).step(program.run<FloatsOn<Cuda>>(ids).gradients);
      }};
  for (unsigned seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    auto parts = detail::JaggedAccess::parts(
        random_batch({"a", "b"}, {.weighted = true, .deduplicated = seed % 4 > 0, .seed = seed}));
    const Tensor<Index>& spoiled = seed % 4 < 2    ? parts.offsets.wide()
                                   : seed % 4 == 2 ? *parts.strides
                                                   : *parts.inverse;
    spoiled.mutable_data()[seed / 4 % spoiled.numel()] = std::array<Index, 4>{
        -1, 99, std::numeric_limits<Index>::max(), std::numeric_limits<Index>::min()}[seed / 3 % 4];
    const auto ids = detail::JaggedAccess::make<Batch>(
        Keys{"a", "b"}, detail::JaggedParts<Index, Cuda>{to(parts.values, Cuda{}), to(parts.weights, Cuda{}),
                                                         to(parts.offsets.wide(), Cuda{}), to(parts.strides, Cuda{}),
                                                         to(parts.inverse, Cuda{})});
    for (const auto& action : actions) {
      CHECK_ERROR("expected", (action(ids), Cuda{}.synchronize()));
      error_of([] { Cuda{}.synchronize(); });
    }
  }
}

}  // namespace test::faults
