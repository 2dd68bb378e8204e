load("@rules_cc//cc:cc_binary.bzl", "cc_binary")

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
