load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("//third_party:cuda.bzl", "cuda_binary")

# Most benchmarks are `manual`, since each takes a minute to compile. CI's tidy step checks that they do.

cc_library(
    name = "workloads",
    hdrs = glob(["*.hpp"]),
    visibility = ["//benchmarks:__subpackages__"],
    deps = ["//:sparse"],
)

cc_binary(
    name = "costs",
    srcs = ["costs.cc"],
    tags = ["manual"],
    deps = [
        ":workloads",
        "//:compiled",
    ],
)

cc_binary(
    name = "sharding",
    srcs = glob(["sharding/*"]),
    tags = ["manual"],
    deps = [
        ":workloads",
        "//:compiled",
        "//:jagrec_mpi",
    ],
)

cc_binary(
    name = "messages",
    srcs = ["messages.cc"],
    tags = ["manual"],
    deps = ["//:jagrec_mpi"],
)

cc_binary(
    name = "ids",
    srcs = glob(["ids/*"]),
    tags = ["manual"],
    deps = [
        ":workloads",
        "//:compiled",
        "//benchmarks/side_by_side:contender",
    ],
)

cc_binary(
    name = "scaling",
    srcs = ["scaling.cc"],
    tags = ["manual"],
    deps = ["//:compiled"],
)

# It does not link cuBLAS, and so shows that <jagrec/sparse.cuh> does without.
cuda_binary(
    name = "cuda",
    src = "cuda.cu",
    hdrs = [
        "cuda_meter.cuh",
        "workloads.hpp",
    ],
    tags = ["manual"],
    deps = [
        "//:compiled",
        "//:sparse_cuda",
    ],
)

cuda_binary(
    name = "cuda_models",
    src = "cuda_models.cu",
    hdrs = [
        "click_loss.hpp",
        "cuda_meter.cuh",
        "workloads.hpp",
    ],
    tags = ["manual"],
    deps = [
        "//:compiled",
        "//:jagrec_cuda",
    ],
)
