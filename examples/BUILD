load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("//third_party:cuda.bzl", "cuda_binary")

cc_library(
    name = "synthetic_log",
    hdrs = ["dlrm_cli/synthetic_log.hpp"],
    visibility = ["//tests:__pkg__"],
)

cc_library(
    name = "dlrm_main",
    srcs = ["dlrm_cli/main.cc"],
    hdrs = ["dlrm_cli/commands.hpp"],
    copts = ["-O0"],  # It only reads the command line.
    linkstatic = True,
    tags = ["manual"],  # Or //... would compile it a second time, as PIC.
    deps = ["@cli11"],
)

DLRM_HEADERS = [
    "dlrm_cli/backend.hpp",
    "dlrm_cli/click_model.hpp",
    "dlrm_cli/progress.hpp",
]

cc_binary(
    name = "dlrm",
    srcs = ["dlrm_cli/commands.cc"] + DLRM_HEADERS,
    # The lookup kernels need no flags, but Eigen vectorises only for what the compiler is told of.
    copts = ["-march=native"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":dlrm_main",
        ":synthetic_log",
        "//:jagrec",
    ],
)

cuda_binary(
    name = "dlrm_cuda",
    src = "dlrm_cli/commands.cc",
    hdrs = DLRM_HEADERS,
    copts = ["-DDLRM_ON_CUDA"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":dlrm_main",
        ":synthetic_log",
        "//:jagrec_cuda",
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

# For the shared libraries in the folders below.
cc_library(
    name = "leaves",
    srcs = ["leaves.cc"],
    hdrs = ["leaves.hpp"],
    linkstatic = True,
    tags = ["manual"],  # Or //... would compile it a second time, without PIC.
    visibility = ["//examples:__subpackages__"],
    deps = ["//:jagrec"],
)
