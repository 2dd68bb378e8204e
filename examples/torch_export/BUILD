load("@rules_cc//cc:cc_binary.bzl", "cc_binary")

cc_binary(
    name = "libjagrec_c.so",
    srcs = [
        "c_api.cc",
        "c_api.h",
    ],
    copts = ["-O1"],
    linkopts = ["-Wl,--no-undefined"],
    linkshared = True,
    deps = [
        "//:compiled",
        "//examples:leaves",
        "@dlpack",
    ],
)
