load("@rules_cc//cc:cc_library.bzl", "cc_library")

exports_files(["README.md"])

# Each folder of include/jagrec, and what it may include.
LAYERS = {
    "core": [],
    "pytree": [":core"],
    "graph": [":pytree"],
    "ops": [":graph"],
    "cpu": [":ops", "@eigen"],
    "passes": [":ops"],
    "sparse": [":cpu"],
    "nn": [":sparse"],
    "io": [":cpu", "@nlohmann_json//:json"],
    "train": [":cpu", ":passes"],
    "models": [":nn"],
    "datasets": [":sparse"],
}

# strip_include_prefix, since `includes` would hide the warnings in these headers.
[
    cc_library(
        name = layer,
        hdrs = glob(["include/jagrec/%s/**" % layer]),
        strip_include_prefix = "include",
        visibility = ["//tests:__subpackages__"],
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
