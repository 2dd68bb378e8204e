// Arrays that pyarrow and polars exported, byte for byte. record_arrow writes them.

#include <deque>
#include <fstream>
#include <jagrec/interop/arrow.hpp>
#include <nlohmann/json.hpp>

#include "tests/support/allocations.hpp"
#include "tests/support/arrow_abi.hpp"
#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

namespace {

using NestedBags = std::vector<Ints>;

const std::vector<nlohmann::json>& arrow_cases() {
  static const auto cases = [] {
    std::vector<nlohmann::json> lines;
    std::ifstream file("tests/interop/arrow_arrays.jsonl");
    for (std::string line; std::getline(file, line);) lines.push_back(nlohmann::json::parse(line));
    return lines;
  }();
  return cases;
}

const nlohmann::json& arrow_case(const std::string& name) {
  const auto found =
      std::ranges::find_if(arrow_cases(), [&](const nlohmann::json& each) { return each["case"] == name; });
  REQUIRE(found != arrow_cases().end());
  return *found;
}

struct RecordedArray {
  explicit RecordedArray(const char* name) : RecordedArray(arrow_case(name)["array"]) {}

  explicit RecordedArray(const nlohmann::json& json) {
    for (const nlohmann::json& buffer : json["buffers"]) {
      addresses.push_back(buffer.is_null() ? nullptr
                                           : bytes.emplace_back(buffer.get<std::vector<std::uint8_t>>()).data());
    }
    for (const nlohmann::json& child : json["children"]) {
      schemas.push_back(&children.emplace_back(std::make_unique<RecordedArray>(child))->schema);
      arrays.push_back(&children.back()->array);
    }
    if (!json["dictionary"].is_null()) dictionary = std::make_unique<RecordedArray>(json["dictionary"]);
    const auto characters = [&](const char* field) { return json[field].get_ref<const std::string&>().c_str(); };
    schema = {characters("format"),
              characters("name"),
              nullptr,
              0,
              std::ssize(schemas),
              schemas.data(),
              dictionary ? &dictionary->schema : nullptr,
              [](ArrowSchema*) {},
              nullptr};
    array = {json["length"],     json["null_count"],
             json["offset"],     std::ssize(addresses),
             std::ssize(arrays), addresses.data(),
             arrays.data(),      dictionary ? &dictionary->array : nullptr,
             [](ArrowArray*) {}, nullptr};
  }

  ArrowColumn column() const { return {schema, array}; }

  bool holds(const void* address) const {
    const auto is_within = [&](const auto& buffer) {
      return address >= buffer.data() && address < buffer.data() + buffer.size();
    };
    return std::ranges::any_of(bytes, is_within) || (!children.empty() && children.front()->holds(address));
  }

  std::deque<std::vector<std::uint8_t>> bytes;
  std::vector<const void*> addresses;
  std::vector<std::unique_ptr<RecordedArray>> children;
  std::unique_ptr<RecordedArray> dictionary;
  std::vector<ArrowSchema*> schemas;
  std::vector<ArrowArray*> arrays;
  ArrowSchema schema{};
  ArrowArray array{};
};

NestedBags nested(const JaggedTensor<Index>& jagged) {
  NestedBags bags;
  for (const Tensor<Index>& bag : jagged.to_dense()) bags.push_back(bag.to_vector());
  return bags;
}

}  // namespace

TEST_CASE("an Arrow array gives the bags that Arrow says it holds, and lends all that it can") {
  int count = 0;
  for (const nlohmann::json& each : arrow_cases()) {
    const std::string name = each["case"];
    if (!name.starts_with("borrowed") && !name.starts_with("copied")) continue;
    CAPTURE(name);
    ++count;
    RecordedArray recorded(each["array"]);
    const JaggedTensor<Index> jagged = borrow_arrow<Index>(recorded.column());
    CHECK(nested(jagged) == each["bags"].get<NestedBags>());
    CHECK(recorded.holds(detail::ref_of(jagged.stored_offsets()).address) ==
          name.starts_with("borrowed values and offsets"));
    if (jagged.bag_count() > 0) CHECK(recorded.holds(jagged.values().data()) == name.starts_with("borrowed"));

    recorded.array.null_count = -1;  // Not yet counted, which the interface allows.
    ArrowGatherer<Index> gatherer({"a", "b"});
    const Ids twice = gatherer.gather(std::array{recorded.column(), recorded.column()});
    CHECK(twice["a"] == jagged);
    CHECK(twice["b"] == jagged);
  }
  CHECK(count == 27);
}

TEST_CASE("a record batch is gathered by name, into memory that is reused") {
  ArrowGatherer<Index> gatherer({"user", "clicks", "history"});
  for (const std::string name : {"batch", "batch: sliced", "batch: sliced struct"}) {
    const RecordedArray batch(name.c_str());
    Ids ids;
    CHECK((count_allocations([&] { ids = gatherer.gather(batch.schema, batch.array); }) == 0) == (name != "batch"));
    for (const std::string& key : ids.keys())
      CHECK(nested(ids[key]) == arrow_case(name)["bags"][key].get<NestedBags>());
  }
}

TEST_CASE("Arrow columns of weights must pair with the values") {
  const RecordedArray lists("borrowed values and offsets: list");
  const RecordedArray weights("weights");
  ArrowGatherer<Index> gatherer({"a"});
  const auto gather = [&](const RecordedArray& values, const RecordedArray& others) {
    return gatherer.gather(std::array{values.column()}, std::array{others.column()});
  };
  CHECK(gather(lists, weights).weights().to_vector() == Floats{0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5});
  CHECK_ERROR("row 0: expected a weight for each of 1 values", gather(*RecordedArray("batch").children[2], weights));
  CHECK_ERROR("expected 7 rows of weights, got 10", gather(RecordedArray("borrowed values: sliced list"), weights));
  CHECK_ERROR("no null within a weighted bag", gather(RecordedArray("copied: null values"), weights));
  CHECK_ERROR("expected float32, got int64", gather(lists, lists));
}

TEST_CASE("the columns that pyarrow and polars infer are read, be they unsigned, narrow or all null") {
  for (const char* name : {"inferred: pyarrow", "inferred: polars", "inferred: polars ids"}) {
    const RecordedArray batch(name);
    for (const auto& [key, bags] : arrow_case(name)["bags"].items()) {
      ArrowGatherer<Index> wide({key});
      const Ids ids = wide.gather(batch.schema, batch.array);
      CHECK(nested(ids[key]) == bags.get<NestedBags>());
      CHECK(text(ArrowGatherer<std::int32_t>({key}).gather(batch.schema, batch.array)) == text(ids));
    }
  }
  const RecordedArray empty_bags("copied: lists of nulls");
  const std::array nulls{empty_bags.column()};
  CHECK(ArrowGatherer<Index>({"a"}).gather(nulls, nulls).weights().numel() == 0);
}

TEST_CASE("a number that does not fit is an error that names it and its column") {
  const RecordedArray batch("too large");
  const auto column = [&](Index i) { return batch.children[i]->column(); };
  CHECK_ERROR("column \"hash\": expected numbers that int64 can hold, got 9223372036854775808",
              borrow_arrow<Index>(column(0)));
  CHECK_ERROR("column \"id\": expected numbers that int32 can hold, got -2147483649",
              borrow_arrow<std::int32_t>(column(1)));
  CHECK_ERROR("column \"weight\": expected numbers that float32 can hold, got 1e+39",
              ArrowGatherer<Index>({"id"}).gather(std::array{column(1)}, std::array{column(2)}));
  CHECK_ERROR("that uint8 can hold, got -128", borrow_arrow<std::uint8_t>(RecordedArray("copied: int8").column()));
}

TEST_CASE("other Arrow types are refused by name") {
  for (const char* name : {"refused: pyarrow", "refused: polars"}) {
    const RecordedArray batch(name);
    for (const auto& child : batch.children)
      CHECK_ERROR(text("numbers, got ", child->schema.name).c_str(), child->column());
  }
}

TEST_CASE("damaged Arrow arrays are refused") {
  RecordedArray encoded("copied: sliced dictionary");
  encoded.bytes.back()[0] = 8;
  CHECK_ERROR("expected indices among the dictionary's 8 numbers, got 8", borrow_arrow<Index>(encoded.column()));
  RecordedArray lists("borrowed values and offsets: list");
  const RecordedArray batch("batch");
  CHECK_ERROR("expected a column \"item\"", ArrowGatherer<Index>({"user", "item"}).gather(batch.schema, batch.array));
  CHECK_ERROR("column \"note\"", ArrowGatherer<Index>({"note"}).gather(batch.schema, batch.array));
  CHECK_ERROR("expected a record batch", ArrowGatherer<Index>({"a"}).gather(lists.schema, lists.array));
  const RecordedArray null("null record");
  CHECK_ERROR("row 1: expected a record", ArrowGatherer<Index>({"user"}).gather(null.schema, null.array));
  CHECK_ERROR("expected 10 rows, as in the first column, got 5",
              ArrowGatherer<Index>({"a", "b"})
                  .gather(std::array{lists.column(), RecordedArray("copied: null values").column()}));

  lists.bytes.back()[4] = 99;
  CHECK_ERROR("row 0: expected offsets within 10 values, got 0 and 99", borrow_arrow<Index>(lists.column()));
  lists.array.release = nullptr;
  CHECK_ERROR("released", lists.column());
}
