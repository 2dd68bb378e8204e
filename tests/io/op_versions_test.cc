#include <jagrec/jagrec.hpp>

#include "tests/support/checks.hpp"
#include "tests/support/probe.hpp"
#include "tests/support/safetensors.hpp"

using namespace jagrec;
using namespace test;

namespace {

/// One op, as three releases of a user's program have it.
struct FirstShift {
  static constexpr std::string_view name = "acme.shift";
  int percent = 0;
  JAGREC_FIELDS(percent)

  static void infer(const Signature& types) { types.add_output(types[0]); }
  float shift() const { return static_cast<float>(percent) / 100; }
};

struct WiderShift {
  static constexpr std::string_view name = "acme.shift";
  static constexpr OpTraits traits{.version = 2};
  int percent = 0;
  int times = 3;
  JAGREC_FIELDS(percent, times)

  static void infer(const Signature& types) { types.add_output(types[0]); }
  float shift() const { return static_cast<float>(percent * times) / 100; }
};

struct RenamedShift {
  static constexpr std::string_view name = "acme.shift";
  static constexpr OpTraits traits{.version = 3};
  float amount = 0;
  JAGREC_FIELDS(amount)

  static Attribute upgrade(int version, const Attribute& attributes) {
    const double times = version == 2 ? attributes["times"].number() : 1;
    return Attribute(Attribute::Record{{"amount", Attribute(attributes["percent"].number() * times / 100)}});
  }

  static void infer(const Signature& types) { types.add_output(types[0]); }
  float shift() const { return amount; }
};

template <class Shift>
  requires requires(Shift op) { op.shift(); }
void kernel(const Shift& op, const Cpu& /*cpu*/, const KernelCall& call) {
  *call.outputs[0].data<float>() = *call.operands[0].data<float>() + op.shift();
}

template <class Function>
std::filesystem::path saved_function(const Function& /*function*/, const Tensor<float>& example = matrix(1, {1})) {
  const auto model = [](const std::tuple<>& /*none*/, const auto& x) { return Function{}(x); };
  std::filesystem::path path = fresh_folder() / "model";
  save(trace_function(std::tuple(), model, example), path);
  return path;
}

std::string format_of(const std::filesystem::path& path) {
  return SafetensorsParts(read_file(path)).header["__metadata__"]["jagrec.format_version"];
}

template <class Shift>
float shifted_by(const std::filesystem::path& path) {
  return compile(load(path, {.ops = builtin_ops().add<Shift>()})).template run<Tensor<float>>(matrix(1, {1})).item();
}

}  // namespace

TEST_CASE("a stored op can gain and change attributes") {
  const auto first = saved_function([](const auto& x) { return call(FirstShift{50}, x).front(); });
  const auto second = saved_function([](const auto& x) { return call(WiderShift{50, 4}, x).front(); });
  CHECK(format_of(first) == "1");
  CHECK(format_of(second) == "2");
  CHECK(shifted_by<FirstShift>(first) == 1.5F);
  CHECK(shifted_by<WiderShift>(first) == 2.5F);
  CHECK(shifted_by<RenamedShift>(first) == 1.5F);
  CHECK(shifted_by<RenamedShift>(second) == 3);
  CHECK_ERROR("acme.shift: expected version 1 of this op, got 2; a newer program may read it",
              shifted_by<FirstShift>(second));
}

TEST_CASE("a graph is written as format 1 just when release 1 can read it") {
  const auto old = saved_function([](const auto& x) { return mean(linear(x, x).reshape({dynamic}) * 2); });
  CHECK(format_of(old) == "1");
  CHECK(read_file(old).find("keepdim") == std::string::npos);
  CHECK(text(load(old).graph().nodes().back().attributes) == "{axes: [], keepdim: false}");

  CHECK(format_of(saved_function([](const auto& x) { return sum(x, 0); })) == "2");
  CHECK(format_of(saved_function([](const auto& x) { return gelu(x); })) == "2");
  CHECK(format_of(saved_function([](const auto& x) { return x.reshape({x.size(0)}); })) == "2");
  CHECK(format_of(saved_function([](const auto& x) { return linear(x.reshape({dynamic, 1, 1}), x); })) == "2");
  CHECK(format_of(saved_function([](const auto& x) { return cast<Index>(x); })) == "2");
  CHECK(format_of(saved_function([](const auto& x) { return relu(x); }, Tensor<float>::zeros({1, 1, 1, 1, 1}))) == "2");
}
