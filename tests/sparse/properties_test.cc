// Every operation on a keyed batch, against the same on nested vectors.

#include "tests/sparse/naive_batch.hpp"

using namespace jagrec;
using namespace test;

namespace {

constexpr bool any_values = false;
constexpr bool only_ids = true;

NaiveBag naive_of(const Bag<Index>& bag) {
  NaiveBag values;
  for (Index i = 0; i < bag.length(); ++i) {
    values.push_back({{bag.row(i).begin(), bag.row(i).end()}, bag.weights().empty() ? 1 : bag.weights()[i]});
  }
  return values;
}

/// `naive` with `change` applied to each bag of its last key.
Naive with_last_key_changed(Naive naive, detail::FunctionRef<void(NaiveBag&)> change) {
  for (NaiveBag& bag : naive.back().samples) change(bag);
  return naive;
}

}  // namespace

TEST_CASE("permute, split and concat move whole keys") {
  for_each_scenario(any_values, [](Scenario& scenario, const Ids& batch, const Naive& naive) {
    Ints order(naive.empty() ? 0 : scenario.below(6));
    Naive permuted;
    for (Index& index : order) permuted.push_back(naive[index = scenario.below(scenario.key_count)]);
    CHECK(naive_of(batch.permute(order)) == permuted);
    CHECK(scenario.has_form(batch.permute(order)));

    const Index cut = scenario.below(scenario.key_count + 1);
    const std::vector<Ids> pieces = batch.split({cut, 0, scenario.key_count - cut});
    CHECK(naive_of(pieces[0]) == Naive(naive.begin(), naive.begin() + cut));
    CHECK(naive_of(pieces[2]) == Naive(naive.begin() + cut, naive.end()));
    CHECK(Ids::concat(pieces) == batch);

    auto [other, both] = scenario.draw("other", scenario.samples);
    both.insert(both.end(), naive.begin(), naive.end());
    CHECK(naive_of(Ids::concat({other, batch})) == both);
  });
}

TEST_CASE("slice and join move whole samples") {
  for_each_scenario(any_values, [](Scenario& scenario, const Ids& batch, const Naive& naive) {
    const Index first = scenario.below(scenario.samples + 1);
    const Index count = scenario.below(scenario.samples - first + 1);
    const Ids slice = batch.slice(first, count);
    Naive sliced = naive;
    for (NaiveKey& key : sliced) key.samples = {key.samples.begin() + first, key.samples.begin() + first + count};
    CHECK(naive_of(slice) == sliced);
    CHECK(scenario.has_form(slice));
    for (const Index stored : slice.stride_per_key()) CHECK(stored <= count);

    const auto [other, more] = scenario.draw("k", scenario.below(3));
    Ints reversed;
    Naive joined = naive;
    for (Index key = 0; key < scenario.key_count; ++key) {
      reversed.push_back(scenario.key_count - 1 - key);
      joined[key].samples.insert(joined[key].samples.end(), more[key].samples.begin(), more[key].samples.end());
    }
    const Ids join = Ids::join({batch.slice(0, first), Ids::empty_like(batch),
                                batch.slice(first, scenario.samples - first), other.permute(reversed)});
    CHECK(naive_of(join) == joined);
    CHECK(scenario.has_form(join));
  });
}

TEST_CASE("small slices of a large variable batch join to the whole") {
  const Ids batch = random_batch({"a", "b", "c"}, {.samples = 300, .weighted = true, .deduplicated = true, .seed = 1});
  std::vector<Ids> slices;
  for (Index first = 0; first < 300; first += 3) {
    slices.push_back(batch.slice(first, 3));
    // Of a batch this small, the slice finds its bags in another way.
    CHECK(slices.back() == batch.slice(first, std::min<Index>(30, 300 - first)).slice(0, 3));
  }
  CHECK(naive_of(Ids::join(slices)) == naive_of(batch));
}

TEST_CASE("rows of weights move as rows of values do") {
  for_each_scenario(only_ids, [](Scenario& scenario, const Ids& batch, const Naive& naive) {
    if (naive.empty()) return;
    const Tensor<float> rows = random_tensor({batch.values().size(0), scenario.below(4)}, 1);
    const auto check = [&](const auto& move) {
      const auto as_weights = move(batch.with_weights(rows));
      const auto as_values = move(batch.with_values(rows));
      CHECK(as_weights.weights() == as_values.values());
      CHECK(as_weights.values() == move(batch).values());
    };
    check([](const auto& x) { return x.permute({x.keys().size() - 1, 0, 0}); });
    check([](const auto& x) { return x.split({1, x.keys().size() - 1})[1]; });
    check([](const auto& x) { return x.join({x.slice(x.stride() / 2, x.stride() / 3), x}); });
    check([](const auto& x) { return x.concat({x, x}).expand(); });
    check([](const auto& x) { return x.from_jt_dict(x.to_dict()); });
    check([](const auto& x) { return x.deduplicate().expand(); });
    check([](const auto& x) { return TruncateBags<>{{"k0", 1, Keep::last}}(x)["k0"]; });

    const JaggedTensor<Index> bags = batch.with_weights(rows)["k0"];
    CHECK(bags.from_dense_lengths(bags.to_padded_dense(), bags.lengths(), bags.to_padded_dense_weights()) == bags);
    for (Index bag = 0; bag < bags.bag_count(); ++bag) {
      CHECK(std::ranges::equal(bags[bag].weights(), bags.to_dense_weights()[bag].to_vector()));
    }
  });
}

TEST_CASE("deduplicating stores each distinct bag once, and expanding undoes it") {
  for_each_scenario(any_values, [](Scenario& /*scenario*/, const Ids& batch, const Naive& naive) {
    const Ids distinct = batch.deduplicate();
    CHECK(naive_of(distinct) == naive);
    for (std::size_t key = 0; key < naive.size(); ++key) {
      std::vector<NaiveBag> seen;
      for (const NaiveBag& bag : naive[key].samples) {
        if (std::ranges::find(seen, bag) == seen.end()) seen.push_back(bag);
      }
      std::vector<NaiveBag> stored;
      for (const Bag<Index> bag : distinct[naive[key].name]) stored.push_back(naive_of(bag));
      CHECK((stored == seen));
    }
    CHECK(distinct.stride() == batch.stride());
    CHECK(naive_of(batch.expand()) == naive);
    CHECK(!batch.expand().variable_stride_per_key());
    CHECK(distinct.expand() == batch.expand());
  });
}

TEST_CASE("bags are found by key and sample, and totals follow from them") {
  for_each_scenario(any_values, [](Scenario& scenario, const Ids& batch, const Naive& naive) {
    Ints totals;
    for (const NaiveKey& key : naive) {
      totals.push_back(0);
      for (Index sample = 0; sample < scenario.samples; ++sample) {
        CHECK(naive_of(batch.bag(key.name, sample)) == key.samples[sample]);
        totals.back() += std::ssize(key.samples[sample]);
      }
      CHECK_ERROR("out of range", batch.bag(key.name, scenario.samples));
    }
    CHECK(batch.expand().length_per_key() == totals);
    if (naive.empty()) return;
    const auto flat = pytree::flatten(batch.to_dict());
    CHECK(Ids::from_jt_dict(pytree::unflatten<JaggedDict<Index>>(flat.spec, flat.leaves)) == batch);
    CHECK(Ids::from_jt_dict({batch.keys(), batch.to_dict().values()}).stride_per_key() == batch.stride_per_key());
  });
}

TEST_CASE("padding fills and cuts on the right, and dense forms go both ways") {
  for_each_scenario(any_values, [](Scenario& scenario, const Ids& batch, const Naive& naive) {
    if (naive.empty()) return;
    using Jagged = JaggedTensor<Index>;
    const Jagged bags = batch.expand()["k0"];
    const Index length = scenario.below(5);
    const Index padding = -(Index{1} << 60) - 1;  // No float holds it.
    Ints padded;
    for (NaiveBag bag : naive[0].samples) {
      bag.resize(length, {Ints(scenario.width < 0 ? 1 : scenario.width, padding), 0});
      for (const NaiveValue& value : bag) padded.insert(padded.end(), value.row.begin(), value.row.end());
    }
    const Shape shape =
        scenario.width < 0 ? Shape{scenario.samples, length} : Shape{scenario.samples, length, scenario.width};
    CHECK(bags.to_padded_dense(length, padding) == Tensor(padded).reshape(shape));

    const auto weights = scenario.weighted ? std::optional(bags.to_padded_dense_weights()) : std::nullopt;
    CHECK(Jagged::from_dense_lengths(bags.to_padded_dense(), bags.lengths(), weights) == bags);
    CHECK(Jagged::join({Jagged::empty_like(bags), bags}) == bags);
    if (scenario.samples == 0) return;
    CHECK(Jagged::from_dense(bags.to_dense(),
                             scenario.weighted ? bags.to_dense_weights() : std::vector<Tensor<float>>()) == bags);
    CHECK(Jagged::join({bags.slice(0, 1), bags.slice(1, scenario.samples - 1)}) == bags);
  });
}

TEST_CASE("the builder gives the batch whatever order a sample's values come in, and can be used again") {
  for_each_scenario(only_ids, [](Scenario& scenario, const Ids& batch, const Naive& naive) {
    KeyedJaggedTensorBuilder<Index> builder(batch.keys(), {scenario.weighted});
    for (int use = 0; use < 2; ++use) {
      const auto add = [&](const std::string& key, const NaiveValue& value) {
        builder.add(key, value.row, Floats(scenario.weighted ? 1 : 0, value.weight));
      };
      for (Index sample = 0; sample < scenario.samples; ++sample) {
        for (const NaiveKey& key : naive) add(key.name, {{99}, 9});
        builder.discard_sample();
        for (Index i = 0; i < scenario.longest; ++i) {
          for (auto key = naive.rbegin(); key != naive.rend(); ++key) {
            if (i < std::ssize(key->samples[sample])) add(key->name, key->samples[sample][i]);
          }
        }
        builder.end_sample();
      }
      CHECK(builder.sample_count() == scenario.samples);
      CHECK(builder.build() == batch.expand());
    }
  });
}

TEST_CASE("hashing, truncating and filtering change the keys that they name") {
  for_each_scenario(only_ids, [](Scenario& scenario, const Ids& batch, const Naive& naive) {
    if (naive.empty()) return;
    const std::string& key = naive.back().name;
    const auto check = [&](const Ids& result, detail::FunctionRef<void(NaiveBag&)> change) {
      CHECK(naive_of(result) == with_last_key_changed(naive, change));
      CHECK(scenario.has_form(result));
    };
    check(HashIds<>{{key, 2}}(batch), [](NaiveBag& bag) {
      for (NaiveValue& value : bag) value.row[0] = (value.row[0] + 2) % 2;
    });
    const Index most = scenario.below(3);
    check(TruncateBags<>{{key, most}}(batch), [&](NaiveBag& bag) { bag.resize(std::min(most, std::ssize(bag))); });
    check(TruncateBags<>{{key, most, Keep::last}}(batch),
          [&](NaiveBag& bag) { bag.erase(bag.begin(), bag.end() - std::min(most, std::ssize(bag))); });
    check(FilterIds<>{{.key = key, .min = 0, .max = most, .excluded = {7, 1, -5}}}(batch), [&](NaiveBag& bag) {
      std::erase_if(
          bag, [&](const NaiveValue& value) { return value.row[0] < 0 || value.row[0] > most || value.row[0] == 1; });
    });
  });
}

TEST_CASE("selecting renames keys, and crossing pairs each sample's ids") {
  for_each_scenario(only_ids, [](Scenario& scenario, const Ids& batch, const Naive& naive) {
    if (naive.empty()) return;
    const NaiveKey& last = naive.back();
    CHECK(naive_of(SelectKeys<>{renamed(last.name, "x"), "k0"}(batch)) == Naive{{"x", last.samples}, naive[0]});

    Naive crossed = naive;
    crossed.push_back({"x", std::vector<NaiveBag>(scenario.samples)});
    for (Index sample = 0; sample < scenario.samples; ++sample) {
      for (const NaiveValue& a : last.samples[sample]) {
        for (const NaiveValue& b : naive[0].samples[sample]) {
          crossed.back().samples[sample].push_back(
              {{detail::crossed_id(a.row[0], b.row[0], 1000)}, a.weight * b.weight});
        }
      }
    }
    const Ids result = CrossFeatures<>{{"x", last.name, "k0", 1000}}(batch);
    CHECK(naive_of(result) == crossed);
    CHECK(scenario.has_form(result));
  });
}

TEST_CASE("every lookup gives the rows of each sample's ids") {
  for_each_scenario(only_ids, [](Scenario& scenario, const Ids& batch, const Naive& naive) {
    // The id -1 is bad. Small whole weights and bags keep the sums exact.
    const BadIds policy = scenario.below(2) == 0 ? BadIds::skip : BadIds::row_zero;
    std::vector<EmbeddingBagConfig> tables;
    std::vector<EmbeddingConfig> unpooled_tables;
    for (const NaiveKey& key : naive) {
      tables.push_back(
          {.name = key.name, .num_embeddings = 3, .embedding_dim = 1 + 2 * scenario.below(10), .bad_ids = policy});
      unpooled_tables.push_back(
          {.name = key.name, .num_embeddings = 3, .embedding_dim = tables.back().embedding_dim, .bad_ids = policy});
    }
    const auto counting = [](const auto& module) {
      return pytree::map(module, [](const AnyTensor<>& leaf) -> AnyTensor<> {
        if (leaf.rank() == 0) return leaf;
        Floats numbers(leaf.numel());
        std::iota(numbers.begin(), numbers.end(), 1.0F);
        return matrix(3, numbers);
      });
    };
    const auto bags = counting(EmbeddingBagCollection<>::deferred(tables, {scenario.weighted}));
    const KeyedTensor<float> pooled = bags(batch);
    const auto unpooled = counting(EmbeddingCollection<>::deferred(unpooled_tables))(batch.expand());
    CHECK(pooled.values().size(0) == batch.stride());

    for (std::size_t k = 0; k < naive.size(); ++k) {
      const std::string& key = naive[k].name;
      const Index width = tables[k].embedding_dim;
      Floats sums(scenario.samples * width);
      Floats rows;
      for (Index sample = 0; sample < scenario.samples; ++sample) {
        for (const auto& [row, weight] : naive[k].samples[sample]) {
          for (Index d = 0; d < width; ++d) {
            rows.push_back(row[0] < 0 && policy == BadIds::skip
                               ? 0
                               : static_cast<float>(std::max<Index>(row[0], 0) * width + d + 1));
            sums[sample * width + d] += weight * rows.back();
          }
        }
      }
      CHECK(pooled[key].to_vector() == sums);
      CHECK(unpooled[key] ==
            JaggedTensor<float>::from_lengths(Tensor(rows).reshape({dynamic, width}), batch.expand()[key].lengths()));
      CHECK(bags.bad_id_count(key) == std::ranges::count(batch[key].values().to_vector(), -1));
    }
    if (naive.empty()) return;
    const Keys group{naive.back().name, "k0", "k0"};
    PooledEmbeddingArchConfig config{.groups = {{"g", group}}};
    (scenario.weighted ? config.weighted_tables : config.tables) = tables;
    const auto arch = counting(PooledEmbeddingArch<>::deferred(config));
    CHECK((scenario.weighted ? arch(Ids(), batch) : arch(batch, Ids()))["g"] ==
          KeyedTensor<float>::regroup({pooled}, {group})[0]);
    CHECK(arch.bad_id_count("k0") == bags.bad_id_count("k0"));
    CHECK(arch(batch) == KeyedTensor<float>::regroup_as_dict({pooled}, {group}, {"g"}));
  });
}
