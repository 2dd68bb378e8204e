load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("@rules_cc//cc:cc_test.bzl", "cc_test")
load(":defs.bzl", "doctest_suite")

# Tags: `threads` also runs under TSan, and `unsanitized` does not run under ASan.

cc_library(
    name = "support",
    testonly = True,
    srcs = ["support/main.cc"],
    hdrs = glob(["support/*.hpp"]),
    defines = ["DOCTEST_CONFIG_SUPER_FAST_ASSERTS"],
    linkstatic = True,
    deps = [
        "//:jagrec",
        "@doctest//doctest",
    ],
)

[doctest_suite(name = suite) for suite in [
    "core/tensor_test",
    "datasets/criteo_test",
    "pytree/pytree_test",
    "sparse/types_test",
    "train/gradients_test",
]]

[doctest_suite(
    name = suite,
    tags = ["threads"],
) for suite in [
    "core/cpu_test",
    "cpu/pooling_test",
    "graph/trace_test",
    "nn/sparse_modules_test",
    "nn/tables_test",
    "ops/dense_test",
    "train/training_test",
]]

doctest_suite(
    name = "sparse/properties_test",
    srcs = ["sparse/naive_batch.hpp"],
)

doctest_suite(
    name = "torchrec/replay_test",
    srcs = ["torchrec/answers.hpp"],
    data = ["torchrec/answers.jsonl"],
    deps = ["@nlohmann_json//:json"],
)

doctest_suite(
    name = "user_cases/reports_test",
    srcs = ["user_cases/second_unit.cc"],
)

doctest_suite(
    name = "io/model_file_test",
    data = [":serve_file"],
    deps = ["@nlohmann_json//:json"],
)

cc_binary(
    name = "serve_file",
    testonly = True,
    srcs = ["io/serve_file.cc"],
    deps = ["//:jagrec"],
)

doctest_suite(
    name = "examples/dlrm_test",
    data = ["//examples:dlrm"],
    tags = ["unsanitized"],
    deps = ["//examples:synthetic_log"],
)

doctest_suite(
    name = "examples/two_tower_test",
    data = ["//examples:two_tower"],
    tags = ["unsanitized"],
)

genrule(
    name = "readme_program",
    srcs = ["//:README.md"],
    outs = ["api/readme.cc"],
    cmd = "sed -n '/^```cpp$$/,/^```$$/{/^```/!p;}' $< >$@",
)

# Programs that fix the public spellings, and the one in the README.
[cc_test(
    name = "api/" + program,
    size = "small",
    srcs = ["api/%s.cc" % program],
    tags = ["unsanitized"],
    deps = ["//:jagrec"],
) for program in [
    "api_tour",
    "first_program",
    "readme",
]]
