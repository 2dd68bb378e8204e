load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("//tests:defs.bzl", "check_layers")

exports_files(["README.md"])

# Each folder of include/jagrec, and what it may include.
LAYERS = {
    "core": [],
    "pytree": [":core"],
    "graph": [":pytree"],
    "ops": [":graph"],
    "cpu": [
        ":ops",
        "@eigen",
    ],
    "passes": [":ops"],
    "sparse": [":cpu"],
    "nn": [":sparse"],
    "io": [
        ":cpu",
        ":passes",
        "@nlohmann_json//:json",
    ],
    "interop": [
        ":io",
        ":nn",
        "@dlpack",
    ],
    "dist": [
        ":io",
        ":nn",
        ":passes",
    ],
    "train": [":dist"],
    "models": [":nn"],
    "datasets": [":sparse"],
}

# What only //:jagrec_mpi has.
MPI_HEADERS = glob(["include/jagrec/dist/mpi*.hpp"])

# strip_include_prefix, since `includes` would hide the warnings in these headers.
[
    cc_library(
        name = layer + "_layer",
        hdrs = glob(
            ["include/jagrec/%s/**/*" % layer],
            exclude = MPI_HEADERS + ["**/*.cuh"],
        ),
        strip_include_prefix = "include",
        deps = [dep + "_layer" if dep.startswith(":") else dep for dep in deps],
    )
    for layer, deps in LAYERS.items()
]

cc_library(
    name = "jagrec",
    hdrs = glob(["include/jagrec/*.hpp"]),
    linkopts = ["-pthread"],
    strip_include_prefix = "include",
    visibility = ["//visibility:public"],
    deps = [":%s_layer" % layer for layer in LAYERS],
)

# For <jagrec/sparse.hpp> and <jagrec/datasets/>, which need only the standard library.
cc_library(
    name = "sparse",
    hdrs = glob([
        "include/jagrec/**/*.hpp",
        "include/jagrec/**/*.inc",
    ]),
    linkopts = ["-pthread"],
    strip_include_prefix = "include",
    visibility = ["//visibility:public"],
)

# For <jagrec/dist/mpi.hpp>.
cc_library(
    name = "jagrec_mpi",
    hdrs = MPI_HEADERS,
    strip_include_prefix = "include",
    visibility = ["//visibility:public"],
    deps = [
        ":jagrec",
        "@mpi",
    ],
)

# The `cuda` layer. It has no toolkit among its dependencies, so that the emulator can take that place.
cc_library(
    name = "cuda_headers",
    hdrs = glob([
        "include/jagrec/*.cuh",
        "include/jagrec/cuda/**",
    ]),
    strip_include_prefix = "include",
    visibility = ["//tests:__subpackages__"],
    deps = [":jagrec"],
)

# As above, for NCCL's part of the `dist` layer.
cc_library(
    name = "nccl_headers",
    hdrs = ["include/jagrec/dist/nccl.cuh"],
    strip_include_prefix = "include",
    visibility = ["//tests:__subpackages__"],
    deps = [":cuda_headers"],
)

# For <jagrec/sparse.cuh>.
cc_library(
    name = "sparse_cuda",
    visibility = ["//visibility:public"],
    deps = [
        ":cuda_headers",
        "@cuda_toolkit//:runtime",
    ],
)

# For <jagrec/jagrec.cuh>.
cc_library(
    name = "jagrec_cuda",
    visibility = ["//visibility:public"],
    deps = [
        ":sparse_cuda",
        "@cuda_toolkit//:cublas",
    ],
)

# For <jagrec/dist/nccl.cuh>.
cc_library(
    name = "jagrec_nccl",
    visibility = ["//visibility:public"],
    deps = [
        ":nccl_headers",
        ":sparse_cuda",
        "@cuda_toolkit//:nccl",
    ],
)

check_layers(
    name = "layers",
    layers = {layer + "_layer": glob(
        ["include/jagrec/%s/**/*.hpp" % layer],
        exclude = MPI_HEADERS,
    ) for layer in LAYERS},
)
