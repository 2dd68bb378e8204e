load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("@rules_cc//cc:cc_test.bzl", "cc_test")
load(":defs.bzl", "doctest_bundle", "doctest_suite")

# Tags: `threads` also runs under TSan, and `unsanitized` does not run under ASan.

config_setting(
    name = "optimized",
    values = {"compilation_mode": "opt"},
)

cc_library(
    name = "support",
    testonly = True,
    srcs = ["support/main.cc"],
    hdrs = glob(["support/*.hpp"]),
    copts = ["-O0"],
    defines = ["DOCTEST_CONFIG_SUPER_FAST_ASSERTS"],
    linkstatic = True,
    tags = ["manual"],  # Or //... would compile it a second time, as PIC.
    deps = [
        "//:jagrec",
        "@doctest//doctest",
    ],
)

doctest_bundle(
    name = "serial_suites",
    suites = {
        "core/tensor_test": {},
        "datasets/criteo_test": {},
        "io/model_file_test": {
            "data": [":serve_file"],
            "deps": ["@nlohmann_json//:json"],
        },
        "pytree/pytree_test": {},
        "sparse/properties_test": {"srcs": ["sparse/naive_batch.hpp"]},
        "sparse/types_test": {},
        "train/gradients_test": {},
        "user_cases/reports_test": {"srcs": ["user_cases/second_unit.cc"]},
    },
)

doctest_bundle(
    name = "threaded_suites",
    suites = {
        "core/cpu_test": {},
        "graph/trace_test": {},
        "nn/sparse_modules_test": {},
        "nn/tables_test": {},
        "ops/dense_test": {},
        "train/training_test": {},
    },
    tags = ["threads"],
)

doctest_suite(
    name = "cpu/pooling_test",
    copts = [],  # The kernels are tested at -O2, as users build them.
    tags = ["threads"],
)

doctest_suite(
    name = "torchrec/replay_test",
    srcs = ["torchrec/answers.hpp"],
    data = ["torchrec/answers.jsonl"],
    deps = ["@nlohmann_json//:json"],
)

cc_binary(
    name = "serve_file",
    testonly = True,
    srcs = ["io/serve_file.cc"],
    copts = ["-O0"],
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
    copts = ["-O0"],
    tags = ["unsanitized"],
    deps = ["//:jagrec"],
) for program in [
    "api_tour",
    "first_program",
    "readme",
]]
