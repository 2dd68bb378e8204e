load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("//tests:defs.bzl", "check_layers")

exports_files([
    "docs/op-reference.md",
    "docs/writing-a-model.md",
])

# Each folder of include/jagrec, and what it may include.
LAYERS = {
    "core": [],
    "formats": [":core"],
    "pytree": [":core"],
    "graph": [
        ":formats",
        ":pytree",
    ],
    "ops": [":graph"],
    "cpu": [
        ":ops",
        "@eigen",
    ],
    "passes": [":ops"],
    "sparse": [":ops"],
    "nn": [":sparse"],
    "runtime": [
        ":passes",
        ":sparse",
    ],
    "io": [
        ":passes",
        "@nlohmann_json//:json",
    ],
    "interop": [
        ":cpu",
        ":io",
        ":nn",
        "@dlpack",
    ],
    "deploy": [
        ":io",
        ":nn",
        ":runtime",
    ],
    "pt2": [":interop"],
    "dist": [
        ":cpu",
        ":io",
        ":nn",
        ":runtime",
    ],
    "train": [
        ":deploy",
        ":dist",
    ],
    "models": [":nn"],
    "datasets": [
        ":cpu",
        ":sparse",
    ],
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

# As :jagrec, with the bodies that need no user's type compiled once.
cc_library(
    name = "compiled",
    srcs = [
        "src/kernels.cc",
        "src/runtime.cc",
        "src/training.cc",
    ],
    # One set of objects serves programs and shared libraries.
    copts = [
        "-fPIC",
        "-fno-semantic-interposition",
    ],
    defines = ["JAGREC_SEPARATE_COMPILATION"],
    features = ["-supports_pic"],
    linkstatic = True,
    visibility = ["//visibility:public"],
    deps = [":jagrec"],
)

# For <jagrec/jagrec.h>.
cc_library(
    name = "c",
    srcs = [
        "src/c_api.cc",
        "src/c_values.hpp",
    ],
    hdrs = ["include/jagrec/jagrec.h"],
    copts = ["-fPIC"],
    features = ["-supports_pic"],
    implementation_deps = [":compiled"],
    linkstatic = True,
    strip_include_prefix = "include",
    visibility = ["//visibility:public"],
    alwayslink = True,
)

cc_binary(
    name = "libjagrec.so",
    additional_linker_inputs = ["src/c_api.map"],
    linkopts = [
        "-Wl,--no-undefined",
        "-Wl,--version-script=$(location src/c_api.map)",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [":c"],
)

# For <jagrec/sparse.hpp> and <jagrec/datasets/>, which need only the standard library.
cc_library(
    name = "sparse",
    hdrs = glob([
        "include/jagrec/**/*.hpp",
        "include/jagrec/**/*.inc",
        "include/jagrec/**/*.ipp",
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

# It has no toolkit among its dependencies, so that the emulator can take that place.
cc_library(
    name = "cuda_layer",
    hdrs = glob(["include/jagrec/cuda/**"]),
    strip_include_prefix = "include",
    visibility = ["//tests:__subpackages__"],
    deps = [":ops_layer"],
)

cc_library(
    name = "cuda_headers",
    hdrs = glob([
        "include/jagrec/*.cuh",
        "include/jagrec/runtime/*.cuh",
    ]),
    strip_include_prefix = "include",
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":cuda_layer",
        ":jagrec",
    ],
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

check_layers(
    name = "cuda_includes",
    testonly = True,
    layers = {"cuda_layer": glob(["include/jagrec/cuda/*.cuh"])},
    deps = ["//tests/emulator"],
)
