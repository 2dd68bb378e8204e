load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("//tests:defs.bzl", "headers_compile_alone")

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
        "@nlohmann_json//:json",
    ],
    "train": [
        ":cpu",
        ":passes",
    ],
    "models": [":nn"],
    "datasets": [":sparse"],
}

# strip_include_prefix, since `includes` would hide the warnings in these headers.
[
    cc_library(
        name = layer,
        hdrs = glob(["include/jagrec/%s/**" % layer]),
        strip_include_prefix = "include",
        deps = deps,
    )
    for layer, deps in LAYERS.items()
]

cc_library(
    name = "jagrec",
    hdrs = glob(["include/jagrec/*.hpp"]),
    linkopts = ["-pthread"],
    strip_include_prefix = "include",
    visibility = ["//visibility:public"],
    deps = [":" + layer for layer in LAYERS],
)

headers_compile_alone(
    name = "headers_compile_alone",
    layers = {":" + layer: glob(["include/jagrec/%s/**/*.hpp" % layer]) for layer in LAYERS} | {
        ":jagrec": glob(["include/jagrec/*.hpp"]),
    },
)
