load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")

cc_library(
    name = "synthetic_log",
    hdrs = ["dlrm_cli/synthetic_log.hpp"],
    visibility = ["//tests:__pkg__"],
)

cc_binary(
    name = "dlrm",
    srcs = glob(
        ["dlrm_cli/*"],
        exclude = ["dlrm_cli/synthetic_log.hpp"],
    ),
    # The lookup kernels need no flags, but Eigen vectorises only for what the compiler is told of.
    copts = ["-march=native"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":synthetic_log",
        "//:jagrec",
        "@cli11",
    ],
)

cc_binary(
    name = "two_tower",
    srcs = glob(["two_tower_cli/*"]),
    copts = ["-march=native"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:jagrec",
        "@cli11",
    ],
)
