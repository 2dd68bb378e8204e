#include <jagrec/interop/dlpack.hpp>

#include "tests/support/batches.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// Another framework's matrix of 2 by 3.
struct Producer {
  std::array<float, 8> elements{0, 1, 2, 3, 4, 5, 6, 7};
  std::array<std::int64_t, 2> shape{2, 3};
  std::array<std::int64_t, 2> strides{3, 1};
  int deletions = 0;
  DLManagedTensorVersioned managed{
      {DLPACK_MAJOR_VERSION, 0},
      this,
      [](DLManagedTensorVersioned* self) { ++static_cast<Producer*>(self->manager_ctx)->deletions; },
      0,
      {elements.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), strides.data(), 0}};
  DLTensor& tensor = managed.dl_tensor;
};

void check_refused(const char* words, void (*spoil)(Producer&)) {
  Producer producer;
  spoil(producer);
  CHECK_ERROR(words, from_dlpack(&producer.managed));
  CHECK(producer.deletions == 1);
}

}  // namespace

TEST_CASE("a DLPack tensor comes in without a copy, and is deleted once, with its last view") {
  Producer producer;
  {
    const Tensor<float> row = from_dlpack(&producer.managed).as<float>().rows(1, 1);
    CHECK(row.mutable_data() == &producer.elements[3]);
    CHECK(producer.deletions == 0);
  }
  CHECK(producer.deletions == 1);
}

TEST_CASE("byte offsets, row strides, missing strides and the read-only flag are honoured") {
  Producer producer;
  producer.tensor.byte_offset = sizeof(float);
  producer.strides[0] = 4;
  producer.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  const auto columns = from_dlpack(&producer.managed).as<float>();
  CHECK(columns.to_vector() == Floats{1, 2, 3, 5, 6, 7});
  CHECK_ERROR("read-only", columns.mutable_data());

  producer.tensor.strides = nullptr;
  producer.managed.deleter = nullptr;
  CHECK(from_dlpack(&producer.managed).as<float>().to_vector() == Floats{1, 2, 3, 4, 5, 6});

  producer.tensor.strides = producer.strides.data();
  producer.shape = {1, 3};
  producer.strides = {-7, 1};
  CHECK(from_dlpack(&producer.managed).is_contiguous());
  producer.shape = {0, 3};
  producer.tensor.data = nullptr;
  CHECK(from_dlpack(&producer.managed).shape() == Shape{0, 3});
}

TEST_CASE("a DLPack tensor that cannot be used is refused, and still deleted") {
  check_refused("expected DLPack version 1, got 2", [](Producer& p) { p.managed.version.major = 2; });
  check_refused("got device 0 of type 2", [](Producer& p) { p.tensor.device.device_type = kDLCUDA; });
  check_refused("got type code 0 with 16 bits", [](Producer& p) { p.tensor.dtype = {kDLInt, 16, 1}; });
  check_refused("and 4 lanes", [](Producer& p) { p.tensor.dtype.lanes = 4; });
  check_refused("stride of 2 in dimension 1 of [2, 3]; make it contiguous", [](Producer& p) { p.strides = {1, 2}; });
  check_refused("stride of 0 in dimension 0", [](Producer& p) { p.strides = {0, 1}; });
  check_refused("expected sizes of 0 or more", [](Producer& p) { p.shape[0] = -1; });
  check_refused("from_dlpack: expected at most 8 dimensions", [](Producer& p) { p.tensor.ndim = 9; });
  check_refused("aligned to 4 bytes", [](Producer& p) { p.tensor.byte_offset = 1; });
  check_refused("null pointer", [](Producer& p) { p.tensor.data = nullptr; });
  CHECK_ERROR("null pointer", from_dlpack(nullptr));
}

TEST_CASE("a tensor goes out without a copy, and outlives its handles until the consumer deletes it") {
  DLManagedTensorVersioned* const managed = to_dlpack(table_t().columns(1, 1));
  const DLTensor& tensor = managed->dl_tensor;
  CHECK(managed->version.major == 1);
  CHECK(managed->flags == 0);
  CHECK(tensor.device.device_type == kDLCPU);
  CHECK(Ints{tensor.ndim, tensor.shape[0], tensor.shape[1], tensor.strides[0], tensor.strides[1]} ==
        Ints{2, 5, 1, 2, 1});
  CHECK(static_cast<const float*>(tensor.data)[8] == 50);
  CHECK(from_dlpack(managed).as<float>().to_vector() == Floats{10, 20, 30, 40, 50});

  const Floats mine{1, 2};
  CHECK(from_dlpack(to_dlpack(Tensor<float>::borrow(mine))).is_frozen());
  CHECK_ERROR("got a deferred float32[5, 2]", to_dlpack(EmbeddingBagCollection<>::deferred({{"t", 5, 2}}).weight("t")));
  CHECK_ERROR("got none", to_dlpack(AnyTensor<>()));
}

TEST_CASE("every element type has DLPack's code, and comes back") {
  const std::vector<std::tuple<DType, int, int>> codes{
      {DType::float32, 2, 32}, {DType::float64, 2, 64}, {DType::float16, 2, 16}, {DType::bfloat16, 4, 16},
      {DType::int32, 0, 32},   {DType::int64, 0, 64},   {DType::uint8, 1, 8}};
  for (const auto& [dtype, code, bits] : codes) {
    DLManagedTensorVersioned* const managed = to_dlpack(AnyTensor<>::empty({dtype, {}}));
    CHECK(Ints{managed->dl_tensor.dtype.code, managed->dl_tensor.dtype.bits} == Ints{code, bits});
    CHECK(from_dlpack(managed).type() == TensorType{dtype, {}});
  }
}
