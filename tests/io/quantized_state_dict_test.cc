// torchrec/quantized_test.py checks these layouts against the real TorchRec.

#include "tests/support/ranker.hpp"
#include "tests/support/safetensors.hpp"

using namespace jagrec;
using namespace test;

namespace {

constexpr const char* coded_table = "embedding_bags.t.weight";

EmbeddingBagCollection<> blank_table(DataType format, Index width, Index rows = 40) {
  return EmbeddingBagCollection<>::deferred({{"t", rows, width, {}, Pooling::sum, format}});
}

/// The tensor of a file as another program gets it, with nothing to say how it is laid out.
Tensor<std::uint8_t> bare_bytes(const std::filesystem::path& path) {
  const SafetensorsParts file(read_file(path));
  const std::vector<Index> shape = file.header[coded_table]["shape"];
  return Tensor(std::vector<std::uint8_t>(file.data.begin(), file.data.end())).reshape(Shape(shape));
}

Tensor<std::uint8_t> as_torchrec_has_it(const EmbeddingBagCollection<>& bags) {
  const auto path = fresh_folder() / "weights.safetensors";
  write_state_dict(state_dict(bags), path, {.for_quantized_modules = true});
  return bare_bytes(path);
}

AnyTensor<> loaded_into(EmbeddingBagCollection<> bags, const AnyTensor<>& stored,
                        std::optional<RowLayout> layout = {}) {
  load_state_dict(bags, {{coded_table, stored}}, {.layout = layout});
  return bags.weight("t");
}

}  // namespace

TEST_CASE("a quantized table comes back from its file as it was, and from bare bytes in either layout") {
  const auto path = fresh_folder() / "weights.safetensors";
  for (const DataType format : {DataType::int8, DataType::int4, DataType::int8_fp32_scale, DataType::fp16}) {
    for (const Index width : {3, 8, 12, 16, 23, 24, 28, 64}) {
      CAPTURE(format);
      CAPTURE(width);
      const EmbeddingBagCollection<> blank = blank_table(format, width);
      const EmbeddingBagCollection<> bags = materialize(blank);
      const AnyTensor<>& weight = bags.weight("t");
      write_state_dict(clone(state_dict(bags)), path);
      CHECK(read_state_dict(path)[coded_table] == weight);
      CHECK(loaded_into(blank, read_state_dict(path)[coded_table]) == weight);
      if (format != DataType::int8_fp32_scale) CHECK(loaded_into(blank, as_torchrec_has_it(bags)) == weight);
      if (format == DataType::fp16) continue;
      CHECK(loaded_into(blank, Tensor(weight.as<std::uint8_t>().to_vector()).reshape(weight.shape())) == weight);
    }
  }
}

TEST_CASE("a table is written with its scale and bias first, and padded, from a model or from a model file") {
  EmbeddingBagCollection<> floats = blank_table(DataType::fp32, 2, 1);
  floats.set_weight("t", matrix(1, {2, 257}));
  const auto bags = quantize(floats, DataType::int8);
  const auto path = fresh_folder() / "weights.safetensors";
  for (const auto& tensors : {state_dict(bags), through_a_file(trace(bags, random_batch({"t"}, {}))).parameters()}) {
    write_state_dict(tensors, path);
    CHECK(bare_bytes(path).to_vector() ==
          std::vector<std::uint8_t>{0, 0x3C, 0, 0x40, 0, 255, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0});
  }
}

TEST_CASE("a format that TorchRec lacks is not written in a shape that it would load") {
  const auto path = fresh_folder() / "weights.safetensors";
  const auto tensors = state_dict(materialize(blank_table(DataType::int8_fp32_scale, 8)));
  write_state_dict(tensors, path);
  CHECK(bare_bytes(path).shape() == Shape{40, 1, 16});
  CHECK_ERROR("got int8_fp32_scale", write_state_dict(tensors, path, {.for_quantized_modules = true}));
}

TEST_CASE("bytes that either layout could have are refused, until an option or their file says which") {
  const Tensor<std::uint8_t> bytes =
      Tensor(std::vector<std::uint8_t>{0, 60, 0, 64, 1, 2, 3, 4, 5, 6, 7, 8, 0, 56, 0, 68}).reshape({1, 16});
  const EmbeddingBagCollection<> blank = blank_table(DataType::int8, 12, 1);
  CHECK_ERROR("t.weight: cannot tell whether each row of this uint8[1, 16] has its scale and bias first",
              loaded_into(blank, bytes));
  CHECK_ERROR("set StateDictOptions::layout to torchrec or jagrec", loaded_into(blank, bytes));
  CHECK(loaded_into(blank, bytes, RowLayout::jagrec) == AnyTensor<>(bytes));
  CHECK(loaded_into(blank, bytes, RowLayout::torchrec).as<std::uint8_t>().to_vector() ==
        std::vector<std::uint8_t>{1, 2, 3, 4, 5, 6, 7, 8, 0, 56, 0, 68, 0, 60, 0, 64});

  // Bytes that pass through a file gain no layout. Without the list of tables, it is a file of the first release.
  const auto path = fresh_folder() / "weights.safetensors";
  write_state_dict(Dict<AnyTensor<>>{{coded_table, bytes}}, path);
  CHECK_ERROR("cannot tell", loaded_into(blank, read_state_dict(path)[coded_table]));
  SafetensorsParts file(read_file(path));
  file.header["__metadata__"].erase("jagrec.tables");
  write_file(path, file.bytes());
  CHECK(loaded_into(blank, read_state_dict(path)[coded_table]) == AnyTensor<>(bytes));
  write_state_dict(read_state_dict(path), path);
  CHECK(bare_bytes(path).rank() == 3);
  CHECK(loaded_into(blank, read_state_dict(path)[coded_table]) == AnyTensor<>(bytes));
}

TEST_CASE("bytes of another format are refused, even where the two have one size") {
  const auto refusal = [](DataType stored, DataType declared, Index width) {
    return error_of([&] {
      loaded_into(blank_table(declared, width), as_torchrec_has_it(materialize(blank_table(stored, width))));
    });
  };
  CHECK(refusal(DataType::int8, DataType::fp16, 16) ==
        doctest::Contains("16 numbers in fp16, got uint8[40, 32] that looks like TorchRec's rows in int8"));
  CHECK(refusal(DataType::fp16, DataType::int8, 16) == doctest::Contains("TorchRec's rows in fp16"));
  CHECK(refusal(DataType::int4, DataType::int8, 12) == doctest::Contains("TorchRec's rows in int4"));
  CHECK(refusal(DataType::int8, DataType::int4, 8) == doctest::Contains("TorchRec's rows in int8"));
  CHECK(refusal(DataType::int8, DataType::int8_fp32_scale, 24) != "(nothing was thrown)");
  CHECK(refusal(DataType::int8, DataType::fp32, 64) == doctest::Contains("TorchRec's rows in int8"));
  CHECK_ERROR("expected rows of 24 numbers in int4, got rows of 12 numbers in int8",
              loaded_into(blank_table(DataType::int4, 24), materialize(blank_table(DataType::int8, 12)).weight("t")));

  EmbeddingBagCollection<> bags = materialize(blank_table(DataType::int8, 12));
  CHECK_ERROR("got TorchRec's layout", bags.set_weight("t", as_torchrec_has_it(bags)));
}

TEST_CASE("a table of constant rows loads from either layout, and rows that were trained are found among them") {
  constexpr Index rows = 10'000;
  for (const DataType format : {DataType::int8, DataType::int4}) {
    for (const Index width : {4, 8, 12, 24, 28, 44, 56}) {
      for (const auto& [constant, trained] : {std::pair(0.0F, 0), std::pair(0.5F, 0), std::pair(0.0F, 20)}) {
        CAPTURE(format);
        CAPTURE(width);
        Floats numbers(rows * width, constant);
        std::ranges::copy(random_tensor({trained, width}, 1).to_vector(), numbers.begin() + rows / 2 * width);
        EmbeddingBagCollection<> floats = blank_table(DataType::fp32, width, rows);
        floats.set_weight("t", Tensor(numbers).reshape({rows, width}));
        const auto bags = quantize(floats, format);
        const AnyTensor<>& weight = bags.weight("t");
        const auto blank = blank_table(format, width, rows);
        CHECK(loaded_into(blank, as_torchrec_has_it(bags)) == weight);
        CHECK(loaded_into(blank, Tensor(weight.as<std::uint8_t>().to_vector()).reshape(weight.shape())) == weight);
        if (trained == 0 || format == DataType::int4) continue;
        CHECK_ERROR("numbers in int4", loaded_into(blank_table(DataType::int4, width, rows), as_torchrec_has_it(bags)));
      }
    }
  }
}

TEST_CASE("a narrower table is refused, even where its padding makes up the size") {
  using enum DataType;
  for (const auto& [format, stored, declared] :
       {std::tuple(int8, 16, 24), std::tuple(int8, 64, 65), std::tuple(int4, 32, 48), std::tuple(fp16, 12, 16)}) {
    const auto bytes = as_torchrec_has_it(materialize(blank_table(format, stored)));
    CHECK_ERROR("narrower rows and their padding", loaded_into(blank_table(format, declared), bytes));
    CHECK(loaded_into(blank_table(format, declared), bytes, RowLayout::torchrec).size(0) == 40);
  }
}

TEST_CASE("bytes whose scales are not numbers are refused, at any width") {
  for (const Index width : {8, 12}) {
    const auto bytes = Tensor(std::vector<std::uint8_t>(40 * (width + 4), 0xFF)).reshape({40, width + 4});
    CHECK_ERROR("that holds no such rows", loaded_into(blank_table(DataType::int8, width), bytes));
  }
}

TEST_CASE("a quantized table that was merged from its shards is written in TorchRec's layout") {
  const auto bags = materialize(blank_table(DataType::int8, 12));
  const AnyTensor<>& half = bags.weight("t");
  const auto path = fresh_folder() / "weights.safetensors";
  write_state_dict(Dict<AnyTensor<>>{{coded_table, merge_shards("t", {{half}, {half, 40}})}}, path);
  CHECK(bare_bytes(path).rows(40, 40) == as_torchrec_has_it(bags));
}

TEST_CASE("the state of FBGEMM's kernels is passed over, unless it prunes rows") {
  EmbeddingBagCollection<> bags = materialize(blank_table(DataType::int8, 8));
  const auto load_with = [&](const Tensor<std::int32_t>& remapping) {
    return load_state_dict(bags,
                           {{coded_table, as_torchrec_has_it(bags)}, {"tbes.0.index_remappings_array", remapping}});
  };
  CHECK(load_with({}).unexpected_keys.empty());
  CHECK_ERROR("got pruned ones", load_with({1, 0}));
}

TEST_CASE("quantize keeps the order of the columns, and grouping by pooling gives that of torchrec.quant") {
  using enum Pooling;
  const EmbeddingBagCollection<> bags{{"a", 5, 2, {}, sum, DataType::fp32, BadIds::skip},
                                      {"b", 5, 3, {}, mean, DataType::fp32, BadIds::skip},
                                      {"c", 5, 4, {}, sum, DataType::fp32, BadIds::skip}};
  CHECK(quantize(bags, DataType::int8).output_keys() == Keys{"a", "b", "c"});
  const EmbeddingBagCollection<> grouped = group_tables_by_pooling(bags);
  CHECK(grouped.output_keys() == Keys{"a", "c", "b"});
  const Ids ids = Ids::from_lengths({"a", "b", "c"}, {1, 2, 9, 3}, {1, 2, 1});
  for (const char* key : {"a", "b", "c"}) CHECK(grouped(ids)[key] == bags(ids)[key]);
  CHECK(grouped.bad_id_count("b") == 6);
}
