load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("//third_party:cuda.bzl", "cuda_binary")
load("//tools:sass_check.bzl", "sass_check")

cc_binary(
    name = "lookup",
    srcs = [
        "lookup.cc",
        "workloads.hpp",
    ],
    copts = ["-march=native"],
    deps = [
        "//:jagrec",
        "@google_benchmark//:benchmark",
    ],
)

cc_binary(
    name = "sharding",
    srcs = glob(["sharding/*"]) + ["workloads.hpp"],
    copts = ["-march=native"],
    tags = ["manual"],  # It takes a minute to compile.
    deps = ["//:jagrec_mpi"],
)

cc_binary(
    name = "scaling",
    srcs = ["scaling.cc"],
    tags = ["manual"],
    deps = ["//:jagrec"],
)

# It does not link cuBLAS, and so shows that <jagrec/sparse.cuh> does without.
cuda_binary(
    name = "cuda",
    src = "cuda.cu",
    hdrs = [
        "cuda_meter.cuh",
        "workloads.hpp",
    ],
    deps = ["//:sparse_cuda"],
)

sass_check(
    name = "cuda_sass",
    compiled = ":cuda_object",
    # Parts of mangled names.
    kernels = [
        "lookup_kernelILb0E",
        "lookup_kernelILb1E",
        "sparse_update_kernel",
        "dense_update_kernel",
        "columns_kernel",
    ],
)
