load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")

# Every target is manual, so that //... does not install ONNX.

cc_library(
    name = "leaf_node",
    hdrs = [
        "element_types.hpp",
        "leaf_node.hpp",
    ],
    tags = ["manual"],
    deps = ["//:compiled"],
)

cc_binary(
    name = "to_onnx",
    srcs = [
        "convert.hpp",
        "dense_ops.hpp",
        "graph_builder.hpp",
        "pending_file.hpp",
        "save.hpp",
        "to_onnx.cc",
        "tracer.hpp",
    ],
    copts = ["-O0"],  # It computes nothing.
    tags = ["manual"],
    deps = [
        ":leaf_node",
        "@onnx//:proto",
    ],
)

cc_binary(
    name = "libjagrec_ort.so",
    srcs = [
        "custom_ops.cc",
        "leaf_kernel.hpp",
    ],
    copts = ["-O1"],
    linkopts = ["-Wl,--no-undefined"],
    linkshared = True,
    tags = ["manual"],
    deps = [
        ":leaf_node",
        "//examples:leaves",
        "@onnx//:runtime_headers",
    ],
)
