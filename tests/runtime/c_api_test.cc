#include <jagrec/jagrec.h>

#include <jagrec/jagrec.hpp>

#include "tests/support/batches.hpp"
#include "tests/support/files.hpp"
#include "tests/support/probe.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// The kind and the message, or nothing for null.
doctest::String c_error(jagrec_error* error) {
  if (error == nullptr) return "";
  const std::string message =
      text(static_cast<int>(jagrec_error_get_kind(error)), ' ', jagrec_error_get_message(error));
  jagrec_error_free(error);
  return message.c_str();
}

template <class T>
jagrec_array c_array(const std::vector<T>& elements) {
  return {static_cast<std::int32_t>(dtype_of<T>), 1, {std::ssize(elements)}, elements.data()};
}

template <class T>
std::vector<T> c_elements(const jagrec_array& array) {
  const auto* const first = static_cast<const T*>(array.data);
  return {first, first + Shape(std::span(array.sizes, array.rank)).numel()};
}

struct CServer {
  CServer() {
    const auto function = [](const auto& bags, const auto& scale, const auto& ids) {
      return std::tuple(bags(ids), bags(ids).values() * scale, scale, ids["a"]);
    };
    const std::filesystem::path path = fresh_folder() / "model";
    save(trace_function(collection_t({"a"}), function, Tensor<float>{1, 1}, random_batch({"a", "b"}, {})), path);
    REQUIRE(c_error(jagrec_model_load(path.c_str(), nullptr, &model)) == "");
    REQUIRE(c_error(jagrec_workspace_create(&workspace)) == "");
    inputs[0].name = "args.1";
    inputs[0].kind = JAGREC_KEYED_JAGGED_TENSOR;
    inputs[0].values = c_array(values);
    inputs[0].lengths = c_array(lengths);
    inputs[0].key_count = 1;
    inputs[0].keys = keys.data();
    inputs[1].name = "args.0";
    inputs[1].values = c_array(scales);
  }

  CServer(const CServer&) = delete;
  CServer& operator=(const CServer&) = delete;

  ~CServer() {
    jagrec_model_free(model);
    jagrec_workspace_free(workspace);
  }

  doctest::String run() { return c_error(jagrec_model_run(model, workspace, inputs.data(), 2, &outputs)); }

  jagrec_model* model = nullptr;
  jagrec_workspace* workspace = nullptr;
  Ints values{0, 1, 4};
  std::vector<std::int32_t> lengths{2, 1};
  Floats scales{1, 2};
  std::array<const char*, 1> keys{"a"};
  std::array<jagrec_value, 2> inputs{};
  const jagrec_value* outputs = nullptr;
};

}  // namespace

TEST_CASE_FIXTURE(CServer, "C lists a model's ports and runs it") {
  std::int64_t count = 0;
  const jagrec_port* const ports = jagrec_model_inputs(model, &count);
  REQUIRE(count == 2);
  CHECK(text(ports[1].traced.name, ports[1].traced.keys[1], +ports[1].key_is_required[0],
             +ports[1].key_is_required[1]) == "args.1b10");
  CHECK(ports[0].traced.values.sizes[0] == -1);
  CHECK(jagrec_model_outputs(model, &count)[0].traced.widths[0] == 2);
  CHECK(count == 4);

  REQUIRE(run() == "");
  // The outputs outlive the request and the model.
  scales = {0, 0};
  jagrec_model_free(std::exchange(model, nullptr));
  CHECK(text(outputs[0].name, outputs[0].keys[0]) == "result.0a");
  CHECK(c_elements<float>(outputs[1].values) == Floats{3, 60, 5, 100});
  CHECK(c_elements<float>(outputs[2].values) == Floats{1, 2});
  CHECK(c_elements<Index>(outputs[3].offsets) == Ints{0, 2, 3});
}

TEST_CASE_FIXTURE(CServer, "C takes a batch whose samples share bags") {
  const Ints bags_per_key{2};
  const Ints inverse{1, 1, 0};
  inputs[0].stride_per_key_per_rank = {JAGREC_INT64, 2, {1, 1}, bags_per_key.data()};
  inputs[0].inverse_indices = {JAGREC_INT64, 2, {1, 3}, inverse.data()};
  REQUIRE(run() == "");
  CHECK(c_elements<float>(outputs[0].values) == Floats{5, 50, 5, 50, 3, 30});
}

TEST_CASE_FIXTURE(CServer, "C reports a bad request, and goes on serving") {
  const auto refused = [&](const char* words, const auto& spoil) {
    const auto good = inputs;
    spoil();
    const doctest::String error = run();
    CHECK(error == doctest::Contains(words));
    CHECK(error[0] == '0' + JAGREC_BAD_REQUEST);
    CHECK(outputs == nullptr);
    inputs = good;
    CHECK(run() == "");
  };
  refused("key \"ids\" not found", [&] { inputs[0].name = "ids"; });
  refused("a name for each input", [&] { inputs[0].name = nullptr; });
  refused("args.1 again", [&] { inputs[1] = inputs[0]; });
  refused("at args.1, kind: expected KeyedJaggedTensor, got tensor", [&] { inputs[0].kind = JAGREC_TENSOR; });
  refused("expected a jagrec_value_kind", [&] { inputs[0].kind = 9; });
  refused("expected a jagrec_dtype", [&] { inputs[1].values.dtype = 99; });
  refused("expected float32[?], got int32[2]", [&] { inputs[1].values.dtype = JAGREC_INT32; });
  refused("a rank of 0 to 8", [&] { inputs[1].values.rank = 9; });
  refused("sizes of 0 or more", [&] { inputs[1].values.sizes[0] = -1; });
  refused("got a null pointer", [&] { inputs[1].values.data = nullptr; });
  refused("aligned to 4 bytes", [&] { inputs[1].values.data = reinterpret_cast<const char*>(scales.data()) + 1; });
  refused("got both", [&] { inputs[0].offsets = inputs[0].lengths; });
  refused("bags that hold all 2 values", [&] { inputs[0].values.sizes[0] = 2; });
  refused("expected 1 keys, got none", [&] { inputs[0].keys = nullptr; });

  jagrec_model* missing = model;
  CHECK(c_error(jagrec_model_load("no such file", nullptr, &missing)) == doctest::Contains("1 load: no such file"));
  CHECK(missing == nullptr);
  std::int64_t count = 1;
  CHECK(jagrec_model_inputs(missing, &count) == nullptr);
  CHECK(count == 0);
  CHECK(jagrec_model_outputs(model, nullptr) != nullptr);
  CHECK(std::string(jagrec_error_get_message(nullptr)).empty());
}

TEST_CASE("C blames the file for constants that cannot be computed") {
  jagrec::GraphBuilder builder(jagrec::builtin_ops());
  const auto x = builder.input("x", jagrec::Tensor<std::int64_t>{1});
  const std::filesystem::path path = test::fresh_folder() / "model.safetensors";
  jagrec::save(builder.finish(x + jagrec::arange(1, builder.backend()) % 0), path);
  jagrec_model* model = nullptr;
  CHECK(c_error(jagrec_model_load(path.c_str(), nullptr, &model)) == doctest::Contains("1 compile: "));
}
