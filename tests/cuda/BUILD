load("//tests/emulator:defs.bzl", "emulated_test")
load("//third_party:cuda.bzl", "cuda_binary", "cuda_test")
load("//tools:sass_check.bzl", "sass_check")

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

sass_check(
    name = "sass",
    compiled = ":packed_suite_object",
    # A row loop takes four rows, with 16 bytes of each a lane. Its budget is about 8% above what nvcc 13.0 makes.
    kernels = [
        "lookup_kernel.*FloatReader.*DataTypeE0E:loop=76",  # fp32
        "lookup_kernel.*FloatReader.*DataTypeE[12]E:loop=140",  # fp16 and bf16
        "lookup_kernel.*CodeReader.*DataTypeE[34]E:narrow:loop=370",  # int8, with either scale
        "lookup_kernel.*CodeReader.*DataTypeE5E:narrow:loop=615",  # int4
        "lookup_kernel.*NumberReader:narrow",
        "long_bags_kernel:narrow",
        "interaction_kernel:narrow",
        "interaction_gradient_kernelILb0:narrow",
        "interaction_gradient_kernelILb1",
        "sparse_update_kernel",
        "dense_update_kernel",
        "columns_kernel",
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
