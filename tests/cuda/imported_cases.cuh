#pragma once

#include <optional>
#include <string>

#include "tests/cuda/comparisons.cuh"

namespace test::imported {

using namespace jagrec;

TEST_CASE("models that TorchRec exported give its answers") {
  const Stream stream;
  for (const std::string name : {"dlrm", "ranker"}) {
    CAPTURE(name);
    const std::string stem = "tests/torchrec/archives/" + name;
    const Exported<Cuda> model = load<Cuda>(stem + "_imported.safetensors", {.backend = stream.cuda()});
    const auto recorded = read_state_dict(stem + ".safetensors");
    std::optional<CapturedProgram<Cuda>> captured;
    if (name == "dlrm") captured.emplace(model, stream.cuda());
    for (const int samples : {1, 6, 6}) {
      const auto part = [&](const char* key) { return recorded[text(samples, '.', key)]; };
      const auto dense = part("dense").as<float>();
      const Ids ids = Ids::from_lengths({"user", "item", "history", "tags"}, part("values").as<Index>(),
                                        part("lengths").as<Index>());
      const auto expected = part("result").as<float>();
      check_same(compile(model).run<FloatsOn<Cuda>>(to(dense, stream.cuda()), to(ids, stream.cuda())), expected,
                 reordering);
      if (captured) CHECK(allclose(captured->run<Tensor<float>>(dense, ids), expected, {reordering, reordering}));
    }
  }
}

}  // namespace test::imported
