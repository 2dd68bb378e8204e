load("@rules_cc//cc:cc_binary.bzl", "cc_binary")

# The Python module that ../compare runs. It installs PyTorch, for FBGEMM and pybind11.
cc_binary(
    name = "native.so",
    srcs = glob([
        "*.cc",
        "*.hpp",
    ]),
    copts = [
        "-fvisibility=hidden",
    ],
    linkshared = True,
    tags = ["manual"],
    deps = [
        "//:compiled",
        "//benchmarks:workloads",
        "@torch",
    ],
)
