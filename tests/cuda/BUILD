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

DATA = [
    "//tests:archives",
    "//tests:torchrec/answers.jsonl",
]

DEPS = [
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
    data = DATA,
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
    data = DATA,
    deps = DEPS + [
        "//:cuda_headers",
        "//:nccl_headers",
        "//tests:sharding_cases",
    ],
)
