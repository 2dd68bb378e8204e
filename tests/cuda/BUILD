load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("//tests/emulator:defs.bzl", "emulated_test")
load("//third_party:cuda.bzl", "cuda_binary", "cuda_test")

CASES = glob(
    ["*.cuh"],
    exclude = [
        "nccl_cases.cuh",
        "sharding_cases.cuh",
        "stream_cases.cuh",
    ],
)

cc_library(
    name = "imported_files",
    testonly = True,
    srcs = ["imported_files.cc"],
    hdrs = ["imported_files.hpp"],
    copts = ["-O0"],
    data = ["//tests:archives"],
    linkstatic = True,
    tags = ["manual"],
    deps = [
        "//:compiled",
        "//tests:support_headers",
    ],
)

DEPS = [
    ":imported_files",
    "//:compiled",
    "//tests:op_cases",
    "//tests:replay_cases",
    "//tests:support_headers",
]

cuda_test(
    name = "gpu_test",
    size = "medium",
    src = "suite.cu",
    hdrs = CASES,
    data = ["//tests:torchrec/answers.jsonl"],
    deps = DEPS + ["//:jagrec_cuda"],
)

cuda_binary(
    name = "packed_suite",
    testonly = True,
    src = "packed_suite.cu",
    hdrs = CASES + [
        "sharding_cases.cuh",
        "suite.cu",
    ],
    host_optimization = "0",
    tags = ["manual"],
    deps = DEPS + [
        "//:jagrec_cuda",
        "//tests:sharding_cases",
    ],
)

emulated_test(
    name = "emulated_test",
    size = "large",
    src = "emulated_suite.cu",
    hdrs = CASES + [
        "nccl_cases.cuh",
        "sharding_cases.cuh",
        "stream_cases.cuh",
        "suite.cu",
    ],
    data = ["//tests:torchrec/answers.jsonl"],
    deps = DEPS + [
        "//:cuda_headers",
        "//:nccl_headers",
        "//tests:sharding_cases",
    ],
)
