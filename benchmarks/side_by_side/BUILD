load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")

cc_library(
    name = "contender",
    hdrs = [
        "contender.hpp",
        "served.hpp",
    ],
    tags = ["manual"],
    visibility = ["//benchmarks:__pkg__"],
    deps = [
        "//:compiled",
        "//benchmarks:workloads",
    ],
)

# The Python module that ../compare runs. It installs PyTorch, for FBGEMM and pybind11.
cc_binary(
    name = "native.so",
    srcs = glob(["*.cc"]) + ["contenders.hpp"],
    copts = [
        "-fvisibility=hidden",
    ],
    linkshared = True,
    tags = ["manual"],
    deps = [
        ":contender",
        "//:compiled",
        "//benchmarks:workloads",
        "//examples:next_item_training",
        "@torch",
    ],
)
