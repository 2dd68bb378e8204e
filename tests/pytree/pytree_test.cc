#include <map>
#include <unordered_map>

#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

namespace {

enum class Mode : std::uint8_t { fast, exact };

template <class B>
struct Request {
  FloatsOn<B> dense;
  std::optional<FloatsOn<B>> context;
  std::vector<IdsOn<B>> histories;
  std::map<std::string, Tensor<std::int32_t, B>> extras;
  std::vector<int> shards;
  Mode mode;
  double limit;
  JAGREC_FIELDS(dense, context, histories, extras, shards, mode, limit)
};

Request<Cpu> request() {
  return {{1, 2},      std::nullopt, {Ids::from_lengths({"a"}, {7}, {1})}, {{"z", {3}}, {"b", {4}}}, {5, 6},
          Mode::exact, infinity};
}

struct Swapped {
  Tensor<float> first, second;
  JAGREC_FIELDS(second, first)
};

struct Pair {
  Tensor<float> left, right;
  JAGREC_FIELDS(left, right)
};

struct OtherPair {
  Tensor<float> up, down;
  JAGREC_FIELDS(up, down)
};

/// Not an aggregate, so it needs traits of its own.
class Labelled {
 public:
  Labelled(std::string label, Tensor<float> values) : label_(std::move(label)), values_(std::move(values)) {}
  const std::string& label() const { return label_; }
  const Tensor<float>& values() const { return values_; }

 private:
  std::string label_;
  Tensor<float> values_;
};

template <class T>
T round_trip(const T& tree) {
  const auto [leaves, spec] = pytree::flatten(tree);
  return pytree::unflatten<T>(spec, leaves);
}

}  // namespace

template <>
struct jagrec::pytree::traits<Labelled> {
  static constexpr std::string_view name = "Labelled";
  static const std::string& context(const Labelled& x) { return x.label(); }
  static auto children(const Labelled& x) { return std::tie(x.values()); }
  static Labelled assemble(const std::string& label, Tensor<float> values) { return {label, std::move(values)}; }
};

TEST_CASE("leaves come depth first, each with a path") {
  const Request<Cpu> original = request();
  const auto [leaves, spec] = pytree::flatten(original);
  CHECK(spec.leaf_paths() == Strings{"dense", "histories.0.values", "histories.0.offsets", "extras.b", "extras.z"});
  CHECK(leaves.at(0).as<float>().data() == original.dense.data());
  CHECK(leaves.at(3).as<std::int32_t>().item() == 4);
  CHECK(state_dict(original).keys() == Keys(spec.leaf_paths()));
}

TEST_CASE("unflatten inverts flatten") {
  const Request<Cpu> copy = round_trip(request());
  CHECK(copy.dense.to_vector() == Floats{1, 2});
  CHECK_FALSE(copy.context.has_value());
  CHECK(text(copy.histories.at(0)) == "{a: [[7]]}");
  CHECK(copy.extras.at("z").item() == 3);
  CHECK(copy.shards == std::vector{5, 6});
  CHECK(copy.mode == Mode::exact);
  CHECK(copy.limit == infinity);

  const Tensor<float> one{1};
  const Tensor<float> two{2};
  CHECK(std::get<2>(round_trip(std::tuple(one, 5, std::pair(one, two)))).second.item() == 2);
  CHECK(round_trip(std::array{one, two})[1].item() == 2);
  CHECK(round_trip(std::unordered_map<std::string, Tensor<float>>{{"x", one}, {"y", two}}).at("y").item() == 2);
  CHECK(round_trip(Dict<Tensor<float>>({"y", "x"}, {one, two})).keys() == Keys{"y", "x"});
  CHECK(round_trip(Labelled("price", two)).label() == "price");
  CHECK(round_trip(collection_t({"a"}))(Ids::from_lengths({"a"}, {1}, {1}))["a"].to_vector() == Floats{2, 20});
}

TEST_CASE("specs compare, hash and print by structure and not by data") {
  Request<Cpu> other = request();
  other.dense = {9, 9, 9};
  CHECK(pytree::spec(other) == pytree::spec(request()));
  CHECK(std::hash<pytree::Spec>()(pytree::spec(other)) == pytree::spec(request()).hash());
  other.histories[0] = Ids::from_lengths({"b"}, {7}, {1});
  CHECK(pytree::spec(other) != pytree::spec(request()));
  CHECK(pytree::spec(other).hash() != pytree::spec(request()).hash());
  CHECK(text(pytree::spec(std::tuple(Pair{}, 2.5, std::optional<Tensor<float>>()))) ==
        "tuple(struct(left: *, right: *), 2.5, none)");
}

TEST_CASE("a jagged batch has TorchRec's six slots, and takes lengths or offsets") {
  const Ids batch = random_batch({"a", "b"}, {.weighted = true, .deduplicated = true});
  auto [leaves, spec] = pytree::flatten(batch);
  CHECK(text(spec) ==
        "KeyedJaggedTensor[a, b](values: *, weights: *, lengths: none, offsets: *, stride_per_key_per_rank: *, "
        "inverse_indices: *)");
  CHECK(text(round_trip(batch)) == text(batch));

  std::swap(spec.children[2], spec.children[3]);
  leaves[2] = batch.lengths();
  CHECK(text(pytree::unflatten<Ids>(spec, leaves)) == text(batch));

  spec.children[3] = spec.children[2];
  leaves.insert(leaves.begin() + 3, batch.offsets());
  CHECK(text(pytree::unflatten<Ids>(spec, leaves)) == text(batch));
  leaves[2] = Tensor<Index>::zeros(batch.lengths().shape());
  CHECK_ERROR("lengths and offsets that agree", pytree::unflatten<Ids>(spec, leaves));
}

TEST_CASE("unflatten refuses a spec or leaves that do not fit") {
  const auto flat = pytree::flatten(Pair{{1}, {2}});
  using Leaves = std::vector<AnyTensor<>>;
  CHECK_ERROR("expected 2 leaves, got 1", pytree::unflatten<Pair>(flat.spec, Leaves{flat.leaves[0]}));
  CHECK_ERROR("at right", pytree::unflatten<Pair>(flat.spec, Leaves{flat.leaves[0], Tensor<Index>{1}}));
  CHECK_ERROR("[up, down], got [left, right]", pytree::unflatten<OtherPair>(flat.spec, flat.leaves));
  CHECK_ERROR("expected struct, got KeyedJaggedTensor", pytree::unflatten<Ids>(flat.spec, flat.leaves));
  const pytree::Spec jagged = pytree::spec(Ids::from_lengths({"a"}, {7}, {1}));
  CHECK_ERROR("total length of 5", pytree::unflatten<Ids>(jagged, Leaves{Tensor<Index>{7}, Tensor<Index>{0, 5}}));
}

TEST_CASE("a struct stands for a Python record with the same fields") {
  const auto flat = pytree::flatten(std::tuple(Tensor<float>{1}, Tensor<float>{2}));
  pytree::Spec record = flat.spec;
  record.names = {"left", "right"};
  CHECK(pytree::unflatten<Pair>(record, flat.leaves).right.item() == 2);
  CHECK_ERROR("[left, right], got [up, down]", pytree::unflatten<OtherPair>(record, flat.leaves));

  std::vector<AnyTensor<Cpu>> leaves;
  detail::FlattenLike<detail::LeafSink<Cpu>>{{"run"}, {leaves}}.walk(record, Pair{{3}, {4}}, {});
  CHECK(leaves.at(1).as<float>().item() == 4);
}

TEST_CASE("fields listed out of order are refused") {
  CHECK_ERROR("order of their declaration", pytree::flatten(Swapped{}));
}

TEST_CASE("map replaces each leaf and keeps the rest") {
  Strings paths;
  const Request<Cpu> mapped = pytree::map(request(), [&](const std::string& path, const auto& leaf) {
    paths.push_back(path);
    return path == "dense" ? leaf.rows(1, 1) : leaf;
  });
  CHECK(paths == pytree::spec(request()).leaf_paths());
  CHECK(mapped.dense.to_vector() == Floats{2});
  CHECK(mapped.shards == std::vector{5, 6});
  CHECK_ERROR("expected float32, got int64[1]",
              pytree::map(Pair{}, [](const AnyTensor<>&) -> AnyTensor<> { return Tensor<Index>{1}; }));
}

TEST_CASE("clone separates a tree from its source and keeps what it shares") {
  const Tensor<float> shared{1, 2};
  const auto [first, second, part] = clone(std::tuple(shared, shared, shared.rows(0, 1)));
  CHECK(first.data() == second.data());
  CHECK(first.data() != shared.data());
  CHECK(part.to_vector() == Floats{1});
}

TEST_CASE("to and freeze change the handles and not the elements") {
  const Pair pair{{1}, {2}};
  const Pair changed = freeze(to(pair, Cpu({.threads = 2})));
  CHECK(changed.right.data() == pair.right.data());
  CHECK(changed.right.backend().threads() == 2);
  CHECK(changed.right.is_frozen());
  CHECK_FALSE(pair.right.is_frozen());
}
