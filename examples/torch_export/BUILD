load("@rules_cc//cc:cc_binary.bzl", "cc_binary")

# For `jagrec_torch` without the Python package, or with modules of your own in //examples:leaves.
cc_binary(
    name = "libjagrec_c.so",
    srcs = ["leaves.cc"],
    copts = ["-O0"],
    linkopts = ["-Wl,--no-undefined"],
    linkshared = True,
    deps = [
        "//examples:leaves",
        "//python:leaf_api",
    ],
)
