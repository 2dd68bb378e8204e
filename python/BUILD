load("@rules_cc//cc:cc_library.bzl", "cc_library")

# pip builds the package, through CMakeLists.txt. This is the part that //examples/torch_export shares with it.
cc_library(
    name = "leaf_api",
    srcs = ["native/leaf_api.cc"],
    hdrs = [
        "native/leaf_api.h",
        "native/leaves.hpp",
    ],
    copts = ["-O1"],
    linkstatic = True,
    visibility = ["//examples/torch_export:__pkg__"],
    deps = [
        "//:compiled",
        "@dlpack",
    ],
    alwayslink = True,
)
