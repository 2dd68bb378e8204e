#include <atomic>
#include <thread>

#include "tests/dist/on_ranks.hpp"
#include "tests/dist/zoo.hpp"
#include "tests/support/user_leaf.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Passes weights on, and notes where it ran.
struct Witness {
  static constexpr std::string_view name = "test.witness";
  static inline std::atomic<int> calls = 0;
  static inline std::atomic<std::thread::id> thread;

  static void infer(const Signature& types) { types.add_output(types[0]); }
};

void kernel(const Witness& /*op*/, const Cpu& cpu, const KernelCall& call) {
  ++Witness::calls;
  Witness::thread = std::this_thread::get_id();
  cpu.copy_rows(call.outputs[0].address, call.operands[0].address, 1, call.outputs[0].bytes(), 0);
}

template <class B>
struct Preproc {
  HashIds<B> hash;
  std::vector<TruncateBags<B>> truncations;
  acme::Decay<B> decay;
  JAGREC_FIELDS(hash, truncations, decay)

  IdsOn<B> operator()(const IdsOn<B>& raw, float factor) const {
    const IdsOn<B> ids = decay(truncations[1](truncations[0](hash(raw))));
    return ids.with_weights(call(Witness{}, ids.weights()).front().template as<float>() * factor);
  }
};

template <class B>
struct Request {
  Dict<IdsOn<B>> features;
  FloatsOn<B> number;
  JAGREC_FIELDS(features, number)
};

/// One nest of preprocessing feeds two collections, of which one has trained weights in between.
template <class B>
struct Staged {
  Preproc<B> preproc;
  PositionWeightedModuleCollection<B> positions;
  EmbeddingBagCollection<B> first;
  EmbeddingBagCollection<B> second;
  JAGREC_FIELDS(preproc, positions, first, second)

  auto operator()(const Request<B>& request) const {
    const IdsOn<B> ids = preproc(request.features["raw"], 2);
    const FloatsOn<B> pooled = first(ids.permute({1, 0})).values() + second(positions(ids)).values();
    return std::pair(mean(tanh(pooled) * pooled), request.number);
  }
};

Staged<Cpu> staged() {
  const auto bags = [](std::uint64_t seed) {
    return EmbeddingBagCollection<>({{"t", 5, 3, {"a", "b"}}}, {true, seed});
  };
  return {
      {{{"a", 5}}, {{{"a", 3}}, {{"b", 2}}}, {freeze(Tensor<float>{0.5F}.reshape({}))}}, {{"a", 3}}, bags(1), bags(2)};
}

Request<Cpu> request(int number) {
  const BatchOptions options{.samples = 1 + number % 4, .weighted = true, .seed = static_cast<unsigned>(number)};
  return {{{"raw", random_batch({"a", "b"}, options)}}, Tensor<float>{static_cast<float>(number)}};
}

ListSource<Request<Cpu>> requests(int first, int end) {
  ListSource<Request<Cpu>> source;
  for (int number = first; number < end; ++number) source.batches.push_back(request(number));
  return source;
}

/// The number of the batch of each call, -1 for the end of the data, and -2 for an exception.
Ints numbers_from(auto& pipeline, auto& source, int calls) {
  Ints numbers;
  for (int i = 0; i < calls; ++i) {
    try {
      const auto result = pipeline.progress(source);
      numbers.push_back(result ? static_cast<Index>(result->second.item()) : -1);
    } catch (const std::runtime_error&) {
      numbers.push_back(-2);
    }
  }
  return numbers;
}

Strings steps_that(bool moved, const Staged<Cpu>& model, const Strings& leave_alone = {}) {
  SparseDistPipeline pipeline(model, Sgd{}, {}, {leave_alone});
  pipeline.eval();
  auto source = requests(0, 1);
  pipeline.progress(source);
  Strings steps;
  for (const auto& step : pipeline.explain().steps) {
    if (step.moved == moved) steps.push_back(moved ? step.op : text(step.op, ": ", step.reason));
  }
  return steps;
}

template <class B>
struct Classes {
  EmbeddingBagCollection<B> classes;
  std::vector<FloatsOn<B>> spare;
  JAGREC_FIELDS(classes, spare)

  auto operator()(const FloatsOn<B>& x) const {
    return mean(tanh(linear(x, classes.weight("t").template as<float>()) / 50));
  }
};

/// Writes every batch over the last, and fails once.
struct ReusingSource {
  int position = 0;
  Tensor<float> number{0};

  std::optional<Request<Cpu>> next() {
    *number.mutable_data() = static_cast<float>(position++);
    if (position == 3) throw std::runtime_error("a bad row");
    Request<Cpu> batch{request(position).features, number};
    if (position == 5) batch.features = {{"raw", random_batch({"a"}, {.weighted = true})}};
    if (position == 6) batch.features = {{"raw", Ids::from_lengths({"a", "b"}, {9}, {0, 1}).with_weights({1})}};
    return position > 8 ? std::nullopt : std::optional(batch);
  }
};

}  // namespace

TEST_CASE("pipelined training equals sequential training bit for bit, and runs shared preprocessing once, elsewhere") {
  const auto train = [](auto pipeline, ListSource<Request<Cpu>> source) {
    Floats losses;
    while (const auto result = pipeline.progress(source)) losses.push_back(result->first.item());
    return std::pair(losses, state_dict(pipeline.model()));
  };
  const auto sequential = train(TrainPipeline(staged(), Adam{}), requests(0, 12));
  CHECK(Witness::thread.load() == std::this_thread::get_id());
  Witness::calls = 0;
  CHECK((train(SparseDistPipeline(staged(), Adam{}), requests(0, 12)) == sequential));
  CHECK(Witness::calls == 12);
  CHECK(Witness::thread.load() != std::this_thread::get_id());

  auto swapped = requests(0, 12);
  std::swap(swapped.batches[4], swapped.batches[5]);
  CHECK(train(SparseDistPipeline(staged(), Adam{}), swapped).second != sequential.second);
}

TEST_CASE("all that leads to a lookup moves, but for what is trained or named, and explain says why") {
  const Strings moved{"hash_ids",     "truncate_bags", "truncate_bags", "acme.decay",
                      "test.witness", "constant",      "multiply",      "permute"};
  CHECK(steps_that(true, staged()) == moved);
  const std::string positions = "position_weights: it depends on positions.position_weights.a, which is trained";
  CHECK(steps_that(false, staged()) == Strings{positions});

  CHECK(steps_that(true, staged(), {"preproc.truncations"}) == Strings{"hash_ids", "constant"});
  CHECK(steps_that(false, staged(), {"test.witness"}) ==
        Strings{"test.witness: it is to be left alone",
                "multiply: it depends on test.witness, which is to be left alone",
                "permute: it depends on test.witness, which is to be left alone", positions});
  CHECK_ERROR("got \"preproc.has\"", steps_that(true, staged(), {"preproc.has"}));

  Staged<Cpu> model = staged();
  model.positions = freeze(model.positions);
  CHECK(steps_that(false, model).empty());
  model.preproc.decay.rate = freeze(model.first.weight("t").as<float>().reshape({15}).rows(4, 1).reshape({}));
  CHECK(steps_that(false, model).front() ==
        "acme.decay: it depends on first.embedding_bags.t.weight, which is trained");
}

TEST_CASE("every batch runs once and in order, through the end of data and a second epoch") {
  SparseDistPipeline pipeline(staged(), Sgd{});
  auto none = requests(0, 0);
  CHECK(numbers_from(pipeline, none, 2) == Ints{-1, -1});
  auto one = requests(7, 8);
  CHECK(numbers_from(pipeline, one, 4) == Ints{7, -1, 7, -1});
  auto three = requests(0, 3);
  CHECK(numbers_from(pipeline, three, 8) == Ints{0, 1, 2, -1, 0, 1, 2, -1});
  CHECK(pipeline.optimizer().steps() == 8);
}

TEST_CASE("after a switch of source, the batches that were fetched from the old one run first") {
  SparseDistPipeline pipeline(staged(), Sgd{});
  auto old_source = requests(0, 9);
  auto short_source = requests(10, 12);
  auto new_source = requests(20, 22);
  CHECK(numbers_from(pipeline, old_source, 1) == Ints{0});
  CHECK(numbers_from(pipeline, short_source, 3) == Ints{1, 2, 10});
  CHECK(numbers_from(pipeline, new_source, 4) == Ints{11, 20, 21, -1});
  CHECK(numbers_from(pipeline, old_source, 1) == Ints{3});
}

TEST_CASE("evaluation changes no weight, and in mid-epoch neither takes training's batches nor gives it its own") {
  const Staged<Cpu> model = staged();
  SparseDistPipeline pipeline(model, Sgd{});
  auto training = requests(0, 6);
  auto test_set = requests(10, 14);
  CHECK(numbers_from(pipeline, training, 2) == Ints{0, 1});
  const Staged<Cpu> before = clone(model);
  pipeline.eval();
  CHECK(pipeline.progress(test_set)->first == before(request(10)).first);
  CHECK(allclose(model, before, {0, 0}));
  pipeline.train();
  CHECK(numbers_from(pipeline, training, 2) == Ints{2, 3});
  pipeline.eval();
  CHECK(numbers_from(pipeline, training, 3) == Ints{4, 5, -1});
  CHECK(pipeline.optimizer().steps() == 4);
}

TEST_CASE("the first batch that runs fixes the structure, whatever the second has") {
  auto source = requests(0, 4);
  source.batches[1].features = {{"raw", random_batch({"a", "b", "z"}, {.weighted = true})}};
  SparseDistPipeline pipeline(staged(), Sgd{});
  CHECK(numbers_from(pipeline, source, 5) == Ints{0, 1, 2, 3, -1});
}

TEST_CASE("reset and a loaded checkpoint drop what was fetched") {
  const auto folder = fresh_folder();
  SparseDistPipeline pipeline(staged(), Sgd{});
  auto source = requests(0, 2);
  CHECK(numbers_from(pipeline, source, 2) == Ints{0, 1});
  pipeline.reset();
  source = requests(10, 15);
  CHECK(numbers_from(pipeline, source, 1) == Ints{10});
  pipeline.save_checkpoint(folder);
  CHECK(numbers_from(pipeline, source, 1) == Ints{11});
  CHECK(pipeline.load_checkpoint(folder).has_value());
  source = requests(11, 13);
  CHECK(numbers_from(pipeline, source, 3) == Ints{11, 12, -1});
}

TEST_CASE("batches that wait are not stranded when the mode changes on the other source") {
  SparseDistPipeline pipeline(staged(), Sgd{});
  auto first = requests(0, 6);
  auto second = requests(10, 11);
  CHECK(numbers_from(pipeline, first, 2) == Ints{0, 1});
  pipeline.eval();
  CHECK(numbers_from(pipeline, second, 2) == Ints{10, -1});
  pipeline.train();
  CHECK(numbers_from(pipeline, second, 2) == Ints{10, -1});
  CHECK(numbers_from(pipeline, first, 2) == Ints{2, 3});
}

TEST_CASE("a checkpoint restores the state of a table that is read densely, and refuses a model with fewer tensors") {
  const auto folder = fresh_folder();
  const Tensor<float> x = random_tensor({2, 2}, 1);
  for (const UpdateRule& table_rule : {UpdateRule(Sgd{}), UpdateRule(RowWiseAdagrad{})}) {
    TrainPipeline saved(Classes<Cpu>{collection_t({"a"}), {Tensor<float>{1}}}, Optimizer<>(Adam{}, table_rule));
    saved.step(x);
    saved.save_checkpoint(folder);
    TrainPipeline loaded(Classes<Cpu>{collection_t({"a"}), {Tensor<float>{1}}}, Optimizer<>(Adam{}, table_rule));
    loaded.load_checkpoint(folder);
    for (int step = 0; step < 2; ++step) CHECK(loaded.step(x) == saved.step(x));
    TrainPipeline fewer(Classes<Cpu>{collection_t({"a"}), {}}, Optimizer<>(Adam{}, table_rule));
    CHECK_ERROR("spare.0: the checkpoint has this tensor", fewer.load_checkpoint(folder));
  }
}

TEST_CASE("a rank whose data has ended has the others' scalars") {
  on_ranks([](const Communicator& world) {
    using Scaled = std::pair<Tensor<float>, Tensor<float>>;
    const Scaled batch{Tensor<float>{1, 2}, Tensor<float>{7}.reshape({})};
    const auto kept = detail::keep_in_step(world, world.rank() == 1 ? std::optional(batch) : std::nullopt, Cpu{});
    CHECK((kept->first.numel() == (world.rank() == 1 ? 2 : 0) && kept->second.item() == 7));
  });
}

TEST_CASE("an exception in any stage reaches the caller in its turn, and the other batches still run") {
  const Ints expected{0, 1, -2, 3, -2, -2, 6, 7, -1};
  TrainPipeline sequential(staged(), Sgd{});
  ReusingSource first;
  CHECK(numbers_from(sequential, first, 9) == expected);
  SparseDistPipeline pipelined(staged(), Sgd{});
  ReusingSource second;
  CHECK(numbers_from(pipelined, second, 9) == expected);
  CHECK(allclose(pipelined.model(), sequential.model(), {0, 0}));
}

TEST_CASE("a compiled pipeline transforms the batch after moving it, and compiles for that object's hints") {
  const Staged<Cpu> model = to(staged(), Cpu({.threads = 2}));
  Strings events;
  const auto pin = [&](Request<Cpu> batch) {
    events.push_back(text("transform on ", batch.number.backend().threads()));
    const Ids ids = batch.features["raw"];
    batch.features = {{"raw", mark_dynamic(ids, {.samples{"batch", ids.stride(), ids.stride()}})}};
    return batch;
  };
  const auto note = [&](const char* hook) {
    return [&, hook](const Graph& graph) {
      events.push_back(text(hook, graph.hints().empty() ? 0 : graph.hints().back().size.min));
    };
  };
  CompiledPipeline pipeline(model, Adam{}, {}, pin,
                            {.compile_on_iter = 2, .pre_compile = note("pre "), .post_compile = note("post ")});
  TrainPipeline reference(staged(), Adam{});
  for (const int number : {0, 1, 2, 6, 3})
    CHECK(pipeline.step(request(number)).first == reference.step(request(number)).first);
  const std::string moved = "transform on 2";
  CHECK(events == Strings{moved, moved, moved, "pre 3", "post 0", moved, moved, "pre 4", "post 0"});
  CHECK(pipeline.compilations() == 2);
  CHECK(allclose(model, reference.model(), {0, 0}));
}
