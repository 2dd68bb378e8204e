load("@rules_cc//cc:cc_binary.bzl", "cc_binary")

cc_binary(
    name = "dlrm",
    srcs = glob(["dlrm_cli/*"]),
    # The lookup kernels need no flags, but Eigen vectorises only for what the compiler is told of.
    copts = ["-march=native"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:jagrec",
        "@cli11",
    ],
)
