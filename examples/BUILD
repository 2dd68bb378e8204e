load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("//third_party:cuda.bzl", "cuda_binary")

cc_library(
    name = "models",
    hdrs = glob(["models/*.hpp"]),
    visibility = [
        "//benchmarks:__pkg__",
        "//tests:__pkg__",
    ],
    deps = ["//:jagrec"],
)

cc_library(
    name = "synthetic_log",
    hdrs = ["dlrm_cli/synthetic_log.hpp"],
    visibility = ["//tests:__pkg__"],
)

cc_library(
    name = "dlrm_main",
    srcs = ["dlrm_cli/main.cc"],
    hdrs = [
        "dlrm_cli/commands.hpp",
        "dlrm_cli/rank.hpp",
    ],
    copts = ["-O0"],  # It only reads the command line.
    linkstatic = True,
    tags = ["manual"],  # Or //... would compile it a second time, as PIC.
    deps = [
        "//:compiled",
        "@cli11",
    ],
)

DLRM_HEADERS = [
    "dlrm_cli/backend.hpp",
    "dlrm_cli/click_model.hpp",
    "dlrm_cli/epochs.hpp",
    "dlrm_cli/log.hpp",
    "dlrm_cli/progress.hpp",
    "dlrm_cli/publisher.hpp",
    "dlrm_cli/scoring.hpp",
    "dlrm_cli/torchrec_checkpoint.hpp",
]

# All of the program but `run_as_rank`.
cc_library(
    name = "dlrm_commands",
    srcs = ["dlrm_cli/commands.cc"] + DLRM_HEADERS,
    linkstatic = True,
    tags = ["manual"],  # As above.
    deps = [
        ":dlrm_main",
        ":synthetic_log",
        "//:compiled",
    ],
    alwayslink = True,
)

cc_binary(
    name = "dlrm",
    srcs = ["dlrm_cli/rank_alone.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":dlrm_commands",
        ":dlrm_main",
    ],
)

cc_binary(
    name = "dlrm_mpi",
    srcs = ["dlrm_cli/rank_of_mpi.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":dlrm_commands",
        ":dlrm_main",
        "//:jagrec_mpi",
    ],
)

# buildifier: disable=native-sh-binary
sh_binary(
    name = "dlrm_mpirun",
    srcs = ["dlrm_cli/mpirun"],
    data = [
        ":dlrm_mpi",
        "@mpi//:mpirun_local",
    ],
    visibility = ["//tests:__subpackages__"],
)

# These two are `manual`, since nvcc takes minutes over them. In CI it compiles all that they use for the GPU pack.
cuda_binary(
    name = "dlrm_cuda",
    src = "dlrm_cli/commands.cc",
    srcs = ["dlrm_cli/rank_alone.cc"],
    hdrs = DLRM_HEADERS,
    copts = ["-DDLRM_ON_CUDA"],
    tags = ["manual"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":dlrm_main",
        ":synthetic_log",
        "//:jagrec_cuda",
    ],
)

# The pack has no NCCL, so this has //... compile that header.
filegroup(
    name = "rank_of_nccl",
    srcs = [":dlrm_cuda_mpi_object"],
)

cuda_binary(
    name = "dlrm_cuda_mpi",
    src = "dlrm_cli/rank_of_nccl.cu",
    srcs = [":dlrm_cuda_object"],
    host_optimization = "0",
    tags = ["manual"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":dlrm_main",
        "//:jagrec_cuda",
        "//:jagrec_mpi",
        "//:jagrec_nccl",
    ],
)

cc_binary(
    name = "serve",
    srcs = [
        "serve.cc",
        "serve_folder.hpp",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":synthetic_log",
        "//:compiled",
    ],
)

cc_binary(
    name = "serve_c",
    srcs = ["serve.c"],
    deps = ["//:c"],
)

cc_binary(
    name = "two_tower",
    srcs = glob(["two_tower_cli/*"]),
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:compiled",
        "@cli11",
    ],
)

cc_library(
    name = "next_item_training",
    hdrs = glob(["next_item_cli/*.hpp"]),
    visibility = ["//benchmarks:__subpackages__"],
    deps = ["//:jagrec"],
)

cc_binary(
    name = "next_item",
    srcs = ["next_item_cli/main.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":next_item_training",
        "//:compiled",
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
    deps = ["//:compiled"],
)
